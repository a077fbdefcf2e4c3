#include "transport/sum/lane_tree.h"

#include <algorithm>
#include <bit>
#include <set>

namespace stepwell {
namespace {

int split_point(LaneRange node) {
  return node.begin + static_cast<int>(std::bit_floor(static_cast<unsigned>(node.size() - 1)));
}

void collect_subtrees(LaneRange node, LaneRange range, std::vector<LaneRange>& found) {
  if (node.end <= range.begin || range.end <= node.begin) return;
  if (range.contains(node)) {
    found.push_back(node);
    return;
  }
  collect_subtrees(left_child(node), range, found);
  collect_subtrees(right_child(node), range, found);
}

// One for the lane in hand, and one for each finished subtree that cannot be merged yet.
int buffers_needed(int lanes, LaneRange mine) {
  std::size_t needed = 0;
  for (int lane = mine.begin; lane < mine.end; ++lane) {
    needed = std::max(needed, subtrees_within(lanes, {mine.begin, lane}).size() + 1);
  }
  return static_cast<int>(needed);
}

}  // namespace

LaneRange left_child(LaneRange node) { return {node.begin, split_point(node)}; }
LaneRange right_child(LaneRange node) { return {split_point(node), node.end}; }

std::vector<LaneRange> subtrees_within(int lanes, LaneRange range) {
  std::vector<LaneRange> found;
  if (range.size() > 0) collect_subtrees({0, lanes}, range, found);
  return found;
}

std::vector<Merge> merge_all(int lanes, std::vector<PartialSum>& held) {
  if (held.empty()) return {};
  std::vector<Merge> merges;
  std::vector<PartialSum> merged;
  auto part = held.begin();
  for (const LaneRange node :
       subtrees_within(lanes, {held.front().lanes.begin, held.back().lanes.end})) {
    Merge merge{node, {}};
    merged.push_back({node, part->buffer});
    for (; part != held.end() && node.contains(part->lanes); ++part) merge.parts.push_back(*part);
    if (merge.parts.size() > 1) merges.push_back(std::move(merge));
  }
  held = std::move(merged);
  return merges;
}

LaneSchedule schedule_lanes(int lanes, LaneRange mine) {
  LaneSchedule schedule;
  schedule.buffers = buffers_needed(lanes, mine);
  std::set<int> free;
  for (int buffer = 0; buffer < schedule.buffers; ++buffer) free.insert(buffer);
  for (int lane = mine.begin; lane < mine.end; ++lane) {
    LaneSchedule::Turn& turn = schedule.turns.emplace_back();
    if (free.empty()) turn.merges = merge_all(lanes, schedule.left);
    for (const Merge& merge : turn.merges) {
      for (std::size_t i = 1; i < merge.parts.size(); ++i) free.insert(merge.parts[i].buffer);
    }
    turn.lane = lane;
    turn.buffer = free.extract(free.begin()).value();
    schedule.left.push_back({{lane, lane + 1}, turn.buffer});
  }
  return schedule;
}

LaneSchedule schedule_lanes_in_place(int lanes, LaneRange mine) {
  LaneSchedule schedule;
  std::vector<PartialSum>& held = schedule.left;
  for (int lane = mine.begin; lane < mine.end; ++lane) {
    LaneSchedule::Turn& turn = schedule.turns.emplace_back();
    turn.merges = merge_all(lanes, held);
    turn.lane = lane;
    turn.adds =
        !held.empty() && subtrees_within(lanes, {held.back().lanes.begin, lane + 1}).size() == 1;
    if (!turn.adds) held.push_back({{lane, lane}, static_cast<int>(held.size())});
    ++held.back().lanes.end;
    turn.buffer = held.back().buffer;
    schedule.buffers = std::max(schedule.buffers, turn.buffer + 1);
  }
  return schedule;
}

int most_buffers(int lanes) {
  // A range has at most two subtrees on each level.
  return std::min(lanes, 2 * static_cast<int>(std::bit_width(static_cast<unsigned>(lanes))));
}

}  // namespace stepwell
