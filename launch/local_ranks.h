#pragma once

#include <string>
#include <string_view>
#include <vector>

// `stepwell launch-ranks N CMD...`, which `launch` runs on a machine that has no mpirun.
namespace stepwell::launch {

inline constexpr std::string_view kRanksCommand = "launch-ranks";

// Starts the ranks, passes stop signals on, and ends all once one has failed. Returns its status.
[[nodiscard]] int run_local_ranks(const std::string& count,
                                  const std::vector<std::string>& command);

}  // namespace stepwell::launch
