#include "worker/control/master_link.h"

#include "base/error.h"
#include "base/machine.h"

namespace stepwell {
namespace {

constexpr std::size_t kMaxWitnesses = 4;
// How long the ranks of a failed job are kept waiting for its `finish` entry.
constexpr Duration kFinishGrace = std::chrono::seconds(3);

MasterOptions master_options(const RankContext& rank, const Env& env, int ranks) {
  const RunOptions& options = rank.options;
  const GradientOptions& gradients = options.gradients;
  return {.ranks = ranks,
          .timeouts = options.timeouts,
          .checkpoint = options.checkpoint,
          .lanes_to_balance = gradients.count > 0 && gradients.rebalance ? gradients.lanes : 0,
          .time_limit = time_limit(options, env, env.clock->now() - rank.job_began)};
}

RunStatus::Inspection inspection_of(const Diagnosis& diagnosis, const Roster& roster) {
  RunStatus::Inspection found{diagnosis.summary, diagnosis.culprits,
                              roster.hosts_of(diagnosis.culprits)};
  for (const auto& [ranks, lines] : diagnosis.stacks) {
    found.stacks.push_back({static_cast<int>(ranks.size()), ranks, lines});
  }
  return found;
}

// For a failure that the job goes on from.
std::string without_restart_advice(const std::string& message) {
  const std::size_t advice = message.rfind("tart the job again");
  return advice == std::string::npos ? message
                                     : message.substr(0, message.find_last_of(".,;", advice));
}

}  // namespace

// Background threads may outlive this object, so they use their own copy of the poster instead.
template <typename Event>
void MasterLink::post(Event event) {
  context_.post([this, event = std::move(event)]() mutable {
    event();
    perform_actions();
  });
}

MasterLink::MasterLink(Context context, int ranks, bool one_host)
    : context_(std::move(context)),
      times_(context_.rank.options.timeouts.rank, ranks),
      master_(master_options(context_.rank, context_.env, ranks), now()),
      connections_(static_cast<std::size_t>(ranks)) {
  master_.joined(0, host_name(), now());
  if (ranks == 1) return;
  listener_ = std::make_unique<Listener>(
      context_.loop, one_host ? Listener::Scope::kLoopback : Listener::Scope::kAllInterfaces, ranks,
      [this](const std::shared_ptr<Connection>& connection, const std::string& greeting) {
        accept(connection, greeting);
        perform_actions();
      });
}

const Invitation* MasterLink::invitation() const {
  return listener_ ? &listener_->invitation() : nullptr;
}

void MasterLink::receive_locally(ToMaster message) {
  post([this, message = std::move(message)]() mutable { receive(0, std::move(message)); });
}

void MasterLink::receive(int rank, ToMaster message) {
  const auto* beat = std::get_if<to_master::Beat>(&message);
  if (beat != nullptr && pace_) pace_->observe(rank, *beat, now());
  master_.receive(rank, std::move(message), now());
}

void MasterLink::answer_round(std::vector<std::string> payloads) {
  post([this, payloads = std::move(payloads)]() mutable {
    if (payloads.size() == 1) return broadcast(to_rank::RoundAnswer{std::move(payloads.front())});
    for (std::size_t rank = 0; rank < payloads.size(); ++rank) {
      action::Send send{static_cast<int>(rank), to_rank::RoundAnswer{std::move(payloads[rank])}};
      perform(send);
    }
  });
}

void MasterLink::own_run(std::shared_ptr<Store> store, const entry::Claim& claim,
                         std::shared_ptr<Recorder> recorder) {
  const auto replaced = [this, post = context_.post](const Error& error) {
    post([this, error] {
      master_.fail({error.code(), error.what()}, now());
      perform_actions();
    });
  };
  // Made here, since starting threads can throw, and the control thread must not.
  auto requests = std::make_shared<StackRequests>(store, claim);
  post([this, recorder = std::move(recorder), requests = std::move(requests),
        duties = std::make_shared<OwnerDuties>(std::move(store), context_.env, claim, replaced)] {
    owner_ = duties;
    recorder_ = recorder;
    stack_requests_ = requests;
  });
}

void MasterLink::begin_training(TrainingSetup setup, std::int64_t step) {
  post([this, setup = std::move(setup), step] {
    master_.begin_training(setup, now());
    pace_.emplace(master_.members().roster().size(), step, now());
    update_heartbeat();
    owner_->begin_retention();
    events_.started(step);
  });
}

void MasterLink::finish(Outcome outcome, std::int64_t step) {
  using Logged = entry::Finish::Outcome;
  const auto on_logged = [this, outcome](const std::optional<Error>& error) {
    if (error) {
      master_.fail({error->code(), fmt::format("the last checkpoint is saved, but the end of the "
                                               "job could not be logged: {}",
                                               error->what())},
                   now());
    } else if (master_.complete()) {
      events_.finished(outcome);
    }
    perform_actions();
  };
  post([this, outcome, step, on_logged] {
    owner_->finish({.outcome = outcome == Outcome::kStopped ? Logged::kStopped : Logged::kCompleted,
                    .step = step},
                   [post = context_.post, on_logged](const std::optional<Error>& error) {
                     post([on_logged, error] { on_logged(error); });
                   });
  });
}

void MasterLink::disband() {
  post([this] {
    const auto release = [this, post = context_.post] {
      post([this] {
        (void)master_.complete();
        perform_actions();
      });
    };
    recorder_->close(RunHistory::Job::End::kStopped, master_.members().progress(0).step, "",
                     release);
    release_by_ = now() + kFinishGrace;
  });
}

void MasterLink::tick() {
  for (std::size_t rank = 1; rank < connections_.size(); ++rank) {
    const auto& connection = connections_[rank];
    if (!connection || master_.healthy(static_cast<int>(rank))) continue;
    master_.observe_link(static_cast<int>(rank), connection->quiet_for() < 2 * times_.interval,
                         connection->host_answers(), now());
  }
  if (stack_requests_ && stack_requests_->take()) master_.inspect(now());
  master_.tick(now());
  perform_actions();
  update_heartbeat();
  if (release_by_ && now() >= *release_by_) release_ranks();
}

bool MasterLink::all_joined() const { return joined_ == connections_.size(); }

bool MasterLink::flushed() const {
  const std::lock_guard lock(connections_mutex_);
  return std::all_of(connections_.begin(), connections_.end(),
                     [](const auto& connection) { return !connection || connection->flushed(); });
}

void MasterLink::accept(const std::shared_ptr<Connection>& connection,
                        const std::string& greeting_bytes) {
  const auto greeting = wire::decode<Greeting>(greeting_bytes);
  const bool known = greeting && greeting->rank > 0 &&
                     static_cast<std::size_t>(greeting->rank) < connections_.size();
  if (known && !connections_[static_cast<std::size_t>(greeting->rank)]) {
    admit(connection, *greeting);
  } else {
    connection->close();
  }
}

void MasterLink::admit(const std::shared_ptr<Connection>& connection, const Greeting& greeting) {
  const int rank = greeting.rank;
  {
    const std::lock_guard lock(connections_mutex_);
    connections_[static_cast<std::size_t>(rank)] = connection;
  }
  master_.joined(rank, greeting.host, now());
  if (greeting.protocol != kProtocolVersion) {
    master_.fail({ErrorCode::kMismatch,
                  fmt::format("rank {} ({}) has stepwell {} with protocol {}; rank 0 has {} with "
                              "protocol {}. Install one version on every host",
                              rank, greeting.host, greeting.version, greeting.protocol, version(),
                              kProtocolVersion),
                  {rank}},
                 now());
  }
  connection->start(
      [this, rank](const std::string& frame) {
        if (auto message = decode_to_master(frame)) {
          receive(rank, std::move(*message));
        } else {
          master_.left(rank, "it sent something that is not a message", now());
        }
        perform_actions();
      },
      [this, rank](const std::string& reason) {
        master_.left(rank, reason, now());
        perform_actions();
      });

  auto& known = witnesses_.witnesses;
  const bool new_host = greeting.host != master_.members().roster().host(0) &&
                        std::none_of(known.begin(), known.end(),
                                     [&](const auto& w) { return w.host == greeting.host; });
  if (new_host && known.size() < kMaxWitnesses) {
    known.push_back({greeting.host, connection->peer_address(), greeting.witness_port});
  }
  if (++joined_ == connections_.size()) broadcast(witnesses_);
  if (released_) {
    perform_actions();
    connection->send(encode(ToRank(to_rank::End{})));
  }
}

void MasterLink::update_heartbeat() {
  if (!owner_) return;
  const RunOptions& options = context_.rank.options;
  Heartbeat status;
  status.step = context_.rank.mailbox.with([](const Rank& rank) { return rank.progress.step; });
  status.steps = options.steps;
  if (options.steps > status.step) status.next_save_step = options.steps;
  if (const std::int64_t every = options.checkpoint.every_steps; every > 0) {
    const std::int64_t next = ((status.step / every) + 1) * every;
    status.next_save_step = std::min(next, status.next_save_step.value_or(next));
  }
  if (auto saves = master_.save_status()) {
    status.training = true;
    status.next_save_in = saves->next_in;
    status.saving_step = saves->saving_step;
    status.save_waiting_for = std::move(saves->waiting_for);
    status.save_age = saves->age;
    status.save_failures = saves->failures;
    status.save_error = std::move(saves->error);
    status.metrics = recorder_->newest();
    JobLedger::Tick tick{status.step, status.saving_step.has_value()};
    if (const std::optional<Stall> stall = master_.stall()) tick.stall = stall_record(*stall);
    tick.slowness =
        pace_->slow_ranks().review(master_.members().roster(), tick.stall.has_value(), now());
    status.stall = recorder_->observe(std::move(tick), status.save_error);
    pace_->describe(master_.members(), now(), status);
  }
  stack_requests_->describe(now(), status);
  owner_->set_status(std::move(status));
}

RunStatus::Stall MasterLink::stall_record(const Stall& stall) const {
  return {context_.env.clock->unix_ms() - (stall.length / std::chrono::milliseconds(1)),
          stall.length, stall.step, inspection_of(stall.diagnosis, master_.members().roster())};
}

void MasterLink::record_blame(const Problem& problem) {
  update_heartbeat();
  const std::vector<int>& culprits = problem.culprits;
  std::optional<RunStatus::Stall> silence;
  if (!culprits.empty() && !master_.healthy(culprits.front())) {
    silence = stall_record(
        {master_.members().progress(0).step, times_.patience, {problem.message, culprits}});
  }
  recorder_->blame(master_.members().roster().hosts_of(culprits), std::move(silence));
}

void MasterLink::broadcast(const ToRank& message) {
  const std::string frame = encode(message);
  for (const auto& connection : connections_) {
    if (connection) connection->send(frame);
  }
  context_.deliver_locally(message);
}

void MasterLink::release_ranks() {
  if (!std::exchange(released_, true)) broadcast(to_rank::End{});
}

void MasterLink::perform_actions() {
  // The actions after one that throws may be what ends the job.
  std::exception_ptr failure;
  for (Action& next : master_.take_actions()) {
    try {
      std::visit([this](auto& alternative) { perform(alternative); }, next);
    } catch (...) {
      if (!failure) failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

void MasterLink::perform(action::Send& send) {
  if (send.rank == 0) {
    context_.deliver_locally(std::move(send.message));
  } else {
    connections_[static_cast<std::size_t>(send.rank)]->send(encode(send.message));
  }
}

void MasterLink::perform(action::Log& log) { context_.env.log.write(log.level, log.text); }

void MasterLink::perform(action::RoundComplete& round) {
  context_.rank.mailbox.deliver_round(std::move(round.payloads));
}

void MasterLink::perform(action::Abandon& abandon) {
  owner_->abandon({abandon.id, abandon.reason},
                  [this, post = context_.post, number = abandon.number](std::optional<int> writer) {
                    post([this, number, writer] {
                      master_.abandoned(number, writer, now());
                      perform_actions();
                    });
                  });
}

void MasterLink::perform(action::Settled& settled) {
  if (!settled.published) return;
  events_.published(settled.id.step);
  owner_->collect_soon();
}

void MasterLink::perform(action::Inspected& inspected) {
  Diagnosis& found = inspected.diagnosis;
  // Moving ranks answer at different moments, which can look like a deadlock.
  if (!master_.stall()) {
    found.summary = found.culprits.empty() ? "the job is not stalled"
                                           : "the job is not stalled; just now, " + found.summary;
  }
  stack_requests_->answer(inspection_of(found, master_.members().roster()), now());
}

void MasterLink::perform(action::Fail& fail) {
  if (context_.rank.regroups_after(fail.problem.code)) {
    const std::optional<Problem> told = context_.rank.abandoned();
    if (told && told->message == fail.problem.message) return;  // `launch` has said so
    return context_.env.log.write(LogLevel::kWarning, without_restart_advice(fail.problem.message));
  }
  context_.env.log.write(LogLevel::kError, fail.problem.message);
  events_.failed(fail.problem, master_.members().roster().hosts_of(fail.problem.culprits));
}

void MasterLink::perform(action::Close& close) {
  if (!owner_ || close.problem.code == ErrorCode::kNotOwner) {
    if (recorder_) recorder_->stop();
    release_ranks();
    return;
  }
  release_by_ = now() + kFinishGrace;
  const std::int64_t step = master_.members().progress(0).step;
  // The next generation succeeds this one's claim, so the run never looks ended.
  const bool regroups = context_.rank.regroups_after(close.problem.code);
  closing_writes_ = regroups ? 1 : 2;
  const auto written = [this, post = context_.post] {
    post([this] {
      if (--closing_writes_ == 0) release_ranks();
    });
  };
  record_blame(close.problem);
  recorder_->close(RunHistory::Job::End::kFailed, step,
                   regroups ? without_restart_advice(close.problem.message) : close.problem.message,
                   written);
  if (regroups) return;
  owner_->finish({.step = step, .message = close.problem.message},
                 [written](const std::optional<Error>& /*already failing*/) { written(); });
}

}  // namespace stepwell
