#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <stepwell/run.h>

// The plain tuples and dicts that cross the boundary; stepwell/_core.pyi spells them out.
namespace stepwell::python {

namespace nb = nanobind;

[[nodiscard]] std::string text_of(nb::handle bytes);
[[nodiscard]] nb::bytes bytes_of(std::string_view text);
[[nodiscard]] Duration duration_of(nb::handle nanoseconds);
[[nodiscard]] DType dtype_of(nb::handle name);
[[nodiscard]] Device device_of(int gpu);
[[nodiscard]] void* pointer_to(std::uintptr_t address);

[[nodiscard]] RunOptions run_options_of(const nb::dict& options);

[[nodiscard]] TensorView view_of(nb::handle row);
[[nodiscard]] TrackOptions track_options_of(nb::handle row);
[[nodiscard]] std::vector<TensorTarget> targets_of(const nb::list& rows, int rank);

[[nodiscard]] nb::list to_python(const std::vector<TensorInfo>& tensors);
[[nodiscard]] nb::dict to_python(const CheckpointInfo& info);

void bind_running(nb::module_& module);
void bind_reading(nb::module_& module);

}  // namespace stepwell::python
