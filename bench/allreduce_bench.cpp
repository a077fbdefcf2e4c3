// Times the gradient sums beside MPI's own, and prints a line of JSON for each size.
//   mpirun -n 2 --bind-to none build/allreduce_bench BYTES...
#include <stepwell/group.h>

#include <algorithm>
#include <cstdio>

#include "base/env.h"
#include "base/error.h"
#include "base/machine.h"
#include "base/page_buffer.h"
#include "transport/mpi/channel.h"

namespace stepwell {
namespace {

using SteadyClock = std::chrono::steady_clock;

// Adds up the time of everything but computing gradients.
class Stopwatch {
 public:
  template <typename Action>
  auto time(const Action& action) {
    const Instant start = SteadyClock::now();
    auto result = action();
    total_ += SteadyClock::now() - start;
    return result;
  }

  [[nodiscard]] Duration total() const { return total_; }

 private:
  Duration total_{0};
};

class Bench {
 public:
  Bench(const Group& group, MpiLibrary& library)
      : group_(group.communicator().duplicate({})), mpi_(MpiChannel(library).duplicate({})) {}

  void report(std::size_t bytes) {
    const double exact = time_sum(bytes);
    const double blocking = time_mpi(bytes, true);
    const double non_blocking = time_mpi(bytes, false);
    if (group_->rank() != 0) return;
    fmt::print(R"({{"bytes": {}, "exact_us": {:.2f}, "mpi_allreduce_us": {:.2f}, )"
               R"("mpi_iallreduce_us": {:.2f}}})"
               "\n",
               bytes, exact, blocking, non_blocking);
    std::fflush(stdout);
  }

 private:
  // Freshly written, as in training, so that caches hold what they would there.
  void compute(std::span<float> gradient) const {
    std::ranges::fill(gradient, static_cast<float>(group_->rank() + 1));
  }

  void check(std::span<const float> sum) const {
    const int ranks = group_->size();
    const int expected = ranks * (ranks + 1) / 2;
    STEPWELL_CHECK(sum.front() == static_cast<float>(expected) && sum.back() == sum.front());
  }

  void line_up() {
    mpi_->start("wait", [](const MpiApi& api, MpiHandle comm, MpiHandle* request) {
      return api.barrier(comm, request);
    });
    mpi_->wait({});
  }

  // The slowest rank's median, in microseconds.
  template <typename Step>
  double measure(std::size_t bytes, const Step& step) {
    const std::size_t budget = (group_->one_host() ? 512 : 32) * kMiB;
    const std::size_t repeats = std::clamp<std::size_t>(budget / bytes, 5, 2000);
    std::vector<Duration> times;
    for (std::size_t i = 0; i < repeats; ++i) {
      Stopwatch watch;
      step(watch);
      times.push_back(watch.total());
    }
    std::ranges::sort(times);
    double slowest = 0;
    for (const std::string& median :
         group_->all_gather(std::to_string(times[times.size() / 2].count()), {})) {
      slowest = std::max(slowest, std::stod(median) / 1000);
    }
    return slowest;
  }

  double time_sum(std::size_t bytes) {
    LaneSplit split;
    for (int rank = 0; rank <= group_->size(); ++rank) split.push_back(rank);
    const auto sum = group_->make_sum(
        {.count = bytes / sizeof(float), .lanes = split.back(), .clear = false}, {});
    return measure(bytes, [&](Stopwatch& watch) {
      sum->begin_step(split, {});
      while (const auto lane = watch.time([&] { return sum->next_lane(); }))
        compute(lane->gradient);
      line_up();
      check(watch.time([&] { return sum->finish({}); }));
    });
  }

  double time_mpi(std::size_t bytes, bool blocking) {
    const PageBuffer memory(bytes);
    const std::span values(reinterpret_cast<float*>(memory.bytes().data()), bytes / sizeof(float));
    const int count = static_cast<int>(values.size());
    const auto all_reduce = [&](const MpiApi& api, MpiHandle comm) {
      if (blocking) return api.blocking_sum(comm, values.data(), count);
      MpiHandle request{};
      int code = api.sum(comm, values.data(), count, &request);
      for (int done = 0; code == 0 && done == 0;) code = api.test(&request, &done);
      return code;
    };
    return measure(bytes, [&](Stopwatch& watch) {
      compute(values);
      line_up();
      mpi_->call("sum", [&](const MpiApi& api, MpiHandle comm) {
        return watch.time([&] { return all_reduce(api, comm); });
      });
      check(values);
    });
  }

  std::shared_ptr<Communicator> group_;
  std::shared_ptr<MpiChannel> mpi_;
};

void run_all(const std::vector<std::string>& sizes) {
  const std::optional<Launcher> launcher = find_launcher(environment_variable);
  if (!launcher) throw Error(ErrorCode::kInvalid, "start this with mpirun or srun");
  const Group group = Group::from_launcher();
  Bench bench(group,
              MpiLibrary::start(MpiModule::find(), launcher->rank, std::chrono::minutes(10)));
  for (const std::string& size : sizes) bench.report(parse_bytes(size));
}

}  // namespace
}  // namespace stepwell

int main(int argc, char** argv) {
  try {
    stepwell::run_all({argv + 1, argv + argc});
  } catch (const stepwell::Error& error) {
    fmt::print(stderr, "allreduce_bench: {}\n", error.what());
    return stepwell::exit_status(error.code());
  }
}
