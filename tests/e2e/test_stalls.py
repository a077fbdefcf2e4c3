"""Jobs that sum their own gradients, and stand still: who is named, what is shown, and the end."""

import re
import signal

import pytest
from support.cluster import HOSTS, SUBNET, Cluster
from support.processes import Processes, clean_environment
from support.program import BUILD, PROGRAM, mpirun
from support.python import PACKAGES, SCRIPTS, start_script

pytestmark = pytest.mark.skipif(not PACKAGES.exists(), reason="this build has no Python package")

OWN_SUMS = BUILD / "own_sums"
SOURCE = (SCRIPTS / "stalling_job.py").read_text().splitlines()
SLEEP = len(SOURCE) - SOURCE[::-1].index("        time.sleep(600)")
HANG = f"rank 1 is in `read_a_batch`, stalling_job.py:{SLEEP}"
KINDS = ["ddp", "fsdp_over_tp", "pipeline", "gil", "gil_in_a_thread", "mismatch"]
KINDS += ["validation", "framework", "uneven", "loader", "impatient_pipeline"]


@pytest.fixture(scope="module")
def ended(tmp_path_factory):
    """Each kind's log, and its ranks' exit statuses."""
    folder = tmp_path_factory.mktemp("stalls")
    with Processes(folder, clean_environment(folder)) as processes:
        start_script(processes, "stalling_job.py", *KINDS).wait(timeout=300)
    return lambda kind: (
        (folder / f"{kind}.log").read_text(),
        set((folder / f"{kind}.status").read_text().split()),
    )


def verdict_in(log):
    (verdict,) = set(re.findall(r"error.*?(no step has ended .*)", log))
    return verdict


def blamed_in(verdict):
    return re.search(r" waits? in [^;]* for (ranks? [^(]*) \(", verdict)[1]


@pytest.mark.parametrize("kind", ["ddp", "fsdp_over_tp", "pipeline"])
def test_a_hung_rank_is_named_and_none_that_waits(ended, kind):
    log, statuses = ended(kind)
    verdict = verdict_in(log)
    assert "past timeouts.step" in verdict and HANG in verdict
    assert blamed_in(verdict) == "rank 1"
    assert statuses == {"1"}


def test_a_hung_loader_worker_shows_at_the_programs_own_line(ended):
    verdict = verdict_in(ended("loader")[0])
    assert blamed_in(verdict) == "rank 1"
    assert "rank 1 is in `__next__`, under `train`, stalling_job.py:" in verdict


def test_a_send_that_times_out_before_any_stall_still_shows_the_hang(ended):
    log, _ = ended("impatient_pipeline")
    error = re.search("error: .*But it was only waiting.*", log)[0]
    assert blamed_in(error) == "rank 1" and HANG in error


def test_equal_stacks_are_shown_once_before_the_job_ends(ended):
    log, _ = ended("ddp")
    assert re.search(r"stalled: .* ranks 0, 2 wait in all_reduce for rank 1 ", log)
    assert "ranks 0, 2 are in `backward`, under `<lambda>`, stalling_job.py:" in log
    assert re.findall(r"the stack of (.*?) \(", log) == ["rank 1", "ranks 0, 2"]
    assert log.index("the stack of") < log.index("past timeouts.step")


def test_a_stack_is_read_while_c_code_holds_the_gil(ended):
    verdict = verdict_in(ended("gil")[0])
    assert re.search(r"rank 1 is in `hold_the_gil`, \S+, while C code holds the GIL", verdict)
    log, _ = ended("gil_in_a_thread")
    assert blamed_in(verdict_in(log)) == "rank 1"
    assert re.search(r"another thread:\n.*`hold_the_gil`", log)


def test_mismatched_collectives_blame_nobody(ended):
    verdict = verdict_in(ended("mismatch")[0])
    assert "all ranks wait, in calls that do not match" in verdict
    assert "rank 0 is in all_reduce of Float" in verdict and "rank 1 is in barrier" in verdict


def test_undeclared_validation_is_noticed_and_goes_on(ended):
    log, statuses = ended("validation")
    assert "stalled: " in log and "steps go on" in log
    assert statuses == {"0"}


def test_uneven_steps_and_a_long_first_one_end_nothing_beside_the_other_jobs(ended):
    log, statuses = ended("uneven")
    assert statuses == {"0"} and "error" not in log


def test_the_job_ends_just_ahead_of_the_frameworks_timeout(ended):
    log, statuses = ended("framework")
    verdict = verdict_in(log)
    assert "own timeout is about to end the job" in verdict and HANG in verdict
    assert float(re.search(r"ended for ([\d.]+) s", verdict)[1]) >= 11
    assert statuses == {"1"}


def test_launch_restarts_a_hung_job(processes, stepwell):
    job = start_script(processes, "stalling_job.py", "hang", launcher="launch", ranks=2)
    job.wait(timeout=300)
    assert HANG in re.search("the job failed: (.*)", job.stderr)[1]
    assert "resumed from step 4" in job.stderr
    assert stepwell.steps("hang")[-1] == 10


@pytest.mark.long
def test_torchrun_ends_with_the_diagnosis(processes):
    job = start_script(processes, "stalling_job.py", "hang", launcher="torchrun", ranks=2).wait(1)
    assert HANG in verdict_in(job.stderr)


def test_a_stop_says_whom_it_waits_for(processes, location):
    launch = [PROGRAM, "launch", "-n", 2, "--stop-timeout", "3s", "--"]
    job = processes.start(*launch, OWN_SUMS, location, "spins", 0).wait_for("the job goes on")
    job.send(signal.SIGTERM)
    job.wait_for("the stop waits for rank 1 ").wait(None)
    assert "(--stop-timeout), so it is killed" in job.stderr


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("sleeps", r"ranks 0, 2 wait in MPI_Allreduce for rank 1 .*rank 1 is in `clock_nanosleep`"),
        ("spins", r"ranks 0, 2 wait in MPI_Allreduce for rank 1 .*rank 1 is in `spin`"),
        ("mismatch", r"calls that do not match.*rank 1 is in MPI_Barrier.*0, 2 are in MPI_Allred"),
    ],
)
def test_a_c_program_with_its_own_sums(processes, location, fault, said):
    job = processes.run(*mpirun(3), OWN_SUMS, location, fault, 5, expect=1)
    assert re.search(said, verdict_in(job.stderr))


def test_a_cut_in_the_network_of_the_sums_blames_no_rank(processes, stepwell, location):
    cluster = Cluster(processes)
    processes.environment.update(
        OMPI_MCA_btl_tcp_port_min_v4="20000", OMPI_MCA_btl_tcp_port_range_v4="100"
    )
    job = cluster.start("mpirun", "-H", ",".join(HOSTS), OWN_SUMS, location, "healthy", 5)
    stepwell.wait_for_state(location, "training")
    rule = f"ip daddr {SUBNET}.0/24 tcp %s 20000-20100 drop;"
    rules = f"type filter hook output priority 0; {rule % 'sport'} {rule % 'dport'}"
    cluster.run(
        "ip", "netns", "exec", "n2", "nft", f"table inet cut {{ chain out {{ {rules} }}; }}"
    )
    job.wait_for("past timeouts.step")
    assert "in the same call, so check the network" in verdict_in(job.stderr)


def test_launch_leaves_out_a_host_that_keeps_hanging(processes, location):
    cluster = Cluster(processes)
    launch = [PROGRAM, "launch", "--hosts", ",".join(HOSTS), "--min-ranks", 2, "--"]
    job = cluster.start(*launch, OWN_SUMS, location, "sleeps", 4)
    job.wait_for("leaving out n2")
    assert set(re.findall(r"the job failed: .* for rank 1 \((\w+)\)", job.stderr)) == {"n2"}
