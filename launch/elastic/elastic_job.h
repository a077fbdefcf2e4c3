#pragma once

#include "coordinator/pulse.h"
#include "coordinator/rendezvous.h"
#include "launch/elastic/agent_link.h"
#include "launch/elastic/mailbox.h"
#include "launch/elastic/slots.h"
#include "launch/job_report.h"

namespace stepwell::launch {

// One start of an elastic job: it drives the Rendezvous, and keeps the job supplied with members.
// MPI cannot outlive a dead rank, so an agent on each host starts them.
class ElasticJob {
 public:
  ElasticJob(const LaunchPlan& plan, Placement placement, Variables exported, RestartPolicy& policy,
             StopRequest& stop, Console& console);
  ~ElasticJob();
  ElasticJob(const ElasticJob&) = delete;
  ElasticJob& operator=(const ElasticJob&) = delete;

  // Returns once the job has ended, or needs the next level of recovery.
  [[nodiscard]] Ending run();

  [[nodiscard]] const JobReport& report() const { return report_; }

 private:
  using Id = Rendezvous::Id;

  // A member, from its start until its process has ended.
  struct Process {
    HostSlots::Slot slot;
    std::int64_t agent = 0;
    std::shared_ptr<Connection> connection{};
    std::optional<Instant> hung_up{};
    std::optional<Instant> exited{};
    std::optional<Instant> removed{};  // from the job
    std::optional<Instant> kill_at{};
    int status = 0;
    bool on_notice = false;
    bool given_up = false;  // the Rendezvous has been told that it is gone
  };

  // On the control thread.
  void admit(const std::shared_ptr<Connection>& connection, const std::string& greeting);

  void greet(const MemberGreeting& greeting, std::shared_ptr<Connection> connection);
  void hear_member(Id id, const std::string& frame);
  void hear_agent(std::int64_t number, const std::string& frame);
  void hear_hang_up(std::int64_t peer);
  void read_event(Id id, const std::string& json);

  void obey(const Rendezvous::Orders& orders);
  void remove(const Rendezvous::Remove& order);
  void fail(int status, const std::string& why, std::vector<std::string> hosts);

  void advance();
  void tick();
  [[nodiscard]] bool attend(Id id, Process& process);
  void note_exit(Id id, const Process& process);
  void lose_agent(std::int64_t number, const std::string& what);
  void blame(const std::string& host, Duration rest);
  void replenish();
  void start_member(const std::string& host, int rank);
  void pass_stop_on();
  [[nodiscard]] bool over();

  const LaunchPlan& plan_;
  Placement placement_;
  Variables exported_;
  RestartPolicy& policy_;
  StopRequest& stop_;
  Console& console_;
  JobReport report_;
  Rendezvous rendezvous_;
  HostSlots slots_;
  AwakeTime time_{PulseTimes(std::chrono::seconds(1), 1)};
  Instant now_;
  Instant ticked_at_;
  Instant pulsed_at_;

  EventLoop loop_;
  Mailbox mailbox_;
  Listener listener_;
  std::map<std::int64_t, AgentLink> agents_;
  std::map<Id, Process> processes_;
  std::int64_t last_number_ = 0;  // of members and agents

  std::map<std::string, std::int64_t> blamed_in_;  // the generation, by host
  std::vector<std::string> culprits_;
  std::optional<Instant> failed_at_;
  std::optional<Instant> stopping_since_;
  bool heard_member_ = false;
  bool passed_stop_ = false;
  bool ending_ = false;
  int status_ = 0;
};

}  // namespace stepwell::launch
