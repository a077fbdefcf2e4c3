"""device/kernels.ptx, which is generated, and which a driver has to compile for its GPU."""

import importlib.util
import re
import shutil
from pathlib import Path

import pytest
from support.program import ROOT

PTX = ROOT / "device/kernels.ptx"
MAKE = ROOT / "scripts/make-ptx"

OLDEST = ROOT / ".tools/oldest-cuda/nvidia"

# From Maxwell to Blackwell.
CAPABILITIES = (50, 60, 70, 75, 80, 86, 87, 89, 90, 100, 103, 120, 121)


def tool(name):
    """From the toolkit, from CUDA 12.0, or the copy that PyTorch's Triton has."""
    source, _, file = name.partition("/")
    if source == "toolkit":
        found = shutil.which(file)
    elif source == "oldest":
        found = shutil.which(file, path=OLDEST / "cuda_nvcc/bin")
    elif triton := importlib.util.find_spec("triton"):
        found = shutil.which(file, path=Path(triton.origin).parent / "backends/nvidia/bin")
    else:
        found = None
    return found or pytest.skip(f"there is no {name}")


def exact_kernels():
    """All but CrossEntropy, whose exp and log are the GPU's own."""
    parts = re.split(r"\.entry (\w+)", PTX.read_text())
    kernels = dict(zip(parts[1::2], parts[2::2], strict=True))
    del kernels["CrossEntropy"]
    assert {"AddTree", "Widen", "AdamwUpdate"} <= kernels.keys()
    return kernels


def test_it_was_made_from_these_sources(processes):
    stamp = processes.run(MAKE, "--stamp").stdout
    assert PTX.read_text().startswith(stamp), "run scripts/make-ptx"


def test_the_same_compiler_makes_it_again(processes, tmp_path):
    release = re.search(r"Cuda compilation tools.*", PTX.read_text())[0]
    if release not in processes.run(tool("toolkit/nvcc"), "--version").stdout:
        pytest.skip(f"it was made by another nvcc: {release}")
    processes.run(MAKE, tmp_path / "again.ptx")
    assert (tmp_path / "again.ptx").read_text() == PTX.read_text()


def test_it_asks_for_no_more_than_the_driver_of_cuda_12_0():
    assert re.findall(r"^\.(?:version|target) (.*)", PTX.read_text(), re.M) == ["8.0", "sm_50"]


def test_the_driver_of_cuda_12_0_has_every_function():
    header = OLDEST / "cuda_runtime/include/cuda.h"
    if not header.exists():
        pytest.skip("scripts/test installs CUDA 12.0's headers")
    used = set(re.findall(r'"(cu\w+)"', (ROOT / "device/driver.h").read_text()))
    assert used and used <= set(re.findall(r"\bcu\w+", header.read_text()))


def test_every_operation_is_rounded_by_itself_and_keeps_denormals():
    """A driver may fuse those that name no rounding."""
    for name, code in exact_kernels().items():
        assert ".ftz" not in code, name
        for operation in re.findall(r"\b(?:add|sub|mul|div|sqrt|fma|mad)\.\S*f(?:32|64)", code):
            assert re.fullmatch(r"(add|sub|mul|div|sqrt)\.rn\.f(32|64)", operation), name


@pytest.mark.parametrize("assembler", ["oldest/ptxas", "triton/ptxas", "toolkit/ptxas"])
def test_it_assembles_for_every_gpu(processes, assembler):
    known = processes.run(tool(assembler), "--help").stdout
    targets = [f"sm_{number}" for number in CAPABILITIES if f"'sm_{number}'" in known]
    assert {"sm_80", "sm_90"} <= set(targets)
    for target in targets:
        processes.run(
            tool(assembler), "--warning-as-error", "-arch", target, PTX, "-o", "out.cubin"
        )


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "sm_120"])
def test_the_sums_machine_code_only_adds(processes, target):
    processes.run(tool("triton/ptxas"), "-arch", target, "-e", "AddTree", PTX, "-o", "out.cubin")
    code = processes.run(tool("triton/nvdisasm"), "out.cubin").stdout
    assert set(re.findall(r"\bF(?:ADD|MUL|FMA)[\w.]*", code)) == {"FADD"}
