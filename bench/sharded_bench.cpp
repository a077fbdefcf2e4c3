// What start-up, a save and a resume cost for a sharded 70B model, at rank counts that are
// simulated.
//
// The first eight ranks run the real code on the whole list of tensors, with zeros for values. The
// others find their cuts from a model of one layer, which has the same, and report shards of the
// right sizes that are never read.
#include <list>

#include "bench/llama.h"
#include "bench/simulated_job.h"
#include "bench/sparse_store.h"
#include "storage/run/checkpoint/checkpoint_reader.h"
#include "storage/run/checkpoint/names.h"
#include "storage/run/checkpoint/seal.h"
#include "storage/run/checkpoint/short_report.h"
#include "worker/layout/job_layout.h"
#include "worker/saving/shard_plan.h"
#include "worker/startup/shared_reads.h"

namespace stepwell {
namespace {

constexpr int kWholeRanks = 8;
constexpr std::uint64_t kTargetMasterBytes = kKiB;
constexpr double kTargetSeconds = 1.0;
constexpr std::uint64_t kTargetMetadata = 4 * kMiB;
constexpr double kTargetFetched = 1.2;

struct WholeRank {
  WholeRank(const llama::Mesh& mesh, int rank, void* memory)
      : state(llama::track(mesh, rank, llama::kLayers, memory)), layout(state, rank) {
    layout.refresh();
  }

  TrackedState state;
  RankLayout layout;
};

class ShardedBench {
 public:
  explicit ShardedBench(llama::Mesh mesh) : mesh_(mesh), job_(mesh.ranks) {
    for (int rank = 0; rank < kWholeRanks; ++rank) whole_.emplace_back(mesh, rank, memory_.data());
  }

  void run() {
    start_up();
    save();
    resume();
    resume_from_bucket();
    fmt::print(R"({{"ranks":{},"tensor_parallel":{},"tensors":{},{}"met":{}}}{})", mesh_.ranks,
               mesh_.tensor_parallel, whole_.front().state.all().size(), figures_, met_, '\n');
  }

 private:
  template <typename Number>
  void note(std::string_view name, Number value, std::optional<Number> target = {}) {
    figures_ += fmt::format(R"("{}":{},)", name, value);
    met_ = met_ && (!target || value < *target);
  }

  void start_up() {
    std::vector<std::string> summaries;
    std::vector<std::string> holdings;
    std::map<std::string, HoldingsSummary> kinds;
    for (int rank = 0; rank < mesh_.ranks; ++rank) {
      const TrackedState state = llama::track(mesh_, rank, 1, memory_.data());
      RankLayout small(state, rank);
      small.refresh();
      holdings.push_back(wire::encode(small.holdings(HoldingsWanted::kCuts)));
      const auto [kind, is_first] = kinds.try_emplace(small.summary().list_hash);
      if (is_first) {
        const WholeRank whole(mesh_, rank, memory_.data());
        STEPWELL_CHECK(wire::encode(whole.layout.holdings(HoldingsWanted::kCuts)) ==
                       holdings.back());
        kind->second = whole.layout.summary();
        holdings.back() = wire::encode(whole.layout.holdings(HoldingsWanted::kAll));
      }
      summaries.push_back(wire::encode(kind->second));
    }
    std::vector<std::string> answers;
    Manifest tiled;
    note("start_rank_0_seconds", cpu_seconds_for([&] {
           JobLayout layout(job_.roster(), decode_all<HoldingsSummary>(summaries));
           for (const Assignment& one : layout.assign(decode_all<Holdings>(holdings))) {
             answers.push_back(wire::encode(one));
           }
           tiled = layout.take_tiled();
         }));
    std::uint64_t bytes = 0;
    for (const auto* messages : {&summaries, &holdings, &answers}) {
      for (const std::string& message : *messages) bytes += message.size();
    }
    note("start_bytes_per_rank", bytes / answers.size());
    auto answer = answers.begin();
    for (WholeRank& rank : whole_) {
      rank.layout.adopt(wire::decode<Assignment>(*answer++).value(), std::exchange(tiled, {}));
    }
  }

  template <typename T>
  static std::vector<T> decode_all(const std::vector<std::string>& messages) {
    std::vector<T> values;
    values.reserve(messages.size());
    for (const std::string& message : messages) values.push_back(wire::decode<T>(message).value());
    return values;
  }

  to_master::ShardsWritten write_whole(int rank, const WholeRank& whole) {
    const Duties duties = whole.layout.duties();
    const ShardPlan plan(whole.state.all(), duties, mesh_.ranks, 0);
    const std::vector<ShardFile> files = plan.files(static_cast<std::size_t>(rank), {});
    std::list<SparseFile> contents;
    std::vector<ShardImage> images;
    images.reserve(files.size());
    for (const ShardFile& file : files) {
      images.push_back(
          {&file.layout, &contents.emplace_back(file.layout.header, file.layout.size)});
    }
    FileWriter writer;
    const Manifest tiled = rank == 0 ? plan.tiled(0) : Manifest{};
    to_master::ShardsWritten written{
        .report = write_tables(*store_, write_shards(*store_, writer, id_, images, {}), rank,
                               mesh_.ranks, rank == 0 ? &tiled : nullptr),
        .replica_digests = {{0, 1}}};
    for (const auto& [group, boxes] : duties.compared) written.replica_digests[group] = 1;
    return written;
  }

  // A third of a rank's bytes are weights.
  std::string write_stand_in(int rank, std::uint64_t bytes) {
    Manifest part{.id = id_};
    for (const Section section : {Section::kModel, Section::kState}) {
      const bool model = section == Section::kModel;
      const std::uint64_t size = model ? bytes / 3 : bytes - (bytes / 3);
      const auto count = static_cast<std::int64_t>(size);
      part.tensors.push_back(
          {{"part", DType::kU8, {2 * count}, section}, {{FlatRange{0, count}, part.files.size()}}});
      part.files.push_back({id_.folder() + '/' + shard_name(section, rank + 1, mesh_.ranks),
                            model ? FileEntry::Role::kModel : FileEntry::Role::kState, size});
      store_->write(part.files.back().path, SparseFile("", size));
    }
    return write_tables(*store_, std::move(part), rank, mesh_.ranks, nullptr);
  }

  void save() {
    std::vector<to_master::ShardsWritten> written;
    for (const WholeRank& whole : whole_) {
      written.push_back(write_whole(static_cast<int>(written.size()), whole));
    }
    for (const auto& [key, file] : store_->files) whole_ranks_bytes_ += file.length;
    std::uint64_t left = decode_short_report(written.front().report, 0).all_tiled_bytes;
    for (const auto& one : written) left -= decode_short_report(one.report, 0).tiled_bytes;
    for (int rank = kWholeRanks; rank < mesh_.ranks; ++rank) {
      const std::uint64_t share = left / static_cast<std::uint64_t>(mesh_.ranks - rank);
      left -= share;
      written.push_back({0, write_stand_in(rank, share), written.front().replica_digests});
    }

    const SimulatedJob::Cost cost =
        job_.save(id_, [&](int rank) { return written[static_cast<std::size_t>(rank)]; });
    note<std::uint64_t>("master_bytes_per_rank", cost.bytes / written.size(), kTargetMasterBytes);
    note<double>("master_seconds", cost.seconds, kTargetSeconds);
    const double writer_seconds = cpu_seconds_for([&] {
      auto elected = std::get<to_rank::Elected>(decode_to_rank(cost.to_writer).value());
      published_ = seal_checkpoint(*store_, env_, {"run", id_, std::move(elected.reports)});
    });
    note<double>("writer_seconds", writer_seconds, kTargetSeconds);
    note("checkpoint_bytes", published_.bytes);
  }

  void load(std::shared_ptr<Store> store, int rank, const TrackedState& state) const {
    CheckpointReader reader(std::move(store), env_, id_, published_.manifest_hash,
                            CheckpointReader::ForRank{rank, mesh_.ranks});
    std::vector<TensorTarget> targets;
    for (const Tracked* tensor : state.all()) {
      targets.push_back({tensor->spec.name, tensor->view, tensor->start.value_or(Shape{}),
                         tensor->spec.per_rank ? std::optional(rank) : std::nullopt});
    }
    reader.read(targets);
    for (const std::size_t file : reader.files_for(rank, mesh_.ranks)) reader.verify_file(file);
  }

  // Returns how much was read since the last call, and how much of that was not tensors' values.
  std::pair<std::uint64_t, std::uint64_t> count_reads() {
    std::uint64_t all = 0;
    std::uint64_t metadata = 0;
    for (auto& [key, file] : store_->files) {
      if (file.bytes_read > 0)
        metadata += key.ends_with(".json") ? file.bytes_read : file.head.size();
      all += std::exchange(file.bytes_read, 0);
    }
    return {all, metadata};
  }

  void resume() {
    count_reads();
    const TrackedState& state = whole_.back().state;
    note("resume_seconds", cpu_seconds_for([&] { load(store_, kWholeRanks - 1, state); }));
    const auto [all, metadata] = count_reads();
    note<std::uint64_t>("resume_metadata_bytes", metadata, kTargetMetadata);
    note("resume_bytes_beyond_own_tensors", all - state.bytes());
  }

  // The whole ranks resume one after the other, which is worse for them than in passes together.
  void resume_from_bucket() {
    std::vector<std::shared_ptr<SharedReads>> reads;
    reads.reserve(kWholeRanks);
    for (int rank = 0; rank < kWholeRanks; ++rank) {
      reads.push_back(std::make_shared<SharedReads>(store_, rank, mesh_.ranks, 64 * kMiB));
    }
    for (int rank = 0; rank < kWholeRanks; ++rank) {
      std::map<int, std::shared_ptr<Store>> peers;
      for (const int distance : SharedReads::hops(rank, kWholeRanks)) {
        const int peer = rank + distance;
        peers[distance] = reads[static_cast<std::size_t>(peer)];
      }
      reads[static_cast<std::size_t>(rank)]->connect(std::move(peers));
    }
    int rank = 0;
    for (const WholeRank& whole : whole_) {
      load(reads[static_cast<std::size_t>(rank)], rank, whole.state);
      ++rank;
    }
    for (const auto& one : reads) one->connect({});
    const std::uint64_t theirs =
        whole_ranks_bytes_ + *store_->size(id_.folder() + "/manifest.json");
    note<double>("fetched_from_bucket",
                 static_cast<double>(count_reads().first) / static_cast<double>(theirs),
                 kTargetFetched);
  }

  llama::Mesh mesh_;
  SimulatedJob job_;
  std::vector<std::byte> memory_ = std::vector<std::byte>(8 * kMiB);
  std::list<WholeRank> whole_;
  Env env_ = Env::system();
  std::shared_ptr<SparseStore> store_ = std::make_shared<SparseStore>();
  CheckpointId id_{1000, "0123abcd", 1};
  std::uint64_t whole_ranks_bytes_ = 0;
  entry::Publish published_;
  std::string figures_;
  bool met_ = true;
};

}  // namespace
}  // namespace stepwell

int main() {
  for (const int tensor_parallel : {1, 8}) {
    for (const int ranks : {1024, 4096, 16384})
      stepwell::ShardedBench({ranks, tensor_parallel}).run();
  }
}
