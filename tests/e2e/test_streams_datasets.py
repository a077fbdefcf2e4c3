"""stepwell.Streams with Hugging Face's iterable datasets."""

import random
import signal
import tempfile

import datasets
import pytest
import stepwell as sw
import torch
from support.program import ROOT
from support.python import start_script
from support.torch_ranks import on_ranks

COUNT, SAMPLES = 3, 150


def generated(starts):
    for start in starts:
        yield from ({"x": x} for x in range(start, start + 25))


def packed(batch):
    return {"x": [sum(batch["x"][at : at + 3]) for at in range(0, len(batch["x"]), 3)]}


def doubled(batch):
    return {"x": [2 * x + odd for x in batch["x"] for odd in (0, 1)]}


def thinned(batch):
    return [random.random() < 0.7 for _ in batch["x"]]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


SOURCES = {
    "arrow": lambda: datasets.Dataset.from_dict({"x": range(SAMPLES)}).to_iterable_dataset(6),
    "generator": lambda: datasets.IterableDataset.from_generator(
        generated, gen_kwargs={"starts": list(range(0, SAMPLES, 25))}
    ),
}
STAGES = {
    "plain": lambda data: data,
    "map and filter": lambda data: data.map(lambda one: {"x": -one["x"]}).filter(
        lambda one: one["x"] % 3
    ),
    "packed": lambda data: data.map(packed, batched=True, batch_size=7),
    "doubled": lambda data: data.map(doubled, batched=True, batch_size=7).with_format("torch"),
    "shuffled": lambda data: data.shuffle(seed=1, buffer_size=16).map(doubled, batched=True),
    "random filter": lambda data: data.filter(thinned, batched=True, batch_size=7),
    "skip and take": lambda data: data.skip(3).take(40),
}
QUICK = {("arrow", "shuffled"), ("generator", "packed")}


@pytest.mark.parametrize(
    ("source", "stages"),
    [
        pytest.param(source, stages, marks=[] if (source, stages) in QUICK else [pytest.mark.long])
        for source in SOURCES
        for stages in STAGES
    ],
)
def test_a_resumed_dataset_gives_the_unbroken_ones_batches(tmp_path, capfd, source, stages):
    def shard(index):
        return STAGES[stages](SOURCES[source]().shard(COUNT, index))

    def make(workers):
        streams = sw.Streams(shard, COUNT, epochs=2)
        return streams, streams.loader(4, num_workers=workers)

    unbroken, resumed = [batch["x"].tolist() for batch in make(0)[1]], []
    for number in range(1, 8):
        streams, loader = make(number % 3)
        with sw.Run(tmp_path / "a", every=None) as run:
            run.track(data=streams)
            resumed += [next(loader)["x"].tolist() for _ in run.steps(len(unbroken) * number // 7)]
    assert resumed == unbroken
    log = capfd.readouterr().err
    assert "gives other samples" not in log
    if stages != "random filter":
        assert "are read again" not in log
        expected = [int(one["x"]) for index in range(COUNT) for one in shard(index)]
        assert sorted(sum(unbroken, [])[: len(expected)]) == sorted(expected)


def test_a_shuffle_without_a_seed_is_warned_of(tmp_path, capfd):
    for total in 30, 31:
        streams = sw.Streams(lambda index: SOURCES["arrow"]().shard(COUNT, index).shuffle(), COUNT)
        with sw.Run(tmp_path / "a") as run:
            run.track(data=streams)
            for _ in run.steps(total):
                next(streams)
    assert "gives other samples" in capfd.readouterr().err


def directly(location, total, dataset, read=iter):
    with sw.Run(location) as run:
        run.track(data=dataset)
        samples = read(dataset)
        for _ in run.steps(total):
            next(samples)


def test_more_shards_than_a_dataset_has_are_named():
    dataset = SOURCES["generator"]()
    with pytest.raises(IndexError, match="must not exceed the num_shards"):
        list(sw.Streams(lambda index: dataset.shard(7, index), 7))


def test_what_a_tracked_dataset_would_lose_is_warned_of(tmp_path, capfd):
    def in_a_worker(dataset):
        return iter(torch.utils.data.DataLoader(dataset, num_workers=1))

    on_ranks(1, directly, tmp_path / "a", 2, SOURCES["arrow"]())
    directly(tmp_path / "a", 3, SOURCES["arrow"]())
    assert "stepwell.Streams" not in capfd.readouterr().err
    on_ranks(2, directly, tmp_path / "a", 4, SOURCES["arrow"]())
    assert "lost or repeated; stepwell.Streams" in capfd.readouterr().err
    directly(tmp_path / "b", 2, SOURCES["arrow"]().shuffle(seed=0).map(dict))
    assert "leaves out its shuffle buffer" in capfd.readouterr().err
    directly(tmp_path / "c", 2, SOURCES["arrow"](), in_a_worker)
    assert "did not move" in capfd.readouterr().err


@pytest.mark.long
def test_the_example_takes_each_line_once(processes, stepwell, location, tmp_path):
    lengths = [1500, 30, 900, 1200, 7]
    files = [tmp_path / f"{index}.txt" for index in range(len(lengths))]
    for file, length in zip(files, lengths, strict=True):
        file.write_text("".join(f"line {number}\n\n" for number in range(length)))

    def start(ranks, workers):
        words = ROOT / "examples/streaming.py", location, *files, "--workers", workers
        # Workers have a socket there, whose path must be short.
        env = {"HF_HUB_OFFLINE": "1", "TMPDIR": tempfile.gettempdir()}
        return start_script(processes, *words, launcher="launch", ranks=ranks, env=env)

    first = start(2, 2).wait_for("published")
    first.send(signal.SIGTERM)
    first.wait(75)
    assert f"trained on {sum(lengths)} lines" in start(3, 1).wait().stdout
