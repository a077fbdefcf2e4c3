"""Every loop by lanes, with a model that fills several buckets. Usage: FOLDER mpi|gloo LOOP..."""

import os
import sys
from pathlib import Path

import torch.distributed as dist
from stepwell import _core

sys.path.append(str(Path(__file__).parents[1]))
from support.lanes import assert_bits, by_hand, train

folder, network, *names = sys.argv[1:]
rank, size = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
if network == "gloo":
    dist.init_process_group(
        "gloo", f"file://{Path(folder).resolve()}.store", rank=rank, world_size=size
    )

ready, calls = _core.Run.gradient_ready, []
_core.Run.gradient_ready = lambda core, begin: (calls.append(begin), ready(core, begin))
for name in names:
    loop, _, option = name.partition("+")
    calls.clear()
    options = {option: 1} if option else {}
    found = train(f"{folder}/{name}", loop, 7, width=1100, **options)
    assert_bits(found, by_hand(loop, 7, width=1100), name)
    if rank == size - 1:
        print(name, "overlaps" if calls and min(calls) < 1100**2 else "waits", flush=True)
