#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace stepwell::launch {

inline constexpr int kMaxRanks = 1'000'000;

struct Host {
  std::string name;
  int slots = 0;  // how many ranks it takes; 0 if unstated

  bool operator==(const Host&) const = default;
};

// Reads `name`, `name:2` and `name slots=2`, one a line or separated by commas. A name that is
// repeated gains a slot each time. Throws kInvalid, naming `source` and the line.
[[nodiscard]] std::vector<Host> parse_hosts(std::string_view text, const std::string& source);

[[nodiscard]] std::vector<Host> read_hostfile(const std::string& path);

// Expands Slurm's "2(x3),1". Empty if the text has another form.
[[nodiscard]] std::vector<int> parse_slurm_counts(std::string_view text);

[[nodiscard]] int total_slots(const std::vector<Host>& hosts);

// Whether two names are one host's, as "node07" and "Node07.cluster" are.
[[nodiscard]] bool same_host(std::string_view first, std::string_view second);

}  // namespace stepwell::launch
