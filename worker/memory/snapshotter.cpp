#include "worker/memory/snapshotter.h"

#include "base/text.h"
#include "coordinator/replicas.h"
#include "worker/control/collective.h"
#include "worker/memory/ring.h"
#include "worker/memory/snapshot_store.h"
#include "worker/startup/typed_round.h"

namespace stepwell::to_master {
// Only to name drifted tensors; the control connection has an encoding of its own.
struct SampleHashes : ReplicaHashes {};
STEPWELL_WIRE_FIELDS(SampleHashes, it.names, it.hashes)
}  // namespace stepwell::to_master

namespace stepwell::memory {
namespace {

// A snapshot in memory is whole in one buffer, and has nothing in common with the one before.
RunOptions options_for_memory(RunOptions options) {
  options.checkpoint.shards = options.checkpoint.copies = 0;
  options.checkpoint.memory = 0;
  return options;
}

}  // namespace

// What became of one rank's part.
struct Snapshotter::Outcome {
  std::int64_t step = 0;
  std::string verdict{};  // why the snapshot is not whole; the same on all ranks
  std::optional<Problem> problem{};
  bool fatal = false;
  std::map<int, std::uint64_t> digests{};
  std::map<int, to_master::SampleHashes> hashes{};
};
STEPWELL_WIRE_FIELDS(Snapshotter::Outcome, it.step, it.verdict, it.problem, it.fatal, it.digests,
                     it.hashes)

struct Snapshotter::Buffer {
  Buffer(Descriptor file, std::uint64_t size, std::uint64_t used)
      : mapped(std::move(file), size, used) {}

  MappedBuffer mapped;
  GpuHandle pin{};
};

// What the background thread does with a snapshot.
struct Snapshotter::Flight {
  Flight(std::shared_ptr<Calls> by, std::vector<KeeperInfo> to, to_launch::Written what,
         CheckpointExtras with)
      : calls(std::move(by)),
        keepers(std::move(to)),
        written(std::move(what)),
        extras(std::move(with)),
        outcome{written.id.step} {}

  void fly() noexcept {
    try {
      try {
        if (write) write_part();
      } catch (...) {
        outcome.problem = current_problem();
      }
      outcome.verdict = calls->ask_launch(written);
      landing.set_value();
    } catch (...) {
      landing.set_exception(std::current_exception());
    }
  }

  void write_part() {
    const Bytes image = buffer->mapped.bytes().first(size);
    SnapshotStore store(image, written.buffer.rank);
    auto [result, explanation] = write(store, extras, false);
    outcome.problem = result.problem;
    outcome.fatal = result.fatal;
    if (result.problem) return;
    written.replica_digests = outcome.digests = result.replica_digests;
    for (auto& [group, hashes] : explanation) outcome.hashes[group] = {std::move(hashes)};

    Part part{std::move(result.report), store.extents()};
    std::string tables;
    for (const auto& [key, content] : store.held()) {
      part.files[key] = {written.buffer.rank, size + tables.size(), content.size()};
      tables += content;
    }
    write_buffer(buffer->mapped.descriptor(), size, tables);
    for (const KeeperInfo& keeper : keepers) {
      part.keepers.push_back(keeper.id);
      if (&keeper == &keepers.front()) continue;
      calls->write(keeper, written.buffer, 0, image);
      calls->write(keeper, written.buffer, size, bytes_of(tables));
    }
    written.part = std::move(part);
  }

  std::shared_ptr<Calls> calls;
  std::vector<KeeperInfo> keepers;
  to_launch::Written written;
  CheckpointExtras extras;
  Outcome outcome;
  std::shared_ptr<Buffer> buffer{};
  std::uint64_t size = 0;
  Capturer::Write write{};  // empty if there is a problem already
  std::promise<void> landing{};
  std::future<void> landed = landing.get_future();
};

bool Snapshotter::is_due(const CheckpointOptions& options, std::int64_t before, std::int64_t step,
                         bool decided) {
  const std::int64_t every = options.in_memory_steps;
  return (every > 0 && step / every > before / every) ||
         (decided && options.in_memory_time > Duration::zero());
}

Snapshotter::Snapshotter(RankLink& link, const TrackedState& state, Layout& layout,
                         const Roster& roster, const Inheritance& inheritance)
    : link_(link),
      state_(state),
      layout_(layout),
      roster_(roster),
      calls_(inheritance.calls()),
      inheritance_(inheritance),
      capturer_(link, state, layout, options_for_memory(link.options()), Snapshot::Buffer::kLent) {
  place();
}

void Snapshotter::place() {
  calls_->hang_up();
  buffers_ = {};
  const Demand demand{capturer_.snapshot().size(), available_memory()};
  keepers_ = scatter_round(link_, "placing snapshots", demand, [&](const std::vector<Demand>& all) {
    const std::set<std::string> hosts(roster_.hosts.begin(), roster_.hosts.end());
    const Ring ring(roster_, all,
                    decode_payload<std::vector<KeeperInfo>>(calls_->ask_launch(
                        to_launch::Place{{hosts.begin(), hosts.end()}, calls_->patience()})));
    std::uint64_t bytes = 0;
    for (const Demand& one : all) bytes += one.share;
    if (bytes > checked_bytes_ + (checked_bytes_ / 16)) {
      checked_bytes_ = bytes;
      ring.require_fit();
      link_.env().log.info("{}", ring.describe());
    }
    return ring.keepers_by_rank;
  });
}

// False if this rank's boxes have moved, and the others cannot know.
bool Snapshotter::follow_changes() {
  const bool agreed = layout_.agree_for_save(failures_ > 0);
  if (agreed) capturer_.follow_changes();
  return agreed;
}

void Snapshotter::check_fit(const Prepare& prepare) {
  const Doing copying(link_.mailbox(), Progress::Activity::kDeclared,
                      "its snapshot (timeouts.save)", link_.options().timeouts.save);
  prepare();
  (void)follow_changes();
  place();
}

std::shared_ptr<Snapshotter::Buffer> Snapshotter::buffer_for(BufferName name, std::uint64_t size) {
  std::shared_ptr<Buffer>& buffer = buffers_.at(static_cast<std::size_t>(name.slot.index));
  if (buffer && buffer->mapped.bytes().size() >= size) return buffer;
  buffer.reset();
  // Small state, such as a list of metrics, grows all the time. Unused pages cost nothing.
  const std::uint64_t room = round_up(size + (size / 32) + kMiB, kPageSize);
  Descriptor file = calls_->create(keepers_.front(), name, room);
  if (const std::uint64_t available = available_memory(); available < size) {
    throw make_error(ErrorCode::kFailed, "it needs {}, and only {} is free", format_bytes(size),
                     format_bytes(available));
  }
  const auto made = std::make_shared<Buffer>(std::move(file), room, size);
  if (state_.device().is_gpu()) made->pin = pin_memory(Gpu(state_.device()), made->mapped.bytes());
  return buffer = made;
}

void Snapshotter::take(CheckpointId id, const Prepare& prepare, const Note& note) {
  settle();
  const Doing copying(link_.mailbox(), Progress::Activity::kDeclared,
                      "its snapshot (timeouts.save)", link_.options().timeouts.save);
  CheckpointExtras extras = prepare();
  const bool layout_agreed = follow_changes();
  if (failures_ > 0) place();
  const BufferName name{{inheritance_.session(), free_slot_}, link_.rank()};
  flight_ = std::make_shared<Flight>(
      calls_, keepers_, to_launch::Written{name, link_.size(), std::move(id)}, std::move(extras));
  Flight& flight = *flight_;
  flight.written.note = wire::encode(note);
  try {
    if (!layout_agreed) throw Error(ErrorCode::kFailed, "its parts have moved to other boxes");
    flight.size = capturer_.snapshot().size();
    flight.buffer = buffer_for(name, flight.size);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kInterrupted) throw;
    flight.outcome.problem = current_problem();
  }
  if (flight.buffer) {
    capturer_.snapshot().lend(flight.buffer->mapped.bytes());
    flight.write = capturer_.capture(++taken_, flight.written.id, 0);
  }
  thread_.post([flight = flight_] { flight->fly(); });
}

void Snapshotter::settle() {
  if (!flight_) return;
  {
    const Doing waiting(link_.mailbox(), Progress::Activity::kWaiting, "the snapshot in memory");
    const Poll poll = poll_of(link_);
    const Duration limit = link_.options().timeouts.save;
    constexpr Duration kSlice = std::chrono::milliseconds(20);
    for (Duration waited{0}; flight_->landed.wait_for(kSlice) != std::future_status::ready;
         waited += kSlice) {
      poll();
      if (waited < limit) continue;
      throw JobError(make_error(ErrorCode::kTimeout,
                                "the snapshot of step {} has not come from every rank within {} "
                                "(timeouts.save); check that all count the same steps",
                                flight_->written.id.step, format_duration(limit)));
    }
  }
  const std::shared_ptr<Flight> flight = std::exchange(flight_, nullptr);
  without_blame(link_, "keeping a snapshot in memory", [&] { flight->landed.get(); });
  if (flight->outcome.verdict.empty()) {
    free_slot_ = 1 - free_slot_;
    failures_ = 0;
    return;
  }
  ++failures_;
  typed_round(link_, "a failed snapshot", flight->outcome, [&](const std::vector<Outcome>& all) {
    judge(all);
    return true;
  });
}

void Snapshotter::judge(const std::vector<Outcome>& outcomes) {
  const std::int64_t step = outcomes.front().step;
  std::string why;
  ReplicaCheck replicas;
  for (int rank = 0; const Outcome& outcome : outcomes) {
    if (outcome.problem && (why.empty() || outcome.fatal)) {
      why = fmt::format("{}: {}", roster_.name(rank), outcome.problem->message);
    }
    if (outcome.fatal) {
      throw make_error(ErrorCode::kFailed, "step {} was not kept in memory: {}", step, why);
    }
    if (outcome.step == step) replicas.add(rank, outcome.digests);
    ++rank;
  }
  if (replicas.find_drift()) {
    for (const int rank : std::vector(replicas.awaited())) {
      replicas.answered(rank, outcomes[static_cast<std::size_t>(rank)].hashes.at(replicas.group()));
    }
    const Problem drift = replicas.drift(roster_, step);
    throw Error(drift.code, drift.message);
  }
  why = fmt::format("step {} was not kept in memory: {}", step,
                    why.empty() ? outcomes.front().verdict : why);
  if (failures_ >= link_.options().checkpoint.max_failures) {
    throw make_error(ErrorCode::kFailed,
                     "giving up after {} failed snapshots in a row (checkpoint.max_failures). The "
                     "last time, {}",
                     failures_, why);
  }
  link_.env().log.warn("{}", why);
}

}  // namespace stepwell::memory
