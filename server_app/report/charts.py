"""Charts: from series of points to the coordinates that the page draws as SVG."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from server_app.report.records import mean

# Okabe and Ito's palette without its yellow; it stays distinct for colour-blind readers.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#333333")
_DASHES = ("", "7 3", "2 3", "9 3 2 3")
_MOST_MARKERS = 30
STYLES_A_DASH = len(_COLOURS)
Point = tuple[float, float]


@dataclass(frozen=True)
class Line:
    name: str
    points: Sequence[Point]
    style: int
    """A thing keeps its number, and so its colour, on all charts of a page."""

    @classmethod
    def through_means(
        cls, name: str, values: Iterable[tuple[float, float | None]], style: int
    ) -> "Line":
        by_x = defaultdict(list)
        for x, y in values:
            by_x[x].append(y)
        return cls(name, [(x, y) for x in sorted(by_x) if (y := mean(by_x[x])) is not None], style)

    @property
    def colour(self) -> str:
        return _COLOURS[self.style % len(_COLOURS)]

    @property
    def dashes(self) -> str:
        return _DASHES[self.style // len(_COLOURS) % len(_DASHES)]

    @property
    def markers(self) -> Sequence[Point]:
        return self.points if len(self.points) <= _MOST_MARKERS else []


class Axis:
    """Maps values to pixels, between round ticks."""

    def __init__(
        self, label: str, values: Sequence[float], start: int, end: int, least_step: float = 0
    ) -> None:
        self.label, self.start, self.end = label, start, end
        low, high = min(values, default=0), max(values, default=1)
        rough = max((high - low or 1) / 5, least_step)
        power = 10 ** math.floor(math.log10(rough))
        step = next(power * n for n in (1, 2, 5, 10) if power * n >= rough)
        first = math.floor(low / step)
        last = max(math.ceil(high / step - 1e-9), first + 1)
        self.ticks = [number * step for number in range(first, last + 1)]

    def at(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + share * (self.end - self.start), 1)


class Chart:
    kind = "chart"
    width, height = 480, 280

    def __init__(
        self, title: str, lines: Iterable[Line], y_label: str, x_label: str = "round"
    ) -> None:
        self.title = title
        self.lines = [line for line in lines if line.points]
        xs = [x for line in self.lines for x, _ in line.points]
        ys = [y for line in self.lines for _, y in line.points]
        self.x = Axis(x_label, xs, 62, self.width - 22, least_step=x_label == "round")
        self.y = Axis(y_label, [0, *ys], self.height - 42, 10)

    def __bool__(self) -> bool:
        return bool(self.lines)


class Scatter:
    """Points whose axes mean nothing. Rings take over from dots where the colours run out."""

    kind = "scatter"
    width, height = 480, 320

    def __init__(self, title: str, groups: Iterable[Line]) -> None:
        self.title = title
        self.lines = [group for group in groups if group.points]
        xs, ys = ([p[axis] for line in self.lines for p in line.points] for axis in (0, 1))
        self.x, self.y = Axis("", xs, 8, self.width - 8), Axis("", ys, self.height - 8, 8)

    def __bool__(self) -> bool:
        return bool(self.lines)


def on_one_scale(charts: Sequence[Chart]) -> Sequence[Chart]:
    """Charts side by side are compared by eye."""
    for chart in charts:
        chart.y = max((other.y for other in charts), key=lambda axis: axis.ticks[-1])
    return charts
