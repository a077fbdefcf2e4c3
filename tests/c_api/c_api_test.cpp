#include <stepwell/reader.h>
#include <stepwell/stepwell.h>
#include <stepwell/text.h>

#include <array>
#include <barrier>
#include <cmath>
#include <cstring>
#include <fstream>
#include <memory>
#include <thread>

#include "tests/support/helpers.h"

namespace stepwell::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

// Programs that are already compiled rely on these. A struct that grows needs its kFirstSize.
static_assert(offsetof(stepwell_tensor, subset) == 104 &&
              offsetof(stepwell_run_options, step_timeout) == 296 && sizeof(stepwell_lane) == 24 &&
              sizeof(stepwell_reader_options) == 64 && sizeof(stepwell_checkpoint_info) == 72);

#define ASSERT_OK(call) ASSERT_EQ(call, STEPWELL_OK) << stepwell_error_message()

testing::AssertionResult fails(stepwell_status status, stepwell_status wanted, const char* words) {
  if (status == wanted && std::strstr(stepwell_error_message(), words) != nullptr) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "status " << status << ": " << stepwell_error_message();
}

constexpr std::int64_t kTwo = 2;
constexpr std::int64_t kFour = 4;

stepwell_tensor pair_of_floats(const char* name, float* data) {
  return {.size = sizeof(stepwell_tensor),
          .name = name,
          .data = data,
          .dtype = "F32",
          .dims = 1,
          .shape = &kTwo};
}

class CApi : public testing::Test {
 protected:
  void SetUp() override { ASSERT_OK(stepwell_group_alone(&group)); }

  void TearDown() override {
    stepwell_group_destroy(group);
    stepwell_follower_destroy(follower);
    stepwell_reader_destroy(reader);
    stepwell_checkpoint_destroy(checkpoint);
    stepwell_run_destroy(run);
  }

  stepwell_status create() {
    stepwell_run_destroy(run);
    return stepwell_run_create(group, &options, &run);
  }

  void start() {
    ASSERT_OK(create());
    ASSERT_OK(stepwell_run_track(run, &tensor));
    ASSERT_OK(stepwell_run_start(run));
  }

  void train() {
    while (stepwell_run_keep_going(run) != 0) {
      weight[0] += 1;
      ASSERT_OK(stepwell_run_set_metric(run, "loss", std::abs(weight[0] - 2)));
      ASSERT_OK(stepwell_run_end_step(run));
    }
    ASSERT_OK(stepwell_run_finish(run, &stopped));
  }

  void open(const char* which) {
    stepwell_checkpoint_destroy(checkpoint);
    stepwell_reader_destroy(reader);
    ASSERT_OK(stepwell_reader_create(location.c_str(), nullptr, &reader));
    ASSERT_OK(stepwell_reader_open(reader, which, &checkpoint));
  }

  TempFolder folder;
  std::string location = folder.path() / "run";
  std::string logged;
  std::array<float, 2> weight{0, 7};
  stepwell_tensor tensor = pair_of_floats("weight", weight.data());
  stepwell_run_options options{
      .size = sizeof options,
      .location = location.c_str(),
      .steps = 4,
      .every_steps = 1,
      .log = [](void* text, int, const char* line) { *static_cast<std::string*>(text) += line; },
      .context = &logged};
  int stopped = -1;
  stepwell_group* group = nullptr;
  stepwell_run* run = nullptr;
  stepwell_reader* reader = nullptr;
  stepwell_follower* follower = nullptr;
  stepwell_checkpoint* checkpoint = nullptr;
  stepwell_checkpoint_info info{.size = sizeof info};
};

TEST_F(CApi, ResumesWithItsTensorsAndMetadata) {
  start();
  EXPECT_EQ(stepwell_run_published_step(run), -1);
  ASSERT_OK(stepwell_run_set_metadata(run, "note", "kept"));
  train();
  EXPECT_EQ(stopped, 0);

  weight = {};
  options.steps = 5;
  start();
  EXPECT_EQ(stepwell_run_step(run), 4);
  EXPECT_EQ(stepwell_run_published_step(run), 4);
  EXPECT_THAT(weight, ElementsAre(4, 7));
  const char* note = nullptr;
  ASSERT_OK(stepwell_run_metadata(run, "note", &note));
  EXPECT_STREQ(note, "kept");
  ASSERT_OK(stepwell_run_metadata(run, "other", &note));
  EXPECT_EQ(note, nullptr);
  train();
  EXPECT_THAT(logged, HasSubstr("step 4"));
}

TEST_F(CApi, KeepsTheBestAndReadsIt) {
  options.keep_last = 1;
  options.keep_best = "loss";
  options.keep_best_is_min = 1;
  const std::array<const char*, 2> aliases{"tied", nullptr};
  tensor.aliases = aliases.data();
  start();
  ASSERT_OK(stepwell_run_set_side_file(run, "config.json", "{}", 2));
  train();

  open("best");
  std::size_t count = 0;
  ASSERT_OK(stepwell_reader_list(reader, &count));
  ASSERT_EQ(count, 2);
  ASSERT_OK(stepwell_reader_listed(reader, 1, &info));
  EXPECT_EQ(info.step, 4);
  EXPECT_STREQ(info.metrics[0].name, "loss");
  EXPECT_EQ(info.metrics[0].value, 2);
  EXPECT_EQ(info.metrics[1].name, nullptr);
  EXPECT_TRUE(fails(stepwell_reader_listed(reader, 2, &info), STEPWELL_INVALID, "there are 2"));
  ASSERT_OK(stepwell_checkpoint_describe(checkpoint, &info));
  EXPECT_EQ(std::pair(info.step, info.best), std::pair(kTwo, 1));

  ASSERT_EQ(stepwell_checkpoint_tensor_count(checkpoint), 1);
  stepwell_tensor stored{.size = sizeof stored};
  ASSERT_OK(stepwell_checkpoint_tensor(checkpoint, 0, &stored));
  EXPECT_STREQ(stored.aliases[0], "tied");
  EXPECT_TRUE(fails(stepwell_checkpoint_read(checkpoint, &stored, 1, nullptr), STEPWELL_INVALID,
                    "'weight' has no memory"));
  stored.data = weight.data();
  ASSERT_OK(stepwell_checkpoint_read(checkpoint, &stored, 1, nullptr));
  EXPECT_THAT(weight, ElementsAre(2, 7));

  const std::filesystem::path exported = folder.path() / "export";
  ASSERT_OK(stepwell_checkpoint_export(checkpoint, exported.c_str(), 0));
  EXPECT_EQ(file_size(exported / "config.json"), 2);
  ASSERT_OK(stepwell_checkpoint_export_sharded(checkpoint, exported.c_str(), 1, 1));
  EXPECT_NE(stepwell_checkpoint_export_sharded(checkpoint, exported.c_str(), 1, 0), STEPWELL_OK);
  const char* local = nullptr;
  ASSERT_OK(stepwell_checkpoint_local_folder(checkpoint, 0, &local));
  std::ofstream(std::string(local) + "/model.safetensors") << "damage";
  open("best");
  EXPECT_TRUE(fails(stepwell_checkpoint_read(checkpoint, &tensor, 1, nullptr), STEPWELL_DAMAGED,
                    "model.safetensors"));
  EXPECT_EQ(stepwell_exit_status(STEPWELL_DAMAGED), 4);
}

TEST_F(CApi, FollowsAndScores) {
  options.keep_best = "accuracy";
  start();
  train();
  const stepwell_reader_options named{.size = sizeof named, .name = "val"};
  ASSERT_OK(stepwell_follower_create(location.c_str(), &named, &follower));
  std::vector<float> seen;
  while (stepwell_follower_next(follower, &checkpoint) == STEPWELL_OK && checkpoint != nullptr) {
    ASSERT_OK(stepwell_checkpoint_read(checkpoint, &tensor, 1, nullptr));
    seen.push_back(weight[0]);
    const std::array<stepwell_metric, 2> score{{{"accuracy", weight[0] == 3 ? 0.9 : 0.1}, {}}};
    ASSERT_OK(stepwell_checkpoint_report(checkpoint, score.data()));
    stepwell_checkpoint_destroy(checkpoint);
  }
  EXPECT_THAT(seen, ElementsAre(1, 2, 3, 4));
  open("best");
  ASSERT_OK(stepwell_checkpoint_describe(checkpoint, &info));
  EXPECT_EQ(info.step, 3);
}

TEST_F(CApi, AWaitCanBeInterrupted) {
  const stepwell_reader_options impatient{.size = sizeof impatient,
                                          .interrupted = [](void*) { return 1; }};
  ASSERT_OK(stepwell_follower_create(location.c_str(), &impatient, &follower));
  EXPECT_EQ(stepwell_follower_next(follower, &checkpoint), STEPWELL_INTERRUPTED);
}

TEST_F(CApi, LogsCurves) {
  start();
  const std::array<stepwell_metric, 2> point{{{"rate", 0.5}, {}}};
  ASSERT_OK(stepwell_run_log(run, point.data()));
  train();
  EXPECT_EQ(RunReader(location).status().metrics.at("rate"), 0.5);
}

TEST_F(CApi, StopsOnRequest) {
  options.steps = 0;
  options.every_steps = 0;
  start();
  ASSERT_OK(stepwell_run_request_stop(run));
  train();
  EXPECT_EQ(stopped, 1);
  EXPECT_EQ(stepwell_run_published_step(run), stepwell_run_step(run));
}

TEST_F(CApi, RefusesAnotherIdentityUnlessAllowed) {
  std::array<stepwell_setting, 2> identity{{{"lr", "0.1"}, {}}};
  options.identity = identity.data();
  start();
  train();
  identity[0].value = "0.2";
  ASSERT_OK(create());
  ASSERT_OK(stepwell_run_track(run, &tensor));
  EXPECT_TRUE(fails(stepwell_run_start(run), STEPWELL_MISMATCH, "0.2"));
  options.allow_change = 1;
  start();
}

TEST_F(CApi, AFailingCallbackPublishesNothing) {
  start();
  const stepwell_callback refuse = [](void*) { return 7; };
  EXPECT_TRUE(fails(stepwell_run_long_work(run, "validation", 60, refuse, nullptr), STEPWELL_FAILED,
                    "validation returned 7"));
  // NOLINTNEXTLINE(bugprone-std-exception-baseclass): what a foreign library may throw
  const stepwell_callback throwing = [](void*) -> int { throw 1; };
  EXPECT_TRUE(fails(stepwell_run_long_work(run, "validation", 60, throwing, nullptr),
                    STEPWELL_FAILED, "unknown type"));
  EXPECT_EQ(stepwell_error_logged(), 0);
  ASSERT_OK(stepwell_run_save(run, 1));
  ASSERT_OK(stepwell_run_wait(run));

  ASSERT_OK(stepwell_run_before_save(run, refuse, nullptr));
  EXPECT_TRUE(fails(stepwell_run_save(run, 2), STEPWELL_FAILED, "returned 7"));
  EXPECT_EQ(stepwell_error_logged(), 1);
  open("latest");
  ASSERT_OK(stepwell_checkpoint_describe(checkpoint, &info));
  EXPECT_EQ(info.step, 1);
}

TEST_F(CApi, PassesOnTheProgramsOwnFailure) {
  start();
  EXPECT_TRUE(
      fails(stepwell_run_fail(run, STEPWELL_OK, "no data\x1b[2J"), STEPWELL_FAILED, "no data"));
  EXPECT_EQ(std::strchr(stepwell_error_message(), '\x1b'), nullptr);
  EXPECT_TRUE(fails(stepwell_run_end_step(run), STEPWELL_FAILED, "no data"));
  std::thread([] { EXPECT_STREQ(stepwell_error_message(), ""); }).join();
}

TEST_F(CApi, RefusesBadArguments) {
  EXPECT_EQ(stepwell_version(), version());
  EXPECT_TRUE(fails(stepwell_run_start(nullptr), STEPWELL_INVALID, "the run must not be NULL"));
  EXPECT_TRUE(fails(stepwell_run_create(group, nullptr, &run), STEPWELL_INVALID, "NULL"));
  EXPECT_TRUE(fails(stepwell_run_create(group, &options, nullptr), STEPWELL_INVALID, "NULL"));
  for (const double seconds : {-1.0, std::nan(""), HUGE_VAL}) {
    options.rank_timeout = seconds;
    EXPECT_TRUE(fails(create(), STEPWELL_INVALID, "rank_timeout"));
    EXPECT_EQ(run, nullptr);
  }
  options.rank_timeout = 0;
  options.copies = -2;
  EXPECT_TRUE(fails(create(), STEPWELL_INVALID, "copies"));
  options.copies = -1;
  ASSERT_OK(create());
  const auto track_with = [&](auto stepwell_tensor::* field, auto value) {
    stepwell_tensor changed = tensor;
    changed.*field = value;
    return stepwell_run_track(run, &changed);
  };
  EXPECT_TRUE(fails(track_with(&stepwell_tensor::size, 0), STEPWELL_INVALID, "sizeof"));
  EXPECT_TRUE(fails(track_with(&stepwell_tensor::name, nullptr), STEPWELL_INVALID, "name"));
  EXPECT_TRUE(fails(track_with(&stepwell_tensor::dtype, "float"), STEPWELL_INVALID, "such as F32"));
  EXPECT_TRUE(fails(track_with(&stepwell_tensor::dims, -1), STEPWELL_INVALID, "at most 32"));
  EXPECT_TRUE(fails(track_with(&stepwell_tensor::shape, nullptr), STEPWELL_INVALID, "shape"));
  EXPECT_TRUE(fails(track_with(&stepwell_tensor::start, &kTwo), STEPWELL_INVALID, "global_shape"));
  EXPECT_TRUE(fails(track_with(&stepwell_tensor::per_rank, 5), STEPWELL_INVALID, "per_rank 5"));
  ASSERT_OK(stepwell_reader_create(location.c_str(), nullptr, &reader));
  EXPECT_EQ(stepwell_reader_open(reader, "latest", &checkpoint), STEPWELL_NOT_FOUND);
}

TEST_F(CApi, ServesAProgramWithANewerHeader) {
  start();
  train();
  open("latest");
  struct Newer {
    stepwell_tensor tensor;
    std::int64_t added = 0;
  };
  std::array<float, 4> values{};
  std::array<Newer, 2> newer{
      {{pair_of_floats("weight", &values[0])}, {pair_of_floats("weight", &values[2])}}};
  for (Newer& one : newer) one.tensor.size = sizeof one;
  ASSERT_OK(stepwell_checkpoint_read(checkpoint, &newer[0].tensor, 2, nullptr));
  EXPECT_THAT(values, ElementsAre(4, 7, 4, 7));

  newer[1].added = 1;
  EXPECT_TRUE(fails(stepwell_checkpoint_read(checkpoint, &newer[0].tensor, 2, nullptr),
                    STEPWELL_UNSUPPORTED, "does not have"));
  ASSERT_OK(stepwell_checkpoint_tensor(checkpoint, 0, &newer[1].tensor));
  EXPECT_EQ(newer[1].tensor.size, sizeof(Newer));
  EXPECT_EQ(newer[1].added, 0);
}

TEST_F(CApi, ServesAProgramWithTheFirstHeader) {
  start();
  train();
  open("latest");
  std::array<float, 2> values{};
  stepwell_tensor older = pair_of_floats("weight", values.data());
  older.size = offsetof(stepwell_tensor, subset);
  ASSERT_OK(stepwell_checkpoint_read(checkpoint, &older, 1, nullptr));
  EXPECT_THAT(values, ElementsAre(4, 7));
  older.subset = 7;
  ASSERT_OK(stepwell_checkpoint_tensor(checkpoint, 0, &older));
  EXPECT_EQ(older.subset, 7);
}

struct Wire {
  std::barrier<> both{2};
  const void* first_ranks_bytes = nullptr;
};

struct End {
  Wire* wire;
  int rank;
};

int broadcast_between_threads(void* context, void* bytes, std::size_t size) {
  const End& end = *static_cast<End*>(context);
  if (end.rank == 0) end.wire->first_ranks_bytes = bytes;
  end.wire->both.arrive_and_wait();
  if (end.rank != 0) std::memcpy(bytes, end.wire->first_ranks_bytes, size);
  end.wire->both.arrive_and_wait();
  return 0;
}

TEST_F(CApi, SavesPartsAndPerRankValuesOverABroadcast) {
  const auto save = [&](End end) {
    stepwell_group* ranks = nullptr;
    stepwell_run* own = nullptr;
    ASSERT_OK(
        stepwell_group_from_broadcast(end.rank, 2, 1, broadcast_between_threads, &end, &ranks));
    EXPECT_EQ(std::pair(stepwell_group_rank(ranks), stepwell_group_size(ranks)),
              std::pair(end.rank, 2));
    ASSERT_OK(stepwell_run_create(ranks, &options, &own));
    stepwell_group_destroy(ranks);
    std::array<float, 2> values{static_cast<float>(end.rank), 9};
    const std::int64_t offset = kTwo * end.rank;
    stepwell_tensor part = pair_of_floats("whole", values.data());
    part.start = &offset;
    part.global_shape = &kFour;
    ASSERT_OK(stepwell_run_track(own, &part));
    stepwell_tensor random = pair_of_floats("random", values.data());
    random.per_rank = STEPWELL_PER_RANK_RESET;
    ASSERT_OK(stepwell_run_track(own, &random));
    stepwell_tensor stage = pair_of_floats(end.rank == 0 ? "first" : "last", values.data());
    stage.subset = 1;
    ASSERT_OK(stepwell_run_track(own, &stage));
    stepwell_tensor statistics = pair_of_floats("statistics", values.data());
    statistics.may_differ = 1;
    ASSERT_OK(stepwell_run_track(own, &statistics));
    ASSERT_OK(stepwell_run_start(own));
    ASSERT_OK(stepwell_run_end_step(own));
    ASSERT_OK(stepwell_run_finish(own, nullptr));
    stepwell_run_destroy(own);
  };
  options.log = nullptr;
  Wire wire;
  std::thread second(save, End{&wire, 1});
  save({&wire, 0});
  second.join();

  open("latest");
  std::array<float, 4> values{};
  const std::int64_t middle = 1;
  const int rank = 1;
  std::array<stepwell_tensor, 2> targets{pair_of_floats("whole", &values[0]),
                                         pair_of_floats("random", &values[2])};
  targets[0].start = &middle;
  targets[1].rank = &rank;
  ASSERT_OK(stepwell_checkpoint_read(checkpoint, targets.data(), 2, nullptr));
  EXPECT_THAT(values, ElementsAre(9, 1, 1, 9));
}

}  // namespace
}  // namespace stepwell::test
