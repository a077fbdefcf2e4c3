// The CPU time that the master spends on one checkpoint, at rank counts that are simulated.
// It covers decoding, deciding and encoding, but not the sockets.
#include <fmt/core.h>

#include <algorithm>
#include <ctime>

#include "base/error.h"
#include "base/overloaded.h"
#include "coordinator/master.h"
#include "storage/run/checkpoint/manifest_json.h"
#include "storage/run/checkpoint/names.h"

namespace stepwell {
namespace {

using namespace std::chrono_literals;

constexpr int kTensors = 300;
constexpr std::int64_t kTensorElements = std::int64_t{1} << 25;
constexpr int kRanksPerHost = 8;
constexpr int kCheckpoints = 5;
constexpr double kTargetSeconds = 1.0;
// How much the time per rank may grow from the fewest ranks to the most, as caches overflow.
constexpr double kTargetGrowth = 2.0;

double cpu_seconds() { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

std::string tensor_name(int tensor) { return fmt::format("layers.{}.attention.weight", tensor); }

// A rank writes its even share of the replicated tensors, and a random state of its own.
std::string report_of(const CheckpointId& id, int rank, int ranks) {
  Manifest part{.id = id};
  const auto add_file = [&](Section section, std::uint64_t size) {
    part.files.push_back(
        {.path = id.folder() + '/' + shard_name(section, rank + 1, ranks),
         .role = section == Section::kModel ? FileEntry::Role::kModel : FileEntry::Role::kState,
         .size = size,
         .blocks = std::vector<Hash>(divide_up(size, kHashBlockSize))});
  };
  const std::int64_t share = kTensors * kTensorElements / ranks;
  add_file(Section::kModel, 4 * static_cast<std::uint64_t>(share));
  for (std::int64_t done = 0; done < share;) {
    const std::int64_t at = (rank * share) + done;
    const FlatRange range{at % kTensorElements,
                          std::min(share - done, kTensorElements - (at % kTensorElements))};
    part.tensors.push_back(
        {{tensor_name(static_cast<int>(at / kTensorElements)), DType::kF32, {kTensorElements}},
         {{range, 0, 4 * static_cast<std::uint64_t>(done)}}});
    done += range.count;
  }
  add_file(Section::kState, 5056);
  part.tensors.push_back(
      {{"rng", DType::kU8, {5056}, Section::kState, {}, PerRank{rank}}, {{Box{{0}, {5056}}, 1}}});
  return encode_report(part);
}

class Job {
 public:
  explicit Job(int ranks)
      : ranks_(ranks), master_({.ranks = ranks, .checkpoint = {.every_time = 1s}}, now_) {
    TrainingSetup setup;
    for (int rank = 0; rank < ranks; ++rank) {
      master_.joined(rank, fmt::format("node{}", rank / kRanksPerHost), now_);
      setup.writers.push_back(rank);
    }
    master_.begin_training(std::move(setup), now_);
  }

  // A save that is due by time, from the vote on its step to its verdict, with two pulses.
  double save(std::int64_t number) {
    const CheckpointId id{1000 * number, "0123abcd", 1};
    seconds_ = 0;
    pulse(id.step);
    from_all([&](int /*rank*/) { return to_master::Promise{id.step}; });
    from_all([&](int /*rank*/) { return to_master::SaveBegun{number, id}; });
    pulse(id.step + 1);
    from_all([&](int rank) {
      return to_master::ShardsWritten{number, report_of(id, rank, ranks_), {{0, 1}}};
    });
    timed([&] { receive(writer_, encode(to_master::PublishResult{number, writer_, 1})); });
    STEPWELL_CHECK(published_ == number);
    return seconds_;
  }

  [[nodiscard]] std::size_t largest_frame() const { return largest_frame_; }

 private:
  template <typename Work>
  void timed(const Work& work) {
    const double began = cpu_seconds();
    work();
    seconds_ += cpu_seconds() - began;
  }

  template <typename Message>
  void from_all(const Message& message_of) {
    std::vector<std::string> frames;
    frames.reserve(static_cast<std::size_t>(ranks_));
    for (int rank = 0; rank < ranks_; ++rank) frames.push_back(encode(message_of(rank)));
    timed([&] {
      int rank = 0;
      for (const std::string& frame : frames) receive(rank++, frame);
    });
  }

  void pulse(std::int64_t step) {
    now_ += 2s;
    from_all([&](int /*rank*/) {
      return to_master::Beat{{.changes = static_cast<std::uint64_t>(step), .step = step}};
    });
    timed([&] {
      master_.tick(now_);
      (void)master_.save_status();
      perform_actions();
    });
  }

  void receive(int rank, const std::string& frame) {
    master_.receive(rank, decode_to_master(frame).value(), now_);
    perform_actions();
  }

  void perform_actions() {
    const Overloaded perform{
        [&](const action::Send& send) {
          writer_ = send.rank;
          largest_frame_ = std::max(largest_frame_, encode(send.message).size());
        },
        [&](const action::Broadcast& broadcast) {
          outboxes_.assign(static_cast<std::size_t>(ranks_), encode(broadcast.message));
        },
        [&](const action::Settled& settled) { published_ += settled.published ? 1 : 0; },
        [](const auto& /*other*/) {}};
    for (const Action& next : master_.take_actions()) std::visit(perform, next);
  }

  int ranks_;
  Instant now_;
  Master master_;
  std::vector<std::string> outboxes_;
  int writer_ = 0;
  std::int64_t published_ = 0;
  std::size_t largest_frame_ = 0;
  double seconds_ = 0;
};

void measure() {
  std::string sizes;
  std::vector<double> per_rank;
  double median = 0;
  for (const int ranks : {1024, 4096, 16384}) {
    Job job(ranks);
    std::vector<double> times;
    for (int number = 1; number <= kCheckpoints; ++number) times.push_back(job.save(number));
    std::ranges::sort(times);
    median = times[kCheckpoints / 2];
    per_rank.push_back(median / ranks);
    sizes += fmt::format(R"({}{{"ranks":{},"cpu_seconds":{:.5f},"bytes_to_writer":{}}})",
                         sizes.empty() ? "" : ",", ranks, median, job.largest_frame());
  }
  const double growth = per_rank.back() / per_rank.front();
  fmt::print(R"({{"tensors":{},"sizes":[{}],"target_seconds":{},"growth_per_rank":{:.2f},)"
             R"("target_growth":{},"met":{}}}{})",
             kTensors, sizes, kTargetSeconds, growth, kTargetGrowth,
             median < kTargetSeconds && growth <= kTargetGrowth, '\n');
}

}  // namespace
}  // namespace stepwell

int main() { stepwell::measure(); }
