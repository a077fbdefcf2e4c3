#pragma once

#include <stepwell/reader.h>

#include <array>
#include <map>

#include "storage/run/log/fields.h"

namespace stepwell {

// Time, and that time multiplied by the ranks that spent it.
struct Spent {
  Duration time{0};
  double rank_seconds = 0;

  [[nodiscard]] static Spent by(int ranks, Duration time);
  [[nodiscard]] Spent scaled(double factor) const;
  Spent& operator+=(const Spent& more);
  Spent& operator-=(const Spent& less);  // stops at zero
};

// Where a run's time went. Each moment is under exactly one cause, so the total is their sum.
struct Ledger {
  enum class Cause {
    kTraining,
    kStartUp,
    kRestoring,
    kSavePauses,
    kStepsRedone,
    kStalls,
    kSlowRanks,
    kBetweenJobs,
  };
  static constexpr std::size_t kCauses = 8;

  // The training that it took to reach a step, on the way to the current weights.
  struct Mark {
    std::int64_t step = 0;
    Spent training;
  };
  struct Host {
    Spent cost;
    std::int64_t failures = 0;
    std::int64_t stalls = 0;
    Duration slow{0};
  };

  [[nodiscard]] Spent& operator[](Cause cause) { return causes[static_cast<std::size_t>(cause)]; }
  [[nodiscard]] const Spent& operator[](Cause cause) const {
    return causes[static_cast<std::size_t>(cause)];
  }

  // Notes that the training so far has reached `step`, unless that is noted already.
  void mark(std::int64_t step);

  // Moves `lost` to `cause`, evenly out of the last `span` of training. Returns what was there.
  Spent reclassify(Cause cause, Duration lost, Duration span);

  // Moves the training past `step` to kStepsRedone, and returns it. Between two marks, steps are
  // taken to be equally long.
  Spent go_back_to(std::int64_t step);

  // Shares `cost` among the hosts.
  void charge(const std::vector<std::string>& culprits, const Spent& cost);

  // Adds the job that went on from here.
  void append(const Ledger& next);

  std::array<Spent, kCauses> causes{};
  std::vector<Mark> marks;  // by step; older ones are thinned out
  std::map<std::string, Host> hosts;
  std::int64_t failures = 0;  // of jobs that had begun to train

  // Of the saves that were timed.
  std::int64_t saves = 0;
  Duration pausing{0};
  Duration in_flight{0};
};

[[nodiscard]] Json encode_ledger(const Ledger& ledger);
[[nodiscard]] Ledger decode_ledger(const Fields& in);

// As readers get it, with the advice on how often to save.
[[nodiscard]] RunStatus::Costs costs_of(const Ledger& ledger);

}  // namespace stepwell
