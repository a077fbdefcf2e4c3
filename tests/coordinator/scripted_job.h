#pragma once

#include <set>

#include "coordinator/master.h"
#include "tests/support/helpers.h"

namespace stepwell {

using namespace std::chrono_literals;
using Activity = Progress::Activity;

// A master with four scripted ranks on hosts n0 to n3, whose time moves only in `pass`.
class ScriptedJob {
 public:
  static constexpr int kRanks = 4;

  explicit ScriptedJob(MasterOptions options = {}) : master(sized(options), now) {
    for (int rank = 0; rank < kRanks; ++rank) master.joined(rank, "n" + std::to_string(rank), now);
    master.begin_training({{0, 1, 2, 3}, 0}, now);
  }

  void from(int rank, const ToMaster& message) {
    // Through the wire format, as in a real job.
    master.receive(rank, *decode_to_master(encode(message)), now);
    collect();
  }

  void is(int rank, Activity activity, std::uint64_t meetings, Duration limit = {}) {
    Progress& at = progress.at(static_cast<std::size_t>(rank));
    at = {at.changes + 1, meetings, 7, activity, "the sum", limit};
  }

  void pass(Duration time) {
    for (const Instant end = now + time; now < end;) {
      now += 100ms;
      for (int rank = 0; rank < kRanks; ++rank) {
        if (!silent.contains(rank)) {
          from(rank, to_master::Beat{progress.at(static_cast<std::size_t>(rank)), pace});
        }
      }
      master.tick(now);
      collect();
      answer();
    }
  }

  void answer() {
    const std::optional<to_rank::Inspect> open = std::exchange(question, std::nullopt);
    if (!open) return;
    for (auto [rank, sight] : sights) {
      sight.number = open->number;
      if (!open->stacks) sight.stack = sight.place = "";
      for (auto& counter : sight.counters) counter.age = now - stepped_at;
      from(rank, sight);
    }
  }

  void step(Duration took) {
    pass(took - 100ms);
    pace.recent_step = took;
    for (Progress& at : progress) at = {at.changes + 1, at.meetings, at.step + 1};
    pass(100ms);
    stepped_at = now;
  }

  void begin_save(std::int64_t step) {
    ++number;
    for (int rank = 0; rank < kRanks; ++rank) {
      from(rank, to_master::SaveBegun{number, {step, "0123abcd", 1}});
    }
  }

  void write(std::initializer_list<int> ranks,
             const std::map<int, std::uint64_t>& digests = {{0, 1}}) {
    for (const int rank : ranks) from(rank, to_master::ShardsWritten{number, "report", digests});
  }

  void fail_save(std::int64_t step) {
    begin_save(step);
    from(2, to_master::ShardsWritten{number, "", {}, Problem{ErrorCode::kNoSpace, "disk full"}});
    write({0, 1, 3});
    master.abandoned(number, std::nullopt, now);
    collect();
  }

  void collect() {
    for (Action& next : master.take_actions()) {
      if (auto* send = std::get_if<action::Send>(&next)) {
        (std::holds_alternative<to_rank::Elected>(send->message) ? elected : asked)
            .push_back(send->rank);
      }
      if (auto* entry = std::get_if<action::Log>(&next)) log += entry->text + "\n";
      if (auto* fail = std::get_if<action::Fail>(&next)) failure = fail->problem;
      if (auto* seen = std::get_if<action::Inspected>(&next)) inspected = seen->diagnosis;
      if (std::holds_alternative<action::Abandon>(next)) ++abandons;
      if (std::holds_alternative<action::Close>(next)) closed = true;
      if (auto* all = std::get_if<action::Broadcast>(&next)) {
        if (auto* v = std::get_if<to_rank::SaveVerdict>(&all->message)) verdicts.push_back(*v);
        if (auto* d = std::get_if<to_rank::Decision>(&all->message)) decisions.push_back(*d);
        if (auto* q = std::get_if<to_rank::Inspect>(&all->message)) question = *q;
        if (std::holds_alternative<to_rank::Proposal>(all->message)) ++proposals;
      }
    }
  }

  Instant now{};
  Master master;
  std::array<Progress, kRanks> progress{};
  Pace pace;
  Instant stepped_at{};
  std::map<int, to_master::Inspection> sights;  // what each rank answers, if anything
  std::set<int> silent;
  std::int64_t number = 0;

  std::vector<int> elected;
  std::vector<int> asked;
  std::vector<to_rank::SaveVerdict> verdicts;
  std::vector<to_rank::Decision> decisions;
  std::optional<to_rank::Inspect> question;
  std::optional<Diagnosis> inspected;
  int abandons = 0;
  int proposals = 0;
  std::optional<Problem> failure;
  bool closed = false;
  std::string log;

 private:
  static MasterOptions sized(MasterOptions options) {
    options.ranks = kRanks;
    return options;
  }
};

}  // namespace stepwell
