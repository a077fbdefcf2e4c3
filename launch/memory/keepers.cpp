#include "launch/memory/keepers.h"

#include <algorithm>
#include <filesystem>
#include <thread>

#include "base/error.h"
#include "base/logger.h"
#include "base/machine.h"
#include "base/text.h"
#include "launch/memory/keeper.h"

namespace stepwell::launch {
namespace {

constexpr Duration kKeepersTick = std::chrono::milliseconds(250);
constexpr Duration kKeeperIsLate = std::chrono::seconds(3);
constexpr Duration kKeeperExitPatience = std::chrono::seconds(1);
constexpr std::size_t kMaxKeeperOutput = 1024;

// Another host may have the program elsewhere. Nothing should take a keeper for a rank.
constexpr const char* kKeeperScript =
    "unset OMPI_COMM_WORLD_RANK PMIX_RANK PMI_RANK; "
    R"(test -x "$0" && exec "$0" "$@"; exec stepwell "$@")";

std::string path_of_this_program() {
  std::error_code ignored;
  return std::filesystem::read_symlink("/proc/self/exe", ignored);
}

}  // namespace

Keepers::Keepers(LaunchPlan plan, Switchboard& switchboard)
    : plan_(std::move(plan)), switchboard_(switchboard) {
  switchboard.serve(memory::kKeeperService, std::bind_front(&Keepers::admit, this));
}

// A keeper ends when its link closes, and a launcher that ends by itself leaves no files behind.
Keepers::~Keepers() {
  for (auto& [id, keeper] : keepers_) keeper.link.reset();
  switchboard_.loop().stop();
  const SteadyClock::time_point deadline = SteadyClock::now() + kKeeperExitPatience;
  for (auto& [id, keeper] : keepers_) {
    while (!keeper.child->status() && SteadyClock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
  }
}

void Keepers::place(const memory::to_launch::Place& request,
                    std::function<void(const Placed&)> done) {
  silence_limit_ = std::max(silence_limit_, request.silence);
  for (const std::string& host : request.hosts) {
    if (on(host) == nullptr) start_for(host);
  }
  if (request.hosts.size() == 1) start_spare_for(request.hosts.front());
  waiting_.push_back({request.hosts, std::move(done)});
  answer_waiting();
}

void Keepers::start_for(const std::string& host) {
  if (host == host_name()) return start_on(host, true);
  const std::vector<Host>& listed = plan_.restarts.hosts;
  for (const Host& candidate : listed) {
    if (same_host(candidate.name, host)) return start_on(candidate.name, false);
  }
  if (listed.empty()) start_on(host, false);
  // It is listed by an address or an alias, and its keeper will say which.
  for (const Host& candidate : listed) start_on(candidate.name, false);
}

void Keepers::start_spare_for(const std::string& host) {
  if (std::ranges::any_of(answering(), [&](const auto& other) { return other.host != host; }))
    return;
  for (const Host& candidate : plan_.restarts.hosts) {
    const std::string name = candidate.name == "localhost" ? host_name() : candidate.name;
    const bool here = same_host(name, host_name());
    if (same_host(name, host) || unfit_.contains(name)) continue;
    return start_on(here ? host_name() : name, here);
  }
}

void Keepers::start_on(const std::string& name, bool here) {
  if (std::ranges::any_of(keepers_, [&](const auto& it) { return it.second.started_on == name; })) {
    return;
  }
  if (started_++ == 0) switchboard_.loop().every(kKeepersTick, [this] { tick(); });
  const std::vector<std::string> words{"sh",
                                       "-c",
                                       kKeeperScript,
                                       path_of_this_program(),
                                       std::string(kKeeperCommand),
                                       std::to_string(started_)};
  const Variables link{{kLaunchLinkVariable, switchboard_.link()}};
  try {
    const Invocation invocation =
        here ? Invocation{words, link} : plan_.launcher.on_host(name, words, link);
    keepers_.emplace(started_,
                     Keeper{name, std::make_unique<Child>(invocation, Child::Errors::kPiped)});
  } catch (const std::exception& error) {
    last_failure_ = error.what();
  }
}

void Keepers::admit(const std::shared_ptr<Connection>& link, const std::string& name) {
  const std::int64_t id = parse_integer(name).value_or(0);
  if (!has(id)) return;
  keepers_.at(id).link = link;
  link->start(
      [this, id](const std::string& frame) {
        auto info = wire::decode<memory::KeeperInfo>(frame);
        if (!info || !has(id)) return;
        info->id = id;
        keepers_.at(id).info = std::move(info);
        keepers_.at(id).silence = {};
        answer_waiting();
      },
      [this, id](const std::string& /*reason*/) { lose(id, "has ended"); });
}

void Keepers::want(const memory::Wanted& wanted) {
  if (std::exchange(wanted_, wire::encode(wanted)) == wanted_) return;
  for (const auto& [id, keeper] : keepers_) {
    if (keeper.link) keeper.link->send(wanted_);
  }
}

// Silence is counted in ticks, so that a pause of `launch` is not held against the keepers.
void Keepers::tick() {
  std::map<std::int64_t, std::string> lost;
  for (auto& [id, keeper] : keepers_) {
    if (keeper.link) keeper.link->send(wanted_);
    const std::optional<int> status = keeper.child->status();
    keeper.output += keeper.child->errors().read() + keeper.child->output().read();
    keeper.output.resize(std::min(keeper.output.size(), kMaxKeeperOutput));
    keeper.silence += kKeepersTick;
    if (status && !keeper.link) {
      lost[id] = fmt::format("ended with {}: {}", describe_status(*status), trimmed(keeper.output));
    } else if (keeper.silence > (keeper.info ? silence_limit_ : plan_.host_timeout)) {
      lost[id] = fmt::format("has not answered for {}", format_duration(keeper.silence));
    } else {
      continue;
    }
    unfit_.insert(keeper.started_on);
    const std::lock_guard lock(mutex_);
    if (keeper.link && !keeper.link->host_answers()) vanished_.insert(keeper.started_on);
  }
  for (const auto& [id, why] : lost) lose(id, why);
}

std::set<std::string> Keepers::take_vanished() {
  const std::lock_guard lock(mutex_);
  return std::exchange(vanished_, {});
}

void Keepers::lose(std::int64_t id, const std::string& why) {
  if (!has(id)) return;
  last_failure_ = fmt::format("the keeper of snapshots on {} {}", keepers_.at(id).started_on, why);
  Logger().warn("{}", last_failure_);
  keepers_.erase(id);
  answer_waiting();
}

void Keepers::answer_waiting() {
  if (std::ranges::any_of(keepers_, [](const auto& it) { return !it.second.info; })) return;
  for (const Waiting& waiting : std::exchange(waiting_, {})) {
    waiting.done([&] { return placed(waiting.hosts); });
  }
}

const memory::KeeperInfo* Keepers::on(const std::string& host) const {
  for (const auto& [id, keeper] : keepers_) {
    if (keeper.info && keeper.info->host == host) return &*keeper.info;
  }
  return nullptr;
}

std::vector<memory::KeeperInfo> Keepers::answering() const {
  std::vector<memory::KeeperInfo> all;
  for (const auto& [id, keeper] : keepers_) {
    if (keeper.info && keeper.silence < kKeeperIsLate) all.push_back(*keeper.info);
  }
  return all;
}

std::vector<memory::KeeperInfo> Keepers::placed(const std::vector<std::string>& hosts) const {
  std::vector<memory::KeeperInfo> chosen;
  for (const std::string& host : hosts) {
    if (on(host) == nullptr) {
      throw make_error(ErrorCode::kFailed,
                       "checkpoint.in_memory needs the stepwell program on {}, at the path of "
                       "`launch` or in PATH: {}",
                       host,
                       last_failure_.empty() ? "no keeper has that host's name" : last_failure_);
    }
    chosen.push_back(*on(host));
  }
  for (memory::KeeperInfo& other : answering()) {
    if (chosen.size() == 1 && other.host != hosts.front()) chosen.push_back(std::move(other));
  }
  return chosen;
}

}  // namespace stepwell::launch
