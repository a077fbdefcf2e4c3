#include "coordinator/rendezvous.h"

#include <gmock/gmock.h>

#include "base/overloaded.h"

namespace stepwell {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using to_member::Dismissal;

// Members are numbered from 0 as they are added, and member N runs on the host hN.
class RendezvousTest : public testing::Test {
 protected:
  using Id = Rendezvous::Id;
  using Cause = Rendezvous::Remove::Cause;
  static constexpr Duration kTimeout = 10s;

  void form(int ranks, int min_ranks = 1) {
    rendezvous_.emplace(Rendezvous::Options{ranks, min_ranks,
                                            [this] { return fmt::format("owner{}", ++tokens_); }});
    for (int i = 0; i < ranks; ++i) add();
    for (Id id = ranks - 1; id >= 0; --id) ready(id, {});
  }

  void begin(int ranks, int min_ranks = 1) {
    form(ranks, min_ranks);
    start();
  }

  Id add() {
    rendezvous_->add(added_, fmt::format("h{}", added_), now_);
    return added_++;
  }

  Id add_waiting() {
    const Id id = add();
    ready(id, {});
    return id;
  }

  void start() {
    for (const Id id : members()) send(id, to_launch::Started{rendezvous_->generation()});
  }

  void ready(Id id, to_launch::Ready message) {
    message.generation = plans_[id].generation;
    message.address = std::to_string(id);
    message.lanes = lanes_;
    message.rank_timeout = kTimeout;
    message.start_timeout = 1min;
    pulsing_.insert(id);
    send(id, message);
  }

  static to_launch::Ready at_end(std::int64_t step) {
    return {.position = Position{step, step}, .at_step_end = true};
  }

  static to_launch::Ready broken(std::vector<int> culprits = {}, bool master = false) {
    return {.position = Position{5, 5},
            .problem = Problem{ErrorCode::kRankFailed, "it broke; mend it", std::move(culprits)},
            .was_master = master};
  }

  void all_ready(const to_launch::Ready& message) {
    for (const Id id : members()) ready(id, message);
  }

  void send(Id id, const ToLaunch& message) { note(rendezvous_->receive(id, message, now_)); }
  void die(Id id) { note(rendezvous_->lose(id, "died", now_, 7)); }

  void wait(Duration time) {
    for (const Instant end = now_ + time; now_ < end;) {
      now_ += 100ms;
      for (const Id id : pulsing_) send(id, pulses_[id]);
      note(rendezvous_->tick(now_));
    }
  }

  void note(const Rendezvous::Orders& orders) {
    for (const auto& order : orders) {
      std::visit(
          Overloaded{[&](const Rendezvous::Send& sent) {
                       inbox_[sent.member].push_back(sent.message);
                       if (const auto* plan = std::get_if<to_member::Plan>(&sent.message))
                         plan_ = plans_[sent.member] = *plan;
                     },
                     [&](const Rendezvous::Remove& gone) { removed_[gone.member] = gone.cause; },
                     [&](const Rendezvous::Fall& fall) { fall_ = fall; }, [](const auto&) {}},
          order);
    }
  }

  template <typename Message>
  [[nodiscard]] std::vector<Message> got(Id id) {
    std::vector<Message> found;
    for (const ToMember& message : inbox_[id]) {
      if (const auto* wanted = std::get_if<Message>(&message)) found.push_back(*wanted);
    }
    return found;
  }

  // Of the newest plan, by rank, without those that were removed since.
  [[nodiscard]] std::vector<Id> members() const {
    std::vector<Id> ids;
    for (const std::string& address : plan_.addresses) {
      if (!removed_.contains(std::stoi(address))) ids.push_back(std::stoi(address));
    }
    return ids;
  }

  std::optional<Rendezvous> rendezvous_;
  Instant now_;
  int lanes_ = 8;
  int tokens_ = 0;
  Id added_ = 0;
  std::set<Id> pulsing_;
  std::map<Id, to_launch::Pulse> pulses_;
  std::map<Id, std::vector<ToMember>> inbox_;
  std::map<Id, to_member::Plan> plans_;
  to_member::Plan plan_;
  std::map<Id, Cause> removed_;
  std::optional<Rendezvous::Fall> fall_;
};

TEST_F(RendezvousTest, TheFirstGenerationStartsFromStorageInItsStartingOrder) {
  form(3);
  EXPECT_THAT(members(), ElementsAre(0, 1, 2));
  EXPECT_EQ(plans_[2].rank, 2);
  EXPECT_EQ(plan_.holders, 0);
  EXPECT_THAT(plan_.succeeds, IsEmpty());
}

TEST_F(RendezvousTest, ALossBeforeTrainingFailsTheJobWithItsStatus) {
  form(3);
  die(1);
  ASSERT_TRUE(fall_);
  EXPECT_EQ(fall_->status, 7);
  EXPECT_THAT(fall_->hosts, ElementsAre("h1"));
  EXPECT_EQ(got<Dismissal>(0).size(), 1);
}

TEST_F(RendezvousTest, SurvivorsGoOnOnceLaggardsHaveCaughtUp) {
  begin(3);
  die(0);
  EXPECT_EQ(got<to_member::Abandon>(1).size(), 1);
  ready(1, {.position = Position{4, 4}, .save_owed = true});
  ready(2, at_end(5));
  EXPECT_EQ(got<to_member::CatchUp>(1).size(), 1);
  EXPECT_EQ(plan_.generation, 1);
  ready(1, {.position = Position{5, 5}, .save_owed = true});
  EXPECT_THAT(members(), ElementsAre(1, 2));
  EXPECT_EQ(plan_.holders, 2);
  EXPECT_TRUE(plan_.save_owed && !plan_.at_step_end);
  EXPECT_EQ(plan_.change, "rank 0 (h0) died");
  EXPECT_THAT(plan_.lost_hosts, ElementsAre("h0"));
}

TEST_F(RendezvousTest, AMemberThatCannotCatchUpIsLost) {
  begin(2);
  ready(0, at_end(5));
  ready(1, at_end(4));
  ready(1, at_end(4));
  EXPECT_THAT(members(), ElementsAre(0));
}

TEST_F(RendezvousTest, AClaimSucceedsEveryGenerationThatMayHoldTheRun) {
  begin(4);
  for (const Id id : {0, 1}) {
    die(id);
    all_ready(broken());
  }
  EXPECT_THAT(plan_.succeeds, ElementsAre("owner1", "owner2"));
  start();
  die(2);
  all_ready(broken());
  EXPECT_THAT(plan_.succeeds, ElementsAre("owner3"));
}

TEST_F(RendezvousTest, ASilentMemberIsLostAndItsReturnChangesNothing) {
  begin(2);
  pulsing_.erase(0);
  wait(kTimeout + 200ms);
  ready(1, broken());
  EXPECT_THAT(members(), ElementsAre(1));
  ready(0, at_end(9));
  send(0, to_launch::Failed{{ErrorCode::kNotOwner, "fenced"}});
  send(0, to_launch::Finished{});
  EXPECT_FALSE(fall_ || rendezvous_->finished());
  EXPECT_EQ(plan_.generation, 2);
}

TEST_F(RendezvousTest, AMemberThatNeverAnswersIsLostUnlessItGetsOnOrHasDeclaredWork) {
  begin(4);
  pulses_[2].declared = 1h;
  die(0);
  for (int i = 0; i < 3; ++i) {
    ++pulses_[3].changes;
    wait(kTimeout / 2);
  }
  EXPECT_THAT(members(), ElementsAre(2, 3));
}

TEST_F(RendezvousTest, TheMastersCulpritIsLostButNotAnothersOne) {
  begin(3);
  ready(1, broken({0}));
  ready(0, broken({2}, true));
  wait(2s);
  EXPECT_THAT(members(), ElementsAre(0, 1));
  EXPECT_EQ(plan_.change, "it broke");
}

TEST_F(RendezvousTest, CulpritsThatHeardTheVerdictGoEvenIfTheyAreMost) {
  begin(3);
  for (const Id id : {0, 1, 2}) ready(id, broken({1, 2}, id == 0));
  EXPECT_THAT(members(), ElementsAre(0));
  EXPECT_EQ(removed_[1], Cause::kFaulty);
}

TEST_F(RendezvousTest, ARankThatOnlyTookItsLinksDownIsNotLost) {
  begin(3);
  ready(0, broken({1}, true));
  ready(1, broken());
  die(2);
  EXPECT_THAT(members(), ElementsAre(0, 1));
}

TEST_F(RendezvousTest, AMasterThatAccusesMostOfTheJobGoesItself) {
  begin(4);
  ready(0, broken({1, 2, 3}, true));
  for (const Id id : {1, 2, 3}) ready(id, broken({0}));
  EXPECT_THAT(members(), ElementsAre(1, 2, 3));
}

TEST_F(RendezvousTest, ARankThatIsFirstToReportItsLostMasterGoesItself) {
  begin(3);
  ready(2, broken({0}));
  ready(0, broken({}, true));
  ready(1, broken());
  EXPECT_THAT(members(), ElementsAre(0, 1));
}

TEST_F(RendezvousTest, AHungMasterIsNotWaitedForTwice) {
  begin(2);
  wait(kTimeout);
  ready(1, broken({0}));
  wait(2s);
  EXPECT_THAT(members(), ElementsAre(1));
}

TEST_F(RendezvousTest, NewcomersJoinTogetherAndOnlyAtAStepsEnd) {
  begin(3);
  die(1);
  die(2);
  const Id first = add();
  const Id second = add();
  all_ready(broken());
  start();
  ready(first, {});
  EXPECT_THAT(got<to_member::RegroupWanted>(0), IsEmpty());
  ready(second, {});
  const Id standby = add_waiting();
  EXPECT_EQ(got<to_member::RegroupWanted>(0).size(), 1);
  all_ready(broken());
  EXPECT_THAT(members(), ElementsAre(0));
  start();
  all_ready(at_end(6));
  EXPECT_THAT(members(), ElementsAre(0, first, second));
  EXPECT_EQ(plan_.holders, 1);
  start();
  wait(1s);
  EXPECT_EQ(got<to_member::RegroupWanted>(0).size(), 2);
  EXPECT_THAT(inbox_[standby], IsEmpty());
}

TEST_F(RendezvousTest, NoGenerationHasMoreRanksThanLanes) {
  lanes_ = 2;
  begin(3);
  EXPECT_THAT(members(), ElementsAre(0, 1));
  die(0);
  all_ready(at_end(3));
  EXPECT_THAT(members(), ElementsAre(1, 2));
}

TEST_F(RendezvousTest, AJoinerThatFailsDoesNotTakeTheJobDown) {
  begin(2);
  die(1);
  send(add(), to_launch::Failed{{ErrorCode::kInvalid, "no data here"}});
  const Id joiner = add_waiting();
  all_ready(at_end(5));
  to_launch::Ready unreachable = broken();
  unreachable.at_step_end = true;
  ready(0, unreachable);
  ready(joiner, {.problem = unreachable.problem});
  EXPECT_FALSE(fall_);
  EXPECT_THAT(members(), ElementsAre(0));
  EXPECT_EQ(removed_[joiner], Cause::kNeverJoined);
}

TEST_F(RendezvousTest, AMemberOnNoticeLeavesAtAStepsEnd) {
  begin(2);
  send(0, to_launch::Notice{});
  wait(1s);
  EXPECT_EQ(got<to_member::RegroupWanted>(1).size(), 1);
  all_ready(at_end(5));
  EXPECT_THAT(members(), ElementsAre(1));
  EXPECT_EQ(got<Dismissal>(0).at(0).kind, Dismissal::Kind::kLeft);
  EXPECT_THAT(plan_.lost_hosts, IsEmpty());
}

TEST_F(RendezvousTest, ALoneHolderOnNoticeWaitsForItsSuccessor) {
  begin(1);
  send(0, to_launch::Notice{});
  const Id successor = add();
  wait(5s);
  ready(successor, {});
  all_ready(at_end(5));
  EXPECT_THAT(members(), ElementsAre(0, successor));
  start();
  EXPECT_EQ(got<to_member::RegroupWanted>(0).size(), 2);
  all_ready(at_end(6));
  EXPECT_THAT(members(), ElementsAre(successor));
  EXPECT_THAT(got<to_member::Stop>(0), IsEmpty());
}

TEST_F(RendezvousTest, TheJobStopsIfTooFewWouldStay) {
  begin(2, 2);
  send(0, to_launch::Notice{});
  add();
  wait(Rendezvous::kSuccessorPatience + 1s);
  EXPECT_EQ(got<to_member::Stop>(1).size(), 1);
  // The last save is worth more than --min-ranks.
  die(0);
  all_ready(broken());
  EXPECT_THAT(members(), ElementsAre(1));
  EXPECT_EQ(got<to_member::Stop>(1).size(), 2);
}

TEST_F(RendezvousTest, FallsBelowMinRanks) {
  begin(3, 3);
  die(1);
  all_ready(broken());
  ASSERT_TRUE(fall_);
  EXPECT_EQ(fall_->why, "rank 1 (h1) died, which leaves 2 ranks, and --min-ranks is 3");
}

TEST_F(RendezvousTest, FallsWithoutAHolder) {
  begin(1);
  add_waiting();
  die(0);
  ASSERT_TRUE(fall_);
  EXPECT_THAT(fall_->why, HasSubstr("no rank that has the state is left"));
}

TEST_F(RendezvousTest, FallsIfRegroupingGetsNoFurther) {
  begin(2);
  for (int i = 0; i < Rendezvous::kMaxRetries; ++i) all_ready(broken());
  EXPECT_FALSE(fall_);
  all_ready(broken());
  ASSERT_TRUE(fall_);
  EXPECT_THAT(fall_->why, HasSubstr("regrouped 3 times at step 5"));
}

TEST_F(RendezvousTest, AFailureEndsTheJobWithItsStatus) {
  begin(2);
  send(1, to_launch::Failed{{ErrorCode::kInvalid, "bad data"}});
  ASSERT_TRUE(fall_);
  EXPECT_EQ(fall_->status, 2);
  ready(0, broken());
  EXPECT_EQ(got<Dismissal>(0).at(0).kind, Dismissal::Kind::kFailed);
}

TEST_F(RendezvousTest, OnlyMembersWithTheStateAreToldThatTheRunIsComplete) {
  begin(2);
  const Id standby = add_waiting();
  send(0, to_launch::Finished{});
  ready(1, broken());
  EXPECT_EQ(got<Dismissal>(1).at(0).kind, Dismissal::Kind::kCompleted);
  EXPECT_THAT(inbox_[standby], IsEmpty());
  EXPECT_EQ(removed_[standby], Cause::kNotNeeded);
}

TEST_F(RendezvousTest, ASecondRunIsRefused) {
  begin(1);
  send(0, to_launch::Finished{});
  send(0, to_launch::Ready{});
  ASSERT_TRUE(fall_);
  EXPECT_EQ(fall_->status, 2);
}

}  // namespace
}  // namespace stepwell
