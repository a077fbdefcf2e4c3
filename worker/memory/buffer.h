#pragma once

#include <string>

#include "base/bytes.h"
#include "base/descriptor.h"

// Buffers are files in memory with no name, so they go with the last process that has them open.
namespace stepwell::memory {

[[nodiscard]] Descriptor make_buffer(std::uint64_t size);

// A ticket lets another process of this user and host open the buffer.
[[nodiscard]] std::string ticket_for(const Descriptor& buffer);
[[nodiscard]] Descriptor open_buffer(const std::string& ticket);

void write_buffer(const Descriptor& buffer, std::uint64_t offset, std::string_view bytes);
void read_buffer(const Descriptor& buffer, std::uint64_t offset, MutableBytes out);

class MappedBuffer {
 public:
  // The first `used` bytes get their memory at once.
  MappedBuffer(Descriptor buffer, std::uint64_t size, std::uint64_t used);
  ~MappedBuffer();
  MappedBuffer(const MappedBuffer&) = delete;
  MappedBuffer& operator=(const MappedBuffer&) = delete;

  [[nodiscard]] const Descriptor& descriptor() const { return buffer_; }
  [[nodiscard]] MutableBytes bytes() const { return bytes_; }

 private:
  Descriptor buffer_;
  MutableBytes bytes_;
};

// What this process can still take, by the host's memory and the limits of its control groups.
[[nodiscard]] std::uint64_t available_memory();

}  // namespace stepwell::memory
