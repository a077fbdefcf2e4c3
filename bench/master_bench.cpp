// The CPU time that the master spends on one checkpoint of replicated tensors, at rank counts that
// are simulated.
#include <algorithm>

#include "bench/simulated_job.h"
#include "storage/run/checkpoint/manifest_json.h"
#include "storage/run/checkpoint/names.h"

namespace stepwell {
namespace {

constexpr int kTensors = 300;
constexpr std::int64_t kTensorElements = std::int64_t{1} << 25;
constexpr int kCheckpoints = 5;
constexpr double kTargetSeconds = 1.0;
// How much the time per rank may grow from the fewest ranks to the most, as caches overflow.
constexpr double kTargetGrowth = 2.0;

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

void measure() {
  std::string sizes;
  std::vector<double> per_rank;
  double median = 0;
  for (const int ranks : {1024, 4096, 16384}) {
    SimulatedJob job(ranks);
    std::vector<double> times;
    SimulatedJob::Cost cost;
    for (std::int64_t number = 1; number <= kCheckpoints; ++number) {
      const CheckpointId id{1000 * number, "0123abcd", 1};
      cost = job.save(id, [&](int rank) {
        return to_master::ShardsWritten{number, report_of(id, rank, ranks), {{0, 1}}};
      });
      times.push_back(cost.seconds);
    }
    std::ranges::sort(times);
    median = times[kCheckpoints / 2];
    per_rank.push_back(median / ranks);
    sizes += fmt::format(R"({}{{"ranks":{},"cpu_seconds":{:.5f},"bytes_to_writer":{}}})",
                         sizes.empty() ? "" : ",", ranks, median, cost.to_writer.size());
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
