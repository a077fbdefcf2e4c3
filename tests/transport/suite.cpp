// What every Communicator must do. Each rank of an mpirun job runs all of it, on data of its own.
// With STEPWELL_MPI=off they use stepwell's own links.
#include <unistd.h>

#include <cmath>
#include <fstream>
#include <set>
#include <thread>

#include "base/bytes.h"
#include "base/env.h"
#include "base/error.h"
#include "base/machine.h"
#include "tests/gpu/stand_in/controls.h"
#include "tests/support/helpers.h"
#include "tests/transport/on_gpu.h"
#include "tests/transport/reference_sum.h"
#include "transport/meeting/meeting_points.h"
#include "transport/mpi/world.h"

namespace stepwell {
namespace {

using namespace std::chrono_literals;
using test::even_split;
using test::random_split;
using test::run_step;
using test::same_bits;
using test::throws;
using test::tree_sum;

Poll give_up_after(Duration limit) {
  return [end = std::chrono::steady_clock::now() + limit] {
    if (std::chrono::steady_clock::now() > end) throw Error(ErrorCode::kTimeout, "gave up");
  };
}

// How ranks are dealt to hosts, and what carries their gradients if those are on GPUs.
struct Hosts {
  std::string name;
  int (*host_of)(int rank);
  std::optional<GpuTransport> gpus{};
};

const Hosts one_host{"OneHost", [](int) { return 0; }};
const Hosts a_host_each{"AHostEach", [](int rank) { return rank; }};
const auto cpu_layouts =
    testing::Values(one_host, a_host_each, Hosts{"Pairs", [](int rank) { return rank / 2; }},
                    Hosts{"RoundRobin", [](int rank) { return rank % 2; }});
const auto gpu_transports = testing::Values(Hosts{"Nccl", a_host_each.host_of, GpuTransport::kNccl},
                                            Hosts{"Mpi", a_host_each.host_of, GpuTransport::kMpi});

const bool by_links = environment_variable("STEPWELL_MPI") == "off";

std::shared_ptr<Links> new_links(const Launcher& launcher) {
  static const Met met = meet_ranks(
      {launcher.rank, launcher.size.value(), launcher.one_host, meeting_point_for(launcher), 5min});
  return met.links->duplicate();
}

std::shared_ptr<Communicator> open_group(const Hosts& hosts) {
  const Launcher launcher = find_launcher(environment_variable).value();
  const std::string host = std::to_string(hosts.host_of(launcher.rank));
  auto group = by_links ? open_links(new_links(launcher), give_up_after(5min), host)
                        : open_mpi_world(MpiModule::find(), launcher, host, 5min);
  return hosts.gpus ? std::make_shared<test::OnGpu>(group, *hosts.gpus) : group;
}

int lines_with(const char* path, std::string_view word) {
  std::ifstream file(path);
  int count = 0;
  for (std::string line; std::getline(file, line);) count += line.find(word) != std::string::npos;
  return count;
}

int shared_mappings() { return lines_with("/proc/self/maps", "stepwell-gradients"); }

testing::AssertionResult close_to(std::span<const float> found, std::span<const float> expected) {
  for (std::size_t i = 0; i < expected.size(); ++i) {
    if (!(std::abs(found[i] - expected[i]) < 1e-4F)) {
      return testing::AssertionFailure() << "value " << i << ": " << found[i] << " " << expected[i];
    }
  }
  return testing::AssertionSuccess();
}

class Transport : public testing::TestWithParam<Hosts> {
 protected:
  void SetUp() override {
    if (by_nccl && ranks > count_gpus() && std::getenv("NCCL_HOSTID") == nullptr) {
      GTEST_SKIP() << "skipped: NCCL needs a GPU for each rank, or tests/gpu/as_own_host.sh";
    }
  }

  // Steps with other data and another split each. A rank that fails goes on, for the others' sake.
  void check_steps(GradientSum& sum, const GradientOptions& options, int first, int steps) const {
    std::mt19937 random(first);
    for (int step = first; step < first + steps; ++step) {
      const LaneSplit split = step == first ? even_split(ranks, options.lanes)
                                            : random_split(random, ranks, options.lanes);
      const std::span<const float> found = run_step(sum, step, split, poll);
      const std::vector<float> expected = tree_sum(step, 0, options.lanes, options.count);
      EXPECT_TRUE(options.reduce == Reduce::kExact ? same_bits(found, expected)
                                                   : close_to(found, expected))
          << "rank " << rank << ", count " << options.count << ", split "
          << testing::PrintToString(split);
    }
  }

  const Poll poll = give_up_after(5min);
  const std::shared_ptr<Communicator> group = open_group(GetParam());
  const int rank = group->rank();
  const int ranks = group->size();
  const bool by_nccl = GetParam().gpus == GpuTransport::kNccl;
  const bool on_real_gpus = GetParam().gpus && stand_in::controls() == nullptr;
};

// What only sums on GPUs do, and only those on CPUs.
class GpuSums : public Transport {};
class CpuSums : public Transport {};

INSTANTIATE_TEST_SUITE_P(OnGpu, Transport, gpu_transports,
                         [](const auto& instance) { return instance.param.name; });
INSTANTIATE_TEST_SUITE_P(OnGpu, GpuSums, gpu_transports,
                         [](const auto& instance) { return instance.param.name; });

INSTANTIATE_TEST_SUITE_P(On, Transport, cpu_layouts,
                         [](const auto& instance) { return instance.param.name; });
INSTANTIATE_TEST_SUITE_P(On, CpuSums, cpu_layouts,
                         [](const auto& instance) { return instance.param.name; });

TEST_P(Transport, MessagesOfAnySizeReachAllRanks) {
  const auto message_of = [](int sender) { return std::string(70000 * sender, '\0') + "!"; };
  const std::vector<std::string> all = group->all_gather(message_of(rank), poll);
  ASSERT_EQ(std::ssize(all), ranks);
  for (int sender = 0; sender < ranks; ++sender) EXPECT_TRUE(all[sender] == message_of(sender));

  for (const std::string& sent : {message_of(3), std::string()}) {
    std::string message = rank == 0 ? sent : "to be replaced";
    group->broadcast(message, poll);
    EXPECT_TRUE(message == sent);
  }
  std::set<int> hosts;
  for (int other = 0; other < ranks; ++other) hosts.insert(GetParam().host_of(other));
  EXPECT_EQ(group->one_host(), hosts.size() == 1);
  if (by_links) return;
  EXPECT_THAT(group->versions().at("MPI"), testing::HasSubstr("MPI"));
}

TEST_P(Transport, TheExactSumIsTheTreeWhateverTheSplit) {
  const std::vector<std::pair<int, std::size_t>> shapes{{1, 100},   {2, 1},     {3, 3},   {7, 65},
                                                        {8, 12345}, {13, 2500}, {37, 300}};
  for (const auto& [lanes, count] : shapes) {
    const GradientOptions options{.count = count, .lanes = lanes, .clear = lanes % 4 == 1};
    check_steps(*group->make_sum(options, poll), options, lanes, 6);
  }
}

// Writes each lane from its end, as a backward pass does, and says how far it has come.
void compute_backwards(GradientSum& sum, int step, bool late) {
  constexpr std::size_t kPiece = 70'001;
  while (const auto lane = sum.next_lane()) {
    for (std::size_t end = lane->gradient.size(); end > 0; end -= std::min(end, kPiece)) {
      if (late) std::this_thread::sleep_for(1ms);
      const std::size_t begin = end - std::min(end, kPiece);
      for (std::size_t i = begin; i < end; ++i) {
        const float before = lane->accumulate ? lane->gradient[i] : 0.0F;
        lane->gradient[i] = before + test::lane_value(step, lane->index, i);
      }
      sum.ready(begin);
    }
  }
}

TEST_P(CpuSums, BucketsThatLeaveEarlyAndSlicesThatChangeKeepEveryBit) {
  const GradientOptions options{.count = 200'003UL * ranks, .lanes = 6, .clear = false};
  const auto sum = group->make_sum(options, poll);
  ASSERT_EQ(sum->sliced() != nullptr, ranks > 1);
  std::mt19937 random(1);
  for (int step = 0; step < 6; ++step) {
    sum->begin_step(step < 2 ? even_split(ranks, 6) : random_split(random, ranks, 6), poll);
    compute_backwards(*sum, step, rank == step % ranks);
    std::vector<float> expected = tree_sum(step, 0, 6, options.count);
    if (ranks == 1 || step % 2 == 0) {
      EXPECT_TRUE(same_bits(sum->finish(poll), expected)) << "step " << step;
      continue;
    }
    const std::span<float> result = sum->sliced()->finish_own_slices(poll);
    for (const auto [begin, size] : sum->sliced()->own_slices()) {
      for (float& value : result.subspan(begin, size)) value *= 2;
    }
    sum->sliced()->gather_slices(poll);
    for (float& value : expected) value *= 2;
    EXPECT_TRUE(same_bits(result, expected)) << "step " << step;
  }
}

TEST_P(CpuSums, ARanksBucketsArriveBeforeItFinishes) {
  if (ranks == 1 || GetParam().host_of != a_host_each.host_of) {
    GTEST_SKIP() << "skipped: only what goes to another host leaves early";
  }
  if (by_links) GTEST_SKIP() << "skipped: a wait on one link does not move the bytes of another";
  const auto sum = group->duplicate(poll)->make_sum({.count = 200'003UL * ranks, .lanes = 8}, poll);
  const Poll soon = give_up_after(1min);
  sum->begin_step(even_split(ranks, 8), soon);
  compute_backwards(*sum, 0, false);
  if (rank == 0) (void)group->all_gather("", soon);
  const std::span<float> result = sum->sliced()->finish_own_slices(soon);
  if (rank != 0) (void)group->all_gather("", soon);
  sum->sliced()->gather_slices(soon);
  EXPECT_TRUE(same_bits(result, tree_sum(0, 0, 8, result.size())));
}

TEST_P(CpuSums, InPlaceItIsTheSameTree) {
  for (const auto& [lanes, count] : {std::pair(1, 100UL), {2, 1}, {7, 65}, {8, 23456}, {37, 300}}) {
    const GradientOptions options{
        .count = count, .lanes = lanes, .clear = lanes == 7, .in_place = true};
    check_steps(*group->make_sum(options, poll), options, lanes, 6);
  }
}

TEST_P(CpuSums, InPlaceResultsArriveWhileTheLastLaneIsInHand) {
  if (ranks == 1 || GetParam().host_of != a_host_each.host_of) {
    GTEST_SKIP() << "skipped: only what goes to another host leaves early";
  }
  const std::size_t count = 330'003UL * ranks;
  const auto sum = group->make_sum({.count = count, .lanes = ranks, .in_place = true}, poll);
  const std::vector<float> expected = tree_sum(0, 0, ranks, count);
  (void)run_step(*sum, 1, even_split(ranks, ranks), poll);  // links are made at their first wait
  sum->begin_step(even_split(ranks, ranks), poll);
  const std::span<float> values = sum->next_lane().value().gradient;
  for (std::size_t i = 0; i < count; ++i) values[i] = test::lane_value(0, rank, i);
  for (const Poll soon = give_up_after(1min); values.back() != expected.back(); soon()) {
    sum->ready(1);
    std::this_thread::sleep_for(1ms);
  }
  EXPECT_FALSE(sum->next_lane());
  EXPECT_TRUE(same_bits(sum->finish(poll), expected));
}

TEST_P(CpuSums, InPlaceResultsAreEachRanksOwnAndOutliveTheSum) {
  const GradientOptions options{
      .count = 330'003UL * ranks, .lanes = 6, .clear = false, .in_place = true};
  auto sum = group->make_sum(options, poll);
  std::mt19937 random(1);
  std::span<const float> result;
  for (int step = 0; step < 5; ++step) {
    std::fill_n(const_cast<float*>(result.data()), result.size(), 1.0F);
    sum->begin_step(step < 2 ? even_split(ranks, 6) : random_split(random, ranks, 6), poll);
    compute_backwards(*sum, step, rank == step % ranks);
    result = sum->finish(poll);
    EXPECT_TRUE(same_bits(result, tree_sum(step, 0, 6, options.count))) << "step " << step;
  }
  const std::shared_ptr<void> memory = sum->in_place()->memory();
  sum.reset();
  EXPECT_TRUE(same_bits(result, tree_sum(4, 0, 6, options.count)));
}

TEST_P(CpuSums, PiecesReachAllRanksFromTheirOwners) {
  const auto sum = group->make_sum({.count = 70'000, .in_place = true}, poll);
  const auto text_of = [](int number) { return std::string(1 + (6007 * number), 'a') + "z"; };
  std::vector<std::string> texts(7);
  std::vector<InPlaceSum::Piece> pieces;
  for (int number = 0; number < 7; ++number) {
    std::string& text = texts[number] = text_of(number);
    if (number % ranks != rank) std::ranges::fill(text, '?');
    pieces.push_back({number % ranks, 10'000UL * number, std::as_writable_bytes(std::span(text))});
  }
  sum->in_place()->spread(pieces, poll);
  for (int number = 0; number < 7; ++number) EXPECT_TRUE(texts[number] == text_of(number));
}

TEST_P(Transport, TheFastSumIsCloseWithOneBuffer) {
  for (const bool clear : {true, false}) {
    const GradientOptions options{
        .count = 5000, .lanes = 6, .reduce = Reduce::kFast, .clear = clear};
    const auto sum = group->make_sum(options, poll);
    check_steps(*sum, options, 0, 4);

    sum->begin_step(even_split(ranks, 6), poll);
    std::set<const float*> buffers;
    while (const auto lane = sum->next_lane()) {
      EXPECT_EQ(lane->accumulate, clear || !buffers.empty());
      buffers.insert(lane->gradient.data());
    }
    buffers.insert(sum->finish(poll).data());
    EXPECT_EQ(buffers.size(), 1U);
  }
}

TEST_P(Transport, AResultStaysWhileOtherRanksRunAhead) {
  const auto sum = group->make_sum({.count = 4000, .lanes = 5}, poll);
  for (int step = 0; step < ranks; ++step) {
    const std::span<const float> result = run_step(*sum, step, even_split(ranks, 5), poll);
    if (rank == step) std::this_thread::sleep_for(10ms);
    EXPECT_TRUE(same_bits(result, tree_sum(step, 0, 5, 4000)));
  }
}

TEST_P(Transport, RunsSideBySideDoNotMix) {
  for (const Reduce reduce : {Reduce::kExact, Reduce::kFast}) {
    const GradientOptions options{.count = 3000, .lanes = 6, .reduce = reduce};
    const auto first = group->duplicate(poll)->make_sum(options, poll);
    const auto second = group->duplicate(poll)->make_sum(options, poll);
    for (int step = 0; step < 2; ++step) {
      check_steps(*first, options, step, 1);
      check_steps(*second, options, 10 + step, 1);
    }
    // NCCL can deadlock if ranks use two communicators in different orders.
    if (by_nccl) continue;
    std::thread other([&] { check_steps(*second, options, 100, 8); });
    check_steps(*first, options, 200, 8);
    other.join();
  }
}

TEST_P(Transport, AWaitCanBeGivenUpAndLaterRunsStillWork) {
  if (ranks == 1) GTEST_SKIP() << "skipped: one rank never waits";
  for (const Reduce reduce : {Reduce::kExact, Reduce::kFast}) {
    const GradientOptions options{.count = 40000, .lanes = 5, .reduce = reduce};
    auto sum = group->duplicate(poll)->make_sum(options, poll);
    // Rank 0 sends only after the others have let go of their buffers.
    const auto step_in_vain = [&] {
      try {
        sum->begin_step(even_split(ranks, 5), poll);
        test::compute_lanes(*sum, 0);
        (void)sum->finish(give_up_after(20ms));
        ADD_FAILURE() << "a sum ended without one of its ranks";
      } catch (const Error& error) {
        // A socket shows that another rank has given up.
        const bool noticed = (by_nccl || by_links) && error.code() == ErrorCode::kRankFailed;
        const char* const sign = by_nccl ? "network error" : "the link between";
        EXPECT_TRUE(noticed || error.code() == ErrorCode::kTimeout) << error.what();
        EXPECT_THAT(error.what(), testing::HasSubstr(noticed ? sign : "gave up"));
      }
      sum.reset();
    };
    if (rank != 0) step_in_vain();
    (void)group->all_gather("", poll);
    if (rank == 0 && reduce == Reduce::kExact) step_in_vain();
  }
  const GradientOptions options{.count = 500, .lanes = 5};
  check_steps(*group->duplicate(poll)->make_sum(options, poll), options, 0, 2);
}

TEST_P(Transport, ALongWaitSleeps) {
  const auto sum = group->make_sum({.count = 1000, .lanes = 5}, poll);
  if (rank == 0) std::this_thread::sleep_for(200ms);
  const auto busy = [] {
    timespec used{};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
    return std::chrono::seconds(used.tv_sec) + std::chrono::nanoseconds(used.tv_nsec);
  };
  const Duration before = busy();
  (void)run_step(*sum, 0, even_split(ranks, 5), poll);
  EXPECT_LT(busy() - before, 100ms);
}

TEST_P(Transport, RunsThatFollowOneAnotherLeaveNothingBehind) {
  // Between barriers, since a rank that is ahead would call this one.
  const auto descriptors = [&] {
    (void)group->all_gather("", poll);
    const auto count = std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
    (void)group->all_gather("", poll);
    return count;
  };
  int neighbours = 0;
  for (int other = 0; other < ranks; ++other) {
    neighbours += GetParam().host_of(other) == GetParam().host_of(rank);
  }
  const int mappings_before = shared_mappings();
  const auto descriptors_before = descriptors();
  for (int run = 0; run < 3; ++run) {
    const GradientOptions options{.count = 100, .lanes = 4};
    const auto sum = group->duplicate(poll)->make_sum(options, poll);
    check_steps(*sum, options, run, 1);
    EXPECT_EQ(shared_mappings() - mappings_before, neighbours > 1 ? 1 : 0);
  }
  EXPECT_EQ(shared_mappings(), mappings_before);
  // NVIDIA's libraries keep some open for the life of the process.
  if (!on_real_gpus) {
    EXPECT_EQ(descriptors(), descriptors_before);
  }
}

TEST_P(Transport, RanksThatDisagreeOnTheGradientAreNamed) {
  if (ranks == 1) GTEST_SKIP() << "skipped: one rank cannot disagree";
  EXPECT_TRUE(throws(ErrorCode::kMismatch, {"rank 1 sums 11 floats", "rank 0 sums 10 floats"},
                     [&] { return group->make_sum({.count = rank == 1 ? 11U : 10U}, poll); }));
}

// Sixteenths up to 15/16 and their sums are exact in both types, so any order gives these bits.
TEST_P(GpuSums, SixteenBitGradientsAreSummedIntoFloats) {
  constexpr std::size_t kCount = 9001;
  constexpr int kLanes = 5;
  const auto value = [](int lane, std::size_t i) {
    return static_cast<float>(static_cast<int>((i * 7 + lane * 3UL) % 31) - 15) / 16;
  };
  std::vector<float> expected(kCount);
  for (std::size_t i = 0; i < kCount * kLanes; ++i) {
    expected[i % kCount] += value(static_cast<int>(i / kCount), i % kCount);
  }
  for (const DType dtype : {DType::kBF16, DType::kF16}) {
    for (const Reduce reduce : {Reduce::kExact, Reduce::kFast}) {
      test::Caller caller(test::gpu_of(*group));
      const auto sum = test::gpu_sum(
          *group, {kCount, kLanes, reduce, true, true, {}, dtype, *GetParam().gpus}, caller, poll);
      sum->begin_step(even_split(ranks, kLanes), poll);
      std::vector<float> so_far(kCount);
      while (const auto lane = sum->next_lane()) {
        EXPECT_TRUE(lane->gradient.empty());
        std::vector<std::uint16_t> bits(kCount);
        for (std::size_t i = 0; i < kCount; ++i) {
          so_far[i] = (reduce == Reduce::kFast ? so_far[i] : 0) + value(lane->index, i);
          bits[i] = test::narrowed(so_far[i], dtype);
        }
        caller.write(lane->data, bits);
      }
      EXPECT_TRUE(same_bits(caller.read(sum->finish(poll).data(), kCount), expected));
    }
  }
}

// 256 + 1 is 256 in bf16.
TEST_P(GpuSums, PartialSumsOfSixteenBitLanesStayInFloats) {
  test::Caller caller(test::gpu_of(*group));
  const auto sum = test::gpu_sum(
      *group, {.count = 1, .lanes = 8, .dtype = DType::kBF16, .transport = *GetParam().gpus},
      caller, poll);
  sum->begin_step(even_split(ranks, 8), poll);
  while (const auto lane = sum->next_lane()) {
    caller.write(lane->data, std::vector{test::narrowed(lane->index == 0 ? 256 : 1, DType::kBF16)});
  }
  EXPECT_EQ(caller.read(sum->finish(poll).data(), 1).front(), 263);
}

TEST_P(GpuSums, BucketsLeaveDuringTheLastLaneAndNothingIsLeftBehind) {
  if (on_real_gpus || !by_nccl || ranks == 1) GTEST_SKIP() << "skipped: counts NCCL's calls";
  stand_in::Controls& controls = *stand_in::controls();
  const int objects = controls.live_objects();
  const int aborts = controls.calls("ncclCommAbort");
  {
    test::Caller caller(test::gpu_of(*group));
    const auto sum = test::gpu_sum(
        *group, {.count = 7000, .lanes = 2 * ranks, .reduce = Reduce::kFast}, caller, poll);
    const auto sent = [&, before = controls.calls("ncclAllReduce")] {
      return controls.calls("ncclAllReduce") - before;
    };
    sum->begin_step(even_split(ranks, 2 * ranks), poll);
    (void)sum->next_lane();
    sum->ready(0);
    EXPECT_EQ(sent(), 0);
    (void)sum->next_lane();
    sum->ready(4097);
    EXPECT_EQ(sent(), 1);
    sum->ready(2048);
    EXPECT_EQ(sent(), 3);
    EXPECT_FALSE(sum->next_lane());
    (void)sum->finish(poll);
    EXPECT_EQ(sent(), 4);
    (void)group->all_gather("", poll);
  }
  EXPECT_EQ(controls.live_objects(), objects);
  EXPECT_EQ(controls.calls("ncclCommAbort"), aborts);
}

TEST_P(GpuSums, AnNcclErrorAbortsTheCommunicator) {
  if (on_real_gpus || !by_nccl || ranks == 1) GTEST_SKIP() << "skipped: injects errors into NCCL";
  stand_in::Controls& controls = *stand_in::controls();
  for (const std::string fault : {"network", "ncclSend", "ncclAllGather", "ncclAllReduce"}) {
    const Reduce reduce = fault == "ncclAllReduce" ? Reduce::kFast : Reduce::kExact;
    const auto sum = group->make_sum({.count = 1000, .lanes = 8, .reduce = reduce}, poll);
    (void)group->all_gather("", poll);
    const int aborts = controls.calls("ncclCommAbort");
    controls.fail(fault.c_str(), 1);
    const std::string words = fault == "network" ? "a network error" : fault;
    EXPECT_TRUE(throws(ErrorCode::kRankFailed, {"NCCL failed on GPU", words},
                       [&] { return run_step(*sum, 0, even_split(ranks, 8), poll); }));
    EXPECT_EQ(controls.calls("ncclCommAbort"), aborts) << "before the failure was reported";
    (void)group->all_gather("", poll);
    sum->abandon();
    EXPECT_EQ(controls.calls("ncclCommAbort"), aborts + 1) << fault;
  }
}

void check_huge_sum(const Hosts& hosts, Reduce reduce, std::size_t count, std::uint64_t memory) {
  const auto group = open_group(hosts);
  const Poll poll = give_up_after(10min);
  if (static_cast<std::uint64_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE) < memory) {
    GTEST_SKIP() << "skipped: needs " << format_bytes(memory) << " of memory";
  }
  const auto sum =
      group->make_sum({.count = count, .lanes = 2, .reduce = reduce, .clear = false}, poll);
  // The period is prime, so a piece in the wrong place shows.
  constexpr std::size_t kPeriod = 100003;
  sum->begin_step(even_split(group->size(), 2), poll);
  while (const auto lane = sum->next_lane()) {
    const std::vector<float> pattern = tree_sum(0, lane->index, 1, kPeriod);
    for (std::size_t at = 0; at < count; at += kPeriod) {
      std::copy_n(pattern.data(), std::min(kPeriod, count - at), lane->gradient.data() + at);
    }
  }
  const std::span<const float> result = sum->finish(poll);
  const std::vector<float> expected = tree_sum(0, 0, 2, kPeriod);
  for (std::size_t at = 0; at < count; at += kPeriod) {
    const std::size_t size = std::min(kPeriod, count - at);
    ASSERT_TRUE(same_bits(result.subspan(at, size), std::span(expected).first(size))) << at;
  }
}

constexpr std::size_t kPast2Gib = (2 * kGiB / sizeof(float)) + 12345;

TEST(Huge, SharedMemory) { check_huge_sum(one_host, Reduce::kExact, kPast2Gib, 10 * kGiB); }
TEST(Huge, AcrossHosts) { check_huge_sum(a_host_each, Reduce::kExact, kPast2Gib, 14 * kGiB); }
TEST(Huge, Fast) { check_huge_sum(one_host, Reduce::kFast, kPast2Gib, 8 * kGiB); }

}  // namespace
}  // namespace stepwell

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
