#pragma once

#include "storage/run/curves/history.h"
#include "tools/report/html.h"

namespace stepwell::report {

struct Look {
  std::string_view kind;  // as for `badge`
  std::string_view word;
};

[[nodiscard]] Look look_of(RunHistory::Job::End end);
[[nodiscard]] Look look_of(RunHistory::Save::Fate fate);

// The run's step over time, with its checkpoints and failures, over rows for jobs and writers.
[[nodiscard]] Html run_timeline(const RunHistory& run);

struct NamedRun {
  std::string name;
  RunHistory history;
};

// A row for each run.
[[nodiscard]] Html root_timeline(const std::vector<NamedRun>& runs);

}  // namespace stepwell::report
