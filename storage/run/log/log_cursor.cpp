#include "storage/run/log/log_cursor.h"

#include <algorithm>
#include <ranges>

#include "base/error.h"
#include "storage/run/checksummed_json.h"
#include "storage/run/log/log_files.h"
#include "storage/run/salvage/rebuild.h"

namespace stepwell {
namespace {

constexpr std::size_t kListedPastEnd = 100;
constexpr int kMostListings = 3;
constexpr int kMostReopenings = 10;

// More items than this would not fit into an entry.
constexpr std::int64_t kMaxSummaryItems = 500'000;

}  // namespace

LogCursor::LogCursor(std::shared_ptr<Store> store, Env env)
    : store_(std::move(store)), env_(std::move(env)) {}

std::optional<Error> LogCursor::damage() const {
  if (!bad_head_.empty()) return damaged_log(*store_, bad_head_);
  if (!bad_entry_.empty()) return damaged_log(*store_, bad_entry_);
  if (gap_ > state_.sequence) {
    return damaged_log(*store_, fmt::format("{} is missing, though later entries exist",
                                            store_->url(entry_key(gap_))));
  }
  if (source_ != Source::kRebuilt) return std::nullopt;
  return make_error(ErrorCode::kDamaged,
                    "{} is missing, with more of the log's oldest entries, as after a purge by "
                    "age. The run can be read; start its job again, which mends it in place, or "
                    "use `stepwell cp --salvage {} NEW_RUN`",
                    store_->url(entry_key(1)), store_->url(""));
}

void LogCursor::accept_rebuilt() {
  if (is_rebuilt()) source_ = Source::kAccepted;
}

void LogCursor::refresh() {
  const EndWatch::Moment began(*env_.clock);
  read_to_end();
  if (saw_end_lately() && !damage()) end_.saw_end_at(began);
  if (unconfirmed_) confirm_end();
  opened_ = true;
  sync_if_allowed();
}

bool LogCursor::confirm_end() {
  const std::int64_t restarts = restarts_;
  if (!saw_end_lately()) find_gap_at_end();
  unconfirmed_ = false;
  return restarts == restarts_ && gap_ <= state_.sequence && bad_entry_.empty();
}

void LogCursor::look_past_end() {
  read_to_end();
  look_for_gap();
}

void LogCursor::look_for_gap() {
  find_gap_at_end();
  opened_ = true;
  sync_if_allowed();
}

void LogCursor::confirm_head() {
  if (state_.sequence == 0) return;
  const std::string key = entry_key(state_.sequence);
  std::optional<std::string> text;
  try {
    text = store_->read(key, kMaxEntryBytes);
    if (text) verify_checksum(*text, store_->url(key));
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kDamaged && !text) throw;
    bad_head_ = error.what();
    return;
  }
  bad_head_.clear();
  if (!text) {
    const auto goes_on = [&] { return is_followed() || reopen(); };
    const bool has_later = !list_entries(*store_, state_.sequence, kListedPastEnd).empty();
    if (has_later && (outwait_absence(*store_, env_, goes_on) || rebuild())) return;
    throw make_error(ErrorCode::kNotFound,
                     "the run at {} was deleted, moved or replaced while in use: {} is gone",
                     store_->url(""), key);
  }
  if (stated_checksum(*text) == head_checksum_) return;
  // After a purge, a stalled writer may have filled the number again.
  if (!store_->size(entry_key(1)) && outwait_absence(*store_, env_, [&] { return reopen(); }))
    return;
  throw make_error(ErrorCode::kNotFound,
                   "the run at {} was replaced by another while in use: {} has changed",
                   store_->url(""), key);
}

std::optional<std::string> LogCursor::read_next() {
  const std::int64_t sequence = state_.sequence + 1;
  std::optional<LogEntry> entry;
  bad_entry_.clear();
  try {
    entry = fetch(sequence, is_rebuilt() ? WithSummary::kYes : WithSummary::kNo);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kDamaged) throw;
    bad_entry_ = error.what();
  }
  if (!entry) return std::nullopt;
  if (entry->previous != head_checksum_ || (sequence > 1 && entry->run_id != state_.run_id)) {
    confirm_head();
    if (state_.sequence >= sequence) return std::nullopt;
    bad_entry_ = store_->url(entry_key(sequence)) + " does not follow from the entry before it";
    return std::nullopt;
  }
  std::string token = std::move(entry->token);
  take(std::move(*entry));
  unsynced_ = true;
  return token;
}

void LogCursor::take_own(LogEntry entry) { take(std::move(entry)); }

void LogCursor::sync() {
  if (unsynced_) store_->sync("log");
  unsynced_ = false;
}

std::pair<std::string, std::int64_t> LogCursor::next_summary(bool whole_state) {
  const std::int64_t sequence = state_.sequence + 1;
  if (sequence % kSummaryEvery != 0 && !whole_state) return {};

  // The whole state, once the entries since the last time pay for its size. No span can begin at
  // a state that came out of turn.
  const std::int64_t items =
      std::ssize(state_.checkpoints) + std::ssize(state_.former_owners) + std::ssize(state_.pins);
  if (whole_state || base_ % kSummaryEvery != 0 || items <= 2 * (sequence - base_)) {
    if (items <= kMaxSummaryItems) return {encode_summary(state_), 0};
    if (sequence % kSummaryEvery != 0 || base_ % kSummaryEvery != 0) return {};
  }

  // Otherwise a span of a Fenwick tree, which keeps both the chain and the repetition logarithmic.
  const std::int64_t index = (sequence - base_) / kSummaryEvery;
  const std::int64_t span = (index & -index) * kSummaryEvery;
  if (span > kMaxSummaryItems) return {};
  const std::int64_t after = sequence - span;
  std::string text = fmt::format(R"({{"after":{},"entries":[)", after);
  for (auto recent = recent_.begin() + (after - base_); recent != recent_.end(); ++recent) {
    if (recent->text.empty()) recent->text = encode_record(recent->record);
    text.append(recent->text) += ',';
  }
  text.back() = ']';
  return {text + '}', after};
}

// Entry by entry while little is new, and by summaries when much may be.
void LogCursor::read_to_end() {
  if (!bad_head_.empty()) confirm_head();
  if (!bad_head_.empty()) return;
  const std::int64_t patience = opened_ ? kSummaryEvery : 0;
  for (std::int64_t count = 0;; ++count) {
    if (count == patience) skip_ahead();
    if (!read_next()) return;
  }
}

void LogCursor::sync_if_allowed() {
  try {
    sync();
  } catch (const Error& error) {
    // Whoever may not write can do no harm with an entry that is not durable yet.
    if (error.code() != ErrorCode::kDenied) throw;
  }
}

void LogCursor::find_gap_at_end() {
  for (int listing = 0; listing < kMostListings; ++listing) {
    const EndWatch::Moment began(*env_.clock);
    const std::vector<std::int64_t> later = list_entries(*store_, state_.sequence, kListedPastEnd);
    const auto reached = [&] {
      read_to_end();
      return state_.sequence >= later.back() || reopen() || !bad_entry_.empty();
    };
    // In a busy log, the newest entry may always follow one that is still hidden. By the end of the
    // wait, that is not so for the one that was newest at its start.
    const auto reopened = [&] { return later.size() < kListedPastEnd && reopen_at(later.back()); };
    if (!later.empty() && !outwait_absence(*store_, env_, reached) && !reopened()) {
      confirm_head();
      if (state_.sequence < later.back() && !rebuild()) {
        gap_ = state_.sequence + 1;
        return;
      }
    }
    gap_ = 0;
    if (!bad_entry_.empty()) return;
    if (later.size() < kListedPastEnd) end_.saw_end_at(began);
    if (later.empty() || saw_end_lately()) return;
  }
}

bool LogCursor::saw_end_lately() const {
  return end_.is_recent(*store_, *env_.clock, state_.sequence);
}

bool LogCursor::is_followed() {
  const std::optional<LogEntry> next = fetch_if_sound(state_.sequence + 1, WithSummary::kNo);
  return next && next->previous == head_checksum_;
}

// Reads the log anew from its last entry back, which passes every gap that a summary covers.
// Nothing that was read before is used, since it may have been written into such a gap.
bool LogCursor::reopen() {
  // A purge can take what an entry builds on as soon as a later one does not.
  std::int64_t tried = state_.sequence;
  for (int listing = 0; listing < kMostReopenings; ++listing) {
    const std::vector<std::int64_t> later = list_entries(*store_, tried, 0);
    if (later.empty()) return false;
    tried = later.back();
    if (reopen_at(tried)) return true;
  }
  return false;
}

bool LogCursor::reopen_at(std::int64_t last) {
  std::vector<LogEntry> chain;
  for (std::int64_t at = last; at > 0; at = chain.back().builds_on) {
    std::optional<LogEntry> entry = fetch_if_sound(at, WithSummary::kYes);
    const std::string& run_id = chain.empty() ? state_.run_id : chain.back().run_id;
    if (!entry || (!run_id.empty() && entry->run_id != run_id)) return false;
    const bool adjacent = !chain.empty() && chain.back().record.sequence == at + 1;
    if (adjacent && chain.back().previous != entry->checksum) return false;
    chain.push_back(std::move(*entry));
  }
  restart();
  for (LogEntry& entry : std::views::reverse(chain)) take(std::move(entry));
  return true;
}

bool LogCursor::rebuild() {
  std::optional<RebuiltRun> run = rebuild_purged_run(store_, env_, state_);
  if (!run) return false;
  restart();
  state_ = std::move(run->state);
  head_checksum_ = std::move(run->head_checksum);
  base_ = state_.sequence;
  source_ = Source::kRebuilt;
  return true;
}

void LogCursor::restart() {
  ++restarts_;
  state_ = {};
  base_ = gap_ = 0;
  recent_.clear();
  needed_.clear();
  bad_head_.clear();
  bad_entry_.clear();
  source_ = Source::kLog;
  unsynced_ = unconfirmed_ = true;
}

void LogCursor::skip_ahead() {
  const std::int64_t top = find_last_summary();
  if (top <= state_.sequence + 1) return;
  confirm_head();
  std::vector<LogEntry> chain = fetch_chain(top);
  for (LogEntry& entry : std::views::reverse(chain)) {
    if (!entry.summary) {
      while (state_.sequence < entry.record.sequence) {
        if (!read_next()) return;
      }
      continue;
    }
    take(std::move(entry));
    unsynced_ = true;
  }
}

std::int64_t LogCursor::find_last_summary() {
  std::int64_t found = state_.sequence - (state_.sequence % kSummaryEvery);
  const auto advance = [&](std::int64_t stride) {
    if (found + stride > kMaxSequence || !store_->size(entry_key(found + stride))) return false;
    found += stride;
    return true;
  };
  std::int64_t stride = kSummaryEvery;
  while (advance(stride)) stride *= 2;
  while ((stride /= 2) >= kSummaryEvery) advance(stride);
  return found;
}

// The entries whose summaries lead from `top` back to the head or to a whole state, newest first.
// Past one that is missing or bad the chain begins anew, so reading on will stop there.
std::vector<LogEntry> LogCursor::fetch_chain(std::int64_t top) {
  std::vector<LogEntry> chain;
  for (std::int64_t at = top; at > state_.sequence;) {
    std::optional<LogEntry> entry = fetch_if_sound(at, WithSummary::kYes);
    at -= kSummaryEvery;
    if (!entry || (state_.sequence > 0 && entry->run_id != state_.run_id)) {
      chain.clear();
      continue;
    }
    if (!chain.empty() && chain.back().run_id != entry->run_id) chain.clear();
    if (entry->summary) at = entry->summary->after;
    chain.push_back(std::move(*entry));
  }
  return chain;
}

std::optional<LogEntry> LogCursor::fetch(std::int64_t sequence, WithSummary with_summary) {
  const std::string key = entry_key(sequence);
  const std::optional<std::string> text = store_->read(key, kMaxEntryBytes);
  if (!text) return std::nullopt;
  LogEntry entry = decode_entry(*text, store_->url(key), with_summary);
  if (entry.record.sequence != sequence) {
    throw make_error(ErrorCode::kDamaged, "{} is damaged: it holds entry {}", store_->url(key),
                     entry.record.sequence);
  }
  return entry;
}

std::optional<LogEntry> LogCursor::fetch_if_sound(std::int64_t sequence, WithSummary with_summary) {
  try {
    return fetch(sequence, with_summary);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kDamaged) throw;
    return std::nullopt;
  }
}

void LogCursor::take(LogEntry entry) {
  if (entry.summary) {
    if (entry.summary->state) state_ = std::move(*entry.summary->state);
    for (LogRecord& record : entry.summary->records) {
      if (record.sequence > state_.sequence) take(std::move(record));
    }
  }
  needed_.erase(std::ranges::upper_bound(needed_, entry.builds_on), needed_.end());
  needed_.push_back(entry.record.sequence);
  unconfirmed_ = true;
  take(std::move(entry.record));
  state_.run_id = std::move(entry.run_id);
  head_checksum_ = std::move(entry.checksum);
  if (entry.summarises_state) {
    base_ = state_.sequence;
    recent_.clear();
    source_ = Source::kLog;
  }
}

void LogCursor::take(LogRecord record) {
  state_.apply(record);
  recent_.push_back({std::move(record), {}});
}

}  // namespace stepwell
