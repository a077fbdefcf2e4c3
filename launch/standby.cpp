#include "launch/standby.h"

#include "base/wire.h"

namespace stepwell::launch {
namespace {

// Its imports would slow the first steps after a restart.
constexpr Duration kStandbyDelay = std::chrono::seconds(1);
constexpr Duration kStandbySilence = std::chrono::seconds(5);
constexpr int kMostStandbyFailures = 3;
constexpr const char* kRestartCount = "STEPWELL_RESTART_COUNT";

}  // namespace

Standby::Standby(LaunchPlan plan, Switchboard& switchboard, StopRequest& stop, Console& console)
    : plan_(std::move(plan)), loop_(switchboard.loop()), stop_(stop), console_(console) {
  if (plan_.launcher.kind == Launcher::Kind::kSrun)
    plan_.launcher.options.emplace_back("--overlap");
  switchboard.serve("standby", std::bind_front(&Standby::admit, this));
}

Standby::~Standby() { loop_.stop(); }

void Standby::admit(const std::shared_ptr<Connection>& rank, const std::string& name) {
  const std::lock_guard lock(mutex_);
  if (name == released_) return reply_with(*rank, [&] { return released_variables_; });
  if (name != awaited_) return;
  waiting_.push_back(rank);
  rank->start(
      [pulsing = std::weak_ptr(rank)](const std::string& /*pulse*/) {
        if (const auto connection = pulsing.lock()) connection->send("");
      },
      [this, name](const std::string& /*reason*/) {
        const std::lock_guard closing(mutex_);
        lost_a_rank_ = lost_a_rank_ || name == awaited_;
      });
}

bool Standby::has_failed() {
  const std::lock_guard lock(mutex_);
  return job_->has_ended() || lost_a_rank_ || std::ranges::any_of(waiting_, [](const auto& rank) {
           return rank->quiet_for() > kStandbySilence;
         });
}

void Standby::keep_ready(const Placement& placement, const std::function<Variables()>& exported) {
  if (job_ && has_failed()) {
    const std::string words = job_->abandon();
    dismiss();
    console_.log().warn(
        "the standby has ended or frozen, and {}{}{}",
        ++failures_ < kMostStandbyFailures ? "is replaced" : "the next restart does without one",
        words.empty() ? "" : ". Its last words: ", words);
  }
  if (job_ || failures_ >= kMostStandbyFailures) return;
  if (!due_) due_ = SteadyClock::now() + kStandbyDelay;
  if (SteadyClock::now() < *due_) return;
  due_.reset();

  Variables variables = exported();
  // A script may read it before it waits.
  restart_count_ = variables[kRestartCount] =
      std::to_string(std::stoi(variables[kRestartCount]) + 1);
  {
    const std::lock_guard lock(mutex_);
    awaited_ = variables[kStandbyVariable] = std::to_string(++started_);
  }
  placement_ = placement;
  try {
    job_ = std::make_unique<Job>(plan_, placement, variables, stop_, console_, Child::Input::kNone);
  } catch (const std::exception& error) {
    failures_ = kMostStandbyFailures;
    console_.log().warn("the next restart does without a standby: {}", error.what());
  }
}

std::unique_ptr<Job> Standby::release(const Placement& placement, const Variables& exported) {
  failures_ = 0;
  due_.reset();
  if (!job_) return nullptr;
  if (placement != placement_ || exported.at(kRestartCount) != restart_count_ || has_failed()) {
    console_.log().info("the standby is not used, as {}",
                        has_failed() ? "it has failed too" : "the job's hosts have changed");
    dismiss();
    return nullptr;
  }
  console_.log().info("the standby takes over");
  const std::lock_guard lock(mutex_);
  released_ = std::exchange(awaited_, "");
  released_variables_ = wire::encode(exported);
  for (const auto& rank : std::exchange(waiting_, {})) {
    reply_with(*rank, [&] { return released_variables_; });
  }
  return std::move(job_);
}

void Standby::dismiss() {
  {
    const std::lock_guard lock(mutex_);
    awaited_.clear();
    waiting_.clear();
    lost_a_rank_ = false;
  }
  if (job_) std::exchange(job_, nullptr)->abandon();
}

}  // namespace stepwell::launch
