#include "worker/startup/load_state.h"

#include "base/error.h"
#include "base/text.h"
#include "storage/run/reading/read_targets.h"

namespace stepwell {
namespace {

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

// Where ranks track different names, whether this one must account for a stored per-rank value.
bool is_left_to(const LoadRequest& request, const TensorSpec& stored, int saved_ranks) {
  return stored.per_rank->rank % request.ranks == request.rank &&
         (saved_ranks == request.ranks || stored.per_rank->on_resize == OnResize::kRefuse);
}

}  // namespace

std::optional<int> source_rank(std::string_view name, OnResize rule, int rank, int ranks,
                               int saved_ranks) {
  if (saved_ranks == ranks || (rule == OnResize::kKeepOwn && rank < saved_ranks)) return rank;
  if (rule == OnResize::kCopyFirst) return 0;
  if (rule != OnResize::kRefuse) return std::nullopt;
  throw make_error(ErrorCode::kMismatch,
                   "'{}' was saved by each of {} ranks, and may not be resized; resume with {} "
                   "ranks instead of {}, or track it with another rule",
                   name, saved_ranks, saved_ranks, ranks);
}

bool Fit::takes(const TensorSpec& spec, const TensorSpec* stored) {
  if (stored == nullptr) {
    differences.push_back(fmt::format("'{}' is not in the checkpoint", spec.name));
    return false;
  }
  accounted_for.insert(stored->name);
  if (stored->dtype == spec.dtype && stored->shape == spec.shape) return true;
  differences.push_back(fmt::format("'{}' is {} here and {} in the checkpoint", spec.name,
                                    type_and_shape(spec), type_and_shape(*stored)));
  return false;
}

void Fit::expect(const std::string& stored) {
  if (!accounted_for.insert(stored).second) return;
  differences.push_back(fmt::format("'{}' is only in the checkpoint", stored));
}

std::string Fit::listed() const { return join(differences, "\n  ", 30); }

std::vector<std::string> load_state(CheckpointReader& reader, SharedRestore& restore,
                                    const TrackedState& state, const LoadRequest& request) {
  const Manifest& manifest = reader.manifest();
  const auto wanted = [&](const TensorSpec& spec) {
    return !request.model_only || spec.section == Section::kModel;
  };
  std::vector<TensorTarget> targets;
  Restoring answer = ask_caller(reader, state, request);
  Fit fit{.accounted_for = {answer.unwanted.begin(), answer.unwanted.end()}};
  for (const Tracked* tensor : state.all()) {
    const TensorSpec& spec = tensor->spec;
    if (!wanted(spec)) continue;
    fit.accounted_for.insert(spec.name);
    std::optional<int> rank;
    if (spec.per_rank) {
      rank = source_rank(spec.name, spec.per_rank->on_resize, request.rank, request.ranks,
                         manifest.ranks);
      if (!rank) continue;
    }
    if (fit.takes(spec, reader.find(spec.name, rank))) {
      targets.push_back({spec.name, tensor->view, tensor->start.value_or(Shape{}), rank});
    }
  }
  std::vector<std::string_view> shared;  // those that another rank may hold
  for (const TensorEntry& stored : manifest.tensors) {
    const TensorSpec& spec = stored.spec;
    if (!wanted(spec)) continue;
    if (request.joint_fit != nullptr && !spec.per_rank) {
      shared.push_back(spec.name);
    } else if (request.joint_fit == nullptr || is_left_to(request, spec, manifest.ranks)) {
      fit.expect(spec.name);
    }
  }
  // Each box of a tensor has the same to say.
  fit.differences.erase(std::ranges::unique(fit.differences).begin(), fit.differences.end());
  std::ranges::copy(answer.differences, std::back_inserter(fit.differences));
  if (request.joint_fit != nullptr) request.joint_fit->join(fit, shared);
  if (!fit.differences.empty() && !request.allow_change) {
    throw make_error(ErrorCode::kMismatch,
                     "checkpoint {} does not fit this job:\n  {}\nUse another run location, or "
                     "--allow-change to load what does fit.",
                     manifest.id.str(), fit.listed());
  }

  restore.read(reader, targets, state.stream());
  if (!request.model_only) restore.verify(reader);
  return fit.differences;
}

}  // namespace stepwell
