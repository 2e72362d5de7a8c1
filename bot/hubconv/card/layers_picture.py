"""A small chart of error by layer."""

import io
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

from hubconv.card.quality import figures_of
from hubconv_core.markdown import printable
from hubconv_core.receipt.records import OutputRecord

_WIDTH = 760
_PANEL = 190
_LEFT = 64
_RIGHT = 16
_TOP = 36
_BOTTOM = 30
_INK = "#374151"
_GRID = "#e5e7eb"
_BAR = "#60a5fa"
_WORST = "#f59e0b"
MAX_PANELS = 12


def layers_picture(records: Sequence[OutputRecord]) -> bytes | None:
    panels = [
        (_caption(record), record.error.layers)
        for record in records
        if record.error and any(record.error.layers.values())
    ][:MAX_PANELS]
    if not panels:
        return None
    image = Image.new("RGB", (_WIDTH, _PANEL * len(panels)), "white")
    draw = ImageDraw.Draw(image)
    draw.font = ImageFont.load_default(12)
    for number, (target, layers) in enumerate(panels):
        _draw_panel(draw, number * _PANEL, target, layers)
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


def _caption(record: OutputRecord) -> str:
    return f"{record.title} ({figures_of(record.evaluation)})" if record.evaluation else record.title


def _draw_panel(draw: ImageDraw.ImageDraw, y: int, target: str, layers: dict[str, float]) -> None:
    top = y + _TOP
    bottom = y + _PANEL - _BOTTOM
    right = _WIDTH - _RIGHT
    names = [printable(name)[-48:] for name in layers]
    values = list(layers.values())
    worst = values.index(max(values))
    draw.text((_LEFT, y + 10), f"{printable(target)[:40]}: relative error by layer", _INK)
    draw.text((right, y + 10), f"worst: {names[worst]}", "#b45309", anchor="ra")
    for share in (0, 0.5, 1):
        level = bottom - share * (bottom - top)
        draw.line((_LEFT, level, right, level), _GRID)
        draw.text((_LEFT - 6, level), f"{share * values[worst] * 100:.3g}%", _INK, anchor="rm")
    width = (right - _LEFT) / len(values)
    gap = width * 0.12 if width > 4 else 0
    for index, value in enumerate(values):
        left = _LEFT + index * width
        box = (left + gap, bottom - value / values[worst] * (bottom - top), left + width - gap, bottom)
        draw.rectangle(box, _WORST if index == worst else _BAR)
    draw.text((_LEFT, bottom + 8), names[0], _INK)
    draw.text((right, bottom + 8), names[-1], _INK, anchor="ra")
