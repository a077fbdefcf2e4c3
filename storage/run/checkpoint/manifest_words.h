#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string_view>

// What the two directions of manifest_json.h have in common.
namespace stepwell {

inline constexpr std::int64_t kListedFormat = 1;
inline constexpr std::int64_t kTabledFormat = 2;
inline constexpr std::string_view kTablesFeature = "piece-tables";

// In the order of their enumerations.
inline constexpr std::array<std::string_view, 5> kRoles{"model", "state", "index", "side", "table"};
inline constexpr std::array<std::string_view, 2> kSections{"model", "state"};
inline constexpr std::array<std::string_view, 4> kResizes{"refuse", "reset", "copy_first",
                                                          "keep_own"};

// Where a tensor's pieces are when they are not in the manifest.
struct TablePlace {
  std::size_t file = 0;
  std::size_t row = 0;
};
using TablePlaces = std::map<std::size_t, TablePlace>;  // by tensor

}  // namespace stepwell
