#include "tools/mpi_build.h"

#include <algorithm>
#include <fstream>

#include "base/env.h"
#include "base/error.h"
#include "base/machine.h"
#include "base/module_file.h"
#include "base/temporary_folder.h"
#include "launch/supervisor.h"
#include "transport/mpi/module.h"

namespace stepwell {
namespace {

namespace fs = std::filesystem;

constexpr const char* kModuleSource =
#include <tools/mpi_module_source.inc>
    ;

fs::path usual_place() {
  if (const ModuleFile found = find_module_file(kMpiModuleName); !found.path.empty()) {
    return found.path;
  }
  const fs::path beside = fs::read_symlink("/proc/self/exe").parent_path();
  return (beside.filename() == "bin" ? beside.parent_path() / "lib/stepwell" : beside) /
         kMpiModuleName;
}

// Not every mpicc records where its library is, and a job may start without `module load`.
std::vector<std::string> library_paths(const std::string& mpicc) {
  const fs::path prefix = fs::canonical(launch::path_of_program(mpicc)).parent_path().parent_path();
  std::vector<std::string> options;
  for (const char* folder : {"lib", "lib64", "lib/release"}) {
    if (!fs::exists(prefix / folder / "libmpi.so")) continue;
    options.insert(options.end(), {"-Xlinker", "-rpath", "-Xlinker", prefix / folder});
  }
  return options;
}

}  // namespace

BuiltMpiModule build_mpi_module(const std::string& mpicc, const std::optional<fs::path>& output) {
  if (launch::path_of_program(mpicc).empty()) {
    throw invalid("there is no program '{}'; `module load` the site's MPI, or name it in --mpicc",
                  printable(mpicc));
  }
  fs::path file = output ? fs::absolute(*output) : usual_place();
  std::error_code error;
  if (fs::is_directory(file, error)) file /= kMpiModuleName;
  fs::create_directories(file.parent_path(), error);
  // Beside its place, as running jobs must keep the old file, and TMPDIR may not allow loading.
  const std::string draft = fmt::format("{}.{}", file.string(), Env::system().random_hex(8));
  if (access(file.parent_path().c_str(), W_OK) != 0) {
    throw invalid("cannot write to {}: {}; name another file in --output, and then in STEPWELL_MPI",
                  file.parent_path().string(), errno_text(errno));
  }

  const TemporaryFolder folder("the source of the MPI module");
  const fs::path source = folder.path() / "module.c";
  if (!(std::ofstream(source) << kModuleSource << std::flush)) folder.refuse(source, errno);
  std::vector<std::string> words{
      mpicc,     "-std=gnu11", "-O2",
      "-shared", "-fPIC",      fmt::format("-DSTEPWELL_VERSION=\"{}\"", version()),
      source,    "-o",         draft};
  std::ranges::move(library_paths(mpicc), std::back_inserter(words));
  try {
    (void)launch::capture_output(words, std::chrono::minutes(5));
    const std::string library = MpiModule(draft).name();
    fs::rename(draft, file);
    return {file, library};
  } catch (...) {
    fs::remove(draft, error);
    throw;
  }
}

}  // namespace stepwell
