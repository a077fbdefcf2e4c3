#include "transport/sum/host_memory.h"

#include <fcntl.h>
#include <stepwell/text.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <utility>

#include "base/error.h"
#include "base/machine.h"
#include "base/page_buffer.h"

namespace stepwell {
namespace {

Error failed(std::string_view what) {
  const int cause = errno;
  return make_error(ErrorCode::kFailed, "cannot {}: {}", what, errno_text(cause));
}

// The path alone would mean another process's file in another pid namespace.
std::string ticket_for(const std::string& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) throw failed("see " + path);
  return fmt::format("{} {} {} {}", path, status.st_dev, status.st_ino, status.st_size);
}

}  // namespace

HostMemory HostMemory::make_private(std::size_t size) {
  HostMemory memory;
  memory.map(size);
  return memory;
}

HostMemory HostMemory::make_shared(std::size_t size) {
  // Growing a file past this limit raises SIGXFSZ, even a file in memory.
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < size) {
    throw make_error(ErrorCode::kFailed, "the limit on file size (ulimit -f) is below {}",
                     format_bytes(size));
  }
  HostMemory memory;
  memory.descriptor_ = Descriptor(memfd_create("stepwell-gradients", MFD_CLOEXEC));
  if (!memory.descriptor_ || ftruncate(memory.descriptor_.get(), static_cast<off_t>(size)) != 0) {
    throw failed("create shared memory");
  }
  memory.map(size);
  return memory;
}

HostMemory HostMemory::join(const std::string& ticket, std::size_t size) {
  const std::string path = ticket.substr(0, ticket.find(' '));
  if (ticket_for(path) != ticket) {
    throw make_error(ErrorCode::kFailed, "{} belongs to another process here", path);
  }
  HostMemory memory;
  memory.descriptor_ = Descriptor(open(path.c_str(), O_RDWR | O_CLOEXEC));
  if (!memory.descriptor_) throw failed("open " + path);
  memory.map(size);
  memory.stop_admitting();
  return memory;
}

void HostMemory::map(std::size_t size) {
  shared_ = descriptor_.get() >= 0;
  const int kind = shared_ ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS;
  void* start =
      mmap(nullptr, size, PROT_READ | PROT_WRITE, kind | MAP_NORESERVE, descriptor_.get(), 0);
  if (start == MAP_FAILED) {
    const int cause = errno;
    throw make_error(ErrorCode::kFailed,
                     "cannot map {} for gradients on {}: {}; raise the limit on address space "
                     "(ulimit -v), or use fewer lanes",
                     format_bytes(size), host_name(), errno_text(cause));
  }
  bytes_ = {static_cast<std::byte*>(start), size};
  madvise(start, size, MADV_HUGEPAGE);
  // A forked data loader has no use for gradients, and would keep them alive.
  madvise(start, size, MADV_DONTFORK);
}

HostMemory::~HostMemory() {
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
}

HostMemory::HostMemory(HostMemory&& other) noexcept { *this = std::move(other); }

HostMemory& HostMemory::operator=(HostMemory&& other) noexcept {
  std::swap(bytes_, other.bytes_);
  std::swap(descriptor_, other.descriptor_);
  std::swap(shared_, other.shared_);
  return *this;
}

std::string HostMemory::ticket() const {
  return ticket_for(fmt::format("/proc/{}/fd/{}", getpid(), descriptor_.get()));
}

void HostMemory::claim(MutableBytes pages) const {
  if (fault_in(pages)) return;
  throw make_error(ErrorCode::kFailed,
                   "{} has no room for {} more of gradients; give the job more memory, or use "
                   "the fast reduction, which needs one buffer",
                   host_name(), format_bytes(pages.size()));
}

void HostMemory::release(MutableBytes pages) const {
  madvise(pages.data(), pages.size(), shared_ ? MADV_REMOVE : MADV_DONTNEED);
}

}  // namespace stepwell
