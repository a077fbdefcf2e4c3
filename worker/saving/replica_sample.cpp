#include "worker/saving/replica_sample.h"

#include "base/hash.h"
#include "coordinator/replicas.h"

namespace stepwell {
namespace {

constexpr std::uint64_t kAlwaysAffordable = 4 * kMiB;
constexpr std::uint64_t kPartOfShare = 16;
constexpr std::uint64_t kLeastWindow = 256;

std::uint64_t hash_list(const std::vector<const Tracked*>& tensors) {
  std::string list;
  std::string_view last;  // ranks may hold different numbers of boxes
  for (const Tracked* tensor : tensors) {
    const TensorSpec& spec = tensor->spec;
    if (spec.per_rank || tensor->subset || std::exchange(last, spec.name) == spec.name) continue;
    list.append(spec.name).append(tensor->start ? " part " : " ").append(type_and_shape(spec));
  }
  return hash_text(list).low;
}

std::uint64_t count_windows(const SharedBoxes& shared, const CheckpointOptions& options) {
  std::uint64_t total = 0;
  for (const Tracked* box : shared.boxes) total += box->bytes.size();
  std::uint64_t share = total / static_cast<std::uint64_t>(shared.holders);
  if (options.memory > 0) share = std::min(share, options.memory);
  return options.compare_all ? 1
                             : divide_up(total, std::max(kAlwaysAffordable, share / kPartOfShare));
}

}  // namespace

ReplicaSample::ReplicaSample(const std::vector<const Tracked*>& tensors, int ranks,
                             const CheckpointOptions& options,
                             const std::map<int, SharedBoxes>& shared) {
  std::vector<Label> labels;
  const auto add = [&](int group, const SharedBoxes& common) {
    for (const Tracked* box : common.boxes) {
      tensors_.push_back(box);
      labels.push_back({group, box->spec.name});
    }
    windows_.resize(tensors_.size(), count_windows(common, options));
  };
  if (ranks > 1) {
    SharedBoxes replicated{ranks};
    std::ranges::copy_if(tensors, std::back_inserter(replicated.boxes), [](const Tracked* tensor) {
      return tensor->replicated() && !tensor->bytes.empty();
    });
    add(0, replicated);
    for (const auto& [group, common] : shared) add(group, common);
    list_hash_ = hash_list(tensors);
    labels.push_back({0, std::string(kTensorListName)});
  }
  labels_ = std::make_shared<std::vector<Label>>(std::move(labels));
}

Bytes ReplicaSample::window(std::size_t tensor, std::uint64_t turn) const {
  const Bytes bytes = tensors_[tensor]->bytes;
  const std::uint64_t width = std::max(divide_up(bytes.size(), windows_[tensor]), kLeastWindow);
  const std::uint64_t begin = turn % divide_up(bytes.size(), width) * width;
  return bytes.subspan(begin, std::min(width, bytes.size() - begin));
}

void ReplicaSample::fill_in(Hashes& hashes, const Late& late) {
  hashes[late.tensor] = hash_bytes(late.window).low;
}

ReplicaSample::Hashes ReplicaSample::hashes(std::uint64_t turn, std::vector<Late>* guarded) const {
  Hashes hashes(tensors_.size());
  for (std::size_t i = 0; i < tensors_.size(); ++i) {
    if (tensors_[i]->view.device.is_gpu()) continue;
    const Late sample{i, window(i, turn)};
    if (guarded != nullptr && tensors_[i]->guarded) {
      guarded->push_back(sample);
    } else {
      fill_in(hashes, sample);
    }
  }
  if (list_hash_) hashes.push_back(*list_hash_);
  return hashes;
}

ReplicaHashesByGroup ReplicaSample::digest(const Labels& labels, const Hashes& hashes,
                                           to_master::ShardsWritten& report) {
  ReplicaHashesByGroup groups;
  for (std::size_t i = 0; i < hashes.size(); ++i) {
    to_master::ReplicaHashes& group = groups[(*labels)[i].group];
    group.names.push_back((*labels)[i].name);
    group.hashes.push_back(hashes[i]);
  }
  for (const auto& [number, group] : groups) {
    report.replica_digests[number] = hash_bytes(std::as_bytes(std::span(group.hashes))).low;
  }
  return groups;
}

std::size_t ReplicaSample::gpu_bytes() const {
  std::size_t bytes = 0;
  for (std::size_t i = 0; i < tensors_.size(); ++i) {
    // No window is larger than the first.
    if (tensors_[i]->view.device.is_gpu()) bytes += window(i, 0).size();
  }
  return bytes;
}

std::vector<ReplicaSample::Late> ReplicaSample::add_gpu_copies(std::uint64_t turn,
                                                               MutableBytes room,
                                                               std::vector<GpuCopy>& copies) const {
  std::vector<Late> late;
  for (std::size_t i = 0; i < tensors_.size(); ++i) {
    if (!tensors_[i]->view.device.is_gpu()) continue;
    const Bytes from = window(i, turn);
    copies.push_back({from, room.data(), tensors_[i]->guarded});
    late.push_back({i, room.first(from.size())});
    room = room.subspan(from.size());
  }
  return late;
}

}  // namespace stepwell
