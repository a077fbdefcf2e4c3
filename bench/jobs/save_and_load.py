"""Times saving and loading a replicated model. Start it under mpirun.

Usage: save_and_load.py FOLDER MEBIBYTES TENSORS ROUNDS
"""

import sys
import time
from collections.abc import Sequence
from pathlib import Path

import savers
import stepwell
import stepwell.torch
import torch
from measuring import Turn, interleave, line_up, slowest, timed


def make_model(mebibytes: int, tensors: int) -> torch.nn.Module:
    torch.manual_seed(0)
    model = torch.nn.Module()
    for number in range(tensors):
        values = torch.empty((mebibytes << 18) // tensors).uniform_()
        model.register_parameter(f"weight{number}", torch.nn.Parameter(values, False))
    return model


def change(tensors: Sequence[torch.Tensor]) -> None:
    for tensor in tensors:
        tensor.add_(1)


def saving(saver: savers.Saver, changing: Sequence[torch.Tensor]) -> Turn:
    def turn() -> dict[str, float]:
        change(changing)
        saver.prepare()
        began = line_up()
        wait = saver.save()
        pause = time.monotonic() - began
        wait()
        figures = {"save": slowest(time.monotonic() - began), "pause": slowest(pause)}
        saver.tidy()
        return figures

    return turn


def main() -> None:
    folder, (mebibytes, tensors, rounds) = Path(sys.argv[1]), map(int, sys.argv[2:])
    stepwell.torch.init_process_group("gloo")
    torch.set_num_threads(1)
    model = make_model(mebibytes, tensors)
    state = model.state_dict()
    values = list(state.values())
    ours = savers.Stepwell(folder / "stepwell", {"model": model}, keep=stepwell.Keep(last=1))
    loaders: dict[str, savers.Saver] = {
        "stepwell": ours,
        "DCP": savers.Dcp(folder / "dcp", state),
        "torch.save": savers.TorchSave(folder / "torch", state),
        "safetensors": savers.Safetensors(folder / "safetensors", state),
        "Orbax": savers.Orbax(folder / "orbax", state),
        "raw": savers.Raw(folder / "raw", state),
    }
    others: dict[str, savers.Saver] = {
        "copy and raw": savers.CopiedRaw(folder / "copied", state),
        "DCP, 2 threads": savers.Dcp(folder / "dcp-2", state, threads=2),
        "DCP async": savers.DcpAsync(folder / "async", state, reuse_buffers=True),
        "DCP async, default stager": savers.DcpAsync(folder / "fresh", state, reuse_buffers=False),
    }
    interleave({name: saving(one, values) for name, one in (loaders | others).items()}, rounds)
    ours.close()
    others.clear()

    def resuming() -> dict[str, float]:
        runs = []
        seconds = timed(lambda: runs.append(ours.resume()))
        runs[0].finish()
        return {"load": seconds}

    def loading(saver: savers.Saver) -> Turn:
        return lambda: {"load": timed(saver.load)}

    turns = {name: loading(one) for name, one in loaders.items()}
    interleave(turns | {"stepwell, resuming": resuming}, rounds)


if __name__ == "__main__":
    main()
