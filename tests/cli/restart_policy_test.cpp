#include "launch/restart_policy.h"

#include "tests/support/helpers.h"

namespace stepwell::launch {
namespace {

using namespace std::chrono_literals;
using test::throws;
using testing::ElementsAre;
using testing::HasSubstr;
using Hosts = std::vector<Host>;

Ending failure(std::int64_t started, std::optional<std::int64_t> published = {},
               std::vector<std::string> blamed = {}) {
  return {1, true, started, published, std::move(blamed)};
}

TEST(RestartPolicy, DoesNotRetryWhatARestartCannotChange) {
  for (const int status : {0, 2, 3, 4, 5, 75}) {
    RestartPolicy policy({});
    const RestartPolicy::Decision decision = policy.decide({.status = status}, 0s);
    EXPECT_FALSE(decision.restart_after) << status;
    EXPECT_EQ(decision.reason.empty(), status == 0 || status == 75) << status;
  }
}

TEST(RestartPolicy, BacksOffAndGivesUpWithoutProgress) {
  RestartPolicy policy({.max_restarts = 100});
  EXPECT_EQ(policy.decide(failure(0, 10), 0s).restart_after, 0s);
  EXPECT_EQ(policy.decide(failure(10), 0s).restart_after, 1s);
  EXPECT_EQ(policy.decide(failure(10, 10), 0s).restart_after, 2s);
  const RestartPolicy::Decision last = policy.decide(failure(10), 0s);
  EXPECT_FALSE(last.restart_after);
  EXPECT_THAT(last.reason, HasSubstr("3 restarts in a row brought no new checkpoint"));
}

TEST(RestartPolicy, GoesOnAtOnceForAsLongAsThereIsProgress) {
  RestartPolicy policy({});
  for (int step = 0; step < 1000; ++step) {
    ASSERT_EQ(policy.decide(failure(step, step + 1), 0s).restart_after, 0s);
  }
}

TEST(RestartPolicy, ALaterResumeIsProgressAndAnEarlierOneIsNot) {
  RestartPolicy policy({});
  EXPECT_EQ(policy.decide(failure(10), 0s).restart_after, 0s);
  EXPECT_EQ(policy.decide(failure(20), 0s).restart_after, 0s);
  EXPECT_EQ(policy.decide(failure(10, 20), 0s).restart_after, 1s);
}

TEST(RestartPolicy, ACommandWithoutEventsGetsAllItsRestarts) {
  RestartPolicy policy({.max_restarts = 80});
  Duration delay{};
  for (int i = 0; i < 80; ++i) delay = policy.decide({}, 0s).restart_after.value();
  EXPECT_EQ(delay, RestartPolicy::kMaxDelay);
  EXPECT_THAT(policy.decide({}, 0s).reason, HasSubstr("--max-restarts is 80"));
}

TEST(RestartPolicy, ACommandWithoutEventsOrALimitIsNotRestartedForever) {
  RestartPolicy policy({});
  for (int i = 0; i < 3; ++i) EXPECT_TRUE(policy.decide({}, 0s).restart_after);
  EXPECT_FALSE(policy.decide({}, 0s).restart_after);
}

TEST(Placement, FillsStatedSlotsAndSharesTheRest) {
  const auto place = [](int ranks, Hosts hosts) {
    return RestartPolicy({ranks, ranks, {}, std::move(hosts)}).placement().hosts;
  };
  EXPECT_EQ(place(5, {{"a", 4}, {"b", 4}, {"c", 4}}), (Hosts{{"a", 4}, {"b", 1}}));
  EXPECT_EQ(place(4, {{"a"}, {"b"}, {"c"}}), (Hosts{{"a", 2}, {"b", 1}, {"c", 1}}));
  EXPECT_EQ(place(6, {{"a", 2}, {"b"}}), (Hosts{{"a", 2}, {"b", 4}}));
  EXPECT_EQ(place(1, {{"a", 8}, {"b"}}), (Hosts{{"a", 1}}));
  EXPECT_TRUE(
      throws(ErrorCode::kInvalid, {"2 slots", "3 ranks"}, [&] { return place(3, {{"a", 2}}); }));
}

TEST(Placement, LeavesOutAHostThatIsBlamedTwiceButKeepsTheMinimum) {
  RestartPolicy policy({3, 2, {}, {{"a"}, {"b"}, {"c"}}});
  (void)policy.decide(failure(0, 1, {"b"}), 0s);
  EXPECT_EQ(policy.placement().ranks, 3);
  (void)policy.decide(failure(1, 2, {"b"}), 1s);
  EXPECT_EQ(policy.placement(), (Placement{2, {{"a", 1}, {"c", 1}}, {"b"}}));
  (void)policy.decide(failure(2, 3, {"c"}), 2s);
  (void)policy.decide(failure(3, 4, {"c"}), 3s);
  EXPECT_THAT(policy.placement().left_out, ElementsAre("b"));
  // Now the other is the worse of the two.
  (void)policy.decide(failure(4, 5, {"c"}), 4s);
  EXPECT_EQ(policy.placement(), (Placement{2, {{"a", 1}, {"b", 1}}, {"c"}}));
}

TEST(Placement, ForgetsOldBlame) {
  RestartPolicy policy({2, 1, {}, {{"a"}, {"b"}}});
  (void)policy.decide(failure(0, 1, {"b"}), 0h);
  (void)policy.decide(failure(1, 2, {"b"}), 7h);
  EXPECT_EQ(policy.placement().ranks, 2);
}

TEST(Placement, ASpareHostReplacesAnUnreachableOne) {
  RestartPolicy policy({2, 2, {}, {{"a"}, {"b"}, {"c"}}});
  policy.mark_unreachable("a");
  EXPECT_EQ(policy.placement(), (Placement{2, {{"b", 1}, {"c", 1}}, {"a"}}));
}

TEST(Placement, LeavingAHostOutEarnsFreshTries) {
  RestartPolicy policy({2, 1, {}, {{"a"}, {"b"}}});
  (void)policy.decide(failure(0), 0s);
  (void)policy.decide(failure(0), 0s);
  (void)policy.decide(failure(0, {}, {"b"}), 0s);
  EXPECT_EQ(policy.decide(failure(0, {}, {"b"}), 0s).restart_after, 0s);
}

TEST(Hostfile, ReadsWhatPeopleSave) {
  const Hosts expected{{"a", 2}, {"b.example", 1}};
  for (const std::string_view text :
       {"a slots=2\nb.example slots=1\n", "\xEF\xBB\xBF# nodes\r\n\r\na:2\r\nb.example:1",
        "a:2,b.example:1", "a\nb.example\nA\n", "  a\tSLOTS = 2 max_slots=8 # big\rb.example 1\r",
        "\"a\";2\nb.example, 1\n", "a max-slots=2\nb.example cpu=1"}) {
    EXPECT_EQ(parse_hosts(text, "f"), expected) << text;
  }
  EXPECT_EQ(parse_hosts(std::string("\xFF\xFE"
                                    "a\0\r\0\n\0b\0",
                                    10),
                        "f"),
            (Hosts{{"a"}, {"b"}}));
  EXPECT_EQ(parse_hosts("10.0.0.1 10.0.0.2", "f"), (Hosts{{"10.0.0.1"}, {"10.0.0.2"}}));
}

TEST(Hostfile, NamesTheLineThatIsWrong) {
  for (const std::string line : {"b slots=0", "b:x", "b:", "b colour=red", "-oProxyCommand", "$(b)",
                                 "slots=2", "7", "b:99999999999"}) {
    EXPECT_TRUE(throws(ErrorCode::kInvalid, {"f, line 3"}, [&] {
      return parse_hosts("a\r\n\r\n" + line, "f");
    })) << line;
  }
  EXPECT_TRUE(
      throws(ErrorCode::kInvalid, {"no host"}, [] { return parse_hosts("# none\n", "f"); }));
  EXPECT_TRUE(throws(ErrorCode::kInvalid, {"16 MiB"}, [] { return read_hostfile("/dev/zero"); }));
  EXPECT_TRUE(
      throws(ErrorCode::kInvalid, {"No such file"}, [] { return read_hostfile("/no/file"); }));
}

TEST(Hosts, ExpandsSlurmsCounts) {
  EXPECT_THAT(parse_slurm_counts("2(x3),1"), ElementsAre(2, 2, 2, 1));
  EXPECT_THAT(parse_slurm_counts("two"), ElementsAre());
}

TEST(Hosts, MatchesShortAndFullNames) {
  EXPECT_TRUE(same_host("me@Node1.cluster", "node1"));
  EXPECT_FALSE(same_host("node1", "node10"));
  EXPECT_FALSE(same_host("10.0.0.1", "10.0.0.2"));
}

}  // namespace
}  // namespace stepwell::launch
