#pragma once

#include <sys/types.h>

#include <set>
#include <vector>

namespace stepwell::launch {

// Makes this process the parent of whatever its children leave behind, in any group or session.
class Orphans {
 public:
  Orphans();

  // Kills every descendant, frozen ones too, and returns those that would not end. It spares each
  // Child that there is, with what is still below it.
  [[nodiscard]] std::vector<pid_t> kill_all() const;

 private:
  std::set<pid_t> inherited_;  // children from before `exec`, such as a shell's `>(tee log)`
};

}  // namespace stepwell::launch
