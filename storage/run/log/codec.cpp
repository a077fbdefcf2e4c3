#include "storage/run/log/codec.h"

#include <algorithm>

#include "base/error.h"
#include "base/text.h"
#include "storage/run/checksummed_json.h"
#include "storage/run/log/state_json.h"

namespace stepwell {
namespace {

void refuse_newer_format(const Fields& fields, std::string_view name) {
  const std::int64_t format = fields.integer("format", 1);
  if (format <= kLogFormat) return;
  throw make_error(ErrorCode::kUnsupported,
                   "{} has format {}, and stepwell {} reads up to format {}; use a newer stepwell",
                   name, format, version(), kLogFormat);
}

Summary decode_summary(const Fields& fields, std::int64_t sequence) {
  Summary summary;
  if (fields.has("state")) {
    summary.state = state_from_json(fields.object("state"), sequence - 1);
    return summary;
  }
  summary.after = fields.integer("after", 0, sequence - 1);
  if (summary.after % kSummaryEvery != 0) Fields::refuse("after");
  const Json::array_t& items = fields.array("entries");
  if (summary.after + std::ssize(items) + 1 != sequence) Fields::refuse("entries");
  summary.records.reserve(items.size());
  for (const Json& item : items) {
    const std::int64_t next = summary.after + std::ssize(summary.records) + 1;
    summary.records.push_back(record_from_json(Fields(item), next));
  }
  return summary;
}

LogEntry decode(std::string_view text, std::string_view name, WithSummary with_summary) {
  const Json json = parse_json(text, ErrorCode::kDamaged, "it");
  const Fields fields(json);
  refuse_newer_format(fields, name);
  if (const auto features = fields.texts("requires"); !features.empty()) {
    throw make_error(ErrorCode::kUnsupported,
                     "{} requires {}, which stepwell {} does not have; use a newer stepwell", name,
                     join(features, ", "), version());
  }

  LogEntry entry;
  const std::int64_t sequence = fields.integer("sequence", 1, kMaxSequence);
  entry.record = record_from_json(fields, sequence);
  entry.run_id = fields.name("run");
  entry.checksum = stated_checksum(text);
  entry.previous = fields.text("previous");
  entry.token = fields.name("token");
  entry.latest = fields.text("latest");
  entry.builds_on = sequence - 1;
  if (!fields.has("summary")) return entry;
  const Fields summary = fields.object("summary");
  const bool regular = sequence % kSummaryEvery == 0;
  entry.summarises_state = summary.has("state");
  if (!regular && !entry.summarises_state) return entry;
  entry.builds_on = entry.summarises_state ? 0 : summary.integer("after", 0, sequence - 1);
  if (with_summary == WithSummary::kYes || !regular)
    entry.summary = decode_summary(summary, sequence);
  return entry;
}

}  // namespace

LogEntry decode_entry(std::string_view text, std::string_view name, WithSummary with_summary) {
  if (text.size() > kMaxEntryBytes) {
    throw make_error(ErrorCode::kDamaged, "{} is longer than {}", name,
                     format_bytes(kMaxEntryBytes));
  }
  verify_checksum(text, name);
  try {
    return decode(text, name, with_summary);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kDamaged) throw;
    throw make_error(ErrorCode::kDamaged, "{} is damaged: {}", name, error.what());
  }
}

std::string stated_checksum(std::string_view text) {
  text.remove_prefix(std::min(text.size(), std::string_view(R"({"checksum":")").size()));
  return std::string(text.substr(0, text.find('"')));
}

std::string encode_body(const Envelope& envelope, const entry::Change& change) {
  Json body = record_to_json(change, envelope.unix_ms);
  body["format"] = kLogFormat;
  body["run"] = envelope.run_id;
  body["sequence"] = envelope.sequence;
  body["previous"] = envelope.previous.empty() ? Json() : Json(envelope.previous);
  body["token"] = envelope.token;
  body["latest"] = envelope.latest ? Json(envelope.latest->folder()) : Json();
  return dump_json(body);
}

std::string seal_entry(std::string_view body, std::string_view summary) {
  if (summary.empty()) return add_checksum(std::string(body));
  return add_checksum(
      fmt::format(R"({},"summary":{}}})", body.substr(0, body.size() - 1), summary));
}

std::string encode_record(const LogRecord& record) {
  STEPWELL_CHECK(record.change.has_value());
  return dump_json(record_to_json(*record.change, record.unix_ms));
}

std::string encode_summary(const RunState& state) {
  return R"({"state":)" + state_to_text(state) + "}";
}

entry::Change as_logged(const entry::Change& change) {
  try {
    const Json json = parse_json(dump_json(record_to_json(change, 0)), ErrorCode::kDamaged, "it");
    return *record_from_json(Fields(json), 0).change;
  } catch (const Error& error) {
    throw make_error(ErrorCode::kInvalid, "the log cannot hold this entry: {}", error.what());
  }
}

}  // namespace stepwell
