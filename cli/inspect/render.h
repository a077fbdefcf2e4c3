#pragma once

#include <stepwell/reader.h>

#include <string>
#include <vector>

// What the reading commands print: text for people, and one line of JSON for programs.
namespace stepwell::cli {

using TableRow = std::vector<std::string>;

// In columns, and safe for a terminal.
[[nodiscard]] std::string table(const std::vector<TableRow>& rows);

[[nodiscard]] std::string to_text(const std::vector<CheckpointInfo>& checkpoints);
[[nodiscard]] std::string to_json(const std::vector<CheckpointInfo>& checkpoints);

[[nodiscard]] std::string to_json(const CheckpointInfo& checkpoint);
[[nodiscard]] std::string to_json(const CheckpointInfo& checkpoint, const Metrics& score);
[[nodiscard]] std::string export_to_json(const CheckpointInfo& checkpoint,
                                         const std::string& folder);

[[nodiscard]] std::string to_text(const RunStatus& status);
[[nodiscard]] std::string to_json(const RunStatus& status);

[[nodiscard]] std::string to_text(const RunStatus::Inspection& inspection);
[[nodiscard]] std::string to_json(const RunStatus::Inspection& inspection);

[[nodiscard]] std::string to_text(const Verification& verification);
[[nodiscard]] std::string to_json(const Verification& verification);

[[nodiscard]] std::string to_text(const Collection& collection, bool dry_run);
[[nodiscard]] std::string to_json(const Collection& collection, bool dry_run);

}  // namespace stepwell::cli
