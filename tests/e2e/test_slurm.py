"""The shipped sbatch scripts, on a private Slurm cluster of three nodes."""

import os
import re
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
from support.cluster import Cluster, Slurm
from support.processes import wait_until
from support.program import PROGRAM, ROOT
from support.python import ENVIRONMENT, SCRIPTS
from support.workload import ENDLESS

TRAIN = ROOT / "scripts/slurm/train.sbatch"
EVALUATE = ROOT / "scripts/slurm/evaluate.sbatch"


@pytest.fixture
def slurm(processes, environment):
    environment["STEPWELL"] = str(PROGRAM)
    return Slurm(Cluster(processes))


def set_steps(config, steps):
    config.write_text(re.sub(r"\{steps: \d+", f"{{steps: {steps}", config.read_text()))


def warn(job):
    """What Slurm does as the time limit nears, but only at its next half-minute check."""
    job.cluster.run("scancel", "--batch", "--signal=USR1", job.number)


def test_a_warning_saves_requeues_and_completes(slurm, stepwell, config, location, undisturbed):
    set_steps(config, 100_000_000)
    train = [PROGRAM, "train", config, "checkpoint.every=1s", "keep.evaluators=[val]"]
    trainer = slurm.submit("--nodes=2", "--time=60", TRAIN, *train)
    score = ["sh", "-c", 'echo "{\\"seen\\": $STEPWELL_STEP}"']
    evaluator = slurm.submit("--time=60", EVALUATE, location, "val", *score)
    evaluator.wait_for('{"seen"')

    # Slurm holds the requeued job back until `release`, so its length can be set first.
    slurm.cluster.run("scontrol", "hold", trainer.number)
    warn(trainer)
    trainer.wait_for_state("PENDING")
    stopped = stepwell.steps(location)[-1]
    assert f"stopped at step {stopped}" in trainer.log
    assert evaluator.field("JobState") == "RUNNING"
    warn(evaluator)
    evaluator.wait_for_state("PENDING")
    evaluator.hurry()
    set_steps(config, stopped + 200)
    slurm.cluster.run("scontrol", "release", trainer.number)
    trainer.hurry()

    trainer.wait_for_state("COMPLETED")
    evaluator.wait_for_state("COMPLETED")
    assert (trainer.field("Restarts"), evaluator.field("Restarts")) == ("1", "1")
    assert f"resumed from step {stopped}" in trainer.log
    assert stepwell.weights_digest(location) == undisturbed(f"train.steps={stopped + 200}")
    checkpoints = stepwell.ls(location)
    assert len(checkpoints) >= 3
    assert [item["metrics"]["seen"] for item in checkpoints] == stepwell.steps(location)


@pytest.mark.parametrize("launcher", ["srun", "mpirun"])
def test_restarts_inside_the_allocation_and_stays_cancelled(
    slurm, stepwell, config, location, launcher
):
    slurm.cluster.processes.environment.pop("OMPI_MCA_plm_rsh_agent")
    train = [PROGRAM, "train", config, *ENDLESS]
    job = slurm.submit("--nodes=3", TRAIN, "--launcher", launcher, "--min-ranks", 2, "--", *train)
    stepwell.wait_for_step(location, 100)
    for count in (1, 2):
        os.kill(job.rank_pid(1), signal.SIGKILL)
        job.wait_for("resumed from step", count)
    assert job.log.count("the job failed: rank 1 (n2)") == 2
    assert "leaving out n2; going on with 2 ranks" in job.log
    stepwell.wait_for_step(location, stepwell.steps(location)[-1] + 1)
    assert stepwell.ls(location)[-1]["ranks"] == 2

    slurm.cluster.run("scancel", job.number)
    job.wait_for_state("CANCELLED")
    assert job.field("Restarts") == "0"
    stepwell.run("verify", location)


def test_ranks_learn_the_time_limit_and_a_bad_config_is_not_retried(slurm, config):
    show = ["sh", "-c", "echo ends at $SLURM_JOB_END_TIME."]
    limited = slurm.submit("--time=90", TRAIN, *show)
    unlimited = slurm.submit(TRAIN, *show)
    limited.wait_for_state("COMPLETED")
    end = int(re.search(r"ends at (\d+)", limited.log)[1])
    assert 80 * 60 < end - time.time() <= 90 * 60
    unlimited.wait_for_state("COMPLETED")
    assert "ends at ." in unlimited.log

    bad = slurm.submit("--nodes=2", TRAIN, PROGRAM, "train", config, "sede=1")
    bad.wait_for("not restarting: exit status 2")
    assert "restart 1" not in bad.log


def test_a_task_of_an_array_requeues_only_itself(slurm, tmp_path):
    # The task that has the array's own id asks for it; the other must stay as it is.
    task = (
        'if [ "$SLURM_JOB_ID" != "$SLURM_ARRAY_JOB_ID" ]; then touch started; exec sleep 600; fi;'
        "until [ -e started ]; do sleep 0.1; done; exit 75"
    )
    array = slurm.submit("--array=0-1", TRAIN, "sh", "-c", task)

    def states():
        listing = slurm.cluster.run("squeue", "--noheader", "--array", "--format=%T").stdout
        return (tmp_path / "started").exists() and "PENDING" in listing and sorted(listing.split())

    wait_until(
        lambda: "back into the queue" in "".join(map(Path.read_text, tmp_path.glob("slurm-*")))
    )
    assert wait_until(states, "a task to be requeued") == ["PENDING", "RUNNING"]
    slurm.cluster.run("scancel", array.number)


@pytest.mark.long
def test_slurms_own_warning_reaches_the_ranks(slurm, config):
    job = slurm.submit("--nodes=2", "--time=3", TRAIN, PROGRAM, "train", config, *ENDLESS)
    job.wait_for("goes back into the queue")
    assert "asking all ranks to save and stop" in job.log
    assert "stopped at step" in job.log


def test_mpirun_inside_an_allocation_and_the_built_in_evaluator(slurm, stepwell, config, location):
    slurm.cluster.processes.environment.pop("OMPI_MCA_plm_rsh_agent")
    train = [PROGRAM, "train", config]
    trainer = slurm.submit("--nodes=2", TRAIN, "--launcher", "mpirun", "--", *train)
    evaluator = slurm.submit(EVALUATE, location, "val")
    trainer.wait_for_state("COMPLETED")
    evaluator.wait_for_state("COMPLETED")
    scored = [(item["ranks"], "accuracy" in item["metrics"]) for item in stepwell.ls(location)]
    assert scored == [(2, True)] * 4


def test_a_lone_task_needs_no_mpi_where_pmix_is_the_default(slurm, config, tmp_path):
    without_modules = shutil.copy(PROGRAM, tmp_path)
    srun = ["srun", "--mpi=pmix", "-N"]
    assert "MPI" not in slurm.cluster.run(*srun, 1, without_modules, "train", config).stderr
    several = slurm.cluster.run(*srun, 2, without_modules, "train", config, "train.steps=50")
    assert "own links in place of MPI: n1 has no libstepwell_mpi.so" in several.stderr


def test_plain_srun_takes_mpi_where_it_can_and_does_without(
    slurm, stepwell, config, location, undisturbed
):
    links = "stepwell's TCP links on eth0"
    plugins = {"none": links, "pmi2": links, "pmix": "Open MPI"}
    for steps, (plugin, carrier) in zip((20, 30, 40), plugins.items(), strict=True):
        train = (PROGRAM, "train", config, f"train.steps={steps}")
        job = slurm.cluster.run("srun", "-N3", f"--mpi={plugin}", *train)
        assert job.stderr.count(f"gradients are summed through {carrier}") == 1
        assert ("does not work with srun --mpi=pmi2" in job.stderr) == (plugin == "pmi2")
    assert [item["ranks"] for item in stepwell.ls(location)] == [3] * 4
    assert stepwell.weights_digest(location) == undisturbed()

    script = (
        "srun",
        "-N2",
        "-n4",
        "--overcommit",
        sys.executable,
        SCRIPTS / "carried_job.py",
        "py",
    )
    assert slurm.cluster.run(*script, env=ENVIRONMENT).stdout == "4 ranks, without MPI\n"
    sweep = (PROGRAM, "sweep", config, "run=sweep", "sweep.seed=[1, 2, 3]")
    slurm.cluster.run("srun", "-N2", *sweep)
    assert [stepwell.ls(f"sweep/seed={seed}")[-1]["ranks"] for seed in (1, 2, 3)] == [1] * 3


def test_under_launch_tasks_need_neither_mpi_nor_a_shared_folder(slurm, stepwell, config, location):
    apart = ["sh", "-c", 'export HOME=/dev/null RANK=$SLURM_PROCID; cd /proc && exec "$@"', "sh"]
    train = [*apart, PROGRAM, "train", config, *ENDLESS]
    job = slurm.submit("--nodes=3", TRAIN, "--mpi=none", "--", *train)
    stepwell.wait_for_step(location, 100)
    os.kill(job.rank_pid(1), signal.SIGKILL)
    job.wait_for("resumed from step")
    assert "the job failed: rank 1 (n2)" in job.log
    slurm.cluster.run("scancel", "--batch", "--signal=TERM", job.number)
    job.wait_for("stopped at step")


@pytest.mark.parametrize("options", [[], ["--batch", "--signal=TERM"], ["--full", "--signal=TERM"]])
def test_scancel_leaves_time_to_save(slurm, stepwell, config, location, options):
    job = slurm.submit("--nodes=2", TRAIN, PROGRAM, "train", config, *ENDLESS)
    stepwell.wait_for_step(location, 100)
    slurm.cluster.run("scancel", *options, job.number)
    job.wait_for_state("CANCELLED", "FAILED")
    job.wait_for("stopped at step")
    assert stepwell.status(location)["state"] == "stopped"


def test_says_why_nothing_was_saved_when_term_reaches_srun(slurm, stepwell, config, location):
    job = slurm.submit("--nodes=2", TRAIN, PROGRAM, "train", config, *ENDLESS)
    stepwell.wait_for_step(location, 100)
    os.kill(job.pid_of("srun"), signal.SIGTERM)
    job.wait_for("srun was sent TERM")


def test_a_heterogeneous_job_uses_the_components_that_are_named(
    processes, stepwell, config, tmp_path
):
    def launch(name, *options):
        return f"{PROGRAM} launch {' '.join(options)} -- {PROGRAM} train {config} run={name}\n"

    script = tmp_path / "parts.sbatch"
    script.write_text(
        "#!/bin/sh\n#SBATCH --nodes=1\n#SBATCH hetjob\n#SBATCH --nodes=2\n"
        + launch("first")
        + launch("second", "--het-group", "1")
        + launch("refused", "--het-group=0,1", "-n", "2")
        + launch("both", "--het-group=0-1")
        + "echo over\n"
    )
    # Only the backfill scheduler starts such a job.
    job = Slurm(Cluster(processes), backfill_seconds=1).submit(script)
    job.wait_for("over\n")
    assert [stepwell.ls(name)[-1]["ranks"] for name in ("first", "second", "both")] == [1, 2, 3]
    assert job.log.count("only the first of this Slurm job's 2 components") == 1
    assert "the 3 tasks that Slurm has planned" in job.log
