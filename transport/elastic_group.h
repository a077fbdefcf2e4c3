#pragma once

#include <stepwell/error.h>

#include <atomic>

#include "transport/communicator.h"

namespace stepwell {

// What a program has of the ranks of an elastic job: its place among them, which changes. The
// collectives belong to each generation, and here they throw kInvalid.
class ElasticGroup final : public Communicator {
 public:
  // Null unless `stepwell launch` has started this process as a member of an elastic job.
  [[nodiscard]] static std::shared_ptr<ElasticGroup> of_this_process();

  ElasticGroup(std::int64_t member, int rank, int size, int local_rank)
      : member_(member), rank_(rank), size_(size), local_rank_(local_rank) {}

  [[nodiscard]] std::int64_t member() const { return member_; }

  // Throws kInvalid the second time: a replacement could not tell which run the others are in.
  void take_for_run();

  void move_to(int rank, int size, bool one_host) {
    rank_ = rank;
    size_ = size;
    one_host_ = one_host;
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }
  [[nodiscard]] bool one_host() const override { return one_host_; }
  [[nodiscard]] int local_rank() const override { return local_rank_; }

  std::shared_ptr<Communicator> duplicate(const Poll& /*poll*/) override { throw refusal(); }
  void broadcast(std::string& /*message*/, const Poll& /*poll*/) override { throw refusal(); }
  std::vector<std::string> all_gather(const std::string& /*message*/,
                                      const Poll& /*poll*/) override {
    throw refusal();
  }
  std::unique_ptr<GradientSum> make_sum(const GradientOptions& /*options*/,
                                        const Poll& /*poll*/) override {
    throw refusal();
  }
  std::unique_ptr<Network> make_network() override;

  // For a program that has collectives of its own, by `what`.
  [[nodiscard]] static Error refusal(std::string_view what = "a broadcast");

 private:
  std::int64_t member_;
  std::atomic<int> rank_;
  std::atomic<int> size_;
  std::atomic<bool> one_host_ = false;
  int local_rank_;
  std::atomic<bool> taken_ = false;
};

}  // namespace stepwell
