#include <gtest/gtest.h>

#include "launch/elastic/slots.h"
#include "launch/elastic/whole_lines.h"

namespace stepwell::launch {
namespace {

TEST(HostSlots, AReplacementGetsTheSlotThatCameFreeUnlessItsHostIsOut) {
  const Instant now;
  HostSlots slots({{"a", 2}, {"spare", 1}});
  const HostSlots::Slot first = slots.take("a");
  EXPECT_EQ(slots.take("a").local_rank, 1);
  slots.free(first);
  EXPECT_EQ(slots.choose({}, {}, false, now), "a");
  EXPECT_EQ(slots.choose({"a"}, {}, false, now), "spare");
  EXPECT_EQ(slots.choose({}, {"a"}, false, now), "spare");
  slots.note_lost("a", now);
  EXPECT_EQ(slots.choose({}, {}, false, now + HostSlots::kLongestRest), "spare");
  EXPECT_EQ(slots.take("spare").local_rank, 0);
  EXPECT_EQ(slots.choose({}, {}, false, now), std::nullopt);
  EXPECT_EQ(slots.choose({}, {}, false, now + HostSlots::kFirstRest), "a");
  EXPECT_EQ(slots.take("a"), first);
}

TEST(HostSlots, OnlyAStandbyExceedsTheSlots) {
  HostSlots slots({{"a", 1}});
  EXPECT_EQ(slots.take("a").local_rank, 0);
  EXPECT_EQ(slots.choose({}, {}, false, {}), std::nullopt);
  EXPECT_EQ(slots.choose({}, {}, true, {}), "a");
}

TEST(HostSlots, FalseStartsAreSlowedDownAndThenEnded) {
  Instant now;
  HostSlots slots({{"a", 1}});
  EXPECT_TRUE(slots.note_false_start("a", now));
  EXPECT_EQ(slots.choose({}, {}, false, now), "a");
  for (int i = 2; i < HostSlots::kMaxFalseStarts; ++i) {
    EXPECT_TRUE(slots.note_false_start("a", now));
    EXPECT_EQ(slots.choose({}, {}, false, now), std::nullopt);
    now += HostSlots::kLongestRest;
    EXPECT_EQ(slots.choose({}, {}, false, now), "a");
  }
  EXPECT_FALSE(slots.note_false_start("a", now));
  EXPECT_EQ(slots.choose({}, {}, false, now + std::chrono::hours(1)), std::nullopt);
}

TEST(WholeLines, HoldsBackOnlyTheUnfinishedLine) {
  WholeLines lines;
  EXPECT_EQ(lines.feed("a"), "");
  EXPECT_EQ(lines.feed("b\nc\rd"), "ab\nc\r");
  EXPECT_EQ(lines.finish(), "d");
}

}  // namespace
}  // namespace stepwell::launch
