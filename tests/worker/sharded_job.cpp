// sharded_job RUN STEP TENSORS ROWS COLUMNS REPLICAS: each rank holds rows of so many I32 tensors,
// as do REPLICAS - 1 others. It checks what it resumes, and saves STEP unless that is saved. The
// last rank prints the step that it resumed, and the CPU time that `start` took it.
#include <stepwell/run.h>

#include <algorithm>
#include <cstdio>
#include <ctime>
#include <numeric>
#include <string>

namespace {

using namespace stepwell;

class ShardedModel {
 public:
  ShardedModel(const Group& group, char** sizes)
      : rank_(group.rank()),
        tensors_(std::stoll(sizes[0])),
        shape_{std::stoll(sizes[1]), std::stoll(sizes[2])} {
    const int shards = group.size() / std::stoi(sizes[3]);
    const std::int64_t rows = (shape_[0] + shards - 1) / shards;
    first_row_ = std::min(rank_ % shards * rows, shape_[0]);
    rows_ = std::min(rows, shape_[0] - first_row_);
    values_.resize(static_cast<std::size_t>(tensors_ * rows_ * shape_[1]));
  }

  void track(Run& run) {
    for (std::int64_t i = 0; i < tensors_; ++i) {
      run.track("layers." + std::to_string(i) + ".weight",
                {values_.data() + (i * rows_ * shape_[1]), DType::kI32, {rows_, shape_[1]}},
                {.section = i % 2 == 0 ? Section::kModel : Section::kState,
                 .part = {{shape_, {first_row_, 0}}}});
    }
    run.track("step", {&step_, DType::kI64, {}}, {.aliases = {"tied"}});
    run.track("rank", {&saved_rank_, DType::kI32, {}}, {.per_rank = OnResize::kKeepOwn});
  }

  // An element is its number in the whole model, plus the step.
  [[nodiscard]] std::vector<std::int32_t> values_at(std::int64_t step) const {
    std::vector<std::int32_t> values(values_.size());
    for (std::int64_t i = 0, size = rows_ * shape_[1]; i < tensors_; ++i) {
      std::iota(values.begin() + (i * size), values.begin() + ((i + 1) * size),
                static_cast<std::int32_t>((((i * shape_[0]) + first_row_) * shape_[1]) + step));
    }
    return values;
  }

  [[nodiscard]] bool is_at(std::int64_t step) const {
    return step_ == step && values_ == values_at(step) &&
           (saved_rank_ == rank_ || saved_rank_ == -1);
  }

  void go_to(std::int64_t step) {
    std::ranges::copy(values_at(step), values_.begin());
    step_ = step;
    saved_rank_ = rank_;
  }

 private:
  int rank_;
  std::int64_t tensors_;
  Shape shape_;
  std::int64_t first_row_ = 0;
  std::int64_t rows_ = 0;
  std::vector<std::int32_t> values_;
  std::int64_t step_ = 0;
  std::int32_t saved_rank_ = -1;
};

void train(char** arguments) {
  const Group group = Group::from_launcher();
  ShardedModel model(group, arguments + 2);
  Run run(group, {.location = arguments[0], .keep = {.last = 2, .grace = {}}});
  model.track(run);
  run.set_side_file("config.json", "{}");
  const std::clock_t began = std::clock();
  const std::int64_t resumed = run.start();
  const double seconds = static_cast<double>(std::clock() - began) / CLOCKS_PER_SEC;
  if (resumed > 0 && !model.is_at(resumed)) throw run.fail({ErrorCode::kFailed, "wrong values"});
  model.go_to(std::stoll(arguments[1]));
  run.save(std::stoll(arguments[1]));
  run.finish();
  if (group.rank() + 1 < group.size()) return;
  std::printf("{\"resumed\":%s,\"cpu_seconds\":%f}\n", std::to_string(resumed).c_str(), seconds);
}

}  // namespace

int main(int argc, char** argv) {
  try {
    if (argc != 7)
      throw Error(ErrorCode::kInvalid, "see the usage in tests/worker/sharded_job.cpp");
    train(argv + 1);
    return 0;
  } catch (const Error& error) {
    if (!error.logged()) std::fprintf(stderr, "%s\n", error.what());
    return exit_status(error.code());
  }
}
