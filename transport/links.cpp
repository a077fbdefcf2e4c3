#include "transport/links.h"

#include <algorithm>

#include "base/error.h"
#include "base/wire.h"
#include "transport/mpi/world.h"
#include "transport/sum/sums.h"

namespace stepwell {

STEPWELL_WIRE_FIELDS(Carrier, it.name, it.warning)

namespace {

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
  ExchangeLinks(int own_rank, int ranks, Group::Exchange exchange)
      : Links(own_rank, ranks), exchange_(std::move(exchange)) {}

  void send(Bytes bytes, int to) override {
    if (!bytes.empty())
      sends_.push_back({to, {const_cast<std::byte*>(bytes.data()), bytes.size()}});
  }

  void receive(MutableBytes bytes, int from) override {
    if (!bytes.empty()) receives_.push_back({from, bytes});
  }

  void wait(const Poll& /*poll*/) override {
    const auto sends = std::exchange(sends_, {});
    const auto receives = std::exchange(receives_, {});
    if (sends.empty() && receives.empty()) return;
    unfinished_ = true;
    exchange_(sends, receives);
    unfinished_ = false;
  }

  void abandon(std::shared_ptr<void> memory) noexcept override {
    static std::vector<std::shared_ptr<void>> kept;
    if (unfinished_) kept.push_back(std::move(memory));
    sends_.clear();
    receives_.clear();
  }

 private:
  Group::Exchange exchange_;
  std::vector<Group::Transfer> sends_;
  std::vector<Group::Transfer> receives_;
  bool unfinished_ = false;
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
  bool progress() override {
    links_->progress();
    return false;
  }
  std::unique_ptr<Network> duplicate(const Poll& /*poll*/) override {
    const std::shared_ptr<Links> other = links_->duplicate_anyway();
    return other ? std::make_unique<LinkedNetwork>(other) : nullptr;
  }
  [[nodiscard]] bool has_received(std::span<const float> room, int from) const override {
    return links_->has_received(std::as_bytes(room), from);
  }

  // Round a ring twice: first each part collects its sum, and then the sums are passed on.
  void all_reduce(std::span<float> values, const Poll& poll) override {
    const int size = links_->size;
    const int rank = links_->rank;
    const auto part = [&](int number) {
      const std::size_t index = (number + (2 * size)) % size;
      const std::size_t begin = values.size() * index / size;
      return values.subspan(begin, (values.size() * (index + 1) / size) - begin);
    };
    arrived_->resize((values.size() / size) + 1);
    for (int round = 0; round < 2 * (size - 1); ++round) {
      const bool collecting = round < size - 1;
      const std::span<float> next = part(rank - round - 1);
      send(part(rank - round), (rank + 1) % size);
      receive(collecting ? std::span(*arrived_).first(next.size()) : next,
              (rank + size - 1) % size);
      wait(poll);
      if (collecting) std::ranges::transform(next, *arrived_, next.begin(), std::plus());
    }
  }

  void abandon(std::shared_ptr<void> memory) noexcept override {
    links_->abandon(std::move(memory));
    links_->abandon(arrived_);
  }

 private:
  std::shared_ptr<Links> links_;
  std::shared_ptr<std::vector<float>> arrived_ = std::make_shared<std::vector<float>>();
};

class LinkedCommunicator final : public Communicator {
 public:
  LinkedCommunicator(std::shared_ptr<Links> links, const std::string& host, const Poll& poll)
      : links_(std::move(links)),
        place_(find_placement(
            links_->rank, host,
            [&](const std::string& mine) { return links_->all_gather(mine, poll); })),
        carrier_(links_->carrier()) {
    if (one_host()) return;
    // Only some ranks have links to other hosts so far. The one that has most to say speaks.
    for (const std::string& text : links_->all_gather(wire::encode(carrier_), poll)) {
      Carrier other = wire::decode<Carrier>(text).value_or(carrier_);
      if (std::pair(other.warning.size(), other.name.size()) >
          std::pair(carrier_.warning.size(), carrier_.name.size())) {
        carrier_ = std::move(other);
      }
    }
  }

  [[nodiscard]] int rank() const override { return links_->rank; }
  [[nodiscard]] int size() const override { return links_->size; }
  [[nodiscard]] bool one_host() const override { return place_.topology.hosts() == 1; }
  [[nodiscard]] int local_rank() const override { return place_.local_rank(); }

  [[nodiscard]] Carrier carrier() const override { return carrier_; }

  // On shared links, every collective is over before the next begins, so runs cannot mix either.
  std::shared_ptr<Communicator> duplicate(const Poll& /*poll*/) override {
    auto copy = std::make_shared<LinkedCommunicator>(*this);
    if (auto own = links_->duplicate()) copy->links_ = std::move(own);
    return copy;
  }

  void broadcast(std::string& message, const Poll& poll) override {
    links_->broadcast(message, poll);
  }

  std::vector<std::string> all_gather(const std::string& message, const Poll& poll) override {
    return links_->all_gather(message, poll);
  }

  std::unique_ptr<GradientSum> make_sum(const GradientOptions& options, const Poll& poll) override {
    check_ranks_agree(options, [&](const std::string& mine) { return all_gather(mine, poll); });
    check_gradient_options(options);
    if (options.reduce == Reduce::kFast) return make_fast_sum(options, place_, make_network());
    return set_up_exact_sum(*this, options, place_, poll);
  }

  std::unique_ptr<Network> make_network() override {
    return size() > 1 ? std::make_unique<LinkedNetwork>(links_) : nullptr;
  }

  void mark_broken() override { *links_->job_failed = true; }

 private:
  std::shared_ptr<Links> links_;
  Placement place_;
  Carrier carrier_;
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

std::shared_ptr<Communicator> open_links(std::shared_ptr<Links> links, const Poll& poll,
                                         const std::string& host) {
  return std::make_shared<LinkedCommunicator>(std::move(links),
                                              host.empty() ? host_identity() : host, poll);
}

std::shared_ptr<Links> exchange_links(int rank, int size, Group::Exchange exchange) {
  return std::make_shared<ExchangeLinks>(rank, size, std::move(exchange));
}

}  // namespace stepwell
