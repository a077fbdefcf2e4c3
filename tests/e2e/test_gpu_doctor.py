"""`doctor` with no location on a GPU, or on the stand-in for one."""

import os
import re
import shutil
import signal

import pytest
from support.doctor import Report
from support.gpus import AS_OWN_HOST, REAL_GPUS, STAND_IN, gpu_variables, stand_in_only
from support.processes import wait_until
from support.program import PROGRAM, ROOT, mpirun

DOCTOR = (PROGRAM, "doctor", "--json", "--size", "1MiB")
ON_GPU = ("driver", "GPU copy", "GPU kernels", "NCCL")


@pytest.fixture(autouse=True)
def scratch(environment, tmp_path):
    """The test's TMPDIR."""
    folder = tmp_path / "scratch"
    folder.mkdir()
    environment |= gpu_variables(tmp_path) | {"TMPDIR": str(folder)}
    return folder


def outcomes(report):
    return [report.outcome[name] for name in ON_GPU]


def test_it_saves_and_restores_more_than_one_pinned_piece(stepwell, scratch):
    requeued = {"SLURM_RESTART_COUNT": "1"}
    text = stepwell.run("doctor", "--size", "70000001", env=requeued).stdout
    for name in ON_GPU:
        assert re.search(rf"^ok +{name} ", text, re.M), text
    assert re.search(r"66\.8 MiB on GPU 0 .* restored with the same bytes", text)
    assert re.search(r"this installation is safe for a run(, with|$)", text)
    assert os.listdir(scratch) == []


def test_ranks_sum_over_nccl_and_only_one_prints(processes):
    shared = [AS_OWN_HOST] if REAL_GPUS == 1 else []
    report = Report(processes.run(*mpirun(2), *shared, *DOCTOR))
    assert outcomes(report) == ["ok"] * 4
    assert report.detail["NCCL sum"] == "2 GPUs sum correctly"


@stand_in_only
@pytest.mark.skipif((ROOT / "programs").exists(), reason="a bundle has libraries of its own")
def test_saving_loads_nothing_of_nvidias_but_the_driver(processes, tmp_path):
    driver = tmp_path / "driver"
    driver.mkdir()
    shutil.copy(STAND_IN / "libcuda.so.1", driver)
    alone = {"LD_LIBRARY_PATH": str(driver), "CUDA_HOME": str(driver), "LD_DEBUG": "files"}
    # A system's own NCCL must not be found.
    shutil.copy(
        re.search(r"\S+/libm\.so\.6", processes.run("ldd", PROGRAM).stdout)[0],
        driver / "libnccl.so.2",
    )
    process = processes.run(*DOCTOR, env=alone | {"STAND_IN_DRIVER": "12000"})
    report = Report(process)
    assert outcomes(report) == ["ok", "ok", "ok", "warning"]
    assert "Install PyTorch for CUDA beside stepwell" in report.detail["NCCL"]
    loaded = re.findall(r"calling init: (\S*/lib(?:cu(?!rl)|nv)\S*)", process.stderr)
    assert loaded == [str(driver / "libcuda.so.1")]


@stand_in_only
@pytest.mark.parametrize(
    ("setting", "status", "check", "outcome", "words"),
    [
        ("CUDA_VISIBLE_DEVICES=", 0, "driver", "warning", "Ask the scheduler for one"),
        ("STAND_IN_DRIVER=11080", 2, "driver", "failed", "supports CUDA 11.8.*Update it"),
        ("STAND_IN_FAIL=cuInit:1:802", 1, "driver", "failed", "nvidia-fabricmanager"),
        ("STAND_IN_MEMORY=500000", 2, "GPU copy", "failed", "too little memory.*--size"),
        ("STAND_IN_PIN=0", 0, "GPU copy", "warning", "same bytes.*not pinned"),
        ("STAND_IN_FAIL=corrupt:2", 1, "GPU copy", "failed", r"byte \d+ changed"),
        ("STAND_IN_FAIL=corrupt:3", 1, "GPU copy", "failed", r"byte \d+ changed"),
        ("STAND_IN_FAIL=corrupt:6", 1, "GPU kernels", "failed", "got a wrong sum"),
        ("TMPDIR=/nowhere", 1, "GPU copy", "failed", "set TMPDIR"),
        ("CUDA_DISABLE_PTX_JIT=1", 0, "GPU kernels", "warning", "Unset CUDA_DISABLE_PTX_JIT"),
        ("STAND_IN_FAIL=crash:1", 1, "GPU kernels", "failed", "illegal memory access"),
        ("STAND_IN_FAIL=ncclCommInitRankConfig:1", 1, "NCCL", "failed", "NCCL_DEBUG=WARN"),
    ],
)
def test_each_fault_is_named_with_its_fix(
    processes, scratch, setting, status, check, outcome, words
):
    report = Report(processes.run("env", setting, *DOCTOR, expect=status))
    assert report.outcome[check] == outcome and re.search(words, report.detail[check]), report.json
    assert report.failed[:1] == ([check] if status else [])
    assert os.listdir(scratch) == []


@stand_in_only
@pytest.mark.parametrize(
    ("setting", "status", "check", "words"),
    [
        ("STAND_IN_FAIL=cuDevicePrimaryCtxRetain:1:46", 1, "driver", r"^rank 1 .*CUDA error 46"),
        ("STAND_IN_NCCL=21805", 2, "NCCL sum", r"rank 1 \S+ has NCCL 2\.18\.5"),
        ("STAND_IN_FAIL=network:1", 1, "NCCL sum", r"rank 1 .*a network error"),
        ("CUDA_VISIBLE_DEVICES=0", 0, "NCCL sum", "ranks 0-1 share GPU 0"),
    ],
)
def test_a_fault_of_another_rank_is_named(processes, setting, status, check, words):
    job = (*mpirun(1), *DOCTOR, ":", "-n", "1", "env", setting, *DOCTOR)
    report = Report(processes.run(*job, expect=status))
    assert re.search(words, report.detail[check]), report.json
    assert report.failed == ([check] if status else [])


@stand_in_only
@pytest.mark.long
def test_launch_does_not_take_its_checkpoints_for_a_job(stepwell):
    broken = {"STAND_IN_FAIL": "crash:1"}
    log = stepwell.run("launch", "-n", 1, "--", *DOCTOR, env=broken, expect=1).stderr
    assert "brought no new checkpoint" in log


@stand_in_only
def test_ctrl_c_leaves_nothing(stepwell, scratch):
    process = stepwell.start("doctor")
    wait_until(lambda: os.listdir(scratch), "its folder")
    process.send(signal.SIGINT)
    process.wait(130)
    assert os.listdir(scratch) == []
