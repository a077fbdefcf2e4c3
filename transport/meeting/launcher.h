#pragma once

#include <functional>
#include <optional>
#include <string>

namespace stepwell {

// What the program that started this process says about it.
struct Launcher {
  // What it offers an MPI library. ORTE is the mpirun of Open MPI 4, and PRRTE that of 5.
  enum class Protocol { kNone, kOrte, kPrrte, kPmix, kPmi };

  std::string name;  // for messages, such as "srun"
  Protocol protocol = Protocol::kNone;
  int rank = 0;
  std::optional<int> size;
  bool one_host = false;  // false if it does not say
  // The same on all ranks, and on no other job that is running. Empty if there is no such thing.
  std::string job;
  bool by_address = false;  // all that the ranks have in common is MASTER_ADDR
};

using Variables = std::function<std::optional<std::string>(const char* name)>;

// Nothing if this process is alone. Throws kInvalid for variables that make no sense.
[[nodiscard]] std::optional<Launcher> find_launcher(const Variables& variables);

// For a process that is alone: a warning if the variables speak of other ranks but one is missing.
[[nodiscard]] std::optional<std::string> describe_missing_variable(const Variables& variables);

}  // namespace stepwell
