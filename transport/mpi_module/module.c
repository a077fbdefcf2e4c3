// The only code that is compiled against MPI and linked with it. The program holds a copy of this
// file and of api.h, for `stepwell build-mpi`.
#include <mpi.h>
#include <stdio.h>
#include <string.h>

#include "transport/mpi/api.h"

typedef struct MpiHandle Handle;  // NOLINT(modernize-use-using): this is C

_Static_assert(sizeof(MPI_Comm) <= sizeof(Handle), "a communicator must fit a handle");
_Static_assert(sizeof(MPI_Request) <= sizeof(Handle), "a request must fit a handle");

// Each run has a communicator to itself, and its messages match by their order.
enum { kTag = 0 };

static MPI_Comm comm_of(Handle handle) {
  MPI_Comm comm;
  memcpy((void*)&comm, &handle, sizeof(MPI_Comm));
  return comm;
}

static struct MpiText shortened(const char* text) {
  struct MpiText result;
  snprintf(result.text, sizeof result.text, "%.*s", (int)sizeof result.text - 1, text);
  return result;
}

static enum MpiState state(void) {
  int started = 0;
  int finalized = 0;
  MPI_Initialized(&started);
  MPI_Finalized(&finalized);
  if (finalized != 0) return kMpiFinalized;
  return started != 0 ? kMpiRunning : kMpiNew;
}

static struct MpiText library_version(void) {
  char text[MPI_MAX_LIBRARY_VERSION_STRING + 1] = "";
  int size = 0;
  MPI_Get_library_version(text, &size);
  return shortened(text);
}

static struct MpiText error_text(int code) {
  if (state() != kMpiRunning) return shortened("MPI is not running");
  char text[MPI_MAX_ERROR_STRING + 1] = "";
  int size = 0;
  MPI_Error_string(code, text, &size);
  return shortened(text);
}

static Handle world(void) {
  Handle handle = {0};
  MPI_Comm comm = MPI_COMM_WORLD;
  memcpy(&handle, (const void*)&comm, sizeof(MPI_Comm));
  return handle;
}

static int return_errors(Handle comm) {
  return MPI_Comm_set_errhandler(comm_of(comm), MPI_ERRORS_RETURN);
}

static int initialize(void) {
  int provided = 0;
  const int code = MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &provided);
  return code != MPI_SUCCESS ? code : return_errors(world());
}

static int finalize(void) { return MPI_Finalize(); }

static int allows_this_thread(void) {
  int level = MPI_THREAD_SINGLE;
  MPI_Query_thread(&level);
  if (level >= MPI_THREAD_SERIALIZED) return 1;
  int is_main = 0;
  MPI_Is_thread_main(&is_main);
  return is_main != 0;
}

static int rank_and_size(Handle comm, int* rank, int* size) {
  const int code = MPI_Comm_rank(comm_of(comm), rank);
  return code != MPI_SUCCESS ? code : MPI_Comm_size(comm_of(comm), size);
}

static int free_comm(Handle handle) {
  MPI_Comm comm = comm_of(handle);
  return MPI_Comm_free(&comm);
}

static int progress(Handle comm) {
  int found = 0;
  return MPI_Iprobe(MPI_ANY_SOURCE, kTag + 1, comm_of(comm), &found, MPI_STATUS_IGNORE);
}

static int test(Handle* request, int* done) {
  return MPI_Test((MPI_Request*)request, done, MPI_STATUS_IGNORE);
}

static int blocking_sum(Handle comm, float* values, int count) {
  return MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_FLOAT, MPI_SUM, comm_of(comm));
}

static int duplicate(Handle comm, Handle* copy, Handle* request) {
  return MPI_Comm_idup(comm_of(comm), (MPI_Comm*)copy, (MPI_Request*)request);
}

static int barrier(Handle comm, Handle* request) {
  return MPI_Ibarrier(comm_of(comm), (MPI_Request*)request);
}

static int broadcast(Handle comm, void* bytes, int size, Handle* request) {
  return MPI_Ibcast(bytes, size, MPI_BYTE, 0, comm_of(comm), (MPI_Request*)request);
}

static int send_floats(Handle comm, const float* values, int count, int to, Handle* request) {
  return MPI_Isend(values, count, MPI_FLOAT, to, kTag, comm_of(comm), (MPI_Request*)request);
}

static int receive_floats(Handle comm, float* values, int count, int from, Handle* request) {
  return MPI_Irecv(values, count, MPI_FLOAT, from, kTag, comm_of(comm), (MPI_Request*)request);
}

static int sum(Handle comm, float* values, int count, Handle* request) {
  return MPI_Iallreduce(MPI_IN_PLACE, values, count, MPI_FLOAT, MPI_SUM, comm_of(comm),
                        (MPI_Request*)request);
}

static int all_gather(Handle comm, void* bytes, int size_each, Handle* request) {
  return MPI_Iallgather(MPI_IN_PLACE, size_each, MPI_BYTE, bytes, size_each, MPI_BYTE,
                        comm_of(comm), (MPI_Request*)request);
}

const char* stepwell_mpi_version(void) { return STEPWELL_VERSION; }

const struct MpiApi* stepwell_mpi_functions(void) {
  static const struct MpiApi api = {
#ifdef OMPI_MAJOR_VERSION
      .open_mpi_major = OMPI_MAJOR_VERSION,
#endif
      .state = state,
      .library_version = library_version,
      .error_text = error_text,
      .initialize = initialize,
      .finalize = finalize,
      .allows_this_thread = allows_this_thread,
      .world = world,
      .rank_and_size = rank_and_size,
      .return_errors = return_errors,
      .free = free_comm,
      .progress = progress,
      .test = test,
      .blocking_sum = blocking_sum,
      .duplicate = duplicate,
      .barrier = barrier,
      .broadcast = broadcast,
      .send = send_floats,
      .receive = receive_floats,
      .sum = sum,
      .all_gather = all_gather};
  return &api;
}
