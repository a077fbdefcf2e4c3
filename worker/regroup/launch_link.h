#pragma once

#include <condition_variable>

#include "coordinator/regroup_messages.h"
#include "transport/tcp_links.h"
#include "worker/control/rank_context.h"

namespace stepwell {

// A member's connection to `stepwell launch`, with a background thread of its own.
class LaunchLink {
 public:
  using Order = std::variant<to_member::Plan, to_member::CatchUp, to_member::Dismissal>;

  // `context` must outlive this object.
  LaunchLink(std::int64_t member, RankContext& context);
  ~LaunchLink();
  LaunchLink(const LaunchLink&) = delete;
  LaunchLink& operator=(const LaunchLink&) = delete;

  void send(const ToLaunch& message) { connection_->send(wire::encode(message)); }

  // Waits for as long as `launch` is there, since it has a deadline for each of the other members.
  [[nodiscard]] Order await_order();

  // These are about the generation of the newest Plan taken, and for any thread.
  [[nodiscard]] std::optional<Problem> abandoned();
  [[nodiscard]] std::optional<Duration> regroup_wanted_for();

  [[nodiscard]] Switchboard& switchboard() { return *switchboard_; }

 private:
  void receive(ToMember message);
  void pulse();
  void lose_launch(std::string_view how);

  RankContext& context_;
  EventLoop loop_;
  std::optional<Switchboard> switchboard_;
  std::shared_ptr<Connection> connection_;

  // The background thread's own.
  Instant answered_at_ = std::chrono::steady_clock::now();
  bool gave_notice_ = false;

  std::mutex mutex_;  // for all below
  std::condition_variable changed_;
  std::deque<Order> orders_;
  std::int64_t generation_ = 0;
  to_member::Abandon abandon_;
  std::optional<to_member::Dismissal> dismissal_;
  std::int64_t wanted_of_ = -1;
  Instant wanted_at_;
};

}  // namespace stepwell
