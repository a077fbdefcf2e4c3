#include "tools/trials/record.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/text.h"
#include "storage/run/checksummed_json.h"
#include "storage/run/log/log_files.h"
#include "storage/run/log/state_json.h"

namespace stepwell {
namespace {

constexpr int kRecordFormat = 1;
constexpr std::size_t kRecordDigits = 6;
constexpr std::uint64_t kMaxRecordBytes = 16 * kMiB;

// In the order of Trial::State. No record has the last.
constexpr auto kTrialStates =
    std::to_array<std::string_view>({"running", "completed", "stopped", "failed", "damaged"});

std::string record_key(std::int64_t number) {
  return fmt::format("trial/{:0{}}.json", number, kRecordDigits);
}

TrialRecord decode_record_text(const std::string& text, const std::string& url) {
  verify_checksum(text, url);
  const Json json = parse_json(text, ErrorCode::kDamaged, url);
  const Fields in(json);
  if (in.integer("format") > kRecordFormat) {
    throw make_error(ErrorCode::kUnsupported, "{} is from a newer stepwell; upgrade this one", url);
  }
  const auto* state = std::ranges::find(kTrialStates, in.text("state"));
  if (state >= kTrialStates.end() - 1) Fields::refuse("state");
  return {.state = static_cast<Trial::State>(state - kTrialStates.begin()),
          .message = in.text("message"),
          .params = in.settings("params"),
          .recipe = in.settings("recipe"),
          .metrics = in.metrics("metrics"),
          .sweep = in.text("sweep"),
          .process = decode_process(in.object("process")),
          .timeout = in.milliseconds("timeout_ms")};
}

}  // namespace

std::string_view state_name(Trial::State state) {
  return kTrialStates.at(static_cast<std::size_t>(state));
}

std::optional<TrialRecord> read_trial_record(Store& trial) {
  std::int64_t newest = 0;
  for (const ListItem& item : trial.list("trial", {})) {
    const std::int64_t number = parse_integer(item.name.substr(0, kRecordDigits)).value_or(0);
    if ("trial/" + item.name == record_key(number)) newest = std::max(newest, number);
  }
  if (newest == 0) return std::nullopt;
  const std::string key = record_key(newest);
  TrialRecord record;
  try {
    const std::optional<std::string> text = trial.read(key, kMaxRecordBytes);
    if (!text) throw make_error(ErrorCode::kStorage, "{} is listed, but absent", trial.url(key));
    record = decode_record_text(*text, trial.url(key));
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kDamaged) throw;
    record = {.state = Trial::State::kDamaged, .message = error.what()};
  }
  record.number = newest;
  return record;
}

bool add_trial_record(Store& trial, const Env& env, const TrialRecord& record) {
  Json out = Json::object();
  out["format"] = kRecordFormat;
  out["token"] = env.random_hex(16);
  out["time_ms"] = env.clock->unix_ms();
  out["state"] = state_name(record.state);
  out["message"] = record.message;
  out["params"] = record.params;
  out["recipe"] = record.recipe;
  out["metrics"] = metrics_to_json(record.metrics);
  out["sweep"] = record.sweep;
  out["process"] = encode_process(record.process);
  out["timeout_ms"] = to_milliseconds(record.timeout);
  const std::string text = add_checksum(dump_json(out));
  const std::string key = record_key(record.number);
  if (trial.create(key, text) == Store::Created::kYes) return true;

  // A retry can meet its own first try, which the token tells from anyone else's record.
  std::optional<std::string> found;
  const auto is_there = [&] {
    found = trial.read(key, kMaxRecordBytes);
    return found.has_value();
  };
  if (outwait_absence(trial, env, is_there)) return found == text;
  throw make_error(ErrorCode::kStorage, "{} can be neither made nor read; remove what is there",
                   trial.url(key));
}

bool has_trial_record(Store& trial, std::int64_t number) {
  return trial.size(record_key(number)).has_value();
}

}  // namespace stepwell
