// A small training program on the public API, which misbehaves on request: test_job key=value...
// A key such as hang@1 applies to that rank alone. It prints its weights' hash at the end.
// With other=before|in_turns|on_a_thread it makes a second run, which takes keys such as other.run.

#include <fmt/core.h>
#include <stepwell/run.h>

#include <cmath>
#include <filesystem>
#include <future>
#include <thread>
#include <utility>

#include "base/hash.h"

namespace {

using namespace stepwell;

class Arguments {
 public:
  Arguments(std::span<char*> words, int rank) {
    const std::string suffix = fmt::format("@{}", rank);
    for (const std::string word : words) {
      std::string key = word.substr(0, word.find('='));
      if (key.ends_with(suffix)) key.resize(key.size() - suffix.size());
      values_[key] = word.substr(word.find('=') + 1);
    }
  }

  [[nodiscard]] std::string text(const std::string& key, const std::string& otherwise = "") const {
    return values_.contains(key) ? values_.at(key) : otherwise;
  }
  [[nodiscard]] int number(const std::string& key, int otherwise = -1) const {
    return std::stoi(text(key, std::to_string(otherwise)));
  }
  [[nodiscard]] Duration time(const std::string& key, const std::string& otherwise = "0") const {
    return parse_duration(text(key, otherwise));
  }

  [[nodiscard]] Arguments of_other_run() const {
    constexpr std::string_view kPrefix = "other.";
    Arguments other = *this;
    for (const auto& [key, value] : values_) {
      if (key.starts_with(kPrefix)) other.values_[key.substr(kPrefix.size())] = value;
    }
    return other;
  }

 private:
  Settings values_;
};

RunOptions options_from(const Arguments& arguments, std::size_t size) {
  return {
      .location = arguments.text("run"),
      .steps = arguments.number("steps", 20),
      .checkpoint = {.every_steps = arguments.number("every", 5),
                     .every_time = arguments.time("every_time"),
                     .shards = arguments.number("shards", 0),
                     .max_failures = arguments.number("max_failures", 5),
                     .retry_after = arguments.time("retry_after", "30 s"),
                     .in_memory_steps = arguments.number("in_memory", 0),
                     .in_memory_time = arguments.time("in_memory_time")},
      .keep = {.last = arguments.number("last", Keep::kAll)},
      .timeouts = {.rank = arguments.time("timeouts.rank", "60 s"),
                   .start = arguments.time("timeouts.start", "100 s"),
                   .save = arguments.time("timeouts.save", "100 s"),
                   .writer = arguments.time("timeouts.writer", "90 s")},
      .gradients = {.count = size,
                    .lanes = arguments.number("lanes", 8),
                    .reduce = arguments.text("reduce") == "fast" ? Reduce::kFast : Reduce::kExact,
                    .audit_steps = arguments.number("audit", 0)},
      .versions = {{"keras", arguments.text("keras", "2.2.4")}},
      .from = arguments.text("from"),
      .max_time = arguments.time("max_time"),
      .elastic = arguments.number("elastic", 0) != 0};
}

// With once=FOLDER, only the first process to come to a fault has it, and not its replacement.
bool is_due(const Run& run, const Arguments& arguments, const char* fault) {
  const std::filesystem::path once = arguments.text("once");
  return arguments.number(fault) == run.step() &&
         (once.empty() ||
          std::filesystem::create_directories(once / fmt::format("{}-{}", fault, run.step())));
}

void misbehave(Run& run, const Arguments& arguments, std::vector<float>& weights) {
  const auto now = [&](const char* key) { return is_due(run, arguments, key); };
  const auto pause = [&] { std::this_thread::sleep_for(arguments.time("pause", "1 h")); };
  if (now("die")) std::raise(SIGKILL);
  if (now("freeze")) std::raise(SIGSTOP);
  if (now("note")) run.set_metadata("note", "rank 0's");
  if (now("score")) run.set_metric("loss", 0.25);
  if (now("hang")) pause();
  if (now("stick")) std::this_thread::sleep_for(std::chrono::hours(1));
  if (now("declare")) run.long_work("its validation", arguments.time("limit"), pause);
  if (now("throw")) throw std::runtime_error("the data loader broke");
  if (now("drift")) weights.back() += 1;
  if (now("nan")) weights.back() = NAN;
  if (now("save")) run.save(run.step());
  if (now("die_saved")) {
    run.wait();
    std::raise(SIGKILL);
  }
}

// Each point's value is the `mark` of the job that logged it.
void log_marks(Run& run, const Arguments& arguments) {
  const int mark = arguments.number("mark");
  if (mark < 0) return;
  run.log({{"each", mark}});
  if (run.step() % 7 == 0) run.log({{arguments.text("rare", "rare"), mark}});
}

// Values of very different sizes, so that another order of additions gives other bits.
void add_gradient(std::int64_t step, const Lane& lane, const std::vector<float>& weights) {
  for (std::size_t i = 0; i < weights.size(); ++i) {
    const auto phase = static_cast<float>((step * 31) + (lane.index * 7) + static_cast<int>(i));
    lane.gradient[i] += std::ldexp(std::sin(phase + weights[i]), (lane.index * 5 % 16) - 12);
  }
}

class Trial {
 public:
  Trial(const Group& group, Arguments arguments)
      : arguments_(std::move(arguments)),
        group_(group),
        weights_(static_cast<std::size_t>(arguments_.number("size", 64)), 0.5F),
        run_(group, options_from(arguments_, weights_.size())) {
    const auto half = static_cast<std::int64_t>(weights_.size() / 2);
    run_.track("front", {weights_.data(), DType::kF32, {half}});
    run_.track("back", {weights_.data() + half, DType::kF32, {half}});
  }

  void start() {
    std::this_thread::sleep_for(arguments_.time("setup"));
    if (arguments_.number("give_up", 0) != 0) throw run_.fail({ErrorCode::kFailed, "no data"});
    run_.start();
  }

  // False if there was no step left.
  bool step() try {
    if (!run_.keep_going() || arguments_.number("leave") == run_.step()) return false;
    log_marks(run_, arguments_);
    misbehave(run_, arguments_, weights_);
    for (int again = arguments_.number("saves_a_step", 0); again > 0; --again) {
      run_.save(run_.step());
    }
    const bool slow = std::filesystem::exists(arguments_.text("slow_while"));
    while (const auto lane = run_.next_lane()) {
      add_gradient(run_.step(), *lane, weights_);
      miscompute(*lane);
      if (arguments_.number("audit", 0) > 0) run_.gradient_ready(0);
      if (is_due(run_, arguments_, "die_in_lane")) std::raise(SIGKILL);
      std::this_thread::sleep_for(arguments_.time("lane_time") * (slow ? 3 : 1));
    }
    const std::span<const float> sum = run_.reduce();
    for (std::size_t i = 0; i < weights_.size(); ++i) weights_[i] -= 0.01F * sum[i];
    if (is_due(run_, arguments_, "die_after_sum")) std::raise(SIGKILL);
    if (std::filesystem::exists(arguments_.text("until"))) run_.request_stop();
    const int ranks = group_.size();
    run_.end_step();
    if (arguments_.number("saves_after_step", 0) != 0) run_.save(run_.step());
    if (group_.size() <= ranks) return true;
    if (arguments_.text("at_join") == "save" && !std::exchange(saved_at_join_, true)) {
      run_.save(run_.step());
    }
    return arguments_.text("at_join") != "leave";
  } catch (const Error& error) {
    throw run_.fail(error);
  } catch (const std::exception& error) {
    throw run_.fail({ErrorCode::kFailed, error.what()});
  }

  // Returns the exit status.
  int train() {
    while (step()) {
    }
    const Outcome outcome = run_.finish();
    if (group_.rank() == 0) {
      fmt::print("{} {}\n", run_.step(), hash_bytes(std::as_bytes(std::span(weights_))).hex());
      std::fflush(stdout);
    }
    return outcome == Outcome::kStopped ? kExitStopped : 0;
  }

 private:
  void miscompute(const Lane& lane) {
    float& value = lane.gradient.back();
    const int from = arguments_.number("wrong_from");
    if ((from >= 0 && run_.step() >= from) || is_due(run_, arguments_, "wrong_once")) {
      value = std::nextafter(value, INFINITY);
    }
    if (arguments_.number("noise", 0) != 0) value += static_cast<float>(++lanes_computed_) * 1e-3F;
  }

  int lanes_computed_ = 0;
  bool saved_at_join_ = false;
  Arguments arguments_;
  Group group_;
  std::vector<float> weights_;
  Run run_;
};

int train_alone(const Group& group, const Arguments& arguments) {
  std::this_thread::sleep_for(arguments.time("late"));
  Trial trial(group, arguments);
  trial.start();
  return trial.train();
}

int train_side_by_side(const Group& group, const Arguments& arguments) {
  Trial first(group, arguments);
  Trial second(group, arguments.of_other_run());
  first.start();
  second.start();
  if (arguments.text("other") == "in_turns") {
    while (first.step() && second.step()) {
    }
    const int status = first.train();
    return std::max(status, second.train());
  }
  auto other = std::async(std::launch::async, [&] { return second.train(); });
  const int status = first.train();
  return std::max(status, other.get());
}

}  // namespace

int main(int argc, char** argv) try {
  const Group group = Group::from_launcher();
  const Arguments arguments({argv + 1, argv + argc}, group.rank());
  if (arguments.text("other") == "before") {
    try {
      train_alone(group, arguments.of_other_run());
    } catch (const Error& error) {
      fmt::print(stderr, "caught: {}\n", error.what());
    }
  } else if (!arguments.text("other").empty()) {
    return train_side_by_side(group, arguments);
  }
  return train_alone(group, arguments);
} catch (const Error& error) {
  if (!error.logged()) fmt::print(stderr, "error: {}\n", error.what());
  return exit_status(error.code());
}
