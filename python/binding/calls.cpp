#include "python/binding/calls.h"

#include <nanobind/stl/string.h>

#include <cstring>

namespace stepwell::python {
namespace {

constexpr std::chrono::milliseconds kLookEvery(20);

thread_local Call* current_call = nullptr;

nb::object from_errors(const char* name) {
  nb::object module;
  sleep_if_ended([&] { module = nb::module_::import_("stepwell._errors"); });
  return module.attr(name);
}

}  // namespace

Call::Call()
    : outer_(std::exchange(current_call, this)),
      next_look_(std::chrono::steady_clock::now() + kLookEvery) {}

Call::~Call() { current_call = outer_; }

bool Call::interrupted() {
  Call* const call = current_call;
  if (call == nullptr) return false;
  const auto now = std::chrono::steady_clock::now();
  if (!call->raised_ && now >= call->next_look_) {
    call->next_look_ = now + kLookEvery;
    const WithGil locked;
    if (PyErr_CheckSignals() != 0) call->raised_ = std::make_exception_ptr(nb::python_error());
  }
  return static_cast<bool>(call->raised_);
}

void Call::back(const std::function<void()>& work) {
  const WithGil locked;
  try {
    work();
  } catch (const nb::python_error& error) {
    // The library deals with its own kinds, as when it passes over a damaged checkpoint.
    if (current_call != nullptr && !error.matches(from_errors("Error"))) {
      current_call->raised_ = std::current_exception();
    }
    const nb::object described = call_python(from_errors("describe"), error.value());
    throw Error(static_cast<ErrorCode>(nb::cast<int>(described[0])),
                nb::cast<std::string>(described[1]));
  }
}

std::unique_lock<std::recursive_timed_mutex> Turns::take() {
  std::unique_lock turn(mutex_, std::try_to_lock);
  if (!turn && process_ != getpid()) {
    throw Error(ErrorCode::kInvalid,
                "this process was forked while a thread of its parent was using the object; open "
                "it again here with stepwell.open");
  }
  process_ = getpid();
  while (!turn && !turn.try_lock_for(kLookEvery)) {
    if (Call::interrupted()) throw Error(ErrorCode::kInterrupted, "interrupted");
  }
  return turn;
}

std::shared_ptr<nb::callable> share(nb::callable function) {
  return {new nb::callable(std::move(function)), [](nb::callable* held) {
            if (Py_IsInitialized() == 0) return;
            const WithGil locked;
            sleep_if_ended([&] { Py_DECREF(held->release().ptr()); });
            delete held;
          }};
}

void translate_errors() {
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*payload*/) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Error& error) {
      const nb::object raised =
          call_python(from_errors("from_code"), static_cast<int>(error.code()),
                      nb::bytes(error.what(), std::strlen(error.what())));
      PyErr_SetObject(raised.type().ptr(), raised.ptr());
    }
  });
}

}  // namespace stepwell::python
