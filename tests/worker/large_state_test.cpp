// Saves that reuse unchanged files, stream through a budget, or copy in the background.
#include <stepwell/reader.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <cmath>
#include <fstream>
#include <numeric>

#include "base/bytes.h"
#include "base/json.h"
#include "tests/worker/ranks.h"
#include "worker/saving/snapshot.h"

namespace stepwell::test {
namespace {

namespace fs = std::filesystem;

// 40 layers of 1 MiB, each followed by a small adapter.
class Layers {
 public:
  static constexpr std::size_t kCount = 80;

  Layers() {
    for (std::size_t i = 0; i < kCount; ++i) {
      std::vector<float>& layer = values.emplace_back(i % 2 == 0 ? 262'147 : 9'001);
      std::iota(layer.begin(), layer.end(), static_cast<float>(i));
    }
  }

  void track(stepwell::Run& run, const TrackOptions& options = {}) {
    for (std::size_t i = 0; i < kCount; ++i) {
      run.track(std::to_string(i), view_of(values[i]), options);
    }
  }

  void train_adapters() {
    for (std::size_t i = 1; i < kCount; i += 2) {
      for (float& value : values[i]) value += 1;
    }
  }

  [[nodiscard]] bool equal(const Checkpoint& checkpoint) const {
    auto stored = values;
    std::vector<TensorTarget> targets;
    for (std::size_t i = 0; i < kCount; ++i) {
      stored[i].front() = -1;
      targets.push_back({std::to_string(i), view_of(stored[i])});
    }
    checkpoint.read(targets);
    return stored == values;
  }

  std::vector<std::vector<float>> values;
};

class LargeStateTest : public RunTest {
 protected:
  [[nodiscard]] Checkpoint open(std::int64_t step) const {
    return RunReader(options.location).open(std::to_string(step));
  }

  // Sizes by inode.
  [[nodiscard]] std::map<ino_t, double> files_of(std::int64_t step) const {
    std::map<ino_t, double> files;
    for (const auto& item : fs::recursive_directory_iterator(open(step).info().path)) {
      struct stat found{};
      EXPECT_EQ(stat(item.path().c_str(), &found), 0);
      if (item.is_regular_file()) files[found.st_ino] = static_cast<double>(found.st_size);
    }
    return files;
  }

  // The share of a checkpoint's bytes that it does not have in common with an earlier one.
  [[nodiscard]] double new_share(std::int64_t step, std::int64_t earlier) const {
    const auto before = files_of(earlier);
    double all = 0;
    double fresh = 0;
    for (const auto& [inode, size] : files_of(step)) {
      all += size;
      if (!before.contains(inode)) fresh += size;
    }
    return fresh / all;
  }

  // Saves steps 1 to `last` on two ranks, and checks each as it is published.
  void train(std::int64_t last, const std::function<void(Layers&, std::int64_t, int)>& also = {}) {
    job(2, [&](Run& run, int rank) {
      Layers layers;
      layers.track(run);
      for (run.start(); run.step() < last;) {
        layers.train_adapters();
        if (also) also(layers, run.step() + 1, rank);
        run.save(run.step() + 1);
        run.wait();
        if (rank == 1) {
          EXPECT_TRUE(layers.equal(open(run.step()))) << "step " << run.step();
        }
      }
      run.finish();
    });
  }
};

TEST_F(LargeStateTest, FrozenLayersAreWrittenTwiceAndThenReusedInTurn) {
  train(4);
  EXPECT_LT(new_share(3, 1), 0.05);
  EXPECT_LT(new_share(4, 2), 0.05);
  EXPECT_EQ(new_share(4, 3), 1);

  const fs::path last = open(4).info().path;
  std::ifstream index(last / "model.safetensors.index.json");
  const Json files = Json::parse(index).at("weight_map");
  EXPECT_EQ(files.size(), Layers::kCount);
  for (const auto& name : files) EXPECT_TRUE(fs::exists(last / name.get<std::string>())) << name;
}

TEST_F(LargeStateTest, RetentionRemovesTheFirstNameOfAReusedFileAndHarmsNothing) {
  options.keep.last = 1;
  train(3);
  EXPECT_THAT(RunReader(options.location).verify().problems, testing::IsEmpty());
  EXPECT_EQ(std::distance(fs::directory_iterator(folder.path() / "run/steps"), {}), 1);
}

TEST_F(LargeStateTest, AChangeThatTheGuessMissesIsSavedAndThenLearned) {
  options.checkpoint.copies = 1;
  train(5, [](Layers& layers, std::int64_t step, int /*rank*/) {
    if (step >= 2) layers.values[10].back() += 1;
  });
  EXPECT_GT(new_share(2, 1), 0.4);
  EXPECT_LT(new_share(5, 4), 0.15);
}

TEST_F(LargeStateTest, ALayerThatThawsLateIsSavedWhereverItChanges) {
  train(11, [](Layers& layers, std::int64_t step, int /*rank*/) {
    if (step == 4) layers.values[0].front() += 1;
    if (step == 7) layers.values[78].back() += 1;
    if (step == 10) layers.values[40][12'345] += 1;
  });
  EXPECT_LT(new_share(3, 1), 0.05);
}

TEST(SnapshotBuffer, StaysWhenFrozenTensorsAreSetApart) {
  std::vector<float> frozen(2'000'000);
  std::vector<float> trained(2'000'000);
  TrackedState state;
  state.add("frozen", view_of(frozen), {.guarded = true}, 0);
  state.add("trained", view_of(trained), {.guarded = true}, 0);
  Snapshot snapshot(state, {}, 0, 1, {}, Logger());
  snapshot.note_start();
  snapshot.warming_up()();
  std::ranges::fill(trained, 1.0F);
  const Snapshot::Left left = snapshot.capture(0, true);
  std::byte* const last = left.guarded.back().to;
  unsigned char resident = 0;
  ASSERT_EQ(mincore(last - (reinterpret_cast<std::uintptr_t>(last) % kPageSize), 1, &resident), 0);
  EXPECT_EQ(resident & 1U, 1U);
}

std::uint64_t resident_bytes() {
  std::uint64_t mapped = 0;
  std::uint64_t resident = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident;
  return resident * static_cast<std::uint64_t>(sysconf(_SC_PAGESIZE));
}

// Or the first pause after a resume would be spent on page faults.
TEST_F(LargeStateTest, TheBufferForStateThatARestoreBringsIsFetchedBeforeTheFirstSave) {
  std::vector<float> weights(4);
  std::vector<float> moments(32 * kMiB, 1.0F);
  job(1, [&](Run& run, int /*rank*/) {
    run.track("weights", view_of(weights));
    run.track("moments", view_of(moments));
    run.start();
    run.save(1);
    run.finish();
  });
  job(1, [&](Run& run, int /*rank*/) {
    run.track("weights", view_of(weights));
    std::uint64_t wanted = 0;
    run.before_restore([&](Restoring& /*restoring*/) {
      run.track("moments", view_of(moments));
      wanted = resident_bytes() + (moments.size() * sizeof(float) * 3 / 4);
    });
    run.start();
    for (int waits = 0; resident_bytes() < wanted && waits < 3000; ++waits) {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    EXPECT_GE(resident_bytes(), wanted);
    run.finish();
  });
}

TEST_F(LargeStateTest, AFrozenLayerThatTurnsNanIsNoticed) {
  const auto spoil = [](Layers& layers, std::int64_t step, int /*rank*/) {
    if (step == 4) layers.values[4].back() = NAN;
  };
  EXPECT_TRUE(throws(ErrorCode::kFailed, {"'4' has turned NaN"}, [&] { train(4, spoil); }));
}

TEST_F(LargeStateTest, AFileThatWasTamperedWithIsNotReused) {
  options.checkpoint.copies = 1;
  train(1);
  train(3, [&](Layers& /*layers*/, std::int64_t step, int rank) {
    if (step != 3 || rank != 1) return;
    const fs::path name = "model-00002-of-00002-frozen-00001.safetensors";
    std::fstream file(open(2).info().path / name, std::ios::in | std::ios::out);
    ASSERT_TRUE(file.seekp(-4, std::ios::end) << "oops");
  });
  EXPECT_THAT(RunReader(options.location).verify("3").problems, testing::IsEmpty());
  EXPECT_THAT(RunReader(options.location).verify("2").problems, testing::SizeIs(1));
}

TEST_F(LargeStateTest, NoCopiesWritesEverythingEachTime) {
  options.checkpoint.copies = 0;
  train(3);
  EXPECT_EQ(new_share(3, 1), 1);
  EXPECT_EQ(new_share(3, 2), 1);
}

TEST_F(LargeStateTest, AShareAboveTheBudgetStreamsAndHoldsTrainingUntilItIsPublished) {
  options.checkpoint.memory = 16 * kMiB;
  job(2, [&](Run& run, int /*rank*/) {
    Layers layers;
    layers.track(run);
    run.start();
    run.save(1);
    EXPECT_EQ(run.published_step(), 1);
    layers.train_adapters();
    run.save(2);
    EXPECT_TRUE(Layers().equal(open(1)) && layers.equal(open(2)));
    run.finish();
  });
  EXPECT_THAT(log, testing::HasSubstr("does not fit in checkpoint.memory (16"));
}

TEST_F(LargeStateTest, AStreamedShareIsScannedForNan) {
  options.checkpoint.memory = 16 * kMiB;
  const auto spoil = [](Layers& layers, auto /*step*/, int /*rank*/) {
    layers.values[4].back() = NAN;
  };
  EXPECT_TRUE(throws(ErrorCode::kFailed, {"'4' has turned NaN"}, [&] { train(1, spoil); }));
}

TEST_F(LargeStateTest, GuardedTensorsReachTheCheckpointAsTheyWereAtTheSave) {
  job(2, [&](Run& run, int /*rank*/) {
    Layers layers;
    std::vector<float> unguarded(100'000);
    layers.track(run, {.guarded = true});
    run.track("unguarded", view_of(unguarded));
    run.start();
    for (std::int64_t step = 1; step <= 4; ++step) {
      run.before_update();
      // From the end, where the background copy arrives last.
      for (std::size_t i = Layers::kCount; i-- > 0;)
        layers.values[i].back() = static_cast<float>(step);
      run.save(step);
      unguarded.back() = static_cast<float>(step);
    }
    run.finish();
  });
  for (std::int64_t step = 1; step <= 4; ++step) {
    Layers expected;
    for (auto& layer : expected.values) layer.back() = static_cast<float>(step);
    EXPECT_TRUE(expected.equal(open(step))) << "step " << step;
    std::vector<float> unguarded(100'000);
    open(step).read({{"unguarded", view_of(unguarded)}});
    EXPECT_EQ(unguarded.back(), step - 1);
  }
}

}  // namespace
}  // namespace stepwell::test
