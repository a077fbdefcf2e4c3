// The parts that need neither a socket nor a second rank.
#include <stepwell/group.h>

#include <bit>
#include <cfenv>
#include <deque>
#include <map>
#include <set>

#include "tests/support/helpers.h"
#include "tests/transport/reference_sum.h"
#include "transport/control.h"
#include "transport/control/frame_decoder.h"
#include "transport/control/interfaces.h"
#include "transport/meeting/launcher.h"
#include "transport/sum/sum_plan.h"
#include "transport/sum/tree_adder.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace stepwell {
namespace {

using test::throws;
using testing::ElementsAre;

TEST(FrameDecoder, FindsTheSameFramesHoweverTheStreamIsCut) {
  const std::vector<std::string> frames{"", "a", std::string(300, 'b'), "", "end"};
  std::string stream;
  for (const std::string& frame : frames) stream += frame_header(frame.size()) + frame;
  for (std::size_t cut = 1; cut <= stream.size(); ++cut) {
    FrameDecoder decoder(300);
    std::vector<std::string> found;
    for (std::size_t at = 0; at < stream.size(); at += cut) {
      std::string_view input = std::string_view(stream).substr(at, cut);
      while (auto frame = decoder.next(input)) found.push_back(*frame);
    }
    ASSERT_EQ(found, frames) << "in pieces of " << cut;
    EXPECT_FALSE(decoder.inside_frame());
  }
}

TEST(FrameDecoder, RefusesAFrameOverTheLimitByItsHeader) {
  const std::string header = frame_header(301);
  std::string_view input = header;
  EXPECT_TRUE(
      throws(ErrorCode::kInvalid, {"301 B"}, [&] { return FrameDecoder(300).next(input); }));
}

TEST(Invitation, DamagedTextIsRefused) {
  const Invitation invitation{"odd host\nname", {"10.0.0.1", "fd00::1"}, 4242, "s3cret"};
  const Invitation copy = Invitation::decode(invitation.encode());
  EXPECT_EQ(copy.host, invitation.host);
  EXPECT_EQ(copy.addresses, invitation.addresses);
  for (const char* text : {"", "other s3cret 1 ::1\nh", "stepwell-invitation-1 s3cret 70000 ::1\nh",
                           "stepwell-invitation-1 s3cret 1\nh"}) {
    EXPECT_TRUE(
        throws(ErrorCode::kMismatch, {"version"}, [&] { return Invitation::decode(text); }));
  }
}

TEST(Interfaces, TheUserCanNameSomeAndLoopbackStays) {
  const std::vector<InterfaceAddress> all{{"lo", "127.0.0.1"},
                                          {"eth0", "fd00::1"},
                                          {"eth0", "10.0.0.1"},
                                          {"ib0", "10.1.0.1"},
                                          {"docker0", "172.17.0.1"}};
  EXPECT_THAT(advertised_addresses(all, ""),
              ElementsAre("10.0.0.1", "10.1.0.1", "172.17.0.1", "fd00::1", "127.0.0.1"));
  EXPECT_THAT(advertised_addresses(all, "ib0"), ElementsAre("10.1.0.1", "127.0.0.1"));
  EXPECT_THAT(advertised_addresses(all, " IB0, eth0,ib7\r"),
              ElementsAre("10.0.0.1", "10.1.0.1", "fd00::1", "127.0.0.1"));
  EXPECT_TRUE(throws(ErrorCode::kInvalid, {"STEPWELL_INTERFACE", "eth1", "ib0 (10.1.0.1)"},
                     [&] { return advertised_addresses(all, "eth1"); }));
}

std::optional<Launcher> launcher_for(const std::map<std::string, std::string>& variables) {
  return find_launcher([&](const char* name) -> std::optional<std::string> {
    if (!variables.contains(name)) return std::nullopt;
    return variables.at(name);
  });
}

TEST(Launcher, ABatchShellOrASingleTaskIsAlone) {
  EXPECT_FALSE(launcher_for({}));
  EXPECT_FALSE(launcher_for({{"SLURM_NTASKS", "4"}, {"SLURM_PROCID", "0"}}));
  EXPECT_FALSE(launcher_for({{"SLURM_STEP_NUM_TASKS", "1"}}));
  EXPECT_FALSE(launcher_for({{"SLURM_STEP_NUM_TASKS", "1"}, {"PMI_SIZE", "1"}}));
  EXPECT_FALSE(launcher_for({{"SLURM_STEP_NUM_TASKS", "1"}, {"PMIX_RANK", "0"}}));
  EXPECT_TRUE(
      launcher_for({{"SLURM_STEP_NUM_TASKS", "1"}, {"PMIX_RANK", "0"}, {"SLURM_HET_SIZE", "2"}}));
}

TEST(Launcher, VariablesThatMakeNoSenseAreRefused) {
  EXPECT_TRUE(throws(ErrorCode::kInvalid, {"PMI_SIZE", "many"},
                     [] { return launcher_for({{"PMI_SIZE", "many"}}); }));
  EXPECT_TRUE(throws(ErrorCode::kInvalid, {"rank 2 of 2", "count from 0"}, [] {
    return launcher_for({{"RANK", "2"}, {"WORLD_SIZE", "2"}, {"MASTER_ADDR", "n1"}});
  }));
}

TEST(Launcher, TheInnermostOneCounts) {
  std::map<std::string, std::string> variables;
  const auto within = [&](const std::map<std::string, std::string>& more) {
    variables.insert(more.begin(), more.end());
    const Launcher launcher = launcher_for(variables).value();
    return std::tuple(launcher.rank, launcher.size.value(), launcher.protocol);
  };
  using enum Launcher::Protocol;
  EXPECT_EQ(within({{"SLURM_STEP_NUM_TASKS", "2"}, {"SLURM_PROCID", "1"}}),
            std::tuple(1, 2, kNone));
  EXPECT_EQ(within({{"JOB_COMPLETION_INDEX", "2"}, {"WORLD_SIZE", "3"}, {"MASTER_ADDR", "n1"}}),
            std::tuple(2, 3, kNone));
  EXPECT_EQ(within({{"PMI_RANK", "3"}, {"PMI_SIZE", "4"}, {"MPI_LOCALNRANKS", "2"}}),
            std::tuple(3, 4, kPmi));
  EXPECT_EQ(within({{"OMPI_COMM_WORLD_RANK", "5"}, {"OMPI_COMM_WORLD_SIZE", "8"}}),
            std::tuple(5, 8, kPrrte));
  EXPECT_EQ(within({{"TORCHELASTIC_RUN_ID", "a"}, {"RANK", "0"}}), std::tuple(0, 3, kNone));
}

TEST(Launcher, EachStepAndEachRequeueIsAnotherJob) {
  const auto job = [](const char* id, const char* step, const char* restarts) {
    return launcher_for({{"SLURM_STEP_NUM_TASKS", "2"},
                         {"SLURM_JOB_ID", id},
                         {"SLURM_STEP_ID", step},
                         {"SLURM_RESTART_COUNT", restarts}})
        .value()
        .job;
  };
  const std::set jobs{job("1", "0", "0"), job("2", "0", "0"), job("1", "1", "0"),
                      job("1", "0", "1")};
  EXPECT_EQ(jobs.size(), 4U);
}

TEST(Group, FromABroadcastCanOnlyBroadcast) {
  const Group group =
      Group::from_broadcast(1, 2, false, [](std::string& text) { text = "root's"; });
  const auto communicator = group.communicator().duplicate({});
  std::string message;
  communicator->broadcast(message, {});
  EXPECT_EQ(message, "root's");
  EXPECT_EQ(communicator->rank(), 1);
  EXPECT_TRUE(throws(ErrorCode::kInvalid, {"sum gradients"},
                     [&] { return communicator->make_sum({.count = 1}, {}); }));
  EXPECT_TRUE(throws(ErrorCode::kInvalid, {"no rank 2"},
                     [] { return Group::from_broadcast(2, 2, true, [](std::string&) {}); }));
}

TEST(LaneTree, SplitsAtTheLargestPowerOfTwoBelow) {
  EXPECT_EQ(left_child({0, 8}), (LaneRange{0, 4}));
  EXPECT_EQ(left_child({0, 9}), (LaneRange{0, 8}));
  EXPECT_EQ(right_child({8, 14}), (LaneRange{12, 14}));
  EXPECT_THAT(subtrees_within(14, {3, 14}),
              ElementsAre(LaneRange{3, 4}, LaneRange{4, 8}, LaneRange{8, 14}));
}

TEST(LaneTree, BuffersGrowWithTheLogarithmOfARanksLanes) {
  for (int lanes = 1; lanes <= 33; ++lanes) {
    for (int begin = 0; begin < lanes; ++begin) {
      for (int end = begin; end <= lanes; ++end) {
        const int buffers = schedule_lanes(lanes, {begin, end}).buffers;
        const int log_plus_one = static_cast<int>(std::bit_width<unsigned>(end - begin));
        ASSERT_LE(buffers, begin == 0 ? log_plus_one : 2 * log_plus_one);
        ASSERT_LE(buffers, most_buffers(lanes));
        ASSERT_LE(schedule_lanes_in_place(lanes, {begin, end}).buffers, buffers);
      }
    }
  }
  EXPECT_EQ(schedule_lanes(1024, {512, 768}).buffers, 9);
  EXPECT_EQ(schedule_lanes_in_place(1024, {512, 768}).buffers, 8);
}

TEST(TreeAdder, GivesTheSameBitsFromAnyTilingOfTheTree) {
  constexpr std::size_t kCount = 2100;
  std::mt19937 random(1);
  for (int lanes = 1; lanes <= 24; ++lanes) {
    const std::vector<float> expected = test::tree_sum(0, 0, lanes, kCount);
    for (int round = 0; round < 4; ++round) {
      const LaneSplit split = test::random_split(random, 1 + (4 * round), lanes);
      std::deque<std::vector<float>> parts;
      std::vector<TreeAdder::Input> inputs;
      for (std::size_t rank = 0; rank + 1 < split.size(); ++rank) {
        for (const LaneRange node : subtrees_within(lanes, {split[rank], split[rank + 1]})) {
          parts.push_back(test::tree_sum(0, node.begin, node.size(), kCount));
          inputs.push_back({node, parts.back().data()});
        }
      }
      TreeAdder adder({0, lanes}, inputs);
      adder.add(0, 7, parts.front().data());
      adder.add(7, kCount - 7, parts.front().data() + 7);
      ASSERT_TRUE(test::same_bits(parts.front(), expected)) << lanes << " lanes";
    }
  }
}

TEST(TreeAdder, IgnoresAndKeepsTheCallersFloatingPointMode) {
  const std::vector<float> a{1e-40F, 1.0F};
  const std::vector<float> b{2e-40F, 1e-10F};
  const std::vector<float> expected{a[0] + b[0], 1.0F};
  std::vector<float> sum(2);
  std::fenv_t before;
  std::fegetenv(&before);
  std::fesetround(FE_UPWARD);
#ifdef __x86_64__
  const unsigned flushing = _mm_getcsr() | 0x8040U;
  _mm_setcsr(flushing);
#endif
  const std::vector<TreeAdder::Input> inputs{{{0, 1}, a.data()}, {{1, 2}, b.data()}};
  TreeAdder({0, 2}, inputs).add(0, 2, sum.data());
#ifdef __x86_64__
  EXPECT_EQ(_mm_getcsr(), flushing);
#endif
  std::fesetenv(&before);
  EXPECT_TRUE(test::same_bits(sum, expected));
}

TEST(SumPlan, AlignedSplitsCostAHostNoMoreThanARingOfHosts) {
  constexpr std::size_t kCount = 1 << 20;
  for (const int hosts : {1, 2, 3, 4}) {
    for (const int per_host : {1, 2, 4}) {
      const int ranks = hosts * per_host;
      std::vector<std::string> identities;
      LaneSplit split{0};
      for (int rank = 0; rank < ranks; ++rank) {
        identities.push_back(std::to_string(rank / per_host));
        split.push_back(split.back() + 2);
      }
      const Topology topology(identities);
      for (int rank = 0; rank < ranks; ++rank) {
        const SumPlan plan = plan_sum(topology, split, rank);
        std::size_t sent = plan.contacts.size() * slice_of(kCount, ranks, rank).size;
        for (const int owner : plan.owners) {
          sent += plan.outgoing.size() * slice_of(kCount, ranks, owner).size;
        }
        const double ring = 2.0 * kCount * (hosts - 1) / hosts;
        EXPECT_LE(static_cast<double>(sent * per_host), ring * 1.01) << hosts << "x" << per_host;
      }
    }
  }
}

TEST(LoneSum, MatchesTheTreeWithAndWithoutClearing) {
  for (int lanes = 1; lanes <= 19; ++lanes) {
    for (const bool clear : {true, false}) {
      const GradientOptions options{.count = 1500, .lanes = lanes, .clear = clear};
      const auto sum = Group::alone().communicator().make_sum(options, {});
      for (int step = 0; step < 2; ++step) {
        ASSERT_TRUE(test::same_bits(test::run_step(*sum, step, {0, lanes}),
                                    test::tree_sum(step, 0, lanes, options.count)));
      }
    }
  }
}

TEST(LoneSum, TheTestDataTellsOneOrderOfAdditionFromAnother) {
  const GradientOptions options{.count = 1500, .lanes = 4, .reduce = Reduce::kFast};
  const auto in_sequence = Group::alone().communicator().make_sum(options, {});
  EXPECT_FALSE(
      test::same_bits(test::run_step(*in_sequence, 0, {0, 4}), test::tree_sum(0, 0, 4, 1500)));
}

TEST(LoneSum, RefusesSizesOutOfRange) {
  const auto make = [](GradientOptions options) {
    return [options] { return Group::alone().communicator().make_sum(options, {}); };
  };
  EXPECT_TRUE(throws(ErrorCode::kInvalid, {"lanes is 0"}, make({.count = 1, .lanes = 0})));
  EXPECT_TRUE(throws(ErrorCode::kInvalid, {"floats"}, make({.count = SIZE_MAX})));
}

}  // namespace
}  // namespace stepwell
