#include "transport/networks.h"

#include <fstream>
#include <set>

#include "base/error.h"
#include "base/machine.h"
#include "base/text.h"

namespace stepwell {
namespace {

std::string first_line_of(const std::filesystem::path& file) {
  std::string line;
  std::getline(std::ifstream(file), line);
  return line;
}

// In Mbit/s, or not above 0 if unknown. What a bridge or a tunnel reports is made up.
int speed_of(const std::filesystem::path& interface) {
  std::error_code error;
  if (exists(interface / "bridge", error) || exists(interface / "tun_flags", error)) return 0;
  return whole_number(first_line_of(interface / "speed")).value_or(0);
}

std::vector<std::string> active_rdma_devices(const std::filesystem::path& folder) {
  std::set<std::string> names;
  std::error_code error;
  for (const auto& device : std::filesystem::directory_iterator(folder, error)) {
    for (const auto& port : std::filesystem::directory_iterator(device.path() / "ports", error)) {
      if (first_line_of(port.path() / "state").ends_with("ACTIVE")) {
        names.insert(device.path().filename());
      }
    }
  }
  return {names.begin(), names.end()};
}

}  // namespace

std::string describe_faster_network(const std::string& used,
                                    const std::vector<InterfaceAddress>& all,
                                    const std::filesystem::path& classes) {
  std::vector<std::string> findings;
  const int own = speed_of(classes / "net" / used);
  std::pair<int, std::string> best{own, used};
  for (const InterfaceAddress& other : all) {
    const int speed = speed_of(classes / "net" / other.interface);
    if (own > 0 && speed > best.first) best = {speed, other.interface};
  }
  if (best.first > own) {
    findings.push_back(fmt::format(
        "the sums go through {} ({:g} Gbit/s), though {} has {} ({:g} Gbit/s); if that joins all "
        "hosts, set STEPWELL_INTERFACE={}",
        used, own / 1e3, host_name(), best.second, best.first / 1e3, best.second));
  }
  if (const auto devices = active_rdma_devices(classes / "infiniband"); !devices.empty()) {
    findings.push_back(
        fmt::format("the sums go by TCP, though {} has InfiniBand or RoCE ({}); to use that, run "
                    "`stepwell build-mpi`, and start the ranks with the site's mpirun or srun",
                    host_name(), join(devices, ", ")));
  }
  return join(findings, ". Also, ");
}

}  // namespace stepwell
