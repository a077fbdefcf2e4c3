#include "tools/report/html.h"

#include <stepwell/text.h>

#include "base/lines.h"

namespace stepwell::report {
namespace {

// It goes through Html's escaping, so it has no quotes and no angle brackets.
constexpr std::string_view kStyle = R"(
:root{color-scheme:light dark;--page:#f6f7f9;--card:#fff;--ink:#1b2330;--soft:#5d6878;--line:#e2e6ec;
--good:#16814b;--busy:#2563d9;--bad:#cf2e3a;--idle:#7b8594}
@media(prefers-color-scheme:dark){:root{--page:#12161c;--card:#1b212a;--ink:#e5e9ef;--soft:#9aa5b5;
--line:#2e3743;--good:#43bd80;--busy:#6b9df8;--bad:#f4717b;--idle:#8994a4}}
*{box-sizing:border-box}
body{margin:0 auto;max-width:1200px;padding:24px;background:var(--page);color:var(--ink);
font:14px/1.45 Inter,system-ui,sans-serif;overflow-wrap:anywhere}
h1{margin:0;font-size:24px}
h2{margin:22px 0 8px;font-size:16px}
h3{margin:0;font-size:14px}
p{margin:4px 0}
hr{margin:32px 0;border:0;border-top:1px solid var(--line)}
summary{margin:16px 0 8px;font-size:16px;font-weight:700;cursor:pointer}
small,footer,.soft{color:var(--soft);font-weight:400}
footer{margin-top:24px;font-size:12px}
.good{--c:var(--good)}.busy,.s0{--c:var(--busy)}.bad{--c:var(--bad)}.idle,.rest{--c:var(--idle)}
.s1{--c:#e8790c}.s2{--c:#12a37f}.s3{--c:#a855d6}.s4{--c:#e0508c}.s5{--c:#17a2c4}.s6{--c:#a89000}
.s7{--c:#a0623b}
.badge{padding:1px 9px;border:1px solid;border-radius:99px;color:var(--c);font-size:12px;
font-weight:600;vertical-align:middle;white-space:nowrap}
.card{padding:12px 14px;border:1px solid var(--line);border-radius:8px;background:var(--card)}
.error{margin-top:12px;border-left:4px solid var(--bad);white-space:pre-wrap}
.tiles,.charts{display:grid;gap:12px}
.tiles{margin-top:14px;grid-template-columns:repeat(auto-fit,minmax(150px,1fr))}
.tiles b{display:block;font-size:20px}
.charts{grid-template-columns:repeat(auto-fill,minmax(min(340px,100%),1fr))}
.pairs{grid-template-columns:repeat(auto-fill,minmax(min(440px,100%),1fr))}
.legend{display:flex;flex-wrap:wrap;gap:0 14px;color:var(--soft);font-size:12px}
.legend i{color:var(--c);font-style:normal}
.shares{display:flex;height:22px;margin-bottom:12px;border-radius:6px;overflow:hidden}
.shares span{background:var(--c)}
.stall{margin-bottom:8px}.stall summary{margin:0;font-size:14px}.stall h3{margin-top:10px}
pre{margin:2px 0;font-size:12px;white-space:pre-wrap}
.wide{overflow-x:auto}.wide svg{min-width:800px}
svg{display:block;width:100%;height:auto}
svg text{fill:var(--soft);font-size:11px}
.end{text-anchor:end}.middle{text-anchor:middle}
.grid{stroke:var(--line)}
.restart{stroke:var(--idle);stroke-dasharray:3 3}
.line{fill:none;stroke:var(--c);stroke-width:1.7;stroke-linejoin:round}
.rest .line{stroke-width:1;opacity:.4}
.line:hover{stroke-width:3;opacity:1}
.band{fill:var(--c);opacity:.16}
.dot{fill:var(--c)}
.ring{fill:var(--card);stroke:var(--c);stroke-width:1.4}
.cross{stroke:var(--bad);stroke-width:2.4;stroke-linecap:round}
svg .bar{fill:var(--card);font-weight:600;pointer-events:none}
table{width:100%;border-collapse:collapse;font-variant-numeric:tabular-nums}
th,td{padding:5px 14px 5px 0;text-align:left;vertical-align:top;overflow-wrap:break-word}
th{white-space:nowrap;color:var(--soft);font-size:12px;font-weight:600}
td{border-top:1px solid var(--line);white-space:nowrap}
td:last-child{width:100%;min-width:220px;white-space:normal}
.pairs td:last-child{min-width:0}
td i{color:var(--c);font-style:normal}
)";

}  // namespace

std::string Html::piece(std::string_view text) {
  std::string escaped;
  for (const char c : one_line(text)) {
    if (std::string_view("&<>\"'").find(c) == std::string_view::npos) {
      escaped += c;
    } else {
      escaped += fmt::format("&#{};", static_cast<int>(c));
    }
  }
  return escaped;
}

std::string Html::piece(double number) { return fmt::format("{:.1f}", number); }

Html table_row(const Cells& cells) {
  Html row;
  for (const std::string& cell : cells) row += Html("<td>{}</td>", cell);
  return row;
}

Html table_of(const Cells& heads, const Html& rows) {
  Html head;
  for (const std::string& text : heads) head += Html("<th>{}</th>", text);
  return Html("<div class='card wide'><table><tr>{}</tr>\n{}</table></div>\n", head, rows);
}

Html badge(std::string_view kind, std::string_view text) {
  return Html("<span class='badge {}'>{}</span>", kind, text);
}

Html tile(std::string_view label, std::string_view value, std::string_view detail) {
  return Html("<div class='card'><small>{}</small><b>{}</b><small>{}</small></div>\n", label, value,
              detail);
}

Html document(std::string_view title, const Html& body) {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  return Html(R"(<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{}</title><style>{}</style></head><body>
{}<footer>Made by stepwell {} at {}.</footer></body></html>
)",
              title, kStyle, body, version(), format_time(now / std::chrono::milliseconds(1)));
}

}  // namespace stepwell::report
