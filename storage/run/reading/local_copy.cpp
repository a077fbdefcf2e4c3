#include "storage/run/reading/local_copy.h"

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <vector>

#include "base/error.h"
#include "base/text.h"

namespace stepwell {
namespace {

namespace fs = std::filesystem;

constexpr std::uint64_t kLargestRead = 128 * kMiB;

struct CloseFile {
  void operator()(std::FILE* file) const { (void)std::fclose(file); }
};

void write_file(const TemporaryFolder& folder, const fs::path& path, const ByteSource& source) {
  std::unique_ptr<std::FILE, CloseFile> file(std::fopen(path.c_str(), "wbe"));
  if (!file) folder.refuse(path, errno);
  std::vector<std::byte> buffer(
      std::min({source.size(), source.preferred_read_size(), kLargestRead}));
  for (std::uint64_t offset = 0; offset < source.size(); offset += buffer.size()) {
    const MutableBytes part(buffer.data(), std::min(buffer.size(), source.size() - offset));
    source.read_at(offset, part);
    if (std::fwrite(part.data(), 1, part.size(), file.get()) != part.size())
      folder.refuse(path, errno);
  }
  if (std::fclose(file.release()) != 0) folder.refuse(path, errno);
}

}  // namespace

void LocalCopy::copy(std::string_view name, const ByteSource& source) const {
  const fs::path path = make_room_for(name);
  // Known beforehand, so that a disk which others use too is not filled in vain.
  std::error_code unknown;
  const fs::space_info space = fs::space(folder_.path(), unknown);
  if (!unknown && space.capacity > 0 && space.available < source.size()) {
    throw make_error(ErrorCode::kNoSpace,
                     "cannot write {} for a local copy of a checkpoint: it takes {}, and {} is "
                     "free; set TMPDIR to a folder with room for it",
                     path.string(), format_bytes(source.size()), format_bytes(space.available));
  }
  try {
    write_file(folder_, path, source);
  } catch (...) {
    std::error_code ignored;
    fs::remove(path, ignored);
    throw;
  }
}

void LocalCopy::link(std::string_view name, const fs::path& target) const {
  const fs::path path = make_room_for(name);
  std::error_code failure;
  fs::create_symlink(target, path, failure);
  if (failure) folder_.refuse(path, failure.value());
}

fs::path LocalCopy::make_room_for(std::string_view name) const {
  fs::path path = folder_.path() / name;
  std::error_code failure;
  fs::create_directories(path.parent_path(), failure);
  if (failure) folder_.refuse(path, failure.value());
  return path;
}

}  // namespace stepwell
