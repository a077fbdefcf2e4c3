#include "launch/memory/snapshots.h"

#include "base/error.h"

namespace stepwell::launch {

Snapshots::Snapshots(const LaunchPlan& plan, Switchboard& switchboard)
    : loop_(switchboard.loop()), keepers_(plan, switchboard) {
  switchboard.serve(memory::kRankService,
                    [this](const Rank& rank, const std::string& /*name*/) { admit(rank); });
}

std::optional<std::int64_t> Snapshots::newest_step(const std::string& run) {
  const std::lock_guard lock(mutex_);
  for (const auto& [url, known] : runs_) {
    if (known.name == run && known.kept) return known.kept->id.step;
  }
  return std::nullopt;
}

std::vector<std::string> Snapshots::describe_kept() {
  const std::lock_guard lock(mutex_);
  std::vector<std::string> all;
  for (const auto& [url, run] : runs_) {
    if (run.kept) all.push_back(fmt::format("step {} of {}", run.kept->id.step, url));
  }
  return all;
}

// Some ranks may wait long for another that has declared its work.
void Snapshots::pulse() {
  const std::lock_guard lock(mutex_);
  for (const auto& [url, run] : runs_) {
    for (const auto& [number, arrival] : run.arrivals) arrival.rank->send("");
  }
}

void Snapshots::admit(const Rank& rank) {
  const auto place = ranks_.insert(ranks_.end(), rank);
  rank->start(
      [this, place](const std::string& frame) {
        const std::lock_guard lock(mutex_);
        std::visit([&](const auto& request) { on(*place, request); },
                   wire::decode<memory::ToLaunch>(frame).value());
      },
      [this, place](const std::string& /*reason*/) {
        const std::lock_guard lock(mutex_);
        for (auto& [url, run] : runs_) {
          if (run.master == place->get()) run = {run.name, std::move(run.kept)};
        }
        ranks_.erase(place);
        tell_keepers();
      });
}

void Snapshots::on(const Rank& rank, const memory::to_launch::Place& request) {
  keepers_.place(request, [rank](const Keepers::Placed& placed) {
    reply_with(*rank, [&] { return wire::encode(placed()); });
  });
}

void Snapshots::on(const Rank& rank, const memory::to_launch::Begin& request) {
  if (sessions_ == 0) loop_.every(std::chrono::seconds(5), [this] { pulse(); });
  Run& run = runs_[request.url];
  run = {request.run, std::move(run.kept), ++sessions_, rank.get()};
  tell_keepers();
  reply_with(*rank, [&] {
    return wire::encode(memory::Begun{run.session, run.kept, keepers_.answering()});
  });
}

void Snapshots::on(const Rank& rank, const memory::to_launch::Succeed& request) {
  reply_with(*rank, [&] {
    Run* const run = run_in(request.session);
    if (run == nullptr) throw Error(ErrorCode::kNotOwner, "another job has taken the run over");
    run->lineage = request.lineage;
    if (!request.keep) run->kept.reset();
    if (run->kept) run->kept->lineage = request.lineage;
    tell_keepers();
    return std::string();
  });
}

void Snapshots::on(const Rank& rank, const memory::to_launch::Written& request) {
  // Once its master is gone, a rank soon learns of that by itself.
  Run* const run = run_in(request.buffer.slot.session);
  if (run == nullptr) return;
  run->arrivals[request.buffer.rank] = {rank, request};
  if (std::ssize(run->arrivals) < request.ranks) return;

  std::string fault = fault_in_arrivals(*run);
  if (fault.empty()) {
    run->kept = {request.buffer.slot, request.id, {}, run->lineage, run->arrivals[0].written.note};
    for (auto& [number, arrival] : run->arrivals) {
      run->kept->parts.push_back(std::move(*arrival.written.part));
    }
    tell_keepers();
  }
  // Only with this do the ranks overwrite the snapshot before.
  for (const auto& [number, arrival] : std::exchange(run->arrivals, {})) {
    reply_with(*arrival.rank, [&] { return fault; });
  }
}

std::string Snapshots::fault_in_arrivals(const Run& run) const {
  const memory::to_launch::Written& first = run.arrivals.begin()->second.written;
  std::map<int, std::uint64_t> digests;
  for (const auto& [rank, arrival] : run.arrivals) {
    const memory::to_launch::Written& written = arrival.written;
    if (written.id != first.id || written.buffer.slot != first.buffer.slot) {
      return fmt::format("rank {} is at step {}; every rank must count the same steps", rank,
                         written.id.step);
    }
    if (!written.part) return fmt::format("rank {} has not written its part", rank);
    for (const std::int64_t keeper : written.part->keepers) {
      if (!keepers_.has(keeper)) return fmt::format("a keeper of rank {}'s part was lost", rank);
    }
    for (const auto& [group, digest] : written.replica_digests) {
      if (digests.emplace(group, digest).first->second != digest) return "the replicas differ";
    }
  }
  return {};
}

Snapshots::Run* Snapshots::run_in(std::int64_t session) {
  for (auto& [url, run] : runs_) {
    if (run.session == session) return &run;
  }
  return nullptr;
}

void Snapshots::tell_keepers() {
  std::erase_if(runs_, [](const auto& it) { return it.second.session == 0 && !it.second.kept; });
  memory::Wanted wanted{sessions_};
  for (const auto& [url, run] : runs_) {
    if (run.session != 0)
      wanted.slots.insert(wanted.slots.end(), {{run.session, 0}, {run.session, 1}});
    if (run.kept && run.kept->slot.session != run.session) wanted.slots.push_back(run.kept->slot);
  }
  keepers_.want(wanted);
}

}  // namespace stepwell::launch
