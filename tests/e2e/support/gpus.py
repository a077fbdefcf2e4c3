"""The stand-in for NVIDIA's libraries, or as many real GPUs as STEPWELL_TEST_GPUS says."""

import ctypes
import os

import pytest

from support.program import BUILD, ROOT

REAL_GPUS = int(os.environ.get("STEPWELL_TEST_GPUS", "0"))
STAND_IN = BUILD / "stand_in"
AS_OWN_HOST = ROOT / "tests/gpu/as_own_host.sh"


def _has_driver():
    try:
        return bool(ctypes.CDLL("libcuda.so.1"))
    except OSError:
        return False


stand_in_only = pytest.mark.skipif(REAL_GPUS > 0, reason="needs a GPU that fails on request")
without_driver = pytest.mark.skipif(_has_driver(), reason="there is a driver")


def gpu_variables(folder):
    """What gives a process its GPUs."""
    if REAL_GPUS:
        names = ("CUDA_VISIBLE_DEVICES", "NCCL_SOCKET_IFNAME", "NCCL_IB_DISABLE", "NCCL_DEBUG")
        return {name: os.environ[name] for name in names if name in os.environ}
    if not (STAND_IN / "libstand_in.so").exists():
        pytest.skip("the stand-in needs the headers of CUDA and NCCL")
    folders = [str(STAND_IN), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    (folder / "messages").mkdir()
    return {"LD_LIBRARY_PATH": ":".join(folders), "STAND_IN_FOLDER": str(folder / "messages")}
