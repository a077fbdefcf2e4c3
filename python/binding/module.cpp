#include <nanobind/ndarray.h>
#include <stepwell/logging.h>

#include <atomic>
#include <csignal>
#include <numeric>

#include "base/hash.h"
#include "base/logger.h"
#include "base/quantities.h"
#include "base/random.h"
#include "python/binding/calls.h"
#include "python/binding/values.h"
#include "transport/control/interfaces.h"
#include "transport/launch_calls.h"
#include "worker/inspection/python_stacks.h"
#include "worker/launcher.h"

namespace stepwell::python {
namespace {

std::atomic<pid_t> trainer_process{0};

void on_signal_in_worker(int signal, siginfo_t* info, void* /*context*/) {
  if (signal == SIGTERM && info->si_pid == trainer_process) _exit(0);
}

// Launchers signal whole process groups, and the trainer needs its workers until it has saved.
// Only C can see who sent a signal.
void obey_only(pid_t trainer, const std::vector<int>& signals) {
  trainer_process = trainer;
  struct sigaction action{};
  action.sa_sigaction = on_signal_in_worker;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  for (const int signal : signals) sigaction(signal, &action, nullptr);
}

void bind_signals(nb::module_& module) {
  using Signals = Handle<std::unique_ptr<StopSignals>>;
  nb::class_<Signals>(module, "StopSignals")
      .def("__init__",
           [](Signals* self, const std::vector<int>& signals) {
             new (self) Signals(std::make_unique<StopSignals>(signals), "");
           })
      .def("close", &Signals::close);
  module.def("parse_signal", &parse_signal);
  module.def("obey_only", &obey_only);
  module.def("stand_by", [] { Call::run([] { stand_by(); }); });
}

// The order of an epoch's samples, as 32-bit numbers. The built-in model has the same.
nb::bytes epoch_order(std::uint32_t count, std::uint64_t seed, std::uint64_t epoch) {
  std::vector<std::uint32_t> samples(count);
  std::iota(samples.begin(), samples.end(), 0U);
  Random(seed, Random::Use::kShuffle, epoch).shuffle(samples);
  return nb::bytes(samples.data(), std::span(samples).size_bytes());
}

// A DLPack view of memory that stepwell owns.
auto floats_at(std::uintptr_t address, std::size_t count, int gpu) {
  return nb::ndarray<nb::pytorch, float>(
      pointer_to(address), {count}, nb::handle(), {}, nb::dtype<float>(),
      gpu < 0 ? nb::device::cpu::value : nb::device::cuda::value, std::max(gpu, 0));
}

void bind_all(nb::module_& module) {
  // Runs and groups may rightly be alive when the interpreter ends.
  nb::set_leak_warnings(false);
  translate_errors();
  bind_running(module);
  bind_reading(module);
  bind_signals(module);
  module.def("epoch_order", &epoch_order);
  module.def("floats_at", &floats_at, nb::rv_policy::reference);
  module.def("offer_python_stacks", [](int channel, int signal, int file) {
    offer_python_stacks({channel, signal, file});
  });
  module.def("hash_at", [](std::uintptr_t address, std::size_t size) {
    return hash_bytes({static_cast<const std::byte*>(pointer_to(address)), size}).low;
  });
  module.def("version", &version);
  module.def("parse_bytes", &parse_bytes);
  module.def("parse_duration", [](std::string_view text) { return parse_duration(text).count(); });
  nb::class_<Length>(module, "Length")
      .def_ro("epochs", &Length::epochs)
      .def_prop_ro("nanoseconds", [](const Length& length) { return length.time.count(); })
      .def("in_steps", &Length::in_steps);
  module.def("parse_length", &parse_length);
  module.def("exit_status", [](int code) { return exit_status(static_cast<ErrorCode>(code)); });
  module.def("warn", [](std::string_view text) { Logger().write(LogLevel::kWarning, text); });
  module.def("tell_launch_of_refusal", [](std::string_view text) {
    LaunchEvents({}).failed({ErrorCode::kInvalid, std::string(text)}, {});
  });
  module.def("interfaces", [] {
    nb::list names;
    for (const InterfaceAddress& it : interface_addresses())
      names.append(nb::make_tuple(it.interface.c_str(), it.address.c_str()));
    return names;
  });
}

}  // namespace
}  // namespace stepwell::python

NB_MODULE(_core, module) { stepwell::python::bind_all(module); }
