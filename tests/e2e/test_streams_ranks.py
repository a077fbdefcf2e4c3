"""stepwell.Streams on several ranks: each sample once, across kills and resizes."""

import itertools
import json
import random
import re
import signal

import pytest
import stepwell as sw
import torch
import torch.distributed as dist
from support.forks import kill_this_process
from support.python import start_script
from support.shards import Seekable, all_numbers, numbers, shuffled
from support.torch_ranks import on_ranks, statuses_of_ranks
from torchdata.stateful_dataloader import StatefulDataLoader


def train(folder, data, copies, workers, kill_after):
    """Notes what each step gets. `copies` ranks in a row read the same data."""
    lengths, kind, size, options = data
    rank, ranks = dist.get_rank(), dist.get_world_size()
    share = (rank // copies, ranks // copies) if copies > 1 else None
    streams = sw.Streams(
        lambda index: kind(numbers(index, lengths[index])), len(lengths), share=share, **options
    )
    loader = streams.loader(size, num_workers=workers, collate_fn=list)
    with sw.Run(folder / "run", every=2, takeover=True) as run:
        run.track(data=streams)
        start = run.restore()
        for batch in loader:
            batches = [None] * ranks
            dist.all_gather_object(batches, batch or [])
            assert batches == [one for one in batches[::copies] for _ in range(copies)]
            if rank == 0:  # a step that is done again replaces the lost one
                (folder / f"{run.step}.json").write_text(json.dumps(batches[::copies]))
            if run.step - start == kill_after:
                run.wait()
                dist.barrier()
                kill_this_process()
            run.end_step()


def history(folder, data, jobs):
    folder.mkdir()
    for shares, copies, workers, kill_after in jobs:
        statuses = statuses_of_ranks(
            shares * copies, train, folder, data, copies, workers, kill_after
        )
        assert set(statuses) == {0} or (kill_after is not None and -signal.SIGKILL in statuses)
    steps = sw.open(folder / "run").latest().step
    return [json.loads((folder / f"{step}.json").read_text()) for step in range(steps)]


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(2, 30))]
)
def test_every_sample_is_trained_on_once(tmp_path, capfd, seed):
    draw = random.Random(seed)
    lengths = [draw.choice([0, 1, 5, 12, 30, 41]) for _ in range(draw.randint(3, 11))] + [20]
    options = {"epochs": draw.choice([1, 1, 2]), "interleave": draw.choice([1, 2, 8])}
    data = lengths, draw.choice([iter, Seekable, shuffled]), draw.randint(1, 5), options
    keeps_shares = seed % 2 and draw.randint(2, 3)
    jobs = []
    for kill_after in [*(draw.randint(1, 9) for _ in range(3)), None]:
        shares = keeps_shares or draw.randint(1, 4)
        jobs.append(
            (shares, draw.choice([1, 1, 2]) if shares < 3 else 1, draw.randint(0, 2), kill_after)
        )
    steps = history(tmp_path / "killed", data, jobs)
    samples = [sample for batches in steps for batch in batches for sample in batch]
    assert sorted(samples) == sorted(all_numbers(lengths) * options["epochs"])
    assert all(any(batches) for batches in steps)
    if keeps_shares:
        assert steps == history(tmp_path / "unbroken", data, [(keeps_shares, 1, 0, None)])
    assert not re.search(r"shard \d+ (gives|does|ends)", capfd.readouterr().err)


def take(location, count, share, samples):
    streams = sw.Streams(lambda index: numbers(index, 9), count, share=share)
    with sw.Run(location) as run:
        run.track(data=streams)
        for _ in run.steps(2):
            list(itertools.islice(streams, samples(run.rank)))


@pytest.mark.parametrize(
    ("count", "share", "samples", "message"),
    [
        (1, None, lambda _: 1, "1 shards for 2 ranks"),
        (4, (0, 2), lambda _: 1, "data/places"),
        (4, (0, 1), lambda rank: 1 + rank, "data/places"),
    ],
    ids=["too few shards", "a share that nobody reads", "copies that are not in step"],
)
def test_ranks_that_would_lose_samples_are_refused(tmp_path, capfd, count, share, samples, message):
    assert any(statuses_of_ranks(2, take, tmp_path / "a", count, share, samples))
    assert message in capfd.readouterr().err
    assert not list((tmp_path / "a").glob("steps/*/manifest.json"))


def test_a_rank_that_runs_dry_of_single_samples_says_so(tmp_path, capfd):
    on_ranks(2, take, tmp_path / "a", 3, None, lambda _: 6)
    assert capfd.readouterr().err.count("has read all of its shards") == 1


def with_a_loader(location, wrap, total):
    loader = StatefulDataLoader(torch.arange(20)[dist.get_rank() :: dist.get_world_size()])
    with sw.Run(location) as run:
        run.track(data=wrap(loader))
        for _ in run.steps(total):
            pass


@pytest.mark.parametrize("wrap", [sw.PerRank, lambda loader: loader], ids=["per rank", "shared"])
def test_the_resize_of_a_tracked_loader_is_warned_of(tmp_path, capfd, wrap):
    for total, ranks in enumerate([1, 1, 2], 1):
        on_ranks(ranks, with_a_loader, tmp_path / "a", wrap, total)
        assert ("stepwell.Streams" in capfd.readouterr().err) == (ranks == 2)


def test_a_job_without_pytorch_stops_and_goes_on_under_mpi(processes, location):
    first = start_script(processes, "streams.py", location, "stop", launcher="launch", ranks=3)
    first.wait(75)
    second = start_script(processes, "streams.py", location, "end", launcher="mpirun", ranks=2)
    seen = [re.findall(r"<(\d+)>", one.stdout) for one in (first, second.wait())]
    assert all(seen)
    assert sorted(map(int, seen[0] + seen[1])) == list(range(2000))
