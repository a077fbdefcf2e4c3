// Runs whose tensors and gradients are on GPUs. Ranks are threads.
#include <stepwell/reader.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <numeric>

#include "device/kernels.h"
#include "storage/run/reading/read_targets.h"
#include "tests/gpu/caller.h"
#include "tests/gpu/stand_in/controls.h"
#include "tests/transport/reference_sum.h"
#include "tests/worker/ranks.h"
#include "transport/gpu/gpu_network.h"

namespace stepwell {
namespace {

using test::Caller;
using test::throws;
using Values = std::vector<float>;

Device gpu_for(int rank) { return {Device::Kind::kCuda, rank % count_gpus()}; }

Values counting(std::size_t count, float first = 0) {
  Values values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

class GpuRun : public test::RunTest {
 protected:
  Values saved(const std::string& name, std::size_t count, const std::string& which = "latest") {
    Values values(count);
    RunReader(options.location).open(which).read({{name, test::view_of(values)}});
    return values;
  }

  stand_in::Controls* const controls = stand_in::controls();
};

// These need to control what the GPU does, or to have one for each thread.
class StandInRun : public GpuRun {
 protected:
  void SetUp() override {
    if (controls == nullptr) GTEST_SKIP() << "skipped: runs only on the stand-in";
    objects_ = controls->live_objects();
  }
  void TearDown() override {
    if (controls == nullptr) return;
    EXPECT_EQ(controls->live_objects(), objects_);
  }

  // Saves ones, and overwrites them with twos while the thread that writes shards gets nowhere.
  Values saved_despite_an_update(bool guarded, bool guard_before_save, bool guard_after_save) {
    job(1, [&](Run& run, int) {
      Caller caller(gpu_for(0));
      const TensorView weight = caller.tensor(Values(100, 1));
      run.set_stream(caller.stream);
      run.track("weight", weight, {.guarded = guarded});
      run.start();
      if (guard_before_save) run.before_update();
      controls->stall_other_threads(true);
      run.save(1);
      if (guard_after_save) run.before_update();
      caller.write(weight.data, Values(100, 2));
      caller.wait();
      controls->stall_other_threads(false);
      run.finish();
    });
    return saved("weight", 100);
  }

 private:
  int objects_ = 0;
};

TEST_F(StandInRun, TheGuardHoldsAnUpdateBackUntilTheCopyIsMade) {
  EXPECT_EQ(saved_despite_an_update(true, true, true), Values(100, 1));
}

// This shows both that the copy overlaps training and that the test above can fail.
TEST_F(StandInRun, AnUpdateThatBreaksThePromiseReachesTheCheckpoint) {
  EXPECT_EQ(saved_despite_an_update(true, true, false), Values(100, 2));
}

TEST_F(StandInRun, ATensorThatIsNotGuardedIsCopiedAtOnce) {
  EXPECT_EQ(saved_despite_an_update(false, true, false), Values(100, 1));
}

TEST_F(StandInRun, AProgramThatNeverCallsTheGuardIsSafe) {
  EXPECT_EQ(saved_despite_an_update(true, false, false), Values(100, 1));
}

// On a real GPU, reading a loss waits for every copy to the host that is queued by then.
TEST_F(StandInRun, ALargeCopyIsQueuedInTurnsUntilTheGuardWaitsForIt) {
  job(1, [&](Run& run, int) {
    Caller caller(gpu_for(0));
    const GpuBuffer weight(caller.gpu, 65 * kMiB, "a test");
    run.set_stream(caller.stream);
    run.track("weight", {weight.data(), DType::kU8, {65 * kMiB}, caller.gpu.device()},
              {.guarded = true});
    run.start();
    run.before_update();
    run.save(1);  // the first one also samples the tensors
    run.wait();

    controls->stall_other_threads(true);
    const long long queued = controls->bytes_to_copy();
    const int queries = controls->calls("cuEventQuery");
    run.save(2);
    wait_patiently([&] { return controls->calls("cuEventQuery") > queries; }, {});
    EXPECT_EQ(controls->bytes_to_copy() - queued, 32 * kMiB);
    run.before_update();
    EXPECT_EQ(controls->bytes_to_copy() - queued, 65 * kMiB);
    controls->stall_other_threads(false);
    run.finish();
  });
}

TEST_F(GpuRun, EveryCheckpointHoldsItsOwnStep) {
  constexpr std::size_t kCount = 300'000;
  options.steps = 6;
  options.checkpoint.every_steps = 1;
  options.keep.last = Keep::kAll;
  job(2, [&](Run& run, int rank) {
    Caller caller(gpu_for(rank));
    const TensorView weight = caller.tensor(counting(kCount));
    const TensorView moment = caller.tensor(counting(kCount));
    const TensorView buffer = caller.tensor({0});
    Values on_host{0};
    run.set_stream(caller.stream);
    run.track("weight", weight, {.guarded = true});
    run.track("moment", moment, {.section = Section::kState, .guarded = true});
    run.track("buffer", buffer);
    run.track("empty", {nullptr, DType::kF32, {0}, caller.gpu.device()});
    run.track("on host", test::view_of(on_host), {.guarded = true});
    for (run.start(); run.keep_going(); run.end_step()) {
      const auto next = static_cast<float>(run.step() + 1);
      caller.write(buffer.data, Values{next});
      run.before_update();
      on_host[0] = next;
      caller.write(weight.data, counting(kCount, next));
      caller.write(moment.data, counting(kCount, -next));
    }
    run.finish();
  });
  for (int step = 1; step <= 6; ++step) {
    const auto value = static_cast<float>(step);
    const std::string which = std::to_string(step);
    EXPECT_TRUE(saved("weight", kCount, which) == counting(kCount, value)) << step;
    EXPECT_TRUE(saved("moment", kCount, which) == counting(kCount, -value)) << step;
    EXPECT_EQ(saved("buffer", 1, which), Values{value});
    EXPECT_EQ(saved("on host", 1, which), Values{value});
  }
}

// As an optimizer's state does, which a framework makes in the first step.
TEST_F(GpuRun, StateMayAppearOnTheGpuAndGrowBetweenSaves) {
  options.keep.last = Keep::kAll;
  job(2, [&](Run& run, int rank) {
    Caller caller(gpu_for(rank));
    Values on_host{1};
    run.set_stream(caller.stream);
    run.track("on host", test::view_of(on_host));
    run.before_save([&] {
      run.untrack_all();
      run.track("moment", caller.tensor(counting(5000 * run.step())), {.guarded = true});
    });
    run.start();
    for (const int step : {1, 3}) {
      run.before_update();
      run.save(step);
    }
    run.finish();
  });
  EXPECT_TRUE(saved("moment", 5000, "1") == counting(5000));
  EXPECT_TRUE(saved("moment", 15000, "3") == counting(15000));
}

TEST_F(GpuRun, PartsSavedOnCpusAreRestoredOnGpusAfterTheCallersEarlierWork) {
  job(2, [&](Run& run, int rank) {
    Values rows = counting(12, 12.0F * static_cast<float>(rank));
    run.track("w", test::view_of(rows, {2, 6}), {.part = {{{4, 6}, {2L * rank, 0}}}});
    run.start();
    run.save(1);
    run.finish();
  });
  job(3, [&](Run& run, int rank) {
    Caller caller(gpu_for(rank));
    const TensorView columns = caller.tensor(Values(8, -1), {4, 2});
    run.set_stream(caller.stream);
    run.track("w", columns, {.part = {{{4, 6}, {0, 2L * rank}}}});
    EXPECT_EQ(run.start(), 1);
    Values expected{0, 1, 6, 7, 12, 13, 18, 19};
    for (float& value : expected) value += 2.0F * static_cast<float>(rank);
    EXPECT_EQ(caller.read(columns.data, 8), expected);
    run.finish();
  });
}

TEST_F(GpuRun, ChunksOfAnySizeRestoreTheSameBytes) {
  Values big = counting(5000);
  Values small = counting(3, 7);
  job(2, [&](Run& run, int) {
    run.track("big", test::view_of(big, {50, 100}), {.section = Section::kState});
    run.track("small", test::view_of(small));
    run.start();
    run.finish();
  });
  const Env env = Env::system({});
  const auto id = CheckpointId::parse(RunReader(options.location).list().back().id);
  CheckpointReader reader(open_store(options.location, env), env, id.value(), "");
  Values corner;
  for (int row = 10; row < 50; ++row) {
    corner.insert(corner.end(), big.begin() + (row * 100L) + 30, big.begin() + (row * 100L) + 100);
  }
  for (const std::size_t chunk : {101, 4096, 20000, 20012, 1 << 20}) {
    Caller caller(gpu_for(0));
    Values on_host(3);
    const std::vector<TensorTarget> targets{
        {"big", caller.tensor(Values(5000), {50, 100})},
        {"small", caller.tensor(Values(3))},
        {"big", caller.tensor(Values(2800), {40, 70}), {10, 30}},
        {"small", test::view_of(on_host)}};
    read_targets(reader, targets, caller.stream, chunk);
    // They are complete on return, so any stream may read them.
    caller.stream = nullptr;
    EXPECT_TRUE(caller.read(targets[0].into.data, 5000) == big) << chunk;
    EXPECT_EQ(caller.read(targets[1].into.data, 3), small) << chunk;
    EXPECT_TRUE(caller.read(targets[2].into.data, 2800) == corner) << chunk;
    EXPECT_EQ(on_host, small);
  }

  Caller caller(gpu_for(0));
  const TensorView untouched = caller.tensor(Values(3));
  EXPECT_TRUE(throws(ErrorCode::kMismatch, {"no tensor 'other'"}, [&] {
    read_targets(reader, {{"small", untouched}, {"other", untouched}}, caller.stream, 4);
  }));
  EXPECT_EQ(caller.read(untouched.data, 3), Values(3));
}

TEST_F(GpuRun, ReplicasThatDifferOrHaveTurnedNanAreNotSaved) {
  const auto save = [&](float on_first, float on_second) {
    job(2, [&](Run& run, int rank) {
      Caller caller(gpu_for(rank));
      run.set_stream(caller.stream);
      run.track("same", caller.tensor({5}), {.guarded = true});
      run.track("odd", caller.tensor({1, rank == 0 ? on_first : on_second}), {.guarded = true});
      run.start();
      run.before_update();
      run.finish();
    });
  };
  EXPECT_TRUE(throws(ErrorCode::kMismatch, {"different values of 'odd'."}, [&] { save(1, 2); }));
  EXPECT_TRUE(throws(ErrorCode::kFailed, {"'odd' has turned NaN"}, [&] { save(NAN, NAN); }));
}

TEST_F(GpuRun, MemoryThatIsNotWhereItIsSaidToBeIsRefused) {
  job(1, [&](Run& run, int) {
    Caller caller(gpu_for(0));
    float on_host = 0;
    const auto track = [&](void* data, int gpu) {
      run.track("w", {data, DType::kF32, {}, {Device::Kind::kCuda, gpu}});
    };
    EXPECT_TRUE(throws(ErrorCode::kInvalid, {"'w' is said to be on GPU 0", "on no GPU"},
                       [&] { track(&on_host, 0); }));
    EXPECT_TRUE(throws(ErrorCode::kInvalid, {"there is no GPU 99"}, [&] { track(&on_host, 99); }));
    run.set_stream(caller.stream);
    run.track("first", caller.tensor({1}));
    EXPECT_TRUE(throws(ErrorCode::kInvalid, {"on GPU 1, but this rank uses GPU 0"},
                       [&] { track(&on_host, 1); }));
    run.start();
    run.finish();
  });
}

TEST_F(StandInRun, AFailedCopyEndsTheJobAndPublishesNothing) {
  for (const char* call : {"cuMemcpyAsync", "cuEventQuery"}) {
    EXPECT_TRUE(throws(ErrorCode::kFailed, {"rank 0", call, "failed on GPU 0"}, [&] {
      job(1, [&](Run& run, int) {
        Caller caller(gpu_for(0));
        run.set_stream(caller.stream);
        run.track("weight", caller.tensor({1}), {.guarded = true});
        run.start();
        run.before_update();
        controls->fail(call, 1);
        run.finish();
      });
    }));
    EXPECT_TRUE(RunReader(options.location).list().empty());
  }
}

// The stand-in pins no more than a piece at once, and refuses a copy that spans two.
TEST_F(GpuRun, ASnapshotOfSeveralPinnedPiecesIsWhole) {
  const Values values = counting((Gpu::kPinnedPiece / sizeof(float)) + 5000);
  job(1, [&](Run& run, int) {
    Caller caller(gpu_for(0));
    run.set_stream(caller.stream);
    run.track("weight", caller.tensor(values));
    run.start();
    run.finish();
  });
  EXPECT_FALSE(pinning_failed());
  EXPECT_TRUE(test::same_bits(saved("weight", values.size()), values));
}

TEST_F(GpuRun, TheStreamOfEachThreadIsTheCallersOwn) {
  job(1, [&](Run& run, int) {
    Caller caller(gpu_for(0));
    caller.stream = std::bit_cast<GpuStream>(std::uintptr_t{2});  // cudaStreamPerThread
    const TensorView weight = caller.tensor({1});
    run.set_stream(caller.stream);
    run.track("weight", weight, {.guarded = true});
    run.start();
    run.before_update();
    caller.write(weight.data, Values{2});
    run.save(1);
    run.before_update();
    caller.write(weight.data, Values{3});
    run.finish();
    caller.wait();
  });
  EXPECT_EQ(saved("weight", 1, "1"), Values{2});
}

TEST_F(StandInRun, ASaveInsideAGraphsCaptureIsRefusedAtOnce) {
  options.timeouts.rank = std::chrono::hours(1);  // waiting for the save would outlast the test
  EXPECT_TRUE(throws(ErrorCode::kInvalid, {"being captured into a CUDA graph"}, [&] {
    job(1, [&](Run& run, int) {
      Caller caller(gpu_for(0));
      run.set_stream(caller.stream);
      run.track("weight", caller.tensor({1}));
      run.start();
      controls->capture(caller.stream);
      run.finish();
    });
  }));
  controls->capture(nullptr);
  EXPECT_TRUE(RunReader(options.location).list().empty());
}

TEST_F(StandInRun, KernelsAreLoadedOnceAndAgainAfterAReset) {
  const auto add = [] {
    Caller caller(gpu_for(0));
    float* const value = caller.put(Values{2});
    caller.gpu.launch(AddTree{{value, value}, value}, 1, caller.stream);
    return caller.read(value, 1).front();
  };
  EXPECT_EQ(add(), 4);
  const int loads = controls->calls("cuModuleLoadData");
  EXPECT_EQ(add(), 4);
  controls->reset(0);
  EXPECT_EQ(add(), 4);
  EXPECT_EQ(controls->calls("cuModuleLoadData"), loads + 1);
}

TEST_F(GpuRun, AForkedProcessIsToldWhyItHasNoGpuAndLeavesItsParentsMemoryAlone) {
  std::optional<Caller> caller(gpu_for(0));
  const float* const value = caller->put(Values{7});
  const auto in_child = [&] {
    caller.reset();
    const bool told = throws(ErrorCode::kFailed, {"was forked"}, [] { return gpu_for(0); });
    std::_Exit(told ? 0 : 1);
  };
  const pid_t child = fork();
  if (child == 0) in_child();
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(caller->read(value, 1), Values{7});
}

// Rank 1 is slow, so that lanes move off it, and every step's sum is checked.
class MovingLanes : public StandInRun {
 protected:
  // The fewest lanes that rank 1 had by the time the log has said `words`.
  int train_until(const std::string& words, long long free_bytes) {
    std::atomic<bool> said = false;
    std::atomic<int> fewest = 8;
    options.gradients = {.count = 100,
                         .lanes = 8,
                         .device = gpu_for(0),
                         .transport = GpuTransport::kMpi,
                         .audit_steps = 7};
    options.log = [&](LogLevel, std::string_view text) {
      if (text.find(words) != std::string_view::npos) said = true;
    };
    job(2, [&](Run& run, int rank) {
      Caller caller(gpu_for(0));
      run.set_stream(caller.stream);
      run.track("weight", caller.tensor({1}));
      int steps_since = 0;
      for (run.start(); run.keep_going(); run.end_step()) {
        const int step = static_cast<int>(run.step());
        int lanes = 0;
        for (; const auto lane = run.next_lane(); ++lanes) {
          if (rank == 1) std::this_thread::sleep_for(std::chrono::milliseconds(20));
          caller.write(lane->data, test::tree_sum(step, lane->index, 1, 100));
        }
        if (rank == 1) fewest = std::min(fewest.load(), lanes);
        EXPECT_TRUE(test::same_bits(caller.read(run.reduce().data(), 100),
                                    test::tree_sum(step, 0, 8, 100)));
        if (step == 0) controls->leave_free(free_bytes);
        if ((said && ++steps_since == 10) || step == 1000) run.request_stop();
      }
      run.finish();
    });
    controls->leave_free(-1);
    EXPECT_TRUE(said);
    return fewest;
  }
};

TEST_F(MovingLanes, TheyMoveWhereThereIsRoom) { EXPECT_LT(train_until("moved lanes", -1), 4); }

TEST_F(MovingLanes, TheyStayWhereTheFrameworkHasTakenTheMemory) {
  EXPECT_EQ(train_until("the lanes stay where they were", 0), 4);
}

// As under torchrun.
TEST_F(StandInRun, RanksWithoutMpiSumOverNccl) {
  std::promise<std::string> invitation;
  const std::shared_future<std::string> sent = invitation.get_future();
  const auto train = [&](int rank) {
    const Group group = Group::from_broadcast(rank, 3, true, [&](std::string& message) {
      if (rank == 0) invitation.set_value(message);
      message = std::shared_future(sent).get();
    });
    EXPECT_EQ(group.gpu().index, rank);
    RunOptions mine = options;
    mine.steps = 3;
    mine.gradients = {.count = 100, .lanes = 7, .device = group.gpu()};
    Caller caller(group.gpu());
    Run run(group, mine);
    run.set_stream(caller.stream);
    run.track("weight", caller.tensor({1}));
    for (run.start(); run.keep_going(); run.end_step()) {
      const int step = static_cast<int>(run.step());
      while (const auto lane = run.next_lane()) {
        caller.write(lane->data, test::tree_sum(step, lane->index, 1, 100));
      }
      EXPECT_TRUE(
          test::same_bits(caller.read(run.reduce().data(), 100), test::tree_sum(step, 0, 7, 100)));
    }
    run.finish();
  };
  std::array others{std::async(std::launch::async, train, 1),
                    std::async(std::launch::async, train, 2)};
  train(0);
  for (auto& other : others) other.get();
}

// A job of one rank needs no NCCL, so this is all of it that a host with one GPU can try.
TEST(Nccl, ARankAloneMakesEveryCall) {
  Caller caller(gpu_for(0));
  const auto alone = [](const std::string& mine) { return std::vector{mine}; };
  const Poll in_time = [end = std::chrono::steady_clock::now() + std::chrono::minutes(2)] {
    if (std::chrono::steady_clock::now() > end) throw Error(ErrorCode::kTimeout, "gave up");
  };
  const auto network = make_nccl_network(caller.gpu, {0, 1, alone}, in_time);
  float* const values = caller.put(counting(64));
  caller.wait();
  network->exchange(std::array{GpuTransfer{{values + 32, 32}, 0}},
                    std::array{GpuTransfer{{values, 32}, 0}}, in_time);
  network->all_gather(values, 64, in_time);
  network->all_reduce(values, 64, DType::kF32, in_time);
  network->wait(in_time);
  EXPECT_EQ(caller.read(values, 32), counting(32, 32));
}

}  // namespace
}  // namespace stepwell
