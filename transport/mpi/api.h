#pragma once

// All that stepwell asks of MPI. libstepwell_mpi.so implements it, and holds no logic of its own.
// This is C, so that a site's mpicc is enough to build the module.
#ifdef __cplusplus
namespace stepwell {
#endif

// Room for any MPI's communicator or request.
struct MpiHandle {
  void* word;
};

struct MpiText {
  char text[512];
};

enum MpiState { kMpiNew, kMpiRunning, kMpiFinalized };

// Functions that return an int return MPI's error code, which is 0 for success.
struct MpiApi {
  // Of the headers that it was built with: 0 for any other MPI.
  int open_mpi_major;

  // These work in any state.
  enum MpiState (*state)(void);
  struct MpiText (*library_version)(void);
  struct MpiText (*error_text)(int code);

  // Asks for MPI_THREAD_SERIALIZED, which every network supports at full speed.
  int (*initialize)(void);
  int (*finalize)(void);

  int (*allows_this_thread)(void);  // 0 or 1
  struct MpiHandle (*world)(void);

  int (*rank_and_size)(struct MpiHandle comm, int* rank, int* size);
  int (*return_errors)(struct MpiHandle comm);
  int (*free)(struct MpiHandle comm);
  int (*progress)(struct MpiHandle comm);
  int (*test)(struct MpiHandle* request, int* done);
  int (*blocking_sum)(struct MpiHandle comm, float* values, int count);

  // These start a request. What they are given must stay where it is until that is done.
  int (*duplicate)(struct MpiHandle comm, struct MpiHandle* copy, struct MpiHandle* request);
  int (*barrier)(struct MpiHandle comm, struct MpiHandle* request);
  int (*broadcast)(struct MpiHandle comm, void* bytes, int size, struct MpiHandle* request);
  int (*send)(struct MpiHandle comm, const float* values, int count, int to,
              struct MpiHandle* request);
  int (*receive)(struct MpiHandle comm, float* values, int count, int from,
                 struct MpiHandle* request);

  // These two work in place.
  int (*sum)(struct MpiHandle comm, float* values, int count, struct MpiHandle* request);
  int (*all_gather)(struct MpiHandle comm, void* bytes, int size_each, struct MpiHandle* request);
};

#ifdef __cplusplus
extern "C" {
#endif

// The module's exports. The first never changes, and must match before the second is called.
const char* stepwell_mpi_version(void);
const struct MpiApi* stepwell_mpi_functions(void);

#ifdef __cplusplus
}
}  // namespace stepwell
#endif
