#include "storage/run/curves/stall_json.h"

#include <algorithm>
#include <span>

#include "base/bytes.h"

namespace stepwell {
namespace {

constexpr std::size_t kMaxSummaryBytes = 4 * kKiB;
constexpr std::size_t kMaxStoredStacks = 16;
constexpr std::size_t kMaxStoredRanks = 1024;
constexpr std::size_t kMaxStoredTexts = 64;
constexpr std::size_t kMaxStoredTextBytes = 256;

template <typename Item>
std::span<const Item> at_most(const std::vector<Item>& items, std::size_t count) {
  return std::span(items).first(std::min(items.size(), count));
}

}  // namespace

Json encode_ranks(const std::vector<int>& ranks) {
  Json out = Json::array();
  for (const int rank : at_most(ranks, kMaxStoredRanks)) out.push_back(rank);
  return out;
}

std::vector<int> decode_ranks(const Json::array_t& ranks) {
  std::vector<int> all;
  for (const Json& rank : ranks) {
    if (!rank.is_number_unsigned() || rank.get<std::uint64_t>() >= INT32_MAX) {
      Fields::refuse("ranks");
    }
    all.push_back(rank.get<int>());
  }
  return all;
}

Json encode_texts(const std::vector<std::string>& texts) {
  Json out = Json::array();
  for (const std::string& text : at_most(texts, kMaxStoredTexts)) {
    out.push_back(text.substr(0, kMaxStoredTextBytes));
  }
  return out;
}

Json encode_inspection(const RunStatus::Inspection& inspection) {
  Json out{{"diagnosis", inspection.diagnosis.substr(0, kMaxSummaryBytes)},
           {"culprits", encode_ranks(inspection.culprits)},
           {"hosts", encode_texts(inspection.hosts)}};
  for (const RunStatus::Stack& stack : at_most(inspection.stacks, kMaxStoredStacks)) {
    out["stacks"].push_back({{"count", stack.count},
                             {"ranks", encode_ranks(stack.ranks)},
                             {"lines", encode_texts(stack.lines)}});
  }
  return out;
}

RunStatus::Inspection decode_inspection(const Fields& in) {
  RunStatus::Inspection inspection{in.text("diagnosis"), decode_ranks(in.array("culprits")),
                                   in.texts("hosts")};
  for (const Json& item : in.array("stacks")) {
    const Fields stack(item);
    inspection.stacks.push_back(
        {stack.small_integer("count"), decode_ranks(stack.array("ranks")), stack.texts("lines")});
  }
  return inspection;
}

Json encode_stall(const RunStatus::Stall& stall) {
  Json out = encode_inspection(stall.found);
  out["since_ms"] = stall.since_unix_ms;
  out["length_ms"] = to_milliseconds(stall.length);
  out["step"] = std::clamp<std::int64_t>(stall.step, 0, Fields::kLargest);
  return out;
}

RunStatus::Stall decode_stall(const Fields& in) {
  return {in.integer("since_ms", -Fields::kLargest), in.milliseconds("length_ms"),
          in.integer("step"), decode_inspection(in)};
}

}  // namespace stepwell
