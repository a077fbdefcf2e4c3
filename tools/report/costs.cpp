#include "tools/report/costs.h"

#include <algorithm>
#include <array>
#include <span>

#include "tools/report/figures.h"

namespace stepwell::report {
namespace {

constexpr std::size_t kMostHostRows = 20;
constexpr std::size_t kMostStalls = 50;

// In the order of the causes.
constexpr std::array<std::string_view, 8> kCauseColours{"good", "s5",  "s0", "s3",
                                                        "s1",   "bad", "s6", "idle"};

Html causes_beside(const RunStatus::Costs& costs, const Html& hosts) {
  Html bar;
  Html rows;
  for (std::size_t i = 0; i < costs.causes.size(); ++i) {
    const RunStatus::Costs::Cause& cause = costs.causes[i];
    const double share = share_of(cause.time, costs.total);
    const std::string time = format_duration(cause.time);
    bar += Html("<span class='{}' style='flex:{}' title='{}: {}'></span>", kCauseColours.at(i),
                1000 * share, label_of(cause), time);
    rows +=
        Html("<tr><td class='{}'><i>■</i> {}</td>{}</tr>\n", kCauseColours.at(i), label_of(cause),
             table_row({time, format_share(share), format_rank_hours(cause.rank_hours)}));
  }
  return Html(
      "<div class='shares' role='img' aria-label='time by cause'>{}</div>\n"
      "<div class='charts pairs'>{}{}</div>\n",
      bar, table_of({"Cause", "Time", "Share", "Rank-hours"}, rows), hosts);
}

Html hosts_card(const std::vector<RunStatus::Costs::Host>& hosts) {
  if (hosts.empty()) return Html("<div class='card soft'>No host has been blamed.</div>");
  Html rows;
  for (const auto& host : std::span(hosts).first(std::min(hosts.size(), kMostHostRows))) {
    rows += Html("<tr>{}</tr>\n", table_row({host.name, format_duration(host.time),
                                             format_rank_hours(host.rank_hours), faults_of(host)}));
  }
  return table_of({"Host", "Cost", "Rank-hours", "By"}, rows);
}

}  // namespace

Html costs_section(const RunStatus& status) {
  if (!status.costs) return {};
  const RunStatus::Costs& costs = *status.costs;
  Html section("<h2>Where the time went</h2>{}", causes_beside(costs, hosts_card(costs.hosts)));
  for (const RunStatus::Slow& slow : status.slow) {
    section += Html("<p><b>Slow:</b> {}</p>\n", describe(slow));
  }
  section += Html("<p><b>Suggested saves:</b> {}</p>\n", costs.save_advice);
  return section;
}

Html stalls_section(const std::vector<RunStatus::Stall>& stalls) {
  if (stalls.empty()) return {};
  Html section("<h2>Stalls <small>the newest first</small></h2>");
  for (std::size_t i = 0; i < std::min(stalls.size(), kMostStalls); ++i) {
    const RunStatus::Stall& stall = stalls[stalls.size() - 1 - i];
    Html stacks;
    for (const RunStatus::Stack& stack : stall.found.stacks) {
      Html lines;
      for (const std::string& line : stack.lines) lines += Html("{}\n", line);
      stacks += Html("<h3>{}</h3><pre>{}</pre>", ranks_of(stack), lines);
    }
    section += Html(
        "<details class='card stall'{}><summary>{} <small>{}</small></summary>{}"
        "</details>\n",
        i == 0 ? " open" : "", describe(stall), stall.found.diagnosis, stacks);
  }
  return section;
}

}  // namespace stepwell::report
