#include "transport/mpi/world.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>

#include "base/bytes.h"
#include "base/error.h"
#include "base/machine.h"
#include "transport/mpi/channel.h"
#include "transport/sum/sums.h"

namespace stepwell {
namespace {

// MPI counts in ints, and an allreduce takes scratch memory in proportion to its count.
constexpr std::size_t kFloatsInAPiece = 64 * kMiB / sizeof(float);

// Over TCP, a longer message waits for the receiver's consent, which queues behind the receiver's
// own data. The two directions of a link then take turns.
constexpr std::size_t kFloatsSentAtOnce = 60 * kKiB / sizeof(float);
constexpr std::size_t kMostPieces = 1024;

template <typename Float, typename Action>
void for_each_piece(std::span<Float> values, std::size_t piece, const Action& action) {
  for (std::size_t done = 0; done < values.size(); done += piece) {
    action(values.data() + done, static_cast<int>(std::min(piece, values.size() - done)));
  }
}

std::size_t piece_for_sending(std::size_t count) {
  return count <= kMostPieces * kFloatsSentAtOnce ? kFloatsSentAtOnce : kFloatsInAPiece;
}

// With MpiLibrary's `right_to_block`, which all ranks must then have, `all_reduce` is
// MPI_Allreduce. Without, it is MPI_Iallreduce, which is slower.
class MpiNetwork final : public Network {
 public:
  MpiNetwork(std::shared_ptr<MpiChannel> channel, std::shared_ptr<void> right_to_block)
      : channel_(std::move(channel)), right_to_block_(std::move(right_to_block)) {}

  void send(std::span<const float> values, int to) override {
    for_each_piece(values, piece_for_sending(values.size()), [&](const float* piece, int count) {
      channel_->start("send gradients", [&](const MpiApi& api, MpiHandle comm, MpiHandle* request) {
        return api.send(comm, piece, count, to, request);
      });
    });
  }

  void receive(std::span<float> values, int from) override {
    for_each_piece(values, piece_for_sending(values.size()), [&](float* piece, int count) {
      channel_->start("receive gradients",
                      [&](const MpiApi& api, MpiHandle comm, MpiHandle* request) {
                        return api.receive(comm, piece, count, from, request);
                      });
    });
    last_requests_[values.data()] = channel_->started();
  }

  void wait(const Poll& poll) override {
    channel_->wait(poll);
    last_requests_.clear();
  }

  bool progress() override { return channel_->progress(); }

  std::unique_ptr<Network> duplicate(const Poll& poll) override {
    return std::make_unique<MpiNetwork>(channel_->duplicate(poll), nullptr);
  }

  [[nodiscard]] bool has_received(std::span<const float> room, int /*from*/) const override {
    const auto last = last_requests_.find(room.data());
    return last == last_requests_.end() || last->second <= channel_->finished();
  }

  void all_reduce(std::span<float> values, const Poll& poll) override {
    for_each_piece(values, kFloatsInAPiece, [&](float* piece, int count) {
      if (right_to_block_) return sum_blocking(piece, count, poll);
      channel_->start("sum gradients", [&](const MpiApi& api, MpiHandle comm, MpiHandle* request) {
        return api.sum(comm, piece, count, request);
      });
      channel_->wait(poll);
    });
  }

  void abandon(std::shared_ptr<void> memory) noexcept override {
    channel_->abandon(std::move(memory));
  }

 private:
  // The wait for a late or dead rank happens in the barrier, which can sleep and be given up.
  void sum_blocking(float* values, int count, const Poll& poll) {
    channel_->start("wait for all ranks",
                    [](const MpiApi& api, MpiHandle comm, MpiHandle* request) {
                      return api.barrier(comm, request);
                    });
    channel_->wait(poll);
    channel_->call("sum gradients", [&](const MpiApi& api, MpiHandle comm) {
      return api.blocking_sum(comm, values, count);
    });
  }

  std::shared_ptr<MpiChannel> channel_;
  std::shared_ptr<void> right_to_block_;
  std::map<const float*, std::size_t> last_requests_;  // of the receives, by their room
};

class MpiCommunicator final : public Communicator {
 public:
  MpiCommunicator(std::shared_ptr<MpiChannel> channel, Placement place)
      : channel_(std::move(channel)), place_(std::move(place)) {
    channel_->set_crowded(place_.crowded);
  }

  [[nodiscard]] int rank() const override { return channel_->rank(); }
  [[nodiscard]] int size() const override { return channel_->size(); }
  [[nodiscard]] bool one_host() const override { return place_.topology.hosts() == 1; }
  [[nodiscard]] Settings versions() const override { return {{"MPI", channel_->library().name()}}; }
  [[nodiscard]] Carrier carrier() const override { return {channel_->library().name()}; }
  [[nodiscard]] int local_rank() const override { return place_.local_rank(); }

  std::shared_ptr<Communicator> duplicate(const Poll& poll) override {
    return std::make_shared<MpiCommunicator>(channel(poll).duplicate(poll), place_);
  }

  void broadcast(std::string& message, const Poll& poll) override {
    channel(poll).broadcast(message, poll);
  }

  std::vector<std::string> all_gather(const std::string& message, const Poll& poll) override {
    return channel(poll).all_gather(message, poll);
  }

  std::unique_ptr<GradientSum> make_sum(const GradientOptions& options, const Poll& poll) override {
    check_ranks_agree(options, [&](const std::string& mine) { return all_gather(mine, poll); });
    check_gradient_options(options);
    if (options.reduce == Reduce::kFast) return make_fast(options, poll);
    return set_up_exact_sum(*this, options, place_, poll);
  }

  std::unique_ptr<Network> make_network() override {
    return std::make_unique<MpiNetwork>(channel_, nullptr);
  }

  void mark_broken() override {
    broken_ = true;
    channel_->library().mark_broken();
  }

 private:
  MpiChannel& channel(const Poll& poll) {
    if (!broken_) return *channel_;
    // The caller is likely to know the cause.
    if (poll) poll();
    throw Error(ErrorCode::kRankFailed, "a rank of this job has failed; start the job again");
  }

  std::unique_ptr<GradientSum> make_fast(const GradientOptions& options, const Poll& poll) {
    if (size() == 1) return make_fast_sum(options, place_, nullptr);
    // A blocking call may spin, and starve the very rank that it waits for.
    std::shared_ptr<void> right = place_.crowded ? nullptr : channel_->library().right_to_block();
    if (!first_objection(*this, right ? "" : "cannot block", poll).empty()) right = nullptr;
    return make_fast_sum(options, place_, std::make_unique<MpiNetwork>(channel_, std::move(right)));
  }

  const std::shared_ptr<MpiChannel> channel_;
  const Placement place_;
  std::atomic<bool> broken_ = false;
};

}  // namespace

std::string host_identity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code ignored;
  return fmt::format("{} {} {}", host_name(), boot,
                     std::filesystem::read_symlink("/proc/self/ns/net", ignored).string());
}

std::shared_ptr<Communicator> open_mpi_world(const MpiModule& module, const Launcher& launcher,
                                             const std::string& host, Duration timeout) {
  MpiLibrary& library = MpiLibrary::start(module, launcher.rank, timeout);
  MpiChannel world(library);
  // A larger world is fine: srun gives each part of a heterogeneous job its own size.
  if (world.size() < launcher.size.value_or(1) || world.size() <= launcher.rank) {
    throw make_error(ErrorCode::kUnsupported, "{} sees only {} of the ranks that {} started",
                     library.name(), world.size(), launcher.name);
  }

  const Poll in_time = [&, start = std::chrono::steady_clock::now()] {
    if (std::chrono::steady_clock::now() - start < timeout) return;
    library.mark_broken();
    throw make_error(ErrorCode::kTimeout,
                     "rank {} on {} has waited {} to hear from the others over MPI; check that all "
                     "ranks reach this point, and that MPI uses a network that joins all hosts",
                     world.rank(), host_name(), format_duration(timeout));
  };
  std::shared_ptr<MpiChannel> channel = world.duplicate(in_time);
  Placement place = find_placement(channel->rank(), host, [&](const std::string& mine) {
    return channel->all_gather(mine, in_time);
  });
  return std::make_shared<MpiCommunicator>(std::move(channel), std::move(place));
}

}  // namespace stepwell
