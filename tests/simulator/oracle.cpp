#include "tests/simulator/oracle.h"

#include <algorithm>
#include <charconv>

#include "base/hash.h"
#include "tests/simulator/world.h"

namespace stepwell::sim {
namespace {

constexpr auto kNowhere = std::string_view::npos;

std::string_view after(std::string_view text, std::string_view mark) {
  const std::size_t at = text.find(mark);
  return at == kNowhere ? "" : text.substr(at + mark.size());
}

std::string_view before(std::string_view text, std::string_view mark) {
  return text.substr(0, text.find(mark));
}

std::string_view text_after(std::string_view text, std::string_view mark) {
  return before(after(text, mark), "\"");
}

std::int64_t number_at(std::string_view text) {
  std::int64_t number = -1;
  std::from_chars(text.data(), text.data() + text.size(), number);
  return number;
}

std::string log_key(std::size_t sequence) { return fmt::format("log/{:012}.json", sequence); }

// An id is STEP-OWNER-ATTEMPT.
std::string_view owner_of(std::string_view id) { return before(after(id, "-"), "-"); }

std::pair<std::int64_t, std::int64_t> order_of(std::string_view id) {
  return {number_at(id), number_at(id.substr(id.rfind('-') + 1))};
}

std::string checkpoint_of(std::string_view key) {
  return std::string(key.starts_with("steps/") ? before(after(key, "/"), "/") : "");
}

}  // namespace

void Oracle::writing(const std::string& key, const std::string& content, const Process& author) {
  if (key.starts_with("log/")) {
    logging(key, content, author);
  } else if (key.starts_with("live/pin-")) {
    renewed(std::string(before(after(key, "-"), ".")));
  } else if (state_.live.contains(checkpoint_of(key))) {
    world_.fail("{} was changed after its checkpoint was published", key);
  }
}

void Oracle::removing(const std::string& key, const Object& object, const Process& remover) {
  if (key.starts_with("log/")) world_.fail("{} was deleted", key);
  const std::string id = checkpoint_of(key);
  if (id.empty()) return;
  world_.count("files deleted");
  // A rank takes back a shard that it failed to write. No writer was told of that one.
  if (object.author == &remover && key.ends_with(".safetensors") && !find("publish", id)) return;
  const std::optional<std::size_t> death = death_of(id);
  if (!death) {
    world_.fail("{} was deleted without its log entry", key);
  } else if (!is_durable(*death)) {
    world_.fail("{} was deleted though {} is not durable", key, log_key(*death));
  }
}

void Oracle::power_was_lost() {
  // `logging` has seen to it that only the last entry can be lost.
  if (entries_.empty() || disk_.contains(log_key(entries_.size()))) return;
  world_.count("log entries lost with the power");
  entries_.pop_back();
  state_ = {};
  for (const Entry& entry : entries_) apply(entry);
}

void Oracle::purged(const std::string& key) {
  world_.count("log entries purged");
  purged_.insert(key);
  for (std::size_t at = entries_.size(); at > 0; at = entries_[at - 1].builds_on) {
    if (key == log_key(at)) world_.fail("{} was purged though the newest checkpoint needs it", key);
  }
}

Instant Oracle::newest_saved_at() const {
  // The last entry may yet be lost with the power.
  for (std::size_t at = entries_.size(); at > 0; --at) {
    if (entries_[at - 1].kind == "publish" && is_durable(at)) return entries_[at - 1].saved_at;
  }
  return {};
}

void Oracle::generation_was_formed(const std::string& owner, int job, std::int64_t generation) {
  generations_[owner] = {job, generation};
}

void Oracle::generation_was_refused(const std::string& owner) {
  const auto [job, generation] = generations_[owner];
  const auto [owning_job, owning_generation] = generations_[state_.owner];
  if (job == owning_job && owning_generation < generation) {
    world_.fail("generation {} was refused a run that its own job holds", generation);
  }
  if (job == owning_job && owning_generation > generation)
    world_.count("zombie generations fenced");
}

void Oracle::job_was_told_published(const std::string& id) {
  const std::optional<std::size_t> sequence = find("publish", id);
  if (!sequence || !is_durable(*sequence)) {
    world_.fail("a job was told that {} is published, but that is not durable", id);
  }
}

void Oracle::reader_was_told_retired(const std::string& id, const Process& reader, bool could_pin) {
  world_.count("reads that found a checkpoint retired");
  if (!find("publish", id) || state_.live.contains(id)) {
    world_.fail("{} was told that {} is retired, which it is not", reader.name, id);
  }
  const bool pinned = std::ranges::any_of(entries_, [&](const Entry& entry) {
    return entry.kind == "pin" && entry.id == id && entry.author == &reader;
  });
  const bool lapsed = std::ranges::any_of(entries_, [&](const Entry& entry) {
    return entry.kind == "unpin" && entry.id == id && entry.flag;
  });
  if (could_pin && !(pinned && lapsed)) {
    world_.fail("{} lost {} though no pin of its own has lapsed", reader.name, id);
  }
}

void Oracle::reader_listed(const std::set<std::string>& ids) {
  if (ids != state_.live) world_.fail("a reader lists other checkpoints than the log holds");
}

bool Oracle::completed_at(std::int64_t step) const {
  return state_.completed && number_at(state_.newest) == step;
}

void Oracle::logging(const std::string& key, std::string_view text, const Process& author) {
  // A stalled writer can fill a purged number. That is no entry, so whoever acts on it is caught.
  if (purged_.contains(key)) {
    world_.count("purged numbers filled again");
    has_strays_ = true;
    return;
  }
  if (key != log_key(entries_.size() + 1)) {
    world_.fail("{} does not follow the log's {} entries", key, entries_.size());
  } else if (!entries_.empty() && !is_durable(entries_.size())) {
    world_.fail("{} was written though the entry before it is not durable", key);
  }
  const std::size_t summary = text.find(R"("summary":)");
  std::size_t builds_on = entries_.size();
  if (summary != kNowhere) {
    world_.count("summaries");
    const std::string_view span = after(text, R"("summary":{"after":)");
    builds_on = span.empty() ? 0 : static_cast<std::size_t>(number_at(span));
    if ((entries_.size() + 1) % 32 != 0) world_.fail("{} has a summary out of turn", key);
  }
  text = text.substr(0, summary);

  Entry entry{.kind = std::string(text_after(text, R"("kind":")")),
              .owner = std::string(text_after(text, R"("owner":")")),
              .id = std::string(text_after(text, R"("id":")")),
              .author = &author,
              .builds_on = builds_on};
  if (entry.kind == "publish" || entry.kind == "abandon") entry.owner = owner_of(entry.id);
  if (entry.kind == "pin" || entry.kind == "unpin") entry.pin = text_after(text, R"("pin":")");
  if (entry.kind == "pin") entry.evaluator = text_after(text, R"("evaluator":")");
  if (entry.kind == "score") entry.evaluator = text_after(text, R"("name":")");
  if (entry.kind == "unpin") {
    entry.flag = text.find(R"("lapsed":true)") != kNowhere;
    if (state_.pins.contains(entry.pin)) entry.id = state_.pins[entry.pin];
  }
  if (entry.kind == "finish") entry.flag = text_after(text, R"("outcome":")") == "completed";
  if (entry.kind == "resume") entry.flag = !text_after(text, R"("from":")").empty();
  if (entry.kind == "retire") {
    for (std::string_view rest = before(after(text, R"("ids":[")"), "]"); !rest.empty();
         rest = after(rest, ",\"")) {
      entry.retired.emplace_back(before(rest, "\""));
    }
  }
  check_entry(entry, text);
  if (const auto manifest = disk_.find("steps/" + entry.id + "/manifest.json");
      manifest != disk_.end()) {
    entry.saved_at = manifest->second.touched_at;
  }
  count(entry);
  apply(entry);
  entries_.push_back(std::move(entry));
}

void Oracle::check_entry(const Entry& entry, std::string_view text) {
  if (entry.kind == "claim") check_succession(entry);
  if (entry.kind != "claim" && !entry.owner.empty()) check_owner(entry);
  if (entry.kind == "publish" || entry.kind == "abandon") {
    if (find("publish", entry.id) || death_of(entry.id)) {
      world_.fail("the attempt {} was settled twice", entry.id);
    }
  }
  if (entry.kind == "publish") check_whole(entry.id, text_after(text, R"("manifest_hash":")"));
  for (const std::string& id : entry.retired) check_retire(id);
  if ((entry.kind == "pin" || entry.kind == "resume") && !state_.live.contains(entry.id)) {
    world_.fail("a {} names {}, which is not live", entry.kind, entry.id);
  }
  if (entry.kind == "resume" && !entry.flag && entry.id != state_.newest) {
    world_.fail("a job resumed from {}, not from {}", entry.id, state_.newest);
  }
  if (entry.kind == "pin") {
    const std::chrono::milliseconds timeout(number_at(after(text, R"("timeout_ms":)")));
    renewals_[entry.pin] = {timeout, world_.now(), Duration::zero(), entry.author};
    if (!entry.evaluator.empty()) check_taking(entry);
  }
  if (entry.kind == "unpin" && entry.flag) check_lapse(entry.pin);
}

void Oracle::check_succession(const Entry& claim) {
  const auto [job, generation] = generations_[claim.owner];
  const auto [owning_job, owning_generation] = generations_[state_.owner];
  if (generation > 1 && (job != owning_job || owning_generation > generation)) {
    world_.fail("a regroup took the run from a later generation or another job");
  }
}

void Oracle::check_owner(const Entry& entry) {
  if (entry.owner != state_.owner) {
    world_.fail("a replaced owner, {}, logged a {}", entry.owner, entry.kind);
  } else if (state_.finished && entry.kind != "retire") {
    world_.fail("{} logged a {} after its finish", entry.owner, entry.kind);
  }
}

void Oracle::check_whole(const std::string& id, std::string_view manifest_hash) {
  const auto require = [&](std::string_view key, std::optional<std::int64_t> size) {
    const auto found = disk_.find(key);
    if (found == disk_.end() || (size && std::cmp_not_equal(found->second.size, *size))) {
      world_.fail("{} was published though {} is missing or short", id, key);
      return std::string_view();
    }
    if (!found->second.durable) world_.fail("{} was published though {} is not durable", id, key);
    return std::string_view(*found->second.content);
  };
  const std::string_view manifest = require("steps/" + id + "/manifest.json", std::nullopt);
  if (hash_text(manifest).tagged() != manifest_hash) {
    world_.fail("{} was published with the hash of another manifest", id);
  }
  std::int64_t shards = 0;
  constexpr std::string_view kPath = R"("path":")";
  for (std::string_view rest = after(manifest, kPath); !rest.empty(); rest = after(rest, kPath)) {
    const std::string_view key = before(rest, "\"");
    const std::string_view content = require(key, number_at(after(rest, R"("size":)")));
    if (hash_text(content).hex() != text_after(rest, R"("blocks":[")")) {
      world_.fail("{} was published though {} fails its hash", id, key);
    }
    if (key.ends_with(".safetensors")) ++shards;
  }
  if (shards != number_at(after(manifest, R"("ranks":)"))) {
    world_.fail("{} was published without a shard from every rank", id);
  }
}

void Oracle::check_retire(const std::string& id) {
  if (!state_.live.contains(id)) world_.fail("{} was retired though it is not live", id);
  if (id == state_.newest) world_.fail("the newest checkpoint, {}, was retired", id);
  for (const auto& [token, pinned] : state_.pins) {
    if (pinned == id) world_.fail("{} was retired while pinned by {}", id, token);
  }
}

void Oracle::check_taking(const Entry& pin) {
  for (const Entry& earlier : entries_) {
    if (earlier.id != pin.id || earlier.evaluator != pin.evaluator) continue;
    if (earlier.kind == "score" || state_.pins.contains(earlier.pin)) {
      world_.fail("{} went to two evaluators named {}", pin.id, pin.evaluator);
    }
    if (earlier.author != pin.author) world_.count("checkpoints taken over from a peer");
  }
}

void Oracle::check_lapse(const std::string& token) {
  renewed(token);
  const Renewals& pin = renewals_[token];
  if (pin.longest_gap >= pin.timeout || !pin.holder->alive) return;
  world_.fail("the pin {} lapsed while it was alive", token);
}

void Oracle::renewed(const std::string& token) {
  Renewals& pin = renewals_[token];
  pin.longest_gap = std::max(pin.longest_gap, world_.now() - pin.last);
  pin.last = world_.now();
}

void Oracle::count(const Entry& entry) {
  world_.count("log entries");
  if (entry.kind == "claim" && !state_.owner.empty() && !state_.finished) {
    const auto claim = std::find_if(entries_.rbegin(), entries_.rend(),
                                    [](const Entry& earlier) { return earlier.kind == "claim"; });
    world_.count(claim->author->alive ? "takeovers of live owners" : "takeovers of dead owners");
  }
  if (entry.kind == "publish") world_.count("publishes");
  if (entry.kind == "abandon") world_.count("abandons");
  if (entry.kind == "resume") world_.count(entry.flag ? "roll-backs" : "resumes");
  if (entry.kind == "retire") world_.count(entry.owner.empty() ? "retires by gc" : "retires");
  if (entry.kind == "pin") world_.count("pins");
  if (entry.kind == "unpin" && entry.flag) world_.count("pins that lapsed");
  if (entry.kind == "score") world_.count("scores");
}

void Oracle::apply(const Entry& entry) {
  if (entry.kind == "claim") {
    state_.owner = entry.owner;
    state_.finished = state_.completed = false;
  }
  if (entry.kind == "finish") {
    state_.finished = true;
    state_.completed = entry.flag;
  }
  if (entry.kind == "publish") state_.live.insert(entry.id);
  if (entry.kind == "publish" || entry.kind == "resume") state_.newest = entry.id;
  if (entry.kind == "pin") state_.pins[entry.pin] = entry.id;
  if (entry.kind == "unpin") state_.pins.erase(entry.pin);
  for (const std::string& id : entry.retired) state_.live.erase(id);
}

std::optional<std::size_t> Oracle::death_of(const std::string& id) const {
  const std::string_view owner = owner_of(id);
  bool claimed = false;
  bool published = false;
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    const Entry& entry = entries_[i];
    published = published || (entry.kind == "publish" && entry.id == id);
    if (published) {
      if (std::ranges::count(entry.retired, id) > 0) return i + 1;
      continue;
    }
    const bool settles = entry.kind == "publish" || entry.kind == "abandon";
    if (claimed && (entry.kind == "claim" || entry.kind == "finish")) return i + 1;
    if (settles && entry.owner == owner && order_of(entry.id) >= order_of(id)) return i + 1;
    claimed = claimed || (entry.kind == "claim" && entry.owner == owner);
  }
  return std::nullopt;
}

std::optional<std::size_t> Oracle::find(std::string_view kind, const std::string& id) const {
  for (std::size_t i = 0; i < entries_.size(); ++i) {
    if (entries_[i].id == id && entries_[i].kind == kind) return i + 1;
  }
  return std::nullopt;
}

bool Oracle::is_durable(std::size_t sequence) const {
  if (sequence < entries_.size()) return true;
  const auto found = disk_.find(log_key(sequence));
  return found != disk_.end() && found->second.durable;
}

}  // namespace stepwell::sim
