// A stalled job's status, and asking a job for its stacks.
#include "storage/run/reading/stacks.h"

#include "storage/run/reading/reading.h"
#include "storage/run/reading/status.h"
#include "tests/log/reader_fixture.h"

namespace stepwell::test {
namespace {

class Stacks : public ReaderFixture {
 protected:
  Stacks() {
    clock->on_sleep = [this] { job.beat(beat); };
  }

  [[nodiscard]] bool requested() { return store->size(stack_request_key(job.owner)).has_value(); }

  Job& job = start_job();
  Heartbeat beat{.training = true, .step = 25, .steps = 40, .step_time = 1s};
  const RunStatus::Inspection found{"rank 1 hangs", {1}, {"n1"}, {{1, {1}, {"read_a_batch"}}}};
};

TEST_F(Stacks, AStalledJobSaysSinceWhenAndWhyAndIsAlive) {
  beat.stall = {1'800'000'000'000, 90s, 25, found};
  const RunStatus status = Reading(view()).status();
  EXPECT_EQ(status.state, State::kStalled);
  EXPECT_TRUE(has_live_owner(status.state));
  EXPECT_THAT(status.explanation, HasSubstr("since 2027-01-15 08:00:00 UTC; rank 1 hangs"));
  EXPECT_THAT(status.stall->found.stacks.at(0).lines, ElementsAre("read_a_batch"));
  EXPECT_EQ(status.time_left, std::nullopt);

  beat.stall.reset();
  EXPECT_EQ(Reading(view()).status().state, State::kTraining);
}

TEST_F(Stacks, OnlyANewAnswerCountsAndALostRequestIsMadeAgain) {
  beat.inspections = 1;
  beat.inspection = {"an answer to somebody else, long ago"};
  int seen = 0;
  clock->on_sleep = [&] {
    if (requested() && ++seen == 1) store->remove({stack_request_key(job.owner)});
    if (seen == 2) beat = {.inspections = 2, .inspection = found};
    job.beat(beat);
  };
  EXPECT_EQ(ask_for_stacks(*view()).diagnosis, "rank 1 hangs");
  EXPECT_FALSE(requested());
}

TEST_F(Stacks, AskingSaysWhyThereIsNoAnswer) {
  const auto ask = [&] { (void)ask_for_stacks(*view()); };
  EXPECT_TRUE(throws(ErrorCode::kTimeout, {"within 30 s"}, ask));
  EXPECT_FALSE(requested());

  const auto reader = view();
  deny_writes();
  EXPECT_TRUE(
      throws(ErrorCode::kDenied, {"right to write"}, [&] { (void)ask_for_stacks(*reader); }));

  clock->on_sleep = [&] {
    store->put(heartbeat_key(job.owner), fmt::format(R"({{"counter":{}}})", ++job.beats));
  };
  EXPECT_TRUE(throws(ErrorCode::kUnsupported, {"earlier stepwell"}, ask));

  clock->on_sleep = {};
  EXPECT_TRUE(throws(ErrorCode::kNotFound, {"no live job", "silent"}, ask));

  clock->on_sleep = [&] { requested() ? job.finish() : job.beat(beat); };
  EXPECT_TRUE(throws(ErrorCode::kNotFound, {"ended before"}, ask));
  EXPECT_FALSE(requested());
}

TEST_F(Stacks, AskingDoesNotBringBackARunThatHasMoved) {
  clock->on_sleep = [&] {
    if (requested()) std::filesystem::rename(location, location + "-moved");
    if (std::filesystem::exists(location)) job.beat(beat);
  };
  EXPECT_THROW((void)ask_for_stacks(*view()), Error);
  EXPECT_FALSE(std::filesystem::exists(location));
}

TEST_F(Stacks, ACollectionRemovesTheRequestsOfAskersThatWereKilled) {
  store->put(stack_request_key(job.owner), "1");
  Reading(view()).collect({});
  EXPECT_FALSE(requested());

  store->put(stack_request_key(job.owner), "1");
  job.finish();
  start_job().collect();
  EXPECT_FALSE(requested());
}

}  // namespace
}  // namespace stepwell::test
