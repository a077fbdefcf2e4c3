#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <utility>

#include "base/error.h"
#include "base/logger.h"
#include "base/text.h"
#include "device/nccl.h"
#include "transport/gpu/gpu_network.h"

namespace stepwell {
namespace {

constexpr Duration kFinalizeLimit = std::chrono::seconds(2);
constexpr Duration kCloseLimit = std::chrono::seconds(15);

// NCCL itself would say only "invalid usage", or hang. To it, ranks with different values of
// NCCL_HOSTID are on different hosts, and share nothing.
void refuse_shared_gpus(const Gpu& gpu, const GpuRanks& ranks) {
  const char* const host = std::getenv("NCCL_HOSTID");
  const std::vector<std::string> places =
      ranks.gather(gpu.facts().uuid + (host != nullptr ? host : ""));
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

int nccl_type(DType dtype) {
  if (dtype == DType::kF32) return nccl::kFloat32;
  return dtype == DType::kBF16 ? nccl::kBfloat16 : nccl::kFloat16;
}

// Its communicator never blocks. After a call that is in progress, nothing may be done with it or
// its stream until its state is another.
class NcclNetwork final : public GpuNetwork {
 public:
  NcclNetwork(const Gpu& gpu, int rank)
      : gpu_(gpu), nccl_(nccl::library()), rank_(rank), stream_(make_stream(gpu)), done_(gpu) {}

  // Another rank may still need what this one has sent, so a healthy communicator is flushed.
  ~NcclNetwork() override {
    if (comm_ != nullptr && !busy_ && gpu_.use_quietly() && finalize()) close(nccl_.destroy);
    close(nccl_.abort);
  }

  void join(const GpuRanks& ranks, const Poll& poll) {
    nccl::Id id{};
    gpu_.use();
    if (rank_ == 0) check(nccl_.make_id.name, nccl_.make_id(&id));
    std::ranges::copy(ranks.gather({id.data(), rank_ == 0 ? id.size() : 0}).front(), id.begin());
    nccl::Config config;
    gpu_.use();
    busy_ = true;
    check(nccl_.join.name, nccl_.join(&comm_, ranks.size, id, rank_, &config));
    await_state(poll);
    busy_ = false;
  }

  [[nodiscard]] GpuStream stream() const override { return stream_.get(); }
  [[nodiscard]] bool runs_on_gpu() const override { return true; }

  void exchange(std::span<const GpuTransfer> sends, std::span<const GpuTransfer> receives,
                const Poll& poll) override {
    if (sends.empty() && receives.empty()) return;
    begin_call();
    check(nccl_.group_start.name, nccl_.group_start());
    const auto add = [&](const auto& function, std::span<const GpuTransfer> transfers) {
      for (const auto& [values, peer] : transfers) {
        check(function.name,
              function(values.data(), values.size(), nccl::kFloat32, peer, comm_, stream()));
      }
    };
    try {
      add(nccl_.send, sends);
      add(nccl_.receive, receives);
    } catch (const Error&) {
      // A group left open would swallow this thread's later calls.
      nccl_.group_end();
      throw;
    }
    start(poll, nccl_.group_end);
  }

  void all_gather(float* all, std::size_t each, const Poll& poll) override {
    start(poll, nccl_.all_gather, all + (each * rank_), all, each, nccl::kFloat32, comm_, stream());
  }

  void all_reduce(void* values, std::size_t count, DType dtype, const Poll& poll) override {
    start(poll, nccl_.all_reduce, values, values, count, nccl_type(dtype), nccl::kSum, comm_,
          stream());
  }

  // After a network error the stream never ends, and only the communicator tells.
  void wait(const Poll& poll) override {
    STEPWELL_CHECK(comm_ != nullptr);
    done_.record(stream());
    done_.wait([&] {
      (void)is_idle();
      if (poll) poll();
    });
    (void)is_idle();
    busy_ = false;
  }

  void abandon() noexcept override { close(nccl_.abort); }

 private:
  void begin_call() {
    STEPWELL_CHECK(comm_ != nullptr);
    gpu_.use();
    busy_ = true;
  }

  // Returns once the work is on the stream, which a non-blocking call does not promise.
  template <typename Function, typename... Arguments>
  void start(const Poll& poll, const Function& function, Arguments... arguments) {
    begin_call();
    const int result = function(arguments...);
    check(function.name, result);
    if (result == nccl::kInProgress) await_state(poll);
  }

  bool is_idle() {
    int state = nccl::kSuccess;
    check(nccl_.state.name, nccl_.state(comm_, &state));
    check(nccl_.state.name, state);
    return state == nccl::kSuccess;
  }

  void await_state(const Poll& poll) {
    wait_patiently([&] { return is_idle(); }, poll);
  }

  bool finalize() try {
    const Poll in_time = [end = std::chrono::steady_clock::now() + kFinalizeLimit] {
      if (std::chrono::steady_clock::now() > end) throw Error(ErrorCode::kTimeout, "");
    };
    start(in_time, nccl_.finalize, comm_);
    return true;
  } catch (const Error&) {
    return false;
  }

  // Even an abort waits for the GPU and for this host's other ranks, and may do so for ever.
  void close(const nccl::Library::Call<void*>& how) noexcept try {
    void* const comm = std::exchange(comm_, nullptr);
    if (comm == nullptr || getpid() != process_) return;
    const auto call = [gpu = gpu_, how, comm] {
      (void)gpu.use_quietly();
      how(comm);
    };
    if (returns_within(kCloseLimit, call)) return;
    Logger().warn("{} has not returned in {} on {}, so this process gives the GPU up", how.name,
                  format_duration(kCloseLimit), gpu_.name());
  } catch (const std::exception&) {
    give_up_on_gpus();
  }

  void check(const char* call, int result) {
    if (result == nccl::kSuccess || result == nccl::kInProgress) return;
    const char* const words = nccl_.last_error(comm_);
    const std::string detail = words != nullptr ? printable(words) : "";
    // It is aborted once this is reported. Other ranks see an abort as an error of their own.
    busy_ = true;
    throw make_error(ErrorCode::kRankFailed,
                     "NCCL failed on {}: {} gave \"{}\"{}. Look for a rank, a GPU or a link that "
                     "is down, and start the job again; NCCL_DEBUG=WARN tells more",
                     gpu_.name(), call, nccl_.error_text(result),
                     detail.empty() ? "" : " (" + detail + ")");
  }

  const Gpu gpu_;
  const nccl::Library& nccl_;
  const int rank_;
  const pid_t process_ = getpid();  // a forked one shares the flag that aborts NCCL's kernels
  const GpuHandle stream_;
  GpuEvent done_;
  void* comm_ = nullptr;
  bool busy_ = false;  // something was started, and has not been seen to end
};

}  // namespace

std::unique_ptr<GpuNetwork> make_nccl_network(const Gpu& gpu, const GpuRanks& ranks,
                                              const Poll& poll) {
  if (gave_up_on_gpus()) {
    throw make_error(ErrorCode::kFailed,
                     "{} may still be stuck in earlier work, so this process cannot sum on it; "
                     "start the job again to resume",
                     gpu.name());
  }
  (void)nccl::library();
  refuse_shared_gpus(gpu, ranks);
  auto network = std::make_unique<NcclNetwork>(gpu, ranks.rank);
  network->join(ranks, poll);
  return network;
}

}  // namespace stepwell
