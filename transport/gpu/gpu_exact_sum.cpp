#include "base/error.h"
#include "transport/gpu/gpu_sums.h"
#include "transport/gpu/tree_passes.h"

namespace stepwell {
namespace {

// The CPU's exact sum, with every rank on a host of its own: a rank adds up the subtrees that it
// holds, and sends each slice to its owner, who finishes the tree; then the slices are gathered.
class GpuExactSum final : public GpuSum {
 public:
  GpuExactSum(const GpuSumSetup& setup, std::unique_ptr<GpuNetwork> gpu_network)
      : GpuSum(setup, std::move(gpu_network)),
        mine_(slice_of(options.count, ranks, rank)),
        each_(slice_of(options.count, ranks, 0).size) {
    if (narrow()) narrow_lane_ = allocate(options.count * value_bytes());
    // Gathering takes slices of one size, so the last ones are padded.
    if (network) result_ = allocate(each_ * ranks * sizeof(float));
  }

  ~GpuExactSum() override { network.reset(); }

  // A framework keeps the memory that it has once used, so little may be left, and it may want
  // more.
  std::string make_room(const LaneSplit& split) override {
    const Needs needs = needs_of(split);
    const std::size_t more = ((needs.buffers - std::min(needs.buffers, buffers_.size())) *
                              options.count * sizeof(float)) +
                             (needs.inbox_bytes > inbox_.bytes() ? needs.inbox_bytes : 0);
    if (more == 0) return {};
    const auto [free, total] = gpu.memory();
    if (free < more + (total / kSpareShare)) {
      return fmt::format("that takes {} more on {}, which has only {} of {} free",
                         format_bytes(more), gpu.name(), format_bytes(free), format_bytes(total));
    }
    try {
      reserve(needs);
      return {};
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kInvalid) throw;
      return error.what();
    }
  }

  void begin_step(const LaneSplit& split, const Poll& poll) override {
    if (split != split_ || split_.empty()) plan(split);
    poll_ = poll;
    next_turn_ = 0;
  }

  std::optional<Lane> next_lane() override {
    if (next_turn_ > turns_.size()) return std::nullopt;
    if (narrow() && next_turn_ > 0) {
      widen(narrow_lane_, buffers_[turns_[next_turn_ - 1].buffer].data(), caller());
    }
    if (next_turn_ == turns_.size()) {
      ++next_turn_;
      run(last_merges_, options.count, caller());
      if (network) await_lanes(poll_);
      return std::nullopt;
    }
    const Turn& turn = turns_[next_turn_++];
    run(turn.merges, options.count, caller());
    const GpuBuffer& buffer = narrow() ? narrow_lane_ : buffers_[turn.buffer];
    if (options.clear) gpu.clear(buffer.data(), buffer.bytes(), caller());
    return lane_in(buffer, turn.lane, options.clear);
  }

  std::span<const float> finish(const Poll& poll) override {
    STEPWELL_CHECK(next_turn_ > turns_.size());
    if (!network) return {buffers_.front().data(), options.count};
    network->exchange(sends_, receives_, poll);
    run(root_, mine_.size, network->stream());
    network->all_gather(result_.data(), each_, poll);
    network->wait(poll);
    return {result_.data(), options.count};
  }

 private:
  struct Turn {
    std::vector<AddTree> merges;  // first
    int lane = 0;
    int buffer = 0;
  };

  struct Needs {
    std::size_t buffers = 0;
    std::size_t inbox_bytes = 0;
  };

  // Moving lanes leaves a tenth of the GPU's memory free.
  static constexpr std::size_t kSpareShare = 10;

  [[nodiscard]] Needs needs_of(const LaneSplit& split) const {
    STEPWELL_CHECK(is_valid_split(split, ranks, options.lanes));
    const int buffers = schedule_lanes(options.lanes, {split[rank], split[rank + 1]}).buffers;
    const std::size_t incoming =
        mine_.size > 0 ? plan_sum(Topology::separate(ranks), split, rank).incoming.size() : 0;
    return {static_cast<std::size_t>(buffers), incoming * each_ * sizeof(float)};
  }

  void reserve(const Needs& needs) {
    while (buffers_.size() < needs.buffers) {
      buffers_.push_back(allocate(options.count * sizeof(float)));
    }
    if (needs.inbox_bytes <= inbox_.bytes()) return;
    inbox_ = allocate(needs.inbox_bytes);
    split_.clear();  // its plan points into the old one
  }

  void run(const std::vector<AddTree>& passes, std::size_t count, GpuStream stream) const {
    for (const AddTree& pass : passes) gpu.launch(pass, count, stream);
  }

  [[nodiscard]] std::vector<TreePart> parts_of(const std::vector<PartialSum>& sums,
                                               std::size_t offset) const {
    std::vector<TreePart> parts;
    parts.reserve(sums.size());
    for (const PartialSum& sum : sums) {
      parts.push_back({sum.lanes, buffers_[sum.buffer].data() + offset});
    }
    return parts;
  }

  [[nodiscard]] std::vector<AddTree> plan_merges(const std::vector<Merge>& merges) const {
    std::vector<AddTree> passes;
    for (const Merge& merge : merges) {
      const std::vector<TreePart> parts = parts_of(merge.parts, 0);
      std::ranges::copy(tree_passes(merge.lanes, parts, parts.front().values),
                        std::back_inserter(passes));
    }
    return passes;
  }

  void plan(const LaneSplit& split) {
    reserve(needs_of(split));
    LaneSchedule schedule = schedule_lanes(options.lanes, {split[rank], split[rank + 1]});
    turns_.clear();
    for (const LaneSchedule::Turn& turn : schedule.turns) {
      turns_.push_back({plan_merges(turn.merges), turn.lane, turn.buffer});
    }
    last_merges_ = plan_merges(merge_all(options.lanes, schedule.left));
    if (network) plan_traffic(plan_sum(Topology::separate(ranks), split, rank), schedule.left);
    split_ = split;
  }

  void plan_traffic(const SumPlan& traffic, const std::vector<PartialSum>& subtrees) {
    sends_.clear();
    for (const int owner : traffic.owners) {
      const Slice slice = slice_of(options.count, ranks, owner);
      if (slice.size == 0) continue;
      for (const TreePart& part : parts_of(subtrees, slice.begin)) {
        sends_.push_back({{part.values, slice.size}, owner});
      }
    }

    receives_.clear();
    root_.clear();
    if (mine_.size == 0) return;
    std::vector<TreePart> parts = parts_of(subtrees, mine_.begin);
    for (const SumPlan::Incoming& incoming : traffic.incoming) {
      float* const values = inbox_.data() + (receives_.size() * each_);
      receives_.push_back({{values, mine_.size}, incoming.from});
      parts.push_back({incoming.lanes, values});
    }
    root_ = tree_passes({0, options.lanes}, parts, result_.data() + mine_.begin);
  }

  const Slice mine_;
  const std::size_t each_;
  std::vector<GpuBuffer> buffers_;
  GpuBuffer narrow_lane_;  // where 16-bit lanes are computed; partial sums stay in fp32
  GpuBuffer inbox_;
  GpuBuffer result_;

  // These follow from the split.
  LaneSplit split_;
  std::vector<Turn> turns_;
  std::vector<AddTree> last_merges_;
  std::vector<GpuTransfer> sends_;
  std::vector<GpuTransfer> receives_;
  std::vector<AddTree> root_;

  Poll poll_;
  std::size_t next_turn_ = 0;
};

}  // namespace

std::unique_ptr<GradientSum> make_gpu_exact_sum(const GpuSumSetup& setup,
                                                std::unique_ptr<GpuNetwork> network) {
  return std::make_unique<GpuExactSum>(setup, std::move(network));
}

}  // namespace stepwell
