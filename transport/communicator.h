#pragma once

#include <stepwell/group.h>
#include <stepwell/run_options.h>

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace stepwell {

class Network;

// Called again and again while a collective waits; it throws to give up. It is cheap.
using Poll = std::function<void()>;

// Every rank gives a message, and gets those of all ranks.
using Gather = std::function<std::vector<std::string>(const std::string& message)>;

// Rank r computes the lanes from split[r] up to split[r + 1]; that may be none.
using LaneSplit = std::vector<int>;

// In elements.
struct Slice {
  std::size_t begin = 0;
  std::size_t size = 0;
};

// What moves a group's bytes between hosts, in words.
struct Carrier {
  std::string name;
  std::string warning{};  // of a faster network that it leaves unused
};

// A sum that can stop halfway, when each rank has its own slices of the result and may change them.
class SlicedSum {
 public:
  // The same at every step, ascending and none empty. Those of all ranks tile the gradient.
  [[nodiscard]] virtual const std::vector<Slice>& own_slices() const = 0;

  // These two take the place of `finish`. Between them, only the own slices may be touched.
  [[nodiscard]] virtual std::span<float> finish_own_slices(const Poll& poll) = 0;
  virtual void gather_slices(const Poll& poll) = 0;

 protected:
  ~SlicedSum() = default;
};

// A sum with GradientOptions::in_place. Each rank gets a result of its own, which it may change.
class InPlaceSum {
 public:
  // Memory that one rank has and all are to have. It passes through the result, from `begin` on.
  struct Piece {
    int owner = 0;
    std::size_t begin = 0;
    std::span<std::byte> bytes;
  };

  // Whether `ready` would send any of the lane in hand.
  [[nodiscard]] virtual bool sends_early() const = 0;

  // The result stays mapped for as long as this is held.
  [[nodiscard]] virtual std::shared_ptr<void> memory() const = 0;

  // A collective, between steps. All ranks pass pieces with the same owners, places and sizes.
  virtual void spread(std::span<const Piece> pieces, const Poll& poll) = 0;

 protected:
  ~InPlaceSum() = default;
};

// Sums one gradient a step over all lanes of all ranks. After a throw it can only be destroyed,
// which never waits for another rank.
class GradientSum {
 public:
  virtual ~GradientSum() = default;

  // Before a step with another split: takes the memory for it, or says why it cannot be had.
  [[nodiscard]] virtual std::string make_room(const LaneSplit& /*split*/) { return {}; }

  // All ranks pass the same split; it may differ from step to step.
  virtual void begin_step(const LaneSplit& split, const Poll& poll) = 0;

  // Takes in the lane handed out before, and hands out this rank's next one.
  [[nodiscard]] virtual std::optional<Lane> next_lane() = 0;

  // The lane in hand will not touch its values from `from` on again.
  virtual void ready(std::size_t /*from*/) {}

  // Once `next_lane` has returned nothing. The result is valid until the next `begin_step`.
  [[nodiscard]] virtual std::span<const float> finish(const Poll& poll) = 0;

  // Null unless this sum can stop halfway and has several ranks.
  [[nodiscard]] virtual SlicedSum* sliced() { return nullptr; }

  [[nodiscard]] virtual InPlaceSum* in_place() { return nullptr; }
  // Whether the ranks of a host sum through memory, and not by messages.
  [[nodiscard]] virtual bool shares_memory() const { return false; }

  // The job has failed: ends whatever would otherwise wait for the other ranks in the background.
  virtual void abandon() noexcept {}
};

// The data plane of a job's ranks. All ranks make the same calls in the same order.
class Communicator {
 public:
  virtual ~Communicator() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;
  [[nodiscard]] virtual bool one_host() const = 0;

  // This rank's number among those of its host.
  [[nodiscard]] virtual int local_rank() const = 0;

  // For the handshake, such as {"MPI", "Open MPI v4.1.4"}.
  [[nodiscard]] virtual Settings versions() const { return {}; }

  [[nodiscard]] virtual Carrier carrier() const { return {"the program's own exchange"}; }

  // The same ranks with traffic of their own, so that runs side by side cannot mix.
  [[nodiscard]] virtual std::shared_ptr<Communicator> duplicate(const Poll& poll) = 0;

  // Replaces `message` with rank 0's.
  virtual void broadcast(std::string& message, const Poll& poll) = 0;

  // These two throw kInvalid for a group that has only a broadcast.
  [[nodiscard]] virtual std::vector<std::string> all_gather(const std::string& message,
                                                            const Poll& poll) = 0;
  [[nodiscard]] virtual std::unique_ptr<GradientSum> make_sum(const GradientOptions& options,
                                                              const Poll& poll) = 0;

  // Transfers between all ranks. Null for a group that is alone or has only a broadcast.
  [[nodiscard]] virtual std::unique_ptr<Network> make_network() = 0;

  // Some rank is gone or stuck, so nothing may wait for the others again, at exit either.
  virtual void mark_broken() {}
};

// For the log, such as "gradients are summed through shared memory". The warning is for this sum.
[[nodiscard]] Carrier describe_sum(const Communicator& group, const GradientSum& sum,
                                   const GradientOptions& options);

}  // namespace stepwell
