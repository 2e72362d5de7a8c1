"""A chart of error against size, with a labelled point for each format of one model."""

import io
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from PIL import Image, ImageDraw, ImageFont

from hubconv.card.groups import alternatives, recommended
from hubconv.card.quality import agreement_text
from hubconv_core.receipt.records import OutputRecord
from hubconv_core.units import format_size

# It is drawn at twice its size and then reduced, which smooths the edges.
_SCALE = 2
_WIDTH = 1760
_HEIGHT = 1000
_LEFT = 130
_RIGHT = _WIDTH - 40
_TOP = 90
_BOTTOM = _HEIGHT - 70
_FONT_SIZE = 24
_RADIUS = 8
_INK = "#374151"
_GRID = "#e5e7eb"
_LEADER = "#9ca3af"
_POINT = "#2563eb"
_RECOMMENDED = "#d97706"
_MOST_POINTS = 40
_KL = "KL"
_WEIGHT_ERROR = "Weight error"
# Errors and sizes beyond these come only from a damaged receipt.
_ERRORS = (1e-9, 10.0)
_LARGEST_SIZE = 10**15

Box = tuple[float, float, float, float]


@dataclass(frozen=True)
class _Point:
    label: str
    size: int
    error: float
    is_recommended: bool


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    start: float
    end: float

    @classmethod
    def around(cls, values: Sequence[float], start: float, end: float) -> "_Axis":
        margin = (max(values) - min(values)) * 0.12 or abs(values[0]) * 0.1 or 1
        return cls(min(values) - margin, max(values) + margin, start, end)

    def place(self, value: float) -> float:
        return self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start)


def sizes_picture(records: Sequence[OutputRecord]) -> bytes | None:
    """Draws the model that has the most formats. There is no picture unless two of them have an error."""
    measure = measure_drawn(records)
    points = max(map(_evaluated if measure == _KL else _by_weight_error, alternatives(records)), key=len)
    if len(points) < 2:
        return None
    image = Image.new("RGB", (_WIDTH, _HEIGHT), "white")
    draw = ImageDraw.Draw(image)
    draw.font = ImageFont.load_default(_FONT_SIZE)
    sizes = _Axis.around([point.size for point in points], _LEFT, _RIGHT)
    errors = _Axis.around([math.log10(point.error) for point in points], _BOTTOM, _TOP)
    _draw_grid(draw, sizes, errors, measure)
    places = {point: (sizes.place(point.size), errors.place(math.log10(point.error))) for point in points}
    taken: list[Box] = [(x - _RADIUS, y - _RADIUS, x + _RADIUS, y + _RADIUS) for x, y in places.values()]
    dots = dict(zip(places, taken, strict=True))
    for point in sorted(places, key=lambda point: not point.is_recommended):
        taken.append(_draw_label(draw, point, places[point], taken))
    for point in sorted(places, key=lambda point: point.is_recommended):
        draw.ellipse(dots[point], _RECOMMENDED if point.is_recommended else _POINT, "white")
    buffer = io.BytesIO()
    image.reduce(_SCALE).save(buffer, "PNG")
    return buffer.getvalue()


def measure_drawn(records: Sequence[OutputRecord]) -> str:
    """Chooses KL, which says more, if two formats of a model have it from one text."""
    has_kl = any(len(_evaluated(group)) > 1 for group in alternatives(records))
    return _KL if has_kl else _WEIGHT_ERROR


def _evaluated(group: Sequence[OutputRecord]) -> list[_Point]:
    best = recommended(group)
    by_text = defaultdict(list)
    for record in group:
        if found := record.evaluation:
            label = f"{_label(record)} ({agreement_text(found)})"
            point = _Point(label, record.own_bytes, found.kl, record is best)
            by_text[found.text_sha256].append(point)
    return max(map(_drawable, by_text.values()), key=len, default=[])


def _by_weight_error(group: Sequence[OutputRecord]) -> list[_Point]:
    best = recommended(group)
    return _drawable(
        _Point(_label(record), record.own_bytes, record.error.relative, record is best)
        for record in group
        if record.error
    )


def _label(record: OutputRecord) -> str:
    return record.fit or record.target.removeprefix("gguf:").upper()


def _drawable(points: Iterable[_Point]) -> list[_Point]:
    sound = [
        each for each in points if _ERRORS[0] < each.error < _ERRORS[1] and 0 < each.size < _LARGEST_SIZE
    ]
    return sound[:_MOST_POINTS]


def _draw_grid(draw: ImageDraw.ImageDraw, sizes: _Axis, errors: _Axis, measure: str) -> None:
    brackets = " In brackets: the same top token." if measure == _KL else ""
    draw.text((_LEFT, 30), f"{measure} against size. Lower and further left is better.{brackets}", _INK)
    draw.text((_RIGHT, 30), "Recommended", _RECOMMENDED, anchor="ra")
    for size in _round_steps(max(sizes.low, 0), sizes.high):
        x = sizes.place(size)
        draw.line((x, _TOP, x, _BOTTOM), _GRID, 2)
        draw.text((x, _BOTTOM + 16), format_size(size), _INK, anchor="ma")
    for error in _error_steps(errors):
        y = errors.place(math.log10(error))
        draw.line((_LEFT, y, _RIGHT, y), _GRID, 2)
        figure = f"{error:.3g}" if measure == _KL else f"{error * 100:.3g}%"
        draw.text((_LEFT - 14, y), figure, _INK, anchor="rm")
    draw.rectangle((_LEFT, _TOP, _RIGHT, _BOTTOM), outline=_LEADER, width=2)


def _round_steps(low: float, high: float) -> list[float]:
    """Gives up to eight round numbers between the two."""
    unit = 10 ** math.floor(math.log10((high - low) / 8))
    step = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 8)
    return [number * step for number in range(math.floor(low / step) + 1, math.ceil(high / step))]


def _error_steps(axis: _Axis) -> list[float]:
    if axis.high - axis.low < 1:
        return _round_steps(10**axis.low, 10**axis.high)
    factors = (1, 2, 5) if axis.high - axis.low < 4 else (1,)
    powers = range(math.floor(axis.low), math.ceil(axis.high))
    steps = (factor * 10.0**power for power in powers for factor in factors)
    return [step for step in steps if axis.low < math.log10(step) < axis.high]


def _draw_label(
    draw: ImageDraw.ImageDraw, point: _Point, place: tuple[float, float], taken: Sequence[Box]
) -> Box:
    """Writes the label in the nearest free spot, with a line to its point if that is not next to it."""
    spots = list(_spots(place, draw.textlength(point.label)))
    box = next((spot for spot in spots if _is_free(spot, taken)), spots[0])
    nearest = min(max(place[0], box[0]), box[2]), min(max(place[1], box[1]), box[3])
    if math.dist(place, nearest) > 3 * _RADIUS:
        draw.line((place, nearest), _LEADER, 2)
    colour = _RECOMMENDED if point.is_recommended else _INK
    draw.text((box[0], (box[1] + box[3]) / 2), point.label, colour, anchor="lm")
    return box


def _spots(place: tuple[float, float], width: float) -> Iterator[Box]:
    """Yields boxes around a place, the nearest first. The points fall to the right, so up there is room."""
    for distance in range(2 * _RADIUS, 30 * _RADIUS, 2 * _RADIUS):
        for across, down in ((1, 0), (-1, 0), (1, -1), (-1, 1), (0, -1), (0, 1), (1, 1), (-1, -1)):
            reach = distance / math.hypot(across, down)
            x = place[0] + across * (reach + width / 2)
            y = place[1] + down * (reach + _FONT_SIZE / 2)
            yield x - width / 2, y - _FONT_SIZE / 2, x + width / 2, y + _FONT_SIZE / 2


def _is_free(box: Box, taken: Sequence[Box]) -> bool:
    left, top, right, bottom = box
    if left < _LEFT or right > _RIGHT or top < _TOP or bottom > _BOTTOM:
        return False
    gap = _RADIUS / 2
    return not any(
        left - gap < other[2] and other[0] < right + gap and top < other[3] and other[1] < bottom
        for other in taken
    )
