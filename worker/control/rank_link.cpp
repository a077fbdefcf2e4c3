#include "worker/control/rank_link.h"

#include "base/error.h"
#include "base/machine.h"
#include "worker/signal_name.h"

namespace stepwell {
namespace {

using namespace std::chrono_literals;
using Activity = Progress::Activity;

constexpr Duration kFlushTimeout = 1s;
constexpr Duration kStuckGrace = 2s;
constexpr Duration kLeastConnectTimeout = 10s;

constexpr std::string_view kForwards = "forwards";  // as a greeting

int checked_size(const Communicator& group) {
  if (group.size() <= kMaxRanksInJob) return group.size();
  throw invalid("the job has {} ranks, and the limit is {}; give each rank more of the work",
                group.size(), kMaxRanksInJob);
}

// Most messages come from background threads, where an exception would end the process.
LogSink never_throwing(LogSink sink) {
  if (!sink) return standard_error_sink();
  return [sink = std::move(sink)](LogLevel level, std::string_view text) {
    try {
      sink(level, text);
    } catch (...) {
      Logger().write(level,
                     fmt::format("{} (the log sink failed: {})", text, current_error().what()));
    }
  };
}

}  // namespace

RankLink::RankLink(Communicator& group, RankContext& context)
    : context_(context),
      rank_(group.rank()),
      size_(checked_size(group)),
      one_host_(group.one_host()),
      times_(options_.timeouts.rank, size_),
      log_(never_throwing(options_.log)),
      interrupted_(std::make_shared<std::atomic<bool>>(false)),
      env_(Env::system(log_,
                       [over = interrupted_, asked = options_.interrupted] {
                         return over->load() || (asked && asked());
                       })),
      loop_([this] { send_(to_master::Failure{own_problem()}); }),
      post_([this](std::function<void()> task) { loop_.post(std::move(task)); }),
      send_([this](ToMaster message) {
        if (master_) {
          master_->receive_locally(std::move(message));
        } else {
          send_to_master(message);
        }
      }),
      report_([this](to_master::ShardsWritten written, ReplicaHashesByGroup hashes) {
        mailbox_.with([&](Rank& rank) { rank.shards_written(written.number, std::move(hashes)); });
        send_(std::move(written));
      }),
      inspector_(env_, send_) {
  events_.rank_ready(rank_);
  mailbox_.reset();
  mailbox_.with([&](Rank& rank) {
    rank.progress = {.changes = rank.progress.changes + 1,
                     .step = rank.progress.step,
                     .activity = Activity::kDeclared,
                     .what = "starting up (timeouts.start)",
                     .limit = options_.timeouts.start};
  });
  try {
    join(group);
  } catch (...) {
    group.mark_broken();
    shut_down();
    throw;
  }
}

RankLink::~RankLink() {
  await_late_ranks();
  shut_down();
}

void RankLink::join(Communicator& group) {
  const auto start_ticking = [&] { loop_.every(times_.interval, [this] { tick(); }); };
  std::string message;
  if (rank_ == 0) {
    master_ = std::make_unique<MasterLink>(
        MasterLink::Context{context_, env_, loop_, post_,
                            [this](ToRank to_rank) { receive(std::move(to_rank)); }},
        size_, group.one_host());
    start_ticking();
    if (size_ == 1) return;
    message = master_->invitation()->encode();
  }
  const Instant deadline = env_.clock->now() + options_.timeouts.start;
  group.broadcast(message, [&] {
    throw_if_abandoned();
    // Giving up leaves the group unusable, so it takes more than the failure of this one run.
    if (!lost_a_rank() && env_.clock->now() < deadline) return;
    mailbox_.throw_if_failed();
    if (rank_ == 0) return;
    throw make_error(ErrorCode::kTimeout,
                     "rank {} ({}) has not heard from rank 0 within {}. Check that every rank "
                     "opens the run, or raise timeouts.start if they are slow to load",
                     rank_, host_name(), format_duration(options_.timeouts.start));
  });
  if (rank_ == 0) return;

  invitation_ = Invitation::decode(message);
  Greeting greeting;
  if (!group.one_host()) {
    // Only there to be found by a rank that wonders whether its own network is down.
    witness_ = std::make_unique<Listener>(
        loop_, Listener::Scope::kAllInterfaces, 0,
        [](const auto& connection, const auto& /*greeting*/) { connection->close(); });
    greeting.witness_port = witness_->invitation().port;
  }
  connection_ = connect_to_master(greeting);
  loop_.post([this] { listen_to_master(); });
  start_ticking();
}

std::shared_ptr<Connection> RankLink::connect_to_master(Greeting greeting) {
  greeting.version = version();
  greeting.rank = rank_;
  greeting.host = host_name();
  try {
    return connect(loop_, invitation_, wire::encode(greeting),
                   std::max(options_.timeouts.rank, kLeastConnectTimeout),
                   [this] { throw_if_abandoned(); });
  } catch (const Error& error) {
    const bool lost = options_.elastic && error.code() == ErrorCode::kTimeout;
    throw make_error(lost ? ErrorCode::kRankFailed : error.code(),
                     "rank {} ({}) cannot reach the master: {}", rank_, greeting.host,
                     error.what());
  }
}

void RankLink::throw_if_abandoned() const {
  if (!context_.abandoned) return;
  if (const auto why = context_.abandoned()) throw JobError({why->code, why->message});
}

void RankLink::listen_to_master() {
  watch_.emplace(
      loop_, times_, MasterWatch::Names{rank_, host_name(), invitation_.host}, env_.clock->now(),
      [this](const Problem& problem, const auto& hosts) { lose_master(problem, hosts); });
  connection_->start(
      [this](const std::string& frame) {
        if (auto message = decode_to_rank(frame)) {
          receive(std::move(*message));
          return;
        }
        lose_master({ErrorCode::kMismatch,
                     fmt::format("rank {} ({}) has stepwell {}, and cannot read the master's "
                                 "messages. Install one version on every host",
                                 rank_, host_name(), version())},
                    {});
      },
      [this](const std::string& reason) {
        // After one rank's death, mpirun ends all others, the master among them.
        if (context_.signals.received() == SIGTERM && !options_.elastic) {
          lose_master({ErrorCode::kFailed,
                       fmt::format("the job was terminated at about step {}, before it could save; "
                                   "start it again to resume",
                                   step())},
                      {});
        } else {
          watch_->connection_closed(reason, step());
        }
      });
}

void RankLink::when_elected(std::function<void(to_rank::Elected)> handler) {
  post_([this, handler = std::move(handler)] { on_elected_ = handler; });
}

std::string RankLink::round(std::string_view what, std::string part, const Answer& answer) {
  return scatter(what, std::move(part),
                 [&](const auto& parts) { return std::vector{answer(parts)}; });
}

std::string RankLink::scatter(std::string_view what, std::string part, const Answers& answers) {
  const Doing meeting(mailbox_, Activity::kMeeting, what);
  // Restoring moves the step far, and a rank may die before its next pulse.
  report_progress();
  send_(to_master::RoundPart{std::move(part)});
  if (master_) {
    const std::vector<std::string> parts = mailbox_.await_round();
    const Doing deciding(mailbox_, Activity::kDeclared, fmt::format("{} (timeouts.start)", what),
                         options_.timeouts.start + options_.timeouts.owner);
    try {
      master_->answer_round(answers(parts));
    } catch (...) {
      throw JobError(current_error());
    }
  }
  return *mailbox_.await(&Rank::take_round_answer);
}

std::string RankLink::offer_store(std::shared_ptr<Store> store, int callers) {
  store_listeners_.push_back(std::make_unique<Listener>(
      loop_, one_host_ ? Listener::Scope::kLoopback : Listener::Scope::kAllInterfaces, callers,
      [this, store = std::move(store)](const auto& connection, const std::string& greeting) {
        relays_.serve(connection, store, greeting == kForwards);
      }));
  return store_listeners_.back()->invitation().encode();
}

std::shared_ptr<Store> RankLink::relayed_store(const std::string& invitation, std::string url,
                                               bool forwards) {
  try {
    return relays_.use(
        connect(loop_, Invitation::decode(invitation), forwards ? std::string(kForwards) : "",
                std::max(options_.timeouts.rank, kLeastConnectTimeout)),
        std::move(url));
  } catch (const Error& error) {
    throw make_error(error.code(), "cannot reach the rank that is to relay storage: {}",
                     error.what());
  }
}

Error RankLink::fail(const Error& error, bool blame_this_rank) {
  Problem problem{error.code(), error.what()};
  if (blame_this_rank && size_ > 1) {
    const std::string when = step() > 0 ? fmt::format(" at step {}", step()) : "";
    problem.message =
        fmt::format("rank {} ({}) failed{}: {}", rank_, host_name(), when, error.what());
    problem.culprits = {rank_};
  }
  if (!mailbox_.failed()) send_(to_master::Failure{problem});
  mailbox_.await_end(options_.timeouts.rank + kLeastConnectTimeout);
  return mailbox_.failed() ? mailbox_.failure() : Error(problem.code, problem.message);
}

Problem RankLink::own_problem() const {
  const Error error = current_error();
  return {
      error.code(),
      fmt::format("rank {} ({}) failed in the background: {}", rank_, host_name(), error.what()),
      {rank_}};
}

// Any thread may send, and none of them can deal with a message that is too long.
void RankLink::send_to_master(const ToMaster& message) {
  if (!connection_) return;
  try {
    connection_->send(encode(message));
  } catch (...) {
    connection_->send(encode(to_master::Failure{own_problem()}));
  }
}

void RankLink::report_progress() {
  auto beat =
      mailbox_.with([](const Rank& rank) { return to_master::Beat{rank.progress, rank.pace}; });
  inspector_.add_waiting_to(beat.pace);
  send_(std::move(beat));
}

void RankLink::tick() {
  if (mailbox_.with(&Rank::ended)) {
    exit_if_stuck();
    return;
  }
  report_progress();
  pass_stop_on();
  if (const auto why = context_.abandoned ? context_.abandoned() : std::nullopt) {
    master_ ? send_(to_master::Failure{*why}) : lose_master(*why, {});
  }
  if (master_) master_->tick();
  if (watch_) watch_->tick(*connection_, step(), env_.clock->now());
}

void RankLink::pass_stop_on() {
  const int signal = context_.signals.received();
  // To a member of an elastic job, TERM is notice to leave.
  const bool signalled = signal != 0 && !(options_.elastic && signal == SIGTERM);
  if ((signalled || context_.stop_asked) && !std::exchange(stop_requested_, true)) {
    send_(to_master::StopRequest{signalled ? "got " + signal_name(signal) : "asked for a stop"});
  }
}

void RankLink::receive(ToRank message) {
  if (mailbox_.with(&Rank::ended)) return;
  if (const auto* witnesses = std::get_if<to_rank::Witnesses>(&message)) {
    if (watch_) watch_->set_witnesses(*witnesses);
  } else if (auto* elected = std::get_if<to_rank::Elected>(&message)) {
    if (on_elected_) on_elected_(std::move(*elected));
  } else if (const auto* question = std::get_if<to_rank::Inspect>(&message)) {
    inspector_.inspect(*question);
  } else if (auto reply = mailbox_.deliver(std::move(message))) {
    send_(std::move(*reply));
  } else if (mailbox_.with(&Rank::ended)) {
    *interrupted_ = true;
    relays_.close();
  }
}

void RankLink::lose_master(const Problem& problem, const std::vector<std::string>& hosts) {
  if (mailbox_.with(&Rank::ended)) return;
  if (!mailbox_.with(&Rank::failure)) {
    if (!context_.regroups_after(problem.code)) {
      env_.log.write(LogLevel::kError, problem.message);
      events_.failed(problem, hosts);
    }
    // If the master wakes up, it must not take this rank's exit for the cause.
    send_(to_master::Failure{problem});
    receive(to_rank::Failing{problem});
  }
  receive(to_rank::End{});
}

bool RankLink::lost_a_rank() {
  return mailbox_.failed() && mailbox_.with(&Rank::failure)->code == ErrorCode::kRankFailed;
}

// A run can fail before all ranks have connected, and those must still learn why.
void RankLink::await_late_ranks() {
  if (!master_ || lost_a_rank()) return;
  const Instant deadline = env_.clock->now() + options_.timeouts.rank;
  while (!master_->all_joined() && env_.clock->now() < deadline) std::this_thread::sleep_for(1ms);
}

void RankLink::exit_if_stuck() {
  if (!options_.exit_when_stuck || !mailbox_.failed() || mailbox_.failure_received()) return;
  const ErrorCode code = mailbox_.with(&Rank::failure)->code;
  if (context_.regroups_after(code)) return;  // `launch` has the deadline
  const bool rank_failed = lost_a_rank();
  // Alone, a thread waits for nobody: it is in a long step, and will come back.
  if (size_ == 1 && !rank_failed) return;
  const Instant now = env_.clock->now();
  if (!exit_at_) exit_at_ = now + (rank_failed ? kStuckGrace : options_.timeouts.rank);
  if (now >= *exit_at_) std::_Exit(exit_status(code));
}

void RankLink::shut_down() {
  const auto flushed = [&] {
    return master_ ? master_->flushed() : !connection_ || connection_->flushed();
  };
  const Instant deadline = env_.clock->now() + kFlushTimeout;
  while (!flushed() && env_.clock->now() < deadline) std::this_thread::sleep_for(1ms);
  *interrupted_ = true;
  report_.revoke();
  send_.revoke();
  post_.revoke();
  relays_.close();
  loop_.stop();
  log_.revoke();
}

std::int64_t RankLink::step() {
  return mailbox_.with([](const Rank& rank) { return rank.progress.step; });
}

}  // namespace stepwell
