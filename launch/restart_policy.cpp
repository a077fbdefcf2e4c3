#include "launch/restart_policy.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "base/words.h"

namespace stepwell::launch {
namespace {

// Empty if another start could go better.
std::string_view lasting_cause(int status) {
  if (status == exit_status(ErrorCode::kInvalid)) return "bad usage, config or data";
  if (status == exit_status(ErrorCode::kNotFound)) return "there is nothing to read";
  if (status == exit_status(ErrorCode::kDamaged)) return "the run is damaged";
  if (status == exit_status(ErrorCode::kNotOwner)) return "the run belongs to another job";
  return {};
}

}  // namespace

RestartPolicy::RestartPolicy(Options options) { change(std::move(options)); }

void RestartPolicy::change(Options options) {
  options_ = std::move(options);
  records_.clear();
  const int stated = total_slots(options_.hosts);
  const auto sharing = static_cast<int>(std::ranges::count(options_.hosts, 0, &Host::slots));
  if (!options_.hosts.empty() && sharing == 0 && stated < options_.ranks) {
    throw invalid("the hosts have {}, too few for {} ranks; add slots or lower -n",
                  count_of(stated, "slot"), options_.ranks);
  }
  const int share = std::max(1, (options_.ranks - stated + sharing - 1) / std::max(sharing, 1));
  for (const Host& host : options_.hosts) {
    records_.push_back({{host.name, host.slots == 0 ? share : host.slots}, host.slots == 0});
  }
}

std::vector<bool> RestartPolicy::choose_hosts() const {
  std::vector<std::size_t> worst_first(records_.size());
  std::iota(worst_first.begin(), worst_first.end(), 0);
  std::ranges::stable_sort(worst_first, std::greater(), [&](std::size_t i) {
    return std::pair(records_[i].unreachable, records_[i].faults);
  });
  int slots = 0;
  for (const Record& record : records_) slots += record.host.slots;
  std::vector<bool> chosen(records_.size(), true);
  for (const std::size_t i : worst_first) {
    const Record& record = records_[i];
    const bool failing = record.unreachable > 0 || record.faults > 0;
    if (failing && slots - record.host.slots >= options_.min_ranks) {
      chosen[i] = false;
      slots -= record.host.slots;
    }
  }
  return chosen;
}

Placement RestartPolicy::placement() const {
  if (records_.empty()) return {.ranks = options_.ranks};
  const std::vector<bool> chosen = choose_hosts();
  std::vector<int> ranks(records_.size());
  Placement placement;
  // Stated slots fill up in order, as under mpirun; the other hosts take a rank in turn.
  for (int before = -1; placement.ranks > before;) {
    before = placement.ranks;
    for (std::size_t i = 0; i < records_.size(); ++i) {
      const int room = chosen[i] ? records_[i].host.slots - ranks[i] : 0;
      const int more =
          std::min({room, options_.ranks - placement.ranks, records_[i].shares ? 1 : room});
      ranks[i] += more;
      placement.ranks += more;
    }
  }
  for (std::size_t i = 0; i < records_.size(); ++i) {
    if (ranks[i] > 0) placement.hosts.push_back({records_[i].host.name, ranks[i]});
    if (!chosen[i]) placement.left_out.push_back(records_[i].host.name);
  }
  return placement;
}

std::vector<Host> RestartPolicy::hosts() const {
  std::vector<Host> all;
  all.reserve(records_.size());
  for (const Record& record : records_) all.push_back(record.host);
  return all;
}

void RestartPolicy::mark_unreachable(const std::string& host) {
  for (Record& record : records_) {
    if (record.host.name == host) record.unreachable = ++marks_;
  }
}

void RestartPolicy::forget_unreachable() {
  for (Record& record : records_) record.unreachable = 0;
}

void RestartPolicy::blame(const std::string& host, Duration now) {
  for (Record& record : records_) {
    if (record.host.name != host) continue;
    if (record.last_blame && now - *record.last_blame <= kBlameMemory) ++record.faults;
    record.last_blame = now;
  }
}

// A start from a later step counts too: the news of a checkpoint can be lost with its job.
bool RestartPolicy::note_progress(const Ending& ending) {
  std::optional<std::int64_t>& newest = newest_steps_[ending.run];
  if (!newest) newest = ending.started_step;
  const std::optional<std::int64_t> reached = std::max(ending.started_step, ending.published_step);
  saw_checkpoint_ = saw_checkpoint_ || reached > 0;
  if (reached <= newest) return false;
  newest = reached;
  return true;
}

RestartPolicy::Decision RestartPolicy::decide(const Ending& ending, Duration now) {
  if (ending.status == 0 || ending.status == kExitStopped) return {};
  if (const std::string_view cause = lasting_cause(ending.status); !cause.empty()) {
    return {.reason = fmt::format("exit status {} means {}", ending.status, cause)};
  }
  if (options_.max_restarts && restarts_ >= *options_.max_restarts) {
    return {.reason = fmt::format("--max-restarts is {}", *options_.max_restarts)};
  }
  const std::size_t left_out = placement().left_out.size();
  for (const std::string& host : ending.blamed) blame(host, now);
  // Without the host that was in the way, the job deserves a fresh set of tries.
  if (note_progress(ending) || placement().left_out.size() > left_out) fruitless_ = 0;

  reported_ = reported_ || ending.reported;
  if (fruitless_ >= kMaxFruitlessRestarts && (reported_ || !options_.max_restarts)) {
    return {.reason = fmt::format("{} restarts in a row brought no new checkpoint", fruitless_)};
  }
  const std::chrono::seconds delay(fruitless_ == 0 ? 0 : 1 << std::min(fruitless_ - 1, 10));
  ++fruitless_;
  ++restarts_;
  return {.restart_after = std::min<Duration>(delay, kMaxDelay)};
}

}  // namespace stepwell::launch
