#include "worker/tracked_state.h"

#include "base/error.h"
#include "base/text.h"
#include "device/gpu.h"

namespace stepwell {
namespace {

bool is_further_box(const Tracked& one, const Tracked& other) {
  return one.start && other.start && one.spec == other.spec && one.subset == other.subset &&
         one.may_differ == other.may_differ;
}

}  // namespace

void TrackedState::check_names(const Tracked& tensor, const Key& key) const {
  const TensorSpec& spec = tensor.spec;
  if (spec.aliases.empty() && !names_.contains(spec.name)) return;
  const auto earlier = tensors_.lower_bound({spec.name, {}});
  if (earlier != tensors_.end() && earlier->first.first == spec.name && tensor.start) {
    if (is_further_box(tensor, earlier->second) &&
        (tensor.bytes.empty() || !tensors_.contains(key)))
      return;
    throw invalid(
        "'{}' is tracked twice; to hold several boxes of one tensor, track each box "
        "once, as a part with the same type, global shape and options",
        printable(spec.name));
  }
  std::set<std::string_view> names(spec.aliases.begin(), spec.aliases.end());
  names.insert(spec.name);
  for (const std::string_view one : names) {
    check_tensor_name(one);
    if (names_.contains(one) || names.size() <= spec.aliases.size()) {
      throw invalid(
          "'{}' is tracked twice; give each tensor its own name, such as a prefix for "
          "each model",
          printable(names_.contains(one) ? one : spec.name));
    }
  }
}

void TrackedState::add(std::string name, TensorView view, TrackOptions options, int rank) {
  check_tensor_name(name);
  if (tensors_.size() == kMaxTrackedOnRank) {
    throw invalid(
        "'{}' is one too many: a rank can track {} tensors and boxes; join small ones "
        "into larger tensors",
        printable(name), kMaxTrackedOnRank);
  }
  const std::uint64_t size = byte_size(view.dtype, view.shape);
  if (view.data == nullptr && size > 0) {
    throw invalid("the tensor '{}' has no memory", name);
  }
  if (options.part && options.per_rank) {
    throw invalid("'{}' cannot be both a part and a per-rank value", name);
  }
  if (options.sliced_from && (options.part || options.per_rank || dtype_bits(view.dtype) < 8)) {
    throw invalid("'{}' cannot be sliced, as it is a part, per rank or of a packed type", name);
  }
  if (options.sliced_from && (options.subset || options.may_differ)) {
    throw invalid("'{}' cannot be sliced, as that needs one value that every rank tracks", name);
  }

  Tracked tracked{
      .spec = {name, view.dtype, view.shape, options.section, std::move(options.aliases)},
      .allow_nan = options.allow_nan,
      .guarded = options.guarded,
      .bytes = {static_cast<const std::byte*>(view.data), size},
      .subset = options.subset,
      .may_differ = options.may_differ,
      .sliced_from = options.sliced_from};
  if (options.part) {
    (void)byte_size(view.dtype, options.part->global_shape);
    tracked.spec.shape = options.part->global_shape;
    tracked.start = options.part->start;
    tracked.saved_here = options.part->saved_here;
    check_region(tracked.spec, Box{options.part->start, view.shape});
  }
  if (options.per_rank) {
    tracked.spec.section = Section::kState;
    tracked.spec.per_rank = {rank, *options.per_rank};
  }
  if (options.sliced_from) tracked.spec.section = Section::kState;
  Key key{name, tracked.start ? Box{*tracked.start, view.shape} : Box{}};
  check_names(tracked, key);
  find_own_ranges(tracked);
  if (view.device.is_gpu()) {
    Gpu(device_.is_gpu() ? device_ : view.device).check_holds(name, view);
    device_ = view.device;
  }
  tracked.view = std::move(view);
  names_.insert(tracked.spec.aliases.begin(), tracked.spec.aliases.end());
  names_.insert(std::move(name));
  tensors_.emplace(std::move(key), std::move(tracked));
  ++changes_;
}

void TrackedState::clear() {
  tensors_.clear();
  names_.clear();
  ++changes_;
}

void TrackedState::renumber(int rank) {
  for (auto& [key, tensor] : tensors_) {
    if (tensor.spec.per_rank) tensor.spec.per_rank->rank = rank;
    if (tensor.start) tensor.saved_here = rank == 0;
  }
  ++changes_;
}

std::uint64_t TrackedState::bytes() const {
  std::uint64_t total = 0;
  for (const auto& [key, tensor] : tensors_) total += tensor.bytes.size();
  return total;
}

void TrackedState::keep_only(std::optional<std::vector<Slice>> slices) {
  slices_ = std::move(slices);
  for (auto& [key, tensor] : tensors_) find_own_ranges(tensor);
  ++changes_;
}

void TrackedState::find_own_ranges(Tracked& tensor) const {
  tensor.own_ranges.reset();
  if (!slices_ || !tensor.sliced_from || tensor.bytes.empty()) return;
  const std::size_t first = *tensor.sliced_from;
  const std::size_t last = first + static_cast<std::size_t>(element_count(tensor.spec.shape));
  std::vector<FlatRange>& ranges = tensor.own_ranges.emplace();
  for (const Slice& slice : *slices_) {
    const std::size_t begin = std::max(slice.begin, first);
    const std::size_t end = std::min(slice.begin + slice.size, last);
    if (begin >= end) continue;
    ranges.push_back(
        {static_cast<std::int64_t>(begin - first), static_cast<std::int64_t>(end - begin)});
  }
}

std::vector<const Tracked*> TrackedState::all() const {
  std::vector<const Tracked*> tensors;
  tensors.reserve(tensors_.size());
  for (const auto& [key, tensor] : tensors_) tensors.push_back(&tensor);
  return tensors;
}

Settings TrackedState::describe() const {
  Settings facts;
  for (const auto& [key, tensor] : tensors_) {
    if (tensor.subset) continue;
    const TensorSpec& spec = tensor.spec;
    // A per-rank value may have another shape on each rank.
    std::string text = spec.per_rank
                           ? fmt::format("{} per rank (resize rule {})", dtype_name(spec.dtype),
                                         static_cast<int>(spec.per_rank->on_resize))
                           : type_and_shape(spec);
    if (tensor.start) text += " in parts";
    if (tensor.may_differ) text += " that may differ";
    if (tensor.sliced_from) text += fmt::format(" sliced from {}", *tensor.sliced_from);
    if (spec.section == Section::kState && !spec.per_rank) text += " as state";
    for (const std::string& alias : spec.aliases) text += " alias " + alias;
    facts.emplace_hint(facts.end(), spec.name, std::move(text));
  }
  return facts;
}

std::string type_and_shape(const TensorSpec& spec) {
  return fmt::format("{} {}", dtype_name(spec.dtype), format_shape(spec.shape));
}

}  // namespace stepwell
