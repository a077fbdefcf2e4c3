#include "storage/run/reading/stacks.h"

#include "base/error.h"
#include "storage/run/reading/status.h"

namespace stepwell {
namespace {

constexpr Duration kStacksPatience = std::chrono::seconds(30);

// Takes its request back, however the asking ends.
class StackRequest {
 public:
  StackRequest(Store& store, const Env& env, const std::string& owner)
      : store_(store),
        key_(stack_request_key(owner)),
        content_("\"" + env.random_hex(16) + "\"\n") {}
  StackRequest(const StackRequest&) = delete;
  StackRequest& operator=(const StackRequest&) = delete;

  ~StackRequest() {
    try {
      if (made_) store_.remove({key_});
    } catch (const Error& /*a collection removes it*/) {  // NOLINT(bugprone-empty-catch)
    }
  }

  // Again if it is gone: another asker takes back whichever request is there.
  void make() {
    if (made_ && store_.size(key_)) return;
    try {
      store_.put(key_, content_);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kDenied) throw;
      throw make_error(error.code(), "asking for stacks needs the right to write to the run: {}",
                       error.what());
    }
    made_ = true;
  }

 private:
  Store& store_;
  std::string key_;
  std::string content_;
  bool made_ = false;
};

entry::Claim require_live_job(RunView& view) {
  const RunStatus status = run_status(view);
  return view.with_log([&](const RunLog& log) {
    if (has_live_owner(status.state) && !log.state().is_copy()) return *log.state().claim;
    throw make_error(
        status.state == RunStatus::State::kDamaged ? ErrorCode::kDamaged : ErrorCode::kNotFound,
        "there is no live job to ask for its stacks: {}", status.explanation);
  });
}

}  // namespace

RunStatus::Inspection ask_for_stacks(RunView& view) {
  const entry::Claim claim = require_live_job(view);
  Store& store = *view.store();
  const Clock& clock = *view.env().clock;
  const Duration patience = kStacksPatience + store.absence_lag() + store.change_lag();
  const Instant deadline = clock.now() + patience;
  StackRequest request(store, view.env(), claim.owner);
  std::optional<std::int64_t> answered_before;
  std::optional<std::uint64_t> counter;
  for (; clock.now() < deadline; clock.sleep(view.poll_interval())) {
    const bool ended = view.with_log([&](RunLog& log) {
      const RunState& run = log.refresh();
      return run.finish || run.claim->owner != claim.owner;
    });
    if (ended) {
      throw make_error(ErrorCode::kNotFound, "the job ({}) ended before it gave its stacks",
                       claim.process.str());
    }
    const std::optional<Heartbeat> beat = read_heartbeat(store, claim.owner);
    // Only a moving heartbeat shows that the run is still here, to be written to.
    if (!beat || std::exchange(counter, beat->counter) == beat->counter) continue;
    if (!beat->inspections) {
      throw make_error(ErrorCode::kUnsupported,
                       "the job ({}) runs an earlier stepwell, which cannot be asked for its "
                       "stacks; start it again with this one",
                       claim.process.str());
    }
    if (!answered_before) answered_before = beat->inspections;
    if (beat->inspections > answered_before && beat->inspection) return *beat->inspection;
    request.make();
  }
  throw make_error(ErrorCode::kTimeout,
                   "the job ({}) did not give its stacks within {}; `stepwell status` says whether "
                   "it is still alive",
                   claim.process.str(), format_duration(patience));
}

RunStatus::Inspection ask_for_stacks(const std::string& location) {
  const auto view = std::make_shared<RunView>(location, ReaderOptions{}, Env::system(), open_store);
  return ask_for_stacks(*view);
}

}  // namespace stepwell
