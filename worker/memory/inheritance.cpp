#include "worker/memory/inheritance.h"

#include "storage/run/checkpoint/checkpoint_reader.h"
#include "storage/run/checkpoint/seal.h"
#include "worker/memory/snapshot_store.h"
#include "worker/startup/typed_round.h"

namespace stepwell::memory {

// A snapshot with one keeper for each part, so that all ranks read the bytes that were verified.
struct Inheritance::Offer {
  Slot slot;
  CheckpointId id;
  std::string manifest_hash;
  Extents extents;
  Settings sealed;
  std::vector<std::int64_t> keeper_ids;  // by part
  std::map<std::int64_t, KeeperInfo> keepers;
  std::optional<std::int64_t> published_step;
};
STEPWELL_WIRE_FIELDS(Inheritance::Offer, it.slot, it.id, it.manifest_hash, it.extents, it.sealed,
                     it.keeper_ids, it.keepers, it.published_step)

struct Inheritance::Finding {
  bool verified = false;
  std::string problem{};
  int part = -1;  // which was being read
};
STEPWELL_WIRE_FIELDS(Inheritance::Finding, it.verified, it.problem, it.part)

// Without an offer to try, the search is over.
struct Inheritance::Turn {
  std::int64_t session = 0;
  std::optional<Offer> offer{};
  std::optional<Note> accepted{};  // the last offer's
};
STEPWELL_WIRE_FIELDS(Inheritance::Turn, it.session, it.offer, it.accepted)

Lineage Lineage::of(const RunState& run) {
  return {run.run_id, run.claim->owner, std::ssize(run.former_owners),
          hash_text(wire::encode(run.claim->identity)).hex()};
}

std::string Lineage::objection(std::int64_t step, const RunState& run) const {
  const Lineage next = of(run);
  if (next.run_id != run_id || !run.former_owners.contains(owner)) {
    return "it is of another run than the one that is there now";
  }
  if (next.claims != claims + 1) return "another job has claimed the run since";
  if (next.identity != identity) return "the job's config has changed since";
  const CheckpointRecord* latest = run.latest();
  if (latest != nullptr && latest->published.id.step >= step) return "a checkpoint is as new";
  return {};
}

std::unique_ptr<Inheritance> Inheritance::open(RankLink& link) {
  const CheckpointOptions& options = link.options().checkpoint;
  if (options.in_memory_steps == 0 && options.in_memory_time == Duration::zero()) return nullptr;
  if (const auto launch = launch_invitation()) return std::make_unique<Inheritance>(link, *launch);
  if (link.rank() == 0) {
    link.env().log.warn(
        "checkpoint.in_memory has no effect, since only `stepwell launch` keeps snapshots when the "
        "ranks end; a restart of this job resumes from its last checkpoint");
  }
  return nullptr;
}

void Inheritance::claimed(const std::string& url, const RunState& run, std::string objection) {
  auto begun = decode_payload<Begun>(
      calls_->ask_launch(to_launch::Begin{url, hash_text(link_.options().location).hex()}));
  session_ = begun.session;
  lineage_ = wire::encode(Lineage::of(run));
  run_id_ = run.run_id;
  if (const CheckpointRecord* latest = run.latest()) published_step_ = latest->published.id.step;
  for (KeeperInfo& keeper : begun.keepers) keepers_[keeper.id] = std::move(keeper);
  kept_ = std::move(begun.kept);
  if (kept_ && objection.empty()) {
    objection = decode_payload<Lineage>(kept_->lineage).objection(kept_->id.step, run);
  }
  if (kept_ && !objection.empty()) return give_up(objection);
  calls_->ask_launch(to_launch::Succeed{session_, lineage_, true});
}

void Inheritance::skip() {
  kept_.reset();
  (void)find();
}

void Inheritance::drop() {
  kept_.reset();
  calls_->ask_launch(to_launch::Succeed{session_, lineage_, false});
}

void Inheritance::give_up(const std::string& why) {
  const std::int64_t step = kept_->id.step;
  link_.env().log.write(
      published_step_ >= step ? LogLevel::kInfo : LogLevel::kWarning,
      fmt::format("the snapshot of step {} in memory is not used: {}", step, why));
  drop();
}

Inheritance::Offer Inheritance::seal() {
  Offer offer{.slot = kept_->slot, .id = kept_->id, .published_step = published_step_};
  SealRequest request{run_id_, kept_->id};
  for (Part& part : kept_->parts) {
    std::erase_if(part.keepers, [&](std::int64_t id) { return !keepers_.contains(id); });
    if (part.keepers.empty()) {
      throw make_error(ErrorCode::kNotFound, "no host has a good copy of rank {}'s part",
                       request.reports.size());
    }
    offer.keeper_ids.push_back(part.keepers.front());
    offer.keepers.insert(*keepers_.find(part.keepers.front()));
    offer.extents.insert(part.files.begin(), part.files.end());
    request.reports.push_back(part.report);
  }
  SnapshotStore store(offer.extents, {}, {});
  offer.manifest_hash = seal_checkpoint(store, link_.env(), std::move(request)).manifest_hash;
  offer.sealed = store.held();
  return offer;
}

Inheritance::Turn Inheritance::next_turn(const std::vector<Finding>& findings) {
  if (!kept_) return {session_};
  if (std::ranges::all_of(findings, &Finding::verified)) {
    note_ = decode_payload<Note>(kept_->note);
    return {session_, {}, Note{note_.saved_step, note_.unsaved}};
  }
  try {
    std::set<int> bad_parts;
    for (const auto& [verified, problem, part] : findings) {
      if (problem.empty()) continue;
      if (part < 0) throw Error(ErrorCode::kDamaged, problem);
      if (!bad_parts.insert(part).second) continue;
      std::vector<std::int64_t>& ids = kept_->parts.at(static_cast<std::size_t>(part)).keepers;
      link_.env().log.warn("rank {}'s part of the snapshot on {} is of no use: {}", part,
                           keepers_.at(ids.front()).host, problem);
      ids.erase(ids.begin());
    }
    return {session_, seal()};
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kInterrupted) throw;
    give_up(error.what());
    return {session_};
  }
}

std::optional<Inheritance::Found> Inheritance::find() {
  std::optional<Found> found;
  for (Finding finding;;) {
    Turn turn = typed_round(link_, "restoring from memory", finding,
                            [&](const std::vector<Finding>& all) { return next_turn(all); });
    session_ = turn.session;
    if (turn.accepted && link_.rank() > 0) note_ = *turn.accepted;
    if (turn.accepted) return found;
    calls_->hang_up();
    if (!turn.offer) return std::nullopt;

    const auto offer = std::make_shared<const Offer>(std::move(*turn.offer));
    const auto last_part = std::make_shared<std::atomic<int>>(-1);
    const auto fetch = [offer, last_part, calls = calls_](int part, std::uint64_t offset,
                                                          MutableBytes out) {
      *last_part = part;
      const std::int64_t keeper = offer->keeper_ids.at(static_cast<std::size_t>(part));
      calls->read(offer->keepers.at(keeper), {offer->slot, part}, offset, out);
    };
    found = {offer->id, offer->manifest_hash,
             std::make_shared<SnapshotStore>(offer->extents, offer->sealed, fetch),
             offer->published_step};
    try {
      CheckpointReader reader(found->store, link_.env(), found->id, found->manifest_hash,
                              CheckpointReader::ForRank{link_.rank(), link_.size()});
      for (const std::size_t file : reader.files_for(link_.rank(), link_.size())) {
        reader.verify_file(file);
      }
      finding = {.verified = true};
    } catch (const Error& error) {
      if (error.code() == ErrorCode::kInterrupted) throw;
      finding = {.problem = error.what(), .part = *last_part};
    }
  }
}

}  // namespace stepwell::memory
