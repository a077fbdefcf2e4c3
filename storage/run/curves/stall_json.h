#pragma once

#include <stepwell/reader.h>

#include "storage/run/log/fields.h"

// Stalls and stacks as heartbeats and job records hold them. Long texts and lists are cut short.
namespace stepwell {

[[nodiscard]] Json encode_inspection(const RunStatus::Inspection& inspection);
[[nodiscard]] RunStatus::Inspection decode_inspection(const Fields& in);

[[nodiscard]] Json encode_stall(const RunStatus::Stall& stall);
[[nodiscard]] RunStatus::Stall decode_stall(const Fields& in);

[[nodiscard]] Json encode_ranks(const std::vector<int>& ranks);
[[nodiscard]] std::vector<int> decode_ranks(const Json::array_t& ranks);

[[nodiscard]] Json encode_texts(const std::vector<std::string>& texts);

}  // namespace stepwell
