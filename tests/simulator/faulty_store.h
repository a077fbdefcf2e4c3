#pragma once

#include "storage/stores/store.h"
#include "tests/simulator/world.h"

namespace stepwell::sim {

inline constexpr std::string_view kLocation = "run";

// One process's way to the world's disk. It misbehaves in every way that storage/stores/store.h
// allows.
[[nodiscard]] std::shared_ptr<Store> open_faulty_store(World& world, Process& process);

}  // namespace stepwell::sim
