#include "launch/elastic/agent.h"

#include <poll.h>

#include <algorithm>
#include <array>
#include <csignal>

#include "base/error.h"
#include "base/logger.h"
#include "base/machine.h"
#include "base/overloaded.h"
#include "base/text.h"
#include "launch/child.h"
#include "launch/elastic/agent_messages.h"
#include "launch/elastic/mailbox.h"
#include "launch/elastic/whole_lines.h"
#include "launch/event_filter.h"
#include "launch/signals.h"
#include "transport/control.h"

namespace stepwell::launch {
namespace {

constexpr Duration kConnectPatience = std::chrono::seconds(30);

// These describe the agent as a job of one rank, which a member must not take for its own.
bool describes_agent(std::string_view name) {
  const auto begins = [&](std::initializer_list<std::string_view> starts) {
    return std::ranges::any_of(starts, [&](auto start) { return name.starts_with(start); });
  };
  return begins({"OMPI_COMM_WORLD_", "OMPI_UNIVERSE_SIZE", "OMPI_MCA_ess", "OMPI_MCA_pmix", "PMIX_",
                 "PMI_", "SLURM_PROCID", "SLURM_GTIDS", "SLURM_NTASKS", "SLURM_NPROCS",
                 "SLURM_STEP_NUM_", "SLURM_STEP_TASKS_PER_NODE"});
}

Invocation member_invocation(const to_agent::Start& start) {
  Invocation invocation{start.command, start.variables};
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const std::string name(text.substr(0, text.find('=')));
    if (describes_agent(name)) invocation.without.insert(name);
    // Scripts pick their GPU by these.
    if (name == "OMPI_COMM_WORLD_LOCAL_RANK" || name == "SLURM_LOCALID" ||
        name == "MPI_LOCALRANKID") {
      invocation.environment[name] = std::to_string(start.local_rank);
    }
  }
  if (environment_variable("TMPDIR") == start.launchers_tmpdir) {
    invocation.without.insert("TMPDIR");
    if (start.tmpdir) invocation.environment["TMPDIR"] = *start.tmpdir;
  }
  return invocation;
}

class Agent {
 public:
  Agent(const Invitation& invitation, std::int64_t number)
      : launch_(connect(loop_, invitation, wire::encode(MemberGreeting{.member = -number}),
                        kConnectPatience)) {
    launch_->start([this](const std::string& frame) { receive(frame); },
                   [this](const std::string& /*reason*/) { leave(); });
    // On the control thread, since the main one waits whenever nobody reads our output.
    loop_.every(kAgentPulse, [this] {
      send(from_agent::Pulse{});
      // A `launch` that is only suspended will come back.
      if (launch_->quiet_for() > patience_ && !launch_->host_answers()) leave();
    });
  }

  ~Agent() { loop_.stop(); }
  Agent(const Agent&) = delete;
  Agent& operator=(const Agent&) = delete;

  void run() {
    while (!leaving_) {
      wait();
      while (const std::optional<int> number = signals_.take()) {
        if (*number == SIGTERM) send(from_agent::Notice{});
        for (const auto& [id, process] : processes_) process.child.signal(*number);
      }
      for (auto next = processes_.begin(); next != processes_.end();) {
        next = attend(next->first, next->second) ? std::next(next) : processes_.erase(next);
      }
      mailbox_.run_tasks();
    }
    for (const auto& [id, process] : processes_) process.child.signal_group(SIGKILL);
  }

 private:
  struct Process {
    explicit Process(const to_agent::Start& start)
        : child(member_invocation(start), Child::Errors::kPiped),
          filters{EventFilter(start.variables.at(kTokenVariable)),
                  EventFilter(start.variables.at(kTokenVariable))} {}

    Child child;
    std::array<EventFilter, 2> filters;  // of standard output and standard error
    std::array<WholeLines, 2> lines;
  };

  void send(const FromAgent& message) { launch_->send(wire::encode(message)); }

  void leave() {
    mailbox_.post([this] { leaving_ = true; });
  }

  void receive(const std::string& frame) {
    const std::optional<ToAgent> order = wire::decode<ToAgent>(frame);
    if (!order) return leave();
    std::visit(Overloaded{[&](const to_agent::Pulse& pulse) { patience_ = pulse.patience; },
                          [&](const auto& task) { mailbox_.post([this, task] { obey(task); }); }},
               *order);
  }

  void obey(const to_agent::Start& start) {
    try {
      processes_.try_emplace(start.member, start);
    } catch (const std::exception&) {
      const Error error = current_error();
      Logger().error("{}: {}", host_name(), error.what());
      send(from_agent::Exited{start.member, exit_status(error.code())});
    }
  }

  void obey(const to_agent::Signal& signal) {
    const auto found = processes_.find(signal.member);
    if (found != processes_.end()) found->second.child.signal(signal.number);
  }

  void wait() {
    std::vector<pollfd> inputs{{signals_.descriptor(), POLLIN, 0},
                               {mailbox_.descriptor(), POLLIN, 0}};
    for (auto& [id, process] : processes_) {
      inputs.push_back({process.child.output().descriptor(), POLLIN, 0});
      inputs.push_back({process.child.errors().descriptor(), POLLIN, 0});
    }
    poll(inputs.data(), inputs.size(), 1000);
  }

  // False once the member has ended.
  bool attend(std::int64_t id, Process& process) {
    const std::optional<int> status = process.child.status();
    std::array<std::string, 2> texts{process.child.output().read(), process.child.errors().read()};
    for (std::size_t stream = 0; stream < texts.size(); ++stream) {
      EventFilter::Output output = process.filters[stream].feed(texts[stream]);
      for (std::string& json : output.events) send(from_agent::Event{id, std::move(json)});
      if (status) output.text += process.filters[stream].finish();
      texts[stream] = process.lines[stream].feed(output.text);
      if (status) texts[stream] += process.lines[stream].finish();
    }
    if (status) {
      send(from_agent::Exited{id, *status});
      process.child.signal_group(SIGKILL);  // such as its data loaders
    }
    write_fully(STDOUT_FILENO, texts[0]);
    write_fully(STDERR_FILENO, texts[1]);
    return !status;
  }

  Signals signals_{{SIGUSR1, SIGUSR2}};
  Mailbox mailbox_;
  EventLoop loop_;
  std::shared_ptr<Connection> launch_;
  Duration patience_ = kConnectPatience;  // the control thread's
  std::map<std::int64_t, Process> processes_;
  bool leaving_ = false;
};

}  // namespace

int run_agent(const std::string& number) {
  const std::optional<std::int64_t> parsed = parse_integer(number);
  const std::optional<std::string> invitation =
      from_hex(environment_variable(kRendezvousVariable).value_or(""));
  if (!parsed || !invitation || invitation->empty()) {
    throw invalid("only `stepwell launch` starts {}", kAgentCommand);
  }
  Agent(Invitation::decode(*invitation), *parsed).run();
  return 0;
}

}  // namespace stepwell::launch
