#pragma once

#include <sys/types.h>

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/descriptor.h"

namespace stepwell {

// Our end of a child's output.
class Pipe {
 public:
  // Returns the end for the child.
  [[nodiscard]] Descriptor open();

  // All that is there now.
  [[nodiscard]] std::string read();
  [[nodiscard]] bool is_open() const { return descriptor() >= 0; }
  [[nodiscard]] int descriptor() const { return descriptor_.get(); }

 private:
  Descriptor descriptor_;
};

struct Invocation {
  std::vector<std::string> words;                    // no shell reads them
  std::map<std::string, std::string> environment{};  // added to ours
  std::set<std::string> without{};                   // variables of ours that it does not get
};

struct SpawnOptions {
  // Descriptors of ours; -1 gives it /dev/null.
  int input = -1;
  int output = -1;
  int errors = -1;
  pid_t group = 0;  // 0 for a new one
  bool close_other_files = false;
};

// Starts a program without fork(), which is not safe beside MPI or direct I/O. Returns its process
// id, or -1 with errno set.
[[nodiscard]] pid_t spawn(const Invocation& invocation, const SpawnOptions& options);

// Once `child` has ended: its exit status, or 128 plus the signal that killed it. `if_gone` is for
// a child that something else has collected.
[[nodiscard]] std::optional<int> collect_child(pid_t child, std::optional<int> if_gone = {});

}  // namespace stepwell
