#pragma once

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "transport/communicator.h"
#include "transport/mpi/library.h"

namespace stepwell {

// One MPI communicator and the requests under way on it. For one thread at a time.
// Once a wait has been given up, the ranks are out of step, and all further use throws.
class MpiChannel {
 public:
  // MPI_COMM_WORLD, which the program may use too: it is only for `duplicate`.
  explicit MpiChannel(MpiLibrary& library);
  ~MpiChannel();
  MpiChannel(const MpiChannel&) = delete;
  MpiChannel& operator=(const MpiChannel&) = delete;

  [[nodiscard]] MpiLibrary& library() const { return library_; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  void set_crowded(bool crowded) { crowded_ = crowded; }

  [[nodiscard]] std::shared_ptr<MpiChannel> duplicate(const Poll& poll);
  void broadcast(std::string& message, const Poll& poll);
  [[nodiscard]] std::vector<std::string> all_gather(const std::string& message, const Poll& poll);

  // Runs `action(api, comm)`.
  template <typename Action>
  void call(const char* what, const Action& action) {
    library_.call(what, [&](const MpiApi& api) { return action(api, comm_); });
  }

  // Runs `action(api, comm, request)`, and adds the request to those that `wait` waits for.
  template <typename Action>
  void start(const char* what, const Action& action) {
    check_in_step();
    MpiHandle request{};
    library_.call(what, [&](const MpiApi& api) { return action(api, comm_, &request); });
    pending_.push_back({request, what});
    ++started_;
  }

  void wait(const Poll& poll);

  // Moves what can be moved without waiting. Requests count as finished in the order of starting.
  // Returns whether any has.
  bool progress();
  [[nodiscard]] std::size_t started() const { return started_; }
  [[nodiscard]] std::size_t finished() const { return started_ - pending_.size(); }

  // Keeps `memory` for good if a request is unfinished.
  void abandon(std::shared_ptr<void> memory) noexcept;

 private:
  struct Request {
    MpiHandle handle;
    const char* what;
  };

  void check_in_step() const;
  [[nodiscard]] bool is_done(Request& request);
  void wait_for(Request& request, const Poll& poll);
  void wait_holding(std::shared_ptr<void> memory, const Poll& poll);
  [[nodiscard]] std::string broadcast_bytes(std::string bytes, const Poll& poll);
  [[nodiscard]] std::string gather_padded(const std::string& bytes, std::size_t size_each,
                                          const Poll& poll);

  MpiLibrary& library_;
  MpiHandle comm_{};
  bool owned_ = false;
  int rank_ = 0;
  int size_ = 0;
  bool crowded_ = true;
  std::deque<Request> pending_;
  std::size_t started_ = 0;
  bool given_up_ = false;
};

}  // namespace stepwell
