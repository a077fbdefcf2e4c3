#include "transport/links.h"

#include <algorithm>

#include "base/error.h"
#include "base/wire.h"
#include "transport/mpi/world.h"
#include "transport/sum/sums.h"

namespace stepwell {
namespace {

Error no_fast_sum() {
  return {ErrorCode::kInvalid,
          "the fast sum needs MPI; use the exact one, or start the ranks with mpirun or srun"};
}

std::vector<std::string> unpack_texts(const std::string& packed, int count) {
  auto texts = wire::decode<std::vector<std::string>>(packed);
  if (!texts || std::ssize(*texts) != count) {
    throw Error(ErrorCode::kMismatch,
                "the ranks are out of step; all of them must make the same runs in one order");
  }
  return std::move(*texts);
}

// The caller's function cannot be polled, so a rank that is stuck in it is ended from outside.
class ExchangeLinks final : public Links {
 public:
  ExchangeLinks(int own_rank, int ranks, Group::Exchange exchange,
                std::optional<EarlyExchange> early)
      : Links(own_rank, ranks), exchange_(std::move(exchange)), early_(std::move(early)) {}

  void send(Bytes bytes, int to) override {
    if (!bytes.empty())
      sends_.push_back({to, {const_cast<std::byte*>(bytes.data()), bytes.size()}});
  }

  void receive(MutableBytes bytes, int from) override {
    if (!bytes.empty()) receives_.push_back({from, bytes});
  }

  void wait(const Poll& /*poll*/) override {
    if (sends_.empty() && receives_.empty() && !unfinished_) return;
    hand_to(exchange_);
    unfinished_ = false;
  }

  void progress() override {
    if (early_ && !(sends_.empty() && receives_.empty())) hand_to(early_->start);
  }

  [[nodiscard]] bool has_received(Bytes room, int /*from*/) const override {
    return early_ && early_->has_received(room);
  }

  void abandon(std::shared_ptr<void> memory) noexcept override {
    static std::vector<std::shared_ptr<void>> kept;
    if (unfinished_) kept.push_back(std::move(memory));
    given_up_ = unfinished_;
    sends_.clear();
    receives_.clear();
  }

 private:
  void hand_to(const Group::Exchange& function) {
    if (given_up_) {
      throw Error(ErrorCode::kRankFailed,
                  "an earlier sum was given up, so the ranks are out of step; start the job again");
    }
    unfinished_ = true;
    function(std::exchange(sends_, {}), std::exchange(receives_, {}));
  }

  Group::Exchange exchange_;
  std::optional<EarlyExchange> early_;
  std::vector<Group::Transfer> sends_;
  std::vector<Group::Transfer> receives_;
  bool unfinished_ = false;
  bool given_up_ = false;
};

class LinkedNetwork final : public Network {
 public:
  explicit LinkedNetwork(std::shared_ptr<Links> links) : links_(std::move(links)) {}

  void send(std::span<const float> values, int to) override {
    links_->send(std::as_bytes(values), to);
  }
  void receive(std::span<float> values, int from) override {
    links_->receive(std::as_writable_bytes(values), from);
  }
  void wait(const Poll& poll) override {
    if (poll) poll();
    links_->wait(poll);
  }
  void progress() override { links_->progress(); }
  [[nodiscard]] bool has_received(std::span<const float> room, int from) const override {
    return links_->has_received(std::as_bytes(room), from);
  }
  void all_reduce(std::span<float> /*values*/, const Poll& /*poll*/) override {
    throw no_fast_sum();
  }
  void abandon(std::shared_ptr<void> memory) noexcept override {
    links_->abandon(std::move(memory));
  }

 private:
  std::shared_ptr<Links> links_;
};

class LinkedCommunicator final : public Communicator {
 public:
  LinkedCommunicator(std::shared_ptr<Links> links, const Poll& poll)
      : links_(std::move(links)),
        place_(find_placement(links_->rank, host_identity(), [&](const std::string& mine) {
          return links_->all_gather(mine, poll);
        })) {}

  [[nodiscard]] int rank() const override { return links_->rank; }
  [[nodiscard]] int size() const override { return links_->size; }
  [[nodiscard]] bool one_host() const override { return place_.topology.hosts() == 1; }
  [[nodiscard]] int local_rank() const override { return place_.local_rank(); }

  // Every collective is over before the next begins, so the traffic of several runs cannot mix.
  std::shared_ptr<Communicator> duplicate(const Poll& /*poll*/) override {
    return std::make_shared<LinkedCommunicator>(*this);
  }

  void broadcast(std::string& message, const Poll& poll) override {
    links_->broadcast(message, poll);
  }

  std::vector<std::string> all_gather(const std::string& message, const Poll& poll) override {
    return links_->all_gather(message, poll);
  }

  std::unique_ptr<GradientSum> make_sum(const GradientOptions& options, const Poll& poll) override {
    check_gradient_options(options);
    if (options.reduce == Reduce::kFast) throw no_fast_sum();
    return set_up_exact_sum(*this, options, place_, poll);
  }

  std::unique_ptr<Network> make_network() override {
    return size() > 1 ? std::make_unique<LinkedNetwork>(links_) : nullptr;
  }

 private:
  std::shared_ptr<Links> links_;
  Placement place_;
};

}  // namespace

void Links::send_text(const std::string& text, int to, const Poll& poll) {
  const std::uint64_t length = text.size();
  for (const Bytes part : {Bytes(std::as_bytes(std::span(&length, 1))), bytes_of(text)}) {
    send(part, to);
    wait(poll);
  }
}

std::string Links::receive_text(int from, const Poll& poll) {
  std::uint64_t length = 0;
  receive(std::as_writable_bytes(std::span(&length, 1)), from);
  wait(poll);
  std::string text(length, '\0');
  receive(std::as_writable_bytes(std::span(text)), from);
  wait(poll);
  return text;
}

// The ranks that have it double in each round.
void Links::broadcast(std::string& message, const Poll& poll) {
  for (int have = 1; have < size; have *= 2) {
    if (rank < have && rank + have < size) send_text(message, rank + have, poll);
    if (rank >= have && rank < 2 * have) message = receive_text(rank - have, poll);
  }
}

// Up a tree, so that no rank needs a connection to all the others.
std::vector<std::string> Links::all_gather(const std::string& mine, const Poll& poll) {
  std::vector<std::string> held{mine};
  int span = 1;
  for (; span < size && rank % (2 * span) == 0; span *= 2) {
    const int peer = rank + span;
    if (peer >= size) continue;
    std::ranges::move(unpack_texts(receive_text(peer, poll), std::min(span, size - peer)),
                      std::back_inserter(held));
  }
  std::string packed = wire::encode(held);
  if (rank != 0) send_text(packed, rank - span, poll);
  broadcast(packed, poll);
  return unpack_texts(packed, size);
}

// In each round, a rank hears of twice as many others.
std::uint8_t Links::meet(std::uint8_t flags, const Poll& poll) {
  for (int distance = 1; distance < size; distance *= 2) {
    std::uint8_t theirs = 0;
    send(std::as_bytes(std::span(&flags, 1)), (rank + distance) % size);
    receive(std::as_writable_bytes(std::span(&theirs, 1)), (rank + size - distance) % size);
    wait(poll);
    flags |= theirs;
  }
  return flags;
}

std::shared_ptr<Communicator> open_links(std::shared_ptr<Links> links, const Poll& poll) {
  return std::make_shared<LinkedCommunicator>(std::move(links), poll);
}

std::shared_ptr<Links> exchange_links(int rank, int size, Group::Exchange exchange,
                                      std::optional<EarlyExchange> early) {
  return std::make_shared<ExchangeLinks>(rank, size, std::move(exchange), std::move(early));
}

}  // namespace stepwell
