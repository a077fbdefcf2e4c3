"""Times what one save of 1 GiB takes from training. Start it under mpirun.

Usage: train_and_save.py FOLDER ROUNDS
"""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import savers
import stepwell
import stepwell.torch
import torch
import torch.distributed as dist
from measuring import Turn, interleave, line_up, slowest

LAYERS, WIDTH, BATCH = 128, 1024, 16
PLAIN_STEPS = 3
REMOVING_SECONDS = 0.5  # the old save goes meanwhile, and must not slow the plain steps


class Training:
    """Half of the state is weights and half momentum. Ranks have equal data, and sum nothing."""

    def __init__(self) -> None:
        torch.manual_seed(0)
        self.model = torch.nn.ModuleList(
            torch.nn.Linear(WIDTH, WIDTH, False) for _ in range(LAYERS)
        )
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01, momentum=0.9, fused=True)
        self.guard_seconds = 0.0
        self.step()

    def step(self) -> float:
        began = time.monotonic()
        values = torch.randn(BATCH, WIDTH)
        for layer in self.model:
            values = values + 0.1 * layer(values)
        self.optimizer.zero_grad(set_to_none=False)
        torch.autograd.backward(values.square().mean())
        self.optimizer.step()
        return time.monotonic() - began

    def state(self) -> savers.State:
        moments = (one["momentum_buffer"] for one in self.optimizer.state.values())
        return self.model.state_dict() | {f"momentum{i}": one for i, one in enumerate(moments)}

    def count_guard(self, sign: int) -> None:
        def hook(*_: object) -> None:
            self.guard_seconds += sign * time.monotonic()

        self.optimizer.register_step_pre_hook(hook)


class Overlapping(savers.TorchCheckpointing):
    """As stepwell with overlap, it stages during the next step, whose update waits for that."""

    def __init__(self, folder: Path, training: Training) -> None:
        super().__init__(folder, training.state(), apart=True)
        training.optimizer.register_step_pre_hook(self.await_staging)

    def save(self) -> savers.Wait:
        return self.begin()


def saving(training: Training, saver: savers.Saver) -> Turn:
    """Trains through a save, and takes off what as many steps take just before and after it."""

    def turn() -> dict[str, float]:
        saver.prepare()
        line_up()
        plain = [training.step() for _ in range(PLAIN_STEPS)]
        began = line_up()
        wait = saver.save()
        pause = time.monotonic() - began
        training.guard_seconds = 0
        with ThreadPoolExecutor(1) as pool:
            # stepwell's calls belong to one thread, and it can be asked without waiting.
            ours = isinstance(saver, savers.Stepwell) and saver.run
            future = pool.submit(savers.done if ours else wait)
            spent = [training.step()]
            while slowest(ours.published_step != saver.step if ours else not future.done()):
                spent.append(training.step())
            future.result()
        pause += training.guard_seconds
        lost = pause + sum(spent) - training.guard_seconds
        saver.tidy()
        time.sleep(REMOVING_SECONDS)
        plain += [training.step() for _ in range(PLAIN_STEPS)]
        mean = torch.tensor(lost - len(spent) * statistics.median(plain)) / dist.get_world_size()
        dist.all_reduce(mean)
        return {"pause": slowest(pause), "lost": float(mean), "step": statistics.median(plain)}

    return turn


def main() -> None:
    folder, rounds = Path(sys.argv[1]), int(sys.argv[2])
    stepwell.torch.init_process_group("gloo")
    torch.set_num_threads(1)
    training = Training()
    tracked = {"model": training.model, "optimizer": training.optimizer}
    keep = stepwell.Keep(last=1)
    training.count_guard(-1)
    contenders: dict[str, savers.Saver] = {
        "stepwell": savers.Stepwell(folder / "plain", tracked, keep=keep),
        "stepwell, overlap": savers.Stepwell(folder / "overlap", tracked, keep=keep, overlap=True),
        "DCP async": savers.DcpAsync(folder / "async", training.state(), reuse_buffers=True),
        "DCP async, apart": savers.DcpAsync(folder / "apart", training.state(), True, apart=True),
        "torch_checkpointing": Overlapping(folder / "staged", training),
    }
    training.count_guard(1)
    interleave({name: saving(training, one) for name, one in contenders.items()}, rounds)
    for saver in contenders.values():
        saver.close()


if __name__ == "__main__":
    main()
