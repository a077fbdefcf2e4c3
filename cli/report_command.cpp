#include <fcntl.h>
#include <unistd.h>

#include "base/error.h"
#include "base/logger.h"
#include "cli/commands.h"
#include "cli/output.h"
#include "tools/report/pages.h"

namespace stepwell::cli {
namespace {

constexpr const char* kOutputOption = "-o,--output";

void write_page(const std::string& path, const report::Html& page) {
  const int file = open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  int failure = file < 0 ? errno : write_fully(file, page.str());
  if (file >= 0 && close(file) != 0 && failure == 0) failure = errno;
  if (failure == 0) return;
  throw make_error(ErrorCode::kFailed, "cannot write the report to '{}': {}", path,
                   errno_text(failure));
}

int make_report(const Arguments& arguments) {
  const std::string path = arguments.text(kOutputOption, "-");
  if (path.empty() || path.find("://") != std::string::npos) {
    throw invalid("--output must be a local file, not '{}'", path);
  }
  if (!arguments.has(kOutputOption) && isatty(STDOUT_FILENO) == 1) {
    throw invalid("the report is a web page; name its file, as in `-o report.html`");
  }
  const report::Html page = report::page_for(arguments.text("RUN"));
  if (path == "-") {
    print_result(page.str());
  } else {
    write_page(path, page);
  }
  return 0;
}

}  // namespace

Command report_command() {
  return {.name = "report",
          .summary = "Draw a run, or a folder of runs, as one HTML page",
          .description =
              "The page has the curves, and a timeline of checkpoints, writers, restarts and "
              "failures.\n"
              "It needs no other file and no network. Exits with 3 if there is no run.",
          .parameters = {{Kind::kPositional, "RUN", "A run, or a root with runs directly under it"},
                         {Kind::kOption, kOutputOption,
                          "Where to write it, if not to standard output", "FILE"}},
          .examples = {"stepwell report runs/a -o a.html",
                       "stepwell report s3://bucket/sweep > sweep.html"},
          .run = make_report};
}

}  // namespace stepwell::cli
