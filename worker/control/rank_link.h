#pragma once

#include <stepwell/run.h>

#include "transport/communicator.h"
#include "worker/control/master_link.h"
#include "worker/control/master_watch.h"
#include "worker/control/relay.h"
#include "worker/inspection/inspector.h"

namespace stepwell {

inline constexpr int kMaxRanksInJob = 65536;

// An error of the job as a whole, for which no rank is to blame.
class JobError : public Error {
 public:
  explicit JobError(const Error& error) : Error(error) {}
};

// A rank's end of the control plane, with its background thread. Rank 0's also holds the master.
class RankLink {
 public:
  using Report = Revocable<to_master::ShardsWritten, ReplicaHashesByGroup>;
  using Answer = std::function<std::string(const std::vector<std::string>& parts)>;
  using Answers = std::function<std::vector<std::string>(const std::vector<std::string>& parts)>;

  // `context` must outlive this object.
  RankLink(Communicator& group, RankContext& context);
  ~RankLink();
  RankLink(const RankLink&) = delete;
  RankLink& operator=(const RankLink&) = delete;

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] const RunOptions& options() const { return options_; }
  [[nodiscard]] Mailbox& mailbox() { return mailbox_; }
  [[nodiscard]] Inspector& inspector() { return inspector_; }

  // Its waits end once the job has, and its log goes nowhere once this object is gone.
  [[nodiscard]] const Env& env() const { return env_; }

  // Only on rank 0.
  [[nodiscard]] MasterLink& master() { return *master_; }

  // For any thread, even one that outlives this object.
  [[nodiscard]] const Revocable<ToMaster>& send() const { return send_; }

  // The same, once the shards of a save are written.
  [[nodiscard]] const Report& report() const { return report_; }

  // `handler` runs on the control thread.
  void when_elected(std::function<void(to_rank::Elected)> handler);

  // Every rank gives a part, rank 0 runs `answer` on all of them, and every rank gets the result.
  std::string round(std::string_view what, std::string part, const Answer& answer);

  // The same with a result for each rank, or one for all.
  std::string scatter(std::string_view what, std::string part, const Answers& answers);

  // Lets so many other ranks use `store` until the job ends. Returns their invitation, a secret.
  [[nodiscard]] std::string offer_store(std::shared_ptr<Store> store, int callers);

  // See Relays::serve for `forwards`.
  [[nodiscard]] std::shared_ptr<Store> relayed_store(const std::string& invitation, std::string url,
                                                     bool forwards);

  // Ends the job, unless it has already failed, and returns the job's failure.
  [[nodiscard]] Error fail(const Error& error, bool blame_this_rank);

 private:
  void join(Communicator& group);
  [[nodiscard]] std::shared_ptr<Connection> connect_to_master(Greeting greeting);
  void throw_if_abandoned() const;
  void listen_to_master();
  [[nodiscard]] Problem own_problem() const;  // of the exception being handled
  void send_to_master(const ToMaster& message);
  void report_progress();
  void tick();
  void pass_stop_on();
  void receive(ToRank message);
  void lose_master(const Problem& problem, const std::vector<std::string>& hosts);
  [[nodiscard]] bool lost_a_rank();
  void await_late_ranks();
  void exit_if_stuck();
  void shut_down();
  [[nodiscard]] std::int64_t step();

  RankContext& context_;
  const RunOptions& options_ = context_.options;
  int rank_;
  int size_;
  bool one_host_;
  PulseTimes times_;
  Revocable<LogLevel, std::string_view> log_;
  std::shared_ptr<std::atomic<bool>> interrupted_;
  Env env_;
  LaunchEvents events_{options_};
  Mailbox& mailbox_ = context_.mailbox;
  EventLoop loop_;
  Poster post_;
  Revocable<ToMaster> send_;
  Report report_;
  Inspector inspector_;
  Relays relays_;
  std::unique_ptr<MasterLink> master_;
  Invitation invitation_;
  std::unique_ptr<Listener> witness_;
  std::vector<std::unique_ptr<Listener>> store_listeners_;
  std::shared_ptr<Connection> connection_;

  // The control thread's own.
  std::optional<MasterWatch> watch_;
  std::function<void(to_rank::Elected)> on_elected_;
  bool stop_requested_ = false;
  std::optional<Instant> exit_at_;
};

}  // namespace stepwell
