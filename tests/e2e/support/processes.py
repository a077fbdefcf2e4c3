"""Starts processes, waits for what they print, and ends them after the test."""

import contextlib
import os
import re
import signal
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

# Only a failing test waits this long.
DEADLINE = int(os.environ.get("STEPWELL_TEST_DEADLINE", "120"))

INHERITED = ("PATH", "LD_LIBRARY_PATH", "ASAN_OPTIONS", "LSAN_OPTIONS", "TSAN_OPTIONS")
RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMIX_RANK", "RANK")

# Every descendant of a started process carries this variable, whatever group or parent it gets.
MARK = "STEPWELL_TEST_PROCESS"

VERDICT = re.compile(r"Exit code: +(\d+)|exited on signal (\d+)")


def clean_environment(folder):
    """No credentials, no metadata look-ups, and MPI on loopback and shared memory only."""
    home = folder / "home"
    home.mkdir(exist_ok=True)
    return {name: os.environ[name] for name in INHERITED if name in os.environ} | {
        "HOME": str(home),
        "LC_ALL": "C.UTF-8",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_GCE_CHECK": "true",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,vader",
        # A killed mpirun would leave its files in /dev/shm.
        "OMPI_MCA_btl_vader_backing_directory": str(folder),
        "OMPI_MCA_btl_tcp_if_include": "lo",
        "OMPI_MCA_oob_tcp_if_include": "lo",
        "OMPI_MCA_mpi_yield_when_idle": "1",
        "OMPI_MCA_odls_base_sigkill_timeout": "0",
    }


def wait_until(condition, what="the condition", timeout=DEADLINE):
    """Returns the first true value of condition()."""
    deadline = time.monotonic() + timeout
    pause = 0.005
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout} s for {what}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.1)
    return value


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def environment_of(pid):
    try:
        text = Path(f"/proc/{pid}/environ").read_bytes().decode(errors="replace")
    except OSError:
        return {}
    return dict(item.partition("=")[::2] for item in text.split("\0"))


class Process:
    """A process in a session of its own, with its output in files."""

    def __init__(self, command, stem, environment, **popen):
        self.command = [str(word) for word in command]
        self._mark = uuid.uuid4().hex
        self._out, self._err = stem.with_suffix(".out"), stem.with_suffix(".err")
        with self._out.open("wb") as out, self._err.open("wb") as err:
            options = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err} | popen
            self._popen = subprocess.Popen(
                self.command,
                env=environment | {MARK: self._mark},
                start_new_session=True,
                **options,
            )
        self.pid = self._popen.pid

    @property
    def stdout(self):
        return self._out.read_bytes().decode(errors="replace")

    @property
    def stderr(self):
        return self._err.read_bytes().decode(errors="replace")

    @property
    def output(self):
        return self.stdout + self.stderr

    @property
    def status(self):
        """None while it runs; minus the signal's number if one killed it."""
        return self._popen.poll()

    def wait(self, expect=0, timeout=DEADLINE):
        """Waits for the end and checks the status, unless `expect` is None. Returns self."""
        deadline = time.monotonic() + timeout
        while (status := self._wait_briefly()) is None:
            assert time.monotonic() < deadline, f"still runs after {timeout} s:\n{self.describe()}"
        assert expect in (None, status), f"exit status {status}, not {expect}:\n{self.describe()}"
        return self

    def _wait_briefly(self):
        """Open MPI 4.1 now and then deadlocks after an abort, with its verdict already printed."""
        verdict = self.command[0] == "mpirun" and VERDICT.search(self.stderr)
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._popen.wait(5)
        if verdict and self.family() == [self.pid]:
            self.kill()
            self._popen.returncode = int(verdict[1]) if verdict[1] else 128 + int(verdict[2])
        return self.status

    def wait_for(self, text, count=1, timeout=DEADLINE):
        """Waits until `text` has been printed `count` times, on either stream."""

        def printed():
            ended = self.status is not None
            found = self.output.count(text) >= count
            assert found or not ended, f"ended without printing {text!r}:\n{self.describe()}"
            return found

        wait_until(printed, f"{text!r} from {self.command}", timeout)
        return self

    def send(self, number):
        """Signals this process alone."""
        self._popen.send_signal(number)

    def family(self):
        """The ids of this process and its living descendants, orphans included."""
        pids = (int(name) for name in os.listdir("/proc") if name.isdigit())
        return [pid for pid in pids if environment_of(pid).get(MARK) == self._mark]

    def find_rank(self, rank):
        for pid in sorted(self.family()):
            if str(rank) in map(environment_of(pid).get, RANK_VARIABLES):
                return pid
        return None

    def rank_pid(self, rank):
        """The id of a rank below this launcher, once it exists."""

        def find():
            assert self.status is None, f"ended before rank {rank} was found:\n{self.describe()}"
            return self.find_rank(rank)

        return wait_until(find, f"rank {rank} to start")

    def kill(self):
        """Kills the whole family, and waits until it is gone."""

        def gone():
            pids = self.family()
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            return not pids

        self._popen.kill()
        self._popen.wait()
        wait_until(gone, "killed processes to end")

    def describe(self):
        return f"$ {' '.join(self.command)}\n{self.stdout[-2000:]}{self.stderr[-6000:]}"


class Processes:
    """Owns the processes of one test. They start in `folder`."""

    def __init__(self, folder, environment):
        self.folder = folder
        self.environment = environment
        self._logs = Path(tempfile.mkdtemp(prefix="output-", dir=folder))
        self._started = []

    def start(self, *command, env=None, **popen):
        """`env` adds variables; other keywords go to subprocess.Popen."""
        stem = self._logs / str(len(self._started))
        popen.setdefault("cwd", self.folder)
        # Two mpiruns with one TMPDIR can remove each other's session folder.
        stem.mkdir()
        variables = {"TMPDIR": str(stem)} | self.environment | (env or {})
        self._started.append(Process(command, stem, variables, **popen))
        return self._started[-1]

    def run(self, *command, expect=0, timeout=DEADLINE, **options):
        return self.start(*command, **options).wait(expect, timeout)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            process.kill()
        # pytest shows this only for a test that failed. Of a polled command, the last call will do.
        distinct = {tuple(process.command): process for process in self._started}
        for process in list(distinct.values())[-20:]:
            print(process.describe())
