#pragma once

#include "coordinator/messages.h"

// The counters of PyTorch's process groups, which it keeps in its flight recorders. They are read
// straight from its libraries, and so without the GIL.
namespace stepwell {

class FlightRecorder {
 public:
  enum class Backend { kGloo, kNccl };

  // Every method gives nothing if that part of PyTorch is not loaded, or has no such recorder.
  explicit FlightRecorder(Backend backend);

  [[nodiscard]] bool loaded() const { return dump_ != nullptr; }

  // It takes tens of milliseconds.
  [[nodiscard]] std::vector<to_master::Inspection::Counter> counters(std::int64_t unix_ms) const;

  // Whether some group has a collective unfinished; nothing if no group has had any. Quick.
  [[nodiscard]] std::optional<bool> busy() const;

 private:
  std::string (*dump_)(bool with_entries, bool only_active) = nullptr;
};

// From the JSON that a recorder dumps.
[[nodiscard]] std::vector<to_master::Inspection::Counter> read_counters(const std::string& dump,
                                                                        std::int64_t unix_ms);

}  // namespace stepwell
