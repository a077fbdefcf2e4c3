#include "storage/run/log/log_cursor.h"

#include <algorithm>
#include <ranges>

#include "base/error.h"
#include "storage/run/checksummed_json.h"
#include "storage/run/log/log_files.h"

namespace stepwell {
namespace {

constexpr std::size_t kListedPastEnd = 100;
constexpr std::int64_t kRemoteTail = 900;  // fits one page of an object store's listing

// More items than this would not fit into an entry.
constexpr std::int64_t kMaxSummaryItems = 500'000;

}  // namespace

LogCursor::LogCursor(std::shared_ptr<Store> store, Env env)
    : store_(std::move(store)), env_(std::move(env)) {}

std::optional<Error> LogCursor::damage() const {
  if (!bad_head_.empty()) return damaged_log(*store_, bad_head_);
  if (!bad_entry_.empty()) return damaged_log(*store_, bad_entry_);
  if (!gap_ || (!gap_->before_head && gap_->missing <= state_.sequence)) return std::nullopt;
  return damaged_log(*store_, fmt::format("{} is missing, though later entries exist",
                                          store_->url(entry_key(gap_->missing))));
}

void LogCursor::refresh() {
  read_to_end();
  if (!opened_) find_gap_at_end();
  opened_ = true;
  sync_if_allowed();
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

void LogCursor::check_listing() {
  look_past_end();
  const std::int64_t head = state_.sequence;
  if (head == 0 || damage()) return;
  const std::int64_t after = store_->is_local() ? 0 : std::max<std::int64_t>(0, head - kRemoteTail);
  const std::vector<std::int64_t> listed = list_entries(*store_, after, 0);
  for (std::int64_t sequence = after + 1; sequence <= head; ++sequence) {
    if (std::ranges::binary_search(listed, sequence)) continue;
    const auto exists = [&] { return store_->size(entry_key(sequence)).has_value(); };
    if (outwait_absence(*store_, env_, exists)) continue;
    confirm_head();
    gap_ = Gap{sequence, true};
    return;
  }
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
  if (!text) {
    throw make_error(ErrorCode::kNotFound,
                     "the run at {} was deleted, moved or replaced while in use: {} is gone",
                     store_->url(""), key);
  }
  bad_head_.clear();
  if (stated_checksum(*text) != head_checksum_) {
    throw make_error(ErrorCode::kNotFound,
                     "the run at {} was replaced by another while in use: {} has changed",
                     store_->url(""), key);
  }
}

std::optional<std::string> LogCursor::read_next() {
  const std::int64_t sequence = state_.sequence + 1;
  std::optional<LogEntry> entry;
  bad_entry_.clear();
  try {
    entry = fetch(sequence, WithSummary::kNo);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kDamaged) throw;
    bad_entry_ = error.what();
  }
  if (!entry) return std::nullopt;
  if (entry->previous != head_checksum_ || (sequence > 1 && entry->run_id != state_.run_id)) {
    confirm_head();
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

std::string LogCursor::next_summary() {
  const std::int64_t sequence = state_.sequence + 1;
  if (sequence % kSummaryEvery != 0) return {};

  // The whole state, once the entries since the last time pay for its size.
  const std::int64_t items =
      std::ssize(state_.checkpoints) + std::ssize(state_.former_owners) + std::ssize(state_.pins);
  if (items <= 2 * (sequence - base_) && items <= kMaxSummaryItems) return encode_summary(state_);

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
  return text + '}';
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
  if (!bad_entry_.empty() || (gap_ && gap_->before_head)) return;
  const std::vector<std::int64_t> later = list_entries(*store_, state_.sequence, kListedPastEnd);
  const auto reached = [&] {
    read_to_end();
    return state_.sequence >= later.back() || !bad_entry_.empty();
  };
  if (later.empty() || outwait_absence(*store_, env_, reached)) {
    gap_.reset();
    return;
  }
  confirm_head();
  gap_ = Gap{state_.sequence + 1, false};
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
    if (entry.summary->state) state_ = std::move(*entry.summary->state);
    for (LogRecord& record : entry.summary->records) {
      if (record.sequence > state_.sequence) take(std::move(record));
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
    std::optional<LogEntry> entry;
    try {
      entry = fetch(at, WithSummary::kYes);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kDamaged) throw;
    }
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

void LogCursor::take(LogEntry entry) {
  take(std::move(entry.record));
  state_.run_id = std::move(entry.run_id);
  head_checksum_ = std::move(entry.checksum);
  if (entry.summarises_state) {
    base_ = state_.sequence;
    recent_.clear();
  }
}

void LogCursor::take(LogRecord record) {
  state_.apply(record);
  recent_.push_back({std::move(record), {}});
}

}  // namespace stepwell
