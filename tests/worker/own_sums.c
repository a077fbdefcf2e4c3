/* Sums with MPI itself, and misbehaves on request.
 *   own_sums RUN sleeps|spins|mismatch|slow|healthy STEP_TIMEOUT */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <stepwell/stepwell.h>
#include <string.h>
#include <unistd.h>

static void check(stepwell_status status) {
  if (status != STEPWELL_OK) exit(stepwell_exit_status(status));
}

/* A signal that cut a sleep short would change what a program does. */
static void rest(unsigned milliseconds) {
  if (usleep(milliseconds * 1000) == 0) return;
  fputs("a sleep was interrupted\n", stderr);
  exit(9);
}

__attribute__((noinline)) void spin(void) {
  for (volatile int forever = 1; forever;) {
  }
}

int main(int argc, char** argv) {
  if (argc != 4) return 2;
  const char* fault = argv[2];
  int provided;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
  stepwell_group* group;
  check(stepwell_group_from_launcher(0, &group));
  const int odd = stepwell_group_rank(group) == 1;
  float weight = 0;
  const stepwell_tensor tensor = {
      .size = sizeof tensor, .name = "w", .dtype = "F32", .data = &weight};
  const stepwell_run_options options = {.size = sizeof options,
                                        .location = argv[1],
                                        .rank_timeout = 4,
                                        .step_timeout = atof(argv[3])};
  stepwell_run* run;
  check(stepwell_run_create(group, &options, &run));
  check(stepwell_run_track(run, &tensor));
  check(stepwell_run_start(run));
  while (stepwell_run_keep_going(run)) {
    const int strikes = odd && stepwell_run_step(run) == 5;
    if (strikes && strcmp(fault, "sleeps") == 0) rest(600000);
    if (strikes && strcmp(fault, "spins") == 0) spin();
    if (strikes && strcmp(fault, "mismatch") == 0) MPI_Barrier(MPI_COMM_WORLD);
    rest(odd && strcmp(fault, "slow") == 0 ? 30 : 5);
    MPI_Allreduce(MPI_IN_PLACE, &weight, 1, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    check(stepwell_run_end_step(run));
  }
  int stopped;
  check(stepwell_run_finish(run, &stopped));
  stepwell_run_destroy(run);
  stepwell_group_destroy(group);
  MPI_Finalize();
  return 0;
}
