#pragma once

#include <array>
#include <climits>
#include <cstddef>
#include <string>

#include "device/library.h"

// What stepwell uses of NCCL 2.14 and later.
namespace stepwell::nccl {

using Id = std::array<char, 128>;

inline constexpr int kSuccess = 0;
inline constexpr int kInProgress = 7;
inline constexpr int kFloat16 = 6;
inline constexpr int kFloat32 = 7;
inline constexpr int kBfloat16 = 9;
inline constexpr int kSum = 0;

// The start of an ncclConfig_t. NCCL reads `size` bytes of it, and has defaults for the rest.
struct Config {
  std::size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef;
  unsigned version = 21400;
  int blocking = 0;
  int cluster_size = INT_MIN;  // not set; here so that NCCL reads no padding
};

struct Library {
  template <typename... Parameters>
  using Call = NvidiaFunction<int(Parameters...)>;

  NvidiaLibrary library{{{"libnccl.so.2", "nvidia/nccl/lib"}}};

  Call<int*> version{library, "ncclGetVersion"};
  NvidiaFunction<const char*(int)> error_text{library, "ncclGetErrorString"};
  NvidiaFunction<const char*(void*)> last_error{library, "ncclGetLastError"};
  Call<Id*> make_id{library, "ncclGetUniqueId"};
  Call<void**, int, Id, int, Config*> join{library, "ncclCommInitRankConfig"};
  Call<void*, int*> state{library, "ncclCommGetAsyncError"};
  Call<void*> finalize{library, "ncclCommFinalize"};
  Call<void*> destroy{library, "ncclCommDestroy"};
  Call<void*> abort{library, "ncclCommAbort"};
  Call<> group_start{library, "ncclGroupStart"};
  Call<> group_end{library, "ncclGroupEnd"};
  Call<const void*, std::size_t, int, int, void*, void*> send{library, "ncclSend"};
  Call<void*, std::size_t, int, int, void*, void*> receive{library, "ncclRecv"};
  Call<const void*, void*, std::size_t, int, void*, void*> all_gather{library, "ncclAllGather"};
  Call<const void*, void*, std::size_t, int, int, void*, void*> all_reduce{library,
                                                                           "ncclAllReduce"};
};

// Throws kInvalid if it cannot be loaded.
[[nodiscard]] const Library& library();

// "2.28.9".
[[nodiscard]] std::string version();

}  // namespace stepwell::nccl
