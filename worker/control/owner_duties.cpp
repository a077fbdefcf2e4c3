#include "worker/control/owner_duties.h"

#include <atomic>
#include <mutex>

#include "base/error.h"
#include "storage/run/log/log_files.h"
#include "storage/run/ownership/claim.h"
#include "storage/run/ownership/settle.h"
#include "storage/run/retention/collector.h"
#include "storage/run/retention/reserve.h"

namespace stepwell {

class OwnerDuties::Shared {
 public:
  Shared(std::shared_ptr<Store> store, Env env, std::string owner, Replaced replaced)
      : store_(std::move(store)),
        env_(std::move(env)),
        owner_(std::move(owner)),
        replaced_(std::move(replaced)),
        log_(store_, env_),
        collector_(store_, log_, env_, owner_) {}

  void set_status(Heartbeat status) {
    const std::lock_guard lock(status_mutex_);
    status_ = std::move(status);
  }

  void beat() {
    if (finished_) return;
    std::unique_lock lock(status_mutex_);
    Heartbeat heartbeat = status_;
    lock.unlock();
    heartbeat.counter = ++beats_;
    heartbeat.unix_ms = env_.clock->unix_ms();
    attempt("write the heartbeat", heartbeat_failing_,
            [&] { write_heartbeat(*store_, owner_, heartbeat); });
  }

  void allow_retention() { retention_allowed_ = true; }

  // Fencing needs none of this, but a replaced job should not train on for hours to find out.
  void look_after_run() {
    if (finished_) return;
    attempt("apply retention", retention_failing_, [&] {
      const RunState& state = log_.refresh();
      if (state.claim && state.claim->owner != owner_) {
        throw make_error(
            ErrorCode::kNotOwner,
            "{} now belongs to {}, so this job was replaced and publishes nothing more",
            store_->url(""), describe(state.claim->process));
      }
      if (!retention_allowed_) return;
      if (collection_wanted.exchange(false) || held_back_) {
        held_back_ = true;  // stays set if the round throws
        held_back_ = collector_.collect().pending;
        watch_for_purge();
      }
    });
  }

  std::optional<int> abandon(const entry::Abandon& abandon) {
    std::optional<int> writer;
    bool warned = false;
    attempt("log the failed save", warned, [&] { writer = abandon_checkpoint(log_, abandon); });
    return writer;
  }

  std::optional<Error> finish(entry::Finish finish) {
    if (finish.outcome != entry::Finish::Outcome::kFailed) {
      look_after_run();
      if (held_back_ && !retention_failing_) {
        env_.log.info(
            "some old checkpoints stay for now; `stepwell gc` removes them once their "
            "readers are done and keep.grace is over");
      }
    }
    if (finished_.exchange(true)) return std::nullopt;
    finish.owner = owner_;
    try {
      log_.append(finish);
      tend_reserve(*store_, log_.state());
      return std::nullopt;
    } catch (...) {
      return current_error();
    }
  }

  std::atomic<bool> collection_wanted = false;

 private:
  // The newest checkpoint is safe from a purge by age, but the user may count on older ones.
  void watch_for_purge() {
    constexpr std::size_t kListed = 8;
    if (warned_of_purge_) return;
    if (oldest_entry_.empty()) {
      const std::vector<std::int64_t> entries = list_entries(*store_, 0, kListed);
      if (!entries.empty()) oldest_entry_ = entry_key(entries.front());
    } else if (!store_->size(oldest_entry_)) {
      log_.confirm_head();
      warned_of_purge_ = true;
      env_.log.warn(
          "{} is gone, so something deletes this run's old files, as a purge by age does. The job "
          "goes on, but its older checkpoints can go the same way; keep those that you need "
          "elsewhere, with `stepwell cp`",
          store_->url(oldest_entry_));
    }
  }

  // A duty that fails is tried again later, and only the first failure of a series is logged.
  template <typename Duty>
  void attempt(std::string_view what, bool& failing, Duty duty) {
    try {
      duty();
      failing = false;
    } catch (...) {
      const Error error = current_error();
      if (error.code() == ErrorCode::kNotOwner) {
        replaced_(error);
      } else if (!std::exchange(failing, true) && error.code() != ErrorCode::kInterrupted) {
        env_.log.warn("could not {}: {}", what, error.what());
      }
    }
  }

  std::shared_ptr<Store> store_;
  Env env_;
  std::string owner_;
  Replaced replaced_;
  std::atomic<bool> finished_ = false;
  std::atomic<bool> retention_allowed_ = false;

  std::mutex status_mutex_;
  Heartbeat status_;
  std::uint64_t beats_ = 1;  // the claim wrote the first
  bool heartbeat_failing_ = false;

  RunLog log_;
  Collector collector_;
  bool held_back_ = false;
  bool retention_failing_ = false;
  std::string oldest_entry_;  // as this job found the log
  bool warned_of_purge_ = false;
};

OwnerDuties::OwnerDuties(std::shared_ptr<Store> store, Env env, const entry::Claim& claim,
                         Replaced replaced)
    : shared_(std::make_shared<Shared>(std::move(store), std::move(env), claim.owner,
                                       std::move(replaced))) {
  heartbeat_thread_.when_idle(claim.beat_interval, [shared = shared_] { shared->beat(); });
  log_thread_.when_idle(4 * claim.beat_interval, [shared = shared_] { shared->look_after_run(); });
}

void OwnerDuties::set_status(Heartbeat status) { shared_->set_status(std::move(status)); }

void OwnerDuties::begin_retention() {
  shared_->allow_retention();
  collect_soon();
}

void OwnerDuties::collect_soon() {
  if (shared_->collection_wanted.exchange(true)) return;
  log_thread_.post([shared = shared_] { shared->look_after_run(); });
}

void OwnerDuties::abandon(entry::Abandon abandon, std::function<void(std::optional<int>)> done) {
  log_thread_.post([shared = shared_, abandon = std::move(abandon), done = std::move(done)] {
    const std::optional<int> writer = shared->abandon(abandon);
    // On a full disk, the next try needs the space that this one took. A success is not held back:
    // past the master's deadline it would count as a failure.
    if (!writer) {
      shared->collection_wanted = true;
      shared->look_after_run();
    }
    done(writer);
  });
}

void OwnerDuties::finish(entry::Finish finish, std::function<void(std::optional<Error>)> done) {
  log_thread_.post([shared = shared_, finish = std::move(finish), done = std::move(done)] {
    done(shared->finish(finish));
  });
}

}  // namespace stepwell
