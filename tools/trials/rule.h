#pragma once

#include <stepwell/keep.h>

#include <string_view>

namespace stepwell {

// Lower is better for names such as "val_loss", "error" and "perplexity".
[[nodiscard]] Best::Mode mode_by_name(std::string_view metric);

}  // namespace stepwell
