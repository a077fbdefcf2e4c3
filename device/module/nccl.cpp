#include <nccl.h>

#include <algorithm>

#include "device/module/libraries.h"

namespace stepwell {
namespace {

struct NcclFunctions {
  LateLibrary library{"NCCL", "libnccl.so." + std::to_string(NCCL_MAJOR)};
  STEPWELL_LATE(get_version, ncclGetVersion);
  STEPWELL_LATE(get_unique_id, ncclGetUniqueId);
  STEPWELL_LATE(init_rank, ncclCommInitRankConfig);
  STEPWELL_LATE(get_async_error, ncclCommGetAsyncError);
  STEPWELL_LATE(finalize, ncclCommFinalize);
  STEPWELL_LATE(destroy, ncclCommDestroy);
  STEPWELL_LATE(abort, ncclCommAbort);
  STEPWELL_LATE(get_error_string, ncclGetErrorString);
  STEPWELL_LATE(get_last_error, ncclGetLastError);
  STEPWELL_LATE(group_start, ncclGroupStart);
  STEPWELL_LATE(group_end, ncclGroupEnd);
  STEPWELL_LATE(send, ncclSend);
  STEPWELL_LATE(receive, ncclRecv);
  STEPWELL_LATE(all_gather, ncclAllGather);
  STEPWELL_LATE(all_reduce, ncclAllReduce);
};

ncclComm_t as_comm(void* comm) { return static_cast<ncclComm_t>(comm); }

ncclDataType_t nccl_type(DType dtype) {
  if (dtype == DType::kF32) return ncclFloat32;
  return dtype == DType::kBF16 ? ncclBfloat16 : ncclFloat16;
}

class NcclCalls final : public NcclApi {
 public:
  CudaStatus version(int& number) const override {
    const CudaStatus loaded = nccl_.library.status();
    if (loaded.kind != CudaStatus::Kind::kDone) return loaded;
    return status("ncclGetVersion", nccl_.get_version(&number));
  }

  CudaStatus make_id(Id& id) const override {
    ncclUniqueId made{};
    static_assert(sizeof made.internal == sizeof id);
    const ncclResult_t result = nccl_.get_unique_id(&made);
    std::ranges::copy(made.internal, id.begin());
    return status("ncclGetUniqueId", result);
  }

  CudaStatus join(void*& comm, const Id& id, int rank, int ranks) const override {
    ncclUniqueId shared{};
    std::ranges::copy(id, shared.internal);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    // NCCL goes on in the background, so it gets the caller's variable, which outlives this call.
    return status("ncclCommInitRankConfig", nccl_.init_rank(reinterpret_cast<ncclComm_t*>(&comm),
                                                            ranks, shared, rank, &config));
  }

  CudaStatus state(void* comm) const override {
    ncclResult_t found = ncclSuccess;
    const ncclResult_t result = nccl_.get_async_error(as_comm(comm), &found);
    return status("ncclCommGetAsyncError", result != ncclSuccess ? result : found);
  }

  CudaStatus finalize(void* comm) const override {
    return status("ncclCommFinalize", nccl_.finalize(as_comm(comm)));
  }

  CudaStatus destroy(void* comm) const override {
    return status("ncclCommDestroy", nccl_.destroy(as_comm(comm)));
  }

  CudaStatus abort(void* comm) const override {
    return status("ncclCommAbort", nccl_.abort(as_comm(comm)));
  }

  [[nodiscard]] const char* last_error(void* comm) const override {
    return nccl_.get_last_error(as_comm(comm));
  }

  CudaStatus exchange(void* comm, std::span<const GpuTransfer> sends,
                      std::span<const GpuTransfer> receives, GpuStream stream) const override {
    if (const ncclResult_t begun = nccl_.group_start(); begun != ncclSuccess) {
      return status("ncclGroupStart", begun);
    }
    CudaStatus failure;
    const auto add = [&](const char* call, auto function, std::span<const GpuTransfer> transfers) {
      for (const auto& [values, peer] : transfers) {
        const ncclResult_t result = function(values.data(), values.size(), ncclFloat32, peer,
                                             as_comm(comm), static_cast<cudaStream_t>(stream));
        if (result != ncclSuccess && result != ncclInProgress) failure = status(call, result);
      }
    };
    add("ncclSend", nccl_.send, sends);
    add("ncclRecv", nccl_.receive, receives);
    // A group left open would swallow this thread's later calls.
    const CudaStatus ended = status("ncclGroupEnd", nccl_.group_end());
    return failure.kind != CudaStatus::Kind::kDone ? failure : ended;
  }

  CudaStatus all_gather(void* comm, float* all, std::size_t each, int rank,
                        GpuStream stream) const override {
    return status("ncclAllGather",
                  nccl_.all_gather(all + (each * rank), all, each, ncclFloat32, as_comm(comm),
                                   static_cast<cudaStream_t>(stream)));
  }

  CudaStatus sum(void* comm, void* values, std::size_t count, DType dtype,
                 GpuStream stream) const override {
    return status("ncclAllReduce",
                  nccl_.all_reduce(values, values, count, nccl_type(dtype), ncclSum, as_comm(comm),
                                   static_cast<cudaStream_t>(stream)));
  }

 private:
  CudaStatus status(const char* call, ncclResult_t result) const {
    if (result == ncclSuccess) return {};
    return {result == ncclInProgress ? CudaStatus::Kind::kPending : CudaStatus::Kind::kFailed, call,
            nccl_.get_error_string(result)};
  }

  NcclFunctions nccl_;
};

}  // namespace

const NcclApi& nccl_calls() {
  // Never destroyed: runs in static objects outlive any point at which it could be.
  static const auto* const calls = new NcclCalls;
  return *calls;
}

}  // namespace stepwell
