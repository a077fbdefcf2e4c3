"""`device: cuda`, on the stand-in for CUDA, or on as many real GPUs as STEPWELL_TEST_GPUS says."""

import json
import os
import random
import re
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.elastic import launch, members, wait_for_ranks
from support.gpus import (
    AS_OWN_HOST,
    REAL_GPUS,
    STAND_IN,
    gpu_variables,
    stand_in_only,
    without_driver,
)
from support.program import BUILD, PROGRAM, ROOT, mpirun
from support.workload import CLASSES, ENDLESS, FEATURES


class Gpus:
    """Trains the test's config on GPUs. If there are too few, NCCL takes each rank for a host."""

    def __init__(self, stepwell, config):
        self.stepwell = stepwell
        self.config = config

    def start(self, *overrides, ranks=None, own_hosts=None, **options):
        if own_hosts is None:
            own_hosts = (ranks or 1) > (REAL_GPUS or 4)
        launcher = [*(mpirun(ranks) if ranks else ()), *([AS_OWN_HOST] if own_hosts else ())]
        train = (PROGRAM, "train", self.config, "device=cuda", *overrides)
        return self.stepwell.processes.start(*launcher, *train, **options)

    def train(self, *overrides, expect=0, **options):
        return self.start(*overrides, **options).wait(expect)

    def undisturbed(self, *overrides):
        self.train("run=undisturbed", "checkpoint.every=1000000", *overrides)
        return self.stepwell.weights_digest("undisturbed")


@pytest.fixture
def gpus(stepwell, config, environment, tmp_path):
    environment |= gpu_variables(tmp_path)
    return Gpus(stepwell, config)


def weights(stepwell, run):
    folder = stepwell.processes.folder / f"export-{Path(run).name}"
    stepwell.run("export", run, folder)
    tensors = load_file(folder / "model.safetensors")
    return np.concatenate([tensor.ravel() for _, tensor in sorted(tensors.items())])


def assert_close(found, expected):
    assert np.linalg.norm(found - expected) < 1e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    "recipe",
    [(), ("train.lanes=3", "train.batch=50", "optimizer.kind=sgd", "optimizer.clip_norm=0.1")],
    ids=["plain", "idle ranks and short batches"],
)
def test_every_rank_count_and_transport_ends_with_the_same_bits(gpus, stepwell, recipe):
    expected = gpus.undisturbed(*recipe)
    for ranks, *transport in ((2,), (3,), (4,), (3, "transport=mpi")):
        run = f"r{ranks}-{len(transport)}"
        gpus.train(f"run={run}", *recipe, *transport, ranks=ranks)
        assert stepwell.weights_digest(run) == expected, run


def test_the_gpu_agrees_with_the_cpu_and_checkpoints_move_between_them(gpus, stepwell, config):
    stepwell.run("train", config, "run=cpu")
    gpus.train("run=gpu")
    gpus.train("run=fast", "train.reduce=fast", ranks=3)
    stepwell.run("train", config, "run=both", "train.steps=15", ranks=2)
    assert "resumed from step 15" in gpus.train("run=both", "train.steps=30", ranks=3).stderr
    assert "resumed from step 30" in stepwell.run("train", config, "run=both").stderr

    expected = weights(stepwell, "cpu")
    for run in ("gpu", "fast", "both"):
        assert_close(weights(stepwell, run), expected)
    assert stepwell.weights_digest("fast") != stepwell.weights_digest("gpu")
    on_cpu, on_gpu = (json.loads(stepwell.run("eval", r, "--json").stdout) for r in ("cpu", "gpu"))
    assert on_gpu["loss"] == pytest.approx(on_cpu["loss"], rel=1e-3)


def test_a_state_too_large_for_a_snapshot_streams_from_the_gpu(gpus, stepwell, location):
    wide = ("model.hidden=[80000]", "train.batch=2", "train.lanes=1", "train.steps=2")
    streamed = (*wide, "checkpoint.memory=16MiB")
    assert "does not fit in checkpoint.memory" in gpus.train(*streamed, "train.steps=1").stderr
    assert "resumed from step 1" in gpus.train(*streamed).stderr
    assert stepwell.weights_digest(location) == gpus.undisturbed(*wide)


def test_a_sweeps_trials_score_the_weights_on_the_gpu(gpus, stepwell, config, location):
    stepwell.run("sweep", config, "device=cuda", "sweep.seed=[1, 2]", "--jobs", 2)
    best = json.loads(stepwell.run("best", location, "--json").stdout)
    scored = json.loads(stepwell.run("eval", best["run"], "--step", best["id"], "--json").stdout)
    assert best["metrics"]["loss"] == scored["loss"]


@stand_in_only
def test_a_sweeps_slots_take_the_gpus_in_turn(gpus):
    full = {"STAND_IN_MEMORY": "10000", "STEPWELL_SLOT": "6"}
    assert "GPU 2 of" in gpus.train(env=full, expect=2).stderr


def test_kills_and_resizes_change_nothing(gpus, stepwell, location):
    dice = random.Random(5)
    endless = ("train.steps=100000000", "checkpoint.every=7", "keep.last=2")
    for ranks in (2, 1, 4, 3):
        newest = stepwell.steps(location)[-1:]
        process = gpus.start(*endless, ranks=ranks).wait_for("published")
        time.sleep(dice.uniform(0, 0.05))
        os.kill(process.rank_pid(dice.randrange(ranks)), signal.SIGKILL)
        assert process.wait(None).status != 0
        process.kill()
        assert [int(n) for n in re.findall(r"resumed from step (\d+)", process.stderr)] == newest

    stopped = gpus.start(*endless, ranks=2).wait_for("published")
    os.kill(stopped.rank_pid(1), signal.SIGUSR1)
    stopped.wait(75)
    steps = f"train.steps={stepwell.steps(location)[-1] + 10}"
    gpus.train(*endless, steps)
    stepwell.run("verify", location)
    assert stepwell.weights_digest(location) == gpus.undisturbed(steps)


def test_ranks_that_share_a_gpu_are_refused_unless_they_can_work(gpus, stepwell, location):
    one = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0] or "0"}
    refused = gpus.train(ranks=2, own_hosts=False, env=one, expect=2).stderr
    assert refused.count("ranks 0-1 share GPU 0") == 1 and "transport: mpi" in refused
    assert not Path(location).exists()
    gpus.train("transport=mpi", ranks=2, own_hosts=False, env=one)
    gpus.train("run=hosts", ranks=2, own_hosts=True, env=one)
    expected = gpus.undisturbed()
    assert stepwell.weights_digest(location) == stepwell.weights_digest("hosts") == expected


def test_a_frozen_rank_is_named_and_the_others_leave_nccl(gpus, stepwell, location):
    endless = ("train.steps=100000000", "checkpoint.every=7", "keep.last=2", "timeouts.rank=5s")
    process = gpus.start(*endless, ranks=2).wait_for("published")
    os.kill(process.rank_pid(1), signal.SIGSTOP)
    assert re.search(r"error: rank 1 \S+ froze", process.wait(1).stderr), process.stderr
    process.kill()
    steps = f"train.steps={stepwell.steps(location)[-1] + 10}"
    gpus.train(*endless, steps)
    assert stepwell.weights_digest(location) == gpus.undisturbed(steps)


def test_a_batch_that_is_too_large_for_any_gpu_is_refused(gpus, location, tmp_path):
    np.save(tmp_path / "inputs.npy", np.zeros((2**21, FEATURES), np.uint8))
    np.save(tmp_path / "labels.npy", np.arange(2**21) % CLASSES)
    data = [f"data.train.{name}={tmp_path}/{name}.npy" for name in ("inputs", "labels")]
    huge = ("train.lanes=1", f"train.batch={2**20}", f"model.hidden=[{2**18}]")
    refused = gpus.train(*data, *huge, expect=2).stderr
    assert "too little memory for a lane's activations" in refused
    assert not Path(location).exists()


def test_a_job_that_is_shown_no_gpu_is_refused(gpus, location):
    refused = gpus.train(env={"CUDA_VISIBLE_DEVICES": ""}, ranks=2, expect=2).stderr
    assert refused.count("has no GPU to use") == 1 and "CUDA_VISIBLE_DEVICES is ''" in refused
    assert not Path(location).exists()


@stand_in_only
@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("DRIVER", "11040", "is too old: it supports CUDA 11.4"),
        ("MEMORY", "10000", "too little memory for the training data: that takes 40"),
        ("FAIL", "cuMemAlloc_v2:16", "too little memory for the gradients"),
        ("FAIL", "cublasCreate:1", "too little memory (cublasCreate"),
        ("FAIL", "cuModuleLoadData:1:221", "libnvidia-ptxjitcompiler.so.1"),
    ],
)
def test_a_gpu_that_cannot_serve_is_refused_in_words(gpus, location, variable, value, words):
    assert words in gpus.train(env={f"STAND_IN_{variable}": value}, expect=2).stderr
    assert not Path(location).exists()


@stand_in_only
def test_ranks_may_have_the_drivers_of_cuda_12_and_13(gpus, stepwell, processes, config, location):
    train = (PROGRAM, "train", config, "device=cuda")
    oldest = ("STAND_IN_DRIVER=12000", "STAND_IN_CAPABILITY=50")
    processes.run(*mpirun(1), *train, ":", "-n", "1", "env", *oldest, *train)
    assert stepwell.weights_digest(location) == gpus.undisturbed()


@stand_in_only
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("cuDevicePrimaryCtxRetain:1:46", "whether another process has it"),
        ("cuDevicePrimaryCtxRetain:1:2", "whether another process has it"),
        ("cuInit:1:802", "nvidia-fabricmanager"),
    ],
)
def test_launch_tries_a_gpu_that_is_not_ready_again(gpus, stepwell, config, location, fault, words):
    once = 'if [ "$OMPI_COMM_WORLD_RANK" = 1 ] && mkdir failed; then export STAND_IN_FAIL=$0; fi'
    train = (PROGRAM, "train", config, "device=cuda")
    log = stepwell.run("launch", "-n", 2, "--", "sh", "-c", f'{once}; exec "$@"', fault, *train)
    assert re.search(rf"rank 1 .*\(CUDA error {fault.split(':')[2]}\).*{words}", log.stderr)
    assert stepwell.steps(location)[-1] == 40


@stand_in_only
@pytest.mark.parametrize(("variable", "value"), [("PIN", "0"), ("FAIL", "cuMemHostRegister_v2:6")])
def test_a_host_that_cannot_pin_memory_warns_and_saves(gpus, stepwell, location, variable, value):
    refusing = {f"STAND_IN_{variable}": value}
    assert gpus.train("train.steps=20", env=refusing).stderr.count("cannot pin memory") == 1
    assert "resumed from step 20" in gpus.train(env=refusing).stderr
    assert stepwell.weights_digest(location) == gpus.undisturbed()


@stand_in_only
@pytest.mark.long
def test_an_abort_that_never_returns_holds_up_neither_the_error_nor_the_exit(gpus):
    stuck = {"STAND_IN_FAIL": "network:50,ncclCommAbort:1"}
    failed = gpus.train(ranks=2, env=stuck, expect=1).stderr
    assert "a network error" in failed and "ncclCommAbort has not returned" in failed, failed


@stand_in_only
@pytest.mark.skipif((ROOT / "programs").exists(), reason="the program is a bundle's wrapper")
def test_nccl_and_cublas_are_found_in_pytorchs_packages(gpus, processes, config, tmp_path):
    site, driver = tmp_path / "site-packages", tmp_path / "driver"
    (site / "stepwell").mkdir(parents=True)
    driver.mkdir()
    (driver / "libcuda.so.1").symlink_to(STAND_IN / "libcuda.so.1")
    program = shutil.copy(PROGRAM, site / "stepwell")
    shutil.copy(BUILD / "libstepwell_mpi.so", site / "stepwell")
    # One on the loader's path that is no NCCL, and must not be preferred.
    libm = re.search(r"\S+/libm\.so\.6", processes.run("ldd", PROGRAM).stdout)[0]
    for name in ("libnccl.so.2", "libcublas.so.12"):
        shutil.copy(libm, driver / name)
    train = (*mpirun(2), program, "train", config, "device=cuda")
    alone = {"LD_LIBRARY_PATH": str(driver), "STAND_IN_DRIVER": "12080"}
    for title, file in [
        ("cuBLAS", "cublas/lib/libcublas.so.12"),
        ("NCCL", "nccl/lib/libnccl.so.2"),
    ]:
        assert f"cannot load {title}" in processes.run(*train, env=alone, expect=2).stderr
        (site / "nvidia" / file).parent.mkdir(parents=True)
        (site / "nvidia" / file).symlink_to(STAND_IN / "libcuda.so.1")
    processes.run(*train, env=alone)


@stand_in_only
def test_a_rank_with_another_nccl_is_named(gpus, processes, config):
    train = (PROGRAM, "train", config, "device=cuda")
    job = (*mpirun(2), *train, ":", "-n", "1", "env", "STAND_IN_NCCL=21805", *train)
    assert re.search(r"rank 2 \S+ has NCCL 2\.18\.5", processes.run(*job, expect=2).stderr)


@stand_in_only
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("network:50", r"seen from rank 1 .*NCCL failed on GPU 1 .*a network error"),
        ("silence:50", r"none has advanced .* in the gradient sum"),
        ("crash:350", r"rank 1 .*failed on GPU 1 .*illegal memory access"),
        ("hang:350", r"rank 1 \S+ is alive but never reached the gradient sum"),
    ],
    ids=["network error", "silent network", "kernel crash", "kernel hang"],
)
def test_a_failure_is_named_and_costs_nothing(gpus, stepwell, location, fault, words):
    faulty = {"STAND_IN_FAIL": fault, "STAND_IN_FAIL_RANK": "1"}
    patience = ["timeouts.rank=5s"] if fault.startswith(("silence", "hang")) else []
    failed = gpus.train(*patience, "train.rebalance=false", ranks=3, env=faulty, expect=1).stderr
    assert re.search(words, failed) and "misuse" not in failed, failed
    assert "resumed from step" in gpus.train(ranks=2).stderr
    assert stepwell.weights_digest(location) == gpus.undisturbed()


@without_driver
def test_without_a_driver_only_the_gpu_is_refused(stepwell, processes, config, location):
    refused = stepwell.run("train", config, "device=cuda", expect=2).stderr
    assert "no NVIDIA driver is installed" in refused
    assert not Path(location).exists()
    stepwell.run("train", config)
    assert not re.search("cuda|nccl|cublas", processes.run("ldd", PROGRAM, expect=None).stdout)


def test_the_toolkits_stub_is_not_taken_for_a_driver(stepwell, config, tmp_path):
    stub = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "lib64/stubs/libcuda.so")
    if not stub.exists():
        pytest.skip("needs the CUDA Toolkit")
    (tmp_path / "libcuda.so.1").symlink_to(stub)
    misled = {"LD_LIBRARY_PATH": str(tmp_path)}
    assert "is a stub" in stepwell.run("train", config, "device=cuda", env=misled, expect=2).stderr


@stand_in_only
def test_an_audited_elastic_job_regroups_on_a_new_communicator(gpus, stepwell, config, location):
    train = (PROGRAM, "train", config, "device=cuda", *ENDLESS, "checkpoint.every=10", "--json")
    process = stepwell.processes.start(*launch(3), *train, "train.elastic=true", "train.audit=3")
    stepwell.wait_for_step(location, 10)
    os.kill(members(process)[0], signal.SIGKILL)
    wait_for_ranks(process, 3)
    process.send(signal.SIGUSR1)
    step = json.loads(process.wait(75).stdout)["step"]
    assert "restart " not in process.stderr
    assert "auditing stops" not in process.stderr
    assert stepwell.weights_digest(location) == gpus.undisturbed(f"train.steps={step}")


@stand_in_only
def test_a_regroup_that_finds_the_gpus_full_restarts_the_job(gpus, stepwell, config, location):
    train = (PROGRAM, "train", config, "device=cuda", *ENDLESS, "checkpoint.every=10")
    cached = {"STAND_IN_FAIL": "full:100"}
    process = stepwell.processes.start(*launch(3), *train, "train.elastic=true", env=cached)
    stepwell.wait_for_step(location, 10)
    os.kill(members(process)[0], signal.SIGKILL)
    process.wait_for("too little memory for the gradients").wait_for("resumed from step")
    stepwell.wait_for_step(location, stepwell.steps(location)[-1] + 10)
    process.send(signal.SIGUSR1)
    process.wait(75)
