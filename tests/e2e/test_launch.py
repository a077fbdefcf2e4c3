"""`stepwell launch` on one host, with real mpirun and with none."""

import json
import os
import shutil
import signal
import sys

import pytest
from support.processes import is_alive, wait_until
from support.program import PROGRAM
from support.workload import ENDLESS

# A rank that speaks the library's side of the protocol, for orders of events that training would
# give only by chance.
SCRIPTED_RANK = """
import json, os, pathlib, signal, sys, time
rank, restart = int(os.environ["OMPI_COMM_WORLD_RANK"]), int(os.environ["STEPWELL_RESTART_COUNT"])
def say(text, stream=1): os.write(stream, (text + "\\n").encode())
def event(kind, **fields):
    token = os.environ["STEPWELL_LAUNCH_TOKEN"]
    say(f"@stepwell {token} {json.dumps({'event': kind} | fields)}", 2)
def ready(): event("rank", rank=rank, host="here", pid=os.getpid())
def wait_for_file(name):
    while not os.path.exists(name): time.sleep(0.01)
"""


@pytest.fixture
def scripted(stepwell):
    def start(script, *options, ranks=2):
        command = [sys.executable, "-c", SCRIPTED_RANK + script]
        return stepwell.start("launch", "-n", ranks, *options, "--", *command)

    return start


@pytest.fixture
def training(stepwell, config, location):
    def start(*options, overrides=()):
        train = [PROGRAM, "train", config, *ENDLESS, *overrides]
        job = stepwell.start("launch", "-n", 2, *options, "--", *train)
        stepwell.wait_for_step(location, 100)
        return job

    return start


@pytest.fixture
def stop_and_compare(stepwell, location, undisturbed):
    def check(job, number=signal.SIGTERM):
        job.send(number)
        job.wait(75)
        step = stepwell.steps(location)[-1]
        assert f"stopped at step {step}" in job.stdout
        assert stepwell.weights_digest(location) == undisturbed(f"train.steps={step}")
        assert not job.family()

    return check


def test_trains_to_the_end_with_the_weights_of_one_rank(stepwell, config, location, undisturbed):
    job = stepwell.run("launch", "-n", 3, "--", PROGRAM, "train", config)
    assert stepwell.weights_digest(location) == undisturbed()
    assert "@stepwell" not in job.output
    assert "restart" not in job.stderr


def test_restarts_after_each_killed_rank(stepwell, location, training, stop_and_compare):
    job = training()
    for count, rank in enumerate([1, 0, 1, 0, 1], start=1):
        os.kill(job.rank_pid(rank), signal.SIGKILL)
        job.wait_for("resumed from step", count)
        stepwell.wait_for_step(location, stepwell.steps(location)[-1] + 1)
        failure = [line for line in job.stderr.splitlines() if "the job failed" in line][-1]
        assert f"rank {rank} (" in failure
        assert f"restart {count} now" in job.stderr
    stop_and_compare(job)


@pytest.mark.parametrize("rank", [0, 1])
def test_kills_a_frozen_rank_and_restarts(training, stop_and_compare, rank):
    job = training(overrides=["timeouts.rank=3s"])
    frozen = job.rank_pid(rank)
    os.kill(frozen, signal.SIGSTOP)
    job.wait_for("resumed from step")
    assert not is_alive(frozen)
    assert f"the job failed: rank {rank} (" in job.stderr
    stop_and_compare(job)


@pytest.mark.parametrize(
    ("number", "options"),
    [
        (signal.SIGINT, []),
        (signal.SIGUSR1, []),
        (signal.SIGUSR2, ["--signal", "USR2"]),
        (signal.SIGXCPU, ["--signal", "SIGXCPU"]),
    ],
)
def test_a_signal_saves_and_stops(training, stop_and_compare, number, options):
    job = training(*options)
    stop_and_compare(job, number)
    assert "restart" not in job.stderr


@pytest.fixture
def no_mpirun(environment, tmp_path):
    (tmp_path / "bin").mkdir()
    for name in ("sh", "sleep", "true"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    # As in the shell of `srun --pty`, whose step is no concern of these ranks.
    environment.update(PATH=str(tmp_path / "bin"), SLURM_STEP_NUM_TASKS="4", PMIX_RANK="0")


@pytest.mark.usefixtures("no_mpirun")
def test_one_host_needs_no_mpirun(training, stop_and_compare):
    job = training(overrides=["timeouts.rank=3s"])
    for count, number in enumerate([signal.SIGKILL, signal.SIGSTOP], start=1):
        os.kill(job.rank_pid(1), number)
        job.wait_for("resumed from step", count)
    assert job.stderr.count("the job failed: rank 1 (") == 2
    stop_and_compare(job)


@pytest.mark.usefixtures("no_mpirun")
def test_without_mpirun_statuses_options_and_orphans_are_seen_to(stepwell):
    script = 'echo "$RANK $A"; [ "$RANK" = 0 ] || exit 4; exec sleep 1000'
    job = stepwell.run("launch", "-n", 2, "-x", "A=b", "--", "sh", "-c", script, expect=4)
    assert sorted(job.stdout.splitlines()) == ["0 b", "1 b"]
    assert "not restarting: exit status 4" in job.stderr and not job.family()
    for options, words in [(["--map-by", "core"], "--map-by"), (["--hosts", "n1,n2"], "mpirun")]:
        assert words in stepwell.run("launch", "-n", 2, *options, "--", "true", expect=2).stderr

    sleeper = [sys.executable, "-c", "import time; print('ready', flush=True); time.sleep(1000)"]
    job = stepwell.start("launch", "-n", 2, "--", *sleeper).wait_for("ready", 2)
    job.send(signal.SIGKILL)
    wait_until(lambda: not job.family(), "the ranks to end")


def test_a_terminals_ctrl_c_does_not_reach_mpirun(stepwell, location, training):
    job = training()
    os.killpg(job.pid, signal.SIGINT)
    job.wait(75)
    assert stepwell.status(location)["state"] == "stopped"


def test_does_not_retry_a_bad_config(stepwell, config, location):
    job = stepwell.run("launch", "-n", 2, "--", PROGRAM, "train", config, "sede=1", expect=2)
    assert "sede" in job.stderr
    assert "not restarting: exit status 2" in job.stderr
    assert "restart 1" not in job.stderr
    assert not os.path.exists(location)


def test_does_not_retry_a_run_that_another_job_owns(stepwell, config, location):
    owner = stepwell.start("train", config, *ENDLESS)
    stepwell.wait_for_step(location, 100)
    job = stepwell.run("launch", "-n", 2, "--", PROGRAM, "train", config, *ENDLESS, expect=5)
    assert f"process {owner.pid}" in job.stderr
    assert "restart 1" not in job.stderr


def test_gives_up_when_restarts_bring_no_progress(scripted):
    script = "ready(); event('started', step=7); sys.exit(1)"
    job = scripted(script, "--max-restarts", 50, ranks=1).wait(1)
    assert "restart 3 of 50 in 2 s" in job.stderr
    assert "3 restarts in a row brought no new checkpoint" in job.stderr


def test_tells_a_restart_to_expect_a_run_only_after_a_checkpoint(scripted):
    script = """
say(f"expect {os.environ.get('STEPWELL_EXPECT_RUN')}")
event("started", step=0)
if restart == 1: event("published", step=5)
sys.exit(restart < 2)
"""
    lines = scripted(script, ranks=1).wait().stdout.splitlines()
    assert [line for line in lines if "expect" in line] == ["expect None"] * 2 + ["expect 1"]


def test_a_stopped_job_whose_launcher_hangs_still_ends_with_75(scripted):
    script = "event('finished', outcome='stopped'); wait_for_file('never')"
    assert not scripted(script, "--stop-timeout", "300ms", ranks=1).wait(75).family()


def test_restarts_any_command_up_to_the_limit(stepwell):
    command = ["sh", "-c", "echo try $STEPWELL_RESTART_COUNT; exit 9"]
    job = stepwell.run("launch", "-n", 1, "--max-restarts", 2, "--", *command, expect=9)
    assert job.stdout == "try 0\ntry 1\ntry 2\n"


def test_holds_the_signal_until_every_rank_catches_it(scripted, tmp_path):
    job = scripted("""
if rank == 1: wait_for_file("go")
signal.signal(signal.SIGUSR1, lambda *_: pathlib.Path(f"caught-{rank}").touch())
ready(); say("ready")
wait_for_file("caught-0"); wait_for_file("caught-1")
sys.exit(75)
""")
    job.wait_for("ready").send(signal.SIGTERM)
    job.wait_for("asking all ranks to save and stop")
    (tmp_path / "go").touch()
    job.wait(75)
    assert (tmp_path / "caught-1").exists()


DEAF_RANK = """
for number in (signal.SIGUSR1, signal.SIGTERM): signal.signal(number, signal.SIG_IGN)
ready(); say("ready"); time.sleep(1000)
"""


def test_a_second_ctrl_c_kills_at_once(scripted):
    job = scripted(DEAF_RANK).wait_for("ready", 2)
    job.send(signal.SIGINT)
    job.wait_for("press Ctrl-C again").send(signal.SIGINT)
    job.wait(130)
    assert not job.family()


def test_a_stop_has_a_deadline_and_no_restart(scripted):
    job = scripted(DEAF_RANK, "--stop-timeout", "300ms").wait_for("ready", 2)
    job.send(signal.SIGTERM)
    job.wait(1)
    assert "has not stopped within 300 ms" in job.stderr
    assert "restart" not in job.stderr
    assert not job.family()


def test_a_stop_during_the_back_off_ends_it(stepwell):
    job = stepwell.start("launch", "-n", 1, "--max-restarts", 50, "--", "false")
    job.wait_for("restart 3 of 50 in 2 s").send(signal.SIGTERM)
    job.wait(75)
    assert "restart 4" not in job.stderr


def test_clears_away_a_hung_mpirun_and_what_the_ranks_started(scripted, processes):
    bystander = processes.start("sleep", "1000")
    job = scripted(
        """
import subprocess
if restart == 0:
    subprocess.Popen(["sleep", "1000"], start_new_session=True)
    event("failed", status=1, ranks=[0], hosts=["here"], message="rank 0 gave up")
    say("told", 2); wait_for_file("told")
    os.kill(os.getppid(), signal.SIGSTOP); os.kill(os.getpid(), signal.SIGSTOP)
""",
        ranks=1,
    )
    job.wait_for("told")
    (processes.folder / "told").touch()
    job.wait(0)
    assert "the job failed: rank 0 gave up" in job.stderr
    assert not job.family()
    assert bystander.status is None


def test_a_killed_launch_leaves_no_rank_behind(scripted):
    job = scripted(DEAF_RANK).wait_for("ready", 2)
    job.send(signal.SIGKILL)
    wait_until(lambda: not job.family(), "the ranks to end")


def test_passes_a_progress_bar_on_before_its_line_ends(scripted):
    script = "os.write(2, b'\\r10%'); ready(); os.write(2, b'\\r20%'); wait_for_file('never')"
    job = scripted(script, ranks=1).wait_for("20%")
    assert job.stderr.endswith("\r10%\r20%")


def test_passes_options_on_and_leaves_the_commands_words_alone(stepwell, tmp_path):
    (tmp_path / "my hosts").write_bytes(b"\xef\xbb\xbf# here\r\nlocalhost slots=2\r\n")
    words = [":", "--mca", "a", "it's $HOME", "", "-n", "--"]
    script = "import json, os, sys; print(json.dumps([os.environ['COLOUR'], *sys.argv[1:]]))"
    options = ["-hostfile", "my hosts", "-x", "COLOUR=red", "-np", 1, "--tag-output"]
    job = stepwell.run("launch", *options, "--", sys.executable, "-c", script, *words)
    assert json.loads(job.stdout.partition("<stdout>:")[2].splitlines()[0]) == ["red", *words]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-n", 2, "true"], "after `--`"),
        (["--", "true"], "how many ranks"),
        (["-n", 0, "--", "true"], "-n needs a whole number"),
        (["-n", 2, "--min-ranks", 3, "--", "true"], "--min-ranks needs a whole number from 1 to 2"),
        (["-n", 2, "--hosts", "localhost:1", "--", "true"], "too few for 2 ranks"),
        (["-n", 2, "--hostfile", "absent", "--", "true"], "cannot read the hostfile absent"),
        (["-n", 2, "--signal", "KILL", "--", "true"], "KILL"),
        (["-n", 2, "--launcher", "srun", "--", "true"], "needs a Slurm allocation"),
        (["-n", 2, "--", "no-such-program"], "not in PATH"),
        (["-n", 2, "--no-such-option", "--", "true"], "--no-such-option"),
    ],
)
def test_bad_usage_exits_2(stepwell, arguments, message):
    job = stepwell.run("launch", *arguments, expect=2)
    assert message in job.stderr
    assert "restart 1" not in job.stderr


def replace_mpirun(environment, folder, script):
    (folder / "bin").mkdir()
    (folder / "bin" / "mpirun").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "bin" / "mpirun").chmod(0o755)
    environment["PATH"] = f"{folder}/bin:{environment['PATH']}"


def test_an_mpirun_that_hangs_after_its_abort_is_ended(stepwell, environment, tmp_path):
    replace_mpirun(environment, tmp_path, f'{shutil.which("mpirun")} "$@"; sleep 1000')
    ended = stepwell.run("launch", "-n", 2, "--max-restarts", 0, "--", "false", expect=1)
    assert "the job has been aborted" in ended.stderr


def test_probes_of_hosts_share_no_session_folder(stepwell, environment, tmp_path):
    replace_mpirun(environment, tmp_path, 'case "$*" in *" true") echo "$TMPDIR" >>folders; esac')
    stepwell.run("launch", "--hosts", "n1,n2,n3", "--", "my-trainer")
    folders = (tmp_path / "folders").read_text().split()
    assert len(set(folders)) == 3 and not any(map(os.path.exists, folders))


# A host does not answer while there is a file down-HOST. Each start of the job is recorded, and
# runs the script start-N if there is one.
MPIRUN_WITH_OUTAGES = """#!/bin/sh
hosts=$(echo "$*" | sed 's/.*--host \\([^ ]*\\).*/\\1/')
case "$*" in *" true")
  host=${hosts%:*}
  if [ -e "down-once-$host" ]; then rm "down-once-$host"; exit 1; fi
  exec test ! -e "down-$host" ;;
esac
echo "$hosts" >>starts
if [ -e "start-$STEPWELL_RESTART_COUNT" ]; then . "./start-$STEPWELL_RESTART_COUNT"; fi
"""


@pytest.fixture
def starts_through_outages(stepwell, environment, tmp_path):
    program = tmp_path / "bin" / "mpirun"
    program.parent.mkdir()
    program.write_text(MPIRUN_WITH_OUTAGES)
    program.chmod(0o755)
    environment["PATH"] = f"{program.parent}:{environment['PATH']}"

    def run(*options):
        stepwell.run("launch", "--hosts", "a,b,c", "--max-restarts", 1, *options, "--", "trainer")
        return (tmp_path / "starts").read_text().split()

    return run


def test_a_host_that_is_back_stands_in_for_the_next_to_fail(starts_through_outages, tmp_path):
    (tmp_path / "down-once-a").touch()
    (tmp_path / "start-0").write_text("touch down-b; exit 1")
    assert starts_through_outages("--min-ranks", 2) == ["b:1,c:1", "a:1,c:1"]


def test_an_outage_of_all_hosts_costs_none_of_them(starts_through_outages, tmp_path):
    for host in "abc":
        (tmp_path / f"down-once-{host}").touch()
    assert starts_through_outages("--min-ranks", 1) == ["a:1,b:1,c:1"]
