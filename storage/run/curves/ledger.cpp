#include "storage/run/curves/ledger.h"

#include <algorithm>
#include <cmath>

#include "base/env.h"
#include "base/words.h"

namespace stepwell {
namespace {

using Cause = Ledger::Cause;

// In the order of Cause.
constexpr std::array<const char*, Ledger::kCauses> kCauseNames{
    "training",     "start_up", "restoring",  "save_pauses",
    "steps_redone", "stalls",   "slow_ranks", "between_jobs"};

// So that the causes can be added up in nanoseconds, whatever the clocks said.
constexpr Duration kMostSpent = std::chrono::years(20);
constexpr std::size_t kMaxMarks = 128;
constexpr std::size_t kMaxLedgerHosts = 256;
constexpr std::size_t kMaxHostNameBytes = 128;
constexpr std::int64_t kMostEvents = 1'000'000'000'000;

constexpr std::int64_t kFailuresForAdvice = 2;
constexpr std::int64_t kSavesForAdvice = 3;

double ratio(Duration part, Duration whole) {
  return whole > Duration::zero() ? to_seconds(part) / to_seconds(whole) : 0;
}

void add_mark(std::vector<Ledger::Mark>& marks, const Ledger::Mark& mark) {
  if (!marks.empty() && marks.back().step >= mark.step) return;
  marks.push_back(mark);
  if (marks.size() <= kMaxMarks) return;
  // Of the older half, the one whose neighbours lie closest together.
  const auto width = [](auto at) { return (at + 1)->step - (at - 1)->step; };
  auto spare = marks.begin() + 1;
  for (auto at = spare; at != marks.begin() + (kMaxMarks / 2); ++at) {
    if (width(at) < width(spare)) spare = at;
  }
  marks.erase(spare);
}

Json encode_spent(const Spent& spent) {
  const auto most = static_cast<double>(Fields::kLargest);
  return {{"ms", std::chrono::round<std::chrono::milliseconds>(spent.time).count()},
          {"rank_ms", std::llround(std::min(spent.rank_seconds * 1000, most))}};
}

Spent decode_spent(const Fields& in) {
  return {in.milliseconds("ms"), static_cast<double>(in.integer("rank_ms")) / 1000};
}

std::vector<std::pair<std::string, Ledger::Host>> costliest(const Ledger& ledger) {
  std::vector<std::pair<std::string, Ledger::Host>> hosts(ledger.hosts.begin(), ledger.hosts.end());
  std::ranges::stable_sort(hosts, std::greater(),
                           [](const auto& host) { return host.second.cost.rank_seconds; });
  hosts.resize(std::min(hosts.size(), kMaxLedgerHosts));
  return hosts;
}

// Daly's refinement of Young's sqrt(2 * pause * time between failures).
double best_interval(double pause, double between_failures) {
  const double load = pause / (2 * between_failures);
  if (!(load < 1)) return between_failures;
  return (std::sqrt(2 * pause * between_failures) * (1 + (std::sqrt(load) / 3) + (load / 9))) -
         pause;
}

void advise(const Ledger& ledger, RunStatus::Costs& costs) {
  if (ledger.failures < kFailuresForAdvice || ledger.saves < kSavesForAdvice) {
    costs.save_advice = fmt::format(
        "too little to go on: it takes {} failures and {} timed saves, and there are {} and {}",
        kFailuresForAdvice, kSavesForAdvice, ledger.failures, ledger.saves);
    return;
  }
  const Duration pause = ledger.pausing / ledger.saves;
  const Duration flight = ledger.in_flight / ledger.saves;
  const Duration uptime = (costs.total - ledger[Cause::kBetweenJobs].time) / ledger.failures;
  const Duration best = from_seconds(best_interval(to_seconds(pause), to_seconds(uptime)));
  // Only one save is in flight at a time.
  costs.save_interval = std::max(best, flight);
  costs.save_advice = fmt::format(
      "every {}{}: a save pauses training for {}, and jobs fail every {} (from {})",
      format_duration(*costs.save_interval), flight > best ? ", as often as saves finish" : "",
      format_duration(pause), format_duration(uptime), count_of(ledger.failures, "failure"));
}

}  // namespace

Spent Spent::by(int ranks, Duration time) { return {time, to_seconds(time) * ranks}; }

Spent Spent::scaled(double factor) const {
  return {Duration(std::llround(static_cast<double>(time.count()) * factor)),
          rank_seconds * factor};
}

Spent& Spent::operator+=(const Spent& more) {
  return *this = {std::min(time + more.time, kMostSpent), rank_seconds + more.rank_seconds};
}

Spent& Spent::operator-=(const Spent& less) {
  return *this = {std::max(time - less.time, Duration::zero()),
                  std::max(rank_seconds - less.rank_seconds, 0.0)};
}

void Ledger::mark(std::int64_t step) { add_mark(marks, {step, (*this)[Cause::kTraining]}); }

Spent Ledger::reclassify(Cause cause, Duration lost, Duration span) {
  Spent& training = (*this)[Cause::kTraining];
  span = std::min(std::max(span, lost), training.time);
  const Spent moved = training.scaled(ratio(std::min(lost, span), training.time));
  for (Mark& mark : marks) {
    const Duration inside = mark.training.time - (training.time - span);
    if (inside > Duration::zero()) mark.training -= moved.scaled(ratio(inside, span));
  }
  training -= moved;
  (*this)[cause] += moved;
  return moved;
}

Spent Ledger::go_back_to(std::int64_t step) {
  const auto next = std::ranges::find_if(marks, [&](const Mark& it) { return it.step >= step; });
  if (next == marks.end()) return {};
  Spent kept = next->training;
  if (next->step > step) {
    const Mark before = next == marks.begin() ? Mark{} : *(next - 1);
    Spent between = next->training;
    between -= before.training;
    kept -= between.scaled(static_cast<double>(next->step - step) /
                           static_cast<double>(next->step - before.step));
  }
  marks.erase(next, marks.end());
  Spent lost = (*this)[Cause::kTraining];
  lost -= kept;
  (*this)[Cause::kTraining] -= lost;
  (*this)[Cause::kStepsRedone] += lost;
  mark(step);
  return lost;
}

void Ledger::charge(const std::vector<std::string>& culprits, const Spent& cost) {
  for (const std::string& host : culprits) {
    hosts[host].cost += cost.scaled(1 / static_cast<double>(culprits.size()));
  }
}

void Ledger::append(const Ledger& next) {
  for (Mark later : next.marks) {
    later.training += (*this)[Cause::kTraining];
    add_mark(marks, later);
  }
  for (std::size_t cause = 0; cause < kCauses; ++cause) causes[cause] += next.causes[cause];
  for (const auto& [name, more] : next.hosts) {
    Host& host = hosts[name];
    host.cost += more.cost;
    host.failures += more.failures;
    host.stalls += more.stalls;
    host.slow += more.slow;
  }
  failures += next.failures;
  saves += next.saves;
  pausing += next.pausing;
  in_flight += next.in_flight;
}

Json encode_ledger(const Ledger& ledger) {
  Json out{{"failures", ledger.failures},
           {"saves", ledger.saves},
           {"pausing_ms", to_milliseconds(ledger.pausing)},
           {"in_flight_ms", to_milliseconds(ledger.in_flight)}};
  for (std::size_t cause = 0; cause < Ledger::kCauses; ++cause) {
    out[kCauseNames[cause]] = encode_spent(ledger.causes[cause]);
  }
  for (const Ledger::Mark& mark : ledger.marks) {
    Json item = encode_spent(mark.training);
    item["step"] = std::min(mark.step, Fields::kLargest);
    out["marks"].push_back(std::move(item));
  }
  for (const auto& [name, host] : costliest(ledger)) {
    Json item = encode_spent(host.cost);
    item["host"] = name.substr(0, kMaxHostNameBytes);
    item["failures"] = host.failures;
    item["stalls"] = host.stalls;
    item["slow_ms"] = to_milliseconds(host.slow);
    out["hosts"].push_back(std::move(item));
  }
  return out;
}

Ledger decode_ledger(const Fields& in) {
  Ledger ledger{.failures = in.integer("failures", 0, kMostEvents),
                .saves = in.integer("saves", 0, kMostEvents),
                .pausing = in.milliseconds("pausing_ms"),
                .in_flight = in.milliseconds("in_flight_ms")};
  for (std::size_t cause = 0; cause < Ledger::kCauses; ++cause) {
    ledger.causes[cause] = decode_spent(in.object(kCauseNames[cause]));
  }
  for (const Json& item : in.array("marks")) {
    const Fields mark(item);
    add_mark(ledger.marks, {mark.integer("step"), decode_spent(mark)});
  }
  for (const Json& item : in.array("hosts")) {
    const Fields host(item);
    ledger.hosts[host.text("host")] = {decode_spent(host), host.integer("failures", 0, kMostEvents),
                                       host.integer("stalls", 0, kMostEvents),
                                       host.milliseconds("slow_ms")};
  }
  return ledger;
}

RunStatus::Costs costs_of(const Ledger& ledger) {
  constexpr double kHour = 3600;
  RunStatus::Costs costs{.failures = ledger.failures};
  for (std::size_t cause = 0; cause < Ledger::kCauses; ++cause) {
    const Spent& spent = ledger.causes[cause];
    costs.causes.push_back({kCauseNames[cause], spent.time, spent.rank_seconds / kHour});
    costs.total += spent.time;
    if (cause > 0) costs.rank_hours_lost += spent.rank_seconds / kHour;
  }
  costs.useful_share = ratio(ledger[Cause::kTraining].time, costs.total);
  for (const auto& [name, host] : costliest(ledger)) {
    costs.hosts.push_back({name, host.cost.time, host.cost.rank_seconds / kHour, host.failures,
                           host.stalls, host.slow});
  }
  advise(ledger, costs);
  return costs;
}

}  // namespace stepwell
