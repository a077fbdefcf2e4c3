"""Elastic jobs across three hosts, under mpirun and srun, end with the undisturbed weights."""

import contextlib
import os
import re
import signal
from pathlib import Path

import pytest
from support.cluster import Cluster, Slurm
from support.processes import environment_of, wait_until
from support.program import PROGRAM, ROOT
from support.workload import ENDLESS

long = pytest.mark.long

ELASTIC = (*ENDLESS, "train.elastic=true", "timeouts.rank=3s", "timeouts.owner=2s")


@pytest.fixture
def cluster(processes):
    return Cluster(processes)


@pytest.fixture
def training(cluster, config, stepwell, location):
    """Rank R begins on host n(R+1)."""

    def start(*options, hosts="n1:1,n2:1,n3:1", wrapper=()):
        launch = [PROGRAM, "launch", "--elastic", "--hosts", hosts, *options]
        job = cluster.start(*launch, "--", *wrapper, PROGRAM, "train", config, *ELASTIC)
        stepwell.wait_for_step(location, 100)
        return job

    return start


@pytest.fixture
def saves_with(stepwell, location):
    """Waits for a new checkpoint of so many ranks."""

    def wait(ranks):
        before = stepwell.steps(location)[-1]

        def saved():
            last = stepwell.ls(location)[-1]
            return last["step"] > before and last["ranks"] == ranks

        wait_until(saved, f"a checkpoint of {ranks} ranks")

    return wait


@pytest.fixture
def is_undisturbed(stepwell, location, undisturbed):
    def check():
        step = stepwell.steps(location)[-1]
        return stepwell.weights_digest(location) == undisturbed(f"train.steps={step}")

    return check


@pytest.fixture
def stop(cluster, is_undisturbed):
    def check(job, restarts=0):
        cluster.send(job, signal.SIGTERM)
        job.wait(75)
        assert job.stderr.count("resumed from step") == restarts
        assert is_undisturbed()

    return check


def member_on(cluster, host, job):
    return min(p for p in cluster.pids_on(host, job) if "STEPWELL_MEMBER" in environment_of(p))


def name_of(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/comm").read_text().strip()


def agent_of(member):
    return int(re.search(r"PPid:\t(\d+)", Path(f"/proc/{member}/status").read_text())[1])


def test_rank_0s_host_dies_and_a_spare_takes_over(cluster, training, saves_with, stop):
    job = training("-n", 2)
    cluster.power_off("n1", job)
    job.wait_for("with 1 rank: rank 0 (n1)")
    job.wait_for("starting a replacement on n3")
    job.wait_for("1 rank joined")
    saves_with(2)
    stop(job)


@long
@pytest.mark.parametrize("host", ["n1", "n3"])
@pytest.mark.parametrize("fault", ["power", "freeze", "cable"])
def test_a_host_is_lost_and_comes_back(cluster, training, saves_with, stop, fault, host):
    job = training("--host-timeout", "10s")
    old = member_on(cluster, host, job)
    if fault == "freeze":
        (cluster.root / f"run/down-{host}").touch()
        cluster.signal_host(host, job, signal.SIGSTOP)
    elif fault == "power":
        cluster.power_off(host, job)
    else:
        cluster.cut_off(host)
    job.wait_for(f"with 2 ranks: rank {int(host[1]) - 1} ({host})")
    saves_with(2)
    if fault == "freeze":
        (cluster.root / f"run/down-{host}").unlink()
        cluster.signal_host(host, job, signal.SIGCONT)
    else:
        cluster.heal(host)
    saves_with(3)
    wait_until(lambda: old not in job.family(), "the old rank to end")
    stop(job)


@long
@pytest.mark.parametrize("host", ["n1", "n3"])
def test_a_host_that_reaches_only_launch_is_left_out(cluster, training, saves_with, stop, host):
    job = training()
    rules = "ip saddr 10.77.0.254 accept; ip saddr 10.77.0.0/24 iifname eth0 drop;"
    table = f"table inet cut {{ chain in {{ type filter hook input priority 0; {rules} }}; }}"
    cluster.run("ip", "netns", "exec", host, "nft", table)
    # Its replacement cannot join either, and the others must outlive that.
    job.wait_for("with 2 ranks", 2)
    saves_with(2)
    cluster.heal(host)
    saves_with(3)
    stop(job)


def test_a_host_on_notice_leaves_and_nothing_of_the_job_stays(cluster, training, saves_with, stop):
    job = training("-n", 2, "--min-ranks", 2)
    os.kill(agent_of(member_on(cluster, "n1", job)), signal.SIGTERM)
    job.wait_for("rank 0 (n1) left on notice; 1 rank joined")
    wait_until(lambda: not cluster.pids_on("n1", job), "n1 to be empty")
    cluster.power_off("n1", job)
    saves_with(2)
    stop(job)
    assert "warning" not in job.stderr


@long
def test_a_killed_agent_takes_its_ranks_along(cluster, training, saves_with, stop):
    job = training(hosts="n1:2,n2:2")
    old = member_on(cluster, "n2", job)
    os.kill(agent_of(old), signal.SIGKILL)
    job.wait_for("with 2 ranks")
    wait_until(lambda: old not in job.family(), "the old rank to end")
    saves_with(4)
    stop(job)


@long
def test_a_host_that_keeps_failing_gives_way_to_a_spare(cluster, training, saves_with, stop):
    job = training("-n", 2)
    for count, host in ((1, "n2"), (2, "n3")):
        os.kill(member_on(cluster, "n2", job), signal.SIGKILL)
        job.wait_for("1 rank joined", count)
        assert re.findall(r"starting a replacement on (\w+)", job.stderr)[-1] == host
        saves_with(2)
    stop(job)


@long
def test_replacements_that_keep_dying_come_to_an_end(cluster, training, saves_with, stop, tmp_path):
    job = training(wrapper=["sh", "-c", '[ ! -e broken ] && exec "$@"', "sh"])
    (tmp_path / "broken").touch()
    os.kill(member_on(cluster, "n2", job), signal.SIGKILL)
    job.wait_for("8 replacements in a row failed on n2")
    saves_with(2)
    stop(job)
    assert job.stderr.count("starting a replacement") == 8


@long
def test_below_min_ranks_the_job_restarts_without_the_host(cluster, training, saves_with, stop):
    job = training("-n", 2, "--min-ranks", 2)
    cluster.power_off("n2", job)
    job.wait_for("which leaves 1 rank, and --min-ranks is 2")
    job.wait_for("leaving out n2")
    job.wait_for("resumed from step")
    saves_with(2)
    stop(job, restarts=1)


@pytest.mark.parametrize("fault", ["killed", pytest.param("cut off", marks=long)])
def test_nothing_outlives_launch(cluster, training, fault):
    job = training("--max-restarts", 0)
    ranks = [member_on(cluster, host, job) for host in ("n1", "n2", "n3")]
    os.kill(ranks[1], signal.SIGSTOP)
    if fault == "killed":
        cluster.send(job, signal.SIGKILL)
    else:
        # Frozen, it cannot end the stand-ins for ssh, which would take the agents along.
        cluster.send(job, signal.SIGSTOP)
        cluster.run("ip", "address", "flush", "dev", "switch")
        wait_until(lambda: not set(ranks) & set(job.family()), "the ranks to end")
        cluster.send(job, signal.SIGKILL)
        job.send(signal.SIGCONT)  # nsenter stops when its command does
    # Open MPI's daemons, below the stand-in for ssh, do not notice a silent mpirun.
    others = {"orted", "agent", "sh"} if fault == "cut off" else set()
    wait_until(lambda: set(map(name_of, job.family())) <= others, "the job's processes to end")


def test_ranks_get_the_users_variables_and_not_the_agents(cluster, processes):
    show = 'echo "$(hostname) $A $OMPI_COMM_WORLD_LOCAL_RANK ${PMIX_RANK:-none} $TMPDIR"'
    options = ["--elastic", "--hosts", "n1:2,localhost:1", "-x", "A=b", "--map-by", "node"]
    folder = str(processes.folder)
    job = cluster.run(PROGRAM, "launch", *options, "--", "sh", "-c", show, env={"TMPDIR": folder})
    expected = [
        f"{host} b {slot} none {folder}" for host, slot in (("head", 0), ("n1", 0), ("n1", 1))
    ]
    assert sorted(job.stdout.splitlines()) == expected
    assert "ignores --map-by node" in job.stderr


@pytest.mark.parametrize("launcher", ["srun", pytest.param("mpirun", marks=long)])
def test_under_slurm(
    cluster, environment, config, stepwell, location, saves_with, is_undisturbed, launcher
):
    environment["STEPWELL"] = str(PROGRAM)
    environment.pop("OMPI_MCA_plm_rsh_agent")
    script = ROOT / "scripts/slurm/train.sbatch"
    train = [PROGRAM, "train", config, *ELASTIC]
    job = Slurm(cluster).submit("--nodes=3", script, "--launcher", launcher, "--", *train)
    stepwell.wait_for_step(location, 100)
    os.kill(member_on(cluster, "n1", job), signal.SIGKILL)
    job.wait_for("1 rank joined")
    # The replacement needs a new step of Slurm's.
    os.kill(agent_of(member_on(cluster, "n2", job)), signal.SIGKILL)
    job.wait_for("1 rank joined", 2)
    saves_with(3)
    cluster.run("scancel", "--batch", "--signal=TERM", job.number)
    job.wait_for("stopped at step")
    job.wait_for_state("CANCELLED", "FAILED")
    assert job.field("ExitCode") == "75:0"
    assert "resumed from step" not in job.log
    assert "STEP 1.0" not in job.log  # the first start, which is ended quietly
    assert is_undisturbed()
