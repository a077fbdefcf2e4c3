#include "worker/regroup/launch_link.h"

#include <algorithm>

#include "base/error.h"
#include "base/machine.h"
#include "base/overloaded.h"
#include "base/text.h"
#include "transport/control/interfaces.h"

namespace stepwell {

using namespace std::chrono_literals;

LaunchLink::LaunchLink(std::int64_t member, RankContext& context) : context_(context) {
  const Invitation launch = Invitation::decode(
      from_hex(environment_variable(kRendezvousVariable).value_or("")).value_or(""));
  const bool one_host = std::ranges::all_of(launch.addresses, is_loopback);
  switchboard_.emplace(
      loop_,
      Listener::Options{one_host ? Listener::Scope::kLoopback : Listener::Scope::kAllInterfaces,
                        std::min(context.options.gradients.lanes, kMaxElasticRanks)});
  try {
    connection_ = connect(loop_, launch, wire::encode(MemberGreeting{.member = member}),
                          std::max<Duration>(context.options.timeouts.rank, 10s));
  } catch (const Error& error) {
    throw make_error(error.code(), "{} cannot reach `stepwell launch`: {}", host_name(),
                     error.what());
  }
  connection_->start(
      [this](const std::string& frame) {
        auto message = wire::decode<ToMember>(frame);
        message ? receive(std::move(*message)) : lose_launch("it is of another version");
      },
      [this](const std::string& reason) { lose_launch(reason); });
  loop_.every(std::min<Duration>(100ms, context.options.timeouts.rank / 8), [this] { pulse(); });
}

LaunchLink::~LaunchLink() {
  connection_->close();
  loop_.stop();
}

void LaunchLink::receive(ToMember message) {
  const std::lock_guard lock(mutex_);
  std::visit(Overloaded{[&](to_member::Abandon& abandon) { abandon_ = std::move(abandon); },
                        [&](to_member::RegroupWanted& wanted) {
                          if (std::exchange(wanted_of_, wanted.generation) == wanted.generation) {
                            return;
                          }
                          wanted_at_ = std::chrono::steady_clock::now();
                        },
                        [&](to_member::Stop& /*stop*/) { context_.stop_asked = true; },
                        [&](to_member::Dismissal& dismissal) {
                          if (!dismissal_) dismissal_ = std::move(dismissal);
                        },
                        [&](auto& order) { orders_.emplace_back(std::move(order)); }},
             message);
  changed_.notify_all();
}

void LaunchLink::pulse() {
  const Instant now = std::chrono::steady_clock::now();
  if (connection_->host_answers()) answered_at_ = now;
  if (now - answered_at_ > context_.options.timeouts.rank) lose_launch("its host does not answer");
  send(context_.mailbox.with([](const Rank& rank) {
    const bool declared = rank.progress.activity == Progress::Activity::kDeclared;
    return to_launch::Pulse{rank.progress.changes, declared ? rank.progress.limit : Duration(0)};
  }));
  if (context_.signals.received() == SIGTERM && !std::exchange(gave_notice_, true)) {
    send(to_launch::Notice{});
  }
}

void LaunchLink::lose_launch(std::string_view how) {
  receive(to_member::Dismissal{
      .why = fmt::format("a rank on {} has lost `stepwell launch`: {}", host_name(), how)});
}

LaunchLink::Order LaunchLink::await_order() {
  std::unique_lock lock(mutex_);
  while (!changed_.wait_for(lock, 50ms, [&] { return dismissal_ || !orders_.empty(); })) {
    lock.unlock();
    context_.mailbox.throw_if_interrupted();
    lock.lock();
  }
  if (dismissal_) return *dismissal_;
  Order order = std::move(orders_.front());
  orders_.pop_front();
  if (const auto* plan = std::get_if<to_member::Plan>(&order)) generation_ = plan->generation;
  return order;
}

std::optional<Problem> LaunchLink::abandoned() {
  const std::lock_guard lock(mutex_);
  if (dismissal_ && dismissal_->kind == to_member::Dismissal::Kind::kFailed) {
    return Problem{ErrorCode::kRankFailed, dismissal_->why};
  }
  if (abandon_.generation < generation_) return std::nullopt;
  return Problem{ErrorCode::kRankFailed, abandon_.why};
}

std::optional<Duration> LaunchLink::regroup_wanted_for() {
  const std::lock_guard lock(mutex_);
  if (wanted_of_ != generation_) return std::nullopt;
  return std::chrono::steady_clock::now() - wanted_at_;
}

}  // namespace stepwell
