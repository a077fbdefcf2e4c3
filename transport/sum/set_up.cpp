#include <sched.h>

#include <algorithm>

#include "base/error.h"
#include "base/logger.h"
#include "base/machine.h"
#include "transport/sum/sums.h"

namespace stepwell {
namespace {

// Far above real use, and low enough that no size computed from them overflows.
constexpr int kMaxLanes = 1 << 20;
constexpr std::size_t kMaxCount = std::size_t{1} << 40U;

// A character for each processor of the host: '1' if this process may run on it.
std::string allowed_processors() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return std::string(CPU_SETSIZE, '1');
  std::string marks;
  for (int i = 0; i < CPU_SETSIZE; ++i) marks += CPU_ISSET(i, &allowed) != 0 ? '1' : '0';
  return marks.substr(0, marks.rfind('1') + 1);
}

bool is_crowded(const std::vector<int>& ranks, const std::vector<std::string>& allowed) {
  std::string shared;
  for (const int rank : ranks) {
    shared.resize(std::max(shared.size(), allowed[rank].size()), '0');
    for (std::size_t i = 0; i < allowed[rank].size(); ++i) {
      shared[i] = std::max(shared[i], allowed[rank][i]);
    }
  }
  return std::ranges::count(shared, '1') < std::ssize(ranks);
}

// What `action` throws, in words, or else nothing.
template <typename Action>
std::string failure_of(const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    return fmt::format("on {}, {}", host_name(), error.what());
  }
  return {};
}

// Gives the ranks of each host that has several the same `memory`. Returns, on all ranks, why that
// failed anywhere.
std::string share(Communicator& group, const Placement& place, HostMemory& memory,
                  std::size_t bytes, const Poll& poll) {
  const std::vector<int>& neighbours = place.topology.neighbours(place.rank);
  const int first = neighbours.front();
  std::string failure;
  std::string ticket;
  if (place.rank == first && neighbours.size() > 1) {
    failure = failure_of([&] {
      memory = HostMemory::make_shared(bytes);
      ticket = memory.ticket();
    });
  }
  ticket = group.all_gather(ticket, poll)[first];
  if (place.rank != first && !ticket.empty()) {
    failure = failure_of([&] { memory = HostMemory::join(ticket, bytes); });
  }
  failure = first_objection(group, failure, poll);
  memory.stop_admitting();
  return failure;
}

}  // namespace

void check_gradient_options(const GradientOptions& options) {
  if (options.lanes < 1 || options.lanes > kMaxLanes) {
    throw invalid("the number of lanes is {}; it must be from 1 to {}", options.lanes, kMaxLanes);
  }
  if (options.count < 1 || options.count > kMaxCount) {
    throw invalid("a gradient of {} floats cannot be summed; use 1 to {}", options.count,
                  kMaxCount);
  }
}

void check_ranks_agree(const GradientOptions& options, const Gather& gather) {
  std::string mine = fmt::format("{} floats over {} lanes ({})", options.count, options.lanes,
                                 options.reduce == Reduce::kFast ? "fast" : "exact");
  if (options.device.is_gpu()) {
    mine += fmt::format(" as {} on a GPU by {}", dtype_name(options.dtype),
                        options.transport == GpuTransport::kNccl ? "NCCL" : "MPI");
  }
  const std::vector<std::string> all = gather(mine);
  const auto odd = std::ranges::find_if(all, [&](const auto& text) { return text != all[0]; });
  if (odd == all.end()) return;
  throw make_error(ErrorCode::kMismatch,
                   "rank {} sums {}, but rank 0 sums {}; give all ranks the same model and config",
                   odd - all.begin(), *odd, all[0]);
}

Carrier describe_sum(const Communicator& group, const GradientSum& sum,
                     const GradientOptions& options) {
  Carrier carrier = group.carrier();
  if (options.device.is_gpu() && options.transport == GpuTransport::kNccl) {
    carrier = {"NCCL"};
  } else if (sum.shares_memory()) {
    carrier.name = group.one_host()
                       ? "shared memory"
                       : fmt::format("shared memory, and between hosts through {}", carrier.name);
  }
  return {"gradients are summed through " + carrier.name, carrier.warning};
}

Placement find_placement(int rank, const std::string& host, const Gather& gather) {
  Placement place{Topology(gather(host)), rank};
  place.crowded = is_crowded(place.topology.neighbours(rank), gather(allowed_processors()));
  return place;
}

std::string first_objection(Communicator& group, const std::string& mine, const Poll& poll) {
  for (const std::string& objection : group.all_gather(mine, poll)) {
    if (!objection.empty()) return objection;
  }
  return {};
}

std::unique_ptr<GradientSum> set_up_exact_sum(Communicator& group, const GradientOptions& options,
                                              Placement place, const Poll& poll) {
  HostMemory memory;
  if (place.topology.hosts() < group.size()) {
    const std::string failure = share(group, place, memory, exact_sum_bytes(options, place), poll);
    if (!failure.empty()) place.topology = Topology::separate(group.size());
    if (!failure.empty() && place.rank == 0) {
      Logger().warn(
          "ranks of one host cannot share memory ({}), so all gradients go through {}: the result "
          "is the same, but slower",
          failure, group.versions().contains("MPI") ? "MPI" : "the network");
    }
  }
  if (place.topology.neighbours(place.rank).size() == 1) {
    memory = HostMemory::make_private(exact_sum_bytes(options, place));
  }
  auto network = place.topology.hosts() > 1 ? group.make_network() : nullptr;
  auto way_back = network && options.in_place ? network->duplicate(poll) : nullptr;
  return make_exact_sum(options, std::move(place), std::move(memory), std::move(network),
                        std::move(way_back));
}

}  // namespace stepwell
