#include "worker/check_options.h"

#include "base/bytes.h"
#include "base/error.h"
#include "base/text.h"

namespace stepwell {
namespace {

using namespace std::chrono_literals;

constexpr int kMaxLanes = 1 << 20;
constexpr Duration kLongestTime = 24h * 3650;
// The log repeats the identity, so it has to stay small.
constexpr std::size_t kMaxIdentityBytes = 256 * kKiB;

void require(bool holds, std::string_view option, std::string_view range) {
  if (!holds) throw make_error(ErrorCode::kInvalid, "{} must be {}", option, range);
}

void require_time(std::string_view option, Duration value, Duration least) {
  require(value >= least && value <= kLongestTime, option,
          fmt::format("between {} and 10 years", format_duration(least)));
}

}  // namespace

void check_text(std::string_view what, std::string_view text, std::size_t max_bytes) {
  if (text.size() > max_bytes) require(false, what, "at most " + format_bytes(max_bytes));
  require(is_utf8(text), what, "UTF-8 text");
}

void check_options(const RunOptions& options) {
  const CheckpointOptions& checkpoint = options.checkpoint;
  require(options.steps >= 0, "the number of steps", "0 or more");
  require(checkpoint.every_steps >= 0, "checkpoint.every", "0 or more steps");
  require_time("checkpoint.every", checkpoint.every_time, 0s);
  require(checkpoint.in_memory_steps >= 0, "checkpoint.in_memory", "0 or more steps");
  require_time("checkpoint.in_memory", checkpoint.in_memory_time, 0s);
  require(checkpoint.shards >= 0, "checkpoint.shards", "0 (all ranks) or more");
  require(checkpoint.memory == 0 || checkpoint.memory >= 16 * kMiB, "checkpoint.memory",
          "16 MiB or more");
  require(checkpoint.copies >= 0 && checkpoint.copies <= 100, "checkpoint.copies", "from 0 to 100");
  require(checkpoint.max_failures >= 1, "checkpoint.max_failures", "1 or more");
  require(checkpoint.retry_after >= 0s && checkpoint.retry_after <= 24h, "checkpoint.retry_after",
          "at most 24 h");
  require_time("train.max_time", options.max_time, 0s);

  const Keep& keep = options.keep;
  require(keep.last >= 1 || keep.last == Keep::kAll, "keep.last", "1 or more, or all");
  require(keep.every >= 0, "keep.every", "0 or more steps");
  require(keep.unscored >= 0, "keep.unscored", "0 or more");
  require(!keep.best || !keep.best->metric.empty(), "keep.best.metric", "a metric's name");
  require_time("keep.grace", keep.grace, 0s);

  require_time("timeouts.rank", options.timeouts.rank, 100ms);
  require_time("timeouts.owner", options.timeouts.owner, 100ms);
  require_time("timeouts.start", options.timeouts.start, 100ms);
  require_time("timeouts.save", options.timeouts.save, 100ms);
  require_time("timeouts.writer", options.timeouts.writer, 100ms);
  if (options.timeouts.step != 0s) require_time("timeouts.step", options.timeouts.step, 100ms);

  const int lanes = options.gradients.lanes;
  require(lanes >= 1 && lanes <= kMaxLanes, "train.lanes", fmt::format("from 1 to {}", kMaxLanes));
  const GradientOptions& gradients = options.gradients;
  require(gradients.audit_steps >= 0, "train.audit", "0 or more steps");
  require(!gradients.in_place || (gradients.reduce == Reduce::kExact && !gradients.device.is_gpu()),
          "gradients.in_place", "off except with the exact sum on CPUs");
  require(gradients.audit_steps == 0 || (gradients.count > 0 && gradients.reduce == Reduce::kExact),
          "train.audit", "off without the exact sum, which alone keeps each lane's gradient apart");
  const bool narrow = gradients.dtype == DType::kBF16 || gradients.dtype == DType::kF16;
  require(gradients.dtype == DType::kF32 || (narrow && gradients.device.is_gpu()),
          "the type of gradients", "F32, or on a GPU also BF16 or F16");

  std::string identity;
  for (const auto& [key, value] : options.identity) identity.append(key).append(" ").append(value);
  check_text("the run's identity", identity, kMaxIdentityBytes);
}

}  // namespace stepwell
