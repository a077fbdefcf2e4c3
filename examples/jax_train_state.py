"""Trains a Flax MLP whose weights and Adam's moments are sharded over all devices.

python jax_train_state.py runs/jax
stepwell launch -n 2 -- python jax_train_state.py runs/jax --distributed --steps 4000  # goes on
stepwell export runs/jax weights/
"""

import argparse
from typing import Any

import jax
import numpy as np
import optax
import stepwell
from flax import linen as nn
from flax.training.train_state import TrainState
from jax.sharding import Mesh, NamedSharding, PartitionSpec

INPUTS = np.random.default_rng(0).normal(size=(1024, 16)).astype(np.float32)
TARGETS = np.sin(INPUTS[:, :8])
NET = nn.Sequential([nn.Dense(64), nn.gelu, nn.Dropout(0.1, deterministic=False), nn.Dense(8)])
OPTIMIZER = optax.adamw(1e-2)


def new_state() -> Any:
    params = NET.init(jax.random.key(0), INPUTS[:1])["params"]
    return TrainState.create(apply_fn=NET.apply, params=params, tx=OPTIMIZER)


def train_step(state: Any, inputs: jax.Array, targets: jax.Array) -> tuple[Any, jax.Array]:
    def loss_of(params: Any) -> Any:
        key = jax.random.fold_in(jax.random.key(1), state.step)
        outputs = state.apply_fn({"params": params}, inputs, rngs={"dropout": key})
        return ((outputs - targets) ** 2).mean()

    loss, grads = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=grads), loss


def train(args: argparse.Namespace) -> None:
    if args.distributed:
        jax.distributed.initialize()  # before the run is made
    mesh = Mesh(jax.devices(), "data")
    cut, whole = NamedSharding(mesh, PartitionSpec("data")), NamedSharding(mesh, PartitionSpec())
    shardings = jax.tree.map(lambda leaf: cut if leaf.ndim else whole, jax.eval_shape(new_state))
    step = jax.jit(train_step, out_shardings=(shardings, whole), donate_argnums=0)

    tracked = {"state": jax.jit(new_state, out_shardings=shardings)()}
    share = (jax.process_index(), jax.process_count())
    batches = stepwell.Batches(len(INPUTS), 64, share=share)
    with stepwell.Run(args.run, every=args.every) as run:
        run.track(model=tracked, data=batches)
        for _ in run.steps(args.steps):
            own = next(batches)
            batch = jax.make_array_from_process_local_data(cut, (INPUTS[own], TARGETS[own]))
            tracked["state"], loss = step(tracked["state"], *batch)
            run.log(loss=loss)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run")
parser.add_argument("--distributed", action="store_true", help="one of several processes")
parser.add_argument("--steps", type=int, default=2000)
parser.add_argument("--every", default="1 min", help="how often to save")

if __name__ == "__main__":
    train(parser.parse_args())
