#pragma once

#include <stepwell/logging.h>

#include <functional>
#include <set>

#include "base/env.h"
#include "coordinator/regroup_messages.h"

namespace stepwell {

// Decides who is in each generation of an elastic job. Nobody else does, so no majority is needed,
// and members that were given up cannot form a generation of their own.
class Rendezvous {
 public:
  using Id = std::int64_t;

  // How often a generation that lost nobody is formed again without getting further.
  static constexpr int kMaxRetries = 3;
  // Members that come or get notice within this time share a regroup.
  static constexpr Duration kGatherTime = std::chrono::milliseconds(250);
  // How long members on notice wait for successors that the job cannot do without.
  static constexpr Duration kSuccessorPatience = std::chrono::seconds(15);

  struct Options {
    int ranks = 1;
    int min_ranks = 1;
    std::function<std::string()> new_owner_token{};
  };

  struct Send {
    Id member = 0;
    ToMember message;
  };

  // The member is no part of the job from now on. Unless it has left, end its process.
  struct Remove {
    enum class Cause {
      kLost,
      kFaulty,       // alive and answering, and named by the master, as after an audit
      kNeverJoined,  // lost while it started, or in its first generation's start
      kLeft,
      kNotNeeded,
    };
    Id member = 0;
    Cause cause = Cause::kLost;
  };

  // The member trains for the first time.
  struct Joined {
    Id member = 0;
  };

  struct Say {
    LogLevel level = LogLevel::kInfo;
    std::string text;
  };

  // The job is over, and needs the next level of recovery. It comes once.
  struct Fall {
    int status = 1;
    std::string why;
    std::vector<std::string> hosts{};  // to blame
  };

  // What the driver is to do, in order.
  using Orders = std::vector<std::variant<Send, Remove, Joined, Say, Fall>>;

  explicit Rendezvous(Options options);

  // A process is being started. Those added before any is Ready make the first generation.
  void add(Id id, std::string host, Instant now);

  [[nodiscard]] Orders receive(Id id, const ToLaunch& message, Instant now);

  // `what` is as in "died". `status` becomes the job's, if that has yet to train.
  [[nodiscard]] Orders lose(Id id, const std::string& what, Instant now, int status = 1);

  [[nodiscard]] Orders stop(Instant now);
  [[nodiscard]] Orders tick(Instant now);

  [[nodiscard]] std::int64_t generation() const { return generation_; }
  [[nodiscard]] bool has_trained() const { return has_trained_; }
  [[nodiscard]] bool stopping() const { return stopping_; }
  [[nodiscard]] const std::optional<to_launch::Finished>& finished() const { return finished_; }
  [[nodiscard]] Duration rank_timeout() const { return rank_timeout_; }
  [[nodiscard]] int most_ranks() const { return most_ranks_; }
  [[nodiscard]] bool in_generation(Id id) const;

  // "rank 2 (node07)", or "a replacement on node07". The member must not have been removed.
  [[nodiscard]] std::string name(Id id) const;

 private:
  enum class Stage {
    kStarting,  // has never been Ready
    kWaiting,   // for room in a generation
    kActive,    // the rest are in the generation
    kReady,
    kDone,  // it knows that the run is over
  };

  // What is known of one member.
  struct Seat {
    std::string host;
    Stage stage = Stage::kStarting;
    Instant since{};  // in that stage
    std::optional<int> rank{};
    std::int64_t generation = 0;  // of its last Plan
    to_launch::Ready ready{};
    to_launch::Pulse pulse{};
    Instant heard_at{};
    Instant changed_at{};
    std::optional<Instant> notice{};
    bool joined = false;
    bool catching_up = false;
  };

  // What is known of the newest generation.
  struct Current {
    std::vector<Id> members{};  // by rank, with those that have been lost since
    bool stops = false;         // at its first step
    bool started = false;
    bool regroup_wanted = false;
    bool lost_some = false;
    std::string loss{};  // that it follows
    std::optional<Instant> first_ready{};
    std::optional<Instant> abandoned{};
    std::optional<Problem> problem{};
    std::set<Id> accused{};  // by the master
    std::string accusation{};
    std::set<Id> suspected{};  // by anyone
  };

  void on_ready(Id id, const to_launch::Ready& ready);
  void on_started(Id id);
  void on_notice(Id id);
  void on_finished(Id id, const to_launch::Finished& finished);
  void on_failed(Id id, const Problem& problem);

  void give_up(Id id, const std::string& why, int status = 1);
  void remove(Id id, Remove::Cause cause);
  void abandon(const std::string& why);
  void ask_to_stop();
  void fall(int status, const std::string& why);
  void dismiss_after_end(Id id);
  [[nodiscard]] Orders advance();

  void note_problem(const to_launch::Ready& ready);
  void check_deadlines(Id id);
  void judge_accusation();
  void judge_split();
  [[nodiscard]] std::pair<bool, std::size_t> worth(const std::vector<Id>& side) const;

  void form_first();
  [[nodiscard]] bool level_positions();
  void form_next();
  [[nodiscard]] bool may_retry(const Position& position);
  void exchange_members(std::vector<Id>& members);
  void send_plans(const std::vector<Id>& members, to_member::Plan plan);
  void plan_ahead();

  // What happened, without the advice that follows it.
  [[nodiscard]] static std::string first_clause(const std::string& message);
  [[nodiscard]] std::vector<Id> remaining() const;
  [[nodiscard]] std::vector<Id> at(Stage stage) const;
  [[nodiscard]] bool all_ready(const std::vector<Id>& ids) const;
  [[nodiscard]] int staying(const std::vector<Id>& ids) const;
  [[nodiscard]] bool can_leave(int staying, int newcomers) const;
  [[nodiscard]] bool over() const { return finished_ || fallen_; }

  Options options_;
  int most_ranks_;
  int lanes_ = kMaxElasticRanks;
  Duration rank_timeout_ = std::chrono::seconds(60);  // until a member says
  std::optional<Duration> start_timeout_;
  std::map<Id, Seat> seats_;
  std::int64_t generation_ = 0;
  Current current_;
  std::vector<std::string> owners_;  // of the newest generation that started, and of later ones
  std::vector<std::string> changes_;
  std::vector<std::string> lost_hosts_;
  std::optional<Position> retried_at_;
  int retries_ = 0;
  bool has_trained_ = false;
  bool stopping_ = false;
  std::optional<to_launch::Finished> finished_;
  std::optional<std::string> fallen_;
  Instant now_;
  Orders orders_;
};

}  // namespace stepwell
