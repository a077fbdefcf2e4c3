#pragma once

#include <map>

#include "storage/run/curves/history.h"
#include "tools/report/html.h"

namespace stepwell::report {

// A curve, thinned for drawing.
struct Series {
  // One point, or several neighbours.
  struct Stretch {
    double step = 0;
    double mean = 0;
    double low = 0;
    double high = 0;
  };

  Series(const Curve& curve, std::size_t most);

  std::string label;
  std::string colour;  // a class of the page's style
  std::vector<Stretch> stretches;
  bool thinned = false;
  std::vector<std::int64_t> not_finite;  // the first such step of each stretch
  double last = 0;
};

// "s0" to "s7", and then the grey "rest".
[[nodiscard]] std::string colour_of(std::size_t index);

// By title. Series that come first are drawn on top.
using Charts = std::map<std::string, std::vector<Series>>;

[[nodiscard]] Html draw_charts(const Charts& charts, const std::vector<std::int64_t>& restart_steps,
                               bool legends);

}  // namespace stepwell::report
