#pragma once

#include <cstdint>
#include <string>

#include "tools/doctor/findings.h"
#include "tools/doctor/scratch.h"

namespace stepwell {

// What `check_permissions` writes first, with the folder's name as its content.
inline constexpr std::string_view kMarkerName = "marker";

struct Permissions {
  bool wrote = false;  // or may have
  bool all = false;    // write, read, list and delete
};

[[nodiscard]] Permissions check_permissions(Scratch& scratch, Findings& findings);

// Create-if-absent, read-after-write and listing.
void check_consistency(Scratch& scratch, Findings& findings);

// Latency, free space, multipart uploads and throughput.
void check_speed(Scratch& scratch, std::uint64_t size, Findings& findings);

// Throws kUnsupported unless one writer's content is what `key` holds, and no other writer was told
// that it had made it. `told_yes` is by writer, like `contents`.
void judge_race(Scratch& scratch, const std::string& key, const std::vector<std::string>& contents,
                const std::vector<bool>& told_yes);

}  // namespace stepwell
