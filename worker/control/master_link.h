#pragma once

#include <map>
#include <memory>

#include "coordinator/master.h"
#include "transport/control.h"
#include "worker/control/greeting.h"
#include "worker/control/owner_duties.h"
#include "worker/control/rank_context.h"
#include "worker/curves/pace_meter.h"
#include "worker/curves/recorder.h"
#include "worker/curves/stack_requests.h"
#include "worker/launcher.h"
#include "worker/revocable.h"

namespace stepwell {

using Poster = Revocable<std::function<void()>>;

// Drives the Master on rank 0: feeds it the ranks' messages and the time, and carries out its
// actions. The methods up to `disband` may be called from any thread; the rest of its work is done
// on the control thread.
class MasterLink {
 public:
  struct Context {
    RankContext& rank;
    const Env& env;
    EventLoop& loop;
    Poster post;
    std::function<void(ToRank)> deliver_locally;
  };

  MasterLink(Context context, int ranks, bool one_host);

  // Null for a job of one rank, which opens no port.
  [[nodiscard]] const Invitation* invitation() const;

  void receive_locally(ToMaster message);
  void answer_round(std::vector<std::string> payloads);  // by rank, or one for all
  void own_run(std::shared_ptr<Store> store, const entry::Claim& claim,
               std::shared_ptr<Recorder> recorder);
  void begin_training(TrainingSetup setup, std::int64_t step);

  // Logs the outcome and lets the ranks go, or fails the job if it cannot be logged.
  void finish(Outcome outcome, std::int64_t step);

  // Lets the ranks go, to form another generation. Nothing is logged.
  void disband();

  void tick();

  // These two are for any thread too.
  [[nodiscard]] bool all_joined() const;
  [[nodiscard]] bool flushed() const;

 private:
  [[nodiscard]] Instant now() const { return context_.env.clock->now(); }
  template <typename Event>
  void post(Event event);
  void accept(const std::shared_ptr<Connection>& connection, const std::string& greeting_bytes);
  void admit(const std::shared_ptr<Connection>& connection, const Greeting& greeting);
  void receive(int rank, ToMaster message);
  void update_heartbeat();
  void record_blame(const Problem& problem);
  [[nodiscard]] RunStatus::Stall stall_record(const Stall& stall) const;
  void broadcast(const ToRank& message);
  void release_ranks();

  void perform_actions();
  void perform(action::Send& send);
  void perform(action::Broadcast& action) { broadcast(action.message); }
  void perform(action::Log& log);
  void perform(action::RoundComplete& round);
  void perform(action::Abandon& abandon);
  void perform(action::Settled& settled);
  void perform(action::Fail& fail);
  void perform(action::Close& close);
  void perform(action::Inspected& inspected);

  Context context_;
  LaunchEvents events_{context_.rank.options};
  PulseTimes times_;
  Master master_;
  mutable std::mutex connections_mutex_;  // held by the control thread only to add one
  std::vector<std::shared_ptr<Connection>> connections_;  // by rank
  std::atomic<std::size_t> joined_ = 1;
  to_rank::Witnesses witnesses_;
  std::optional<Instant> release_by_;
  bool released_ = false;
  std::shared_ptr<OwnerDuties> owner_;
  std::shared_ptr<Recorder> recorder_;
  std::optional<PaceMeter> pace_;
  std::shared_ptr<StackRequests> stack_requests_;
  int closing_writes_ = 0;
  std::unique_ptr<Listener> listener_;
};

}  // namespace stepwell
