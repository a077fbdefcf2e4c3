#pragma once

#include <nanobind/nanobind.h>

#include <functional>

// Once the interpreter is ending, it ends every other thread that asks for the GIL by unwinding its
// stack, which aborts the process in C++ frames. With these, such a thread sleeps until the exit.
namespace stepwell::python {

namespace nb = nanobind;

// For all that may ask for the GIL, as any Python code does. `work` must own no Python object.
void sleep_if_ended(const std::function<void()>& work);

template <typename... Arguments>
nb::object call_python(nb::handle function, const Arguments&... arguments) {
  nb::object result;
  sleep_if_ended([&] { result = function(arguments...); });
  return result;
}

class WithoutGil {
 public:
  WithoutGil();
  ~WithoutGil();
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
};

// On a thread of Python's or of the library's.
class WithGil {
 public:
  WithGil();
  ~WithGil();
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;

 private:
  bool was_released_;
  PyGILState_STATE state_{};
};

}  // namespace stepwell::python
