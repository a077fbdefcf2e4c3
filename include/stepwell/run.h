#pragma once

#include <stepwell/error.h>
#include <stepwell/group.h>
#include <stepwell/reader.h>
#include <stepwell/run_options.h>
#include <stepwell/tensor.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace stepwell {

struct TrackOptions {
  Section section = Section::kModel;
  std::vector<std::string> aliases{};  // other names of the same bytes: tied weights
  bool allow_nan = false;

  // By default a tensor is replicated: the same on every rank. Set at most one of these three.
  //
  // The boxes that ranks track as parts must tile the tensor. A rank may track several boxes under
  // one name, or an empty one. Ranks that track the same box are compared as replicas are, and one
  // of them saves it.
  struct Part {
    Shape global_shape;
    Shape start;
    bool saved_here = true;  // false: another rank saves this box, and here it is only restored
  };
  std::optional<Part> part{};          // this rank holds one box of a larger tensor
  std::optional<OnResize> per_rank{};  // every rank has a value of its own; always in kState
  // State that only `Run::reduce_and_update` changes, with one element for each of the gradient's
  // from this one on. A rank then keeps up, and saves, only its slices of it. Always in kState.
  std::optional<std::size_t> sliced_from{};

  // A promise that after a snapshot the tensor keeps its memory and its values until the next
  // `Run::before_update`, as parameters and optimizer state do and BatchNorm's buffers do not.
  // stepwell may then copy it while the next forward and backward pass run.
  bool guarded = false;

  // Other ranks need not track this name, as with a pipeline stage or a rank's own experts. It
  // still means one tensor in the whole job, which all its holders describe alike, aliases
  // included. Some rank must track such a tensor at `start`; the ranks then meet at every save.
  bool subset = false;

  // Its holders may have different values, as of BatchNorm's statistics. They are not compared,
  // and the lowest rank's are saved.
  bool may_differ = false;
};

// The checkpoint that a run is about to restore.
struct Restoring {
  std::vector<TensorInfo> tensors;  // of per-rank values, maybe only this rank's and rank 0's
  int ranks = 0;                    // how many saved it
  bool model_only = false;          // it is another run's, so only its model tensors are loaded
  std::function<void(const std::vector<TensorTarget>&)> read;  // as Checkpoint::read

  // For the callback to fill in.
  std::vector<std::string> unwanted;     // stored tensors that are meant to stay untracked
  std::vector<std::string> differences;  // reported together with tensors that do not fit
};

enum class Outcome { kCompleted, kStopped, kFailed };

// One rank's part in a job. All ranks make the same calls in the same order, each from one thread:
//
//   Run run(Group::from_launcher(), options);
//   run.track("weight", {weight.data(), DType::kF32, {10, 784}});
//   for (run.start(); run.keep_going(); run.end_step()) {
//     while (auto lane = run.next_lane()) add_gradient(run.step(), lane->index, lane->gradient);
//     update(weight, run.reduce());
//   }
//   return run.finish() == Outcome::kStopped ? kExitStopped : 0;
//
// Once the job has failed, every call that waits or steps throws that failure.
class Run {
 public:
  // Checks the options and connects the ranks. Nothing is written before `start`.
  Run(const Group& group, RunOptions options);

  // Without `finish`, this fails the job on all ranks. A save already in flight may still land.
  ~Run();
  Run(Run&&) noexcept;
  Run& operator=(Run&&) noexcept;

  // Before `start`. The memory must outlive the run; unless it is `guarded`, it is read and written
  // only inside the run's calls.
  void track(std::string name, TensorView tensor, TrackOptions options = {});

  // The stream on which the caller works with tracked tensors and gradients on a GPU. What a call
  // does with them comes after the work already on it, and before what is added to it later. It can
  // be set at any time; the caller orders a new stream after the old one, as for its own work.
  void set_stream(GpuStream stream);

  // Call it before each change to a `guarded` tensor, such as the optimizer's step. It holds the
  // change back until the newest snapshot has the old values, and otherwise costs nothing. `reduce`
  // includes it. Until its first call, guarded tensors are copied at once, like the rest.
  void before_update();

  // Rank 0's metadata, metrics and side files (such as config.json) go into every later checkpoint.
  // `start` replaces metadata with the checkpoint's, key by key.
  void set_metadata(const std::string& key, std::string value);
  [[nodiscard]] std::optional<std::string> metadata(const std::string& key) const;
  void set_metric(const std::string& name, double value);
  void set_side_file(const std::string& name, std::string content);

  // After `start`. Adds a point to each named curve, at `step` or else at `step()`, for
  // TensorBoard, `status` and `report`. It never waits for storage. Only rank 0's values count, so
  // the other ranks need not call it. A checkpoint's metrics become points too.
  void log(Metrics values, std::optional<std::int64_t> step = {});

  // Called on the training thread just before each snapshot, to bring tracked state up to date.
  void before_save(std::function<void()> callback);

  // Called inside `start` for each checkpoint that it tries, to make room for state that a new
  // process lacks, such as a fresh optimizer's.
  void before_restore(std::function<void(Restoring&)> callback);

  // For state that grows or moves: inside those two callbacks, forget all tensors and `track` them
  // anew, alike on every rank except for a `subset`. Memory that is tracked there is not touched
  // after that snapshot or restore, unless it is `guarded` or still tracked at the next one.
  void untrack_all();

  // Compares the ranks, claims the run and restores the newest checkpoint that verifies.
  // Returns its step, or 0 for a new run.
  std::int64_t start();

  // How many steps are done.
  [[nodiscard]] std::int64_t step() const;

  // False once RunOptions::steps are done or the ranks have agreed to stop.
  [[nodiscard]] bool keep_going() const;

  // The next of this rank's lanes in the current step. Call it until it returns nothing.
  [[nodiscard]] std::optional<Lane> next_lane();

  // Optional: the lane in hand is done with its gradient from value `from` to the end, once the
  // work now on the stream is. The exact sum between hosts' CPUs, and the fast one over NCCL, then
  // overlap the rest of the backward pass.
  void gradient_ready(std::size_t from);

  // The sum over all lanes of all ranks, unscaled, on GradientOptions::device. Valid until the next
  // step's first `next_lane`.
  [[nodiscard]] std::span<const float> reduce();

  // Takes the place of `reduce` for an optimizer that treats each element by itself, so that ranks
  // share its work. `weights` match the start of the gradient. `update` is given slices of their
  // sum, each with the index of its first element, and changes those weights and their state. Every
  // rank then has all the new weights. Returns the rest of the sum, such as a loss. It includes
  // `before_update`, so guarded state that changes earlier, such as a count, needs a call of that.
  using Update = std::function<void(std::size_t begin, std::span<const float> sum)>;
  std::span<const float> reduce_and_update(std::span<float> weights, const Update& update);

  // Counts the step, and saves if a save is due.
  void end_step();

  // For a loop whose steps are long, such as whole epochs, or are counted only by `save`: a stall
  // is then judged by the time between these calls.
  void end_batch();

  // Snapshots the tracked state as `step`, which becomes the current one, and publishes it in the
  // background. Saving a published step again changes nothing.
  void save(std::int64_t step);

  // Waits for the save in flight. Throws if the newest save failed; training can still go on.
  void wait();

  // The step of the newest checkpoint that this job published or resumed from.
  [[nodiscard]] std::optional<std::int64_t> published_step() const;

  // Runs `work` on this rank, which may then hold the others up for `limit`.
  void long_work(const std::string& what, Duration limit, const std::function<void()>& work);

  // Says that this rank has left its training loop early, or is back in it. If the others then
  // stand still in theirs for `timeouts.rank`, the job fails and names it. From any thread.
  void set_in_loop(bool inside);

  // Asks all ranks to save and stop at one coming step. Any rank and any thread may call it.
  void request_stop();

  // Saves the current step, waits for it and gives up the run. Never returns kFailed: it throws.
  // Without `save`, as when a step was left half done, it only waits for the save in flight.
  Outcome finish(bool save = true);

  // Ends the job on all ranks with `error` as the cause. Returns it as the job's log shows it.
  Error fail(const Error& error);

 private:
  friend class LaneAccess;
  class Impl;
  std::unique_ptr<Impl> impl_;
};

// Catches stop signals from its construction on, so that one which comes while a program is still
// loading its data is not fatal, and reaches the run that is made later. A second SIGINT ends the
// process at once. The earlier handlers return with the last such object.
class StopSignals {
 public:
  explicit StopSignals(std::vector<int> signals);
  ~StopSignals();
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;

  // The number of one of these signals that has arrived, or 0.
  [[nodiscard]] int received() const noexcept;

 private:
  std::vector<int> signals_;
};

// Reads "USR1", "SIGUSR1" or "10". Throws kInvalid, also for a signal that cannot be caught.
[[nodiscard]] int parse_signal(std::string_view name);

}  // namespace stepwell
