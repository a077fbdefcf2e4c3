#pragma once

#include <array>
#include <map>
#include <memory>
#include <string>

#include "tests/simulator/scheduler.h"

namespace stepwell::sim {

struct Object {
  std::shared_ptr<const std::string> content;
  std::uint64_t size = 0;  // filler has a size, but its content is not kept
  const Process* author = nullptr;
  Instant touched_at;
  bool durable = false;
  std::array<Instant, kHosts> visible_at{};  // until then, that host is told that it is absent
};

// What the run's storage really holds, by key.
using Disk = std::map<std::string, Object, std::less<>>;

}  // namespace stepwell::sim
