#include "cli/inspect/render.h"

#include <algorithm>

#include "base/lines.h"
#include "base/words.h"
#include "cli/inspect/output_json.h"

namespace stepwell::cli {
OutputJson json_of(const CheckpointInfo& checkpoint) {
  OutputJson json{{"id", checkpoint.id},          {"step", checkpoint.step},
                  {"path", checkpoint.path},      {"bytes", checkpoint.bytes},
                  {"ranks", checkpoint.ranks},    {"writer", checkpoint.writer},
                  {"metrics", checkpoint.metrics}};
  if (!checkpoint.passed_over.empty()) json["passed_over"] = checkpoint.passed_over;
  return json;
}

std::string table(const std::vector<TableRow>& rows) {
  std::vector<std::size_t> widths(rows.front().size());
  for (const TableRow& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const TableRow& row : rows) {
    std::string line;
    for (std::size_t i = 0; i < row.size(); ++i) line += fmt::format("{:<{}}  ", row[i], widths[i]);
    text += one_line(trimmed(line)) + "\n";
  }
  return text;
}

std::string to_text(const std::vector<CheckpointInfo>& checkpoints) {
  std::vector<TableRow> rows{{"STEP", "ID", "PUBLISHED", "SIZE", "RANKS", "METRICS"}};
  for (const CheckpointInfo& checkpoint : checkpoints) {
    std::string notes = format_metrics(checkpoint.metrics);
    if (checkpoint.best) notes += " (best)";
    if (!checkpoint.passed_over.empty()) notes += " (passed over: " + checkpoint.passed_over + ")";
    rows.push_back({std::to_string(checkpoint.step), checkpoint.id,
                    format_time(checkpoint.published_unix_ms), format_bytes(checkpoint.bytes),
                    std::to_string(checkpoint.ranks), std::string(trimmed(notes))});
  }
  return table(rows);
}

std::string to_json(const std::vector<CheckpointInfo>& checkpoints) {
  OutputJson json = OutputJson::array();
  for (const CheckpointInfo& checkpoint : checkpoints) json.push_back(json_of(checkpoint));
  return line_of(json);
}

std::string to_json(const CheckpointInfo& checkpoint) { return line_of(json_of(checkpoint)); }

std::string to_json(const CheckpointInfo& checkpoint, const Metrics& score) {
  OutputJson json = json_of(checkpoint);
  json["score"] = score;
  return line_of(json);
}

std::string export_to_json(const CheckpointInfo& checkpoint, const std::string& folder) {
  return line_of({{"id", checkpoint.id}, {"step", checkpoint.step}, {"path", folder}});
}

std::string to_text(const Verification& verification) {
  std::string text;
  for (const Verification::Problem& problem : verification.problems) {
    text += fmt::format("damaged: {}: {}\n",
                        problem.checkpoint.empty() ? "the log" : problem.checkpoint,
                        one_line(problem.message));
  }
  const std::size_t problems = verification.problems.size();
  text += fmt::format("checked the log and {} ({}): {}\n",
                      count_of(verification.checkpoints, "checkpoint"),
                      format_bytes(verification.bytes),
                      problems == 0 ? "all whole" : count_of(problems, "problem"));
  return text;
}

std::string to_json(const Verification& verification) {
  OutputJson problems = OutputJson::array();
  for (const Verification::Problem& problem : verification.problems) {
    problems.push_back({{"id", text_or_null(problem.checkpoint)}, {"message", problem.message}});
  }
  return line_of({{"checkpoints", verification.checkpoints},
                  {"bytes", verification.bytes},
                  {"problems", problems}});
}

std::string to_text(const Collection& collection, bool dry_run) {
  if (collection.retired.empty() && collection.deleted.empty()) return "nothing to collect\n";
  std::string text;
  for (const std::string& id : collection.retired) {
    text += fmt::format("{} {}\n", dry_run ? "would retire" : "retired", one_line(id));
  }
  for (const std::string& id : collection.deleted) {
    text += fmt::format("{} {}\n", dry_run ? "would delete" : "deleted", one_line(id));
  }
  return text + fmt::format("{} {}\n", dry_run ? "would free" : "freed",
                            format_bytes(collection.bytes_freed));
}

std::string to_json(const Collection& collection, bool dry_run) {
  return line_of({{"retired", collection.retired},
                  {"deleted", collection.deleted},
                  {"bytes_freed", collection.bytes_freed},
                  {"dry_run", dry_run}});
}

}  // namespace stepwell::cli
