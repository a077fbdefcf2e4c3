"""stepwell.Streams in one process: what users write is right, or is refused."""

import itertools
import os
import random
import resource
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import stepwell as sw
import torch
from support.shards import Seekable, all_numbers, numbers, shuffled
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

LENGTHS = [7, 0, 23, 4, 11]


def plain(index):
    return numbers(index, LENGTHS[index])


def job(location, streams, total, data=None, **options):
    """What the steps up to `total` get, with an iterator from before the restore."""
    batches = iter(streams if data is None else data)
    with sw.Run(location, every=None, **options) as run:
        run.track(data=streams)
        return [next(batches, None) for _ in run.steps(total)]


@pytest.mark.parametrize(("kind", "size"), [(iter, None), (Seekable, 4), (shuffled, 4)])
def test_a_job_that_resumes_at_every_step_sees_the_unbroken_ones_samples(
    tmp_path, capfd, kind, size
):
    def make():
        streams = sw.Streams(lambda index: kind(plain(index)), 5, epochs=2, interleave=3)
        return streams, streams.batches(size) if size else streams

    unbroken, resumed = list(make()[1]), []
    for total in [*range(1, len(unbroken), 1 if size else 7), len(unbroken) + 1]:
        streams, data = make()
        resumed += job(tmp_path / "a", streams, total, data)
    assert resumed == [*unbroken, None]
    samples = [one for batch in unbroken for one in batch] if size else unbroken
    assert sorted(samples[:45]) == sorted(samples[45:]) == all_numbers(LENGTHS)
    assert (samples[:45] != samples[45:]) == (kind is shuffled)
    assert not size or [len(batch) for batch in unbroken] == ([4] * 11 + [1]) * 2
    assert "shard" not in capfd.readouterr().err.replace(str(tmp_path), "")


def noisy(index):
    for number in plain(index):
        yield torch.tensor([number, random.random(), np.random.rand(), torch.rand(())])


def noisy_collate(samples):
    return torch.stack(samples) + torch.rand(()) / 2


def test_workers_change_neither_the_batches_nor_any_random_number(tmp_path):
    def train(location, jobs):
        seen = []
        for total, workers in jobs:
            torch.manual_seed(len(seen))
            streams = sw.Streams(noisy, 5, epochs=None)
            loader = streams.loader(3, num_workers=workers, collate_fn=noisy_collate)
            with sw.Run(location, every=None) as run:
                run.track(data=streams)
                seen += [(next(loader).tolist(), torch.rand(()).item()) for _ in run.steps(total)]
        return seen

    unbroken = train(tmp_path / "a", [(20, 0)])
    assert train(tmp_path / "b", [(2, 2), (7, 0), (14, 3), (20, 1)]) == unbroken
    rows = [row for batch, _ in unbroken[:15] for row in batch]
    assert sorted(int(row[0]) for row in rows) == all_numbers(LENGTHS)
    assert len({value for row in rows for value in row[1:]}) == 3 * len(rows)


class SplitsItself(IterableDataset):
    def __iter__(self):
        yield get_worker_info() is None


def test_the_options_of_a_loader(tmp_path):
    def loaded(*arguments, **options):
        return list(sw.Streams(plain, 5).loader(*arguments, **options))

    assert sorted(loaded(None)) == all_numbers(LENGTHS)
    assert [len(batch) for batch in loaded(4, drop_last=True)] == [4] * 11
    with pytest.warns(UserWarning, match="pin_memory"):
        options = {"pin_memory": True, "persistent_workers": True, "prefetch_factor": 1}
        pinned = loaded(
            4, num_workers=2, worker_init_fn=lambda n: (tmp_path / f"{n}").touch(), **options
        )
    assert torch.cat(pinned).tolist() == torch.cat(loaded(4)).tolist()
    assert {"0", "1"} <= set(os.listdir(tmp_path))
    assert list(sw.Streams(lambda _: SplitsItself(), 1).loader(None, num_workers=1)) == [True]
    with pytest.raises(sw.InvalidError, match="leave shuffle out"):
        loaded(4, shuffle=True)


def test_the_samples_that_wait_for_the_last_batch_hold_no_descriptors():
    def descriptors():
        return len(os.listdir("/proc/self/fd"))

    def limit(_):
        resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors() + 60,) * 2)

    def collate(samples):
        return len(samples), descriptors()

    streams = sw.Streams(lambda _: map(torch.tensor, range(100)), 1)
    loader = streams.loader(
        101, num_workers=1, collate_fn=collate, worker_init_fn=limit, timeout=100
    )
    before = descriptors()
    ((samples, at_the_end),) = loader
    assert samples == 100 and at_the_end < before + 60


def test_a_shard_with_state_is_not_read_again(tmp_path):
    reads = []

    def streams():
        return sw.Streams(lambda _: Seekable(range(9000), reads), 1)

    for total in 1, 2:
        one = streams()
        reads.clear()
        (batch,) = job(tmp_path / "a", one, total, one.batches(4000))
    assert batch == list(range(4000, 8000))
    assert 2900 < reads[0] < 4000


class Buffered(Seekable):
    def __iter__(self):
        samples = super().__iter__()
        while buffer := list(itertools.islice(samples, 10)):
            yield from reversed(buffer)


class WithArrays(Seekable):
    def state_dict(self):
        return {"at": torch.tensor(self.at), "more": (np.full(self.at, np.nan), {3: b"x"})}

    def load_state_dict(self, state):
        self.at = state["at"].item()
        assert state["more"][0].shape == (self.at,) and state["more"][1] == {3: b"x"}


@pytest.mark.parametrize("kind", [Buffered, WithArrays])
def test_a_state_is_used_only_if_it_leads_to_the_same_samples(tmp_path, capfd, kind):
    def streams():
        return sw.Streams(lambda index: kind(numbers(index, 30)), 2)

    seen = [one for total in (9, 50, 60) for one in job(tmp_path / "a", streams(), total)]
    assert seen == list(streams())
    assert ("are read again" in capfd.readouterr().err) == (kind is Buffered)


def test_a_state_that_cannot_be_saved_is_refused_as_soon_as_it_is_there():
    class Odd(Seekable):
        def state_dict(self):
            return {"lock": threading.Lock()}

    with pytest.raises(sw.InvalidError, match="shard 0: lock"):
        next(sw.Streams(lambda _: Odd(range(9)), 1).batches(2))


@pytest.mark.parametrize("kind", [iter, Seekable])
def test_data_that_has_changed_is_named(tmp_path, capfd, kind):
    def resume(name, samples, count=1, **options):
        job(tmp_path / name, sw.Streams(lambda _: kind(range(20)), 1), 10)
        return job(tmp_path / name, sw.Streams(lambda _: kind(samples), count), 11, **options)

    assert resume("longer", range(30)) == [10]
    assert "warning" not in capfd.readouterr().err
    resume("reversed", range(20)[::-1])
    assert "shard 0 gives other samples" in capfd.readouterr().err
    with pytest.raises(sw.MismatchError, match="shard 0 ends after 6 samples, but 10"):
        resume("shorter", range(6))
    assert resume("allowed", range(6), allow_change=True) == [None]
    with pytest.raises(sw.MismatchError, match="count=2 here and 1 in the checkpoint"):
        resume("count", range(20), 2)
    assert resume("allowed count", range(20), 2, allow_change=True) == [0]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_shard_that_raises_is_not_taken_as_finished(tmp_path, workers):
    def flaky(index):
        for number in plain(index):
            if number == 2005 and not (tmp_path / "failed").exists():
                (tmp_path / "failed").touch()
                raise ConnectionError
            yield number

    loader, seen = sw.Streams(flaky, 5).loader(2, num_workers=workers, collate_fn=list), []
    with pytest.raises(ConnectionError):
        seen.extend(loader)
    assert [*seen, *loader] == list(sw.Streams(plain, 5).batches(2))


def test_set_epoch_skips_the_epochs_that_are_over(tmp_path):
    def train(location, stop):
        streams = sw.Streams(lambda index, epoch: [(epoch, one) for one in plain(index)], 5)
        loader = streams.batches(10)
        with sw.Run(location, every=None) as run:
            run.track(data=loader)
            run.restore()
            for epoch in range(3):
                streams.set_epoch(epoch)
                for batch in loader:
                    seen.extend((epoch, *sample) for sample in batch)
                    run.end_step()
                    if run.step == stop:
                        return

    seen = []
    for stop in 5, 7, None:
        train(tmp_path / "a", stop)
    assert sorted(seen) == [(at, at, one) for at in range(3) for one in all_numbers(LENGTHS)]


def test_an_epoch_that_would_be_empty_is_named(capfd):
    streams = sw.Streams(plain, 5)
    assert list(streams) and not list(streams)
    assert "give it epochs=" in capfd.readouterr().err
    with pytest.raises(sw.InvalidError, match="give it epochs="):
        iter(streams.batches(2))
    once = iter(range(3))
    with pytest.raises(sw.InvalidError, match="must open it anew"):
        list(sw.Streams(lambda _: once, 1, epochs=2))
    with pytest.raises(sw.InvalidError, match="never get a batch"):
        next(sw.Streams(lambda _: [], 2, epochs=None))


def test_a_look_before_the_restore_is_taken_back(tmp_path):
    seen = []
    for total in 3, 6:
        streams = sw.Streams(plain, 5)
        assert next(iter(streams)) == 0
        seen += job(tmp_path / "a", streams, total)
    assert seen == list(sw.Streams(plain, 5))[:6]


def test_the_place_outlasts_a_run_and_a_start_by_the_first_save(tmp_path):
    streams, expected = sw.Streams(plain, 5), list(sw.Streams(plain, 5))
    with sw.Run(tmp_path / "a") as run:
        run.track(data=streams)
        seen = [next(streams)]
        run.save(1)
        seen.append(next(streams))
    assert seen + job(tmp_path / "b", streams, 2) == expected[:4]
    with sw.open(tmp_path / "b").latest() as checkpoint:
        checkpoint.load(data=(other := sw.Streams(plain, 5)))
        assert checkpoint.read("data")["places"][:, 1].sum() == 4
    assert list(other) == expected[4:]


def ahead_of_the_restore(run, streams):
    next(streams)
    for _ in run.steps(2):
        next(streams)


def ahead_of_the_steps(run, streams):
    list(zip(streams, run.steps(2), strict=False))


def in_a_thread(run, streams):
    with ThreadPoolExecutor() as pool:
        for _ in run.steps(2):
            pool.submit(next, streams).result()


def in_a_dataset_of_its_own(run, streams):
    class Packed(IterableDataset):
        def __iter__(self):
            yield from streams

    next(iter(DataLoader(Packed(), num_workers=1)))


MISTAKES = {
    "ahead of the restore": (ahead_of_the_restore, "gave data before the restore"),
    "ahead of the steps": (ahead_of_the_steps, "before the first step"),
    "thread": (in_a_thread, "only the run's own thread"),
    "wrapped": (in_a_dataset_of_its_own, "streams.loader"),
    "DataLoader": (lambda _, streams: next(iter(DataLoader(streams, 2))), "streams.loader"),
    "workers": (lambda _, streams: list(DataLoader(streams, num_workers=1)), "streams.loader"),
    "stateful": (lambda _, streams: next(iter(StatefulDataLoader(streams))), "streams.loader"),
    "PerRank": (lambda run, s: run.track(own=sw.PerRank(s)) or run.restore(), "without PerRank"),
    "Subset": (lambda run, s: run.track(own=sw.Subset(s)) or run.restore(), "or Subset"),
    "count": (lambda *_: next(sw.Streams(plain, 2, share=(0, 3))), "2 shards for 3 ranks"),
    "no function": (lambda *_: sw.Streams([1], 1), "takes a function"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_what_would_save_a_wrong_place_is_refused(tmp_path, mistake):
    use, message = MISTAKES[mistake]
    streams = sw.Streams(plain, 5)
    with pytest.raises(sw.InvalidError, match=message), sw.Run(tmp_path / "a") as run:
        run.track(data=streams)
        use(run, streams)


@pytest.mark.parametrize("ahead", [0, 2])
def test_a_prefetcher_is_warned_of(tmp_path, capfd, ahead):
    def prefetched(batches):
        queue = list(itertools.islice(batches, ahead))
        for batch in batches:
            queue.append(batch)
            yield queue.pop(0)

    streams = sw.Streams(plain, 5)
    job(tmp_path / "a", streams, 6, prefetched(streams.batches(2)))
    assert ("took from 'data' 3 times" in (log := capfd.readouterr().err)) == bool(ahead)
    assert ahead or "warning" not in log


def test_of_thousands_of_shards_only_a_few_are_open(tmp_path):
    opened, open_now, most = [], set(), 0

    def shard(index):
        nonlocal most
        opened.append(index)
        open_now.add(index)
        most = max(most, len(open_now))
        try:
            yield from numbers(index, 2)
        finally:
            open_now.remove(index)

    seen = []
    for total in 3, 6:
        streams = sw.Streams(shard, 3000)
        seen += itertools.chain(*job(tmp_path / "a", streams, total, streams.batches(1000)))
        assert not open_now
    assert sorted(seen) == all_numbers([2] * 3000)
    assert most <= 8


def test_a_resize_leaves_ranks_equal_work(tmp_path):
    streams = sw.Streams(lambda index: [index], 1000)
    job(tmp_path / "a", streams, 400)
    for index in range(4):
        part = sw.Streams(lambda index: [index], 1000, share=(index, 4))
        sw.open(tmp_path / "a").latest().load(data=part)
        assert 145 <= len(list(part)) <= 155
