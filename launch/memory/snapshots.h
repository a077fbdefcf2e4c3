#pragma once

#include <list>
#include <mutex>

#include "launch/memory/keepers.h"

namespace stepwell::launch {

// Knows the newest whole snapshot of each run, and has it kept from one job to the next. It needs
// nothing of a job but that its ranks get the switchboard's link.
class Snapshots {
 public:
  Snapshots(const LaunchPlan& plan, Switchboard& switchboard);
  ~Snapshots() { loop_.stop(); }
  Snapshots(const Snapshots&) = delete;
  Snapshots& operator=(const Snapshots&) = delete;

  // `run` is as in an Ending.
  [[nodiscard]] std::optional<std::int64_t> newest_step(const std::string& run);

  [[nodiscard]] std::set<std::string> take_vanished_hosts() { return keepers_.take_vanished(); }

  // As `launch` ends: those of the runs that have not ended.
  [[nodiscard]] std::vector<std::string> describe_kept();

 private:
  using Rank = std::shared_ptr<Connection>;
  struct Arrival {
    Rank rank;
    memory::to_launch::Written written;
  };
  struct Run {
    std::string name;
    std::optional<memory::Kept> kept;

    std::int64_t session = 0;  // 0 between two
    const Connection* master = nullptr;
    std::string lineage;
    std::map<int, Arrival> arrivals;  // by rank
  };

  void admit(const Rank& rank);
  void on(const Rank& rank, const memory::to_launch::Place& request);
  void on(const Rank& rank, const memory::to_launch::Begin& request);
  void on(const Rank& rank, const memory::to_launch::Succeed& request);
  void on(const Rank& rank, const memory::to_launch::Written& request);
  [[nodiscard]] std::string fault_in_arrivals(const Run& run) const;
  [[nodiscard]] Run* run_in(std::int64_t session);
  void tell_keepers();
  void pulse();

  EventLoop& loop_;
  std::mutex mutex_;                 // for `runs_`
  std::map<std::string, Run> runs_;  // by URL
  std::int64_t sessions_ = 0;
  std::list<Rank> ranks_;
  Keepers keepers_;
};

}  // namespace stepwell::launch
