#pragma once

#include <unistd.h>

#include <cerrno>
#include <utility>

namespace stepwell {

class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number) : number_(number) {}
  ~Descriptor() {
    // Callers look at errno after their descriptors have gone.
    const int before = errno;
    if (number_ >= 0) close(number_);
    errno = before;
  }
  Descriptor(Descriptor&& other) noexcept : number_(other.release()) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }

  // -1 if there is none, which poll skips.
  [[nodiscard]] int get() const { return number_; }
  [[nodiscard]] explicit operator bool() const { return number_ >= 0; }
  [[nodiscard]] int release() { return std::exchange(number_, -1); }

 private:
  int number_ = -1;
};

}  // namespace stepwell
