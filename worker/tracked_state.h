#pragma once

#include <stepwell/run.h>

#include <map>
#include <set>

#include "base/bytes.h"
#include "storage/run/checkpoint/manifest.h"
#include "transport/communicator.h"

namespace stepwell {

inline constexpr std::size_t kMaxTrackedOnRank = std::size_t{1} << 20U;  // each box counts

struct Tracked {
  TensorSpec spec;
  TensorView view;
  std::optional<Shape> start;  // set if `view` is one box of the tensor
  bool allow_nan = false;
  bool guarded = false;
  Bytes bytes;             // on `view.device`
  bool saved_here = true;  // matters for a box only
  bool subset = false;
  bool may_differ = false;
  std::optional<std::size_t> sliced_from;
  std::optional<std::vector<FlatRange>> own_ranges;  // set if the rest of it is out of date here

  [[nodiscard]] bool replicated() const {
    return !start && !spec.per_rank && !own_ranges && !subset && !may_differ;
  }
  [[nodiscard]] Box box() const {
    return {start.value_or(Shape(view.shape.size(), 0)), view.shape};
  }
};

// The tensors that a run saves and restores.
class TrackedState {
 public:
  // Throws kInvalid, and then keeps nothing of it.
  void add(std::string name, TensorView view, TrackOptions options, int rank);

  void clear();

  // After a regroup. Parts, which are then whole tensors, are saved by rank 0.
  void renumber(int rank);

  // From now on, this rank keeps up only these slices of the tensors that are `sliced_from`; with
  // nothing, all of them.
  void keep_only(std::optional<std::vector<Slice>> slices);

  [[nodiscard]] std::uint64_t bytes() const;

  // Differs after every `add` and `clear`.
  [[nodiscard]] std::uint64_t changes() const { return changes_; }

  // By name and then by box, so that the order of tracking does not matter.
  [[nodiscard]] std::vector<const Tracked*> all() const;

  // For the handshake: what must be equal on every rank.
  [[nodiscard]] Settings describe() const;

  // The GPU that some of the tensors are on, or else the CPU.
  [[nodiscard]] Device device() const { return device_; }

  // The caller's, on which it works with those tensors.
  [[nodiscard]] const GpuStream& stream() const { return stream_; }
  void set_stream(GpuStream stream) { stream_ = stream; }

 private:
  using Key = std::pair<std::string, Box>;  // the box is blank unless it is a part

  void check_names(const Tracked& tensor, const Key& key) const;
  void find_own_ranges(Tracked& tensor) const;

  std::optional<std::vector<Slice>> slices_;
  Device device_;
  GpuStream stream_ = nullptr;
  std::map<Key, Tracked> tensors_;
  std::set<std::string, std::less<>> names_;  // with aliases
  std::uint64_t changes_ = 0;
};

// "F32 [256, 784]".
[[nodiscard]] std::string type_and_shape(const TensorSpec& spec);

}  // namespace stepwell
