#include "tools/report/axis.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace stepwell::report {
namespace {

// The least of 1, 2 and 5 times a power of ten that is at least `rough`.
double round_spacing(double rough) {
  const double power = std::pow(10, std::floor(std::log10(rough)));
  for (const double factor : {1, 2, 5}) {
    if (factor * power >= rough) return factor * power;
  }
  return 10 * power;
}

std::string tick_label(double value, double spacing) {
  if (value == 0) return "0";
  if (spacing >= 1e5 && std::abs(value) < 1e9 && std::abs(value) >= 1e6) {
    return fmt::format("{:g}M", value / 1e6);
  }
  if (spacing >= 1e3 && std::abs(value) < 1e6) return fmt::format("{:g}k", value / 1e3);
  return fmt::format("{:.7g}", value);
}

}  // namespace

Axis::Axis(Kind kind, double low, double high, double first, double last)
    : kind_(kind),
      low_(kind == Kind::kLogarithmic ? std::log10(low) : low),
      high_(kind == Kind::kLogarithmic ? std::log10(high) : high),
      first_(first),
      last_(last) {
  if (high_ > low_) return;
  const double room = std::max(std::abs(low_) / 10, kind == Kind::kWhole || low_ == 0 ? 1.0 : 0.0);
  high_ = low_ + room;
  if (kind != Kind::kWhole) low_ -= room;
}

double Axis::operator()(double value) const {
  if (kind_ == Kind::kLogarithmic) value = std::log10(value);
  return first_ + ((last_ - first_) * (value - low_) / (high_ - low_));
}

std::vector<Axis::Tick> Axis::ticks(int most) const {
  std::vector<Tick> all;
  if (kind_ == Kind::kLogarithmic && high_ - low_ < 2.5) {
    for (int decade = 0; decade < 4; ++decade) {
      for (const double factor : {1, 2, 5}) {
        const double at = std::floor(low_) + decade + std::log10(factor);
        const double value = std::pow(10, at);
        if (at >= low_ && at <= high_) all.push_back({(*this)(value), tick_label(value, value)});
      }
    }
    return all;
  }
  double spacing = round_spacing((high_ - low_) / most);
  if (kind_ != Kind::kLinear) spacing = std::max(spacing, 1.0);
  for (int i = 0; i <= most; ++i) {
    const double at = (std::ceil(low_ / spacing) + i) * spacing;
    if (at > high_ + (spacing / 1e6)) break;
    const double value = kind_ == Kind::kLogarithmic ? std::pow(10, at) : at;
    all.push_back(
        {(*this)(value), tick_label(value, kind_ == Kind::kLogarithmic ? value : spacing)});
  }
  return all;
}

}  // namespace stepwell::report
