"""Ranks that find each other without MPI: started by hand on this host, or as pods on three."""

import os
import re
import signal

import pytest
from support.cluster import HOSTS, SUBNET, Cluster
from support.processes import wait_until
from support.program import BUILD, PROGRAM
from support.python import free_port, python_under
from support.workload import ENDLESS

SECRET = "a secret of twenty-nine bytes"
KILLED = -signal.SIGKILL


@pytest.fixture
def rank(processes):
    """Starts one process of tests/transport/rank.cpp, with the variables of a job on this host."""
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}

    def start(number, actions="sum", size=2, cwd=processes.folder, **variables):
        place = {"RANK": str(number), "WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size)}
        command = [BUILD / "transport_rank", *actions.split()]
        return processes.start(*command, env=job | place | variables, cwd=cwd)

    return start


def assert_summed(*ranks):
    total = sum(range(len(ranks) + 1))
    for number, process in enumerate(ranks):
        line = f"rank {number} of {len(ranks)}: sum {total}, one host true, MPI loaded false\n"
        assert process.wait().stdout == line


def invitations(tmp_path):
    return [file for file in tmp_path.rglob("*meeting-*") if "." not in file.name[1:]]


def test_the_invitation_is_private_and_goes_once_all_have_come(rank, tmp_path):
    first = rank(0, size=3)
    (file,) = wait_until(lambda: invitations(tmp_path))
    assert file.stat().st_mode & 0o777 == 0o600
    assert_summed(first, rank(1, size=3), rank(2, size=3))
    assert not invitations(tmp_path)


@pytest.mark.parametrize("fault", ["open to others", "another user's"])
def test_an_invitation_that_is_not_private_is_not_followed(rank, tmp_path, fault):
    if fault == "another user's" and os.geteuid() != 0:
        pytest.skip("needs the right to give a file away")
    first, copy = rank(0), tmp_path / "other/.cache/stepwell"
    (file,) = wait_until(lambda: invitations(tmp_path))
    copy.mkdir(parents=True)
    (copied := copy / file.name).write_bytes(file.read_bytes())
    copied.chmod(0o644 if fault == "open to others" else 0o600)
    if fault == "another user's":
        os.chown(copied, 12345, -1)
    apart = {"HOME": str(tmp_path / "other"), "cwd": copy}
    assert "has not found rank 0" in rank(1, TIMEOUT="300 ms", **apart).wait(1).stderr
    copied.chmod(0o600)
    os.chown(copied, os.geteuid(), -1)
    assert_summed(first, rank(1, **apart))


def test_what_a_killed_attempt_left_does_not_mislead_the_next(rank, tmp_path):
    killed = rank(0, size=3)
    wait_until(lambda: invitations(tmp_path))
    early = rank(1, size=3)
    killed.kill()
    late = rank(2, size=3)
    assert_summed(rank(0, size=3), early, late)


def test_without_a_shared_home_the_working_folder_serves(rank, tmp_path):
    (tmp_path / "other").mkdir()
    assert_summed(rank(0), rank(1, HOME=str(tmp_path / "other")))
    assert_summed(rank(0, HOME="/dev/null"), rank(1))
    assert not invitations(tmp_path)


def test_only_the_same_secret_admits_a_rank(rank, tmp_path):
    first = rank(0, STEPWELL_SECRET=SECRET)
    wrong = rank(1, STEPWELL_SECRET=SECRET.upper(), TIMEOUT="500 ms").wait(1)
    assert "the same STEPWELL_SECRET" in wrong.stderr and SECRET not in wrong.stderr.lower()
    assert "one STEPWELL_SECRET" in rank(1, TIMEOUT="100 ms").wait(1).stderr
    assert first.status is None and not invitations(tmp_path)
    # As a file of Kubernetes' secrets may end.
    assert_summed(first, rank(1, STEPWELL_SECRET=f"{SECRET}\n"))


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"STEPWELL_SECRET": "hunter2"}, "at least 16 characters"),
        ({"MASTER_PORT": "70000"}, "MASTER_PORT is '70000'"),
        ({"RANK": "2"}, "rank 2 of 2"),
        ({"WORLD_SIZE": "two"}, "WORLD_SIZE is 'two'"),
    ],
)
def test_bad_variables_exit_2(rank, variables, words):
    assert words in rank(0, **variables).wait(2).stderr


def test_without_master_addr_a_process_says_that_it_is_alone(rank):
    alone = rank(1, MASTER_ADDR="").wait()
    assert "rank 0 of 1" in alone.stdout and "MASTER_ADDR is not set" in alone.stderr


def test_all_who_wait_learn_who_is_missing(rank):
    waiting = rank(1, size=4)
    for process in (rank(0, size=4, TIMEOUT="2 s"), waiting):
        assert "ranks 2-3 of 4 did not come within 2 s" in process.wait(1).stderr


def test_a_stray_process_is_turned_away_and_the_job_goes_on(rank, tmp_path):
    first = rank(0, size=3)
    wait_until(lambda: invitations(tmp_path))
    assert "a MASTER_PORT that is free" in rank(0, size=3).wait(1).stderr
    assert "as rank 1 of 2, but rank 0 as one of 3" in rank(1).wait(2).stderr
    twins = [rank(1, size=3), rank(1, size=3)]
    (replaced,) = wait_until(lambda: [twin for twin in twins if twin.status is not None])
    assert "has come as rank 1" in replaced.wait(2).stderr
    twins.remove(replaced)
    assert_summed(first, *twins, rank(2, size=3))


@pytest.mark.parametrize("lost", [0, 1])
def test_a_rank_that_ends_between_two_runs_is_named_at_once(rank, lost):
    ranks = [rank(number, "sum kill" if number == lost else "sum sum") for number in (0, 1)]
    ranks.pop(lost).wait(KILLED)
    error = ranks[0].wait(1, timeout=20).stderr
    assert re.search(rf"rank {lost} \(\S+\) has ended|link between ranks . and {lost} broke", error)


def test_ranks_that_stop_leave_together_but_not_at_any_cost(rank):
    for process in [rank(number, "sum 75") for number in (0, 1)]:
        assert process.wait(75).stderr == ""
    hung = rank(0, "sum hang")
    assert "waited 2 s for rank 0 to exit" in rank(1, "sum 75", TIMEOUT="2 s").wait(75).stderr
    hung.kill()
    rank(0, "sum hang")
    assert rank(1, "sum broken 75").wait(75).stderr == ""


def test_a_program_without_python_under_torchrun(
    processes, config, stepwell, location, undisturbed
):
    job = processes.run(*python_under("torchrun", 3), "--no-python", PROGRAM, "train", config)
    assert job.stderr.count("gradients are summed through shared memory\n") == 1
    assert stepwell.ls(location)[-1]["ranks"] == 3
    assert stepwell.weights_digest(location) == undisturbed()


@pytest.fixture
def cluster(processes):
    return Cluster(processes)


@pytest.fixture
def pods(cluster, tmp_path):
    """Starts an Indexed Job, whose pods share neither their home nor their working folder."""

    def start(*command, indexes=(0, 1, 2), **variables):
        job = {"WORLD_SIZE": "3", "MASTER_ADDR": "n1", "STEPWELL_SECRET": SECRET} | variables
        started = []
        for index in indexes:
            (own := tmp_path / f"pod-{index}").mkdir(exist_ok=True)
            place = {"JOB_COMPLETION_INDEX": str(index), "HOME": str(own)}
            line = f"cd {own} && exec {' '.join(map(str, command))}"
            started.append(cluster.start(cluster.agent, HOSTS[index], line, env=job | place))
        return started

    return start


def test_pods_meet_lose_one_and_resume(cluster, pods, stepwell, config, location, undisturbed):
    train = (PROGRAM, "train", config, *ENDLESS, "timeouts.owner=1s")
    # A pod has no name until it runs.
    names = cluster.root / "run/hosts"
    others = pods(*train, indexes=(1, 2), MASTER_ADDR="job-0.job")
    wait_until(lambda: all(map(cluster.pids_on, HOSTS[1:], others)))
    with names.open("a") as file:
        file.write(f"{SUBNET}.1 job-0.job\n")
    (first,) = pods(*train, indexes=(0,), MASTER_ADDR="job-0.job")
    stepwell.wait_for_step(location, 100)
    assert "gradients are summed through stepwell's TCP links on eth0\n" in first.stderr
    assert "the sums go" not in first.stderr

    cluster.signal_host("n3", others[1], signal.SIGKILL)
    for pod in (first, others[0]):
        pod.wait(1)
    assert "rank 2 (n3)" in first.stderr
    steps = f"train.steps={stepwell.steps(location)[-1] + 50}"
    for pod in pods(*train, steps):
        pod.wait()
    assert stepwell.ls(location)[-1]["ranks"] == 3
    assert stepwell.weights_digest(location) == undisturbed(steps)
    assert not cluster.run("grep", "-rl", SECRET, location, expect=None).stdout


# Each host gets a second network. Virtual links have no speed of their own, so /sys states one.
FAST_NETWORK = """
ip link add fast up type bridge
for number in 1 2 3; do
  ip link add fast-$number master fast up type veth peer name ib0 netns n$number
  ip -n n$number address add 10.88.0.$number/24 dev ib0
  ip -n n$number link set ib0 up
done
"""
HARDWARE = """
mount -t tmpfs tmpfs /sys/class; cd /sys/class; mkdir -p net/eth0 net/ib0 infiniband/mlx5_0/ports/1
echo 1000 >net/eth0/speed; echo 100000 >net/ib0/speed
echo "$PORT_STATE" >infiniband/mlx5_0/ports/1/state
"""


def test_a_faster_network_that_goes_unused_is_warned_of(cluster, pods, config):
    cluster.run("sh", "-ec", FAST_NETWORK)
    for host in HOSTS:
        cluster.set_profile(host, HARDWARE)

    def log(name, **variables):
        ranks = pods(PROGRAM, "train", config, f"run={config.parent}/{name}", **variables)
        return "".join(pod.wait().stderr for pod in ranks)

    slow = log("slow", STEPWELL_INTERFACE="eth0", PORT_STATE="1: DOWN")
    assert slow.count("warning: the sums go") == 1 and "InfiniBand" not in slow
    assert re.search(r"eth0 \(1 Gbit/s\), though n\d has ib0 \(100 Gbit/s\).*INTERFACE=ib0", slow)
    fast = log("fast", STEPWELL_INTERFACE="ib0", PORT_STATE="1: DOWN")
    assert "TCP links on ib0" in fast and "the sums go" not in fast
    assert "InfiniBand or RoCE (mlx5_0)" in log("rdma", PORT_STATE="4: ACTIVE")
