#pragma once

#include <memory>
#include <string>

#include "transport/meeting/launcher.h"
#include "transport/mpi/api.h"

namespace stepwell {

inline constexpr const char* kMpiModuleName = "libstepwell_mpi.so";

// libstepwell_mpi.so, loaded so that it can go again without a trace: the program may have another
// MPI of its own. Loading it does not start MPI.
class MpiModule {
 public:
  // The one in STEPWELL_MPI, or else the installation's. Throws kUnsupported, saying why, if there
  // is none that can be loaded.
  [[nodiscard]] static MpiModule find();
  explicit MpiModule(std::string path);

  // Such as "Open MPI v4.1.4".
  [[nodiscard]] std::string name() const;

  // Whether its ranks would find each other. Otherwise each is alone, or MPI ends the process.
  [[nodiscard]] bool suits(Launcher::Protocol protocol) const;

  // "Open MPI 4" or "MPICH or its kin". Unlike `name`, it is safe beside another MPI.
  [[nodiscard]] std::string family() const;

  // From now on it stays loaded, and its symbols are everyone's.
  [[nodiscard]] const MpiApi& keep() const;

 private:
  std::string path_;
  std::shared_ptr<void> handle_;
  const MpiApi* api_ = nullptr;
};

}  // namespace stepwell
