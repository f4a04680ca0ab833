"""Reads the data back out of a matplotlib figure, as E2B's `chart`."""

import math
import re
from typing import Any

import numpy
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.category import StrCategoryFormatter
from matplotlib.collections import PathCollection
from matplotlib.container import BarContainer
from matplotlib.figure import Figure
from matplotlib.patches import PathPatch, Wedge

from .formats import MOST_VALUES

Chart = dict[str, Any]
Points = Any  # An array of rows of x and y.

# As in "Time (s)" or "Time [s]".
UNIT = re.compile(r"\s\(([^)]*)\)|\[([^]]*)\]")


def describe(figure: Figure) -> Chart:
    charts = [_chart(axes) for axes in figure.axes if axes.get_label() != "<colorbar>"]
    if len(charts) == 1:
        return charts[0]
    title = figure._suptitle and figure._suptitle.get_text()
    return {"type": "superchart", "title": title, "elements": charts}


def _chart(axes: Axes) -> Chart:
    found = _pie(axes) or _bars(axes) or _boxes(axes) or _series(axes)
    unknown: Chart = {"type": "unknown", "elements": []}
    return {"title": axes.get_title() or None, **(found or unknown)}


def _pie(axes: Axes) -> Chart | None:
    slices = [
        {"label": it.get_label(), "angle": _angle(it), "radius": it.r}
        for it in axes.patches
        if isinstance(it, Wedge)
    ]
    return {"type": "pie", "elements": slices} if slices else None


def _angle(wedge: Wedge) -> float:
    # Matplotlib works out the shares in single precision.
    return round(float(abs(wedge.theta2 - wedge.theta1)), 4)


def _bars(axes: Axes) -> Chart | None:
    groups = [it for it in axes.containers if isinstance(it, BarContainer)]
    if not groups:
        return None
    upright = groups[0].orientation != "horizontal"
    across, along = (axes.xaxis, axes.yaxis) if upright else (axes.yaxis, axes.xaxis)
    places, bars = _Places(across), []
    for number, group in enumerate(groups):
        for bar in group:
            box = bar.get_bbox()
            middle = (box.intervalx if upright else box.intervaly).mean()
            value = bar.get_height() if upright else bar.get_width()
            name = _name(group, f"Group {number}")
            bars.append({"label": places.name(middle), "group": name, "value": value})
    return {
        "type": "bar",
        "elements": bars,
        **_label("x", across),
        **_label("y", along),
    }


def _boxes(axes: Axes) -> Chart | None:
    """A box plot leaves only lines behind, so it is told by its shape."""
    lines = [line.get_xydata() for line in axes.lines]
    filled = [it.get_path().vertices for it in axes.patches if type(it) is PathPatch]
    outlines = [it for it in lines + filled if _is_rectangle(it)]
    for order, across, along in [
        ([0, 1], axes.xaxis, axes.yaxis),
        ([1, 0], axes.yaxis, axes.xaxis),
    ]:
        places, turned = _Places(across), [it[:, order] for it in lines if len(it)]
        boxes = [_box(outline[:, order], turned, places) for outline in outlines]
        if boxes and all(boxes):
            labels = {**_label("x", across), **_label("y", along)}
            return {"type": "box_and_whisker", "elements": boxes, **labels}
    return None


def _is_rectangle(points: Points) -> bool:
    return len(points) in (5, 6) and all(len(set(it)) <= 2 for it in points[:5].T)


def _box(outline: Points, lines: list[Points], places: "_Places") -> Chart | None:
    (left, low), (right, high) = outline[:5].min(axis=0), outline[:5].max(axis=0)
    middle = (left + right) / 2
    # In the order of drawing: two whiskers, then the outliers if there are any.
    central = [it[:, 1] for it in lines if numpy.allclose(it[:, 0], middle)]
    spanning = [it for it in lines if len(it) == 2]
    medians = [it[0, 1] for it in spanning if numpy.allclose(it[:, 0], [left, right])]
    if len(central) < 2 or not medians:
        return None
    least, most = central[0].min(), central[1].max()
    return {
        "label": places.name(middle),
        "min": least,
        "first_quartile": low,
        "median": medians[0],
        "third_quartile": high,
        "max": most,
        "outliers": [y for it in central[2:] for y in it if not least <= y <= most],
    }


def _series(axes: Axes) -> Chart | None:
    # Rules such as `axhline` are not in the data's coordinates.
    drawn = [it for it in axes.lines if it.get_transform() == axes.transData]
    lines = [(it, it.get_xydata()) for it in drawn if len(it.get_xydata())]
    dots = [it for it in axes.collections if isinstance(it, PathCollection)]
    series = lines + [(it, numpy.asarray(it.get_offsets())) for it in dots]
    if not series:
        return None
    if sum(points.size for _, points in series) > MOST_VALUES:
        raise OverflowError
    x, y = _Places(axes.xaxis), _Places(axes.yaxis)
    elements = [
        {
            "label": _name(artist, f"Line {number}"),
            "points": [(x.value(a), y.value(b)) for a, b in points.tolist()],
        }
        for number, (artist, points) in enumerate(series)
    ]
    is_joined = any(line.get_linestyle() != "None" for line, _ in lines)
    kind = "line" if is_joined else "scatter"
    return {"type": kind, "elements": elements, **x.describe("x"), **y.describe("y")}


def _name(artist: Any, otherwise: str) -> str:
    """Matplotlib starts the labels that it makes up with an underscore."""
    label = artist.get_label()
    return otherwise if not label or label.startswith("_") else str(label)


def _label(side: str, axis: Axis) -> Chart:
    label = axis.get_label_text()
    unit = UNIT.search(label)
    return {
        f"{side}_label": label or None,
        f"{side}_unit": unit and (unit[1] or unit[2]),
    }


class _Places:
    """What the positions along an axis stand for."""

    def __init__(self, axis: Axis) -> None:
        self._axis = axis
        self._formatter = axis.get_major_formatter()
        self._ticks = [float(tick) for tick in axis.get_majorticklocs()]
        self._labels = [str(it) for it in self._formatter.format_ticks(self._ticks)]
        # Pandas draws a regular time series against the numbers of its periods.
        self._period = getattr(self._formatter, "freq", None)
        if self._period or isinstance(axis.get_major_locator(), dates.DateLocator):
            self._scale = "datetime"
        elif isinstance(self._formatter, StrCategoryFormatter):
            self._scale = "categorical"
        else:
            self._scale = axis.get_scale()

    def value(self, position: float) -> object:
        if self._scale not in ("datetime", "categorical") or math.isnan(position):
            return position
        if self._period:
            from pandas import Period

            return Period(ordinal=int(position), freq=self._period).start_time
        if self._scale == "datetime":
            return dates.num2date(position).replace(tzinfo=None)
        return self._formatter(position)

    def name(self, position: float) -> str:
        """For a bar or a box: the nearest tick's label, where ticks name things."""
        is_numbered = type(self._formatter).__name__ == "ScalarFormatter"
        if self._scale == "datetime":
            return str(self.value(position))
        if is_numbered or not self._ticks:
            return f"{position:g}"
        distances = [abs(tick - position) for tick in self._ticks]
        return self._labels[distances.index(min(distances))]

    def describe(self, side: str) -> Chart:
        return {
            **_label(side, self._axis),
            f"{side}_scale": self._scale,
            f"{side}_ticks": [self.value(tick) for tick in self._ticks],
            f"{side}_tick_labels": self._labels,
        }
