#pragma once

#include <stepwell/run_options.h>

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "models/dataset.h"
#include "models/optimizer.h"
#include "tools/config/fields.h"

namespace stepwell::config {

// What `train` leaves in each checkpoint's metadata, so that `eval` needs nothing but the run.
inline constexpr const char* kConfigMetadata = "config";
inline constexpr const char* kInputsMetadata = "inputs_fingerprint";
inline constexpr const char* kLabelsMetadata = "labels_fingerprint";

// Scores on the test split are recorded under names that start with this.
inline constexpr std::string_view kTestPrefix = "test_";

// A checked config; docs/configuration.md has the meaning of each key.
struct Config {
  bool on_gpu = false;
  std::uint64_t seed = 0;
  models::DataFiles train_files;
  models::DataFiles test_files;  // empty paths if there is no test split
  double validation = 0;
  std::vector<std::int64_t> hidden{256, 128};
  std::int64_t batch = 256;
  int threads = 1;
  std::string stop_signal;

  Length length;
  Length warmup;
  bool cosine = false;
  Length decay_until;
  Length save_every{.epochs = 1};
  Length in_memory{};
  Length keep_every;
  Length audit_every;

  // Incomplete, since the data sets the size of an epoch: use the functions below.
  RunOptions run;
  models::OptimizerOptions optimizer;

  Settings resolved;  // every key that has a value, as YAML, but for `run` and `sweep`
  std::vector<std::string> warnings;
};

// In place of a file, when all keys are overrides.
inline constexpr std::string_view kNoConfigFile = "/dev/null";

// These throw kInvalid, naming the key and where it was set.
[[nodiscard]] Config load_config(const std::filesystem::path& file,
                                 const std::vector<std::string>& overrides);
[[nodiscard]] Config parse_config(std::string_view text, const std::filesystem::path& file,
                                  const std::vector<std::string>& overrides);
[[nodiscard]] Config parse_saved_config(std::string_view yaml,
                                        const std::vector<std::string>& overrides);

// Throws kInvalid unless every override is well formed and only says where data files are.
void check_data_overrides(const std::vector<std::string>& overrides);

// What `parse_saved_config` reads.
[[nodiscard]] std::string saved_config(const Config& config);

// The caller adds the data's fingerprints to the identity.
[[nodiscard]] RunOptions run_options(const Config& config, std::int64_t steps_per_epoch);
[[nodiscard]] models::OptimizerOptions optimizer_options(const Config& config,
                                                         std::int64_t steps_per_epoch);

}  // namespace stepwell::config
