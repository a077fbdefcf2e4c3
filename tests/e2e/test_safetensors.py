"""Other programs can read checkpoints: the safetensors package, and the format page's reader."""

import json
import math
import re
import subprocess

import numpy as np
import pytest
import safetensors
from support.processes import DEADLINE
from support.program import BUILD, ROOT
from support.stored import unpack_stored_run

# The saves that sample_checkpoint makes, by step.
ONE_RANK, THREE_RANKS, SPLIT, SHREDDED, FORMAT_2, SPLIT_FORMAT_2 = range(1, 7)

TYPES_BY_BITS = {
    4: "F4",
    6: "F6_E2M3 F6_E3M2",
    8: "BOOL U8 I8 F8_E4M3 F8_E5M2 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
    16: "U16 I16 F16 BF16",
    32: "U32 I32 F32",
    64: "U64 I64 F64 C64",
}
BITS = {name: bits for bits, names in TYPES_BY_BITS.items() for name in names.split()}


def sample(dtype, shape):
    size = math.prod(shape) * BITS[dtype] // 8
    return dtype, shape, bytes((7 * i + 1) % 256 for i in range(size))


MODEL = {name: sample(name, [4, 8]) for name in BITS} | {
    "scalar": sample("F64", []),
    "empty": sample("F32", [0, 3]),
    'odd "name"\\\n/ü': sample("U8", [3]),
    "embed": sample("F32", [4, 8]),
}


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    subprocess.run([BUILD / "sample_checkpoint", folder], check=True, timeout=DEADLINE)
    return folder


@pytest.fixture(scope="module")
def documented():
    """The functions in the format page's Python listing."""
    page = (ROOT / "docs" / "checkpoint-format.md").read_text()
    names = {}
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    return names


def checkpoint(samples, step):
    return samples / "run" / "steps" / f"{step:09}-0123abcd-1"


def load(file):
    found = safetensors.deserialize(file.read_bytes())
    return {name: (item["dtype"], item["shape"], bytes(item["data"])) for name, item in found}


def test_one_rank_writes_a_plain_model_file(samples):
    assert load(checkpoint(samples, ONE_RANK) / "model.safetensors") == MODEL


@pytest.mark.parametrize("step", [ONE_RANK, THREE_RANKS, FORMAT_2])
def test_the_index_leads_to_every_tensor(samples, step):
    folder = checkpoint(samples, step)
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    assert {name: load(folder / file)[name] for name, file in index["weight_map"].items()} == MODEL
    assert index["metadata"]["total_size"] == sum(len(data) for _, _, data in MODEL.values())


def test_every_shard_opens(samples):
    shards = list((samples / "run").rglob("*.safetensors"))
    assert len(shards) == 2 * (1 + 3 + 3 + 1 + 3 + 3)
    for shard in shards:
        with safetensors.safe_open(shard, "numpy") as file:
            assert file.metadata()["format"] == "pt"
    parts = load(checkpoint(samples, SPLIT) / "model-00002-of-00003.safetensors")
    data = MODEL["U8"][2]
    assert parts["__stepwell__/shared/[2:4,4:8]/U8"] == ("U8", [2, 4], data[20:24] + data[28:])


@pytest.mark.parametrize("step", [ONE_RANK, THREE_RANKS, SPLIT, FORMAT_2, SPLIT_FORMAT_2])
def test_export_joins_the_model_and_stores_tied_weights_once(samples, step):
    folder = samples / f"export-{step}"
    assert load(folder / "model.safetensors") == MODEL
    assert (folder / "config.json").read_text() == "{}\n"
    with safetensors.safe_open(folder / "model.safetensors", "numpy") as file:
        assert file.metadata() == {"format": "pt", "head": "embed", "__stepwell__/format": "embed"}
        assert file.get_tensor("embed").tobytes() == MODEL["embed"][2]


@pytest.mark.parametrize(
    ("step", "count"),
    [(THREE_RANKS, 26), (SPLIT, 26), (SHREDDED, 1), (FORMAT_2, 26), (SPLIT_FORMAT_2, 26)],
)
def test_the_documented_reader_gets_the_right_bytes(samples, documented, step, count):
    run = samples / "run"
    manifest = documented["read_manifest"](run, checkpoint(samples, step).name)
    if manifest["format"] == 2:
        manifest = documented["as_format_1"](run, manifest)
    assert manifest["requires"] == (["piece-tables"] if step == SHREDDED else [])
    tensors = [tensor for tensor in manifest["tensors"] if BITS[tensor["dtype"]] >= 8]
    assert len(tensors) == count
    for tensor in tensors:
        dtype = np.dtype(f"<u{BITS[tensor['dtype']] // 8}")
        found = documented["read_tensor"](run, manifest, tensor, dtype)
        assert found.tobytes() == sample(tensor["dtype"], tensor["shape"])[2], tensor["name"]


def test_the_documented_reader_gets_the_stored_run_of_format_2(documented, tmp_path):
    run = unpack_stored_run("format-2", tmp_path)
    manifest = documented["read_manifest"](run, max(run.glob("steps/*")).name)
    manifest = documented["as_format_1"](run, manifest)
    (tensor,) = (tensor for tensor in manifest["tensors"] if tensor["name"] == "layers.7.weight")
    found = documented["read_tensor"](run, manifest, tensor, np.int32)
    assert found.ravel().tolist() == list(range(7 * 128 + 2, 8 * 128 + 2))
