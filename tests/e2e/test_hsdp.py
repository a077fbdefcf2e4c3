"""Under HSDP the holders of a shard take turns to save it, and are compared."""

import multiprocessing
import os

import stepwell as sw
import torch
import torch.distributed as dist
from safetensors import safe_open
from support.processes import DEADLINE
from support.python import free_port
from support.runs import steps_of
from torch.distributed.fsdp import fully_shard

RANKS = 4


def train(rank, port, folder):
    """Two replicas of two shards. Rank 3's drifts from rank 1's in the second step."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_PORT=str(port))
    os.environ.update(WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS), MASTER_ADDR="127.0.0.1")
    os.environ.update(TORCHELASTIC_RUN_ID="hsdp", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(6, 6, bias=False) for _ in range(4)))
    names = ("replicate", "shard")
    fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=names))
    optimizer = torch.optim.AdamW(model.parameters())
    try:
        with sw.Run(folder / "run", every=1) as run:
            run.track(model=model, optimizer=optimizer)
            for step in run.steps(2):
                model(torch.full((2, 6), rank + 1.0)).sum().backward()
                optimizer.step()
                if (rank, step) == (3, 1):
                    model[2].weight.detach().to_local()[0, 0] += 1
    except sw.MismatchError as error:
        (folder / f"error-{rank}").write_text(str(error))


def test_a_drifted_replica_is_not_published(tmp_path):
    port = free_port()
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=train, args=(rank, port, tmp_path)) for rank in range(RANKS)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(DEADLINE)
        process.kill()
    assert [process.exitcode for process in ranks] == [0] * RANKS
    for rank in range(RANKS):
        error = (tmp_path / f"error-{rank}").read_text()
        assert "rank 3 (" in error and "and rank 1 hold different values of '2.weight'." in error
    assert steps_of(tmp_path / "run") == [1]
    for file in (files := list(tmp_path.glob("run/steps/000000001-*/model-*.safetensors"))):
        with safe_open(file, "np") as shard:
            assert len(shard.keys()) == 2
    assert len(files) == RANKS
