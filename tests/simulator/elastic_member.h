#pragma once

#include "coordinator/member.h"
#include "tests/simulator/job.h"

namespace stepwell::sim {

// A process of an elastic job. It drives the real Member as worker/regroup/ does, and trains a
// model of one number, in which any lane that is lost, repeated or computed on other state shows.
class ElasticMember {
 public:
  static constexpr int kLanes = kMaxRanks;

  struct Launch {
    std::function<void(const ToLaunch&)> send;
    std::function<Job&(std::int64_t generation)> generation;
  };

  ElasticMember(World& world, const RunOptions& options, Process& process, Launch launch);

  [[nodiscard]] Process& process() const { return process_; }
  [[nodiscard]] bool has_failed() const { return has_failed_; }

  void receive(const ToMember& message);
  void note_death();

 private:
  enum class Point { kStepEnd, kLanes, kElsewhere };
  enum class Turn { kRegrouped, kBehind, kDismissed };

  void main();
  void pulse();
  [[nodiscard]] std::uint64_t sum_lanes();
  void arrive();
  void finish();

  bool attempt(const std::function<void()>& work);
  Turn regroup(Point point);
  void enter(const to_member::Plan& plan);
  void leave_generation();
  void check_state();
  [[nodiscard]] bool stopping() const { return stop_agreed_ || rank_->protocol().stopping(); }

  World& world_;
  const RunOptions& options_;
  Process& process_;
  Launch launch_;
  Member member_;
  std::uint64_t state_ = 0;
  std::int64_t step_ = 0;

  to_member::Plan plan_;
  Job* job_ = nullptr;
  Rank* rank_ = nullptr;
  bool training_ = false;
  bool in_sum_ = false;
  bool regroup_due_ = false;
  bool stop_agreed_ = false;
  bool dismissed_ = false;
  bool has_failed_ = false;
  std::optional<Problem> problem_;
  to_launch::Pulse pulse_;

  // What `launch` has said.
  std::deque<ToMember> orders_;
  std::optional<Problem> abandoned_;
  std::int64_t wanted_of_ = 0;
  bool stop_asked_ = false;
};

}  // namespace stepwell::sim
