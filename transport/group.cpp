#include <stepwell/group.h>

#include "base/error.h"
#include "base/machine.h"
#include "base/text.h"
#include "device/gpu.h"
#include "transport/links.h"
#include "transport/meeting/start.h"
#include "transport/sum/sums.h"

namespace stepwell {
namespace {

class LoneCommunicator final : public Communicator {
 public:
  [[nodiscard]] int rank() const override { return 0; }
  [[nodiscard]] int size() const override { return 1; }
  [[nodiscard]] bool one_host() const override { return true; }
  [[nodiscard]] int local_rank() const override { return 0; }

  std::shared_ptr<Communicator> duplicate(const Poll& /*poll*/) override {
    return std::make_shared<LoneCommunicator>();
  }

  void broadcast(std::string& /*message*/, const Poll& /*poll*/) override {}

  std::vector<std::string> all_gather(const std::string& message, const Poll& /*poll*/) override {
    return {message};
  }

  std::unique_ptr<GradientSum> make_sum(const GradientOptions& options,
                                        const Poll& /*poll*/) override {
    check_gradient_options(options);
    const Placement alone;
    if (options.reduce == Reduce::kFast) return make_fast_sum(options, alone, nullptr);
    return make_exact_sum(options, alone, HostMemory::make_private(exact_sum_bytes(options, alone)),
                          nullptr);
  }

  std::unique_ptr<Network> make_network() override { return nullptr; }
};

class BroadcastCommunicator final : public Communicator {
 public:
  BroadcastCommunicator(int rank, int size, bool one_host,
                        std::shared_ptr<Group::Broadcast> broadcast)
      : rank_(rank), size_(size), one_host_(one_host), broadcast_(std::move(broadcast)) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }
  [[nodiscard]] bool one_host() const override { return one_host_ || size_ == 1; }

  [[nodiscard]] int local_rank() const override {
    if (one_host()) return rank_;
    const auto number = parse_integer(environment_variable("LOCAL_RANK").value_or(""));
    if (number && *number >= 0 && *number < size_) return static_cast<int>(*number);
    throw invalid(
        "rank {} cannot tell which GPU of {} is its own; set LOCAL_RANK, as torchrun does", rank_,
        host_name());
  }

  // A run broadcasts only while it is made and started, which ranks do in the same order.
  std::shared_ptr<Communicator> duplicate(const Poll& /*poll*/) override {
    return std::make_shared<BroadcastCommunicator>(*this);
  }

  void broadcast(std::string& message, const Poll& /*poll*/) override {
    if (size_ > 1) (*broadcast_)(message);
  }

  std::vector<std::string> all_gather(const std::string& /*message*/,
                                      const Poll& /*poll*/) override {
    throw only_broadcast("gather messages");
  }

  std::unique_ptr<GradientSum> make_sum(const GradientOptions& /*options*/,
                                        const Poll& /*poll*/) override {
    throw only_broadcast("sum gradients");
  }

  std::unique_ptr<Network> make_network() override { return nullptr; }

 private:
  static Error only_broadcast(std::string_view what) {
    return invalid(
        "a group made from a broadcast cannot {}; leave that to the framework that started the "
        "ranks, or start them with mpirun or srun",
        what);
  }

  int rank_;
  int size_;
  bool one_host_;
  std::shared_ptr<Group::Broadcast> broadcast_;  // one for all duplicates: it may hold state
};

void check_rank(int rank, int size) {
  if (rank < 0 || rank >= size) {
    throw invalid("there is no rank {} in a group of {}; ranks count from 0", rank, size);
  }
}

}  // namespace

Group::Group(std::shared_ptr<Communicator> communicator) : communicator_(std::move(communicator)) {
  STEPWELL_CHECK(communicator_ != nullptr);
}

Group Group::from_launcher(Duration timeout) { return launched_group(timeout, {}); }

Group Group::alone() { return Group(std::make_shared<LoneCommunicator>()); }

Group Group::from_broadcast(int rank, int size, bool one_host, Broadcast broadcast) {
  check_rank(rank, size);
  if (!broadcast) throw invalid("a group needs a function that broadcasts");
  return Group(std::make_shared<BroadcastCommunicator>(
      rank, size, one_host, std::make_shared<Broadcast>(std::move(broadcast))));
}

Group Group::from_exchange(int rank, int size, Exchange exchange) {
  check_rank(rank, size);
  if (!exchange) throw invalid("a group needs a function that exchanges bytes");
  if (size == 1) return alone();
  return Group(open_links(exchange_links(rank, size, std::move(exchange)), {}));
}

std::string Group::broadcast(std::string message, Duration timeout) const {
  communicator_->broadcast(message, [&, start = std::chrono::steady_clock::now()] {
    if (std::chrono::steady_clock::now() - start < timeout) return;
    communicator_->mark_broken();
    throw make_error(ErrorCode::kTimeout,
                     "rank {} ({}) has waited {} in a broadcast; check that all ranks reach it",
                     rank(), host_name(), format_duration(timeout));
  });
  return message;
}

int Group::local_rank() const { return communicator_->local_rank(); }
bool Group::one_host() const { return communicator_->one_host(); }
int Group::rank() const { return communicator_->rank(); }
int Group::size() const { return communicator_->size(); }

Device Group::gpu() const {
  const int gpus = count_gpus();
  // Each trial of a sweep is a rank 0, so those of one host take their turns by slot.
  const std::int64_t slot =
      parse_integer(environment_variable("STEPWELL_SLOT").value_or("")).value_or(0);
  const int first = static_cast<int>(std::max<std::int64_t>(slot, 0) % gpus);
  return Gpu({Device::Kind::kCuda, (first + communicator_->local_rank()) % gpus}).device();
}

}  // namespace stepwell
