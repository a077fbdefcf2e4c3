#include "storage/stores/store.h"

#include <algorithm>

#include "base/error.h"

namespace stepwell {

void MemorySource::read_at(std::uint64_t offset, MutableBytes out) const {
  STEPWELL_CHECK(offset <= bytes_.size() && out.size() <= bytes_.size() - offset);
  std::copy_n(bytes_.data() + offset, out.size(), out.data());
}

bool is_valid_key(std::string_view key) {
  const auto forbidden = [](unsigned char c) { return c < ' ' || c == 0x7f || c == '\\'; };
  if (std::any_of(key.begin(), key.end(), forbidden)) return false;
  while (true) {
    const std::size_t slash = key.find('/');
    const std::string_view name = key.substr(0, slash);
    if (name.empty() || name == "." || name == "..") return false;
    if (slash == std::string_view::npos) return true;
    key.remove_prefix(slash + 1);
  }
}

void check_key(std::string_view key) {
  if (!is_valid_key(key)) {
    throw make_error(ErrorCode::kInvalid, "'{}' is not a path inside a run", printable(key));
  }
}

void check_folder(std::string_view folder) {
  if (!folder.empty()) check_key(folder);
}

}  // namespace stepwell
