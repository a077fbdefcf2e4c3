#include "tools/report/chart.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <ranges>
#include <span>
#include <utility>

#include "tools/report/axis.h"

namespace stepwell::report {
namespace {

constexpr double kChartHeight = 176;
constexpr double kChartLeft = 46;
constexpr double kChartTop = 10;
constexpr double kChartBottom = kChartHeight - 22;
constexpr std::size_t kMostCharts = 200;
constexpr std::size_t kMostDots = 40;

struct Range {
  double low = std::numeric_limits<double>::infinity();
  double high = -std::numeric_limits<double>::infinity();

  void include(double value) {
    low = std::min(low, value);
    high = std::max(high, value);
  }
};

Html draw_series(const Series& series, const Axis& x, const Axis& y, bool with_band) {
  Html line;
  Html band;
  Html marks;
  const bool dots =
      !series.thinned && series.stretches.size() <= (series.colour == "rest" ? 1 : kMostDots);
  for (const Series::Stretch& at : series.stretches) {
    line += Html("{},{} ", x(at.step), y(at.mean));
    if (!dots) continue;
    marks +=
        Html("<circle class='dot' cx='{}' cy='{}' r='2.6'><title>{}</title></circle>", x(at.step),
             y(at.mean), fmt::format("{}: {:.6g} at step {:.0f}", series.label, at.mean, at.step));
  }
  if (series.thinned && with_band) {
    Html edge;
    for (const auto& at : series.stretches) edge += Html("{},{} ", x(at.step), y(at.high));
    for (const auto& at : std::views::reverse(series.stretches)) {
      edge += Html("{},{} ", x(at.step), y(at.low));
    }
    band = Html("<polygon class='band' points='{}'/>", edge);
  }
  for (const std::int64_t step : series.not_finite) {
    marks += Html(
        "<path class='cross' d='M{} {}v6'><title>{}: NaN or infinite at step {}</title></path>",
        x(static_cast<double>(step)), kChartTop, series.label, step);
  }
  return Html(
      "<g class='{}'>{}<polyline class='line' points='{}'><title>{}</title></polyline>{}</g>\n",
      series.colour, band, line, series.label, marks);
}

Html draw_grid(const Axis& x, const Axis& y, double right) {
  Html grid("<path class='grid' d='M{} {}H{}'/>", kChartLeft, kChartBottom, right);
  for (const Axis::Tick& tick : y.ticks(6)) {
    grid += Html("<path class='grid' d='M{} {}H{}'/><text class='end' x='{}' y='{}'>{}</text>",
                 kChartLeft, tick.pixel, right, kChartLeft - 5, tick.pixel + 4, tick.label);
  }
  for (const Axis::Tick& tick : x.ticks(static_cast<int>(right / 55))) {
    grid += Html("<path class='grid' d='M{} {}v4'/><text class='middle' x='{}' y='{}'>{}</text>",
                 tick.pixel, kChartBottom, tick.pixel, kChartBottom + 17, tick.label);
  }
  return grid;
}

Html chart(std::string_view title, const std::vector<Series>& all,
           const std::vector<std::int64_t>& restart_steps, bool legend, double width) {
  const double right = width - 14;
  const bool bands = all.size() <= 3;
  Range steps{.low = 0, .high = 0};
  Range values;
  Html keys;
  for (const Series& series : all) {
    for (const Series::Stretch& at : series.stretches) {
      steps.include(at.step);
      values.include(bands ? at.low : at.mean);
      values.include(bands ? at.high : at.mean);
    }
    for (const std::int64_t step : series.not_finite) steps.include(static_cast<double>(step));
    if (!legend) continue;
    keys += Html("<span class='{}'><i>●</i> {} {}</span>", series.colour, series.label,
                 std::abs(series.last) >= 1e4 && std::abs(series.last) < 1e9
                     ? fmt::format("{:.0f}", series.last)
                     : fmt::format("{:.4g}", series.last));
  }
  if (values.low > values.high) values = {0, 1};
  // A loss falls fast at first, which would flatten all the rest.
  const double widest_linear = title.find("loss") != std::string_view::npos ? 5 : 200;
  const bool logarithmic = values.low > 0 && values.high / values.low > widest_linear;
  const Axis x(Axis::Kind::kWhole, 0, steps.high, kChartLeft, right);
  const Axis y(logarithmic ? Axis::Kind::kLogarithmic : Axis::Kind::kLinear, values.low,
               values.high, kChartBottom - 6, kChartTop);

  Html drawing = draw_grid(x, y, right);
  for (const std::int64_t step : restart_steps) {
    if (static_cast<double>(step) > steps.high) continue;
    drawing += Html("<path class='restart' d='M{} {}V{}'><title>resumed at step {}</title></path>",
                    x(static_cast<double>(step)), kChartTop, kChartBottom, step);
  }
  for (const Series& series : std::views::reverse(all)) drawing += draw_series(series, x, y, bands);
  return Html(
      "<div class='card'><h3>{} <small>{}</small></h3><div class='legend'>{}</div>"
      "<svg viewBox='0 0 {} {}' role='img' aria-label='{} by step'>{}</svg></div>\n",
      title, logarithmic ? "log scale" : "", keys, width, kChartHeight, title, drawing);
}

}  // namespace

Series::Series(const Curve& curve, std::size_t most) : thinned(curve.points.size() > most) {
  const std::size_t count = curve.points.size();
  const std::size_t group = (count + most - 1) / most;
  for (std::size_t first = 0; first < count; first += group) {
    Range range;
    Stretch sum;
    double finite = 0;
    bool marked = false;
    for (const Curve::Point& point :
         std::span(curve.points).subspan(first, std::min(group, count - first))) {
      last = point.value;
      if (!std::isfinite(point.value)) {
        if (!std::exchange(marked, true)) not_finite.push_back(point.step);
        continue;
      }
      range.include(point.value);
      sum.step += static_cast<double>(point.step);
      sum.mean += point.value;
      ++finite;
    }
    if (finite > 0)
      stretches.push_back({sum.step / finite, sum.mean / finite, range.low, range.high});
  }
}

std::string colour_of(std::size_t index) { return index < 8 ? fmt::format("s{}", index) : "rest"; }

Html draw_charts(const Charts& charts, const std::vector<std::int64_t>& restart_steps,
                 bool legends) {
  if (charts.empty()) return Html("<p class='soft'>Nothing has been logged or scored.</p>\n");
  const bool in_pairs = charts.size() <= 4 && charts.size() != 3;
  Html cards;
  for (const auto& [title, series] : charts | std::views::take(kMostCharts)) {
    cards += chart(title, series, restart_steps, legends, in_pairs ? 540 : 346);
  }
  Html all("<div class='charts {}'>{}</div>\n", in_pairs ? "pairs" : "", cards);
  if (charts.size() > kMostCharts) {
    all += Html("<p class='soft'>These are the first {} of {}; TensorBoard has all.</p>\n",
                kMostCharts, charts.size());
  }
  return all;
}

}  // namespace stepwell::report
