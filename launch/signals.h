#pragma once

#include <stepwell/text.h>

#include <optional>
#include <vector>

#include "base/descriptor.h"

namespace stepwell::launch {

// Turns signals into input, for the rest of the process's life. Make it before any thread.
class Signals {
 public:
  // Catches INT, TERM, HUP (except under nohup) and `more`.
  explicit Signals(const std::vector<int>& more = {});

  // The next signal that has arrived.
  [[nodiscard]] std::optional<int> take() const;

  // Can be read when a signal has arrived or a child has ended.
  [[nodiscard]] int descriptor() const { return descriptor_.get(); }

  // Returns then, or when `limit` has passed.
  void wait(Duration limit) const;

 private:
  Descriptor descriptor_;
};

}  // namespace stepwell::launch
