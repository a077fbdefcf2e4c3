#include "tools/copy/destination.h"

#include <algorithm>
#include <cmath>
#include <condition_variable>
#include <limits>
#include <mutex>
#include <ranges>

#include "base/error.h"
#include "base/text.h"
#include "storage/run/log/codec.h"
#include "storage/run/log/log_files.h"
#include "storage/run/ownership/claim.h"
#include "storage/run/ownership/heartbeat.h"
#include "storage/run/retention/reserve.h"

namespace stepwell {
namespace {

constexpr Duration kOwnerTimeout = std::chrono::seconds(30);

std::jthread keep_beating(std::shared_ptr<Store> store, Env env, const entry::Claim& claim) {
  return std::jthread([store = std::move(store), env = std::move(env), owner = claim.owner,
                       interval = claim.beat_interval](const std::stop_token& stop) {
    std::mutex mutex;
    std::condition_variable_any never;
    std::unique_lock lock(mutex);
    Heartbeat beat;
    bool warned = false;
    do {
      ++beat.counter;
      beat.unix_ms = env.clock->unix_ms();
      try {
        write_heartbeat(*store, owner, beat);
      } catch (const Error& error) {
        if (error.code() != ErrorCode::kInterrupted && !std::exchange(warned, true)) {
          env.log.warn("cannot show others that this copy is under way: {}", error.what());
        }
      }
    } while (!never.wait_for(lock, stop, interval, [&] { return stop.stop_requested(); }));
  });
}

// Whoever types `cp runs/a backups/` expects backups/a, and not log/ and steps/ among their files.
void require_no_other_files(Store& store) {
  constexpr std::size_t kListed = 100;
  for (const ListItem& item : store.list("", {.limit = kListed})) {
    const std::string& name = item.name;
    if (name == "log" || name == "steps" || name == "live") continue;
    if (name.starts_with('.') || name == "lost+found") continue;
    throw make_error(ErrorCode::kInvalid,
                     "cannot copy to {}: it holds other things, such as {}, and would itself "
                     "become the run; give a new location, such as {}",
                     store.url(""), printable(name), store.url("NAME"));
  }
}

bool is_same_holder(const std::optional<entry::Claim>& a, const std::optional<entry::Claim>& b) {
  if (!a || !b) return !a && !b;
  return a->owner == b->owner && a->process.host == b->process.host &&
         a->process.pid == b->process.pid && a->process.start_ticks == b->process.start_ticks;
}

bool includes(const entry::Score* have, const entry::Score& wanted) {
  return have != nullptr && std::ranges::all_of(wanted.metrics, [&](const auto& metric) {
           const auto found = have->metrics.find(metric.first);
           return found != have->metrics.end() &&
                  (found->second == metric.second ||
                   (std::isnan(found->second) && std::isnan(metric.second)));
         });
}

// Why each checkpoint of `copy` is to be passed over; empty for a normal one.
std::vector<std::string> wanted_marks(const RunState& copy, const RunState& source) {
  std::vector<std::string> marks(copy.checkpoints.size());
  const CheckpointRecord* latest = source.latest();
  const CheckpointRecord* end = latest != nullptr ? copy.find(latest->published.id) : nullptr;
  std::int64_t lowest_later = std::numeric_limits<std::int64_t>::max();
  for (std::size_t i = marks.size(); i-- > 0;) {
    const CheckpointRecord& here = copy.checkpoints[i];
    const std::int64_t step = here.published.id.step;
    const CheckpointRecord* there = source.find(here.published.id);
    marks[i] = (there != nullptr ? *there : here).passed_over;
    // The source may have gone back past this one and then removed it.
    const bool overtaken =
        step >= lowest_later || (end != nullptr && here.sequence > end->sequence);
    if (there == nullptr && marks[i].empty() && overtaken) marks[i] = "a later job went back";
    if (marks[i].empty()) lowest_later = std::min(lowest_later, step);
  }
  return marks;
}

// The next step towards `marks`: a resume clears the mark of one checkpoint and sets all later
// ones.
std::optional<entry::Resume> next_resume(const RunState& copy,
                                         const std::vector<std::string>& marks) {
  entry::Resume resume{.owner = copy.claim->owner};
  for (std::size_t i = 0; i < marks.size(); ++i) {
    const CheckpointRecord& here = copy.checkpoints[i];
    if (marks[i].empty()) resume.checkpoint = here.published.id;
    if (marks[i].empty() == here.passed_over.empty()) continue;
    for (std::size_t later = i; later < marks.size(); ++later) {
      if (marks[later].empty() || marks[later] == copy.checkpoints[later].passed_over) continue;
      resume.reasons[copy.checkpoints[later].published.id.str()] = marks[later];
    }
    return resume;
  }
  return std::nullopt;
}

entry::Finish ending_for(const RunState& copy, const RunState& source) {
  entry::Finish end = source.finish.value_or(entry::Finish{
      .outcome = entry::Finish::Outcome::kStopped, .message = "this copy of its run ends there"});
  end.owner = copy.claim->owner;
  const CheckpointRecord* here = copy.latest();
  const CheckpointRecord* there = source.latest();
  const bool level =
      here != nullptr && there != nullptr && here->published.id == there->published.id;
  if (!source.finish || !level) end.step = here != nullptr ? here->published.id.step : 0;
  return end;
}

}  // namespace

// Lets an entry carry the time of the one that it copies.
class Destination::DatedClock final : public Clock {
 public:
  explicit DatedClock(std::shared_ptr<const Clock> real) : real_(std::move(real)) {}

  [[nodiscard]] Instant now() const override { return real_->now(); }
  [[nodiscard]] std::int64_t unix_ms() const override {
    return date_ != 0 ? date_ : real_->unix_ms();
  }
  void sleep(Duration duration) const override { real_->sleep(duration); }

  // 0 for the present.
  void set_date(std::int64_t unix_ms) { date_ = unix_ms; }

 private:
  std::shared_ptr<const Clock> real_;
  std::int64_t date_ = 0;
};

Destination::Destination(std::shared_ptr<Store> store, Env env, std::string origin,
                         const RunState& source)
    : store_(std::move(store)),
      env_(std::move(env)),
      origin_(std::get<entry::Claim>(as_logged(entry::Claim{.owner = source.claim->owner,
                                                            .copy_of = std::move(origin)}))
                  .copy_of),
      clock_(std::make_shared<DatedClock>(env_.clock)),
      log_(store_, {clock_, env_.random, env_.log}, source.run_id) {
  require_own_copy(source);
  last_claim_ = state().claim;
  probe_store(*store_, env_);
  if (!last_claim_) return;
  try {
    const ClaimRequest request{{.process = this_process(), .owner_timeout = kOwnerTimeout}};
    outwait_owner(*store_, log_, env_, request, last_claim_->owner);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kNotOwner) throw;
    throw make_error(ErrorCode::kNotOwner, "{} is writing to {}; wait for it to end, or stop it",
                     state().claim->process.str(), store_->url(""));
  }
}

void Destination::require_own_copy(const RunState& source) {
  const auto refuse = [&](std::string_view why) {
    return make_error(ErrorCode::kInvalid, "cannot copy to {}: {}; give a new location",
                      store_->url(""), why);
  };
  log_.look_past_end();
  try {
    log_.require_writable();
    if (!state().claim) require_no_orphans(*store_, log_, env_);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kDamaged) throw;
    throw refuse("it holds a run whose log is damaged or missing");
  }
  if (!state().claim) return require_no_other_files(*store_);
  const entry::Claim& claim = *state().claim;
  if (state().run_id != source.run_id) throw refuse("it holds another run");
  if (!state().is_copy()) {
    throw refuse(fmt::format("a job has trained there ({}), and a copy never overwrites that",
                             claim.process.str()));
  }
  if (claim.copy_of != origin_) throw refuse("it holds a copy of " + claim.copy_of);
  if (claim.owner != source.claim->owner && !source.former_owners.contains(claim.owner)) {
    throw refuse("it holds checkpoints of a job that the source does not know");
  }
}

bool Destination::can_take(const CheckpointId& id, const RunState& source) const {
  if (state().is_dead(id)) return false;
  if (state().checkpoints.empty()) return true;
  const CheckpointRecord* last = source.find(state().checkpoints.back().published.id);
  return last == nullptr || last->sequence < source.find(id)->sequence;
}

// Two copies would have the same token, so the log's own fencing is not enough.
void Destination::require_hold(const RunState& run) const {
  if (is_same_holder(run.claim, last_claim_)) return;
  throw make_error(ErrorCode::kNotOwner,
                   "{} took over {} during the copy; what was copied until then is safe",
                   run.claim->process.str(), store_->url(""));
}

void Destination::append(const entry::Change& change) {
  log_.append([&](const RunState& run) {
    require_hold(run);
    return change;
  });
}

void Destination::claim(const std::string& owner, const RunState& source) {
  if (claimed_ && last_claim_->owner == owner) return require_hold(log_.refresh());
  const entry::Claim claim = std::get<entry::Claim>(
      as_logged(entry::Claim{.owner = owner,
                             .process = this_process(),
                             .beat_interval = beat_interval(*store_, kOwnerTimeout),
                             .owner_timeout = kOwnerTimeout,
                             .identity = source.claim->identity,
                             .keep = source.claim->keep,
                             .side_files = {source.side_files.begin(), source.side_files.end()},
                             .copy_of = origin_}));
  append(claim);
  last_claim_ = claim;
  claimed_ = true;
  heartbeat_ = keep_beating(store_, env_, claim);
}

void Destination::publish(const CheckpointRecord& checkpoint, const RunState& source) {
  clock_->set_date(checkpoint.unix_ms);
  append(checkpoint.published);
  clock_->set_date(0);
  if (!checkpoint.passed_over.empty() || state().last_from != source.last_from) copy_marks(source);
  copy_scores(checkpoint);
}

void Destination::copy_scores(const CheckpointRecord& checkpoint) {
  for (const entry::Score& score : checkpoint.scores) {
    const CheckpointRecord* here = state().find(score.id);
    if (here != nullptr && !includes(here->score_by(score.name), score)) append(score);
  }
}

void Destination::copy_marks(const RunState& source) {
  while (next_resume(state(), wanted_marks(state(), source))) {
    // Claiming reads on, so the resume is worked out afterwards.
    claim(last_claim_->owner, source);
    if (const auto resume = next_resume(state(), wanted_marks(state(), source))) append(*resume);
  }
  // So that the job's own command line, `--from` and all, resumes here.
  if (source.last_from.empty() || state().last_from == source.last_from) return;
  claim(last_claim_->owner, source);
  if (const CheckpointRecord* latest = state().latest()) {
    append(entry::Resume{last_claim_->owner, latest->published.id, {}, source.last_from});
  }
}

void Destination::copy_evaluators(const RunState& source) {
  for (const auto& [name, latest_only] : source.registered) {
    if (!state().registered.contains(name)) append(entry::Register{name, latest_only});
  }
  for (const std::string& name : source.forgotten) {
    if (state().awaited().contains(name)) append(entry::Unregister{name});
  }
}

void Destination::finish(const RunState& source) {
  if (!last_claim_) return;
  for (const CheckpointRecord& checkpoint : source.checkpoints) copy_scores(checkpoint);
  copy_marks(source);
  const entry::Finish end = ending_for(state(), source);
  const std::optional<entry::Finish>& have = state().finish;
  const bool current = have && have->outcome == end.outcome && have->step == end.step &&
                       have->message == end.message && last_claim_->keep == source.claim->keep &&
                       last_claim_->identity == source.claim->identity;
  if (!current) claim(end.owner, source);
  copy_evaluators(source);
  if (current) return;
  append(end);
  heartbeat_ = {};
  claimed_ = false;
  tend_reserve(*store_, state());
}

void Destination::stop_early() {
  if (!std::exchange(claimed_, false)) return;
  heartbeat_ = {};
  clock_->set_date(0);
  const CheckpointRecord* latest = state().latest();
  append(entry::Finish{last_claim_->owner, entry::Finish::Outcome::kStopped,
                       latest != nullptr ? latest->published.id.step : 0,
                       fmt::format("the copy from {} was cut short", origin_)});
}

}  // namespace stepwell
