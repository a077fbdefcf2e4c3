"""One row of the table that sets stepwell beside a peer or a limit."""

import dataclasses
import statistics
from collections.abc import Iterator

_RATES = ("samples/s",)


@dataclasses.dataclass
class Comparison:
    work: str
    unit: str
    ours: list[float]
    beside: str
    theirs: list[float]
    target: float | None = None  # the least advantage that is asked for

    @property
    def advantage(self) -> float:
        """How many times as good stepwell's median is. Below 1, it loses."""
        ratio = statistics.median(self.ours) / statistics.median(self.theirs)
        return ratio if self.unit in _RATES else 1 / ratio

    @property
    def missed(self) -> bool:
        return self.target is not None and self.advantage < self.target

    def markdown(self) -> str:
        target = "" if self.target is None else f"{self.target:.3g}"
        return (
            f"| {self.work}, {self.unit} | {_summary(self.ours)} | {self.beside} "
            f"| {_summary(self.theirs)} | {self.advantage:.3g} "
            f"| {target}{' **missed**' if self.missed else ''} |"
        )


Comparisons = Iterator[Comparison]
HEADER = "| Work | stepwell | Beside | | Advantage | Target |\n" + "| --- " * 6 + "|"


def milliseconds(seconds: list[float]) -> list[float]:
    return [1000 * one for one in seconds]


def _rounded(value: float) -> str:
    return f"{float(f'{value:.3g}'):,g}"


def _summary(values: list[float]) -> str:
    median = _rounded(statistics.median(values))
    if len(values) == 1:
        return median
    return f"{median} ({_rounded(min(values))}–{_rounded(max(values))})"
