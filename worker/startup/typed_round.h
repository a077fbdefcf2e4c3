#pragma once

#include "base/error.h"
#include "base/wire.h"
#include "worker/control/rank_link.h"

namespace stepwell {

template <typename T>
[[nodiscard]] T decode_payload(std::string_view bytes) {
  auto value = wire::decode<T>(bytes);
  if (!value) {
    throw Error(ErrorCode::kMismatch,
                "the ranks are out of step at start-up; install one version on every host");
  }
  return std::move(*value);
}

template <typename T>
[[nodiscard]] std::vector<T> decode_payloads(const std::vector<std::string>& payloads) {
  std::vector<T> values;
  values.reserve(payloads.size());
  for (const std::string& payload : payloads) values.push_back(decode_payload<T>(payload));
  return values;
}

// RankLink::round with values for payloads. `answer` runs on rank 0 only.
template <typename Part, typename Answer>
auto typed_round(RankLink& link, std::string_view what, const Part& part, Answer answer) {
  using Result = std::invoke_result_t<Answer, const std::vector<Part>&>;
  return decode_payload<Result>(link.round(what, wire::encode(part), [&](const auto& payloads) {
    return wire::encode(answer(decode_payloads<Part>(payloads)));
  }));
}

// The same for RankLink::scatter: `answer` returns a vector with a value for each rank.
template <typename Part, typename Answer>
auto scatter_round(RankLink& link, std::string_view what, const Part& part, Answer answer) {
  using Result = typename std::invoke_result_t<Answer, const std::vector<Part>&>::value_type;
  return decode_payload<Result>(link.scatter(what, wire::encode(part), [&](const auto& payloads) {
    std::vector<std::string> results;
    for (const auto& result : answer(decode_payloads<Part>(payloads))) {
      results.push_back(wire::encode<Result>(result));
    }
    return results;
  }));
}

}  // namespace stepwell
