#include "storage/run/salvage/salvage.h"

#include <algorithm>
#include <limits>
#include <ranges>
#include <tuple>

#include "base/overloaded.h"
#include "base/text.h"
#include "storage/run/checkpoint/checkpoint_reader.h"
#include "storage/run/checkpoint/seal.h"
#include "storage/run/ownership/heartbeat.h"
#include "storage/run/salvage/revive.h"

namespace stepwell {
namespace {

using Cause = LeftOut::Cause;

constexpr std::int64_t kNever = std::numeric_limits<std::int64_t>::max();

bool comes_before(const CheckpointId& a, const CheckpointId& b) {
  return std::tie(a.step, a.attempt) < std::tie(b.step, b.attempt);
}

// What one record shows of the run's history.
struct Evidence {
  std::string author;                   // the owner that wrote it; empty for a reader
  std::optional<CheckpointId> settles;  // an attempt that ended with it
  std::vector<CheckpointId> mentions;   // checkpoints that were published before it
  bool ends_job = false;
};

Evidence evidence_in(const entry::Change& change) {
  const auto of_reader = [](const CheckpointId& id) { return Evidence{.mentions = {id}}; };
  return std::visit(Overloaded{
                        [](const entry::Claim& it) { return Evidence{it.owner}; },
                        [](const entry::Resume& it) {
                          return it.checkpoint ? Evidence{it.owner, {}, {*it.checkpoint}}
                                               : Evidence{it.owner};
                        },
                        [](const entry::Publish& it) { return Evidence{it.id.owner, it.id}; },
                        [](const entry::Abandon& it) { return Evidence{it.id.owner, it.id}; },
                        [](const entry::Retire& it) { return Evidence{it.owner, {}, it.ids}; },
                        [](const entry::Finish& it) { return Evidence{it.owner, {}, {}, true}; },
                        [&](const entry::Pin& it) { return of_reader(it.id); },
                        [&](const entry::Score& it) { return of_reader(it.id); },
                        [](const auto&) { return Evidence{}; },
                    },
                    change);
}

class Salvager {
 public:
  Salvager(std::shared_ptr<Store> store, Env env, const LogRemains& log)
      : store_(std::move(store)), env_(std::move(env)), log_(log) {}

  Salvage run(const std::vector<ListItem>& folders) {
    describe_log();
    index_log();
    for (const ListItem& item : folders) {
      const auto id = CheckpointId::parse(item.name);
      if (id && item.is_folder) consider(*id);
    }
    drop_other_runs();
    rank_owners();
    replay();
    if (log_.may_lack_tail) revive_predecessor(store_, env_, log_, result_);
    drop_vanished();
    if (!result_.state.checkpoints.empty()) complete_state();
    return std::move(result_);
  }

 private:
  // A sealed folder whose `publish` may be among the lost entries.
  struct Stray {
    entry::Publish publish;
    std::string run_id;
  };

  void describe_log() const {
    if (log_.end == 0) {
      env_.log.warn("{} has no log, so the manifests are all there is to go by", store_->url(""));
    } else if (!log_.problems.empty()) {
      env_.log.warn("going on without these log entries: {}", join(log_.problems, "; "));
    }
  }

  void index_log() {
    for (const CheckpointRecord& record : log_.base.checkpoints) {
      published_[record.published.id.str()] = record.sequence;
    }
    if (log_.base.claim) evidence_[log_.base.sequence] = {log_.base.claim->owner};
    for (const auto& [sequence, record] : log_.records) {
      if (!record.change) continue;
      const entry::Change& change = *record.change;
      if (sequence > log_.base.sequence) evidence_[sequence] = evidence_in(change);
      if (const auto* publish = std::get_if<entry::Publish>(&change)) {
        if (sequence > log_.base.sequence) published_[publish->id.str()] = sequence;
      } else if (const auto* abandon = std::get_if<entry::Abandon>(&change)) {
        fates_[abandon->id.str()] = {Cause::kUnpublished, "its save was abandoned"};
      } else if (const auto* retire = std::get_if<entry::Retire>(&change)) {
        for (const CheckpointId& id : retire->ids) {
          fates_[id.str()] = {Cause::kRetired, "it was retired"};
        }
      }
    }
  }

  void leave(const CheckpointId& id, Cause cause, std::string message) {
    result_.left.push_back({id.str(), cause, std::move(message)});
  }

  [[nodiscard]] bool is_sealed(const CheckpointId& id) const {
    return store_->size(fmt::format("{}/{}", id.folder(), kManifestName)).has_value();
  }

  void consider(const CheckpointId& id) {
    env_.clock->sleep(Duration::zero());  // where an interruption shows
    if (const auto fate = fates_.find(id.str()); fate != fates_.end()) {
      return leave(id, fate->second.first, fate->second.second);
    }
    if (published_.contains(id.str())) return;
    if (log_.base.is_dead(id)) {
      return leave(id, Cause::kUnpublished, "it was retired or never published");
    }
    if (!is_sealed(id)) {
      return leave(id, Cause::kUnpublished,
                   "it has no manifest: its save or its removal was cut short");
    }
    if (!place_of(id, id.step)) return leave(id, Cause::kUnpublished, "it was never published");
    try {
      const CheckpointReader reader(store_, env_, id, "");
      strays_.push_back(
          {publish_entry(reader.manifest(), reader.manifest_text(), 0), reader.manifest().run_id});
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kDamaged) throw;
      leave(id, Cause::kDamaged, error.what());
    }
  }

  // The lost entry that can have published `id`, if there is one. An owner that the log does not
  // mention is placed by the first step that it saved.
  [[nodiscard]] std::optional<std::int64_t> place_of(const CheckpointId& id,
                                                     std::int64_t first_step) const {
    std::int64_t after = 0;
    std::int64_t first_higher = kNever;
    bool owner_known = false;
    for (const auto& [sequence, it] : evidence_) {
      const bool own = it.author == id.owner;
      owner_known =
          owner_known || own || std::ranges::count(it.mentions, id.owner, &CheckpointId::owner) > 0;
      const bool too_late = own ? it.ends_job || (it.settles && comes_before(id, *it.settles))
                                : owner_known && !it.author.empty();
      if (too_late || std::ranges::count(it.mentions, id) > 0) {
        const auto place = log_.last_loss(after, sequence);
        // A copy goes on under the same token after its `finish`.
        if (place || !it.ends_job || !own || !claims_again(id.owner, sequence)) return place;
      }
      if (own) after = sequence;
      if (it.settles && it.settles->step > first_step)
        first_higher = std::min(first_higher, sequence);
    }
    const auto by_step = owner_known ? std::nullopt : log_.last_loss(0, first_higher);
    return by_step ? by_step : log_.last_loss(after, kNever);
  }

  [[nodiscard]] bool claims_again(const std::string& owner, std::int64_t after) const {
    return std::any_of(evidence_.upper_bound(after), evidence_.end(),
                       [&](const auto& it) { return it.second.author == owner; });
  }

  void drop_other_runs() {
    std::map<std::string, std::int64_t> runs;
    for (const Stray& stray : strays_) ++runs[stray.run_id];
    run_id_ = log_.run_id.empty() ? most_common(runs) : log_.run_id;
    std::erase_if(strays_, [&](const Stray& stray) {
      if (stray.run_id == run_id_) return false;
      leave(stray.publish.id, Cause::kUnpublished, "it belongs to another run");
      return true;
    });
  }

  // Orders the strays for when the log cannot. Heartbeats of earlier owners are removed, so whoever
  // still has one came last.
  void rank_owners() {
    for (const Stray& stray : strays_) {
      const CheckpointId& id = stray.publish.id;
      const auto [span, added] = spans_.try_emplace(id.owner, Span{0, id.step, id.step});
      span->second.first = std::min(span->second.first, id.step);
      span->second.last = std::max(span->second.last, id.step);
      if (!added) continue;
      if (const auto beat = read_heartbeat(*store_, id.owner)) span->second.seen_ms = beat->unix_ms;
    }
    std::ranges::sort(strays_, {}, [&](const Stray& stray) {
      const CheckpointId& id = stray.publish.id;
      const Span& span = spans_.at(id.owner);
      return std::tuple(span.seen_ms, span.first, span.last, id.owner, id.step, id.attempt);
    });
  }

  void replay() {
    std::multimap<std::int64_t, LogRecord> history(log_.records.upper_bound(log_.base.sequence),
                                                   log_.records.end());
    for (const Stray& stray : strays_) {
      const CheckpointId& id = stray.publish.id;
      history.emplace(place_of(id, spans_.at(id.owner).first).value_or(kNever),
                      LogRecord{.change = stray.publish});
    }
    RunState& state = result_.state = log_.base;
    for (auto& [place, record] : history) {
      if (!record.change) continue;
      if (std::holds_alternative<entry::Publish>(*record.change)) state.finish.reset();
      record.sequence = state.sequence + 1;
      state.apply(record);
    }
  }

  // Retention removes a folder only after its `retire`, which may be lost.
  void drop_vanished() {
    entry::Retire retire;
    for (const CheckpointRecord& record : result_.state.checkpoints) {
      const CheckpointId& id = record.published.id;
      const auto logged = published_.find(id.str());
      if (logged == published_.end() || !log_.last_loss(logged->second, log_.end + 1)) continue;
      if (is_sealed(id)) continue;
      leave(id, Cause::kRetired, "it is gone, and a lost entry may have retired it");
      retire.ids.push_back(id);
    }
    result_.state.apply({result_.state.sequence + 1, 0, retire, {}});
  }

  // Makes it a history that a log can hold: each owner's checkpoints together, and steps that rise.
  void complete_state() {
    RunState& state = result_.state;
    std::vector<CheckpointRecord> records = std::exchange(state.checkpoints, {});
    state.sequence_by_id.clear();
    state.used_files.clear();
    std::map<std::string, std::size_t> turns;
    for (const CheckpointRecord& it : records)
      turns.try_emplace(it.published.id.owner, turns.size());
    std::ranges::sort(records, {}, [&](const CheckpointRecord& record) {
      const CheckpointId& id = record.published.id;
      return std::tuple(turns.at(id.owner), id.step, id.attempt);
    });
    pass_over_overtaken(records);
    for (CheckpointRecord& record : records) {
      record.sequence = ++state.sequence;
      state.former_owners.insert(record.published.id.owner);
      state.add(std::move(record));
    }
    state.run_id = run_id_;
    if (state.claim) return;
    state.claim = entry::Claim{.owner = state.checkpoints.back().published.id.owner};
    env_.log.warn(
        "the run's identity and retention rule are lost: the job that goes on sets both, so it "
        "needs the config that the run was trained with");
  }

  void pass_over_overtaken(std::vector<CheckpointRecord>& records) const {
    std::int64_t lowest_later = kNever;
    std::vector<std::string> marked;
    for (CheckpointRecord& record : std::views::reverse(records)) {
      if (!record.passed_over.empty()) continue;
      if (record.published.id.step < lowest_later) {
        lowest_later = record.published.id.step;
      } else {
        record.passed_over = "another job also saved this step or an earlier one, and seems later";
        marked.push_back(record.published.id.str());
      }
    }
    if (marked.empty()) return;
    env_.log.warn(
        "a job went back to an earlier step, and the log no longer says which; these are kept as "
        "passed over, and `--from ID` resumes from one: {}",
        join(marked, ", "));
  }

  struct Span {
    std::int64_t seen_ms = 0;
    std::int64_t first = 0;
    std::int64_t last = 0;
  };

  std::shared_ptr<Store> store_;
  Env env_;
  const LogRemains& log_;
  std::string run_id_;
  std::map<std::int64_t, Evidence> evidence_;                   // by sequence
  std::map<std::string, std::int64_t> published_;               // by id: the sequence
  std::map<std::string, std::pair<Cause, std::string>> fates_;  // by id
  std::vector<Stray> strays_;
  std::map<std::string, Span> spans_;  // of the strays, by owner
  Salvage result_;
};

}  // namespace

Salvage salvage_run(const std::shared_ptr<Store>& store, const Env& env) {
  // Listed first, so that the log is at least as new as the folders.
  const std::vector<ListItem> folders = store->list("steps", {});
  return salvage_from(store, env, folders, read_log_remains(*store, env));
}

Salvage salvage_from(const std::shared_ptr<Store>& store, const Env& env,
                     const std::vector<ListItem>& folders, const LogRemains& log) {
  return Salvager(store, env, log).run(folders);
}

std::string author_of(const entry::Change& change) { return evidence_in(change).author; }

}  // namespace stepwell
