#pragma once

#include <optional>
#include <set>

#include "base/env.h"
#include "launch/hosts.h"

namespace stepwell::launch {

// Where and when an elastic job's next member may start. It has no clock and does no I/O.
class HostSlots {
 public:
  // Replacements in a row that may die on one host before they join.
  static constexpr int kMaxFalseStarts = 8;

  // Before a host is tried again: one that was lost, at first and at most, and one on notice.
  static constexpr Duration kFirstRest = std::chrono::seconds(2);
  static constexpr Duration kLongestRest = std::chrono::minutes(1);
  static constexpr Duration kRestAfterNotice = std::chrono::minutes(5);

  struct Slot {
    std::string host;
    int local_rank = 0;

    bool operator==(const Slot&) const = default;
  };

  explicit HostSlots(const std::vector<Host>& hosts);

  // The lowest free one on that host.
  [[nodiscard]] Slot take(const std::string& host);
  void free(const Slot& slot);

  // A host with room, if one may be tried now. Those in `failing` come last, and a standby may
  // exceed a host's slots by one.
  [[nodiscard]] std::optional<std::string> choose(const std::vector<std::string>& failing,
                                                  const std::set<std::string>& closed, bool standby,
                                                  Instant now) const;

  void rest(const std::string& host, Instant until);
  void note_lost(const std::string& host, Instant now);
  void note_joined(const std::string& host);

  // False if that was the host's last try.
  [[nodiscard]] bool note_false_start(const std::string& host, Instant now);

 private:
  struct Record {
    Host host;
    std::set<int> taken{};
    Instant rests_until{};
    Duration next_rest = kFirstRest;
    int false_starts = 0;
  };

  [[nodiscard]] Record& record_of(const std::string& host);

  std::vector<Record> records_;
};

}  // namespace stepwell::launch
