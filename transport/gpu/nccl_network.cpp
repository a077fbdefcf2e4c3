#include <cstdlib>
#include <map>

#include "base/error.h"
#include "base/text.h"
#include "transport/gpu/gpu_network.h"

namespace stepwell {
namespace {

constexpr Duration kFinalizeLimit = std::chrono::seconds(2);

// NCCL itself would say only "invalid usage", or hang. To it, ranks with different values of
// NCCL_HOSTID are on different hosts, and share nothing.
void refuse_shared_gpus(const Gpu& gpu, const GpuRanks& ranks) {
  const auto uuid = gpu.facts().uuid;
  const char* const host = std::getenv("NCCL_HOSTID");
  const std::vector<std::string> places =
      ranks.gather(std::string(uuid.data(), uuid.size()) + (host != nullptr ? host : ""));
  const std::vector<std::string> names = ranks.gather(gpu.name());
  std::map<std::string, std::vector<int>> users;
  for (int rank = 0; rank < ranks.size; ++rank) users[places[rank]].push_back(rank);
  for (const std::string& place : places) {
    const std::vector<int>& sharing = users[place];
    if (sharing.size() == 1) continue;
    throw invalid(
        "{} share {}, which NCCL does not allow. Start one rank for each GPU, or set `transport: "
        "mpi`, which is slower",
        format_ranks(sharing), names[sharing.front()]);
  }
}

class NcclNetwork final : public GpuNetwork {
 public:
  NcclNetwork(const Gpu& gpu, int rank)
      : gpu_(gpu), nccl_(*gpu.api().nccl()), rank_(rank), stream_(make_stream(gpu)), done_(gpu) {}

  // Another rank may still need what this one has sent, so a healthy communicator is flushed.
  ~NcclNetwork() override {
    if (comm_ == nullptr || busy_) {
      abandon();
      return;
    }
    try {
      const Poll in_time = [end = std::chrono::steady_clock::now() + kFinalizeLimit] {
        if (std::chrono::steady_clock::now() > end) throw Error(ErrorCode::kTimeout, "");
      };
      start([&] { return nccl_.finalize(comm_); }, in_time);
      nccl_.destroy(comm_);
    } catch (const Error&) {
      abandon();
    }
  }

  void join(const GpuRanks& ranks, const Poll& poll) {
    NcclApi::Id id{};
    if (rank_ == 0) check(nccl_.make_id(id));
    std::ranges::copy(ranks.gather({id.data(), rank_ == 0 ? id.size() : 0}).front(), id.begin());
    (void)gpu_.api();
    busy_ = true;
    check(nccl_.join(comm_, id, rank_, ranks.size));
    await_state(poll);
    busy_ = false;
  }

  [[nodiscard]] GpuStream stream() const override { return stream_.get(); }
  [[nodiscard]] bool runs_on_gpu() const override { return true; }

  void exchange(std::span<const GpuTransfer> sends, std::span<const GpuTransfer> receives,
                const Poll& poll) override {
    if (sends.empty() && receives.empty()) return;
    start([&] { return nccl_.exchange(comm_, sends, receives, stream()); }, poll);
  }

  void all_gather(float* all, std::size_t each, const Poll& poll) override {
    start([&] { return nccl_.all_gather(comm_, all, each, rank_, stream()); }, poll);
  }

  void all_reduce(void* values, std::size_t count, DType dtype, const Poll& poll) override {
    start([&] { return nccl_.sum(comm_, values, count, dtype, stream()); }, poll);
  }

  // After a network error the stream never ends, and only the communicator tells.
  void wait(const Poll& poll) override {
    STEPWELL_CHECK(comm_ != nullptr);
    done_.record(stream());
    done_.wait([&] {
      check(nccl_.state(comm_));
      if (poll) poll();
    });
    check(nccl_.state(comm_));
    busy_ = false;
  }

  void abandon() noexcept override {
    if (comm_ == nullptr) return;
    gpu_.quietly([](const CudaApi& /*api*/) {});
    nccl_.abort(comm_);
    comm_ = nullptr;
  }

 private:
  // Returns once the work is on the stream, which a non-blocking call does not promise.
  template <typename Call>
  void start(const Call& call, const Poll& poll) {
    STEPWELL_CHECK(comm_ != nullptr);
    (void)gpu_.api();
    busy_ = true;
    if (!check(call())) await_state(poll);
  }

  void await_state(const Poll& poll) {
    wait_patiently([&] { return check(nccl_.state(comm_)); }, poll);
  }

  bool check(const CudaStatus& status) {
    if (status.kind != CudaStatus::Kind::kFailed) return gpu_.check(status);
    const char* const words = nccl_.last_error(comm_);
    const std::string detail = words != nullptr ? printable(words) : "";
    // It is aborted once this is reported. Other ranks see an abort as an error of their own.
    busy_ = true;
    throw make_error(ErrorCode::kRankFailed,
                     "NCCL failed on {}: {} gave \"{}\"{}. Look for a rank, a GPU or a link that "
                     "is down, and start the job again; NCCL_DEBUG=WARN tells more",
                     gpu_.name(), status.call, status.text,
                     detail.empty() ? "" : " (" + detail + ")");
  }

  const Gpu gpu_;
  const NcclApi& nccl_;
  const int rank_;
  const GpuHandle stream_;
  GpuEvent done_;
  void* comm_ = nullptr;
  bool busy_ = false;  // something was started, and has not been seen to end
};

}  // namespace

std::string nccl_version(const Gpu& gpu) {
  const NcclApi* const nccl = gpu.api().nccl();
  if (nccl == nullptr) {
    throw invalid(
        "this stepwell was built without NCCL; build it where nccl.h is installed, or set "
        "`transport: mpi`, which is slower");
  }
  int number = 0;
  gpu.check(nccl->version(number));
  return fmt::format("{}.{}.{}", number / 10000, number / 100 % 100, number % 100);
}

std::unique_ptr<GpuNetwork> make_nccl_network(const Gpu& gpu, const GpuRanks& ranks,
                                              const Poll& poll) {
  (void)nccl_version(gpu);
  refuse_shared_gpus(gpu, ranks);
  auto network = std::make_unique<NcclNetwork>(gpu, ranks.rank);
  network->join(ranks, poll);
  return network;
}

}  // namespace stepwell
