#pragma once

#include <dlfcn.h>

// A stand-in for NVIDIA's driver, NCCL and cuBLAS, which stepwell loads when this library's folder
// is on LD_LIBRARY_PATH. It is stricter than a GPU:
//
// - Work runs only when it is waited for, so whatever lacks a wait sees stale memory. On odd
//   ranks, NCCL's work instead starts as early as it may.
// - The host cannot touch device memory, which starts as NaN and ends at a guard page.
// - A send ends only when it has been received, and must match in kind, type and size.
// - Misuse that CUDA would forgive, such as a background copy of pageable memory, aborts.
//
// These variables set it up:
//   STAND_IN_FOLDER     where ranks leave their messages; NCCL needs it
//   STAND_IN_GPUS       how many there are (4), before CUDA_VISIBLE_DEVICES
//   STAND_IN_MEMORY     bytes on each (8 GiB)
//   STAND_IN_DRIVER     the CUDA version that the driver supports
//   STAND_IN_CAPABILITY  the GPUs' compute capability (90)
//   STAND_IN_PIN        the most bytes that one call pins (64 MiB)
//   STAND_IN_NCCL       the version that NCCL reports
//   STAND_IN_FAIL       "WHAT:N" or "WHAT:N:RESULT", as for `fail`; several with commas
//   STAND_IN_FAIL_RANK  the MPI rank that STAND_IN_FAIL is for (all)
namespace stand_in {

class Controls {
 public:
  // The `nth` call of this name from now on fails; ncclCommAbort then never returns, and holds up
  // the exit. Or the nth kernel does: "crash" and "hang", or "full" to leave no memory free. Or the
  // nth copy changes a bit: "corrupt". Or the nth NCCL operation never ends: "network" with an
  // error, "silence" without.
  virtual void fail(const char* what, int nth) = 0;

  // While set, only this thread's waits make work run.
  virtual void stall_other_threads(bool stall) = 0;

  // As a framework's cache does, takes all but this much of what is free on each GPU. -1 gives it
  // back.
  virtual void leave_free(long long bytes) = 0;

  // The stream whose work goes into a graph from now on, or null.
  virtual void capture(void* stream) = 0;

  // As cudaDeviceReset, for a GPU on which nothing but kernels is left.
  virtual void reset(int gpu) = 0;

  // Allocations, pins, streams, events, handles and communicators.
  virtual int live_objects() = 0;

  virtual int calls(const char* name) = 0;
  virtual long long bytes_to_copy() = 0;  // all that have been queued

 protected:
  ~Controls() = default;
};

// Null on a real GPU.
inline Controls* controls() {
  void* const library = dlopen("libstand_in.so", RTLD_NOW);
  if (library == nullptr) return nullptr;
  return reinterpret_cast<Controls* (*)()>(dlsym(library, "stand_in_controls"))();
}

}  // namespace stand_in
