#include "tools/report/pages.h"

#include <exception>

namespace stepwell::report {

// A config's `run` can be both trained and swept, and is then a run and a root.
Html page_for(const std::string& location) {
  std::optional<RunHistory> run;
  std::exception_ptr no_run;
  try {
    run = read_history(location);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kNotFound) throw;
    no_run = std::current_exception();
  }
  Ranking ranking = list_trials(location);
  if (run) {
    std::erase_if(ranking.trials, [&](const Trial& trial) { return trial.run == run->location; });
  }
  if (ranking.trials.empty()) {
    if (!run) std::rethrow_exception(no_run);
    return document(last_name(run->location), run_page(*run));
  }
  const std::string& first = ranking.trials.front().run;
  const std::string root = first.substr(0, first.rfind('/'));
  Html body = root_page(root, ranking);
  if (run) body += Html("<hr>\n{}", run_page(*run));
  return document(last_name(root), body);
}

}  // namespace stepwell::report
