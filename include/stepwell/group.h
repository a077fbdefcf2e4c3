#pragma once

#include <stepwell/tensor.h>
#include <stepwell/text.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace stepwell {

class Communicator;

// The ranks of a job. Copies refer to the same ranks, and one group can serve many runs.
class Group {
 public:
  // Replaces `message` on every rank with rank 0's. It is called while a run is made, to tell the
  // other ranks how to reach rank 0.
  using Broadcast = std::function<void(std::string& message)>;

  struct Transfer {
    int peer = 0;
    std::span<std::byte> bytes;  // never empty
  };

  // Starts all of these, and returns once they are done. Between two ranks they match in order.
  using Exchange = std::function<void(const std::vector<Transfer>& sends,
                                      const std::vector<Transfer>& receives)>;

  // The ranks that a launcher started, joined by MPI or else by stepwell's own links; or this
  // process alone if none started it. A failure to meet is an error, never a group of one.
  [[nodiscard]] static Group from_launcher(Duration timeout = std::chrono::minutes(10));

  [[nodiscard]] static Group alone();

  // Ranks that something else started. They can save and restore, but not sum gradients.
  [[nodiscard]] static Group from_broadcast(int rank, int size, bool one_host, Broadcast broadcast);

  // The same for ranks that can exchange bytes, which gives them the exact sum too. All ranks call
  // it together, and use their runs from one thread.
  [[nodiscard]] static Group from_exchange(int rank, int size, Exchange exchange);

  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;
  [[nodiscard]] int local_rank() const;  // among the ranks of its host
  [[nodiscard]] bool one_host() const;

  // Rank 0's `message`, for setting up another library. All ranks call it together.
  [[nodiscard]] std::string broadcast(std::string message,
                                      Duration timeout = std::chrono::minutes(10)) const;

  // This rank's GPU: the ranks of a host take the visible ones in turn. Throws kInvalid, saying
  // why, if there is none that stepwell can use.
  [[nodiscard]] Device gpu() const;

  // For stepwell's own use.
  explicit Group(std::shared_ptr<Communicator> communicator);
  [[nodiscard]] Communicator& communicator() const { return *communicator_; }

 private:
  std::shared_ptr<Communicator> communicator_;
};

}  // namespace stepwell
