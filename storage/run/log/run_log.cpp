#include "storage/run/log/run_log.h"

#include <algorithm>
#include <ranges>

#include "base/error.h"
#include "base/text.h"
#include "storage/run/log/log_cursor.h"
#include "storage/run/log/log_files.h"

namespace stepwell {
namespace {

constexpr int kMaxLostRaces = 1000;
constexpr int kMaxTries = 4;
constexpr Duration kFirstPause = std::chrono::milliseconds(20);
constexpr std::size_t kTokenDigits = 16;

std::optional<CheckpointId> latest_after(const RunState& state, const entry::Change& change) {
  if (const auto* publish = std::get_if<entry::Publish>(&change)) return publish->id;
  if (const auto* resume = std::get_if<entry::Resume>(&change)) return resume->checkpoint;
  const auto* retire = std::get_if<entry::Retire>(&change);
  for (const CheckpointRecord& checkpoint : std::views::reverse(state.checkpoints)) {
    const CheckpointId& id = checkpoint.published.id;
    const bool retired = retire != nullptr && std::ranges::count(retire->ids, id) > 0;
    if (checkpoint.passed_over.empty() && !retired) return id;
  }
  return std::nullopt;
}

bool renews_the_run(const entry::Change& change) {
  return std::holds_alternative<entry::Claim>(change) ||
         std::holds_alternative<entry::Publish>(change) ||
         std::holds_alternative<entry::Abandon>(change) ||
         std::holds_alternative<entry::Finish>(change);
}

bool may_pass(ErrorCode code) {
  return code == ErrorCode::kStorage || code == ErrorCode::kTimeout || code == ErrorCode::kNoSpace;
}

}  // namespace

class RunLog::Impl {
 public:
  Impl(std::shared_ptr<Store> store, Env env, std::string new_run_id)
      : store_(std::move(store)),
        env_(std::move(env)),
        cursor_(store_, env_),
        new_run_id_(std::move(new_run_id)) {}

  LogCursor& cursor() { return cursor_; }
  Store& store() { return *store_; }

  void require_writable() const {
    if (const std::optional<Error> damage = cursor_.damage()) throw Error(*damage);
    const std::set<std::string>& kinds = cursor_.state().unknown_kinds;
    if (kinds.empty()) return;
    throw make_error(ErrorCode::kUnsupported,
                     "the log of {} has entries of kind {}, so stepwell {} can read the run but "
                     "not change it; use a newer stepwell",
                     store_->url(""), join({kinds.begin(), kinds.end()}, ", "), version());
  }

  bool append(const Decide& decide) {
    for (int race = 0; race < kMaxLostRaces; ++race) {
      cursor_.refresh();
      cursor_.confirm_end();
      require_writable();
      cursor_.sync();
      const std::optional<entry::Change> change = decide(cursor_.state());
      if (!change) return false;
      if (const std::optional<Error> refusal = cursor_.state().forbids(*change)) {
        throw Error(*refusal);
      }
      Draft next = draft(*change);
      cursor_.confirm_head();
      require_writable();
      if (cursor_.state().sequence >= next.entry.record.sequence || !place(next)) continue;
      // Create-if-absent forgets a number that was purged, so winning it proves nothing by itself.
      if (cursor_.confirm_end()) return true;
      throw make_error(ErrorCode::kStorage,
                       "cannot tell whether an entry became part of the log of {}: others have "
                       "added to it meanwhile, and some of their entries are gone or bad",
                       store_->url(""));
    }
    throw make_error(ErrorCode::kTimeout,
                     "cannot add to the log of {}: other writers were quicker {} times in a row",
                     store_->url(""), kMaxLostRaces);
  }

 private:
  struct Draft {
    LogEntry entry;
    std::string body;
    std::string text;
  };

  Draft draft(const entry::Change& change) {
    const RunState& state = cursor_.state();
    const std::string& run_id = state.run_id.empty() ? new_run_id_ : state.run_id;
    Draft next;
    next.body =
        encode_body({run_id.empty() ? env_.random_hex(kTokenDigits) : run_id, state.sequence + 1,
                     cursor_.head_checksum(), env_.random_hex(kTokenDigits), env_.clock->unix_ms(),
                     latest_after(state, change)},
                    change);
    if (next.body.size() > kMaxChangeBytes) {
      throw make_error(ErrorCode::kInvalid, "a log entry of {} is over the limit of {}",
                       format_bytes(next.body.size()), format_bytes(kMaxChangeBytes));
    }
    next.text = seal_entry(next.body);

    // Taken from its own bytes, so that no entry is written that readers would refuse or see
    // differently.
    try {
      next.entry = decode_entry(next.text, "the entry");
    } catch (const Error& error) {
      throw make_error(ErrorCode::kInvalid, "cannot add to the log: {}", error.what());
    }
    const bool whole_state = renews_the_run(change) && !renew(change);
    const auto [summary, builds_on] = cursor_.next_summary(whole_state);
    if (!summary.empty() && summary.size() + next.text.size() + kKiB <= kMaxEntryBytes) {
      set_summary(next, summary, builds_on);
    }
    return next;
  }

  // Keeps a purge by age off what the entry rests on. False if some of the log is gone already, so
  // that the entry must stand alone.
  bool renew(const entry::Change& change) {
    if (const auto* publish = std::get_if<entry::Publish>(&change)) {
      for (const std::string& path : publish->uses) touch(path);
    }
    if (cursor_.is_rebuilt()) return false;
    for (const std::int64_t sequence : cursor_.needed()) {
      if (!touch(entry_key(sequence))) {
        env_.log.warn("{} is gone, so the log's next entry repeats the run's whole state",
                      store_->url(entry_key(sequence)));
        return false;
      }
      // Nothing can be renewed in a bucket, and there the oldest goes first.
      if (!store_->is_local()) break;
    }
    return true;
  }

  bool touch(const std::string& key) {
    try {
      return store_->touch(key);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kDenied && error.code() != ErrorCode::kNoSpace) throw;
      if (!std::exchange(warned_of_age_, true)) {
        env_.log.warn("a purge by age may take a file that the newest checkpoint needs: {}",
                      error.what());
      }
      return true;
    }
  }

  static void set_summary(Draft& next, std::string_view summary, std::int64_t builds_on) {
    next.text = seal_entry(next.body, summary);
    next.entry.checksum = stated_checksum(next.text);
    next.entry.summarises_state = summary.starts_with(R"({"state")");
    next.entry.builds_on = builds_on;
  }

  // Whether the next slot ends up holding this entry. Only an occupied slot settles that.
  bool place(Draft& next) {
    const std::string key = entry_key(next.entry.record.sequence);
    for (int tries = 1;; ++tries) {
      std::optional<Error> failure;
      try {
        if (store_->create(key, next.text) == Store::Created::kYes) {
          cursor_.take_own(std::move(next.entry));
          return true;
        }
      } catch (const Error& error) {
        if (!may_pass(error.code())) throw;
        failure = error;
      }
      const std::optional<std::string> token = read_slot(failure);
      if (token || cursor_.damage()) {
        cursor_.sync();
        return token == next.entry.token;
      }
      if (cursor_.state().sequence >= next.entry.record.sequence) return false;  // past a purge
      if (!failure) {
        failure =
            make_error(ErrorCode::kStorage, "{} exists, but reads as absent", store_->url(key));
      }
      if (tries == kMaxTries) throw Error(*failure);
      if (failure->code() == ErrorCode::kNoSpace) {
        release_reserve(*store_);
        // A summary is only a short cut, and can be far larger than the reserve.
        if (tries > 1) set_summary(next, {}, next.entry.record.sequence - 1);
      } else {
        env_.clock->sleep(kFirstPause * (1 << tries));
      }
    }
  }

  // The token of the entry in the next slot. With no `failure`, the slot is known to be taken.
  std::optional<std::string> read_slot(std::optional<Error>& failure) {
    std::optional<std::string> token;
    try {
      (void)outwait_absence(*store_, env_, [&] {
        token = cursor_.read_next();
        return token || failure || cursor_.damage();
      });
    } catch (const Error& error) {
      if (!may_pass(error.code())) throw;
      if (!failure) failure = error;
    }
    return token;
  }

  std::shared_ptr<Store> store_;
  Env env_;
  LogCursor cursor_;
  std::string new_run_id_;
  bool warned_of_age_ = false;
};

RunLog::RunLog(std::shared_ptr<Store> store, Env env, std::string new_run_id)
    : impl_(std::make_unique<Impl>(std::move(store), std::move(env), std::move(new_run_id))) {}

RunLog::~RunLog() = default;

const RunState& RunLog::refresh() {
  impl_->cursor().refresh();
  return state();
}

const RunState& RunLog::state() const { return impl_->cursor().state(); }

bool RunLog::append(const Decide& decide) { return impl_->append(decide); }

void RunLog::append(const entry::Change& change) {
  impl_->append([&](const RunState&) { return change; });
}

std::optional<Error> RunLog::damage() const { return impl_->cursor().damage(); }

void RunLog::require_writable() const { impl_->require_writable(); }

void RunLog::confirm_head() { impl_->cursor().confirm_head(); }

const RunState& RunLog::look_past_end() {
  impl_->cursor().look_past_end();
  return state();
}

void RunLog::look_for_gap() { impl_->cursor().look_for_gap(); }

const std::vector<std::int64_t>& RunLog::needed_entries() const { return impl_->cursor().needed(); }

bool RunLog::accept_rebuilt_state() {
  impl_->cursor().accept_rebuilt();
  return impl_->cursor().is_rebuilt();
}

Store& RunLog::store() const { return impl_->store(); }

}  // namespace stepwell
