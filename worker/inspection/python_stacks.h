#pragma once

#include "worker/inspection/training_thread.h"

namespace stepwell {

// How the Python package lets its process's stacks be read, in the text that faulthandler writes.
struct PythonStackSource {
  int channel = -1;  // a Python thread answers each message here, if it can get the GIL
  int signal = 0;    // makes faulthandler write them without the GIL,
  int file = -1;     // into this
};
void offer_python_stacks(PythonStackSource source);

struct PythonStacks {
  std::map<std::uint64_t, std::vector<StackFrame>> threads;  // by pthread_t; innermost first
  bool gil_is_held = false;
};

// Empty in a process without Python. It takes a second if some thread does not let go of the GIL.
[[nodiscard]] PythonStacks read_python_stacks();

}  // namespace stepwell
