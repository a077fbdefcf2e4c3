#pragma once

#include <string>
#include <vector>

namespace stepwell::report {

// Maps values from `low` to `high` onto pixels from `first` to `last`.
class Axis {
 public:
  enum class Kind { kLinear, kWhole, kLogarithmic };

  struct Tick {
    double pixel = 0;
    std::string label;
  };

  Axis(Kind kind, double low, double high, double first, double last);

  [[nodiscard]] double operator()(double value) const;

  // At round values, and no more than about `most`.
  [[nodiscard]] std::vector<Tick> ticks(int most) const;

 private:
  Kind kind_;
  double low_;  // these two are exponents on a logarithmic axis
  double high_;
  double first_;
  double last_;
};

}  // namespace stepwell::report
