#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "storage/run/log/codec.h"
#include "storage/run/log/end_watch.h"
#include "storage/stores/store.h"

namespace stepwell {

// The reading half of RunLog: how far the log has been read, and what it adds up to.
class LogCursor {
 public:
  LogCursor(std::shared_ptr<Store> store, Env env);

  [[nodiscard]] const RunState& state() const { return state_; }
  [[nodiscard]] const std::string& head_checksum() const { return head_checksum_; }
  [[nodiscard]] std::optional<Error> damage() const;

  // The entries from which a newcomer gets the state, oldest first. No other is ever missed.
  [[nodiscard]] const std::vector<std::int64_t>& needed() const { return needed_; }

  // Whether the state is not that of the log, which has lost too much, but was rebuilt.
  [[nodiscard]] bool is_rebuilt() const { return source_ != Source::kLog; }
  void accept_rebuilt();

  // As in RunLog. The first three leave what they read durable, if the store allows that.
  void refresh();
  void look_past_end();
  void look_for_gap();
  void confirm_head();

  // Sees to it that the head was the log's real end a moment ago, or is past that. False if it
  // turns out to lie before a gap, so that it may be no part of the log.
  bool confirm_end();

  // Takes the next entry if it is there and sound, and returns its token.
  std::optional<std::string> read_next();

  // Takes the next entry, which this process has just made durable.
  void take_own(LogEntry entry);

  // Makes durable what others wrote and this cursor has read.
  void sync();

  // The summary that the next entry should carry, or nothing, and the entry that it builds on.
  [[nodiscard]] std::pair<std::string, std::int64_t> next_summary(bool whole_state);

 private:
  struct Recent {
    LogRecord record;
    std::string text;  // encoded when a summary first needs it
  };
  enum class Source { kLog, kRebuilt, kAccepted };

  void read_to_end();
  void sync_if_allowed();
  void find_gap_at_end();
  [[nodiscard]] bool saw_end_lately() const;
  [[nodiscard]] bool is_followed();
  bool reopen();
  bool reopen_at(std::int64_t last);
  bool rebuild();
  void restart();
  void skip_ahead();
  [[nodiscard]] std::int64_t find_last_summary();
  [[nodiscard]] std::vector<LogEntry> fetch_chain(std::int64_t top);
  [[nodiscard]] std::optional<LogEntry> fetch(std::int64_t sequence, WithSummary with_summary);
  [[nodiscard]] std::optional<LogEntry> fetch_if_sound(std::int64_t sequence,
                                                       WithSummary with_summary);
  void take(LogEntry entry);
  void take(LogRecord record);

  std::shared_ptr<Store> store_;
  Env env_;
  RunState state_;
  std::string head_checksum_;
  std::int64_t base_ = 0;       // the last entry that summarised the whole state
  std::vector<Recent> recent_;  // all since `base_`
  std::vector<std::int64_t> needed_;
  Source source_ = Source::kLog;
  EndWatch end_;
  bool unconfirmed_ = true;  // entries were taken since the end was last confirmed
  std::int64_t restarts_ = 0;
  bool opened_ = false;
  bool unsynced_ = false;
  std::string bad_head_;
  std::string bad_entry_;  // what is wrong with the one after the head
  std::int64_t gap_ = 0;   // a missing entry that later ones build on
};

}  // namespace stepwell
