#pragma once

#include <string>

#include "base/env.h"

namespace stepwell::posix {

// How long this host's cache may hide that another host made a file, or replaced one.
struct CacheLags {
  Duration absence{0};
  Duration change{0};
};

// From the kind of file system that holds `folder`, or would hold it, and its mount options.
[[nodiscard]] CacheLags cache_lags(const std::string& folder);

}  // namespace stepwell::posix
