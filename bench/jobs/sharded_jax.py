"""Times saving and resuming 0.5 GiB in 675 arrays that are sharded over JAX's processes.

Usage: sharded_jax.py FOLDER ROUNDS

Start it under mpirun. The arrays are those of fsdp.py's weights and moments.
"""

import functools
import socket
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import savers
import stepwell
import stepwell.torch
import torch.distributed as dist
from jaxlib import _jax  # type: ignore[attr-defined,unused-ignore]
from measuring import Turn, interleave, timed
from save_and_load import saving

LAYERS, WIDTH, HIDDEN = 25, 384, 1024
SHAPES = [(WIDTH, WIDTH)] * 4 + [(HIDDEN, WIDTH)] * 2 + [(WIDTH, HIDDEN), (WIDTH,), (WIDTH,)]


def join_processes() -> None:
    """On loopback, where JAX would take the address of the host's name."""
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        addresses = [f"127.0.0.1:{free.getsockname()[1]}"]
    dist.broadcast_object_list(addresses)
    jax.distributed.initialize(
        addresses[0],
        dist.get_world_size(),
        dist.get_rank(),
        coordinator_bind_address=addresses[0],
        cluster_detection_method="deactivate",
    )


def make_tree(seed: int) -> Any:
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    by_rows = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))
    noise = np.random.default_rng(seed).random(HIDDEN * WIDTH, np.float32)

    def array(shape: tuple[int, ...]) -> Any:
        whole = noise[: np.prod(shape)].reshape(shape)
        return jax.make_array_from_callback(shape, by_rows, lambda index: whole[index].copy())

    return {
        role: {f"layer{layer}": list(map(array, SHAPES)) for layer in range(LAYERS)}
        for role in ("params", "mu", "nu")
    }


def shapes_of(tree: Any) -> Any:
    return jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding), tree)


class Orbax(savers.Saver):
    def __init__(self, folder: Path, tracked: dict[str, Any], use_ocdbt: bool) -> None:
        super().__init__(folder, {})
        self.tracked = tracked
        handler = ocp.PyTreeCheckpointHandler(use_compression=False, use_ocdbt=use_ocdbt)
        self.checkpointer = ocp.AsyncCheckpointer(handler)

    def save(self) -> savers.Wait:
        self.checkpointer.save(self.folder / "state", self.tracked["state"])
        wait: savers.Wait = self.checkpointer.wait_until_finished
        return wait

    def load(self) -> None:
        shapes = self.tracked["state"]
        arguments = ocp.checkpoint_utils.construct_restore_args(shapes)
        self.tracked["state"] = self.checkpointer.restore(
            self.folder / "state", shapes, restore_args=arguments
        )


def main() -> None:
    folder, rounds = Path(sys.argv[1]), int(sys.argv[2])
    stepwell.torch.init_process_group("gloo")
    join_processes()
    tracked = {"state": make_tree(0)}
    ours = savers.Stepwell(folder / "stepwell", {"model": tracked}, keep=stepwell.Keep(last=1))
    contenders = {
        "stepwell": ours,
        "Orbax": Orbax(folder / "ocdbt", tracked, use_ocdbt=True),
        "Orbax, a file for each array": Orbax(folder / "files", tracked, use_ocdbt=False),
    }

    def after_a_step(saver: savers.Saver) -> Turn:
        def turn() -> dict[str, float]:
            tracked["state"] = make_tree(saver.step + 1)  # new arrays, as a step makes them
            return dict(saving(saver, [])())

        return turn

    interleave({name: after_a_step(one) for name, one in contenders.items()}, rounds)
    ours.close()
    shapes = shapes_of(tracked["state"])

    def resuming(saver: savers.Saver) -> Turn:
        def turn() -> dict[str, float]:
            tracked["state"], runs = shapes, []
            seconds = timed(lambda: runs.append(ours.resume()) if saver is ours else saver.load())
            for run in runs:
                run.finish()
            pair = (jax.tree.leaves(tree)[-1] for tree in (tracked["state"], make_tree(saver.step)))
            if not np.array_equal(*(array.addressable_data(0) for array in pair)):
                sys.exit("what was resumed is not what was saved")
            return {"resume": seconds}

        return turn

    interleave({name: resuming(one) for name, one in contenders.items()}, rounds)


if __name__ == "__main__":
    main()
