#pragma once

#include <vector>

// The one order in which lanes are added: a node over n lanes is the sum of its first lanes, as
// many as the largest power of two below n, and the rest.
namespace stepwell {

struct LaneRange {
  int begin = 0;
  int end = 0;

  [[nodiscard]] int size() const { return end - begin; }
  [[nodiscard]] bool contains(LaneRange other) const {
    return begin <= other.begin && other.end <= end;
  }
  bool operator==(const LaneRange&) const = default;
};

// For a node of two lanes or more.
[[nodiscard]] LaneRange left_child(LaneRange node);
[[nodiscard]] LaneRange right_child(LaneRange node);

// The largest nodes of the tree over `lanes` lanes that lie within `range`, in order. They tile it.
[[nodiscard]] std::vector<LaneRange> subtrees_within(int lanes, LaneRange range);

// The sum of one node, and which of a rank's buffers holds it.
struct PartialSum {
  LaneRange lanes;
  int buffer = 0;
};

// Adds the parts that tile a node into the buffer of the first.
struct Merge {
  LaneRange lanes;
  std::vector<PartialSum> parts;
};

// How one rank works through its lanes. It merges only when it has run out of buffers, so that
// several additions share a pass over memory.
struct LaneSchedule {
  struct Turn {
    std::vector<Merge> merges;  // first
    int lane = 0;
    int buffer = 0;
    bool adds = false;  // to the partial sum that the buffer holds
  };
  std::vector<Turn> turns;
  std::vector<PartialSum> left;  // after the last turn, in lane order
  int buffers = 0;
};

[[nodiscard]] LaneSchedule schedule_lanes(int lanes, LaneRange mine);

// With one buffer fewer, as a lane that is a right child is added straight to its sibling.
[[nodiscard]] LaneSchedule schedule_lanes_in_place(int lanes, LaneRange mine);

// Merges all of `held` that can be merged, and leaves the results there.
[[nodiscard]] std::vector<Merge> merge_all(int lanes, std::vector<PartialSum>& held);

// No schedule for this many lanes uses more.
[[nodiscard]] int most_buffers(int lanes);

}  // namespace stepwell
