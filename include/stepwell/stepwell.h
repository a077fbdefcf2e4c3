/* stepwell's C interface. Each call does what the C++ one of the same name does; see run.h,
 * reader.h and group.h.
 *
 * - A call that can fail returns a status. Its results are written only on STEPWELL_OK, except that
 *   a handle is NULL after a failure.
 * - A struct that begins with `size` may grow at its end. Clear it and set `size` to its sizeof. A
 *   field that is left at zero has its default.
 * - Text is UTF-8, and times are seconds. Arguments are copied, except tracked memory and contexts.
 * - A callback returns 0, or anything else to fail the call that it runs in. */
#ifndef STEPWELL_STEPWELL_H
#define STEPWELL_STEPWELL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* NOLINTBEGIN(modernize-use-using,readability-identifier-naming) */

/* Errors */

/* New values are only ever added at the end. */
typedef enum stepwell_status {
  STEPWELL_OK,
  STEPWELL_FAILED,
  STEPWELL_INVALID,
  STEPWELL_MISMATCH,
  STEPWELL_NOT_FOUND,
  STEPWELL_RETIRED,
  STEPWELL_DAMAGED,
  STEPWELL_NOT_OWNER,
  STEPWELL_UNSUPPORTED,
  STEPWELL_TIMEOUT,
  STEPWELL_STORAGE,
  STEPWELL_DENIED,
  STEPWELL_NO_SPACE,
  STEPWELL_RANK_FAILED,
  STEPWELL_INTERRUPTED
} stepwell_status;

/* The exit status of a job that saved and stopped on request. */
#define STEPWELL_EXIT_STOPPED 75

const char* stepwell_version(void);

/* The cause and the fix of this thread's last failure, safe to print. Valid until its next one. */
const char* stepwell_error_message(void);

/* Whether that was a failure of the whole job, which the job's log already shows. */
int stepwell_error_logged(void);

/* The exit status that `stepwell launch` understands. */
int stepwell_exit_status(stepwell_status status);

/* Values. A list of settings, metrics or names ends with a NULL name. */

typedef struct stepwell_setting {
  const char* name;
  const char* value;
} stepwell_setting;

typedef struct stepwell_metric {
  const char* name;
  double value;
} stepwell_metric;

enum { STEPWELL_LOG_INFO, STEPWELL_LOG_WARNING, STEPWELL_LOG_ERROR };

/* Called from any thread, one message at a time. It must not block. */
typedef void (*stepwell_log)(void* context, int level, const char* message);

typedef int (*stepwell_callback)(void* context);

/* What a per-rank value becomes at another number of ranks. */
enum {
  STEPWELL_PER_RANK_REFUSE = 1,
  STEPWELL_PER_RANK_RESET,
  STEPWELL_PER_RANK_COPY_FIRST,
  STEPWELL_PER_RANK_KEEP_OWN
};

typedef struct stepwell_tensor {
  size_t size;
  const char* name;
  void* data;        /* dense and row-major */
  const char* dtype; /* as safetensors names it: "F32", "BF16", "I64"... */
  size_t dims;
  const int64_t* shape;
  const int64_t* start;        /* where this part lies in a larger tensor */
  const int64_t* global_shape; /* of that tensor; needed to track a part */
  const char* const* aliases;
  const int* rank; /* in reading: whose per-rank value it is */
  int per_rank;    /* in tracking: one of STEPWELL_PER_RANK_* */
  int is_state;    /* needed only to resume, and no part of the model */
  int allow_nan;
  int guarded;
  int on_gpu;
  int gpu;        /* CUDA's number for it */
  int subset;     /* other ranks need not track this name */
  int may_differ; /* its holders are not compared, and the lowest one's values are saved */
} stepwell_tensor;

/* Ranks */

typedef struct stepwell_group stepwell_group;

/* Like MPI_Bcast: gives every rank the `size` bytes that rank 0 has there. */
typedef int (*stepwell_broadcast)(void* context, void* bytes, size_t size);

stepwell_status stepwell_group_from_launcher(double timeout, stepwell_group** group);
stepwell_status stepwell_group_alone(stepwell_group** group);
stepwell_status stepwell_group_from_broadcast(int rank, int size, int one_host,
                                              stepwell_broadcast broadcast, void* context,
                                              stepwell_group** group);

/* Both are -1 for NULL. */
int stepwell_group_rank(const stepwell_group* group);
int stepwell_group_size(const stepwell_group* group);

stepwell_status stepwell_group_gpu(const stepwell_group* group, int* gpu);

/* Every `destroy` accepts NULL. Handles can be destroyed in any order. */
void stepwell_group_destroy(stepwell_group* group);

/* Training */

typedef struct stepwell_run stepwell_run;

typedef struct stepwell_run_options {
  size_t size;
  const char* location;
  int64_t steps;
  const char* from;

  int64_t every_steps;
  double every_time;
  double retry_after;
  int shards;
  int max_failures;

  int64_t keep_last;
  int64_t keep_every;
  const char* keep_best; /* a metric's name */
  const char* keep_best_evaluator;
  const char* const* keep_evaluators;
  int64_t keep_unscored; /* -1 for none */
  double keep_grace;
  int keep_best_is_min;

  int lanes;
  size_t gradient_count;
  const char* gradient_dtype;
  int gradients_on_gpu;
  int gpu;

  double rank_timeout;
  double owner_timeout;
  double start_timeout;
  double save_timeout;
  double writer_timeout;

  const stepwell_setting* identity;
  const stepwell_setting* config;
  const stepwell_setting* versions;

  const int* stop_signals; /* ends with 0 */
  double max_time;

  uint64_t memory;

  stepwell_log log;
  void* context; /* for `log` */

  int copies; /* -1 for none */
  int allow_change;
  int takeover;
  int may_be_new_after_restart;
  int compare_all;
  int fast_reduce;
  int no_rebalance;
  int no_clear;
  int no_exit_when_stuck;
  int no_nccl; /* sum the gradients of GPUs through host memory and MPI */

  double step_timeout;
  int64_t audit_steps;

  int64_t elastic; /* the group's rank and size then change */
  int64_t in_memory_steps;
  double in_memory_time;
} stepwell_run_options;

typedef struct stepwell_lane {
  size_t size;
  void* gradient; /* floats, or `gradient_dtype`; NULL once this rank has had all its lanes */
  int index;
  int accumulate;
} stepwell_lane;

stepwell_status stepwell_run_create(const stepwell_group* group,
                                    const stepwell_run_options* options, stepwell_run** run);

/* Without `finish`, this fails the job on all ranks. */
void stepwell_run_destroy(stepwell_run* run);

stepwell_status stepwell_run_track(stepwell_run* run, const stepwell_tensor* tensor);
stepwell_status stepwell_run_set_metadata(stepwell_run* run, const char* name, const char* value);

/* NULL if there is none. Valid until the next call of this function on `run`. */
stepwell_status stepwell_run_metadata(stepwell_run* run, const char* name, const char** value);

stepwell_status stepwell_run_set_metric(stepwell_run* run, const char* name, double value);
stepwell_status stepwell_run_set_side_file(stepwell_run* run, const char* name, const void* bytes,
                                           size_t size);
stepwell_status stepwell_run_before_save(stepwell_run* run, stepwell_callback callback,
                                         void* context);

stepwell_status stepwell_run_set_stream(stepwell_run* run, void* stream);
stepwell_status stepwell_run_before_update(stepwell_run* run);

stepwell_status stepwell_run_start(stepwell_run* run);
int stepwell_run_keep_going(const stepwell_run* run);

/* Both are -1 if there is none. */
int64_t stepwell_run_step(const stepwell_run* run);
int64_t stepwell_run_published_step(const stepwell_run* run);

stepwell_status stepwell_run_next_lane(stepwell_run* run, stepwell_lane* lane);
stepwell_status stepwell_run_gradient_ready(stepwell_run* run, size_t from);
stepwell_status stepwell_run_reduce(stepwell_run* run, const float** sum);
stepwell_status stepwell_run_end_step(stepwell_run* run);
stepwell_status stepwell_run_log(stepwell_run* run, const stepwell_metric* values);
stepwell_status stepwell_run_save(stepwell_run* run, int64_t step);
stepwell_status stepwell_run_wait(stepwell_run* run);
stepwell_status stepwell_run_long_work(stepwell_run* run, const char* what, double limit,
                                       stepwell_callback work, void* context);
stepwell_status stepwell_run_request_stop(stepwell_run* run);

/* `stopped` tells a stop on request from a complete run, and may be NULL. */
stepwell_status stepwell_run_finish(stepwell_run* run, int* stopped);

/* Ends the job on all ranks with this cause. Returns the job's failure, never STEPWELL_OK. */
stepwell_status stepwell_run_fail(stepwell_run* run, stepwell_status status, const char* message);

/* Reading */

typedef struct stepwell_reader stepwell_reader;
typedef struct stepwell_follower stepwell_follower;
typedef struct stepwell_checkpoint stepwell_checkpoint;

typedef struct stepwell_reader_options {
  size_t size;
  const char* name;
  double pin_timeout;
  stepwell_callback interrupted;
  stepwell_log log;
  void* context; /* for both */

  /* For followers only. */
  double timeout;
  int latest_only;
  int forever;
} stepwell_reader_options;

typedef struct stepwell_checkpoint_info {
  size_t size;
  const char* id;
  int64_t step;
  const char* path;
  uint64_t bytes;
  const stepwell_metric* metrics;
  int64_t published_unix_ms;
  int ranks;
  int writer;
  int best;
  int reserved; /* always 0 */
} stepwell_checkpoint_info;

/* `options` may be NULL. */
stepwell_status stepwell_reader_create(const char* location, const stepwell_reader_options* options,
                                       stepwell_reader** reader);
void stepwell_reader_destroy(stepwell_reader* reader);

/* Lists the run's checkpoints, oldest first. `listed` describes one, until the next `list`. */
stepwell_status stepwell_reader_list(stepwell_reader* reader, size_t* count);
stepwell_status stepwell_reader_listed(const stepwell_reader* reader, size_t index,
                                       stepwell_checkpoint_info* info);

/* `which` is "latest", "best", a step or an id. */
stepwell_status stepwell_reader_open(stepwell_reader* reader, const char* which,
                                     stepwell_checkpoint** checkpoint);

stepwell_status stepwell_follower_create(const char* location,
                                         const stepwell_reader_options* options,
                                         stepwell_follower** follower);
void stepwell_follower_destroy(stepwell_follower* follower);

/* Gives NULL once the run is complete. */
stepwell_status stepwell_follower_next(stepwell_follower* follower,
                                       stepwell_checkpoint** checkpoint);

/* Unpins it. What its other calls have pointed to is valid until then. */
void stepwell_checkpoint_destroy(stepwell_checkpoint* checkpoint);

/* As it was when it was opened. */
stepwell_status stepwell_checkpoint_describe(const stepwell_checkpoint* checkpoint,
                                             stepwell_checkpoint_info* info);

/* NULL if there is none. */
stepwell_status stepwell_checkpoint_metadata(const stepwell_checkpoint* checkpoint,
                                             const char* name, const char** value);

/* Describes a stored tensor. Set its `data`, and it can be given to `read`. */
size_t stepwell_checkpoint_tensor_count(const stepwell_checkpoint* checkpoint);
stepwell_status stepwell_checkpoint_tensor(const stepwell_checkpoint* checkpoint, size_t index,
                                           stepwell_tensor* tensor);

/* Fills an array of tensors with verified bytes. `stream` is a cudaStream_t, or NULL. */
stepwell_status stepwell_checkpoint_read(const stepwell_checkpoint* checkpoint,
                                         const stepwell_tensor* tensors, size_t count,
                                         void* stream);

stepwell_status stepwell_checkpoint_local_folder(stepwell_checkpoint* checkpoint, int with_state,
                                                 const char** folder);
stepwell_status stepwell_checkpoint_export(const stepwell_checkpoint* checkpoint,
                                           const char* folder, int overwrite);
/* The same in files of up to `max_shard_size` bytes, with Hugging Face's index. */
stepwell_status stepwell_checkpoint_export_sharded(const stepwell_checkpoint* checkpoint,
                                                   const char* folder, int overwrite,
                                                   uint64_t max_shard_size);
stepwell_status stepwell_checkpoint_report(stepwell_checkpoint* checkpoint,
                                           const stepwell_metric* score);

/* NOLINTEND(modernize-use-using,readability-identifier-naming) */

#ifdef __cplusplus
}
#endif

#endif
