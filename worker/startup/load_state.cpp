#include "worker/startup/load_state.h"

#include "base/error.h"
#include "base/text.h"
#include "storage/run/reading/read_targets.h"

namespace stepwell {
namespace {

constexpr std::size_t kDifferencesShown = 30;

// Whose stored value a rank gets; nothing if it keeps its own.
std::optional<int> source_rank(const TensorSpec& spec, const LoadRequest& request,
                               int saved_ranks) {
  if (saved_ranks == request.ranks) return request.rank;
  switch (spec.per_rank->on_resize) {
    case OnResize::kReset:
      return std::nullopt;
    case OnResize::kCopyFirst:
      return 0;
    case OnResize::kKeepOwn:
      return request.rank < saved_ranks ? std::optional(request.rank) : std::nullopt;
    case OnResize::kRefuse:
      break;
  }
  throw make_error(ErrorCode::kMismatch,
                   "'{}' was saved by each of {} ranks, and may not be resized; resume with {} "
                   "ranks instead of {}, or track it with another rule",
                   spec.name, saved_ranks, saved_ranks, request.ranks);
}

Restoring ask_caller(CheckpointReader& reader, const TrackedState& state,
                     const LoadRequest& request) {
  if (!request.before) return {};
  Restoring restoring{
      .tensors = list_tensors(reader.manifest()),
      .ranks = reader.manifest().ranks,
      .model_only = request.model_only,
      .read = [&](const auto& targets) { read_targets(reader, targets, state.stream()); }};
  request.before(restoring);
  return restoring;
}

}  // namespace

std::vector<std::string> load_state(CheckpointReader& reader, SharedRestore& restore,
                                    const TrackedState& state, const LoadRequest& request) {
  const Manifest& manifest = reader.manifest();
  const auto wanted = [&](const TensorSpec& spec) {
    return !request.model_only || spec.section == Section::kModel;
  };
  std::vector<TensorTarget> targets;
  Restoring answer = ask_caller(reader, state, request);
  std::vector<std::string> differences;
  std::set<std::string_view> accounted_for(answer.unwanted.begin(), answer.unwanted.end());
  for (const Tracked* tensor : state.all()) {
    const TensorSpec& spec = tensor->spec;
    if (!wanted(spec)) continue;
    accounted_for.insert(spec.name);
    std::optional<int> rank;
    if (spec.per_rank) {
      rank = source_rank(spec, request, manifest.ranks);
      if (!rank) continue;
    }
    const TensorSpec* stored = reader.find(spec.name, rank);
    if (stored == nullptr) {
      differences.push_back(fmt::format("'{}' is not in the checkpoint", spec.name));
      continue;
    }
    accounted_for.insert(stored->name);
    if (stored->dtype == spec.dtype && stored->shape == spec.shape) {
      targets.push_back({spec.name, tensor->view, tensor->start.value_or(Shape{}), rank});
    } else {
      differences.push_back(fmt::format("'{}' is {} here and {} in the checkpoint", spec.name,
                                        type_and_shape(spec), type_and_shape(*stored)));
    }
  }
  for (const TensorEntry& stored : manifest.tensors) {
    if (wanted(stored.spec) && accounted_for.insert(stored.spec.name).second) {
      differences.push_back(fmt::format("'{}' is only in the checkpoint", stored.spec.name));
    }
  }
  differences.insert(differences.end(), answer.differences.begin(), answer.differences.end());
  if (!differences.empty() && !request.allow_change) {
    throw make_error(ErrorCode::kMismatch,
                     "checkpoint {} does not fit this job:\n  {}\nUse another run location, or "
                     "--allow-change to load what does fit.",
                     manifest.id.str(), join(differences, "\n  ", kDifferencesShown));
  }

  restore.read(reader, targets, state.stream());
  if (!request.model_only) {
    const auto stride = static_cast<std::size_t>(request.ranks);
    for (auto file = static_cast<std::size_t>(request.rank); file < manifest.files.size();
         file += stride) {
      reader.verify_file(file);
    }
  }
  return differences;
}

}  // namespace stepwell
