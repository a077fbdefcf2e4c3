#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace stepwell {

struct BuiltMpiModule {
  std::filesystem::path file;
  std::string library;  // such as "MPICH 4.2.1"
};

// Compiles the MPI module with a site's `mpicc`, and puts it at `output`, or where this program and
// the library beside it look for it. A module that cannot be loaded replaces nothing.
[[nodiscard]] BuiltMpiModule build_mpi_module(const std::string& mpicc,
                                              const std::optional<std::filesystem::path>& output);

}  // namespace stepwell
