"""Jobs across three hosts, which are network namespaces, end with the undisturbed weights."""

import os
import re
import signal
from pathlib import Path

import pytest
from support.cluster import HOSTS, SUBNET, Cluster, require_programs
from support.gpus import gpu_variables, stand_in_only
from support.program import PROGRAM
from support.workload import ENDLESS

TIMEOUTS = ("timeouts.rank=3s", "timeouts.owner=2s")


@pytest.fixture
def cluster(processes):
    return Cluster(processes)


@pytest.fixture
def launch(cluster, config):
    def start(*overrides, options=(), wrapper=()):
        train = [*wrapper, PROGRAM, "train", config, *overrides]
        return cluster.start(PROGRAM, "launch", "--hosts", ",".join(HOSTS), *options, "--", *train)

    return start


@pytest.fixture
def training(launch, stepwell, location):
    def start(*options):
        job = launch(*ENDLESS, *TIMEOUTS, options=options)
        stepwell.wait_for_step(location, 100)
        return job

    return start


@pytest.fixture
def recovers(cluster, stepwell, location, undisturbed):
    """Checks that the job trains on after `restarts` restarts, and stops it."""

    def check(job, ranks, restarts=1):
        job.wait_for("resumed from step", restarts)
        stepwell.wait_for_step(location, stepwell.steps(location)[-1] + 1)
        cluster.send(job, signal.SIGTERM)
        job.wait(75)
        last = stepwell.ls(location)[-1]
        assert last["ranks"] == ranks
        assert stepwell.weights_digest(location) == undisturbed(f"train.steps={last['step']}")

    return check


def assert_blames_only(job, rank):
    """Rank R runs on host n(R+1)."""
    failures = re.findall("the job failed: (.*)", job.stderr)
    assert failures
    for failure in failures:
        assert failure.startswith((f"rank {rank} ({HOSTS[rank]})", f"host {HOSTS[rank]} "))
    for line in re.findall("error: (.*)", job.stderr):
        assert set(re.findall(r"rank (\d) \(n\d\)", line)) <= {str(rank)}, line


@pytest.mark.parametrize(
    ("number", "rank"), [(signal.SIGKILL, 1), (signal.SIGSTOP, 2), (signal.SIGSTOP, 0)]
)
def test_a_killed_or_frozen_rank(training, recovers, number, rank):
    job = training()
    os.kill(job.rank_pid(rank), number)
    recovers(job, ranks=3)
    assert_blames_only(job, rank)


def test_a_partition(cluster, training, recovers):
    job = training("--min-ranks", 2, "--host-timeout", "5s")
    cluster.cut_off("n3")
    recovers(job, ranks=2)
    assert_blames_only(job, 2)
    assert "cannot start a process on n3" in job.stderr
    assert "Segmentation fault" not in job.stderr
    assert "leaving out n3; going on with 2 ranks" in job.stderr


def test_the_loss_of_the_masters_host(cluster, training, recovers):
    job = training("--min-ranks", 2)
    cluster.power_off("n1", job)
    recovers(job, ranks=2)
    assert_blames_only(job, 0)
    assert "cannot start a process on n1: connect to host n1: No route to host" in job.stderr


def test_the_loss_of_the_only_host(cluster, config, stepwell, location, recovers):
    options = ("-n", 2, "--hosts", "n1:2,n2:2", "--host-timeout", "5s")
    train = (PROGRAM, "train", config, *ENDLESS, *TIMEOUTS)
    job = cluster.start(PROGRAM, "launch", *options, "--", *train)
    stepwell.wait_for_step(location, 100)
    cluster.power_off("n1", job)
    recovers(job, ranks=2)
    assert "leaving out n1" in job.stderr


def test_a_host_that_keeps_failing_is_left_out(training, recovers):
    job = training("--min-ranks", 2)
    os.kill(job.rank_pid(1), signal.SIGKILL)
    job.wait_for("resumed from step")
    assert "leaving out" not in job.stderr
    os.kill(job.rank_pid(1), signal.SIGKILL)
    recovers(job, ranks=2, restarts=2)
    assert_blames_only(job, 1)
    assert "leaving out n2" in job.stderr


def test_a_host_that_is_down_and_needed_is_named(cluster, launch, location):
    (cluster.root / "run/down-n2").touch()
    job = launch(options=["--max-restarts", 1]).wait(1)
    assert "without n2 there is no room for 3 ranks (--min-ranks)" in job.stderr
    assert not os.path.exists(location)


def test_finds_a_master_with_several_interfaces_and_a_loopback_name(
    cluster, launch, stepwell, location, undisturbed
):
    # Like a container bridge, which has the same address on every host; and, listed first, an
    # address whose traffic from the other hosts vanishes.
    for host in HOSTS:
        cluster.run(
            *("ip", "netns", "exec", host, "sh", "-ec"),
            "ip link add docker0 index 100 up type veth peer name peer0; ip link set peer0 up;"
            "ip address add 172.17.0.1/16 dev docker0;"
            f"ip route add 10.66.0.0/16 via {SUBNET}.254",
        )
    cluster.run(
        *("ip", "netns", "exec", "n1", "sh", "-ec"),
        "ip address flush dev eth0; ip address add 10.66.1.1/32 dev eth0;"
        f"ip address add {SUBNET}.1/24 dev eth0",
    )
    cluster.set_profile(
        "n1",
        f"sed 's/^{SUBNET}.1 /127.0.1.1 /' /run/hosts >/run/hosts-n1 &&"
        "mount --bind /run/hosts-n1 /etc/hosts",
    )
    assert cluster.run(cluster.agent, "n1", "getent hosts n1").stdout.startswith("127.0.1.1")
    launch(options=["--max-restarts", 0]).wait()
    assert stepwell.weights_digest(location) == undisturbed()


def test_node_local_disks_save_and_resume_through_rank_0(
    cluster, launch, stepwell, location, undisturbed
):
    runs = Path(location).parent
    runs.mkdir()
    for host in ("n2", "n3"):
        cluster.set_profile(host, f"mount -t tmpfs tmpfs '{runs}'")
    first = launch("train.steps=20", options=["--max-restarts", 0]).wait()
    assert "cannot see" in first.stderr
    second = launch(options=["--max-restarts", 0]).wait()
    assert "resumed from step 20" in second.stderr
    stepwell.run("verify", location)
    assert [item["ranks"] for item in stepwell.ls(location)] == [3, 3, 3, 3]
    assert stepwell.weights_digest(location) == undisturbed()


def test_clocks_that_are_hours_apart_change_nothing(cluster, launch, stepwell, location, recovers):
    require_programs("faketime")
    # Both the date and the time since boot differ. libfaketime wrongly shifts monotonic timers
    # too, which is harmless only if dates go back, by less than the time since boot.
    script = """case $(hostname) in n1) h=5;; n2) h=17;; n3) h=11;; esac
        export FAKETIME=-${h}h DONT_FAKE_MONOTONIC=1 NO_FAKE_STAT=1
        export ASAN_OPTIONS=verify_asan_link_order=0:${ASAN_OPTIONS:-}
        exec unshare --time --monotonic $((h * 2 * 3600)) \
          env 'LD_PRELOAD=/usr/$LIB/faketime/libfaketimeMT.so.1' "$@"
    """
    job = launch(*ENDLESS, *TIMEOUTS, wrapper=["sh", "-c", script, "sh"])
    stepwell.wait_for_step(location, 100)
    os.kill(job.rank_pid(0), signal.SIGKILL)
    recovers(job, ranks=3)
    assert_blames_only(job, 0)
    assert job.stderr.count("the job failed") == 1
    # Rank 0 stamps the library's lines, and the head node those of `launch`.
    hours = {
        text: int(re.search(rf" (\d\d):\S+ {text}", job.stderr)[1])
        for text in ("resumed", "restart")
    }
    assert (hours["restart"] - hours["resumed"]) % 24 in (4, 5)


@pytest.mark.long
@stand_in_only
def test_a_host_whose_gpu_is_not_ready_gives_way_to_a_spare(
    cluster, launch, stepwell, location, environment, tmp_path
):
    environment |= gpu_variables(tmp_path)
    cluster.set_profile("n2", "export STAND_IN_FAIL=cuInit:1:802")
    job = launch("device=cuda", "transport=mpi", options=["-n", 2]).wait()
    assert "leaving out n2" in job.stderr and "nvidia-fabricmanager" in job.stderr
    assert stepwell.ls(location)[-1]["ranks"] == 2
