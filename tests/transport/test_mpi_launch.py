"""How ranks start and exit under a real mpirun, and under launchers that cannot work."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
BUILD = Path(os.environ.get("STEPWELL_BUILD", HERE.parent.parent / "build")).resolve()
RANK = BUILD / "transport_rank"
MODULE = BUILD / "libstepwell_mpi.so"
MPIRUN = HERE / "mpirun.sh"


def environment(**variables: str) -> dict[str, str]:
    launchers = ("SLURM_", "PMI", "OMPI_", "MASTER_", "STEPWELL_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(launchers)}
    return kept | {"STEPWELL_BUILD": str(BUILD)} | variables


def run(*command: str | Path, **variables: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command,
        env=environment(**variables),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=100,
        check=False,
    )


def mpirun(*ranks: str, **variables: str) -> subprocess.CompletedProcess[str]:
    """Starts one rank for each shell command, in which $0 is the test program."""
    parts = [word for rank in ranks for word in (":", "-n", "1", "sh", "-c", rank, str(RANK))]
    return run(MPIRUN, *parts[1:], **variables)


def does(actions: str) -> str:
    return f'exec "$0" {actions}'


def need_unshare(*options: str) -> None:
    if shutil.which("unshare") is None or run("unshare", *options, "true").returncode != 0:
        pytest.skip("skipped: needs the right to make namespaces")


def test_without_a_launcher_mpi_is_not_loaded() -> None:
    result = run(RANK, "sum", SLURM_NTASKS="4", SLURM_PROCID="0")
    assert result.stdout == "rank 0 of 1: sum 1, one host true, MPI loaded false\n"


def test_a_group_serves_many_runs_and_a_forked_child_does_not_finalize() -> None:
    result = mpirun(*[does("sum fork sum-on-a-thread")] * 2)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.count("of 2: sum 3, one host true, MPI loaded true") == 4


@pytest.mark.parametrize("status", [2, 4, 5])
def test_a_failing_rank_ends_the_job_with_its_status(status: int) -> None:
    assert mpirun(does("sum hang"), does(f"sum {status}")).returncode == status


def test_a_stopped_job_exits_with_75() -> None:
    assert mpirun(*[does("sum 75")] * 2).returncode == 75


def test_a_broken_job_waits_for_nobody_at_exit() -> None:
    assert mpirun(does("sum hang"), does("sum broken 75")).returncode == 75


def test_waiting_at_exit_has_a_deadline() -> None:
    result = mpirun(does("sum hang"), "TIMEOUT=5s " + does("sum"))
    assert result.returncode == 1
    assert "waited 5 s for the others to exit" in result.stderr


def test_starting_has_a_deadline() -> None:
    result = mpirun(does("hang"), does("sum"), TIMEOUT="500 ms")
    assert result.returncode == 1
    assert f"rank 1 on {os.uname().nodename} has waited 500 ms for MPI to start" in result.stderr


def test_a_program_that_starts_mpi_itself_also_ends_it() -> None:
    result = mpirun(*[does("init sum finalize")] * 2)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.count("sum 3") == 2


@pytest.mark.parametrize(
    ("actions", "words"),
    [("init sum-on-a-thread", "MPI_THREAD_SERIALIZED"), ("init finalize sum", "MPI_Finalize")],
)
def test_an_mpi_that_cannot_be_used_is_refused(actions: str, words: str) -> None:
    result = mpirun(does(actions))
    assert result.returncode == 2
    assert words in result.stderr


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"SLURM_STEP_NUM_TASKS": "2"}, "does not name its job"),
        ({"SLURM_STEP_NUM_TASKS": "2", "PMI_RANK": "0", "PMI_SIZE": "2"}, "does not name its job"),
        ({"PMI_RANK": "1", "PMI_SIZE": "3"}, "MASTER_ADDR and one STEPWELL_SECRET"),
        ({"PMI_RANK": "1"}, "only MPI could tell of how many"),
        ({"PMI_RANK": "1", "PMI_SIZE": "3", "STEPWELL_MPI": "gone.so"}, "has no such file"),
    ],
)
def test_an_unknown_launcher_never_gives_a_group_of_one(
    variables: dict[str, str], words: str
) -> None:
    result = run(RANK, "sum", **variables)
    assert (result.returncode, result.stdout) == (2, "")
    assert words in result.stderr


def test_the_module_is_found_when_installed_and_must_match(tmp_path: Path) -> None:
    program = tmp_path / "bin" / "rank"
    module = tmp_path / "lib" / "stepwell" / MODULE.name
    program.parent.mkdir()
    module.parent.mkdir(parents=True)
    shutil.copy(RANK, program)

    def why_no_mpi(**variables: str) -> str:
        result = run(MPIRUN, "-n", "2", program, "sum", HOME=str(tmp_path), **variables)
        assert result.stdout.count("of 2: sum 3, one host true, MPI loaded false") == 2
        assert result.stderr.count("own links in place of MPI") == 1
        return result.stderr

    assert f"no {MODULE.name} in {program.parent} or {module.parent}" in why_no_mpi()
    module.write_text("not a library")
    assert "cannot load the MPI module" in why_no_mpi()
    source = tmp_path / "old.c"
    source.write_text(
        'const char* stepwell_mpi_version(void) { return "0.0.1"; }\n'
        "void* stepwell_mpi_functions(void) { return 0; }\n"
    )
    assert run("cc", "-shared", "-fPIC", "-o", module, source).returncode == 0
    assert "belongs to another stepwell" in why_no_mpi()

    shutil.copy(MODULE, module)
    assert "STEPWELL_MPI is off" in why_no_mpi(STEPWELL_MPI="off")
    link = tmp_path / "link"
    link.symlink_to(program)
    assert "sum 1, one host true, MPI loaded true" in run(MPIRUN, "-n", "1", link, "sum").stdout


def test_a_failed_build_leaves_the_module_as_it_was(tmp_path: Path) -> None:
    module = tmp_path / "site.so"
    build = (BUILD / "stepwell", "build-mpi", "--output", module)
    assert "for Open MPI" in run(*build).stdout
    good = module.read_bytes()
    for compiler, status, words in [("no-mpicc", 2, "module load"), ("cc", 1, "mpi.h")]:
        result = run(*build, "--mpicc", compiler)
        assert (result.returncode, words in result.stderr) == (status, True), result.stderr
    assert list(tmp_path.iterdir()) == [module] and module.read_bytes() == good
    result = mpirun(*[does("sum")] * 2, STEPWELL_MPI=str(module))
    assert result.stdout.count("sum 3, one host true, MPI loaded true") == 2


def test_ranks_with_other_host_names_are_other_hosts() -> None:
    need_unshare("--uts")
    elsewhere = """exec unshare --uts sh -c 'hostname other && exec "$0" sum' "$0" """
    result = mpirun(does("sum"), does("sum"), elsewhere, elsewhere)
    assert result.returncode == 0
    assert result.stdout.count("sum 10, one host false") == 4


def test_without_shared_memory_the_job_says_so_and_goes_on() -> None:
    # Room for MPI's own files, but not for the gradients.
    result = mpirun(*["ulimit -f 32768; " + does("sum")] * 2)
    assert result.returncode == 0
    assert result.stdout.count("sum 3, one host true") == 2
    assert result.stderr.count("cannot share memory") == 1
    assert "ulimit -f" in result.stderr


def test_a_small_dev_shm_is_enough_and_a_kill_leaves_no_gradients_there(tmp_path: Path) -> None:
    need_unshare("--mount")
    script = 'mount -t tmpfs -o size=1m tmpfs /dev/shm && "$@"; echo "$? left: [$(ls -A /dev/shm)]"'
    own_files = ("--mca", "btl_vader_backing_directory", str(tmp_path))
    job = (MPIRUN, *own_files, "-n", "2", RANK, "sum", "kill")
    result = run("unshare", "--mount", "sh", "-c", script, "sh", *job)
    assert "cannot share memory" not in result.stderr
    assert "sum 3" in result.stdout
    assert result.stdout.endswith("137 left: []\n")
