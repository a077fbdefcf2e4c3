#include <algorithm>

#include "base/error.h"
#include "base/wire.h"
#include "transport/communicator.h"
#include "transport/mpi/world.h"
#include "transport/sum/sums.h"

namespace stepwell {
namespace {

using Transfers = std::vector<Group::Transfer>;
using SharedExchange = std::shared_ptr<Group::Exchange>;

Error no_fast_sum() {
  return {ErrorCode::kInvalid,
          "the fast sum needs MPI; use the exact one, or start the ranks with mpirun or srun"};
}

void add_transfer(Transfers& transfers, int peer, Bytes bytes) {
  if (bytes.empty()) return;
  transfers.push_back({peer, {const_cast<std::byte*>(bytes.data()), bytes.size()}});
}

// The caller's function cannot be polled, so a rank that is stuck in it is ended from outside.
class ExchangeNetwork final : public Network {
 public:
  explicit ExchangeNetwork(SharedExchange exchange) : exchange_(std::move(exchange)) {}

  void send(std::span<const float> values, int to) override {
    add_transfer(sends_, to, std::as_bytes(values));
  }

  void receive(std::span<float> values, int from) override {
    add_transfer(receives_, from, std::as_bytes(values));
  }

  void wait(const Poll& poll) override {
    if (poll) poll();
    unfinished_ = true;
    (*exchange_)(std::exchange(sends_, {}), std::exchange(receives_, {}));
    unfinished_ = false;
  }

  void progress() override {}

  void all_reduce(std::span<float> /*values*/, const Poll& /*poll*/) override {
    throw no_fast_sum();
  }

  void abandon(std::shared_ptr<void> memory) noexcept override {
    static std::vector<std::shared_ptr<void>> kept;
    if (unfinished_) kept.push_back(std::move(memory));
  }

 private:
  SharedExchange exchange_;
  Transfers sends_;
  Transfers receives_;
  bool unfinished_ = false;
};

class ExchangeCommunicator final : public Communicator {
 public:
  ExchangeCommunicator(int rank, int size, SharedExchange exchange)
      : rank_(rank), size_(size), exchange_(std::move(exchange)) {
    place_ = find_placement(rank, host_identity(),
                            [&](const std::string& mine) { return gather_all(mine); });
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }
  [[nodiscard]] bool one_host() const override { return place_.topology.hosts() == 1; }
  [[nodiscard]] int local_rank() const override { return place_.local_rank(); }

  // Every exchange is over before the next begins, so the traffic of several runs cannot mix.
  std::shared_ptr<Communicator> duplicate(const Poll& /*poll*/) override {
    return std::make_shared<ExchangeCommunicator>(*this);
  }

  void broadcast(std::string& message, const Poll& /*poll*/) override {
    spread_from_first(message);
  }

  std::vector<std::string> all_gather(const std::string& message, const Poll& /*poll*/) override {
    return gather_all(message);
  }

  std::unique_ptr<GradientSum> make_sum(const GradientOptions& options, const Poll& poll) override {
    check_gradient_options(options);
    if (options.reduce == Reduce::kFast) throw no_fast_sum();
    return set_up_exact_sum(*this, options, place_, poll);
  }

  std::unique_ptr<Network> make_network() override {
    return std::make_unique<ExchangeNetwork>(exchange_);
  }

 private:
  void send_text(const std::string& text, int peer) const {
    const std::uint64_t size = text.size();
    for (const Bytes part : {Bytes(std::as_bytes(std::span(&size, 1))), bytes_of(text)}) {
      Transfers sends;
      add_transfer(sends, peer, part);
      if (!sends.empty()) (*exchange_)(sends, {});
    }
  }

  [[nodiscard]] std::string receive_text(int peer) const {
    std::uint64_t size = 0;
    (*exchange_)({}, {{peer, std::as_writable_bytes(std::span(&size, 1))}});
    std::string text(size, '\0');
    if (size > 0) (*exchange_)({}, {{peer, std::as_writable_bytes(std::span(text))}});
    return text;
  }

  // The ranks that have it double in each round.
  void spread_from_first(std::string& message) const {
    for (int have = 1; have < size_; have *= 2) {
      if (rank_ < have && rank_ + have < size_) send_text(message, rank_ + have);
      if (rank_ >= have && rank_ < 2 * have) message = receive_text(rank_ - have);
    }
  }

  [[nodiscard]] static std::vector<std::string> unpack(const std::string& packed, int count) {
    auto texts = wire::decode<std::vector<std::string>>(packed);
    if (!texts || std::ssize(*texts) != count) {
      throw Error(ErrorCode::kMismatch,
                  "the ranks are out of step; all of them must make the same runs in one order");
    }
    return std::move(*texts);
  }

  // Up a tree, so that no rank needs a connection to all the others.
  [[nodiscard]] std::vector<std::string> gather_all(const std::string& mine) const {
    std::vector<std::string> held{mine};
    int span = 1;
    for (; span < size_ && rank_ % (2 * span) == 0; span *= 2) {
      const int peer = rank_ + span;
      if (peer >= size_) continue;
      std::ranges::move(unpack(receive_text(peer), std::min(span, size_ - peer)),
                        std::back_inserter(held));
    }
    std::string packed = wire::encode(held);
    if (rank_ != 0) send_text(packed, rank_ - span);
    spread_from_first(packed);
    return unpack(packed, size_);
  }

  int rank_;
  int size_;
  SharedExchange exchange_;
  Placement place_;
};

}  // namespace

std::shared_ptr<Communicator> open_exchange(int rank, int size, Group::Exchange exchange) {
  return std::make_shared<ExchangeCommunicator>(
      rank, size, std::make_shared<Group::Exchange>(std::move(exchange)));
}

}  // namespace stepwell
