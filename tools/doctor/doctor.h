#pragma once

#include <stepwell/error.h>
#include <stepwell/group.h>
#include <stepwell/keep.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace stepwell {

struct DoctorOptions {
  std::uint64_t size = std::uint64_t{256} << 20;  // of the object or the tensor that is tried

  // May be called from any thread, one call at a time. True throws kInterrupted, after cleaning up.
  std::function<bool()> interrupted{};
};

struct Checkup {
  struct Check {
    enum class Outcome { kOk, kWarning, kFailed, kSkipped };

    std::string name;
    Outcome outcome = Outcome::kOk;
    std::string detail;
  };
  struct Rank {
    std::string host;
    bool sees_storage = false;
    std::string processor;
    Settings versions;
  };

  std::string location;  // an absolute path or a URL; empty for an installation
  std::vector<Check> checks;
  Metrics measured;                  // such as "write_bytes_per_second"
  std::vector<Rank> ranks;           // empty for a group of one
  std::optional<ErrorCode> failure;  // nothing if no check has failed
};

// Tests the storage in a scratch folder below `location`, which may hold a live run. All ranks of
// `group` call it; only rank 0's result is complete, but `failure` is the same on all.
[[nodiscard]] Checkup diagnose(const std::string& location, const Group& group,
                               const DoctorOptions& options);

// Tests what a job needs of this host, and under a launcher of all ranks' hosts. Only rank 0 gets a
// result, unless the ranks cannot meet.
[[nodiscard]] std::optional<Checkup> diagnose_installation(const DoctorOptions& options);

}  // namespace stepwell
