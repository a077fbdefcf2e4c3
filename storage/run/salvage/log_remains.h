#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "storage/run/log/run_state.h"
#include "storage/stores/store.h"

namespace stepwell {

// All that can still be read of a log, whatever is wrong with it.
struct LogRemains {
  std::string run_id;                         // that of most entries; empty if none can be read
  std::map<std::int64_t, LogRecord> records;  // by sequence
  RunState base;                              // from a summary, which makes up for earlier losses
  std::int64_t end = 0;                       // the last sequence known to have existed
  std::string end_checksum;                   // these two are of that entry
  std::string end_latest;
  bool only_gaps = true;  // no entry that exists is bad
  bool may_lack_tail = true;
  std::vector<std::string> problems;  // each names its file

  // The last sequence between the two, both excluded, whose record is lost. The one past `end`
  // counts if `may_lack_tail`, since nothing would show that.
  [[nodiscard]] std::optional<std::int64_t> last_loss(std::int64_t after,
                                                      std::int64_t before) const;
};

[[nodiscard]] LogRemains read_log_remains(Store& store, const Env& env);

// The key with the highest count; empty if there is none.
[[nodiscard]] std::string most_common(const std::map<std::string, std::int64_t>& counts);

}  // namespace stepwell
