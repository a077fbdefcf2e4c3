#pragma once

#include <functional>
#include <string>

#include "tools/doctor/doctor.h"

namespace stepwell {

// Builds a Checkup, one check at a time.
class Findings {
 public:
  using Outcome = Checkup::Check::Outcome;

  // Runs `test`, which returns what it saw or throws why the check fails. True if it passed.
  // kInterrupted and kRankFailed pass through.
  bool check(const std::string& name, const std::function<std::string()>& test);

  void add(const std::string& name, Outcome outcome, std::string detail);
  void fail(const std::string& name, const Error& error);
  void measure(const std::string& name, double value) { diagnosis.measured[name] = value; }

  Checkup diagnosis;
};

// "1.2 GiB/s".
[[nodiscard]] std::string format_rate(double bytes_per_second);

[[nodiscard]] double median(std::vector<double> values);

}  // namespace stepwell
