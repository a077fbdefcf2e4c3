#include "transport/control/interfaces.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <memory>
#include <set>

#include "base/error.h"
#include "base/machine.h"
#include "base/words.h"

namespace stepwell {
namespace {

// Empty for an address that another host could not use as it stands.
std::string numeric_address(const sockaddr* address) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  if (address->sa_family == AF_INET) {
    const in_addr& ip = reinterpret_cast<const sockaddr_in*>(address)->sin_addr;
    inet_ntop(AF_INET, &ip, text.data(), text.size());
  } else if (address->sa_family == AF_INET6) {
    const in6_addr& ip = reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr;
    if (!IN6_IS_ADDR_LINKLOCAL(&ip)) inet_ntop(AF_INET6, &ip, text.data(), text.size());
  }
  return text.data();
}

}  // namespace

bool is_loopback(std::string_view address) {
  return address.starts_with("127.") || address == "::1";
}

bool is_ipv6(std::string_view address) { return address.find(':') != std::string_view::npos; }

std::vector<InterfaceAddress> interface_addresses() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) {
    const int cause = errno;
    throw make_error(ErrorCode::kFailed, "cannot list the network interfaces of {}: {}",
                     host_name(), errno_text(cause));
  }
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(first, freeifaddrs);
  std::vector<InterfaceAddress> all;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || (entry->ifa_flags & IFF_UP) == 0) continue;
    std::string address = numeric_address(entry->ifa_addr);
    if (!address.empty()) all.push_back({entry->ifa_name, std::move(address)});
  }
  return all;
}

std::vector<std::string> advertised_addresses(const std::vector<InterfaceAddress>& all,
                                              std::string_view wanted) {
  std::set<std::string> names;
  for (const std::string_view name : split(wanted, ",; \t\n\v\f\r")) names.insert(to_lower(name));
  std::vector<std::string> addresses;
  std::vector<std::string> choices;
  bool found = names.empty();
  for (const auto& [interface, address] : all) {
    choices.push_back(fmt::format("{} ({})", interface, address));
    const bool named = names.contains(to_lower(interface));
    found = found || named;
    const bool repeated = std::ranges::find(addresses, address) != addresses.end();
    if (!repeated && (named || names.empty() || is_loopback(address))) addresses.push_back(address);
  }
  if (!found) {
    throw invalid(
        "STEPWELL_INTERFACE is '{}', but {} has no such interface that is up and has an address; "
        "unset it, or name one of: {}",
        printable(wanted), host_name(), join(choices, ", "));
  }
  std::ranges::stable_sort(addresses, {}, [](const std::string& address) {
    return std::pair(is_loopback(address), is_ipv6(address));
  });
  return addresses;
}

}  // namespace stepwell
