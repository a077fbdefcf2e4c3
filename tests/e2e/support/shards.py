"""Shards for stepwell.Streams. A sample is the number 1000 * shard + position."""

import random


def numbers(index, length):
    return range(1000 * index, 1000 * index + length)


def all_numbers(lengths):
    return [one for index, length in enumerate(lengths) for one in numbers(index, length)]


class Seekable:
    def __init__(self, samples, reads=None):
        self.samples, self.at, self.reads = samples, 0, [] if reads is None else reads

    def __iter__(self):
        while self.at < len(self.samples):
            self.at += 1
            self.reads.append(self.samples[self.at - 1])
            yield self.samples[self.at - 1]

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def shuffled(samples):
    """With the global generator, and lazily."""
    left = list(samples)
    while left:
        yield left.pop(random.randrange(len(left)))
