#include "worker/startup/starting_point.h"

#include "base/error.h"
#include "base/text.h"
#include "storage/run/retention/pin.h"

namespace stepwell {
namespace {

bool is_selector(std::string_view text) {
  return text == "latest" || text == "best" || parse_integer(text) || CheckpointId::parse(text);
}

// Splits "best", "RUN", "RUN@best" or "RUN/steps/ID" into a location (empty for this run) and a
// checkpoint in it.
std::pair<std::string, std::string> split_from(std::string from) {
  while (from.size() > 1 && from.ends_with('/')) from.pop_back();
  if (is_selector(from)) return {"", from};
  for (const std::string_view separator : {"/steps/", "@"}) {
    const std::size_t at = from.rfind(separator);
    if (at == std::string::npos) continue;
    std::string which = from.substr(at + separator.size());
    if (is_selector(which)) return {from.substr(0, at), std::move(which)};
  }
  return {from, "latest"};
}

StartingPoint::Candidate candidate_of(const CheckpointRecord& record) {
  return {record.published.id, record.published.manifest_hash, ""};
}

}  // namespace

StartingPoint::StartingPoint(const RunOptions& options, std::shared_ptr<Store> store, Env env,
                             const RunState& state, bool restarted)
    : store_(std::move(store)), env_(std::move(env)), restarted_(restarted) {
  if (options.from.empty()) return;
  std::string location;
  std::tie(location, which_) = split_from(options.from);
  from_ = which_;
  if (!location.empty()) {
    other_store_ = open_store(location, env_);
    if (other_store_->url("") == store_->url("")) other_store_ = nullptr;
  }
  if (other_store_) from_ = fmt::format("{}@{}", other_store_->url(""), which_);
  if (!from_applies(state)) return;
  if (other_store_) {
    const LogSink log = [logger = env_.log](LogLevel level, std::string_view text) {
      logger.write(level, text);
    };
    pinned_ = RunReader(other_store_->url(""), {.log = log}).open(which_);
  } else {
    (void)state.select(which_);
  }
}

bool StartingPoint::from_applies(const RunState& state) const {
  if (from_.empty()) return false;
  // A launcher repeats the command line, and must not throw the new progress away each time.
  if (!other_store_) return state.last_from != from_ || !restarted_;
  if (state.published_count == 0) return true;
  if (state.last_from == from_) return false;
  throw make_error(ErrorCode::kInvalid,
                   "{} already has checkpoints, so it cannot start from {}; give the new run a "
                   "location of its own, or drop --from to resume this one",
                   store_->url(""), from_);
}

StartingPoint::Candidate StartingPoint::other_run_candidate() {
  RunLog log(other_store_, env_);
  Candidate candidate = candidate_of(log.refresh().select(pinned_ ? pinned_->info().id : which_));
  candidate.other_run = other_store_->url("");
  return candidate;
}

void StartingPoint::plan(const RunState& state) {
  using_from_ = from_applies(state);
  if (using_from_ && other_store_) {
    candidates_.push_back(other_run_candidate());
  } else if (using_from_) {
    const CheckpointRecord& target = state.select(which_);
    candidates_.push_back(candidate_of(target));
    for (const CheckpointRecord& record : state.checkpoints) {
      if (record.sequence <= target.sequence || !record.passed_over.empty()) continue;
      reasons_[record.published.id.str()] =
          fmt::format("rolled back to step {}", target.published.id.step);
    }
  } else {
    if (!from_.empty()) {
      env_.log.info(
          "the run has already gone on from {}, so it resumes{}", from_,
          other_store_
              ? ""
              : "; to roll back again, name that checkpoint another way, by its id or its step");
    }
    for (const CheckpointRecord& record : state.checkpoints) {
      if (record.passed_over.empty()) candidates_.push_front(candidate_of(record));
    }
    if (candidates_.empty() && state.published_count > 0) {
      throw make_error(ErrorCode::kDamaged,
                       "{} has had checkpoints, but none is left to resume from; name one with "
                       "--from (see `stepwell ls --all`), or use another location",
                       store_->url(""));
    }
  }
}

const StartingPoint::Candidate* StartingPoint::candidate() const {
  return candidates_.empty() ? nullptr : &candidates_.front();
}

void StartingPoint::reject(RunLog& log, const std::string& owner, const std::string& damage) {
  const CheckpointId id = candidates_.front().id;
  if (candidates_.front().other_run.empty()) {
    const Error cause = explain_failed_read(*store_, log, env_, id, {ErrorCode::kDamaged, damage});
    log.state().require_owner(owner);
    if (cause.code() == ErrorCode::kRetired) {
      throw make_error(ErrorCode::kRetired,
                       "step {} was retired while this job was loading it; start the job again, "
                       "from a checkpoint that `stepwell ls` shows",
                       id.step);
    }
  }
  candidates_.pop_front();
  if (using_from_) {
    throw make_error(ErrorCode::kDamaged, "cannot start from {}: {}", from_, damage);
  }
  if (candidates_.empty()) {
    throw make_error(ErrorCode::kDamaged,
                     "no checkpoint of {} verifies, and a run is never started again over its "
                     "checkpoints. Restore its files, or use another location. Step {}: {}",
                     store_->url(""), id.step, damage);
  }
  env_.log.warn("step {} is damaged, so step {} is tried instead: {}", id.step,
                candidates_.front().id.step, damage);
  reasons_[id.str()] = "damaged: " + damage;
}

void StartingPoint::accept(RunLog& log, const std::string& owner) {
  const Candidate& chosen = candidates_.front();
  entry::Resume resume{owner, chosen.id, reasons_, from_};
  if (!chosen.other_run.empty()) resume.checkpoint.reset();
  log.append(resume);
  pinned_.reset();
  if (resume.checkpoint) {
    env_.log.info("resumed from step {} ({})", chosen.id.step, chosen.id.str());
  } else {
    env_.log.info("starting from the weights of {}", other_store_->url(chosen.id.folder()));
  }
}

}  // namespace stepwell
