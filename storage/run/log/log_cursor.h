#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "storage/run/log/codec.h"
#include "storage/stores/store.h"

namespace stepwell {

// The reading half of RunLog: how far the log has been read, and what it adds up to.
class LogCursor {
 public:
  LogCursor(std::shared_ptr<Store> store, Env env);

  [[nodiscard]] const RunState& state() const { return state_; }
  [[nodiscard]] const std::string& head_checksum() const { return head_checksum_; }
  [[nodiscard]] std::optional<Error> damage() const;

  // As in RunLog. The first four leave what they read durable, if the store allows that.
  void refresh();
  void look_past_end();
  void look_for_gap();
  void check_listing();
  void confirm_head();

  // Takes the next entry if it is there and sound, and returns its token.
  std::optional<std::string> read_next();

  // Takes the next entry, which this process has just made durable.
  void take_own(LogEntry entry);

  // Makes durable what others wrote and this cursor has read.
  void sync();

  // The summary that the next entry should carry, or nothing.
  [[nodiscard]] std::string next_summary();

 private:
  struct Recent {
    LogRecord record;
    std::string text;  // encoded when a summary first needs it
  };
  struct Gap {
    std::int64_t missing = 0;
    bool before_head = false;
  };

  void read_to_end();
  void sync_if_allowed();
  void find_gap_at_end();
  void skip_ahead();
  [[nodiscard]] std::int64_t find_last_summary();
  [[nodiscard]] std::vector<LogEntry> fetch_chain(std::int64_t top);
  [[nodiscard]] std::optional<LogEntry> fetch(std::int64_t sequence, WithSummary with_summary);
  void take(LogEntry entry);
  void take(LogRecord record);

  std::shared_ptr<Store> store_;
  Env env_;
  RunState state_;
  std::string head_checksum_;
  std::int64_t base_ = 0;       // the last entry that summarised the whole state
  std::vector<Recent> recent_;  // all since `base_`
  bool opened_ = false;
  bool unsynced_ = false;
  std::string bad_head_;
  std::string bad_entry_;  // what is wrong with the one after the head
  std::optional<Gap> gap_;
};

}  // namespace stepwell
