#include "launch/elastic/elastic_job.h"

#include <nlohmann/json.hpp>

#include "base/machine.h"
#include "base/overloaded.h"
#include "base/words.h"
#include "launch/event_filter.h"

namespace stepwell::launch {
namespace {

using namespace std::chrono_literals;
using Cause = Rendezvous::Remove::Cause;

constexpr auto kTick = 20ms;
// A member's exit and its last frames come by different ways.
constexpr Duration kLastFrames = 200ms;
// For a process that is on its way out to say why, and to end by itself.
constexpr Duration kLastWords = 5s;
// For a lost member to free its slot, before another host gets its replacement.
constexpr Duration kSlotPatience = 2s;
// Before a host that keeps failing gets a replacement, if no other has room.
constexpr Duration kFailingRest = 5s;

Listener::Scope scope_for(const std::vector<Host>& hosts) {
  const bool local =
      std::ranges::all_of(hosts, [](const Host& host) { return is_this_host(host.name); });
  return local ? Listener::Scope::kLoopback : Listener::Scope::kAllInterfaces;
}

}  // namespace

ElasticJob::ElasticJob(const LaunchPlan& plan, Placement placement, Variables exported,
                       RestartPolicy& policy, StopRequest& stop, Console& console)
    : plan_(plan),
      placement_(std::move(placement)),
      exported_(std::move(exported)),
      policy_(policy),
      stop_(stop),
      console_(console),
      report_(placement_),
      rendezvous_({plan.restarts.ranks, plan.restarts.min_ranks,
                   [] { return Env::system().random_hex(kOwnerTokenDigits); }}),
      slots_(policy.hosts()),
      now_(time_.at(SteadyClock::now())),
      listener_(loop_, scope_for(policy.hosts()), 2 * plan.restarts.ranks,
                std::bind_front(&ElasticJob::admit, this)) {
  exported_[kTokenVariable] = Env::system().random_hex(kTokenDigits);
  exported_[kRendezvousVariable] = to_hex(listener_.invitation().encode());
}

ElasticJob::~ElasticJob() { loop_.stop(); }

Ending ElasticJob::run() {
  int rank = 0;
  for (const Host& host : placement_.hosts) {
    for (int i = 0; i < host.slots; ++i) start_member(host.name, rank++);
  }
  for (const std::string& host : placement_.left_out) slots_.note_lost(host, now_);
  while (!over()) advance();

  ending_ = true;
  for (auto& [number, agent] : agents_) agent.release(now_, false);
  while (!agents_.empty()) advance();
  const auto& finished = rendezvous_.finished();
  if (status_ == 0 && finished && finished->stopped && rendezvous_.stopping()) {
    status_ = kExitStopped;
  }
  Ending ending = report_.ending(status_);
  if (!culprits_.empty()) ending.blamed = culprits_;
  // The policy has heard of these.
  std::erase_if(ending.blamed, [&](const std::string& host) {
    return blamed_in_.contains(host) && blamed_in_.at(host) == rendezvous_.generation();
  });
  return ending;
}

void ElasticJob::admit(const std::shared_ptr<Connection>& connection, const std::string& greeting) {
  const MemberGreeting caller = wire::decode<MemberGreeting>(greeting).value_or(MemberGreeting{0});
  const std::int64_t peer = caller.member;
  mailbox_.post([this, caller, connection] { greet(caller, connection); });
  connection->start(
      [this, peer](std::string frame) {
        mailbox_.post([this, peer, frame = std::move(frame)] {
          peer < 0 ? hear_agent(-peer, frame) : hear_member(peer, frame);
        });
      },
      [this, peer](const std::string& /*reason*/) {
        mailbox_.post([this, peer] { hear_hang_up(peer); });
      });
}

void ElasticJob::greet(const MemberGreeting& greeting, std::shared_ptr<Connection> connection) {
  if (greeting.version != kRegroupVersion) {
    return fail(exit_status(ErrorCode::kInvalid),
                "`launch` and the program that it started have different versions of stepwell; "
                "install one version for both, on all hosts",
                {});
  }
  const auto agent = agents_.find(-greeting.member);
  if (agent != agents_.end() && !agent->second.released()) {
    return agent->second.attach(std::move(connection), now_);
  }
  const auto process = processes_.find(greeting.member);
  if (process == processes_.end() || process->second.removed) return;
  process->second.connection = std::move(connection);
  process->second.hung_up.reset();
  heard_member_ = true;
}

void ElasticJob::hear_member(Id id, const std::string& frame) {
  const auto process = processes_.find(id);
  const std::optional<ToLaunch> message = wire::decode<ToLaunch>(frame);
  if (process == processes_.end() || process->second.removed || !message) return;
  if (std::holds_alternative<to_launch::Notice>(*message)) {
    process->second.on_notice = true;
    // If this host were going, `launch` would have notice too.
    const std::string& host = process->second.slot.host;
    if (!is_this_host(host)) slots_.rest(host, now_ + HostSlots::kRestAfterNotice);
  }
  obey(rendezvous_.receive(id, *message, now_));
}

void ElasticJob::hear_agent(std::int64_t number, const std::string& frame) {
  const auto agent = agents_.find(number);
  const std::optional<FromAgent> message = wire::decode<FromAgent>(frame);
  if (agent == agents_.end() || agent->second.released() || !message) return;
  agent->second.heard(now_);
  std::visit(
      Overloaded{[](const from_agent::Pulse&) {},
                 [&](const from_agent::Event& event) { read_event(event.member, event.json); },
                 [&](const from_agent::Exited& exit) {
                   Process& process = processes_.at(exit.member);
                   process.exited = now_;
                   process.status = exit.status;
                 },
                 [&](const from_agent::Notice&) {
                   slots_.rest(agent->second.host(), now_ + HostSlots::kRestAfterNotice);
                 }},
      *message);
}

void ElasticJob::hear_hang_up(std::int64_t peer) {
  if (peer < 0) return lose_agent(-peer, "was lost with its host's agent");
  const auto process = processes_.find(peer);
  if (process != processes_.end()) process->second.hung_up = now_;
}

void ElasticJob::read_event(Id id, const std::string& json) {
  const auto event = nlohmann::json::parse(json, nullptr, false);
  if (!event.is_object() || !event.contains("event")) return;
  // A later generation's first step is in memory alone, so it is no progress for a restart.
  if (event["event"] == "started" && report_.started()) return;
  if (event["event"] == "published" || rendezvous_.in_generation(id)) report_.read_event(json);
}

void ElasticJob::obey(const Rendezvous::Orders& orders) {
  for (const auto& order : orders) {
    std::visit(
        Overloaded{[&](const Rendezvous::Send& send) {
                     const auto process = processes_.find(send.member);
                     if (process == processes_.end() || !process->second.connection) return;
                     process->second.connection->send(wire::encode(send.message));
                   },
                   [&](const Rendezvous::Remove& removal) { remove(removal); },
                   [&](const Rendezvous::Joined& joined) {
                     slots_.note_joined(processes_.at(joined.member).slot.host);
                   },
                   [&](const Rendezvous::Say& say) { console_.log().write(say.level, say.text); },
                   [&](const Rendezvous::Fall& fall) { fail(fall.status, fall.why, fall.hosts); }},
        order);
  }
}

void ElasticJob::remove(const Rendezvous::Remove& order) {
  const auto found = processes_.find(order.member);
  if (found == processes_.end()) return;
  Process& process = found->second;
  process.removed = now_;
  process.kill_at = now_ + (order.cause == Cause::kLeft ? plan_.stop_timeout
                            : process.hung_up           ? kLastWords
                                                        : 0s);
  const std::string& host = process.slot.host;
  if (order.cause == Cause::kLost) blame(host, kFailingRest);
  // A death costs a step, but a host that computes wrongly harms the run for as long as it is in.
  if (order.cause == Cause::kFaulty) blame(host, RestartPolicy::kBlameMemory);
  const auto agent = agents_.find(process.agent);
  if (order.cause != Cause::kNeverJoined || agent == agents_.end() || agent->second.released())
    return;
  if (!slots_.note_false_start(host, now_)) {
    console_.log().error("{} replacements in a row failed on {}, so it gets no more",
                         HostSlots::kMaxFalseStarts, host);
  }
}

void ElasticJob::fail(int status, const std::string& why, std::vector<std::string> hosts) {
  if (failed_at_) return;
  failed_at_ = now_;
  status_ = status;
  culprits_ = std::move(hosts);
  report_.note_failure(status, why);
}

void ElasticJob::advance() {
  std::vector<pollfd> inputs{{mailbox_.descriptor(), POLLIN, 0}, {stop_.descriptor(), POLLIN, 0}};
  for (auto& [number, agent] : agents_) agent.watch(inputs);
  poll(inputs.data(), inputs.size(), kTick.count());
  now_ = time_.at(SteadyClock::now());
  stop_.wait(0s);
  if (!ending_) {
    mailbox_.run_tasks();
    for (auto next = processes_.begin(); next != processes_.end();) {
      next = attend(next->first, next->second) ? std::next(next) : processes_.erase(next);
    }
    pass_stop_on();
    if (now_ - ticked_at_ >= kTick) tick();
  }
  for (auto next = agents_.begin(); next != agents_.end();) {
    next->second.relay(console_);
    next = next->second.over(now_) ? agents_.erase(next) : std::next(next);
  }
}

void ElasticJob::tick() {
  ticked_at_ = now_;
  const bool pulse = now_ - pulsed_at_ >= kAgentPulse;
  if (pulse) pulsed_at_ = now_;
  for (auto& [number, agent] : agents_) {
    if (agent.released()) continue;
    if (pulse && agent.connected()) agent.send(to_agent::Pulse{rendezvous_.rank_timeout()});
    if (const auto what = agent.fault(now_, rendezvous_.rank_timeout())) lose_agent(number, *what);
  }
  obey(rendezvous_.tick(now_));
  replenish();

  // A host on notice is to have nothing of ours left when it goes.
  std::set<std::int64_t> busy;
  for (const auto& [id, process] : processes_) busy.insert(process.agent);
  for (auto& [number, agent] : agents_) {
    if (!busy.contains(number) && !is_this_host(agent.host())) agent.release(now_, false);
  }
  reap_orphans([&](pid_t pid) {
    return std::ranges::any_of(agents_, [&](const auto& each) { return each.second.owns(pid); });
  });
}

// False once there is nothing more to learn of the member.
bool ElasticJob::attend(Id id, Process& process) {
  if (process.kill_at && now_ >= *process.kill_at && !process.exited) {
    process.kill_at.reset();
    agents_.at(process.agent).send(to_agent::Signal{id, SIGKILL});
  }
  const bool talks = process.connection && !process.hung_up;
  if (process.exited && (!talks || process.removed || now_ - *process.exited > kLastFrames)) {
    // A program that has no use for stepwell ends when all its ranks have.
    if (process.status == 0 && !heard_member_) return true;
    note_exit(id, process);
    slots_.free(process.slot);
    return false;
  }
  // Before the job trains, the exit status is worth a wait: it tells whether a restart can help.
  if (process.hung_up && !process.given_up &&
      (rendezvous_.has_trained() || now_ - *process.hung_up > kLastWords)) {
    process.given_up = true;
    obey(rendezvous_.lose(id, "died", now_));
  }
  return true;
}

void ElasticJob::note_exit(Id id, const Process& process) {
  const int status = process.status;
  const std::string what = status == 0 ? "left the job early"
                           : status == 128 + SIGKILL && rendezvous_.has_trained()
                               ? "died"
                               : "ended with " + describe_status(status);
  // It was given up when its connection closed, before this was known.
  if (process.given_up && status > 128 && status != 128 + SIGKILL) {
    console_.log().warn("that process on {} {}", process.slot.host, what);
  }
  if (rendezvous_.finished() && rendezvous_.in_generation(id)) {
    if (status == kExitStopped && !failed_at_) status_ = status;
    if (status != 0 && status != kExitStopped) {
      fail(status, fmt::format("{} {} after the run's end", rendezvous_.name(id), what),
           {process.slot.host});
    }
  }
  obey(rendezvous_.lose(id, what, now_, std::max(status, 1)));
}

void ElasticJob::lose_agent(std::int64_t number, const std::string& what) {
  const auto agent = agents_.find(number);
  if (agent == agents_.end() || agent->second.released()) return;
  agent->second.relay(console_);
  agent->second.release(now_, true);
  slots_.note_lost(agent->second.host(), now_);
  for (auto next = processes_.begin(); next != processes_.end();) {
    auto& [id, process] = *next;
    if (process.agent != number || process.exited) {
      ++next;
      continue;
    }
    if (rendezvous_.finished() && rendezvous_.in_generation(id)) {
      fail(1, fmt::format("{} {} after the run's end", rendezvous_.name(id), what),
           {process.slot.host});
    }
    obey(rendezvous_.lose(id, what, now_));
    slots_.free(process.slot);
    next = processes_.erase(next);
  }
}

// Once for all the members that a host takes with it. One that keeps failing gets `rest`.
void ElasticJob::blame(const std::string& host, Duration rest) {
  const auto [entry, is_new] = blamed_in_.emplace(host, rendezvous_.generation());
  if (!is_new && std::exchange(entry->second, rendezvous_.generation()) == rendezvous_.generation())
    return;
  policy_.blame(host, SteadyClock::now().time_since_epoch());
  if (std::ranges::count(policy_.placement().left_out, host) > 0) {
    console_.log().warn("{} keeps failing, so it gets no replacement for {}", host,
                        format_duration(rest));
    slots_.rest(host, now_ + rest);
  }
}

void ElasticJob::replenish() {
  if (!rendezvous_.has_trained() || rendezvous_.stopping() || rendezvous_.finished() || failed_at_)
    return;
  int members = 0;
  std::set<std::string> on_notice;
  for (const auto& [id, process] : processes_) {
    if (process.on_notice) {
      on_notice.insert(process.slot.host);
    } else if (!process.removed || now_ - *process.removed < kSlotPatience) {
      ++members;
    }
  }
  const int ranks = rendezvous_.most_ranks();
  for (; members < ranks + (plan_.standby ? 1 : 0); ++members) {
    const std::optional<std::string> host =
        slots_.choose(policy_.placement().left_out, on_notice, members >= ranks, now_);
    if (!host) return;
    console_.log().info("starting a {} on {}", members >= ranks ? "standby" : "replacement", *host);
    start_member(*host, std::max(plan_.restarts.ranks - 1, 1));
  }
}

void ElasticJob::start_member(const std::string& host, int rank) {
  auto agent = std::ranges::find_if(agents_, [&](const auto& each) {
    return each.second.host() == host && !each.second.released();
  });
  if (agent == agents_.end()) {
    const std::int64_t number = ++last_number_;
    agent =
        agents_.try_emplace(number, plan_, host, number, exported_.at(kRendezvousVariable), now_)
            .first;
  }
  const Id id = ++last_number_;
  const HostSlots::Slot slot = slots_.take(host);
  processes_.emplace(id, Process{slot, agent->first});
  rendezvous_.add(id, host == "localhost" ? host_name() : host, now_);
  Variables variables = exported_;
  variables[kMemberVariable] =
      MemberStart{id, rank, std::max(placement_.ranks, rank + 1), slot.local_rank}.encode();
  agent->second.start({id, plan_.launcher.command, std::move(variables), slot.local_rank});
}

void ElasticJob::pass_stop_on() {
  if (!stop_.requested() || std::exchange(passed_stop_, true)) return;
  if (rendezvous_.finished()) {
    for (const auto& [id, process] : processes_) {
      if (!process.exited)
        agents_.at(process.agent).send(to_agent::Signal{id, plan_.rank_signal()});
    }
  } else if (rendezvous_.generation() > 0) {
    console_.log().info("asking all ranks to save and stop{}",
                        stop_.interrupted() ? "; press Ctrl-C again to stop at once" : "");
    obey(rendezvous_.stop(now_));
  }
}

bool ElasticJob::over() {
  if (stop_.urgent()) return true;
  // No rank has anything to save.
  if (stop_.requested() && rendezvous_.generation() == 0 && !failed_at_) {
    status_ = 128 + SIGTERM;
    return true;
  }
  const auto runs = [&](const auto& each) {
    const bool awaited = rendezvous_.in_generation(each.first) || !rendezvous_.has_trained();
    return !each.second.exited && (awaited || (failed_at_ && each.second.hung_up));
  };
  if (failed_at_) {
    // Only a rank that has connected can have heard of the failure.
    const auto may_speak = [&](const auto& each) { return runs(each) && each.second.connection; };
    return now_ - *failed_at_ > kLastWords || std::ranges::none_of(processes_, may_speak);
  }
  if (!stopping_since_ && (stop_.requested() || rendezvous_.stopping() || report_.stopped() ||
                           status_ == kExitStopped)) {
    stopping_since_ = now_;
  }
  if (stopping_since_ && now_ - *stopping_since_ > plan_.stop_timeout) {
    console_.log().error("the job has not stopped within {} (--stop-timeout), so it is killed",
                         format_duration(plan_.stop_timeout));
    if (status_ == 0) status_ = 1;
    return true;
  }
  if (!heard_member_) return std::ranges::none_of(processes_, runs);
  return rendezvous_.finished() && std::ranges::none_of(processes_, [&](const auto& each) {
           return rendezvous_.in_generation(each.first);
         });
}

}  // namespace stepwell::launch
