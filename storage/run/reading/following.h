#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "storage/run/reading/peers.h"
#include "storage/run/reading/run_view.h"
#include "storage/run/reading/status.h"

namespace stepwell {

// What Follower does, on any store and clock.
class Following {
 public:
  Following(std::shared_ptr<RunView> view, FollowOptions options);

  [[nodiscard]] std::optional<Checkpoint> next();

 private:
  // The log's sequence of a checkpoint's `publish`, and its id.
  using Queue = std::map<std::int64_t, CheckpointId>;

  struct Wanted {
    std::int64_t sequence = 0;
    CheckpointId id;
    std::optional<entry::Pin> lapsed;  // of the peer that had it
  };

  void read_log();
  void enqueue_new(const RunState& state);
  [[nodiscard]] std::optional<Wanted> first_wanted(const RunState& state);
  [[nodiscard]] std::vector<entry::Pin> pins_of_peers();
  [[nodiscard]] bool wait_for_peers(Duration left);
  [[nodiscard]] std::optional<Checkpoint> take_next();
  [[nodiscard]] std::optional<Lease> lease_for(const Wanted& wanted);
  void pin_ahead();
  void look_around();
  void say_missed();
  void say_nothing_was_left();
  void say_why(RunStatus::State state);

  std::shared_ptr<RunView> view_;
  FollowOptions options_;
  StatusWatch watch_;
  Peers peers_;
  Instant register_at_ = Instant::min();

  Queue queue_;                          // to be handed out
  Queue passed_over_;                    // a later resume can bring these back
  std::map<std::int64_t, Lease> ahead_;  // pins on the front of the queue
  std::set<std::int64_t> handed_out_;    // kept only with `latest_only`
  std::int64_t seen_sequence_ = 0;
  std::optional<std::int64_t> seen_published_;
  std::int64_t missed_ = 0;  // retired unseen, and not yet said
  bool explain_end_ = true;  // until a checkpoint has been handed out
  bool met_damaged_log_ = false;
  std::string said_of_peers_;

  Instant next_confirmation_;
  Instant next_listing_;
  Instant last_look_;
  std::optional<RunStatus::State> said_;
  Instant say_again_;
  Duration say_every_{0};
};

}  // namespace stepwell
