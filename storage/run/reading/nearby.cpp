#include "storage/run/reading/nearby.h"

#include <algorithm>

#include "base/text.h"
#include "storage/run/log/log_files.h"

namespace stepwell {
namespace {

constexpr int kLevelsUp = 3;  // from steps/ID/state
constexpr std::size_t kMaxListed = 1000;
constexpr std::size_t kMaxProbed = 24;
constexpr std::size_t kMaxFound = 8;

// Empty for a bucket or the root folder.
std::string parent_of(const std::string& url) {
  const std::size_t slash = url.rfind('/');
  if (slash == std::string::npos || slash + 1 == url.size()) return {};
  if (slash == 0) return "/";
  return url[slash - 1] == '/' ? "" : url.substr(0, slash);
}

// A typo leaves the start and the end of a name as they were.
std::size_t likeness(const std::string& one, const std::string& other) {
  const auto start = std::mismatch(one.begin(), one.end(), other.begin(), other.end());
  const auto end = std::mismatch(one.rbegin(), one.rend(), other.rbegin(), other.rend());
  return static_cast<std::size_t>((start.first - one.begin()) + (end.first - one.rbegin()));
}

void ignoring_failure(const std::function<void()>& look) {
  try {
    look();
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kInterrupted) throw;
  }
}

void add_runs_in(Store& folder, const std::string& like, std::vector<std::string>& runs) {
  std::vector<ListItem> items = folder.list("", {false, "", kMaxListed});
  std::erase_if(items, [](const ListItem& item) { return !item.is_folder; });
  std::ranges::stable_sort(items, std::greater(), [&](const ListItem& item) {
    return likeness(to_lower(item.name), like);
  });
  if (items.size() > kMaxProbed) items.resize(kMaxProbed);
  for (const ListItem& item : items) {
    if (runs.size() == kMaxFound) return;
    ignoring_failure([&] {
      if (has_entries(folder, item.name)) runs.push_back(folder.url(item.name));
    });
  }
}

}  // namespace

NearbyRuns find_nearby_runs(const RunView& view) {
  NearbyRuns nearby;
  const std::string here = view.store()->url("");
  std::string above = parent_of(here);
  for (int level = 0; level < kLevelsUp && !above.empty(); ++level, above = parent_of(above)) {
    ignoring_failure([&] {
      if (has_entries(*view.open_other(above))) nearby.around = above;
    });
    if (!nearby.around.empty()) return nearby;
  }
  ignoring_failure([&] { add_runs_in(*view.store(), "", nearby.others); });
  if (const std::string parent = parent_of(here); !parent.empty()) {
    const std::string name = to_lower(here.substr(here.rfind('/') + 1));
    ignoring_failure([&] { add_runs_in(*view.open_other(parent), name, nearby.others); });
  }
  // A run may have begun here meanwhile.
  std::erase(nearby.others, here);
  return nearby;
}

}  // namespace stepwell
