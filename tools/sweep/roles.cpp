#include "tools/sweep/roles.h"

#include <set>

#include "base/error.h"
#include "base/logger.h"
#include "base/machine.h"
#include "base/words.h"
#include "tools/sweep/slots.h"
#include "tools/trials/record.h"

namespace stepwell::sweep {
namespace {

// How soon a signal, or a trial that is due for another look, is noticed.
inline constexpr Duration kSweepPoll = std::chrono::milliseconds(20);

// So many folders in a row that cannot be used mean that the root cannot.
constexpr int kMaxUnrecorded = 5;

class SweepMaster {
 public:
  SweepMaster(SweepPlan plan, const SweepTerms& terms, SweepLinks& links, SweepInbox& inbox)
      : terms_(terms),
        links_(links),
        inbox_(inbox),
        dispatcher_(std::move(plan.trials), plan.in_array),
        slots_(terms.root, terms.jobs, terms.threads, 0, inbox) {
    for (int rank = 0; rank < links.size(); ++rank) busy_[rank] = {};
  }

  int run(const launch::Signals& signals, const ShowTally& show) {
    log_.info("{} under {}, {} at a time", count_of(dispatcher_.tally().trials, "trial"),
              terms_.root, links_.size() * terms_.jobs);
    while (!dispatcher_.done()) {
      if (const std::optional<int> number = signals.take()) {
        stop(*number == SIGINT && dispatcher_.stopping());
      }
      hand_out();
      if (const std::optional<SweepLetter> letter = inbox_.pop(kSweepPoll)) receive(*letter);
    }
    const SweepTally& tally = dispatcher_.tally();
    const int status = tally.failed > 0 ? 1 : tally.unfinished() > 0 ? kExitStopped : 0;
    // Before any rank exits, since a launcher may then end the others.
    add_advice();
    show(tally);
    const bool rank_lost = std::ssize(busy_) < links_.size();
    send_to_others(SweepEnd{status, rank_lost});
    links_.close(rank_lost);
    return status;
  }

 private:
  void send_to_others(const SweepMessage& message) {
    for (const auto& [rank, trials] : busy_) {
      if (rank != 0) links_.send(rank, message);
    }
  }

  void stop(bool kill) {
    if (!std::exchange(said_stop_, true)) {
      log_.info("asking the running trials to save and stop; Ctrl-C now kills them");
    }
    dispatcher_.stop();
    slots_.stop(kill);
    send_to_others(SweepStop{kill});
  }

  // A slot of each rank in turn, which spreads a short sweep over the hosts.
  void hand_out() {
    for (int level = 0; level < terms_.jobs; ++level) {
      for (auto& [rank, trials] : busy_) {
        if (std::ssize(trials) > level) continue;
        std::optional<TrialOrder> order = dispatcher_.next(launch::SteadyClock::now());
        if (!order) return;
        trials.insert(order->index);
        rank == 0 ? slots_.give(std::move(*order)) : links_.send(rank, *order);
      }
    }
  }

  void receive(const SweepLetter& letter) {
    const auto sender = busy_.find(letter.rank);
    if (sender == busy_.end()) return;
    if (const auto* report = std::get_if<TrialReport>(&letter.message)) {
      if (sender->second.erase(report->index) == 0) return;
      dispatcher_.take(*report, launch::SteadyClock::now());
      say(*report, letter.rank);
      if (report->kind == TrialReport::Kind::kCompleted) check_shared(report->index, letter.rank);
      unrecorded_ = report->kind == TrialReport::Kind::kUnrecorded ? unrecorded_ + 1 : 0;
      if (unrecorded_ == kMaxUnrecorded) {
        log_.error("starting no more trials, as {} cannot be used", terms_.root);
        dispatcher_.stop();
      }
    } else if (const auto* lost = std::get_if<PeerLost>(&letter.message)) {
      log_.warn("going on without {}: {}", links_.name(letter.rank), lost->reason);
      for (const int index : sender->second) dispatcher_.give_back(index);
      busy_.erase(sender);
      links_.drop(letter.rank);
    } else {
      stop(false);
    }
  }

  void check_shared(int index, int rank) {
    if (rank == 0 || !checked_.insert(rank).second || slots_.sees_trial(dispatcher_.name(index))) {
      return;
    }
    log_.warn(
        "{} has a {} of its own, so `stepwell best` and later sweeps miss its trials; use a shared "
        "disk or a bucket",
        links_.name(rank), terms_.root);
  }

  void say(const TrialReport& report, int rank) {
    using Kind = TrialReport::Kind;
    const SweepTally& tally = dispatcher_.tally();
    const std::string& name = dispatcher_.name(report.index);
    const std::string count = fmt::format("[{}/{}]", tally.settled(), tally.trials);
    const std::string where = links_.size() > 1 ? " on " + links_.name(rank) : "";
    if (report.kind == Kind::kCompleted) {
      log_.info("{} {} completed{} {}", count, name, where, report.message);
    } else if (report.kind == Kind::kFailed || report.kind == Kind::kUnrecorded) {
      log_.error("{} {} failed{}: {}", count, name, where, report.message);
    } else if (report.kind == Kind::kStopped) {
      log_.info("{} stopped{}", name, where);
    } else if (report.kind == Kind::kSkipped && !report.message.empty()) {
      ++by_other_command_;
    } else if (report.kind == Kind::kHeld && !report.message.empty() &&
               dispatcher_.only_waiting() && awaited_.insert(report.index).second) {
      log_.info("waiting for {}, which {} {}", name, report.message,
                report.holder.dead ? "had when it died" : "has");
    }
  }

  void add_advice() const {
    const SweepTally& tally = dispatcher_.tally();
    if (by_other_command_ > 0) {
      log_.warn("skipped {} that another command finished; another root runs them anew",
                count_of(by_other_command_, "trial"));
    }
    if (tally.failed > 0) {
      log_.info("a trial's output is in {}/NAME/{}", terms_.root, kTrialOutputKey);
    }
  }

  const SweepTerms& terms_;
  SweepLinks& links_;
  SweepInbox& inbox_;
  Logger log_;
  Dispatcher dispatcher_;
  Slots slots_;
  std::map<int, std::set<int>> busy_;  // the trials that each living rank has
  std::set<int> awaited_;
  std::set<int> checked_;  // ranks, for whether they share the root
  int unrecorded_ = 0;     // in a row
  int by_other_command_ = 0;
  bool said_stop_ = false;
};

// Any other rank runs what it is given. Returns the master's exit status.
int serve_sweep(int rank, const SweepTerms& terms, SweepLinks& links, SweepInbox& inbox,
                const launch::Signals& signals) {
  Slots slots(terms.root, terms.jobs, terms.threads, rank, inbox);
  while (true) {
    if (signals.take()) {
      slots.stop(false);
      links.send(0, SweepStop{});
    }
    std::optional<SweepLetter> letter = inbox.pop(kSweepPoll);
    if (!letter) continue;
    SweepMessage& message = letter->message;
    if (auto* order = std::get_if<TrialOrder>(&message)) {
      slots.give(std::move(*order));
    } else if (const auto* stop = std::get_if<SweepStop>(&message)) {
      slots.stop(stop->kill);
    } else if (const auto* end = std::get_if<SweepEnd>(&message)) {
      links.close(end->rank_lost);
      return end->status;
    } else if (const auto* lost = std::get_if<PeerLost>(&message)) {
      throw make_error(ErrorCode::kRankFailed,
                       "{} has lost the sweep's master, {}: {}; run the sweep again to resume",
                       links.name(rank), links.name(0), lost->reason);
    } else {
      links.send(0, message);
    }
  }
}

SweepTerms terms_for(const SweepPlan& plan, int ranks) {
  const int processors = granted_processors();
  const int jobs = plan.jobs.value_or(ranks > 1 ? 1 : std::max(1, processors / plan.threads));
  // Ranks that are not bound see all processors of their host, which only Slurm shares out.
  const bool own_processors = ranks == 1 || environment_variable("SLURM_CPUS_PER_TASK").has_value();
  return {.root = plan.root,
          .jobs = std::min(jobs, static_cast<int>(plan.trials.size())),
          .threads = own_processors ? std::max(1, processors / jobs) : 1,
          .timeout = plan.rank_timeout};
}

}  // namespace

int run(const std::function<SweepPlan()>& make_plan, const ShowTally& show) {
  const launch::Signals signals({SIGUSR1});
  const Group group = Group::from_launcher();
  SweepInbox inbox;
  SweepLinks links(group, inbox);
  if (group.rank() != 0) {
    const SweepTerms terms = links.agree({});
    if (terms.refused != 0) return terms.refused;
    return serve_sweep(group.rank(), terms, links, inbox, signals);
  }
  SweepPlan plan;
  SweepTerms terms;
  try {
    plan = make_plan();
    terms = terms_for(plan, group.size());
  } catch (const Error& error) {
    if (group.size() == 1) throw;
    // Said first, since the launcher ends this rank as soon as another has exited.
    Logger().error("{}", error.what());
    return links.agree({.refused = exit_status(error.code())}).refused;
  }
  links.agree(terms);
  return SweepMaster(std::move(plan), terms, links, inbox).run(signals, show);
}

}  // namespace stepwell::sweep
