#pragma once

#include "coordinator/rendezvous.h"
#include "tests/simulator/elastic_member.h"

namespace stepwell::sim {

// One start of an elastic job: the real Rendezvous, with the part of launch/elastic/ that drives
// it, and the faults that only such a job meets.
class ElasticLaunch {
 public:
  ElasticLaunch(World& world, RunOptions options, int number);

  [[nodiscard]] bool running() const { return process_.alive; }

  void disturb();

 private:
  using Id = Rendezvous::Id;

  struct Seat {
    std::unique_ptr<ElasticMember> member;
    Instant up;  // when its last message to `launch` arrives
    Instant down;
    bool on_notice = false;
    bool removed = false;
  };

  void start_member();
  void tick();
  void carry(Instant& last_arrival, Process& receiver, std::function<void()> arrive);
  void send_up(Id id, const ToLaunch& message);
  void kill_soon(Id id);
  void kill_one();
  void partition();

  void obey(const Rendezvous::Orders& orders);
  void obey(const Rendezvous::Send& order);
  void obey(const Rendezvous::Remove& order);
  void obey(const Rendezvous::Joined& /*order*/) {}
  void obey(const Rendezvous::Say& order) { world_.trace("says: {}", order.text); }
  void obey(const Rendezvous::Fall& order);
  void end();

  [[nodiscard]] Seat& seat(Id id) { return seats_.at(static_cast<std::size_t>(id)); }
  [[nodiscard]] std::optional<Id> any_member();

  World& world_;
  RunOptions options_;
  int number_;
  int ranks_;
  bool standby_;
  Process& process_;
  Rendezvous rendezvous_;
  std::deque<Seat> seats_;
  std::deque<Job> generations_;
  bool partitioned_ = false;
  bool ending_ = false;
};

}  // namespace stepwell::sim
