#pragma once

#include <stepwell/trials.h>

#include "storage/run/curves/history.h"
#include "tools/report/html.h"

namespace stepwell::report {

// The whole document for a run or a root. Throws kNotFound if it is neither.
[[nodiscard]] Html page_for(const std::string& location);

// Both give the body of a document.
[[nodiscard]] Html run_page(const RunHistory& run);

// Reads the histories of the best trials.
[[nodiscard]] Html root_page(const std::string& root, const Ranking& ranking);

// The last name in a path or a URL.
[[nodiscard]] inline std::string last_name(std::string_view location) {
  while (location.size() > 1 && location.ends_with('/')) location.remove_suffix(1);
  return std::string(location.substr(location.rfind('/') + 1));
}

}  // namespace stepwell::report
