#include <nccl.h>

#include <cstring>
#include <random>

#include "tests/gpu/stand_in/machine.h"
#include "tests/gpu/stand_in/messages.h"

namespace stand_in {
namespace {

using Transfers = std::vector<Post::Transfer>;

struct Comm {
  Post post;
  int rank;
  int ranks;
  int gpu;
  Work in_progress{};  // each look at the communicator's state advances it
  ncclResult_t error = ncclSuccess;
  bool finalized = false;
  bool closed = false;
};

struct OpenGroup {
  int depth = 0;
  Comm* comm = nullptr;
  cudaStream_t stream = nullptr;
  Transfers transfers;
};
thread_local OpenGroup group;

// Never freed, so that a use after the end is noticed.
Comm& comm_of(ncclComm_t handle) {
  static auto* const kept = new std::set<ncclComm_t>;
  kept->insert(handle);
  auto* const comm = reinterpret_cast<Comm*>(handle);
  if (comm == nullptr || comm->closed) misuse("a communicator that does not exist");
  return *comm;
}

Comm& idle_comm(ncclComm_t handle) {
  Comm& comm = comm_of(handle);
  if (comm.in_progress) misuse("a call while the one before is still in progress");
  if (comm.finalized || comm.error != ncclSuccess) misuse("a communicator that has ended");
  if (comm.gpu != current_gpu()) misuse("a communicator of another GPU");
  return comm;
}

std::size_t size_of(ncclDataType_t type) { return type == ncclFloat32 ? 4 : 2; }

std::string label_of(const char* call, std::size_t count, ncclDataType_t type) {
  return call + ("(" + std::to_string(count) + " of type " + std::to_string(type) + ")");
}

std::function<std::string()> content_of(const void* address, std::size_t size) {
  return [size, source = machine().resolve_bytes(address, size)] {
    return std::string(reinterpret_cast<const char*>(source), size);
  };
}

// Every rank sends `content` to all, itself too.
Work all_to_all(Comm& comm, const std::string& label, const std::function<std::string()>& content,
                std::function<void(const std::vector<std::string>&)> finish) {
  const auto all = std::make_shared<std::vector<std::string>>(comm.ranks);
  Transfers transfers;
  for (int peer = 0; peer < comm.ranks; ++peer) {
    if (peer == comm.rank) continue;
    transfers.push_back(comm.post.send(peer, label, content));
    transfers.push_back(
        comm.post.receive(peer, label, [all, peer](const auto& bytes) { (*all)[peer] = bytes; }));
  }
  return [all, content, rank = comm.rank, exchange = together(std::move(transfers)),
          finish = std::move(finish)] {
    if (!exchange()) return false;
    (*all)[rank] = content();
    finish(*all);
    return true;
  };
}

// The work reaches its stream only at the second look at the communicator.
ncclResult_t issue(Comm& comm, cudaStream_t handle, Work work) {
  const bool broken = machine().fails("network");
  if (machine().fails("silence") || broken) {
    work = [&comm, broken] {
      if (broken) comm.error = ncclRemoteError;
      return false;
    };
  }
  comm.in_progress = [&comm, stream = machine().stream(handle), work, looks = 0]() mutable {
    if (++looks < 2) return false;
    stream->work.emplace_back([&comm, work] { return comm.closed || work(); });
    // Work that is always late would hide a missing wait for what it reads.
    if (comm.rank % 2 == 1) stream->run();
    return true;
  };
  return ncclInProgress;
}

ncclResult_t add_transfer(Comm& comm, cudaStream_t stream, Post::Transfer transfer) {
  if (group.depth == 0) return issue(comm, stream, std::move(transfer));
  if (group.comm != nullptr && (group.comm != &comm || group.stream != stream)) {
    misuse("a group of several communicators or streams");
  }
  group.comm = &comm;
  group.stream = stream;
  group.transfers.push_back(std::move(transfer));
  return ncclSuccess;
}

// In another order than the lane tree's, and rounded after each addition.
template <typename Value>
void add_up(const std::vector<std::string>& all, std::byte* result, std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) {
    Value sum = 0.0F;
    for (auto part = all.rbegin(); part != all.rend(); ++part) {
      sum = static_cast<float>(sum) +
            static_cast<float>(reinterpret_cast<const Value*>(part->data())[i]);
    }
    reinterpret_cast<Value*>(result)[i] = sum;
  }
}

// As CUDA's handlers would, the exit then waits too.
[[noreturn]] void wait_for_ever() {
  constexpr auto kSleep = [] {
    while (true) std::this_thread::sleep_for(std::chrono::hours(1));
  };
  std::atexit(kSleep);
  kSleep();
  std::abort();
}

ncclResult_t close(Comm& comm) {
  comm.closed = true;
  comm.in_progress = nullptr;
  --machine().other_objects;
  return ncclSuccess;
}

}  // namespace
}  // namespace stand_in

using namespace stand_in;

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  *version = static_cast<int>(setting("STAND_IN_NCCL", NCCL_VERSION_CODE));
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "a network error" : "an injected error";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  *id = {};
  // At the end and after zeros, so that an id which is cut short or taken for text does not work.
  for (int i = 1; i <= 16; ++i)
    id->internal[sizeof *id - i] = static_cast<char>('a' + random() % 26);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* handle, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  const std::lock_guard lock(machine().mutex);
  if (machine().fails(__func__)) return ncclSystemError;
  ncclConfig_t whole = NCCL_CONFIG_INITIALIZER;
  const unsigned magic = std::exchange(whole.magic, 0);
  std::memcpy(&whole, config, std::min(config->size, sizeof whole));
  if (whole.magic != magic || whole.version < NCCL_VERSION(2, 14, 0) || whole.blocking != 0) {
    misuse("a blocking communicator");
  }
  const std::string token(std::end(id.internal) - 16, 16);
  const char* const folder = std::getenv("STAND_IN_FOLDER");
  if (token.front() == '\0' || folder == nullptr) misuse("no id, or no STAND_IN_FOLDER");
  auto* const comm =
      new Comm{Post(folder + ("/" + token), rank, ranks), rank, ranks, current_gpu()};
  ++machine().other_objects;
  *handle = reinterpret_cast<ncclComm_t>(comm);
  const char* const host = std::getenv("NCCL_HOSTID");
  std::string place =
      std::to_string(machine().visible.at(comm->gpu)) + " of " + (host != nullptr ? host : "");
  comm->in_progress = all_to_all(
      *comm, "init", [place = std::move(place)] { return place; },
      [comm](const std::vector<std::string>& gpus) {
        if (std::set(gpus.begin(), gpus.end()).size() < gpus.size()) comm->error = ncclInvalidUsage;
      });
  return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* state) {
  const std::lock_guard lock(machine().mutex);
  Comm& comm = comm_of(handle);
  if (comm.in_progress && comm.in_progress()) comm.in_progress = nullptr;
  if (comm.post.lost_a_peer()) {
    comm.error = ncclRemoteError;
    comm.in_progress = nullptr;
  }
  *state = comm.in_progress ? ncclInProgress : comm.error;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t handle) {
  const std::lock_guard lock(machine().mutex);
  Comm& comm = idle_comm(handle);
  comm.finalized = true;
  // Ranks that are still in another call never answer, so this has files of its own.
  comm.post.begin_last_round();
  comm.in_progress = all_to_all(comm, "finalize", [] { return std::string("!"); }, [](auto&) {});
  return ncclInProgress;
}

ncclResult_t ncclCommDestroy(ncclComm_t handle) {
  const std::lock_guard lock(machine().mutex);
  Comm& comm = comm_of(handle);
  if (!comm.finalized || comm.in_progress) misuse("ncclCommDestroy where it may block");
  return close(comm);
}

ncclResult_t ncclCommAbort(ncclComm_t handle) {
  std::unique_lock lock(machine().mutex);
  if (machine().fails(__func__)) {
    lock.unlock();
    wait_for_ever();
  }
  comm_of(handle).post.withdraw();
  return close(comm_of(handle));
}

ncclResult_t ncclGroupStart() {
  ++group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  const std::lock_guard lock(machine().mutex);
  if (group.depth == 0) return ncclInvalidUsage;
  if (--group.depth > 0 || group.comm == nullptr) return ncclSuccess;
  OpenGroup ended = std::exchange(group, {});
  return issue(*ended.comm, ended.stream, together(std::move(ended.transfers)));
}

ncclResult_t ncclSend(const void* values, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t handle, cudaStream_t stream) {
  const std::lock_guard lock(machine().mutex);
  if (machine().fails(__func__)) return ncclInvalidArgument;
  Comm& comm = idle_comm(handle);
  return add_transfer(comm, stream,
                      comm.post.send(peer, label_of("ncclSend", count, type),
                                     content_of(values, count * size_of(type))));
}

ncclResult_t ncclRecv(void* values, size_t count, ncclDataType_t type, int peer, ncclComm_t handle,
                      cudaStream_t stream) {
  const std::lock_guard lock(machine().mutex);
  Comm& comm = idle_comm(handle);
  const auto take =
      [target = machine().resolve_bytes(values, count * size_of(type))](const std::string& bytes) {
        std::memcpy(target, bytes.data(), bytes.size());
      };
  return add_transfer(comm, stream,
                      comm.post.receive(peer, label_of("ncclSend", count, type), take));
}

ncclResult_t ncclAllGather(const void* mine, void* all, size_t count, ncclDataType_t type,
                           ncclComm_t handle, cudaStream_t stream) {
  const std::lock_guard lock(machine().mutex);
  if (machine().fails(__func__)) return ncclSystemError;
  Comm& comm = idle_comm(handle);
  const std::size_t size = count * size_of(type);
  if (mine != static_cast<std::byte*>(all) + (size * comm.rank)) misuse("a gather out of place");
  const auto place = [target = machine().resolve_bytes(all, size * comm.ranks),
                      size](const std::vector<std::string>& parts) {
    for (std::size_t i = 0; i < parts.size(); ++i)
      std::memcpy(target + (size * i), parts[i].data(), size);
  };
  return issue(comm, stream,
               all_to_all(comm, label_of(__func__, count, type), content_of(mine, size), place));
}

ncclResult_t ncclAllReduce(const void* mine, void* sum, size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t handle, cudaStream_t stream) {
  const std::lock_guard lock(machine().mutex);
  if (machine().fails(__func__) || operation != ncclSum) return ncclSystemError;
  Comm& comm = idle_comm(handle);
  const std::size_t size = count * size_of(type);
  const auto add = [target = machine().resolve_bytes(sum, size), count, type](const auto& parts) {
    if (type == ncclFloat32) add_up<float>(parts, target, count);
    if (type == ncclFloat16) add_up<__half>(parts, target, count);
    if (type == ncclBfloat16) add_up<__nv_bfloat16>(parts, target, count);
  };
  return issue(comm, stream,
               all_to_all(comm, label_of(__func__, count, type), content_of(mine, size), add));
}
}
// NOLINTEND(readability-identifier-naming)
