"""Axes, ticks and series of the report's charts. `templates/charts.html` draws them as SVG."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

Points = Sequence[tuple[Any, float]]
"""(x, y) pairs. An x is a number, or a string on a categorical axis."""


class Bar(NamedTuple):
    label: str
    value: float
    margin: float = 0
    """Half the width of the error bar."""


class AxisSpec(NamedTuple):
    label: str
    is_logarithmic: bool = False
    includes_zero: bool = False


@dataclass(frozen=True)
class Axis:
    label: str
    low: float
    high: float
    ticks: dict[Any, str]
    """The label of each tick value."""
    is_logarithmic: bool = False

    @staticmethod
    def from_values(spec: AxisSpec, values: Sequence[Any]) -> Axis:
        """Ticks at round numbers that enclose `values`, or one tick for each distinct string.

        >>> list(Axis.from_values(AxisSpec(""), [0.13, 0.42]).ticks.values())
        ['0.1', '0.2', '0.3', '0.4', '0.5']
        """
        if isinstance(values[0], str):
            categories = {category: category for category in sorted(set(values))}
            return Axis(spec.label, -0.5, len(categories) - 0.5, categories)
        low, high = min([*values, 0] if spec.includes_zero else values), max(values)
        if spec.is_logarithmic:
            first = math.floor(math.log10(low))
            last = max(math.ceil(math.log10(high)), first + 1)
            ticks = [10.0**power for power in range(first, last + 1)]
        else:
            min_step = ((high - low) or abs(high) or 1) / 5
            if all(isinstance(value, int) for value in values):
                min_step = max(min_step, 1)
            unit = 10 ** math.floor(math.log10(min_step))
            steps = (unit * factor for factor in (1, 2, 5, 10))
            step = next(step for step in steps if step >= min_step * (1 - 1e-9))
            first = math.floor(low / step + 1e-9)
            last = max(math.ceil(high / step - 1e-9), first + 1)
            ticks = [step * index for index in range(first, last + 1)]
        labels = {tick: format_compact(tick) for tick in ticks}
        return Axis(spec.label, ticks[0], ticks[-1], labels, spec.is_logarithmic)

    def normalize_value(self, value: Any) -> float:
        """The position of `value` on the axis, from 0 to 1."""
        if isinstance(value, str):
            value = list(self.ticks).index(value)
        if self.is_logarithmic:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)


@dataclass(frozen=True)
class Plot:
    title: str
    x: Axis
    y: Axis
    series: Mapping[str, Points]
    is_line: bool
    """A line plot if true, and otherwise a scatter plot."""

    @staticmethod
    def from_series(
        title: str, x: AxisSpec, y: AxisSpec, series: Mapping[str, Points], is_line: bool = False
    ) -> Plot | None:
        """None if `series` has no points."""
        all_points = [point for points in series.values() for point in points]
        if not all_points:
            return None
        x_values, y_values = zip(*all_points, strict=True)
        x_axis, y_axis = Axis.from_values(x, x_values), Axis.from_values(y, y_values)
        return Plot(title, x_axis, y_axis, series, is_line)


def format_compact(number: float) -> str:
    """
    >>> format_compact(2_500_000), format_compact(0.30000000000000004)
    ('2.5M', '0.3')
    """
    for magnitude, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(number) >= magnitude:
            return f"{number / magnitude:.4g}{suffix}"
    return f"{number:.4g}"
