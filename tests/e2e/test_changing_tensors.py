"""What is known of a tensor from an earlier save, or of one like it, never stands in for it."""

import pytest
import stepwell as sw
import torch
import torch.distributed as dist
from support.torch_ranks import on_ranks
from support.torch_state import assert_same_bits
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor._dtensor_spec import ShardOrderEntry
from torch.distributed.tensor.placement_types import _StridedShard

ROWS, COLUMNS = [Shard(0), Shard(1)], [Shard(1), Shard(0)]


def square():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))


def numbers(start, *shape, dtype=torch.float32):
    return torch.arange(start, start + torch.Size(shape).numel()).view(shape).to(dtype)


def assert_holds(folder, step, wholes):
    with sw.open(folder).latest() as checkpoint:
        assert checkpoint.step == step
        assert_same_bits(dict(checkpoint.read()), wholes)
    dist.barrier()


def change_between_saves(folder):
    mesh, memory = square(), torch.zeros(2, 2, 64)
    model, left_behind = torch.nn.Module(), []

    def in_memory(place, whole, placements):
        """Always at one of two addresses, so only the rest of its description tells of a change."""
        tensor = distribute_tensor(whole, mesh, placements or [Replicate()] * 2, src_data_rank=None)
        values = tensor.to_local()
        local = memory[int(bool(placements)), place].view(whole.dtype)[: values.numel()]
        return tensor, local.view(values.shape).copy_(values)

    def put(place, whole, placements, replace=False):
        plain = in_memory(place, whole, None)[1]
        sharded, local = in_memory(place, whole, placements)
        sharded._local_tensor = local
        if replace:
            left_behind.extend(model.parameters())
            model.plain, model.sharded = (torch.nn.Parameter(t, False) for t in (plain, sharded))
        else:
            model.plain.data = plain
            model.sharded._local_tensor, model.sharded._spec = local, sharded._spec
        return {"plain": whole, "sharded": whole}

    changes = {
        "moved": (1, numbers(100, 4, 4), ROWS),
        "replaced": (0, numbers(200, 4, 4), ROWS, True),
        "resharded": (0, numbers(300, 4, 4), COLUMNS),
        "reshaped": (0, numbers(400, 2, 8), COLUMNS, True),
        "grown": (0, numbers(500, 4, 8), COLUMNS, True),
        "retyped": (0, numbers(600, 4, 8, dtype=torch.int32), COLUMNS, True),
    }
    put(0, numbers(0, 4, 4), ROWS, replace=True)
    with sw.Run(folder, every=None) as run:
        run.track(model=model)
        run.save(1)
        for step, (name, change) in enumerate(changes.items(), 2):
            print(name)
            run.wait()
            wholes = put(*change)
            run.save(step)
            run.wait()
            assert_holds(folder, step, wholes)


def test_a_tensor_that_changes_between_saves_is_saved_as_it_is_now(tmp_path):
    on_ranks(4, change_between_saves, tmp_path)


def save_look_alikes(folder):
    """Each differs from the one before in one respect, and has its local shape on some rank."""
    mesh, model, wholes = square(), torch.nn.Module(), {}

    def add(name, rows, on, placements):
        wholes[name] = numbers(100 * len(wholes), rows, 4)
        tensor = distribute_tensor(wholes[name], on, placements, src_data_rank=None)
        model.register_buffer(name, tensor)
        return tensor

    first, second = mesh["a"], mesh["b"]
    add("rows", 4, first, [Shard(0)])
    add("other_mesh", 4, second, [Shard(0)])
    add("other_whole", 3, second, [Shard(0)])
    add("blocks", 4, mesh, ROWS)
    add("other_placements", 4, mesh, COLUMNS)
    add("twice", 4, mesh, [Shard(0), Shard(0)])
    turned = add("other_order", 4, mesh, [Shard(0), Shard(0)])
    a, b = mesh.get_coordinate()
    turned._local_tensor = wholes["other_order"].chunk(2)[b].chunk(2)[a]
    turned._spec.shard_order = (ShardOrderEntry(0, (1, 0)),)
    strided = _StridedShard(0, split_factor=2)
    add("one_box", 8, mesh, [strided, Shard(0)])
    add("two_boxes", 8, mesh, [Shard(0), strided])
    with sw.Run(folder / "good") as run:
        run.track(model=model)
        run.save(1)
    assert_holds(folder / "good", 1, wholes)

    model.register_buffer(
        "other_local",
        DTensor.from_local(torch.ones(1, 4), first, [Shard(0)], shape=(4, 4), stride=(4, 1)),
    )
    refusal = "'other_local' is a DTensor whose local shape"
    with pytest.raises(sw.Error, match=refusal), sw.Run(folder / "bad") as run:
        run.track(model=model)
        run.save(1)


def test_tensors_that_are_cut_almost_alike_keep_their_own_boxes(tmp_path):
    on_ranks(4, save_look_alikes, tmp_path)
