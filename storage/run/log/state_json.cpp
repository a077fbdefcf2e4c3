#include "storage/run/log/state_json.h"

#include <algorithm>
#include <array>

#include "base/error.h"

namespace stepwell {
namespace {

// Both in the order of their C++ counterparts.
constexpr std::array<std::string_view, std::variant_size_v<entry::Change>> kKinds{
    "claim",    "resume",     "publish", "abandon", "retire", "finish",
    "register", "unregister", "pin",     "unpin",   "score"};
constexpr std::array<std::string_view, 3> kOutcomes{"completed", "stopped", "failed"};

constexpr std::size_t kMaxPinDigits = 64;

std::string owner_of(const Fields& in) {
  return in.token("owner", kOwnerTokenDigits, kOwnerTokenDigits);
}

template <typename Value>
Json json_of(const Value& value);

template <typename Value>
Value value_of(const Fields& in);

void write(Json& out, const entry::Process& process) {
  out["host"] = process.host;
  out["boot_id"] = process.boot_id;
  out["pid_namespace"] = process.pid_namespace;
  out["pid"] = process.pid;
  out["start_ticks"] = process.start_ticks;
  out["slurm_cluster"] = process.slurm_cluster;
  out["slurm_job"] = process.slurm_job;
  out["slurm_restarts"] = process.slurm_restarts;
}

void read(const Fields& in, entry::Process& process) {
  process = {in.text("host"),           in.text("boot_id"),
             in.text("pid_namespace"),  in.integer("pid"),
             in.integer("start_ticks"), in.text("slurm_cluster"),
             in.text("slurm_job"),      in.small_integer("slurm_restarts")};
}

void write(Json& out, const Keep& keep) {
  out["last"] = keep.last == Keep::kAll ? Json() : Json(keep.last);
  out["every"] = keep.every;
  out["evaluators"] = keep.evaluators;
  out["unscored"] = keep.unscored;
  out["grace_ms"] = to_milliseconds(keep.grace);
  Json& best = out["best"];
  if (!keep.best) return;
  best["metric"] = keep.best->metric;
  best["mode"] = keep.best->mode == Best::Mode::kMax ? "max" : "min";
  best["evaluator"] = keep.best->evaluator;
}

void read(const Fields& in, Keep& keep) {
  constexpr std::int64_t kAny = std::numeric_limits<std::int64_t>::max();
  keep.last = in.has("last") ? in.integer("last", 0, kAny) : Keep::kAll;
  keep.every = in.integer("every", 0, kAny);
  keep.evaluators = in.texts("evaluators");
  keep.unscored = in.integer("unscored", 0, kAny);
  keep.grace = in.milliseconds("grace_ms");
  if (!in.has("best")) return;
  const Fields best = in.object("best");
  const std::string mode = best.text("mode");
  if (mode != "max" && mode != "min") Fields::refuse("mode");
  keep.best = Best{best.text("metric"), mode == "max" ? Best::Mode::kMax : Best::Mode::kMin,
                   best.text("evaluator")};
}

void write(Json& out, const entry::Claim& claim) {
  out["owner"] = claim.owner;
  out["process"] = json_of(claim.process);
  out["ranks"] = claim.ranks;
  out["beat_interval_ms"] = to_milliseconds(claim.beat_interval);
  out["owner_timeout_ms"] = to_milliseconds(claim.owner_timeout);
  out["identity"] = claim.identity;
  out["keep"] = json_of(claim.keep);
  out["side_files"] = claim.side_files;
  if (!claim.copy_of.empty()) out["copy_of"] = claim.copy_of;
}

void read(const Fields& in, entry::Claim& claim) {
  claim = {owner_of(in),
           value_of<entry::Process>(in.object("process")),
           in.small_integer("ranks"),
           in.milliseconds("beat_interval_ms"),
           in.milliseconds("owner_timeout_ms"),
           in.settings("identity"),
           value_of<Keep>(in.object("keep")),
           in.texts("side_files"),
           in.text("copy_of")};
}

void write(Json& out, const entry::Resume& resume) {
  out["owner"] = resume.owner;
  out["id"] = resume.checkpoint ? Json(resume.checkpoint->str()) : Json();
  out["reasons"] = resume.reasons;
  out["from"] = resume.from;
}

void read(const Fields& in, entry::Resume& resume) {
  resume = {owner_of(in), std::nullopt, in.settings("reasons"), in.text("from")};
  if (in.has("id")) resume.checkpoint = in.id("id");
}

void write(Json& out, const entry::Publish& publish) {
  out["id"] = publish.id.str();
  out["step"] = publish.id.step;
  out["manifest_hash"] = publish.manifest_hash;
  out["bytes"] = publish.bytes;
  out["ranks"] = publish.ranks;
  out["writer"] = publish.writer;
  if (!publish.metrics.empty()) out["metrics"] = metrics_to_json(publish.metrics);
  if (!publish.uses.empty()) out["uses"] = publish.uses;
  if (!publish.side_files.empty()) out["side_files"] = publish.side_files;
}

void read(const Fields& in, entry::Publish& publish) {
  publish = {in.id("id"),
             in.text("manifest_hash"),
             static_cast<std::uint64_t>(in.integer("bytes")),
             in.small_integer("ranks"),
             in.small_integer("writer"),
             in.metrics("metrics"),
             in.texts("uses"),
             in.texts("side_files")};
}

void write(Json& out, const entry::Abandon& abandon) {
  out["id"] = abandon.id.str();
  out["reason"] = abandon.reason;
}

void read(const Fields& in, entry::Abandon& abandon) { abandon = {in.id("id"), in.text("reason")}; }

void write(Json& out, const entry::Retire& retire) {
  out["owner"] = retire.owner.empty() ? Json() : Json(retire.owner);
  Json& ids = out["ids"] = Json::array();
  for (const CheckpointId& id : retire.ids) ids.push_back(id.str());
  if (!retire.unscored.empty()) out["unscored"] = retire.unscored;
}

void read(const Fields& in, entry::Retire& retire) {
  retire = {in.has("owner") ? owner_of(in) : "", in.ids("ids"), in.settings("unscored")};
}

void write(Json& out, const entry::Finish& finish) {
  out["owner"] = finish.owner;
  out["outcome"] = kOutcomes.at(static_cast<std::size_t>(finish.outcome));
  out["step"] = finish.step;
  out["message"] = finish.message;
}

void read(const Fields& in, entry::Finish& finish) {
  const auto* outcome = std::ranges::find(kOutcomes, in.text("outcome"));
  if (outcome == kOutcomes.end()) Fields::refuse("outcome");
  finish = {owner_of(in), static_cast<entry::Finish::Outcome>(outcome - kOutcomes.begin()),
            in.integer("step"), in.text("message")};
}

void write(Json& out, const entry::Register& change) {
  out["name"] = change.name;
  out["latest_only"] = change.latest_only;
}

void read(const Fields& in, entry::Register& change) {
  change = {in.name("name"), in.flag("latest_only")};
}

void write(Json& out, const entry::Unregister& change) { out["name"] = change.name; }

void read(const Fields& in, entry::Unregister& change) { change = {in.name("name")}; }

void write(Json& out, const entry::Pin& pin) {
  out["pin"] = pin.pin;
  out["id"] = pin.id.str();
  out["reader"] = pin.reader;
  out["timeout_ms"] = to_milliseconds(pin.timeout);
  if (pin.evaluator.empty()) return;
  out["evaluator"] = pin.evaluator;
  out["process"] = json_of(pin.process);
}

void read(const Fields& in, entry::Pin& pin) {
  pin = {in.token("pin", 1, kMaxPinDigits), in.id("id"), in.text("reader"),
         in.milliseconds("timeout_ms"), in.text("evaluator")};
  if (in.has("process")) pin.process = value_of<entry::Process>(in.object("process"));
}

void write(Json& out, const entry::Unpin& unpin) {
  out["pin"] = unpin.pin;
  out["lapsed"] = unpin.lapsed;
}

void read(const Fields& in, entry::Unpin& unpin) {
  unpin = {in.token("pin", 1, kMaxPinDigits), in.flag("lapsed")};
}

void write(Json& out, const entry::Score& score) {
  out["name"] = score.name;
  out["id"] = score.id.str();
  out["metrics"] = metrics_to_json(score.metrics);
}

void read(const Fields& in, entry::Score& score) {
  score = {in.name("name"), in.id("id"), in.metrics("metrics")};
}

void write(Json& out, const CheckpointRecord& checkpoint) {
  write(out, checkpoint.published);
  out["sequence"] = checkpoint.sequence;
  out["time_ms"] = checkpoint.unix_ms;
  out["number"] = checkpoint.number;
  for (const entry::Score& score : checkpoint.scores) out["scores"].push_back(json_of(score));
  if (!checkpoint.passed_over.empty()) out["passed_over"] = checkpoint.passed_over;
}

void read(const Fields& in, CheckpointRecord& checkpoint) {
  read(in, checkpoint.published);
  checkpoint.sequence = in.integer("sequence", 1);
  checkpoint.unix_ms = in.integer("time_ms", -Fields::kLargest);
  checkpoint.number = in.integer("number", 1);
  for (const Json& score : in.array("scores")) {
    checkpoint.scores.push_back(value_of<entry::Score>(Fields(score)));
  }
  checkpoint.passed_over = in.text("passed_over");
}

template <typename Value>
Json json_of(const Value& value) {
  Json out = Json::object();
  write(out, value);
  return out;
}

template <typename Value>
Value value_of(const Fields& in) {
  Value value;
  read(in, value);
  return value;
}

template <std::size_t Index = 0>
std::optional<entry::Change> change_of(std::string_view kind, const Fields& in) {
  if constexpr (Index == kKinds.size()) {
    return std::nullopt;
  } else {
    if (kind != kKinds[Index]) return change_of<Index + 1>(kind, in);
    return value_of<std::variant_alternative_t<Index, entry::Change>>(in);
  }
}

std::set<std::string> set_of(const std::vector<std::string>& items) {
  return {items.begin(), items.end()};
}

}  // namespace

Json record_to_json(const entry::Change& change, std::int64_t unix_ms) {
  Json out = std::visit([](const auto& value) { return json_of(value); }, change);
  out["kind"] = kKinds.at(change.index());
  out["time_ms"] = unix_ms;
  return out;
}

LogRecord record_from_json(const Fields& fields, std::int64_t sequence) {
  std::string kind = fields.name("kind");
  LogRecord record{
      sequence, fields.integer("time_ms", -Fields::kLargest), change_of(kind, fields), {}};
  if (sequence == 1 && kind != kKinds[0]) {
    throw Error(ErrorCode::kDamaged, "a log must begin with a claim");
  }
  if (!record.change) record.unknown_kind = std::move(kind);
  return record;
}

Json encode_process(const entry::Process& process) { return json_of(process); }

entry::Process decode_process(const Fields& fields) { return value_of<entry::Process>(fields); }

std::string state_to_text(const RunState& state) {
  Json out = Json::object();
  out["claim"] = state.claim ? json_of(*state.claim) : Json();
  out["finish"] = state.finish ? json_of(*state.finish) : Json();
  out["settled"] = state.settled ? Json(state.settled->str()) : Json();
  out["last_from"] = state.last_from;
  if (state.from_dropped) out["from_dropped"] = true;
  out["published_count"] = state.published_count;
  out["abandoned_count"] = state.abandoned_count;
  out["former_owners"] = state.former_owners;
  out["side_files"] = state.side_files;
  out["forgotten"] = state.forgotten;
  out["other_kinds"] = state.unknown_kinds;
  Json& registered = out["registered"] = Json::array();
  for (const auto& [name, latest_only] : state.registered) {
    registered.push_back(json_of(entry::Register{name, latest_only}));
  }
  Json& pins = out["pins"] = Json::array();
  for (const auto& [token, pin] : state.pins) pins.push_back(json_of(pin));

  // One at a time, since a tree of them all would take ten times the memory of its text.
  std::string text = R"({"checkpoints":[)";
  for (const CheckpointRecord& checkpoint : state.checkpoints) {
    if (text.back() != '[') text += ',';
    text += dump_json(json_of(checkpoint));
  }
  text += "],";
  text.append(dump_json(out), 1);
  return text;
}

RunState state_from_json(const Fields& fields, std::int64_t sequence) {
  RunState state;
  state.sequence = sequence;
  state.claim = value_of<entry::Claim>(fields.object("claim"));
  if (fields.has("finish")) state.finish = value_of<entry::Finish>(fields.object("finish"));
  if (fields.has("settled")) state.settled = fields.id("settled");
  state.last_from = fields.text("last_from");
  state.from_dropped = fields.flag("from_dropped");
  state.published_count = fields.integer("published_count");
  state.abandoned_count = fields.integer("abandoned_count");
  state.former_owners = set_of(fields.texts("former_owners"));
  state.side_files = set_of(fields.texts("side_files"));
  state.forgotten = set_of(fields.texts("forgotten"));
  state.unknown_kinds = set_of(fields.texts("other_kinds"));
  for (const Json& item : fields.array("registered")) {
    const auto evaluator = value_of<entry::Register>(Fields(item));
    state.registered[evaluator.name] = evaluator.latest_only;
  }
  for (const Json& item : fields.array("pins")) {
    const auto pin = value_of<entry::Pin>(Fields(item));
    state.pins[pin.pin] = pin;
  }
  for (const Json& item : fields.array("checkpoints")) {
    auto checkpoint = value_of<CheckpointRecord>(Fields(item));
    const std::int64_t before = state.checkpoints.empty() ? 0 : state.checkpoints.back().sequence;
    if (checkpoint.sequence <= before || checkpoint.sequence > sequence ||
        state.find(checkpoint.published.id) != nullptr) {
      Fields::refuse("checkpoints");
    }
    state.add(std::move(checkpoint));
  }
  return state;
}

}  // namespace stepwell
