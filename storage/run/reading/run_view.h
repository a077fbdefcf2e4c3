#pragma once

#include <stepwell/reader.h>

#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <string>

#include "storage/run/curves/score_curves.h"
#include "storage/run/log/run_log.h"
#include "storage/run/reading/pin_keeper.h"

namespace stepwell {

using OpenStore = std::function<std::shared_ptr<Store>(std::string_view, const Env&)>;

class RunView;

// A pin that is kept alive until this object goes. Empty if the reader cannot pin.
class Lease {
 public:
  Lease() = default;
  Lease(std::shared_ptr<RunView> view, std::string token);
  ~Lease();
  Lease(Lease&&) noexcept = default;
  Lease& operator=(Lease&& other) noexcept;

  [[nodiscard]] const std::string& token() const { return token_; }

 private:
  std::shared_ptr<RunView> view_;
  std::string token_;
};

// What a reader and the checkpoints that it hands out share. They may be in different threads.
class RunView : public std::enable_shared_from_this<RunView> {
 public:
  // Touches nothing yet. Throws kInvalid for bad options or a bad location.
  RunView(const std::string& location, ReaderOptions options, Env env, OpenStore open);

  // The same location with nothing read yet, for when the run there has been replaced.
  [[nodiscard]] std::shared_ptr<RunView> reopened() const;

  [[nodiscard]] const std::shared_ptr<Store>& store() const { return store_; }
  [[nodiscard]] const Env& env() const { return env_; }
  [[nodiscard]] const std::string& name() const { return options_.name; }
  [[nodiscard]] const entry::Process& process() const { return process_; }
  [[nodiscard]] std::shared_ptr<Store> open_other(std::string_view location) const;
  [[nodiscard]] Duration poll_interval() const;

  // Runs `action` with the log to itself. It must not let a Lease go.
  template <typename Action>
  auto with_log(Action&& action) {
    const std::lock_guard lock(mutex_);
    return std::forward<Action>(action)(log_);
  }

  // Reads to the end, and warns once of damage.
  void refresh();

  // These say once when the run cannot be written to, and go on without. The first two throw
  // kRetired for a checkpoint that is gone.
  [[nodiscard]] Lease pin(const CheckpointId& id);
  void record_score(const CheckpointId& id, const Metrics& score);
  [[nodiscard]] bool register_evaluator(bool latest_only);

  // Like `pin`, but nothing if another evaluator with this name has the checkpoint or has scored
  // it. It first ends that one's pin `lapsed`, unless this is empty.
  [[nodiscard]] std::optional<Lease> pin_to_score(const CheckpointId& id,
                                                  const std::string& lapsed);

 private:
  friend class Lease;

  [[nodiscard]] std::string reader_name() const;
  [[nodiscard]] Lease keep_alive(const entry::Pin& pin);
  void unpin(const std::string& token) noexcept;

  // False if the run cannot be written to.
  bool try_write(const std::function<void()>& write);
  void plot_scores();
  void warn_once(const std::string& message);

  ReaderOptions options_;
  Env env_;
  OpenStore open_;
  std::shared_ptr<Store> store_;
  entry::Process process_;
  std::mutex mutex_;
  RunLog log_;
  bool read_only_ = false;
  bool write_failing_ = false;
  std::set<std::string> said_;
  std::unique_ptr<PinKeeper> keeper_;
  std::optional<ScoreCurves> curves_;
};

[[nodiscard]] CheckpointInfo info_of(const Store& store, const CheckpointRecord& checkpoint,
                                     const CheckpointRecord* best);

// Throws kRetired if the checkpoint is gone, and kDamaged if its manifest is bad.
[[nodiscard]] Checkpoint open_checkpoint(const std::shared_ptr<RunView>& view,
                                         const CheckpointId& id, Lease lease);

}  // namespace stepwell
