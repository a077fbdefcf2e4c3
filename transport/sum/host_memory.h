#pragma once

#include <string>

#include "base/bytes.h"
#include "base/descriptor.h"

namespace stepwell {

// Zeroed pages that take up room only once claimed. Shared ones have no name in any file system,
// so /dev/shm's size does not limit them and a killed job leaves nothing behind.
class HostMemory {
 public:
  // All three throw kFailed.
  [[nodiscard]] static HostMemory make_private(std::size_t size);
  [[nodiscard]] static HostMemory make_shared(std::size_t size);
  [[nodiscard]] static HostMemory join(const std::string& ticket, std::size_t size);

  HostMemory() = default;
  ~HostMemory();
  HostMemory(HostMemory&& other) noexcept;
  HostMemory& operator=(HostMemory&& other) noexcept;

  // Lets this user's other processes on the host `join`, until `stop_admitting`.
  [[nodiscard]] std::string ticket() const;
  void stop_admitting() { descriptor_ = {}; }

  [[nodiscard]] MutableBytes bytes() const { return bytes_; }

  // Both take whole pages. `claim` throws where touching the pages would raise SIGBUS.
  void claim(MutableBytes pages) const;
  void release(MutableBytes pages) const;

 private:
  void map(std::size_t size);

  MutableBytes bytes_;
  Descriptor descriptor_;
  bool shared_ = false;
};

}  // namespace stepwell
