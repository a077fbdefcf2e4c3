#include "transport/mpi/module.h"

#include <dlfcn.h>

#include <algorithm>
#include <filesystem>

#include "base/error.h"
#include "base/machine.h"
#include "base/module_file.h"
#include "base/text.h"

namespace stepwell {

MpiModule MpiModule::find() {
  if (const auto chosen = environment_variable("STEPWELL_MPI")) {
    if (*chosen == "off") throw Error(ErrorCode::kUnsupported, "STEPWELL_MPI is off");
    if (access(chosen->c_str(), R_OK) == 0) return MpiModule(std::filesystem::absolute(*chosen));
    throw invalid("STEPWELL_MPI is '{}', but {} has no such file; name a module, or say off",
                  printable(*chosen), host_name());
  }
  const auto [path, absence] = find_module_file(kMpiModuleName);
  if (!path.empty()) return MpiModule(path);
  throw make_error(ErrorCode::kUnsupported, "{} has {}", host_name(), absence);
}

MpiModule::MpiModule(std::string path) : path_(std::move(path)) {
  void* module = dlopen(path_.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (module == nullptr) {
    throw make_error(ErrorCode::kUnsupported, "{} cannot load the MPI module: {}", host_name(),
                     dlerror());
  }
  handle_.reset(module, dlclose);
  const auto module_version =
      reinterpret_cast<decltype(&stepwell_mpi_version)>(dlsym(module, "stepwell_mpi_version"));
  const auto functions =
      reinterpret_cast<decltype(&stepwell_mpi_functions)>(dlsym(module, "stepwell_mpi_functions"));
  if (module_version == nullptr || functions == nullptr ||
      module_version() != std::string_view(version())) {
    throw make_error(ErrorCode::kUnsupported, "{} on {} belongs to another stepwell than {}", path_,
                     host_name(), version());
  }
  api_ = functions();
}

// The rest tells where and when the library was built, which may differ from host to host.
std::string MpiModule::name() const {
  const std::string text = api_->library_version().text;
  std::string name = replaced(text.substr(0, text.find_first_of(",\n")), "Version:", "");
  std::ranges::replace(name, '\t', ' ');
  while (name.find("  ") != std::string::npos) name = replaced(name, "  ", " ");
  return name;
}

std::string MpiModule::family() const {
  const int major = api_->open_mpi_major;
  return major > 0 ? fmt::format("Open MPI {}", major) : "MPICH or its kin";
}

bool MpiModule::suits(Launcher::Protocol protocol) const {
  using Protocol = Launcher::Protocol;
  if (protocol == Protocol::kNone) return false;
  if (api_->open_mpi_major == 0) {
    // Intel's loads the library that this variable names.
    return protocol == Protocol::kPmi || dlsym(handle_.get(), "PMIx_Get_version") != nullptr ||
           (protocol == Protocol::kPmix && environment_variable("I_MPI_PMI_LIBRARY"));
  }
  // The libraries of Open MPI 3 to 5 have one name, so the headers do not tell which is loaded.
  if (protocol == Protocol::kPrrte) {
    return !name().starts_with("Open MPI v4.") && !name().starts_with("Open MPI v3.");
  }
  return protocol != Protocol::kPmi;
}

const MpiApi& MpiModule::keep() const {
  // Global, since Open MPI's own plug-ins look for its symbols there.
  STEPWELL_CHECK(dlopen(path_.c_str(), RTLD_NOW | RTLD_GLOBAL) != nullptr);
  return *api_;
}

}  // namespace stepwell
