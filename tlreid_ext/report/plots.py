"""Line plots: as data that a page draws in SVG, and as images drawn with Matplotlib."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from io import BytesIO
from itertools import cycle
from typing import Any, ClassVar

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image


@dataclass(frozen=True)
class Axis:
    label: str
    ticks: Sequence[float]  # ascending; the first and the last are the limits

    @classmethod
    def from_range(cls, label: str, low: float, high: float) -> "Axis":
        """Return an axis with round ticks that covers `low` to `high`."""
        ticks = MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(low if low < high else low - 1, high)
        return cls(label, [round(float(tick), 10) + 0.0 for tick in ticks])

    def get_position(self, value: float) -> float:
        """Return how far `value` is along the axis, in percent."""
        return round(100 * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 2)


@dataclass
class Chart:
    kind: ClassVar[str] = "chart"
    title: str
    x_axis: Axis
    y_axis: Axis
    lines: Mapping[str, tuple[Sequence[float], Sequence[float]]]
    is_filled: bool = False
    markers: Mapping[str, float] = field(default_factory=dict)  # vertical lines, by label

    def format_points(self, label: str) -> str:
        """Return the SVG points of a line, in a view box of 100 x 100."""
        points = zip(*self.lines[label], strict=True)
        return " ".join(f"{self.x_axis.get_position(x):g},{100 - self.y_axis.get_position(y):.4g}" for x, y in points)

    def draw_image(self) -> Image.Image:
        return draw_line_plot(self.lines, xlabel=self.x_axis.label, ylabel=self.y_axis.label, xticks=self.x_axis.ticks)


def draw_line_plot(lines: Mapping[str, tuple[Sequence[float], Sequence[float]]], **axis: Any) -> Image.Image:
    """Draw labeled lines with distinct markers and colors. `axis` is passed to `Axes.set`."""
    figure = Figure((7, 4), dpi=100, layout="constrained")
    axes = figure.subplots()
    for (label, (x, y)), marker in zip(lines.items(), cycle("os^Dv*"), strict=False):
        axes.plot(x, y, label=label, marker=marker, markersize=4, markevery=max(1, len(x) // 20))
    axes.set(**axis)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    buffer = BytesIO()
    figure.savefig(buffer, format="png")
    return Image.open(buffer).convert("RGB")
