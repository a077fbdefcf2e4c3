#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <vector>

#include "transport/sum/lane_tree.h"

namespace stepwell {

// Adds up one node of the lane tree from partial sums that tile it, in one pass over memory.
// It rounds to nearest and keeps subnormal numbers, whatever mode the calling thread is in.
class TreeAdder {
 public:
  struct Input {
    LaneRange lanes;
    const float* values = nullptr;
  };

  // `inputs` are nodes of the tree, in lane order.
  TreeAdder(LaneRange node, std::span<const Input> inputs);

  // Sums `count` values from `offset` on in each input. `sum` may be those very values of an input.
  void add(std::size_t offset, std::size_t count, float* sum);

 private:
  // An input, or else a tile of scratch.
  struct Operand {
    const float* input = nullptr;
    int tile = 0;
  };

  // a, a + b, (a + b) + c or (a + b) + (c + d), by the number of operands.
  struct Step {
    std::array<Operand, 4> operands;
    int size = 0;
    int tile = 0;  // for the result, unless this is the last step
  };

  Operand compile(LaneRange node, std::span<const Input> inputs, int first_free_tile);

  std::vector<Step> steps_;
  std::vector<float> scratch_;
};

// Puts `values` times `weight` into a lane's buffer, or adds that to it as a TreeAdder would.
// Null stands for zeros.
void write_lane(std::span<float> buffer, const float* values, float weight, bool accumulate);

}  // namespace stepwell
