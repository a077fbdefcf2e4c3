#include "transport/elastic_group.h"

#include <algorithm>

#include "base/error.h"
#include "base/machine.h"
#include "base/text.h"
#include "base/words.h"
#include "transport/sum/sums.h"

namespace stepwell {

std::shared_ptr<ElasticGroup> ElasticGroup::of_this_process() {
  // As MemberStart::encode writes it.
  const std::optional<std::string> start = environment_variable("STEPWELL_MEMBER");
  if (!start) return nullptr;
  std::vector<std::int64_t> numbers;
  for (const std::string_view word : split(*start, ",")) {
    numbers.push_back(parse_integer(word).value_or(-1));
  }
  if (numbers.size() != 4 || std::ranges::min(numbers) < 0) {
    throw invalid("STEPWELL_MEMBER is for `stepwell launch` to set; unset it");
  }
  static const auto group =
      std::make_shared<ElasticGroup>(numbers[0], numbers[1], numbers[2], numbers[3]);
  return group;
}

std::unique_ptr<Network> ElasticGroup::make_network() { return nullptr; }

void ElasticGroup::take_for_run() {
  if (!taken_.exchange(true)) return;
  throw invalid("an elastic job has one run; start a job for each, or turn `elastic` off");
}

Error ElasticGroup::refusal(std::string_view what) {
  return invalid(
      "an elastic job cannot have collectives of its own, which would not outlive a lost rank, and "
      "this one uses {}. Leave that out, or use `in_memory` in place of `elastic`",
      what);
}

}  // namespace stepwell
