#pragma once

#include <stepwell/error.h>

#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "storage/run/log/entry.h"

namespace stepwell {

// What an entry says, without the fields that chain it to its neighbours.
struct LogRecord {
  std::int64_t sequence = 0;
  std::int64_t unix_ms = 0;
  std::optional<entry::Change> change;  // nothing for a kind that this version does not know
  std::string unknown_kind;
};

struct CheckpointIdHash {
  [[nodiscard]] std::size_t operator()(const CheckpointId& id) const noexcept;
};

// A checkpoint that is published and not retired.
struct CheckpointRecord {
  entry::Publish published;
  std::int64_t sequence = 0;  // of its `publish` entry
  std::int64_t unix_ms = 0;
  std::vector<entry::Score> scores;  // in log order
  std::string passed_over;           // why; empty for a normal checkpoint
  std::int64_t number = 0;           // 1 for the first that the run ever published

  [[nodiscard]] const entry::Score* score_by(std::string_view name) const;

  // The job's own, overlaid with the scores in log order.
  [[nodiscard]] Metrics metrics() const;

  // The last value that was reported for the rule's metric, by a source that counts.
  [[nodiscard]] std::optional<double> value_for(const Best& rule) const;
};

// What a log's entries add up to.
struct RunState {
  std::string run_id;                         // empty if there is no run
  std::optional<entry::Claim> claim;          // the newest
  std::optional<entry::Finish> finish;        // of that claim
  std::string last_from;                      // the newest non-empty Resume::from
  bool from_dropped = false;                  // a Resume with no `from` has come since
  std::int64_t published_count = 0;           // ever
  std::vector<CheckpointRecord> checkpoints;  // in log order
  std::int64_t sequence = 0;                  // of the last entry
  std::int64_t abandoned_count = 0;           // ever
  std::optional<CheckpointId> settled;        // the owner's last attempt published or abandoned
  std::set<std::string> former_owners;
  std::set<std::string> side_files;        // every name that was ever recorded
  std::map<std::string, bool> registered;  // by evaluator: whether it wants only the latest
  std::set<std::string> forgotten;         // unregistered since the claim
  std::map<std::string, entry::Pin> pins;  // by token
  std::set<std::string> unknown_kinds;

  // Derived from `checkpoints`, and kept up by `add` and `apply`.
  std::unordered_map<CheckpointId, std::int64_t, CheckpointIdHash> sequence_by_id;
  std::map<std::string, std::int64_t> used_files;  // by path: how many list it in `uses`

  [[nodiscard]] const CheckpointRecord* find(const CheckpointId& id) const;

  // Null if there is none. Passed-over checkpoints do not count.
  [[nodiscard]] const CheckpointRecord* latest() const;
  [[nodiscard]] const CheckpointRecord* best() const;

  // `which` is "latest", "best", a step or an id. Throws kInvalid for anything else, and kNotFound
  // with what the run does have.
  [[nodiscard]] const CheckpointRecord& select(std::string_view which) const;

  // Why `change` may not be appended now: kNotOwner for a fenced job, kRetired for a checkpoint
  // that is gone, kFailed otherwise.
  [[nodiscard]] std::optional<Error> forbids(const entry::Change& change) const;

  // The pin by which an evaluator of this name has taken the checkpoint to score it, or null.
  [[nodiscard]] const entry::Pin* taken_by(const std::string& evaluator,
                                           const CheckpointId& id) const;

  // Whether no evaluator of this name has taken the checkpoint or scored it.
  [[nodiscard]] bool is_free_for(const std::string& evaluator, const CheckpointId& id) const;

  // Whether the newest claim is a copy's, so that nobody has trained here since.
  [[nodiscard]] bool is_copy() const { return claim && !claim->copy_of.empty(); }

  // Throws kNotOwner unless `owner` made the newest claim.
  void require_owner(const std::string& owner) const;

  // Whether `id` is an attempt of this run that is not live and can never be published.
  [[nodiscard]] bool is_dead(const CheckpointId& id) const;

  // The evaluators that retention waits for, and whether each wants only the latest.
  [[nodiscard]] std::map<std::string, bool> awaited() const;

  // Takes any record, legal or not; what refers to a checkpoint that is gone has no effect.
  void apply(const LogRecord& record);
  void add(CheckpointRecord checkpoint);
};

// The checkpoint in whose folder a path such as "steps/ID/state/x" lies.
[[nodiscard]] std::optional<CheckpointId> checkpoint_of_path(std::string_view path);

}  // namespace stepwell
