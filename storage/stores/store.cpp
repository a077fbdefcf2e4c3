#include "storage/stores/store.h"

#include <algorithm>

#include "base/error.h"

namespace stepwell {

void MemorySource::read_at(std::uint64_t offset, MutableBytes out) const {
  STEPWELL_CHECK(offset <= bytes_.size() && out.size() <= bytes_.size() - offset);
  std::copy_n(bytes_.data() + offset, out.size(), out.data());
}

std::optional<std::string> read_whole(Store& store, std::string_view key, std::uint64_t limit) {
  const auto source = store.open(key);
  if (!source) return std::nullopt;
  if (source->size() > limit) {
    throw make_error(ErrorCode::kDamaged, "{} is longer than {}", store.url(key),
                     format_bytes(limit));
  }
  std::string content(source->size(), '\0');
  source->read_at(0, std::as_writable_bytes(std::span(content)));
  return content;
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
    throw invalid("'{}' is not a path inside a run", printable(key));
  }
}

void check_folder(std::string_view folder) {
  if (!folder.empty()) check_key(folder);
}

}  // namespace stepwell
