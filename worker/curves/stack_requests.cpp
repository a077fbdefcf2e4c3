#include "worker/curves/stack_requests.h"

namespace stepwell {
namespace {

constexpr Duration kAnswerKept = std::chrono::seconds(15);
constexpr std::uint64_t kMaxStackRequestBytes = kKiB;

}  // namespace

StackRequests::StackRequests(std::shared_ptr<Store> store, const entry::Claim& claim) {
  const Duration interval = std::chrono::seconds(store->is_local() ? 1 : 5);
  thread_.when_idle(interval, [store = std::move(store), key = stack_request_key(claim.owner),
                               asked = asked_, last = std::make_shared<std::string>()] {
    try {
      const std::optional<std::string> request = store->read(key, kMaxStackRequestBytes);
      if (request && std::exchange(*last, *request) != *request) *asked = true;
    } catch (...) {  // NOLINT(bugprone-empty-catch)
      // The asker says that no answer came, and the heartbeat warns of failing storage.
    }
  });
}

void StackRequests::answer(RunStatus::Inspection inspection, Instant now) {
  ++answers_;
  answer_ = std::move(inspection);
  answered_at_ = now;
}

void StackRequests::describe(Instant now, Heartbeat& heartbeat) {
  if (now - answered_at_ > kAnswerKept) answer_.reset();
  heartbeat.inspections = answers_;
  heartbeat.inspection = answer_;
}

}  // namespace stepwell
