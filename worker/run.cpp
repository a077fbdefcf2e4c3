#include <stepwell/run.h>

#include "base/error.h"
#include "transport/launch_calls.h"
#include "worker/check_options.h"
#include "worker/generation.h"
#include "worker/lane_access.h"
#include "worker/launcher.h"
#include "worker/regroup/regrouper.h"

namespace stepwell {
namespace {

constexpr std::size_t kMaxKeyBytes = 1024;
constexpr std::size_t kMaxMetadataBytes = 16 * kMiB;

RunOptions checked(RunOptions options) {
  stand_by();
  check_options(options);
  // A bad location is the same on every rank, and needs no connection to be refused.
  (void)open_store(options.location, Env::system(options.log));
  return options;
}

void require(bool holds, const char* rule) {
  if (!holds) throw Error(ErrorCode::kInvalid, rule);
}

}  // namespace

class Run::Impl {
 public:
  enum class Phase { kNew, kTraining, kOver };

  Impl(const Group& ranks, RunOptions run_options)
      : group(ranks), lasting(with_elastic_settled(checked(std::move(run_options)), ranks)) {
    if (lasting.options.elastic) {
      regrouper.emplace(dynamic_cast<ElasticGroup&>(group.communicator()), lasting, generation);
    } else {
      generation.emplace(group, lasting);
    }
  }

  ~Impl() {
    if (phase == Phase::kOver) return;
    (void)fail({ErrorCode::kFailed, std::uncaught_exceptions() > 0
                                        ? "an exception left the training loop"
                                        : "the run was closed without finish()"},
               true);
  }

  [[nodiscard]] Mailbox& mailbox() { return lasting.mailbox; }

  void require_training() {
    if (regrouper && regrouper->failure()) throw Error(*regrouper->failure());
    if (!regrouper && mailbox().failed()) throw fail(mailbox().failure(), false);
    require(phase != Phase::kNew, "call start() first");
    require(phase != Phase::kOver, "the run is finished");
  }

  void require_tracking() const {
    require(phase == Phase::kNew || (phase == Phase::kTraining && in_callback),
            "track tensors before start(), or inside the before_save callback");
  }

  [[nodiscard]] bool in_step() {
    return generation && generation->lanes() != nullptr && generation->lanes()->in_step();
  }

  LaneLoop& lanes_done() {
    require_training();
    require(in_step() && generation->lanes()->lanes_done(),
            "call next_lane() until it returns nothing, then reduce() once");
    return *generation->lanes();
  }

  // Whatever goes wrong in here leaves the ranks out of step, so it ends the job.
  template <typename Work>
  auto or_fail_job(Work work) {
    try {
      return work();
    } catch (const JobError& error) {
      throw fail(error, false);
    } catch (...) {
      throw fail(current_error(), true);
    }
  }

  // `work` is given the Generation, or in an elastic job the Regrouper that stands in for it.
  template <typename Work>
  auto with_ranks(Work work) {
    return or_fail_job([&] { return regrouper ? work(*regrouper) : work(*generation); });
  }

  void guard() {
    with_ranks([](auto& ranks) { ranks.guard(); });
  }

  Error fail(const Error& error, bool blame_this_rank) {
    phase = Phase::kOver;
    return regrouper ? regrouper->fail(error, blame_this_rank)
                     : generation->fail(error, blame_this_rank);
  }

  Group group;
  LastingState lasting;
  std::optional<Generation> generation;
  std::optional<Regrouper> regrouper;
  Phase phase = Phase::kNew;
  bool in_callback = false;
};

Run::Run(const Group& group, RunOptions options)
    : impl_(std::make_unique<Impl>(group, std::move(options))) {}
Run::~Run() = default;
Run::Run(Run&&) noexcept = default;
Run& Run::operator=(Run&&) noexcept = default;

void Run::track(std::string name, TensorView tensor, TrackOptions options) {
  impl_->require_tracking();
  const Device summing = impl_->lasting.options.gradients.device;
  require(!tensor.device.is_gpu() || !summing.is_gpu() || tensor.device == summing,
          "tensors and gradients are on different GPUs; start one rank for each GPU");
  if (const std::optional<std::size_t> from = options.sliced_from) {
    const std::size_t count = impl_->lasting.options.gradients.count;
    require(*from <= count && std::cmp_less_equal(element_count(tensor.shape), count - *from),
            "a sliced tensor reaches past the gradient's end; check sliced_from");
  }
  impl_->lasting.tensors.add(std::move(name), std::move(tensor), std::move(options),
                             impl_->group.rank());
}

void Run::set_stream(GpuStream stream) { impl_->lasting.tensors.set_stream(stream); }

void Run::before_update() {
  if (impl_->phase != Impl::Phase::kTraining) return;
  impl_->guard();
}

void Run::set_metadata(const std::string& key, std::string value) {
  check_text("a metadata key", key, kMaxKeyBytes);
  check_text(fmt::format("the metadata '{}'", key), value, kMaxMetadataBytes);
  if (impl_->regrouper && metadata(key) != value) impl_->regrouper->news().metadata[key] = value;
  impl_->lasting.extras.metadata[key] = std::move(value);
}

std::optional<std::string> Run::metadata(const std::string& key) const {
  const auto found = impl_->lasting.extras.metadata.find(key);
  if (found == impl_->lasting.extras.metadata.end()) return std::nullopt;
  return found->second;
}

void Run::set_metric(const std::string& name, double value) {
  check_text("a metric's name", name, kMaxKeyBytes);
  if (impl_->regrouper) impl_->regrouper->news().metrics[name] = value;
  impl_->lasting.extras.metrics[name] = value;
}

void Run::set_side_file(const std::string& name, std::string content) {
  check_side_file_name(name);
  if (impl_->regrouper) impl_->regrouper->news().side_files[name] = content;
  impl_->lasting.extras.side_files[name] = std::move(content);
}

void Run::log(Metrics values, std::optional<std::int64_t> step) {
  impl_->require_training();
  require(step.value_or(0) >= 0, "a curve's step must be 0 or more");
  for (const auto& [name, value] : values) {
    require(!name.empty(), "a curve needs a name");
    check_text("a curve's name", name, kMaxKeyBytes);
  }
  if (Recorder* recorder = impl_->generation ? impl_->generation->recorder() : nullptr) {
    recorder->log(step.value_or(impl_->lasting.step), std::move(values));
  }
}

void Run::before_save(std::function<void()> callback) {
  if (!callback) callback = [] {};
  impl_->lasting.before_save = [&in_callback = impl_->in_callback, callback = std::move(callback)] {
    in_callback = true;
    callback();  // a throw ends the job
    in_callback = false;
  };
}

void Run::before_restore(std::function<void(Restoring&)> callback) {
  impl_->lasting.before_restore = std::move(callback);
}

void Run::untrack_all() {
  impl_->require_tracking();
  impl_->lasting.tensors.clear();
}

std::int64_t Run::start() {
  require(impl_->phase == Impl::Phase::kNew, "start() is called once");
  impl_->with_ranks([](auto& ranks) { ranks.start(); });
  impl_->phase = Impl::Phase::kTraining;
  return impl_->lasting.step;
}

std::int64_t Run::step() const { return impl_->lasting.step; }

bool Run::keep_going() const { return !impl_->lasting.stopping() && !impl_->lasting.complete(); }

std::optional<Lane> Run::next_lane() {
  impl_->require_training();
  require(impl_->lasting.options.gradients.count > 0,
          "set RunOptions::gradients.count to train by lanes");
  return impl_->with_ranks([](auto& ranks) { return ranks.next_lane(); });
}

void Run::gradient_ready(std::size_t from) {
  impl_->require_training();
  require(impl_->in_step() && !impl_->generation->lanes()->lanes_done(),
          "call gradient_ready() only while a lane is in hand");
  require(from <= impl_->lasting.options.gradients.count,
          "gradient_ready() is past the gradient's end");
  impl_->with_ranks([&](auto& ranks) { ranks.ready(from); });
}

std::span<const float> Run::reduce() {
  LaneLoop& lanes = impl_->lanes_done();
  const std::span<const float> sum = impl_->or_fail_job([&] { return lanes.reduce(); });
  impl_->guard();
  return sum;
}

std::span<const float> Run::reduce_and_update(std::span<float> weights, const Update& update) {
  LaneLoop& lanes = impl_->lanes_done();
  require(weights.size() <= impl_->lasting.options.gradients.count,
          "reduce_and_update() was given more weights than the gradient has values");
  impl_->guard();
  return impl_->or_fail_job([&] { return lanes.reduce_and_update(weights, update); });
}

bool LaneAccess::sends_early(Run& run) { return run.impl_->generation->lanes()->sends_early(); }

std::shared_ptr<void> LaneAccess::memory(Run& run) {
  return run.impl_->generation->lanes()->memory();
}

void LaneAccess::spread(Run& run, std::span<const InPlaceSum::Piece> pieces) {
  run.impl_->require_training();
  require(!run.impl_->in_step(),
          "step a shared optimizer after the loop over the lanes, not in it");
  run.impl_->or_fail_job([&] { run.impl_->generation->lanes()->spread(pieces); });
}

void Run::end_step() {
  impl_->require_training();
  require(
      !impl_->in_step(),
      "the step ends before its lanes are summed; go through all lanes, and in C or C++ then call "
      "reduce()");
  impl_->with_ranks([&](auto& ranks) { ranks.arrive(impl_->lasting.step + 1, false); });
}

void Run::end_batch() {
  impl_->require_training();
  if (impl_->generation) impl_->generation->end_batch();
}

void Run::save(std::int64_t step) {
  impl_->require_training();
  if (step < impl_->lasting.step) {
    throw make_error(ErrorCode::kInvalid,
                     "cannot save step {}, as the run is at step {}; go on from the step that "
                     "start() returned, or roll back with `from`",
                     step, impl_->lasting.step);
  }
  require(!impl_->regrouper || step == impl_->lasting.step || !impl_->in_step(),
          "save() ends the step before its lanes are summed");
  impl_->with_ranks(
      [&](auto& ranks) { step == impl_->lasting.step ? ranks.save() : ranks.arrive(step, true); });
}

void Run::wait() {
  impl_->require_training();
  const auto problem = impl_->with_ranks([](auto& ranks) { return ranks.wait_for_save(); });
  if (problem) throw Error(problem->code, problem->message);
}

std::optional<std::int64_t> Run::published_step() const {
  return impl_->mailbox().with(&Rank::published_step);
}

void Run::long_work(const std::string& what, Duration limit, const std::function<void()>& work) {
  require(limit > Duration::zero(), "long work needs a limit above zero");
  const Doing declared(impl_->mailbox(), Activity::kDeclared, what, limit);
  work();
}

void Run::set_in_loop(bool inside) {
  impl_->mailbox().with([&](Rank& rank) {
    if (rank.progress.loop == Progress::Loop::kFinished) return;
    rank.progress.loop = inside ? Progress::Loop::kInside : Progress::Loop::kLeft;
    ++rank.progress.changes;
  });
}

void Run::request_stop() {
  LaunchEvents(impl_->lasting.options).stop_asked();
  if (impl_->regrouper) {
    impl_->lasting.stop_asked = true;
  } else {
    impl_->generation->link().send()(to_master::StopRequest{"asked for a stop"});
  }
}

Outcome Run::finish(bool save) {
  impl_->require_training();
  require(!save || !impl_->in_step(), "finish() was called in the middle of a step");
  const Outcome outcome = impl_->with_ranks([&](auto& ranks) { return ranks.finish(save); });
  impl_->phase = Impl::Phase::kOver;
  return outcome;
}

Error Run::fail(const Error& error) {
  const bool failed =
      impl_->regrouper ? impl_->regrouper->failure().has_value() : impl_->mailbox().failed();
  if (impl_->phase == Impl::Phase::kOver && !failed) return error;
  return impl_->fail(error, true);
}

}  // namespace stepwell
