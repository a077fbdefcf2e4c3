"""Restarts from memory across hosts, which are network namespaces."""

import os
import signal

import pytest
from support.cluster import SUBNET, Cluster, Slurm
from support.processes import wait_until
from support.program import PROGRAM, ROOT
from support.snapshots import (
    buffers,
    damage_buffers,
    keepers,
    ranks_of,
    resumed_steps,
    waiting_standby,
)

IN_MEMORY = (
    *("train.steps=100000000", "checkpoint.every=1h", "checkpoint.in_memory=1"),
    *("timeouts.rank=3s", "timeouts.owner=2s"),
)


@pytest.fixture
def cluster(processes):
    return Cluster(processes)


@pytest.fixture
def training(cluster, config, stepwell, location):
    def start(*options, hosts="n1,n2,n3", wrapper=()):
        train = [*wrapper, PROGRAM, "train", config, *IN_MEMORY]
        job = cluster.start(PROGRAM, "launch", "--hosts", hosts, *options, "--", *train)
        wait_until(lambda: (stepwell.status(location).get("step") or 0) >= 20, "20 steps")
        return job

    return start


@pytest.fixture
def recovers(cluster, stepwell, location, undisturbed):
    def check(job, ranks):
        job.wait_for("resumed from step")
        cluster.send(job, signal.SIGTERM)
        job.wait(75)
        (step,) = resumed_steps(job)
        last = stepwell.ls(location)[-1]
        assert step >= 19 and last["ranks"] == ranks
        assert stepwell.weights_digest(location) == undisturbed(f"train.steps={last['step']}")

    return check


@pytest.mark.parametrize("host", ["n3", pytest.param("n1", marks=pytest.mark.long)])
def test_the_loss_of_a_host(cluster, training, recovers, host):
    job = training("--min-ranks", 2, "--standby")
    waiting_standby(job, 1, ranks=3)
    cluster.power_off(host, job)
    recovers(job, ranks=2)
    assert "on each of 3 hosts, so that any one of them can be lost" in job.stderr
    assert "the standby takes over" not in job.stderr


@pytest.mark.long
def test_a_partition_among_hosts_that_are_listed_by_address(cluster, training, recovers):
    hosts = ",".join(f"{SUBNET}.{number}" for number in (1, 2, 3))
    cluster.agent.write_text(
        cluster.agent.read_text().replace("host=$1", "host=n${1##*.}"),
    )
    job = training("--min-ranks", 2, "--host-timeout", "5s", hosts=hosts)
    cluster.cut_off("n2")
    recovers(job, ranks=2)


@pytest.mark.long
def test_a_job_on_one_host_keeps_its_copy_on_a_spare(cluster, training, recovers):
    job = training("-n", 2, hosts="n1:2,n2:2")
    cluster.power_off("n1", job)
    recovers(job, ranks=2)


@pytest.mark.long
def test_a_damaged_part_is_read_from_its_copy(training, recovers, tmp_path):
    held = ["sh", "-c", f'while [ -e {tmp_path}/hold ]; do sleep 0.01; done; exec "$0" "$@"']
    job = training(wrapper=held)
    (tmp_path / "hold").touch()
    os.kill(ranks_of(job, 0)[0], signal.SIGKILL)
    job.wait_for("restart 1")
    damage_buffers(keepers(job)[1])
    (tmp_path / "hold").unlink()
    recovers(job, ranks=3)
    assert "rank 1's part of the snapshot on n2 is of no use" in job.stderr


@pytest.mark.long
def test_under_slurm_with_a_standby(cluster, environment, config, stepwell, location, undisturbed):
    environment["STEPWELL"] = str(PROGRAM)
    train = ["--standby", "--", PROGRAM, "train", config, *IN_MEMORY]
    job = Slurm(cluster).submit("--nodes=2", ROOT / "scripts/slurm/train.sbatch", *train)
    family = job._sbatch
    job.wait_for("starting from step 0")
    wait_until(lambda: [len(buffers(one)) for one in keepers(family)] == [4, 4], "snapshots")
    wait_until(lambda: len(ranks_of(family, 1)) == 2, "the standby")
    os.kill(ranks_of(family, 0)[-1], signal.SIGKILL)
    job.wait_for("(from memory)")
    assert "the standby takes over" in job.log
    cluster.run("scancel", "--batch", "--signal=TERM", job.number)
    job.wait_for("stopped at step")
    wait_until(lambda: not family.family(), "the keepers and the standby to end")
    step = stepwell.steps(location)[-1]
    assert stepwell.weights_digest(location) == undisturbed(f"train.steps={step}")
