#include "worker/generation.h"

#include "tests/worker/ranks.h"

namespace stepwell::test {
namespace {

TEST_F(RunTest, ASecondGenerationGoesOnFromWhatOutlastedTheFirst) {
  options.gradients = {.count = 1, .lanes = 2};
  LastingState lasting(options);
  std::vector<float> weight{0};
  lasting.tensors.add("weight", view_of(weight), {}, 0);
  const auto train_a_step = [&](Generation& generation) {
    while (const auto lane = generation.lanes()->next_lane()) lane->gradient[0] += 1;
    weight[0] += generation.lanes()->reduce()[0];
    generation.arrive(lasting.step + 1, true);
    EXPECT_FALSE(generation.wait_for_save());
  };
  {
    Generation first(Group::alone(), lasting);
    first.start();
    train_a_step(first);
    weight[0] = -1;
    (void)first.fail({ErrorCode::kFailed, "a rank was lost"}, false);
  }
  Generation second(Group::alone(), lasting);
  second.start();
  train_a_step(second);
  EXPECT_EQ(second.finish(true), Outcome::kCompleted);
  EXPECT_EQ(lasting.step, 2);
  EXPECT_EQ(weight[0], 4);
  EXPECT_EQ(RunReader(options.location).list().size(), 2);
}

}  // namespace
}  // namespace stepwell::test
