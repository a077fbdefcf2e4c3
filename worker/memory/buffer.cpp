#include "worker/memory/buffer.h"

#include <fcntl.h>
#include <stepwell/text.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <limits>
#include <optional>

#include "base/error.h"
#include "base/machine.h"
#include "base/page_buffer.h"

namespace stepwell::memory {
namespace {

Error buffer_failure(std::string_view what) {
  const int cause = errno;
  return make_error(ErrorCode::kFailed, "cannot {} a snapshot's memory on {}: {}", what,
                    host_name(), errno_text(cause));
}

// The path alone would mean another process's file in another pid namespace.
std::string ticket_at(const std::string& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) return {};
  return fmt::format("{} {} {}", path, status.st_dev, status.st_ino);
}

// The number after `key`, or the file's first word.
std::optional<std::uint64_t> number_in_file(const std::filesystem::path& path,
                                            std::string_view key = {}) {
  std::ifstream file(path);
  for (std::string word; !key.empty() && file >> word && word != key;) {
  }
  std::uint64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

// The kernel gives cached files up to make room.
std::optional<std::uint64_t> room_in_group(const std::filesystem::path& group, bool version_2) {
  const auto limit = number_in_file(group / (version_2 ? "memory.max" : "memory.limit_in_bytes"));
  auto used = number_in_file(group / (version_2 ? "memory.current" : "memory.usage_in_bytes"));
  if (!limit || !used) return std::nullopt;
  for (const std::string key : {"active_file", "inactive_file"}) {
    const auto cached = number_in_file(group / "memory.stat", version_2 ? key : "total_" + key);
    *used -= std::min(*used, cached.value_or(0));
  }
  return *limit - std::min(*limit, *used);
}

}  // namespace

Descriptor make_buffer(std::uint64_t size) {
  Descriptor buffer(memfd_create("stepwell-snapshot", MFD_CLOEXEC));
  if (!buffer || ftruncate(buffer.get(), static_cast<off_t>(size)) != 0) {
    throw buffer_failure("make");
  }
  return buffer;
}

std::string ticket_for(const Descriptor& buffer) {
  return ticket_at(fmt::format("/proc/{}/fd/{}", getpid(), buffer.get()));
}

Descriptor open_buffer(const std::string& ticket) {
  const std::string path = ticket.substr(0, ticket.find(' '));
  if (ticket.empty() || ticket_at(path) != ticket) {
    throw make_error(ErrorCode::kFailed,
                     "the ranks on {} cannot see the process that keeps their snapshots; give them "
                     "the user and the pid namespace of `stepwell launch`",
                     host_name());
  }
  Descriptor buffer(open(path.c_str(), O_RDWR | O_CLOEXEC));
  if (!buffer) throw buffer_failure("open");
  return buffer;
}

void write_buffer(const Descriptor& buffer, std::uint64_t offset, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count =
        pwrite(buffer.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count < 0) throw buffer_failure("write");
    bytes.remove_prefix(static_cast<std::size_t>(count));
    offset += static_cast<std::uint64_t>(count);
  }
}

void read_buffer(const Descriptor& buffer, std::uint64_t offset, MutableBytes out) {
  while (!out.empty()) {
    const ssize_t count = pread(buffer.get(), out.data(), out.size(), static_cast<off_t>(offset));
    if (count == 0) errno = ENODATA;
    if (count <= 0) throw buffer_failure("read");
    out = out.subspan(static_cast<std::size_t>(count));
    offset += static_cast<std::uint64_t>(count);
  }
}

MappedBuffer::MappedBuffer(Descriptor buffer, std::uint64_t size, std::uint64_t used)
    : buffer_(std::move(buffer)) {
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, buffer_.get(), 0);
  if (start == MAP_FAILED) throw buffer_failure("map");
  bytes_ = {static_cast<std::byte*>(start), size};
  madvise(start, size, MADV_HUGEPAGE);
  madvise(start, size, MADV_DONTFORK);
  if (fault_in(bytes_.first(used))) return;
  munmap(start, size);
  throw buffer_failure("get");
}

MappedBuffer::~MappedBuffer() { munmap(bytes_.data(), bytes_.size()); }

std::uint64_t available_memory() {
  const auto kibibytes = number_in_file("/proc/meminfo", "MemAvailable:");
  std::uint64_t least = kibibytes ? *kibibytes * kKiB : std::numeric_limits<std::int64_t>::max();
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const bool version_2 = line.starts_with("0::");
    if (!version_2 && line.find(":memory:") == std::string::npos) continue;
    std::filesystem::path group = version_2 ? "/sys/fs/cgroup" : "/sys/fs/cgroup/memory";
    for (const auto& name : std::filesystem::path(line.substr(line.find(":/") + 1))) {
      group /= name.relative_path();
      least = std::min(least, room_in_group(group, version_2).value_or(least));
    }
  }
  return least;
}

}  // namespace stepwell::memory
