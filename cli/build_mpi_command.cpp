#include <fmt/core.h>

#include "cli/commands.h"
#include "cli/output.h"
#include "tools/mpi_build.h"

namespace stepwell::cli {
namespace {

int build_mpi(const Arguments& arguments) {
  std::optional<std::filesystem::path> output;
  if (arguments.has("--output")) output = arguments.text("--output");
  const BuiltMpiModule built = build_mpi_module(arguments.text("--mpicc", "mpicc"), output);
  print_result(fmt::format("built {} for {}{}\n", built.file.string(), built.library,
                           output ? "; to use it, set STEPWELL_MPI to that path" : ""));
  return 0;
}

}  // namespace

Command build_mpi_command() {
  return {.name = "build-mpi",
          .summary = "Build the MPI module against this site's own MPI",
          .description =
              "It needs only the site's mpicc, and replaces the module of this installation.\n"
              "Without a module that suits the launcher, ranks use stepwell's own TCP links.",
          .parameters = {{Kind::kOption, "--mpicc", "The compiler (default: mpicc)", "PROGRAM"},
                         {Kind::kOption, "--output", "Another place, for STEPWELL_MPI to name",
                          "FILE"}},
          .examples = {"module load openmpi && stepwell build-mpi",
                       "stepwell build-mpi --mpicc /opt/mpich/bin/mpicc --output ~/mpich.so"},
          .run = build_mpi};
}

}  // namespace stepwell::cli
