"""Trains a model of bytes on text files that Hugging Face streams, and takes each line once.

stepwell launch -n 3 -- python streaming.py runs/bytes texts/*.txt
stepwell launch -n 2 -- python streaming.py runs/bytes texts/*.txt  # goes on from it
"""

import argparse
import functools
from typing import Any

import datasets
import stepwell
import stepwell.torch
import torch
from torch.nn.functional import cross_entropy

PADDING = 0


def open_shard(dataset: Any, index: int) -> Any:
    lines = dataset.shard(dataset.num_shards, index).filter(lambda line: line["text"] != "")
    return lines.shuffle(seed=index, buffer_size=100)


def collate(lines: list[dict[str, str]]) -> torch.Tensor:
    rows = [torch.tensor([*line["text"].encode()[:128], ord("\n")]) for line in lines]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PADDING)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("location")
    parser.add_argument("files", nargs="+")
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()

    device = stepwell.torch.init_process_group()
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(256, 256).to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    lines = torch.zeros((), dtype=torch.int64, device=device)

    dataset = datasets.load_dataset("text", data_files=arguments.files, streaming=True)["train"]
    streams = stepwell.Streams(functools.partial(open_shard, dataset), count=dataset.num_shards)

    with stepwell.Run(arguments.location, every=10) as run:
        run.track(model=model, optimizer=optimizer, data=streams, lines=lines)
        run.restore()
        for batch in streams.loader(8, num_workers=arguments.workers, collate_fn=collate):
            # A rank that has run dry still takes part in the sums, with a loss of zero.
            tokens = (torch.full((0, 2), PADDING) if batch is None else batch).to(device)
            logits, targets = model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()
            loss = cross_entropy(logits, targets, ignore_index=PADDING, reduction="sum")
            torch.autograd.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            new_lines = torch.tensor(len(tokens), device=device)
            torch.distributed.all_reduce(new_lines)
            lines += new_lines
            run.end_step()
    if run.rank == 0:
        print(f"trained on {lines.item()} lines in {run.step} steps")


if __name__ == "__main__":
    main()
