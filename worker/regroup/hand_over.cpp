#include "worker/regroup/hand_over.h"

#include <cstring>

#include "base/error.h"
#include "base/page_buffer.h"
#include "base/wire.h"
#include "device/uploader.h"
#include "worker/memory/note.h"
#include "worker/saving/tensor_reader.h"

namespace stepwell {

// One tensor. Their bytes follow one another.
struct Handed {
  std::string name;
  std::string dtype;
  Shape shape;
  bool in_model = false;
  std::vector<std::string> aliases;
  bool per_rank = false;
};
STEPWELL_WIRE_FIELDS(Handed, it.name, it.dtype, it.shape, it.in_model, it.aliases, it.per_rank)

struct SpreadExtras {
  Settings metadata;
  Settings side_files;
  memory::MetricBits metrics;
  Duration job_age{0};
  Duration since_save{0};
};
STEPWELL_WIRE_FIELDS(SpreadExtras, it.metadata, it.side_files, it.metrics, it.job_age,
                     it.since_save)

namespace {

constexpr std::size_t kChunkBytes = kMiB;

template <typename Message>
Message decoded(const std::string& text) {
  auto message = wire::decode<Message>(text);
  if (!message) throw Error(ErrorCode::kRankFailed, "rank 0's state arrived garbled");
  return std::move(*message);
}

void give_state(Links& links, int to, LastingState& lasting, const Poll& poll) {
  if (lasting.before_save) lasting.before_save();
  check_state_outlives_a_rank(lasting.tensors);
  const std::vector<const Tracked*> tensors = lasting.tensors.all();
  std::vector<Handed> list;
  list.reserve(tensors.size());
  for (const Tracked* tensor : tensors) {
    const TensorSpec& spec = tensor->spec;
    list.push_back({spec.name, std::string(dtype_name(spec.dtype)), spec.shape,
                    spec.section == Section::kModel, spec.aliases, spec.per_rank.has_value()});
  }
  links.send_text(wire::encode(list), to, poll);

  TensorReader reader(lasting.options.timeouts.start);
  reader.open(lasting.tensors);
  std::vector<std::byte> chunk(kChunkBytes);
  std::size_t filled = 0;
  const auto flush = [&] {
    const Bytes bytes = std::span(chunk).first(std::exchange(filled, 0));
    const Hash hash = hash_bytes(bytes);
    links.send(std::as_bytes(std::span(&hash, 1)), to);
    links.send(bytes, to);
    links.wait(poll);
  };
  for (const Tracked* tensor : tensors) {
    for (std::size_t done = 0; done < tensor->bytes.size();) {
      const std::size_t size = std::min(kChunkBytes - filled, tensor->bytes.size() - done);
      reader.read({*tensor, tensor->bytes}, done, std::span(chunk).subspan(filled, size));
      done += size;
      filled += size;
      if (filled == kChunkBytes) flush();
    }
  }
  if (filled > 0) flush();
}

// Rank 0's state in this rank's memory.
class ReceivedState {
 public:
  ReceivedState(Links& links, int from, const Poll& poll) {
    const std::string list = links.receive_text(from, poll);
    const int next = links.rank + 1;
    if (next < links.size) links.send_text(list, next, poll);
    const std::size_t total = index(decoded<std::vector<Handed>>(list));
    buffer_ = PageBuffer(total, PageBuffer::FaultIn::kLater);
    for (std::size_t done = 0; done < total; done += kChunkBytes) {
      const MutableBytes chunk = buffer_.bytes().subspan(done, std::min(kChunkBytes, total - done));
      Hash hash;
      links.receive(std::as_writable_bytes(std::span(&hash, 1)), from);
      links.receive(chunk, from);
      links.wait(poll);
      if (hash != hash_bytes(chunk)) {
        throw make_error(ErrorCode::kRankFailed, "the state was damaged on its way to rank {}",
                         links.rank);
      }
      if (next == links.size) continue;
      links.send(std::as_bytes(std::span(&hash, 1)), next);
      links.send(chunk, next);
      links.wait(poll);
    }
  }

  void load(LastingState& lasting, int rank, int ranks) const {
    const TrackedState& state = lasting.tensors;
    Restoring restoring{.ranks = 1,
                        .read = [&](const auto& targets) { read(targets, state.stream()); }};
    for (const auto& [spec, offset] : stored_) {
      restoring.tensors.push_back({spec.name, spec.dtype, spec.shape, spec.section, spec.aliases,
                                   spec.per_rank ? std::optional(0) : std::nullopt});
    }
    if (lasting.before_restore) lasting.before_restore(restoring);

    Fit fit{{restoring.unwanted.begin(), restoring.unwanted.end()}, restoring.differences};
    std::vector<TensorTarget> targets;
    for (const Tracked* tensor : state.all()) {
      const TensorSpec& spec = tensor->spec;
      fit.accounted_for.insert(spec.name);
      if (spec.per_rank && !source_rank(spec.name, spec.per_rank->on_resize, rank, ranks, 1)) {
        continue;
      }
      const Stored* stored = find(spec.name);
      if (fit.takes(spec, stored != nullptr ? &stored->spec : nullptr)) {
        targets.push_back({spec.name, tensor->view});
      }
    }
    for (const Stored& stored : stored_) fit.expect(stored.spec.name);
    if (!fit.differences.empty()) {
      throw make_error(ErrorCode::kMismatch,
                       "rank 0's state does not fit the rank that joins:\n  {}\nEvery rank must "
                       "run the same program on the same files.",
                       fit.listed());
    }
    read(targets, state.stream());
  }

 private:
  struct Stored {
    TensorSpec spec;
    std::size_t offset = 0;
  };

  // Returns the size of all.
  std::size_t index(const std::vector<Handed>& list) {
    std::size_t total = 0;
    for (const Handed& handed : list) {
      TensorSpec spec{handed.name, parse_dtype(handed.dtype).value(), handed.shape,
                      handed.in_model ? Section::kModel : Section::kState, handed.aliases};
      if (handed.per_rank) spec.per_rank.emplace();
      by_name_[handed.name] = stored_.size();
      for (const std::string& alias : handed.aliases) by_name_[alias] = stored_.size();
      const std::size_t size = byte_size(spec.dtype, spec.shape);
      stored_.push_back({std::move(spec), std::exchange(total, total + size)});
    }
    return total;
  }

  [[nodiscard]] const Stored* find(const std::string& name) const {
    const auto found = by_name_.find(name);
    return found == by_name_.end() ? nullptr : &stored_[found->second];
  }

  void read(const std::vector<TensorTarget>& targets, GpuStream stream) const {
    std::optional<Uploader> uploader;
    for (const auto& [name, into, start, rank] : targets) {
      const Stored* stored = find(name);
      if (stored == nullptr || stored->spec.dtype != into.dtype ||
          stored->spec.shape != into.shape) {
        throw invalid("rank 0 has no '{}' of that type and shape to give to a rank that joins",
                      name);
      }
      const Bytes bytes =
          buffer_.bytes().subspan(stored->offset, byte_size(into.dtype, into.shape));
      if (bytes.empty()) continue;
      if (into.device.is_gpu()) {
        if (!uploader) uploader.emplace(Gpu(into.device), 8 * kMiB, stream);
        uploader->upload(bytes, into.data);
      } else {
        std::memcpy(into.data, bytes.data(), bytes.size());
      }
    }
  }

  std::vector<Stored> stored_;
  std::map<std::string, std::size_t> by_name_;
  PageBuffer buffer_;
};

}  // namespace

void check_state_outlives_a_rank(const TrackedState& state) {
  for (const Tracked* tensor : state.all()) {
    const TensorSpec& spec = tensor->spec;
    if (tensor->subset || tensor->view.shape != spec.shape) {
      throw invalid(
          "'{}' is split among the ranks, so it would not be whole without one of them; use "
          "`in_memory` in place of `elastic`",
          spec.name);
    }
    if (spec.per_rank && spec.per_rank->on_resize == OnResize::kRefuse) {
      throw invalid(
          "'{}' is each rank's own and may not be resized, which an elastic job is at every loss; "
          "track it with another rule, or turn `elastic` off",
          spec.name);
    }
  }
}

void hand_over_state(Links& links, int holders, LastingState& lasting, const Poll& poll) {
  if (holders == links.size) return;
  if (links.rank == 0) give_state(links, holders, lasting, poll);
  if (links.rank < holders) return;
  ReceivedState(links, links.rank == holders ? 0 : links.rank - 1, poll)
      .load(lasting, links.rank, links.size);
}

void spread_extras(Links& links, const CheckpointExtras& news, LastingState& lasting,
                   const Poll& poll) {
  const Instant now = std::chrono::steady_clock::now();
  std::string message;
  if (links.rank == 0) {
    message =
        wire::encode(SpreadExtras{news.metadata, news.side_files, memory::bits_of(news.metrics),
                                  now - lasting.job_began, now - lasting.save_began});
  }
  links.broadcast(message, poll);
  if (links.rank == 0) return;
  auto spread = decoded<SpreadExtras>(message);
  for (auto& [key, value] : spread.metadata) lasting.extras.metadata[key] = std::move(value);
  for (auto& [name, bytes] : spread.side_files) lasting.extras.side_files[name] = std::move(bytes);
  memory::set_from_bits(lasting.extras.metrics, spread.metrics);
  lasting.job_began = now - spread.job_age;
  lasting.save_began = now - spread.since_save;
}

}  // namespace stepwell
