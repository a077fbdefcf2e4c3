#include "tools/copy/copy.h"

#include <algorithm>
#include <filesystem>

#include "base/error.h"
#include "base/interruption.h"
#include "base/text.h"
#include "storage/run/curves/copy_curves.h"
#include "storage/run/reading/run_view.h"
#include "storage/run/reading/status.h"
#include "storage/run/retention/pin.h"
#include "storage/run/salvage/log_remains.h"
#include "storage/run/salvage/salvage.h"
#include "tools/copy/destination.h"
#include "tools/copy/transfer.h"

namespace stepwell {
namespace {

using Cause = CopyResult::Left::Cause;

// Each pin costs a write every beat.
constexpr std::size_t kPinnedAhead = 32;

// How often to look again when the source retires its newest checkpoint before it is copied.
constexpr int kMaxRounds = 10;

// The location with its links resolved.
std::string true_place(const Store& store) {
  if (!store.is_local()) return store.url("");
  std::error_code failure;
  const std::filesystem::path path = std::filesystem::weakly_canonical(store.url(""), failure);
  return failure ? store.url("") : path.string();
}

bool is_within(const std::string& inner, const std::string& outer) {
  return (inner + '/').starts_with(outer.ends_with('/') ? outer : outer + '/');
}

void require_apart(const Store& from, const Store& to) {
  const std::string source = true_place(from);
  const std::string destination = true_place(to);
  if (!is_within(destination, source)) return;
  throw make_error(ErrorCode::kInvalid,
                   "cannot copy to {}: it {} the source{}; give a location outside it", to.url(""),
                   source == destination ? "is" : "lies inside",
                   source == to.url("") ? "" : ", " + source);
}

// Whether the run's retention rule, or `gc --passed-over`, can remove it.
bool is_at_risk(const CheckpointRecord& checkpoint, const Keep& keep) {
  const bool milestone = keep.every > 0 && checkpoint.published.id.step % keep.every == 0;
  return !checkpoint.passed_over.empty() || (keep.last != Keep::kAll && !milestone);
}

class Copier {
 public:
  Copier(const std::string& source, const std::string& destination, const CopyOptions& options)
      : options_(options),
        interruption_(options.interrupted),
        env_(Env::system(options.log, [this] { return interruption_.requested(); })),
        view_(std::make_shared<RunView>(source, ReaderOptions{.name = "cp", .log = options.log},
                                        env_, open_store)),
        transfer_{
            view_->store(), open_store(destination, env_), env_,
            [this](std::uint64_t written, std::uint64_t checked) { count(written, checked); }},
        result_{.source = transfer_.from->url(""), .destination = transfer_.to->url("")} {}

  CopyResult run() {
    require_apart(*transfer_.from, *transfer_.to);
    try {
      options_.salvage ? salvage_source() : open_source();
      (void)select();
      destination_.emplace(transfer_.to, env_, true_place(*transfer_.from), source_);
      remove_leftovers();
      for (int round = 1; !copy_round() && round < kMaxRounds; ++round) {
        env_.log.info("the source has moved on, so its newer checkpoints are copied");
      }
      if (destination_->state().claim) copy_curves(*transfer_.from, *transfer_.to, env_);
      destination_->finish(source_);
    } catch (...) {
      give_up(current_error().code());
      throw;
    }
    return std::move(result_);
  }

 private:
  // Of an earlier copy that was killed. Its checkpoint may have left the source since.
  void remove_leftovers() {
    Store& to = *transfer_.to;
    for (const char* folder : {"log", "live", "jobs"}) to.remove_temporaries(folder);
    if (!destination_->state().claim) return;
    for (const char* folder : {"steps", "curves"}) to.tidy(folder);
  }

  void open_source() {
    view_->with_log([&](RunLog& log) {
      source_ = log.look_past_end();
      log.require_writable();
    });
    if (!source_.checkpoints.empty()) return;
    const RunStatus status = run_status(*view_);
    if (status.state == RunStatus::State::kDamaged) {
      throw Error(ErrorCode::kDamaged, status.explanation);
    }
    throw make_error(ErrorCode::kNotFound, "there is no checkpoint to copy: {}",
                     status.explanation);
  }

  void salvage_source() {
    Salvage salvage = salvage_run(transfer_.from, env_);
    source_ = std::move(salvage.state);
    result_.left = std::move(salvage.left);
    if (!source_.checkpoints.empty()) return;
    std::vector<std::string> reasons;
    reasons.reserve(result_.left.size());
    for (const CopyResult::Left& left : result_.left) {
      reasons.push_back(left.id + ": " + left.message);
    }
    const bool damaged =
        std::ranges::count(result_.left, Cause::kDamaged, &CopyResult::Left::cause) > 0;
    throw make_error(
        damaged ? ErrorCode::kDamaged : ErrorCode::kNotFound,
        "there is no checkpoint to salvage in {}: {}", result_.source,
        reasons.empty() ? "steps/ holds none; check the location" : join(reasons, "; "));
  }

  // Pointers into `source_`, oldest first.
  std::vector<const CheckpointRecord*> select() {
    std::vector<const CheckpointRecord*> chosen;
    const CheckpointRecord* only =
        options_.which.empty() ? nullptr : &source_.select(options_.which);
    for (CheckpointRecord& checkpoint : source_.checkpoints) {
      // Asked for by its id, it is what the copy resumes from.
      if (&checkpoint == only) checkpoint.passed_over.clear();
      if (only == nullptr || &checkpoint == only) chosen.push_back(&checkpoint);
    }
    return chosen;
  }

  // False if the newest checkpoint was retired before it could be copied.
  bool copy_round() {
    if (!options_.salvage) view_->with_log([&](RunLog& log) { source_ = log.refresh(); });
    std::vector<const CheckpointRecord*> wanted;
    std::vector<entry::Publish> behind;
    for (const CheckpointRecord* checkpoint : select()) {
      const CheckpointId& id = checkpoint->published.id;
      if (!handled_.insert(id.str()).second) continue;
      if (destination_->state().find(id) != nullptr) {
        ++result_.present;
      } else if (destination_->can_take(id, source_)) {
        wanted.push_back(checkpoint);
        progress_.total_bytes += checkpoint->published.bytes;
      } else {
        behind.push_back(checkpoint->published);
      }
    }
    bool newest_kept = true;
    std::size_t pinned = 0;
    for (const CheckpointRecord* checkpoint : wanted) {
      while (pinned < wanted.size() && leases_.size() < kPinnedAhead) pin(*wanted[pinned++]);
      newest_kept = copy_one(*checkpoint) != Cause::kRetired;
      leases_.erase(checkpoint->published.id.str());
    }
    explain_behind(behind);
    return newest_kept;
  }

  void pin(const CheckpointRecord& checkpoint) {
    if (options_.salvage || !is_at_risk(checkpoint, source_.claim->keep)) return;
    try {
      leases_[checkpoint.published.id.str()] = view_->pin(checkpoint.published.id);
    } catch (const Error& error) {
      // Copying it then finds that out too, and says so.
      if (error.code() != ErrorCode::kRetired) throw;
    }
  }

  // Why it was left, if it was.
  std::optional<Cause> copy_one(const CheckpointRecord& checkpoint) {
    const entry::Publish& published = checkpoint.published;
    const std::uint64_t bytes_after = progress_.checked_bytes + published.bytes;
    progress_.step = published.id.step;
    count(0, 0);
    destination_->claim(published.id.owner, source_);
    const std::optional<Cause> loss =
        note_loss(published.id, [&] { transfer_.copy(published, destination_->state()); });
    if (loss) {
      destination_->claim(published.id.owner, source_);
      transfer_.discard(published);
    } else {
      destination_->publish(checkpoint, source_);
      result_.copied.push_back(published.id.str());
      result_.bytes += published.bytes;
    }
    progress_.written_bytes = progress_.checked_bytes = bytes_after;
    return loss;
  }

  // Runs `read`, and notes the checkpoint as left if the source turns out not to have it whole.
  std::optional<Cause> note_loss(const CheckpointId& id, const std::function<void()>& read) {
    try {
      read();
      return std::nullopt;
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kDamaged) throw;
      const auto explain = [&](RunLog& log) {
        return explain_failed_read(*transfer_.from, log, env_, id, error);
      };
      if (!options_.salvage && view_->with_log(explain).code() == ErrorCode::kRetired) {
        result_.left.push_back(
            {id.str(), Cause::kRetired, "the source retired it before it could be copied"});
      } else {
        result_.left.push_back({id.str(), Cause::kDamaged, error.what()});
      }
      return result_.left.back().cause;
    }
  }

  // Checkpoints that the destination lacks, although it has later ones.
  void explain_behind(const std::vector<entry::Publish>& behind) {
    if (behind.empty()) return;
    std::set<std::string> retired_there;
    for (const auto& [sequence, record] : read_log_remains(*transfer_.to, env_).records) {
      const auto* retire = record.change ? std::get_if<entry::Retire>(&*record.change) : nullptr;
      if (retire == nullptr) continue;
      for (const CheckpointId& id : retire->ids) retired_there.insert(id.str());
    }
    for (const entry::Publish& published : behind) {
      if (retired_there.contains(published.id.str())) {
        ++result_.present;
      } else if (!note_loss(published.id, [&] { transfer_.check_source(published); })) {
        result_.left.push_back({published.id.str(), Cause::kOutOfOrder,
                                "the destination has later checkpoints, and a run's order is "
                                "fixed; copy to a new location to have this one too"});
      }
    }
  }

  void count(std::uint64_t written, std::uint64_t checked) {
    interruption_.check();
    const std::lock_guard lock(progress_mutex_);
    progress_.written_bytes += written;
    progress_.checked_bytes += checked;
    if (options_.progress) options_.progress(progress_);
  }

  void give_up(ErrorCode cause) {
    interruption_.begin_clean_up();
    leases_.clear();
    // Storage that does not answer would only keep the user waiting for the error.
    if (!destination_ || cause == ErrorCode::kTimeout || cause == ErrorCode::kStorage ||
        cause == ErrorCode::kNotOwner) {
      return;
    }
    try {
      destination_->stop_early();
    } catch (const Error& error) {
      env_.log.warn("cannot record that the copy has ended: {}", error.what());
    }
  }

  const CopyOptions& options_;
  Interruption interruption_;
  Env env_;
  std::shared_ptr<RunView> view_;
  Transfer transfer_;
  CopyResult result_;
  RunState source_;
  std::optional<Destination> destination_;
  std::map<std::string, Lease> leases_;  // by id
  std::set<std::string> handled_;        // ids
  std::mutex progress_mutex_;            // for the stores' threads, which end with each call
  CopyProgress progress_;
};

}  // namespace

CopyResult copy_run(const std::string& source, const std::string& destination,
                    const CopyOptions& options) {
  return Copier(source, destination, options).run();
}

}  // namespace stepwell
