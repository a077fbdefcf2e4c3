#pragma once

#include <nanobind/nanobind.h>
#include <stepwell/error.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>

#include "python/binding/gil.h"

// How Python calls stepwell and is called back: without the GIL, and with Ctrl-C noticed.
namespace stepwell::python {

// One call into the library, on the thread that makes it.
class Call {
 public:
  // Runs `work` without the GIL. A Python exception that cut it short comes out as it was raised.
  template <typename Work>
  static auto run(Work work) {
    Call call;
    try {
      const WithoutGil unlocked;
      if constexpr (std::is_void_v<decltype(work())>) {
        work();
        call.rethrow();
      } else {
        auto result = work();
        call.rethrow();
        return result;
      }
    } catch (const Error&) {
      call.rethrow();
      throw;
    }
  }

  // For the library's `interrupted` options. It runs Python's signal handlers, and is false on a
  // thread that is in no call.
  static bool interrupted();

  // Runs `work` with the GIL, from inside the library, which gets its exception as an Error.
  static void back(const std::function<void()>& work);

  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

 private:
  Call();
  ~Call();

  void rethrow() const {
    if (raised_) std::rethrow_exception(raised_);
  }

  Call* outer_;
  std::chrono::steady_clock::time_point next_look_;
  std::exception_ptr raised_;
};

// Lets one thread at a time call a library object.
class Turns {
 public:
  // Waits, unless Ctrl-C is pressed or the thread whose turn it is was lost in a fork.
  [[nodiscard]] std::unique_lock<std::recursive_timed_mutex> take();

 private:
  std::recursive_timed_mutex mutex_;
  std::atomic<pid_t> process_ = getpid();
};

// Owns a library object that Python can close early, even while another thread is using it.
template <typename T>
class Handle {
 public:
  // With `when_forked`, a forked child cannot use the object.
  Handle(T value, const char* when_closed, const char* when_forked = nullptr)
      : value_(new T(std::move(value)), Destroy{}),
        when_closed_(when_closed),
        when_forked_(when_forked) {}

  // For what only reads memory, which a forked child has too.
  [[nodiscard]] std::shared_ptr<T> peek() const {
    if (!value_) throw Error(ErrorCode::kInvalid, when_closed_);
    return value_;
  }

  [[nodiscard]] std::shared_ptr<T> get() const {
    if (when_forked_ != nullptr && getpid() != process_) {
      throw Error(ErrorCode::kInvalid, when_forked_);
    }
    return peek();
  }

  template <typename Work>
  [[nodiscard]] auto call(Work work) const {
    const std::shared_ptr<T> value = get();
    return Call::run([&] {
      const auto turn = turns_->take();
      return work(*value);
    });
  }

  void close() { std::exchange(value_, nullptr).reset(); }

 private:
  struct Destroy {
    pid_t owner = getpid();

    void operator()(T* value) const {
      // A forked child has none of the object's threads, and must not end its parent's claims.
      if (getpid() != owner) return;
      const WithoutGil unlocked;
      delete value;
    }
  };

  std::shared_ptr<T> value_;
  std::unique_ptr<Turns> turns_ = std::make_unique<Turns>();
  pid_t process_ = getpid();
  const char* when_closed_;
  const char* when_forked_;
};

// A Python function that the library may copy and destroy without the GIL.
[[nodiscard]] std::shared_ptr<nb::callable> share(nb::callable function);

// Turns Error into the classes of stepwell._errors.
void translate_errors();

}  // namespace stepwell::python
