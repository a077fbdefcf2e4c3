#include <set>

#include "cli/log.h"
#include "cli/output.h"
#include "cli/sweep/roles.h"
#include "cli/sweep/slots.h"
#include "cli/words.h"
#include "tools/trials/record.h"

namespace stepwell::cli {
namespace {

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

  int run(const Signals& signals, bool json) {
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
    say_result(json);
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
        std::optional<TrialOrder> order = dispatcher_.next(SteadyClock::now());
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
      dispatcher_.take(*report, SteadyClock::now());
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

  void say_result(bool json) const {
    const SweepTally& tally = dispatcher_.tally();
    if (by_other_command_ > 0) {
      log_.warn("skipped {} that another command finished; another root runs them anew",
                count_of(by_other_command_, "trial"));
    }
    if (tally.failed > 0) {
      log_.info("a trial's output is in {}/NAME/{}", terms_.root, kTrialOutputKey);
    }
    if (json) {
      return print_result(fmt::format(
          R"({{"trials":{},"completed":{},"skipped":{},"failed":{},"unfinished":{},"elsewhere":{}}})"
          "\n",
          tally.trials, tally.completed, tally.skipped, tally.failed, tally.unfinished(),
          tally.elsewhere));
    }
    std::string line =
        fmt::format("{}: {} completed", count_of(tally.trials, "trial"), tally.completed);
    for (const auto& [count, words] :
         {std::pair(tally.skipped, "complete already"), std::pair(tally.failed, "failed"),
          std::pair(tally.unfinished(), "unfinished"),
          std::pair(tally.elsewhere, "left to other tasks")}) {
      if (count > 0) line += fmt::format(", {} {}", count, words);
    }
    const bool again = tally.failed + tally.unfinished() > 0;
    print_result(line + (again ? "; run it again to resume those\n" : "\n"));
  }

  const SweepTerms& terms_;
  SweepLinks& links_;
  SweepInbox& inbox_;
  Log log_;
  Dispatcher dispatcher_;
  Slots slots_;
  std::map<int, std::set<int>> busy_;  // the trials that each living rank has
  std::set<int> awaited_;
  std::set<int> checked_;  // ranks, for whether they share the root
  int unrecorded_ = 0;     // in a row
  int by_other_command_ = 0;
  bool said_stop_ = false;
};

}  // namespace

int lead_sweep(SweepPlan plan, const SweepTerms& terms, SweepLinks& links, SweepInbox& inbox,
               const Signals& signals, bool json) {
  return SweepMaster(std::move(plan), terms, links, inbox).run(signals, json);
}

}  // namespace stepwell::cli
