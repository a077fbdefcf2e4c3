#include "storage/run/checkpoint/joined_model.h"

#include <algorithm>
#include <functional>
#include <mutex>

#include "base/error.h"
#include "storage/run/checkpoint/json_text.h"
#include "storage/run/checkpoint/names.h"
#include "storage/run/checkpoint/shard.h"

namespace stepwell {
namespace {

constexpr std::uint64_t kJoinedChunk = 32 * kMiB;
// More than a header takes besides names and shapes: in all, and for a tensor or an alias.
constexpr std::uint64_t kHeaderFrame = 128;
constexpr std::uint64_t kHeaderEntry = 100;

class JoinedSource final : public ByteSource {
 public:
  JoinedSource(CheckpointReader& reader, const Clock& clock, std::vector<std::size_t> tensors)
      : reader_(reader), clock_(clock), tensors_(std::move(tensors)) {
    std::vector<ShardItem> items;
    items.reserve(tensors_.size());
    for (const std::size_t i : tensors_) {
      const TensorSpec& spec = reader.manifest().tensors[i].spec;
      items.push_back({spec, FlatRange{0, element_count(spec.shape)}});
    }
    layout_ = lay_out_shard(Section::kModel, 1, 1, std::move(items));
  }

  [[nodiscard]] std::uint64_t size() const override { return layout_.size; }
  [[nodiscard]] std::uint64_t preferred_read_size() const override { return kJoinedChunk; }

  void read_at(std::uint64_t offset, MutableBytes out) const override {
    clock_.sleep(Duration::zero());  // where an interruption shows
    const Bytes header = bytes_of(layout_.header);
    if (offset < header.size()) {
      std::copy_n(header.data() + offset, std::min(out.size(), header.size() - offset), out.data());
    }
    const std::vector<std::uint64_t>& starts = layout_.offsets;
    const std::uint64_t end = offset + out.size();
    const auto after = std::upper_bound(starts.begin() + 1, starts.end(), offset);
    std::vector<CheckpointReader::ByteTarget> targets;
    for (auto i = static_cast<std::size_t>(after - starts.begin()) - 1;
         i < starts.size() && starts[i] < end; ++i) {
      const std::uint64_t from = std::max(starts[i], offset);
      const std::uint64_t to = std::min(i + 1 < starts.size() ? starts[i + 1] : size(), end);
      targets.push_back({tensors_[i], from - starts[i], out.subspan(from - offset, to - from)});
    }
    const std::lock_guard lock(mutex_);
    reader_.read_bytes(targets);
  }

 private:
  CheckpointReader& reader_;
  const Clock& clock_;
  std::vector<std::size_t> tensors_;
  ShardLayout layout_;
  mutable std::mutex mutex_;
};

// Widest first is the layout's own order, so the offsets ascend.
std::vector<std::size_t> sorted_model(const std::vector<TensorEntry>& all) {
  std::vector<std::size_t> model;
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (is_of_the_model(all[i].spec)) model.push_back(i);
  }
  std::ranges::sort(model, {}, [&](std::size_t i) {
    return std::pair(-dtype_bits(all[i].spec.dtype), std::string_view(all[i].spec.name));
  });
  return model;
}

std::uint64_t room_in_file(const TensorSpec& spec) {
  const std::uint64_t entry = kHeaderEntry + json_string(spec.name).size();
  std::uint64_t room = byte_size(spec.dtype, spec.shape) + entry + json_shape(spec.shape).size();
  for (const std::string& alias : spec.aliases) room += entry + json_string(alias).size();
  return room;
}

}  // namespace

bool is_of_the_model(const TensorSpec& spec) {
  return spec.section == Section::kModel && !spec.per_rank;
}

std::vector<JoinedFile> join_model(CheckpointReader& reader, const Clock& clock,
                                   std::optional<std::uint64_t> max_size) {
  const std::vector<TensorEntry>& all = reader.manifest().tensors;
  std::vector<JoinedFile> files;
  std::uint64_t used = 0;
  for (const std::size_t tensor : sorted_model(all)) {
    const std::uint64_t room = room_in_file(all[tensor].spec);
    if (files.empty() || (max_size && used + room > *max_size)) {
      files.emplace_back();
      used = kHeaderFrame;
    }
    files.back().tensors.push_back(tensor);
    used += room;
  }
  const int count = static_cast<int>(files.size());
  int number = 0;
  for (JoinedFile& file : files) {
    file.name =
        count == 1 ? std::string(kSingleModelName) : shard_name(Section::kModel, ++number, count);
    file.content = std::make_unique<JoinedSource>(reader, clock, file.tensors);
  }
  return files;
}

std::string joined_index(const Manifest& manifest, const std::vector<JoinedFile>& files) {
  std::uint64_t total = 0;
  std::vector<std::string> lines;
  for (const JoinedFile& file : files) {
    for (const std::size_t tensor : file.tensors) {
      const TensorSpec& spec = manifest.tensors[tensor].spec;
      total += byte_size(spec.dtype, spec.shape);
      lines.push_back(fmt::format("{}:{}", json_string(spec.name), json_string(file.name)));
    }
  }
  return fmt::format("{{\"metadata\":{{\"total_size\":{}}},\"weight_map\":{{\n{}}}}}\n", total,
                     json_list(lines, std::identity(), ",\n"));
}

}  // namespace stepwell
