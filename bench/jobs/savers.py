"""The ways to save one state durably and load it again, each at its best."""

import mmap
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import stepwell
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_loader import load as dcp_load
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType, async_save, save

State = dict[str, torch.Tensor]
Wait = Callable[[], object]
MOST_BUFFERS = os.sysconf("SC_IOV_MAX")


def sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def done() -> None:
    """What is left to wait for after a save that blocks."""


class Saver:
    """A peer is handed its tensors ready in a dict, and removes old saves off the clock."""

    def __init__(self, folder: Path, state: State) -> None:
        self.root, self.state, self.step = folder, state, 0
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()

    @property
    def folder(self) -> Path:
        return self.root / str(self.step)

    def prepare(self) -> None:
        self.step += 1
        self.folder.mkdir(parents=True, exist_ok=True)

    def tidy(self) -> None:
        """Keeps the newest save only, as stepwell is told to."""
        if self.rank == 0:
            shutil.rmtree(self.root / str(self.step - 1), ignore_errors=True)

    def save(self) -> Wait:
        """Returns when training can go on, with the wait until the save is durable."""
        raise NotImplementedError

    def load(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        """After the last save."""


class Stepwell(Saver):
    def __init__(self, folder: Path, tracked: dict[str, Any], **options: Any) -> None:
        super().__init__(folder, {})
        self.tracked, self.options = tracked, options
        self.run = self.resume()

    def resume(self) -> stepwell.Run:
        run = stepwell.Run(self.root, every=None, **self.options)
        run.track(**self.tracked)
        run.restore()
        return run

    def prepare(self) -> None:
        self.step += 1

    def save(self) -> Wait:
        self.run.save(self.step)
        return self.run.wait

    def load(self) -> None:
        with stepwell.open(self.root).latest() as checkpoint:
            checkpoint.load(**self.tracked)

    def close(self) -> None:
        self.run.finish()


class Dcp(Saver):
    def __init__(self, folder: Path, state: State, threads: int = 1) -> None:
        super().__init__(folder, state)
        self.threads = threads
        # Its cache of plans is shared by all planners of one name.
        self.planner = DefaultSavePlanner(enable_plan_caching=True)
        self.planner._cached_plans_key = str(folder)

    def arguments(self) -> dict[str, Any]:
        writer = FileSystemWriter(self.folder, thread_count=self.threads)
        return {"storage_writer": writer, "planner": self.planner}

    def save(self) -> Wait:
        save(self.state, **self.arguments())
        return done

    def load(self) -> None:
        dcp_load(self.state, checkpoint_id=self.folder)


class DcpAsync(Dcp):
    def __init__(
        self, folder: Path, state: State, reuse_buffers: bool, apart: bool = False
    ) -> None:
        """With `apart`, another process writes, which leaves training the GIL."""
        super().__init__(folder, state)
        self.kind = AsyncCheckpointerType.PROCESS if apart else AsyncCheckpointerType.THREAD
        on_cpu = StagingOptions(False, apart, False, False)
        self.stager = DefaultStager(on_cpu) if reuse_buffers else None
        self.group = dist.new_group(backend="gloo")

    def save(self) -> Wait:
        future: Any = async_save(
            self.state,
            process_group=self.group,
            async_stager=self.stager,
            async_checkpointer_type=self.kind,
            **self.arguments(),
        )
        wait: Wait = future.result
        return wait


class TorchCheckpointing(Saver):
    """It never syncs, so that is added. With `apart`, a thread stages and a process writes.

    Its resharder needs CUDA, so each rank saves and loads a file of its own. Its direct writes are
    unaligned, which ext4 refuses.
    """

    def __init__(self, folder: Path, state: State, apart: bool = False) -> None:
        super().__init__(folder, state)
        self.manager = self.new_manager(apart)
        self.group = dist.new_group(backend="gloo")

    def new_manager(self, apart: bool) -> Any:
        from torch_checkpointing import CheckpointManager
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

        options = CheckpointManager.Config
        config = options.with_async_save() if apart else options.with_sync_save()
        config.storage_config = LocalFileSystemStorageConfig(use_direct_io=False)
        return config.build()

    def begin(self) -> Wait:
        """Returns while the state may still be being staged."""
        folder = self.folder / "state"
        future = self.manager.save(str(folder), {"state": self.state})

        def wait() -> None:
            if future:
                future.result()
            dist.barrier(self.group)  # rank 0 has renamed the folder
            sync(folder / f"state_{self.rank}.pt", folder, self.folder)

        return wait

    def await_staging(self, *_: object) -> None:
        with self.manager.lock():
            pass

    def save(self) -> Wait:
        wait = self.begin()
        self.await_staging()
        return wait

    def load(self) -> None:
        self.new_manager(False).load(self.folder / "state", into={"state": self.state})

    def close(self) -> None:
        self.manager.close()


class TorchSave(Saver):
    def save(self) -> Wait:
        if self.rank == 0:
            torch.save(self.state, self.folder / "state.pt")
            sync(self.folder / "state.pt", self.folder)
        return done

    def load(self) -> None:
        for name, tensor in torch.load(self.folder / "state.pt", mmap=True).items():
            self.state[name].copy_(tensor)


class Safetensors(Saver):
    """Every rank writes its share."""

    def save(self) -> Wait:
        file = self.folder / f"{self.rank}.safetensors"
        safetensors.torch.save_file(dict(list(self.state.items())[self.rank :: self.ranks]), file)
        sync(file, self.folder)
        return done

    def load(self) -> None:
        for file in self.folder.iterdir():
            for name, tensor in safetensors.torch.load_file(file).items():
                self.state[name].copy_(tensor)


class Orbax(Saver):
    """Rank 0 saves with all cores. Loading gives new arrays, which are not copied anywhere."""

    def __init__(self, folder: Path, state: State) -> None:
        import orbax.checkpoint as ocp

        super().__init__(folder, state)
        self.arrays = {name: tensor.numpy() for name, tensor in state.items()}
        self.checkpointer = ocp.AsyncCheckpointer(
            ocp.PyTreeCheckpointHandler(use_compression=False)
        )

    def save(self) -> Wait:
        if self.rank == 0:
            self.checkpointer.save(self.folder / "state", self.arrays)
        wait: Wait = self.checkpointer.wait_until_finished
        return wait

    def load(self) -> None:
        self.checkpointer.restore(self.folder / "state")


class Raw(Saver):
    """The limits. Every rank writes its share from aligned memory, past the page cache, and reads
    all shares straight into its tensors, unverified."""

    def __init__(self, folder: Path, state: State) -> None:
        super().__init__(folder, state)
        share = sum(tensor.nbytes for tensor in state.values()) // self.ranks
        self.memory = mmap.mmap(-1, share - share % mmap.PAGESIZE, mmap.MAP_PRIVATE)
        self.memory.madvise(mmap.MADV_HUGEPAGE)
        torch.frombuffer(self.memory, dtype=torch.float32).uniform_()
        self.view = memoryview(self.memory)
        self.targets = [tensor.numpy().data for tensor in state.values()]

    def copy(self) -> None:
        """Of its share into that memory, as any save must that lets training go on."""
        at = 0
        for target in self.targets[self.rank :: self.ranks]:
            size = min(target.nbytes, len(self.memory) - at)
            self.view[at : at + size] = target.cast("B")[:size]
            at += size

    def save(self) -> Wait:
        file = os.open(self.folder / str(self.rank), os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
        rest = self.view
        while rest:
            rest = rest[os.write(file, rest) :]
        os.fsync(file)
        os.close(file)
        return done

    def load(self) -> None:
        for rank in range(self.ranks):
            share = self.targets[rank :: self.ranks]
            with (self.folder / str(rank)).open("rb", buffering=0) as file:
                for first in range(0, len(share), MOST_BUFFERS):
                    os.readv(file.fileno(), share[first : first + MOST_BUFFERS])


class CopiedRaw(Raw):
    def save(self) -> Wait:
        self.copy()
        return super().save()
