#include "tools/doctor/findings.h"

#include <algorithm>

#include "base/error.h"

namespace stepwell {

bool Findings::check(const std::string& name, const std::function<std::string()>& test) {
  try {
    add(name, Outcome::kOk, test());
    return true;
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kInterrupted || error.code() == ErrorCode::kRankFailed) throw;
    fail(name, error);
    return false;
  }
}

void Findings::add(const std::string& name, Outcome outcome, std::string detail) {
  diagnosis.checks.push_back({name, outcome, std::move(detail)});
}

void Findings::fail(const std::string& name, const Error& error) {
  add(name, Outcome::kFailed, error.what());
  ErrorCode code = error.code();
  // These would say that a run is absent or damaged. Here, storage lost what it was just given.
  if (code == ErrorCode::kNotFound || code == ErrorCode::kDamaged) code = ErrorCode::kUnsupported;
  if (!diagnosis.failure || code == ErrorCode::kUnsupported) diagnosis.failure = code;
}

std::string format_rate(double bytes_per_second) {
  return format_bytes(static_cast<std::uint64_t>(bytes_per_second)) + "/s";
}

double median(std::vector<double> values) {
  STEPWELL_CHECK(!values.empty());
  std::ranges::sort(values);
  return values[values.size() / 2];
}

}  // namespace stepwell
