#include <algorithm>
#include <atomic>
#include <cstring>

#include "base/error.h"
#include "base/page_buffer.h"
#include "transport/sum/host_layout.h"
#include "transport/sum/sums.h"
#include "transport/sum/tree_adder.h"

namespace stepwell {
namespace {

// More would cut the state of a sliced update into more pieces. In place there is none.
constexpr std::size_t kMostBuckets = 16;
constexpr std::size_t kMostBucketsInPlace = 64;

// Floats of a result that are still in the cache when the neighbours get their copies.
constexpr std::size_t kFloatsAtATime = 8192;

// All that a transfer may point into.
struct Workspace {
  HostMemory host;
  PageBuffer inbox;
};

// A subtree's sum, which replaces the first of its parts.
struct SumInPlace {
  TreeAdder adder;
  float* target;

  std::span<const float> run(Slice slice) {
    adder.add(slice.begin, slice.size, target + slice.begin);
    return {target + slice.begin, slice.size};
  }
};

// A step has two barriers. Before the first, a rank touches only its own buffers, and the slices
// that it carries of buckets which its whole host has closed. Between them it touches only the
// slices that it owns or carries, in all buffers of its host and in the result. After the second,
// all read the result, which nobody writes until all are past the next first.
//
// In place, each rank's first buffer is its result. Whoever owns or carries a slice writes it into
// all of those, as soon as the host has closed its bucket. Results that leave early need a way back
// of their own, as transfers match in order and no rank knows how far another has come.
class ExactSum final : public GradientSum, public SlicedSum, public InPlaceSum {
 public:
  ExactSum(const GradientOptions& options, Placement place, HostMemory memory,
           std::unique_ptr<Network> network, std::unique_ptr<Network> way_back)
      : options_(options),
        place_(std::move(place)),
        layout_(options, place_),
        workspace_(std::make_shared<Workspace>(Workspace{std::move(memory), {}})),
        network_(std::move(network)),
        way_back_(std::move(way_back)),
        local_rank_(local_rank_of(place_.rank)),
        buckets_(cut_into_buckets(options.count, place_.topology,
                                  options.in_place ? kMostBucketsInPlace : kMostBuckets)) {
    STEPWELL_CHECK(workspace_->host.bytes().size() == layout_.total);
    STEPWELL_CHECK(network_ != nullptr || place_.topology.hosts() == 1);
    for (std::size_t bucket = buckets_.size(); bucket-- > 0;) {
      const Slice slice = slice_in(bucket, place_.rank);
      if (slice.size > 0) own_slices_.push_back(slice);
    }
    if (place_.topology.ranks() == 1 || options_.in_place) {
      hold_buffers(1);
      result_ = buffer(local_rank_, 0);
    } else {
      result_ = floats_at(layout_.result_offset);
      workspace_->host.claim(workspace_->host.bytes().first(layout_.buffer_offset(0, 0)));
    }
  }

  ~ExactSum() override {
    if (network_) network_->abandon(workspace_);
    if (way_back_) way_back_->abandon(workspace_);
  }

  [[nodiscard]] bool shares_memory() const override {
    return place_.topology.hosts() < place_.topology.ranks();
  }

  void begin_step(const LaneSplit& split, const Poll& /*poll*/) override {
    if (split != split_ || split_.empty()) plan(split);
    next_turn_ = closed_ = sent_ = answered_ = 0;
    in_step_ = true;
  }

  std::optional<Lane> next_lane() override {
    STEPWELL_CHECK(in_step_);
    if (next_turn_ == turns_.size()) return std::nullopt;
    Turn& turn = turns_[next_turn_++];
    for (SumInPlace& merge : turn.merges) merge.run({0, options_.count});
    if (turn.clears) std::ranges::fill(turn.lane.gradient, 0.0F);
    return turn.lane;
  }

  void ready(std::size_t from) override {
    if (!sends_early()) return;
    close_buckets(from);
    keep_sending();
  }

  std::span<const float> finish(const Poll& poll) override {
    if (options_.in_place) return finish_in_place(poll);
    const std::span<const float> result = finish_own_slices(poll);
    gather_slices(poll);
    return result;
  }

  SlicedSum* sliced() override {
    return place_.topology.ranks() > 1 && !options_.in_place ? this : nullptr;
  }

  [[nodiscard]] const std::vector<Slice>& own_slices() const override { return own_slices_; }

  std::span<float> finish_own_slices(const Poll& poll) override {
    end_lanes(poll);
    if (network_) {
      send_closed_buckets();
      network_->wait(poll);
    }
    for (Root& root : roots_) root.adder.add(0, root.slice.size, result_ + root.slice.begin);
    return {result_, options_.count};
  }

  void gather_slices(const Poll& poll) override {
    if (network_) {
      for (std::size_t bucket = 0; bucket < buckets_.size(); ++bucket) receive_results(bucket);
      for (std::size_t bucket = 0; bucket < buckets_.size(); ++bucket) send_result(bucket);
      network_->wait(poll);
    }
    end_step(poll);
  }

  InPlaceSum* in_place() override { return options_.in_place ? this : nullptr; }

  [[nodiscard]] bool sends_early() const override {
    return network_ && next_turn_ == turns_.size();
  }

  [[nodiscard]] std::shared_ptr<void> memory() const override { return workspace_; }

  void spread(std::span<const Piece> pieces, const Poll& poll) override {
    const Topology& topology = place_.topology;
    const int home = topology.host_of(place_.rank);
    const auto carrier_of = [&](const Piece& piece) {
      const bool near = topology.host_of(piece.owner) == home;
      return near ? piece.owner : topology.contact(home, piece.owner);
    };
    for (const Piece& piece : pieces) {
      const std::span room(result_ + piece.begin, divide_up(piece.bytes.size(), sizeof(float)));
      STEPWELL_CHECK(!in_step_ && piece.begin + room.size() <= options_.count);
      if (piece.owner == place_.rank) {
        std::memcpy(room.data(), piece.bytes.data(), piece.bytes.size());
        for (int host = 0; host < topology.hosts(); ++host) {
          if (host != home) network_->send(room, topology.contact(host, place_.rank));
        }
      } else if (carrier_of(piece) == place_.rank) {
        network_->receive(room, piece.owner);
      }
    }
    if (network_) network_->wait(poll);
    meet_neighbours(poll);
    for (const Piece& piece : pieces) {
      if (piece.owner == place_.rank) continue;
      const float* const room = buffer(local_rank_of(carrier_of(piece)), 0) + piece.begin;
      std::memcpy(piece.bytes.data(), room, piece.bytes.size());
    }
    meet_neighbours(poll);
  }

 private:
  struct Turn {
    std::vector<SumInPlace> merges;
    Lane lane;
    bool clears = false;
  };

  // One of the partial sums in this host's buffers.
  struct Part {
    LaneRange lanes;
    float* values;
  };

  // Finishes the tree for this rank's slice of one bucket.
  struct Root {
    Slice slice;
    TreeAdder adder;
    std::vector<std::pair<std::span<float>, int>> arrivals;  // in the inbox, and from whom
  };

  const std::vector<int>& neighbours() const { return place_.topology.neighbours(place_.rank); }

  std::size_t local_rank_of(int rank) const {
    return std::ranges::find(neighbours(), rank) - neighbours().begin();
  }

  Slice slice_in(std::size_t bucket, int rank) const {
    const Slice slice = slice_of(buckets_[bucket].size, place_.topology.ranks(), rank);
    return {buckets_[bucket].begin + slice.begin, slice.size};
  }

  float* floats_at(std::size_t offset) const {
    return reinterpret_cast<float*>(workspace_->host.bytes().data() + offset);
  }

  float* buffer(std::size_t local, int number) const {
    return floats_at(layout_.buffer_offset(local, number));
  }

  // How many buckets a rank has closed in all steps.
  std::atomic_ref<std::uint64_t> closed_by(std::size_t local) const {
    std::byte* const counter = &workspace_->host.bytes()[HostLayout::counter_offset(local)];
    return std::atomic_ref(*reinterpret_cast<std::uint64_t*>(counter));
  }

  void append_parts(std::size_t local, const std::vector<PartialSum>& sums,
                    std::vector<Part>& parts) const {
    for (const PartialSum& sum : sums) parts.push_back({sum.lanes, buffer(local, sum.buffer)});
  }

  static SumInPlace sum_in_place(LaneRange node, const std::vector<Part>& parts) {
    std::vector<TreeAdder::Input> inputs;
    float* target = nullptr;
    for (const Part& part : parts) {
      if (part.lanes.begin == node.begin) target = part.values;
      if (node.contains(part.lanes)) inputs.push_back({part.lanes, part.values});
    }
    return {TreeAdder(node, inputs), target};
  }

  void plan(const LaneSplit& split) {
    STEPWELL_CHECK(is_valid_split(split, place_.topology.ranks(), options_.lanes));
    std::vector<Part> parts;
    for (std::size_t local = 0; local < neighbours().size(); ++local) {
      const int rank = neighbours()[local];
      // An audit needs a lane's gradient by itself.
      const auto schedule_of =
          options_.in_place && options_.audit_steps == 0 ? schedule_lanes_in_place : schedule_lanes;
      LaneSchedule schedule = schedule_of(options_.lanes, {split[rank], split[rank + 1]});
      // Reading another core's cache costs more than one more pass over a rank's own. Without
      // neighbours, the last merges join the passes that follow.
      std::vector<Merge> last_merges;
      if (neighbours().size() > 1) last_merges = merge_all(options_.lanes, schedule.left);
      append_parts(local, schedule.left, parts);
      if (local != local_rank_) continue;
      plan_turns(schedule);
      last_merges_ = plan_merges(last_merges);
    }
    traffic_ = plan_sum(place_.topology, split, place_.rank);
    outgoing_.clear();
    for (const LaneRange node : traffic_.outgoing) outgoing_.push_back(sum_in_place(node, parts));
    plan_roots(parts);
    split_ = split;
  }

  void plan_turns(const LaneSchedule& schedule) {
    hold_buffers(std::max(schedule.buffers, options_.in_place ? 1 : 0));
    turns_.clear();
    for (const LaneSchedule::Turn& planned : schedule.turns) {
      Turn& turn = turns_.emplace_back();
      const std::span gradient(buffer(local_rank_, planned.buffer), options_.count);
      turn.lane = {planned.lane, gradient, options_.clear || planned.adds};
      turn.clears = options_.clear && !planned.adds;
      turn.merges = plan_merges(planned.merges);
    }
  }

  std::vector<SumInPlace> plan_merges(const std::vector<Merge>& merges) const {
    std::vector<SumInPlace> sums;
    for (const Merge& merge : merges) {
      std::vector<Part> parts;
      append_parts(local_rank_, merge.parts, parts);
      sums.push_back(sum_in_place(merge.lanes, parts));
    }
    return sums;
  }

  void hold_buffers(std::size_t wanted) {
    STEPWELL_CHECK(wanted <= layout_.buffers_per_rank);
    const auto [fewer, more] = std::minmax(buffers_held_, wanted);
    const MutableBytes pages = workspace_->host.bytes().subspan(
        layout_.buffer_offset(local_rank_, fewer), (more - fewer) * layout_.stride);
    if (wanted > buffers_held_) workspace_->host.claim(pages);
    if (wanted < buffers_held_) workspace_->host.release(pages);
    buffers_held_ = wanted;
  }

  void plan_roots(const std::vector<Part>& parts) {
    std::size_t inbox_bytes = 0;
    for (const Slice slice : own_slices_) {
      inbox_bytes += traffic_.incoming.size() * slice.size * sizeof(float);
    }
    if (inbox_bytes != workspace_->inbox.bytes().size()) {
      workspace_->inbox = PageBuffer();
      workspace_->inbox = PageBuffer(inbox_bytes);
    }
    auto* inbox = reinterpret_cast<float*>(workspace_->inbox.bytes().data());
    roots_.clear();
    for (std::size_t bucket = 0; bucket < buckets_.size(); ++bucket) {
      const Slice slice = slice_in(bucket, place_.rank);
      std::vector<std::pair<std::span<float>, int>> arrivals;
      std::vector<TreeAdder::Input> inputs;
      inputs.reserve(parts.size() + traffic_.incoming.size());
      for (const Part& part : parts) inputs.push_back({part.lanes, part.values + slice.begin});
      for (const auto& [lanes, from] : traffic_.incoming) {
        inputs.push_back({lanes, inbox});
        if (slice.size > 0) arrivals.emplace_back(std::span(inbox, slice.size), from);
        inbox += slice.size;
      }
      std::ranges::sort(inputs, {}, [](const auto& input) { return input.lanes.begin; });
      roots_.push_back({slice, TreeAdder({0, options_.lanes}, inputs), std::move(arrivals)});
    }
  }

  void meet_neighbours(const Poll& poll) {
    const int ranks = static_cast<int>(neighbours().size());
    if (ranks == 1) return;
    auto* barrier = reinterpret_cast<HostBarrier*>(workspace_->host.bytes().data());
    barrier->arrive_and_wait(ranks, place_.crowded, [&] {
      if (network_) keep_sending();
      if (poll) poll();
    });
  }

  void end_lanes(const Poll& poll) {
    STEPWELL_CHECK(in_step_ && next_turn_ == turns_.size());
    in_step_ = false;
    close_buckets(0);
    meet_neighbours(poll);
  }

  void end_step(const Poll& poll) {
    meet_neighbours(poll);
    closed_before_ += buckets_.size();
  }

  // This rank adds nothing more to the buckets from element `from` on.
  void close_buckets(std::size_t from) {
    for (; closed_ < buckets_.size() && buckets_[closed_].begin >= from; ++closed_) {
      for (SumInPlace& merge : last_merges_) merge.run(buckets_[closed_]);
      if (!network_) continue;
      if (closed_ == 0) {
        for (const Root& root : roots_) receive_parts(root);
      }
      if (layout_.local_ranks > 1) closed_by(local_rank_).store(closed_before_ + closed_ + 1);
    }
  }

  bool is_closed_by_host(std::size_t bucket) const {
    for (std::size_t local = 0; local < layout_.local_ranks; ++local) {
      if (local != local_rank_ && closed_by(local).load() <= closed_before_ + bucket) return false;
    }
    return bucket < closed_;
  }

  bool has_parts(std::size_t bucket) const {
    return std::ranges::all_of(roots_[bucket].arrivals, [&](const auto& arrival) {
      return network_->has_received(arrival.first, arrival.second);
    });
  }

  void send_closed_buckets() {
    for (; sent_ < buckets_.size() && is_closed_by_host(sent_); ++sent_) {
      send_parts(sent_);
      // They replace parts that their owners must have had in order to answer.
      if (way_back_) receive_results(sent_);
    }
  }

  // Returns whether it may have more to do at once.
  bool answer_early() {
    if (!way_back_) return false;
    for (; answered_ < sent_ && has_parts(answered_); ++answered_) {
      finish_for_host(roots_[answered_]);
      send_result(answered_);
    }
    return way_back_->progress();
  }

  void keep_sending() {
    send_closed_buckets();
    for (bool more = true; more;) {
      const bool parts_moved = network_->progress();
      more = answer_early() || parts_moved;
    }
  }

  void receive_parts(const Root& root) {
    for (const auto& [room, sender] : root.arrivals) network_->receive(room, sender);
  }

  void send_parts(std::size_t bucket) {
    for (const int owner : traffic_.owners) {
      for (SumInPlace& subtree : outgoing_) {
        network_->send(subtree.run(slice_in(bucket, owner)), owner);
      }
    }
  }

  std::span<float> result_of(std::size_t bucket, int owner) const {
    const Slice slice = slice_in(bucket, owner);
    return {result_ + slice.begin, slice.size};
  }

  Network& results() const { return way_back_ ? *way_back_ : *network_; }

  void receive_results(std::size_t bucket) {
    for (const int owner : traffic_.owners) results().receive(result_of(bucket, owner), owner);
  }

  void send_result(std::size_t bucket) {
    for (const int contact : traffic_.contacts) {
      results().send(result_of(bucket, place_.rank), contact);
    }
  }

  void copy_to_neighbours(Slice slice) const {
    for (std::size_t local = 0; local < layout_.local_ranks; ++local) {
      if (local == local_rank_) continue;
      std::copy_n(result_ + slice.begin, slice.size, buffer(local, 0) + slice.begin);
    }
  }

  void finish_for_host(Root& root) {
    for (std::size_t done = 0; done < root.slice.size; done += kFloatsAtATime) {
      const Slice part{root.slice.begin + done, std::min(kFloatsAtATime, root.slice.size - done)};
      root.adder.add(done, part.size, result_ + part.begin);
      copy_to_neighbours(part);
    }
  }

  std::span<const float> finish_in_place(const Poll& poll) {
    end_lanes(poll);
    if (network_) {
      send_closed_buckets();
      network_->wait([&] {
        answer_early();
        if (poll) poll();
      });
      for (; answered_ < buckets_.size(); ++answered_) {
        finish_for_host(roots_[answered_]);
        if (!way_back_) receive_results(answered_);
        send_result(answered_);
      }
      results().wait(poll);
      for (std::size_t bucket = 0; bucket < buckets_.size(); ++bucket) {
        for (const int owner : traffic_.owners) copy_to_neighbours(slice_in(bucket, owner));
      }
    } else {
      for (Root& root : roots_) finish_for_host(root);
    }
    end_step(poll);
    return {result_, options_.count};
  }

  const GradientOptions options_;
  const Placement place_;
  const HostLayout layout_;
  const std::shared_ptr<Workspace> workspace_;
  const std::unique_ptr<Network> network_;
  const std::unique_ptr<Network> way_back_;
  const std::size_t local_rank_;
  const std::vector<Slice> buckets_;
  std::vector<Slice> own_slices_;
  float* result_ = nullptr;
  std::size_t buffers_held_ = 0;

  // These follow from the split.
  LaneSplit split_;
  std::vector<Turn> turns_;
  std::vector<SumInPlace> last_merges_;
  SumPlan traffic_;
  std::vector<SumInPlace> outgoing_;
  std::vector<Root> roots_;

  std::size_t next_turn_ = 0;
  std::size_t closed_ = 0;  // buckets, in this step
  std::size_t sent_ = 0;
  std::size_t answered_ = 0;
  std::uint64_t closed_before_ = 0;
  bool in_step_ = false;
};

}  // namespace

std::size_t exact_sum_bytes(const GradientOptions& options, const Placement& place) {
  return HostLayout(options, place).total;
}

std::unique_ptr<GradientSum> make_exact_sum(const GradientOptions& options, Placement place,
                                            HostMemory memory, std::unique_ptr<Network> network,
                                            std::unique_ptr<Network> way_back) {
  return std::make_unique<ExactSum>(options, std::move(place), std::move(memory),
                                    std::move(network), std::move(way_back));
}

}  // namespace stepwell
