#include "storage/run/ownership/heartbeat.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "storage/run/curves/stall_json.h"
#include "storage/run/log/log_files.h"

namespace stepwell {
namespace {

constexpr std::uint64_t kMaxHeartbeatBytes = 4 * kMiB;
constexpr std::size_t kMaxTextBytes = 4 * kKiB;
constexpr std::size_t kMaxRankTextBytes = 128;

std::optional<Duration> nanoseconds_in(const Fields& in, const char* key) {
  return in.has(key) ? std::optional(Duration(in.integer(key))) : std::nullopt;
}

Heartbeat decode(const Fields& in) {
  if (!in.has("counter")) Fields::refuse("counter");
  Heartbeat beat;
  beat.counter = static_cast<std::uint64_t>(in.integer("counter"));
  beat.unix_ms = in.integer("time_ms", -Fields::kLargest);
  beat.training = in.flag("training");
  beat.step = in.integer("step");
  beat.steps = in.integer("steps");
  if (in.has("next_save_step")) beat.next_save_step = in.integer("next_save_step");
  if (in.has("next_save_in_ms")) beat.next_save_in = in.milliseconds("next_save_in_ms");
  if (in.has("saving_step")) beat.saving_step = in.integer("saving_step");
  beat.save_waiting_for = in.text("save_waiting_for");
  beat.save_age = in.milliseconds("save_age_ms");
  beat.save_failures = in.small_integer("save_failures");
  beat.save_error = in.text("save_error");
  beat.metrics = in.metrics("metrics");
  beat.step_time = nanoseconds_in(in, "step_ns");
  for (const Json& item : in.array("ranks")) {
    const Fields rank(item);
    beat.ranks.push_back({rank.small_integer("rank"), rank.text("host"), rank.integer("step"),
                          nanoseconds_in(rank, "step_ns"), nanoseconds_in(rank, "work_ns"),
                          rank.text("activity")});
    if (rank.has("waiting_percent")) {
      beat.ranks.back().waiting =
          static_cast<double>(rank.integer("waiting_percent", 0, 100)) / 100;
    }
  }
  if (in.has("stall")) beat.stall = decode_stall(in.object("stall"));
  if (in.has("inspections")) beat.inspections = in.integer("inspections");
  if (in.has("inspection")) beat.inspection = decode_inspection(in.object("inspection"));
  return beat;
}

// A heartbeat that readers refuse would make a live owner look dead.
std::int64_t readable(std::int64_t number) {
  return std::clamp<std::int64_t>(number, 0, Fields::kLargest);
}

Json encode_rank(const RunStatus::Rank& rank) {
  Json out = Json::object();
  out["rank"] = rank.rank;
  out["host"] = rank.host.substr(0, kMaxRankTextBytes);
  out["step"] = readable(rank.step);
  if (rank.step_time) out["step_ns"] = readable(rank.step_time->count());
  if (rank.work_time) out["work_ns"] = readable(rank.work_time->count());
  out["activity"] = rank.activity.substr(0, kMaxRankTextBytes);
  if (rank.waiting) out["waiting_percent"] = std::lround(*rank.waiting * 100);
  return out;
}

}  // namespace

std::string heartbeat_key(const std::string& owner) { return "live/owner-" + owner + ".json"; }

std::string stack_request_key(const std::string& owner) { return "live/stacks-" + owner + ".json"; }

void sort_slowest_first(std::vector<RunStatus::Rank>& ranks) {
  std::ranges::stable_sort(ranks, std::greater(), [](const RunStatus::Rank& rank) {
    return std::tuple(rank.work_time, -rank.waiting.value_or(1), rank.step_time);
  });
}

Duration beat_interval(const Store& store, Duration timeout) {
  using namespace std::chrono_literals;
  // Google Cloud Storage takes one write a second to an object.
  if (!store.is_local()) return std::clamp<Duration>(timeout / 5, 1s, 2s);
  return std::clamp<Duration>(timeout / 5, 1ms, 250ms);
}

void write_heartbeat(Store& store, const std::string& owner, const Heartbeat& heartbeat) {
  Json out = Json::object();
  out["counter"] = heartbeat.counter;
  out["time_ms"] = heartbeat.unix_ms;
  out["training"] = heartbeat.training;
  out["step"] = readable(heartbeat.step);
  out["steps"] = readable(heartbeat.steps);
  if (heartbeat.next_save_step) out["next_save_step"] = readable(*heartbeat.next_save_step);
  if (heartbeat.next_save_in) out["next_save_in_ms"] = to_milliseconds(*heartbeat.next_save_in);
  if (heartbeat.saving_step) out["saving_step"] = readable(*heartbeat.saving_step);
  out["save_waiting_for"] = heartbeat.save_waiting_for.substr(0, kMaxTextBytes);
  out["save_age_ms"] = to_milliseconds(heartbeat.save_age);
  out["save_failures"] = heartbeat.save_failures;
  out["save_error"] = heartbeat.save_error.substr(0, kMaxTextBytes);
  out["metrics"] = metrics_to_json(heartbeat.metrics);
  if (heartbeat.step_time) out["step_ns"] = readable(heartbeat.step_time->count());
  for (const RunStatus::Rank& rank : heartbeat.ranks) out["ranks"].push_back(encode_rank(rank));
  if (heartbeat.stall) out["stall"] = encode_stall(*heartbeat.stall);
  out["inspections"] = heartbeat.inspections.value_or(0);
  if (heartbeat.inspection) out["inspection"] = encode_inspection(*heartbeat.inspection);
  store.put(heartbeat_key(owner), dump_json(out) + '\n');
}

std::optional<Heartbeat> read_heartbeat(Store& store, const std::string& owner) {
  try {
    const std::optional<std::string> text = store.read(heartbeat_key(owner), kMaxHeartbeatBytes);
    if (!text) return std::nullopt;
    return decode(Fields(parse_json(*text, ErrorCode::kDamaged, "a heartbeat")));
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kDamaged) throw;
    return std::nullopt;
  }
}

bool sees_heartbeat(Store& store, const Env& env, const std::string& owner) {
  return outwait_absence(store, env, [&] { return store.size(heartbeat_key(owner)).has_value(); });
}

}  // namespace stepwell
