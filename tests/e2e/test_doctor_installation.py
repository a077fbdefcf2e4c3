"""`doctor` with no location, but for what needs a GPU."""

import importlib.util
import os
import re
import shutil
from pathlib import Path

import pytest
from support.doctor import Report
from support.gpus import without_driver
from support.job import require_mount_namespaces
from support.program import BUILD, PROGRAM, mpirun
from support.python import free_port

DOCTOR = (PROGRAM, "doctor", "--json")


@pytest.fixture(autouse=True)
def no_gpu(environment):
    environment["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture
def packaged(tmp_path):
    """The program where a wheel puts it, with no MPI module."""
    (tmp_path / "site-packages/stepwell").mkdir(parents=True)
    return Path(shutil.copy(PROGRAM, tmp_path / "site-packages/stepwell"))


@without_driver
def test_a_host_without_a_gpu_is_safe_and_says_what_was_not_tried(stepwell, processes):
    report = Report(processes.run(*DOCTOR))
    assert list(report.outcome) == [
        *("launcher", "MPI", "driver", "GPU copy", "GPU kernels", "NCCL", "limits", "network")
    ]
    assert report.outcome["driver"] == report.outcome["GPU copy"] == "skipped"
    assert report.detail["MPI"].startswith("Open MPI v")
    assert f"would use {shutil.which('mpirun')}" in report.detail["launcher"]
    assert (report.json["location"], report.json["ranks"]) == (None, [])
    assert "this installation is safe for a run on CPUs" in stepwell.run("doctor").stdout


def test_an_empty_location_is_not_taken_for_none(stepwell):
    assert stepwell.run("doctor", "", expect=2).stdout == ""
    assert "--size" in stepwell.run("doctor", "--size", "0", expect=2).stderr


@pytest.mark.parametrize("mpi", [True, False], ids=["MPI", "own links"])
def test_ranks_meet_and_sum(processes, mpi):
    report = Report(processes.run(*mpirun(2), *DOCTOR, env={} if mpi else {"STEPWELL_MPI": "off"}))
    meeting = "through MPI" if mpi else "through a file"
    assert f"started 2 ranks, which met {meeting}" in report.detail["launcher"]
    assert report.outcome["MPI"] == ("ok" if mpi else "skipped")
    assert report.outcome["allreduce exact"] == report.outcome["versions"] == "ok"
    assert report.outcome["NCCL sum"] == "skipped"
    assert [rank["sees_storage"] for rank in report.json["ranks"]] == [None, None]


def test_an_mpi_that_goes_unused_is_a_warning_and_none_is_not(processes, packaged, tmp_path):
    for launcher in ([], mpirun(2)):
        report = Report(processes.run(*launcher, packaged, *DOCTOR[1:]))
        assert report.outcome["MPI"] == "warning" and "build-mpi" in report.detail["MPI"]
    (tmp_path / "true").symlink_to(shutil.which("true"))
    report = Report(processes.run(packaged, *DOCTOR[1:], env={"PATH": str(tmp_path)}))
    assert report.outcome["MPI"] == "skipped" and "itself" in report.detail["launcher"]


@pytest.mark.parametrize(
    ("settings", "status", "check", "words"),
    [
        ("RANK=0 WORLD_SIZE=2", 0, "launcher", "MASTER_ADDR is not set"),
        ("JOB_COMPLETION_INDEX=1 MASTER_ADDR=127.0.0.1", 0, "launcher", "WORLD_SIZE is not set"),
        ("WORLD_SIZE=2 MASTER_ADDR=127.0.0.1", 0, "launcher", "RANK is not set"),
        ("RANK=2 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1", 2, "launcher", "ranks count from 0"),
        ("STEPWELL_INTERFACE=none0", 2, "network", "name one of: .*lo "),
    ],
)
def test_variables_that_cannot_work_are_named(processes, settings, status, check, words):
    port = {"MASTER_PORT": str(free_port())}
    report = Report(processes.run("env", *settings.split(), *DOCTOR, env=port, expect=status))
    assert report.outcome[check] == ("failed" if status else "warning")
    assert re.search(words, report.detail[check])


def test_low_limits_of_any_rank_are_named(processes):
    one = min(os.sched_getaffinity(0))
    low = ("sh", "-c", f'ulimit -n 500 && ulimit -f 1048576 && exec taskset -c {one} "$@"', "sh")
    report = Report(processes.run(*mpirun(1), *DOCTOR, ":", "-n", "1", *low, *DOCTOR))
    assert report.outcome["limits"] == "warning"
    found = re.search(r"rank 1 .*", report.detail["limits"])[0]
    assert "`ulimit -Hn` is 500" in found and "`ulimit -f` is 512" in found
    assert ("--bind-to none" in found) == (os.cpu_count() > 1)


def test_infiniband_needs_locked_memory_and_an_mpi(processes):
    require_mount_namespaces()
    port = "/sys/class/infiniband/mlx5_0/ports/1"
    host = f"mount -t tmpfs tmpfs /sys/class; mkdir -p {port}; echo '4: ACTIVE' >{port}/state"
    command = ("unshare", "--mount", "sh", "-ec", f'{host}; ulimit -l 64; exec "$@"', "sh", *DOCTOR)
    report = Report(processes.run(*command, env={"STEPWELL_MPI": "off"}))
    assert "`ulimit -l` is 64" in report.detail["limits"]
    assert report.outcome["network"] == "warning" and "mlx5_0" in report.detail["network"]


def test_nccl_is_the_copy_of_the_process_or_else_the_one_beside_pytorch(processes, packaged):
    real = Path(importlib.util.find_spec("torch").origin).parents[1] / "nvidia/nccl"
    if not real.exists():
        pytest.skip("this PyTorch has no NCCL")
    header = (real / "include/nccl.h").read_text()
    version = ".".join(re.findall(r"#define NCCL_(?:MAJOR|MINOR|PATCH) (\d+)", header))
    beside = packaged.parents[1] / "nvidia/nccl"
    beside.parent.mkdir()
    beside.symlink_to(real)
    found = Report(processes.run(packaged, *DOCTOR[1:])).detail["NCCL"]
    assert found.startswith(f"{version} in {beside}/lib/libnccl.so.2")

    beside.unlink()
    (beside / "lib").mkdir(parents=True)
    shutil.copy(BUILD / "libstepwell_mpi.so", beside / "lib/libnccl.so.2")
    assert "too old to have" in Report(processes.run(packaged, *DOCTOR[1:])).detail["NCCL"]
    loaded = {"LD_PRELOAD": str(real / "lib/libnccl.so.2")}
    found = Report(processes.run(packaged, *DOCTOR[1:], env=loaded)).detail["NCCL"]
    assert found.startswith(f"{version} in {real}/lib/libnccl.so.2")
