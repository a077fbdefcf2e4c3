#pragma once

#include <stepwell/text.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "launch/hosts.h"

namespace stepwell::launch {

struct Placement {
  int ranks = 0;
  std::vector<Host> hosts{};            // in rank order, with their ranks as `slots`; may be empty
  std::vector<std::string> left_out{};  // for failing

  bool operator==(const Placement&) const = default;
};

// How one start of the job ended.
struct Ending {
  int status = 1;
  bool reported = false;                         // the ranks sent events, so progress can be judged
  std::optional<std::int64_t> started_step{};    // where it began or resumed
  std::optional<std::int64_t> published_step{};  // its newest checkpoint
  std::vector<std::string> blamed{};             // hosts, by the policy's names
  std::string run{};                             // whose steps those are, in a job with several
};

// Decides whether, when and where a job runs again. It has no clock and does no I/O.
class RestartPolicy {
 public:
  static constexpr int kMaxFruitlessRestarts = 3;
  static constexpr Duration kMaxDelay = std::chrono::minutes(1);

  // A host keeps failing if it is blamed twice within this time.
  static constexpr Duration kBlameMemory = std::chrono::hours(6);

  struct Options {
    int ranks = 1;
    int min_ranks = 1;
    std::optional<int> max_restarts{};
    std::vector<Host> hosts{};  // none if the launcher chooses
  };

  struct Decision {
    std::optional<Duration> restart_after{};
    std::string reason{};  // why not, if that needs saying
  };

  // Throws kInvalid if the hosts have too few slots.
  explicit RestartPolicy(Options options);

  // Takes other hosts or limits, and keeps count of restarts and progress.
  void change(Options options);

  [[nodiscard]] Placement placement() const;
  [[nodiscard]] int restarts() const { return restarts_; }
  [[nodiscard]] bool saw_checkpoint() const { return saw_checkpoint_; }

  // Leaves the host out if enough ranks remain, ahead of any that was marked earlier: that one may
  // be back by now.
  void mark_unreachable(const std::string& host);

  // Gives every host that did not answer another try.
  void forget_unreachable();

  // All hosts, with the most ranks that each takes.
  [[nodiscard]] std::vector<Host> hosts() const;

  // `now` is from any monotonic clock.
  void blame(const std::string& host, Duration now);
  [[nodiscard]] Decision decide(const Ending& ending, Duration now);

 private:
  struct Record {
    Host host;
    bool shares = false;  // its slots were unstated, so it takes an even share
    int unreachable = 0;  // above zero if so, and highest for the latest
    int faults = 0;
    std::optional<Duration> last_blame{};
  };

  [[nodiscard]] bool note_progress(const Ending& ending);
  [[nodiscard]] std::vector<bool> choose_hosts() const;

  Options options_;
  std::vector<Record> records_;
  int marks_ = 0;
  int restarts_ = 0;
  int fruitless_ = 0;  // restarts since the last progress
  std::map<std::string, std::optional<std::int64_t>> newest_steps_;  // by run
  bool saw_checkpoint_ = false;
  bool reported_ = false;
};

}  // namespace stepwell::launch
