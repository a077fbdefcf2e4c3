#pragma once

#include <fmt/core.h>

#include <ctime>

#include "base/error.h"
#include "base/overloaded.h"
#include "coordinator/master.h"
#include "transport/control/frame_decoder.h"

namespace stepwell {

template <typename Work>
double cpu_seconds_for(const Work& work) {
  const std::clock_t began = std::clock();
  work();
  return static_cast<double>(std::clock() - began) / CLOCKS_PER_SEC;
}

// The real master with scripted ranks. It covers decoding, deciding and encoding, but not sockets.
class SimulatedJob {
 public:
  struct Cost {
    double seconds = 0;
    std::uint64_t bytes = 0;  // to and from the master, without the pulses that go on in any case
    std::string to_writer{};  // the frame
  };

  explicit SimulatedJob(int ranks)
      : ranks_(ranks),
        master_({.ranks = ranks, .checkpoint = {.every_time = std::chrono::seconds(1)}}, now_) {
    constexpr int kRanksPerHost = 8;
    TrainingSetup setup;
    for (int rank = 0; rank < ranks; ++rank) {
      master_.joined(rank, fmt::format("node{}", rank / kRanksPerHost), now_);
      setup.writers.push_back(rank);
    }
    master_.begin_training(std::move(setup), now_);
  }

  [[nodiscard]] const Roster& roster() const { return master_.members().roster(); }

  // A save that is due by time, from the vote on its step to its verdict, with two pulses.
  // `written_by` gives a rank's ShardsWritten.
  template <typename Written>
  Cost save(const CheckpointId& id, const Written& written_by) {
    const std::int64_t number = published_ + 1;
    cost_ = {};
    pulse(id.step);
    cost_.bytes += from_all([&](int /*rank*/) { return to_master::Promise{id.step}; });
    cost_.bytes += from_all([&](int /*rank*/) { return to_master::SaveBegun{number, id}; });
    pulse(id.step + 1);
    const std::uint64_t reports = from_all([&](int rank) {
      to_master::ShardsWritten written = written_by(rank);
      written.number = number;
      return written;
    });
    cost_.bytes += reports;
    cost_.seconds += cpu_seconds_for(
        [&] { receive(writer_, encode(to_master::PublishResult{number, writer_, 1})); });
    STEPWELL_CHECK(published_ == number);
    return cost_;
  }

 private:
  // Returns their bytes.
  template <typename Message>
  std::uint64_t from_all(const Message& message_of) {
    std::vector<std::string> frames;
    frames.reserve(static_cast<std::size_t>(ranks_));
    std::uint64_t bytes = 0;
    for (int rank = 0; rank < ranks_; ++rank) {
      bytes += kFrameHeaderSize + frames.emplace_back(encode(message_of(rank))).size();
    }
    cost_.seconds += cpu_seconds_for([&] {
      int rank = 0;
      for (const std::string& frame : frames) receive(rank++, frame);
    });
    return bytes;
  }

  void pulse(std::int64_t step) {
    now_ += std::chrono::seconds(2);
    from_all([&](int /*rank*/) {
      return to_master::Beat{{.changes = static_cast<std::uint64_t>(step), .step = step}};
    });
    cost_.seconds += cpu_seconds_for([&] {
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
          cost_.to_writer = encode(send.message);
          cost_.bytes += kFrameHeaderSize + cost_.to_writer.size();
        },
        [&](const action::Broadcast& broadcast) {
          outboxes_.assign(static_cast<std::size_t>(ranks_), encode(broadcast.message));
          if (std::holds_alternative<to_rank::Pulse>(broadcast.message)) return;
          cost_.bytes += outboxes_.size() * (kFrameHeaderSize + outboxes_.front().size());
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
  Cost cost_;
};

}  // namespace stepwell
