#include "python/binding/gil.h"

#include <stepwell/error.h>
#include <unistd.h>

#include <exception>
#include <utility>

namespace stepwell::python {
namespace {

// PyGILState_Ensure would look for it in tables that the interpreter frees as it ends.
thread_local PyThreadState* released_thread = nullptr;

void release_gil() { released_thread = PyEval_SaveThread(); }

void take_gil_back() {
  sleep_if_ended([] { PyEval_RestoreThread(std::exchange(released_thread, nullptr)); });
}

}  // namespace

// Inlined into a destructor, it could lose its cleanup.
[[gnu::noinline]] void sleep_if_ended(const std::function<void()>& work) {
  // Not a catch clause, which aborts if another exception is being handled.
  struct Barrier {
    int exceptions = std::uncaught_exceptions();
    bool returned = false;

    ~Barrier() {
      while (!returned && std::uncaught_exceptions() == exceptions) pause();
    }
  } barrier;
  work();
  barrier.returned = true;
}

WithoutGil::WithoutGil() { release_gil(); }

WithoutGil::~WithoutGil() { take_gil_back(); }

WithGil::WithGil() : was_released_(released_thread != nullptr) {
  if (was_released_) {
    take_gil_back();
    return;
  }
  if (Py_IsInitialized() == 0) throw Error(ErrorCode::kInterrupted, "Python is exiting");
  sleep_if_ended([this] { state_ = PyGILState_Ensure(); });
}

WithGil::~WithGil() {
  if (was_released_) {
    release_gil();
  } else {
    PyGILState_Release(state_);
  }
}

}  // namespace stepwell::python
