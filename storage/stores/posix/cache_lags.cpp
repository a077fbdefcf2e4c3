#include "storage/stores/posix/cache_lags.h"

#include <fcntl.h>
#include <mntent.h>
#include <sys/vfs.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <filesystem>

#include "base/text.h"
#include "base/words.h"
#include "storage/stores/posix/file.h"

namespace stepwell::posix {
namespace {

// NFS's acregmax and acdirmax, which the mount table shows only if they differ from this.
constexpr std::int64_t kUsualCacheSeconds = 60;
constexpr std::int64_t kSpareSeconds = 5;

// File systems whose clients may cache that a name is absent, as statfs numbers them.
constexpr std::array<std::uint32_t, 9> kCachingFileSystems{
    0x6969,      // NFS
    0x517b,      // SMB
    0xff534d42,  // CIFS
    0xfe534d42,  // SMB 2
    0x65735546,  // FUSE: GlusterFS, JuiceFS, sshfs and others
    0x5346414f,  // OpenAFS
    0x6b414653,  // kAFS
    0x19830326,  // BeeGFS
    0x18031977,  // WekaFS
};

bool may_cache(std::filesystem::path path) {
  struct statfs found{};
  while (uninterrupted([&] { return statfs(path.c_str(), &found); }) != 0) {
    if (errno == ESTALE) return true;
    if (!path.has_relative_path()) return false;
    path = path.parent_path();
  }
  return std::ranges::count(kCachingFileSystems, static_cast<std::uint32_t>(found.f_type)) > 0;
}

// Empty where there is no mount table, as in some containers.
std::string mount_options(const std::string& folder) {
  std::error_code failure;
  const std::string resolved = std::filesystem::weakly_canonical(folder, failure);
  const std::string path = (failure ? folder : resolved) + '/';
  Descriptor file = open_at(AT_FDCWD, "/proc/self/mounts", O_RDONLY);
  const auto close = [](std::FILE* opened) { (void)std::fclose(opened); };
  const std::unique_ptr<std::FILE, decltype(close)> table(fdopen(file.get(), "r"));
  if (!table) return {};
  (void)file.release();

  std::string options;
  std::size_t longest = 0;
  mntent mount{};
  std::array<char, 16 * kKiB> line{};
  while (getmntent_r(table.get(), &mount, line.data(), line.size()) != nullptr) {
    std::string point = mount.mnt_dir;
    if (point != "/") point += '/';
    // Of two mounts on one folder, the later covers the earlier.
    if (!path.starts_with(point) || point.size() < longest) continue;
    longest = point.size();
    options = mount.mnt_opts;
  }
  return options;
}

}  // namespace

CacheLags cache_lags(const std::string& folder) {
  if (!may_cache(folder)) return {};
  const std::string options = mount_options(folder);
  std::int64_t names = kUsualCacheSeconds;
  std::int64_t files = kUsualCacheSeconds;
  bool checks_on_open = true;
  for (const std::string_view option : split(options, ",")) {
    const std::string_view name = option.substr(0, option.find('='));
    const std::int64_t seconds = parse_integer(option.substr(option.find('=') + 1)).value_or(0);
    if (name == "acdirmax" || name == "actimeo") names = std::max(names, seconds);
    if (name == "acregmax" || name == "actimeo") files = std::max(files, seconds);
    if (option == "nocto" || option == "cache=loose") checks_on_open = false;
  }
  // A file is replaced by a rename, which either cache can hide.
  return {std::chrono::seconds(names + kSpareSeconds),
          std::chrono::seconds(checks_on_open ? 0 : std::max(names, files) + kSpareSeconds)};
}

}  // namespace stepwell::posix
