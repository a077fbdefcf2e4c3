#include "tools/doctor/rank_checks.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/error.h"
#include "base/machine.h"
#include "base/text.h"
#include "base/wire.h"
#include "coordinator/handshake.h"
#include "coordinator/wire_types.h"
#include "storage/run/log/log_files.h"
#include "tools/doctor/store_checks.h"

namespace stepwell {

STEPWELL_WIRE_FIELDS(Checkup::Rank, it.host, it.processor, it.versions)
STEPWELL_WIRE_FIELDS(Checkup::Check, it.name, it.outcome, it.detail)
STEPWELL_WIRE_FIELDS(Checkup, it.checks, it.failure)
constexpr Findings::Outcome wire_last(Findings::Outcome /*any*/) {
  return Findings::Outcome::kSkipped;
}

namespace {

constexpr int kRankRaces = 8;
constexpr std::size_t kSumFloats = 4 * kMiB;
constexpr int kSumSteps = 5;
constexpr Duration kQuietWait = std::chrono::seconds(15);

// Empty if this rank reads what rank 0 wrote.
std::string why_blind(Scratch& scratch) {
  try {
    const std::string key = scratch.key(std::string(kMarkerName));
    const auto seen = [&] { return scratch.store().read(key, kKiB) == scratch.folder(); };
    if (outwait_absence(scratch.store(), scratch.env(), seen)) return "";
    return fmt::format("what rank 0 wrote is not in {}", scratch.store().url(""));
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kInterrupted) throw;
    return error.what();
  }
}

// "yes", "no", or why it failed.
std::string try_create(Scratch& scratch, const std::string& key, const std::string& content) {
  try {
    return scratch.store().create(key, content) == Store::Created::kYes ? "yes" : "no";
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kInterrupted) throw;
    return error.what();
  }
}

// One check as it went on all ranks: rank 0's words if all went well, and else those of the others.
Checkup::Check merged(Checkup::Check first, const std::vector<Checkup>& ranks,
                      const Roster& roster) {
  constexpr std::size_t kMostShown = 3;
  std::map<Findings::Outcome, std::map<std::string, std::vector<int>>> found;
  for (int rank = 0; rank < roster.size(); ++rank) {
    for (const Checkup::Check& check : ranks[rank].checks) {
      if (check.name == first.name) found[check.outcome][check.detail].push_back(rank);
    }
  }
  using enum Findings::Outcome;
  if (found.size() == 1 && (found.contains(kOk) || found.contains(kSkipped))) return first;
  const auto worst = found.contains(kFailed)    ? kFailed
                     : found.contains(kWarning) ? kWarning
                                                : kSkipped;
  // The rarest first: many ranks say the same when they have waited for one.
  std::vector<std::pair<std::string, std::vector<int>>> reports(found[worst].begin(),
                                                                found[worst].end());
  std::ranges::sort(reports, {},
                    [](const auto& it) { return std::pair(it.second.size(), it.second.front()); });
  std::vector<std::string> lines;
  lines.reserve(reports.size());
  for (const auto& [detail, those] : reports) lines.push_back(roster.name(those) + ": " + detail);
  return {first.name, worst == kFailed ? kFailed : kWarning, join(lines, "; ", kMostShown)};
}

}  // namespace

RankChecks::RankChecks(const Group& group, Env env, const Interruption& interruption)
    : env_(std::move(env)), interruption_(interruption), rank_(group.rank()) {
  try {
    communicator_ = group.communicator().duplicate(deadline_for("all ranks to begin"));
  } catch (const Error&) {
    group.communicator().mark_broken();
    throw;
  }
}

Poll RankChecks::deadline_for(const std::string& what, Duration extra) const {
  return [this, what, limit = kPatience + extra, began = env_.clock->now(),
          told = false]() mutable {
    interruption_.check();
    const Duration waited = env_.clock->now() - began;
    if (rank_ == 0 && waited > kQuietWait && !std::exchange(told, true)) {
      env_.log.info("waiting up to {} for {}", format_duration(limit), what);
    }
    if (waited <= limit) return;
    throw make_error(ErrorCode::kRankFailed,
                     "rank {} ({}) has waited {} for {}; look for a rank that is frozen or cut off",
                     rank_, host_name(), format_duration(limit), what);
  };
}

std::string RankChecks::share(std::string message, const std::string& what, Duration extra) {
  communicator_->broadcast(message, deadline_for(what, extra));
  return message;
}

std::vector<std::string> RankChecks::gather(const std::string& message, const std::string& what) {
  return communicator_->all_gather(message, deadline_for(what));
}

void RankChecks::check_software(Findings& findings) {
  Checkup::Rank self{host_name(), false, processor_type(), communicator_->versions()};
  self.versions["stepwell"] = version();
  std::vector<Checkup::Rank>& ranks = findings.diagnosis.ranks;
  std::vector<std::string> processors;
  std::set<std::string> libraries;
  for (const std::string& bytes : gather(wire::encode(self), "the ranks' versions")) {
    ranks.push_back(wire::decode<Checkup::Rank>(bytes).value_or(Checkup::Rank{}));
    roster_.hosts.push_back(ranks.back().host);
    processors.push_back(ranks.back().processor);
    for (const auto& [name, value] : ranks.back().versions) libraries.insert(name);
  }
  findings.check("versions", [&] {
    std::vector<std::string> odd;
    for (const std::string& name : libraries) {
      std::vector<std::string> values;
      values.reserve(ranks.size());
      for (const Checkup::Rank& rank : ranks) {
        values.push_back(rank.versions.contains(name) ? rank.versions.at(name) : "(none)");
      }
      if (auto line = describe_odd_ranks(roster_, name, values)) odd.push_back(std::move(*line));
    }
    if (odd.empty()) return "the same on all ranks";
    throw make_error(ErrorCode::kMismatch, "{}; a job needs the same software on every rank",
                     join(odd, "; "));
  });
  if (const auto odd = describe_odd_ranks(roster_, "processor type", processors)) {
    findings.add("processors", Findings::Outcome::kWarning,
                 *odd + "; results will not be the same bit for bit at every rank count");
  } else {
    findings.add("processors", Findings::Outcome::kOk, "the same type on all ranks");
  }
}

void RankChecks::merge(const Findings& own, Findings& findings) {
  Checkup& all = findings.diagnosis;
  std::vector<Checkup> ranks;
  for (const std::string& bytes : gather(wire::encode(own.diagnosis), "the ranks' findings")) {
    ranks.push_back(wire::decode<Checkup>(bytes).value_or(Checkup{}));
    if (!all.failure) all.failure = ranks.back().failure;
  }
  auto place = all.checks.begin();
  for (const Checkup::Check& check : own.diagnosis.checks) {
    place = all.checks.insert(place, merged(check, ranks, roster_)) + 1;
  }
}

void RankChecks::check_storage(Scratch* scratch, const std::string& why_not, Findings& findings) {
  const std::vector<std::string> reasons = gather(
      scratch != nullptr ? why_blind(*scratch) : why_not, "the ranks to look at the storage");
  std::vector<int> seeing;
  std::vector<int> blind;
  for (std::size_t rank = 0; rank < reasons.size(); ++rank) {
    findings.diagnosis.ranks[rank].sees_storage = reasons[rank].empty();
    (reasons[rank].empty() ? seeing : blind).push_back(static_cast<int>(rank));
  }
  if (blind.empty()) {
    findings.add("shared storage", Findings::Outcome::kOk,
                 fmt::format("all {} ranks see it", seeing.size()));
  } else {
    findings.add(
        "shared storage", Findings::Outcome::kWarning,
        fmt::format("{} cannot see it ({}); a job still works, but more slowly: other ranks "
                    "do the saving and loading for them",
                    roster_.name(blind), reasons[static_cast<std::size_t>(blind.front())]));
  }
  if (seeing.size() < 2 || seeing.front() != 0) {
    return findings.add("racing ranks", Findings::Outcome::kSkipped,
                        "it needs two ranks that see the storage");
  }
  race(std::ranges::binary_search(seeing, rank_) ? scratch : nullptr, seeing, findings);
}

void RankChecks::race(Scratch* scratch, const std::vector<int>& racers, Findings& findings) {
  const auto name_of = [](int race) { return fmt::format("ranks-{}", race); };
  const auto content_of = [](int rank) { return fmt::format("rank {}", rank); };
  // Each gather is also the starting signal for the next race.
  std::vector<std::vector<std::string>> answers;
  for (int race = 0; race < kRankRaces; ++race) {
    const std::string answer =
        scratch != nullptr ? try_create(*scratch, scratch->key(name_of(race)), content_of(rank_))
                           : "";
    answers.push_back(gather(answer, "the ranks to create an object"));
    const auto failed = [](const std::string& it) {
      return !it.empty() && it != "yes" && it != "no";
    };
    if (std::ranges::any_of(answers.back(), failed)) break;
  }
  if (rank_ != 0) return;
  findings.check("racing ranks", [&] {
    for (std::size_t race = 0; race < answers.size(); ++race) {
      std::vector<std::string> contents;
      std::vector<bool> told_yes;
      for (const int rank : racers) {
        const std::string& answer = answers[race][static_cast<std::size_t>(rank)];
        if (answer != "yes" && answer != "no") {
          throw make_error(ErrorCode::kStorage, "{} sees the storage, but cannot write: {}",
                           roster_.name(rank), answer);
        }
        contents.push_back(content_of(rank));
        told_yes.push_back(answer == "yes");
      }
      judge_race(*scratch, scratch->key(name_of(static_cast<int>(race))), contents, told_yes);
    }
    return fmt::format("one winner in each of {} races between {} ranks", kRankRaces,
                       racers.size());
  });
}

// One lane a rank, with values whose sum is exact in any order.
double RankChecks::time_sum(Reduce reduce, bool& right) {
  constexpr std::size_t kPattern = 7;
  const int ranks = roster_.size();
  const auto sum = communicator_->make_sum({.count = kSumFloats, .lanes = ranks, .reduce = reduce},
                                           deadline_for("an allreduce"));
  LaneSplit split;
  for (int lane = 0; lane <= ranks; ++lane) split.push_back(lane);
  std::vector<double> times;
  for (int step = 0; step < kSumSteps; ++step) {
    const Poll poll = deadline_for("an allreduce");
    sum->begin_step(split, poll);
    const std::span<float> gradient = sum->next_lane()->gradient;
    for (std::size_t i = 0; i < gradient.size(); ++i)
      gradient[i] = static_cast<float>(i % kPattern);
    (void)communicator_->all_gather("", poll);  // so that a late start is not counted
    const Instant began = env_.clock->now();
    STEPWELL_CHECK(!sum->next_lane());
    const std::span<const float> total = sum->finish(poll);
    times.push_back(to_seconds(env_.clock->now() - began));
    for (std::size_t i = 0; step == 0 && i < total.size(); ++i) {
      right = right && total[i] == static_cast<float>(i % kPattern * roster_.hosts.size());
    }
  }
  return median(times);
}

void RankChecks::check_allreduce(Findings& findings) {
  for (const auto& [reduce, word] : {std::pair(Reduce::kExact, "exact"), {Reduce::kFast, "fast"}}) {
    bool right = true;
    const double seconds = time_sum(reduce, right);
    const std::vector<std::string> faults = gather(right ? "" : "wrong", "an allreduce");
    std::vector<int> wrong;
    for (std::size_t rank = 0; rank < faults.size(); ++rank) {
      if (!faults[rank].empty()) wrong.push_back(static_cast<int>(rank));
    }
    const std::string name = fmt::format("allreduce {}", word);
    if (!wrong.empty()) {
      findings.fail(name,
                    make_error(ErrorCode::kFailed,
                               "{} got a wrong sum; check the memory, the network and MPI there",
                               roster_.name(wrong)));
      continue;
    }
    constexpr std::uint64_t kBytes = kSumFloats * sizeof(float);
    const double rate = static_cast<double>(kBytes) / seconds;
    findings.measure(fmt::format("allreduce_{}_bytes_per_second", word), rate);
    findings.add(name, Findings::Outcome::kOk,
                 fmt::format("{} of gradients summed in {:.1f} ms: {}", format_bytes(kBytes),
                             1000 * seconds, format_rate(rate)));
  }
}

}  // namespace stepwell
