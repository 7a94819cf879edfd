"""The contact sheet: a row of images for each set, as the model gets them, with their labels."""

import io
import re
import textwrap
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from data.boxes.index import BoxSample
from data.dataset import Sample
from data.images import read_image
from data.reports import ReportSample
from fedsilo.checking.result import CheckedSet
from fedsilo_core.files import write_atomically

_COLUMNS, _MOST_ROWS = 5, 24
_SIDE, _GAP, _LINE = 320, 8, 17  # pixels
_WIDTH = _COLUMNS * (_SIDE + _GAP) + _GAP
_LINE_LENGTH, _REPORT_LINES = 46, 5
_PAPER, _INK, _FAINT = "#202124", "#FFFFFF", "#B8BCC2"
_COLOURS = ("#FFB000", "#00D5FF", "#2BE07A", "#FF5CD6", "#FFF04D", "#FF5A36", "#A48BFF", "#B6FFE4")
_FONT = ImageFont.load_default(13)
_NOT_IN_FONT = re.compile(r"[^\s -~](?:\s*[^\s -~])*")
_STAND_IN = "[..]"


def draw_sheet(sets: Sequence[CheckedSet], path: Path, *, synthetic: bool) -> None:
    """Of a large federation, it shows the first sites and the target."""
    shown = [one for one in sets if one.images]
    if len(shown) > _MOST_ROWS:
        shown = shown[: _MOST_ROWS - 2] + shown[-2:]
    classes = dict.fromkeys(name for one in shown for name in one.boxes)
    colours = {name: _COLOURS[n % len(_COLOURS)] for n, name in enumerate(classes)}
    rows = [_row(one, colours, synthetic) for one in shown]
    sheet, top = Image.new("RGB", (_WIDTH, sum(row.height for row in rows) + _GAP), _PAPER), 0
    for row in rows:
        sheet.paste(row, (0, top))
        top += row.height
    sheet.save(file := io.BytesIO(), "PNG", compress_level=1)
    write_atomically(path, file.getvalue())


def _row(one: CheckedSet, colours: dict[str, str], synthetic: bool) -> Image.Image:
    samples, classes = _chosen(one.dataset.samples), list(one.boxes)
    # A number tells apart classes whose names cannot be shown, or that share a colour.
    numbered = len(colours) > len(_COLOURS)
    names = [
        f"{n}: {_legible(name)}" if numbered or _legible(name) != name else name
        for n, name in enumerate(classes, 1)
    ]
    palette = [colours[name] for name in classes]
    tiles = [_tile(sample, palette, numbered) for sample in samples]
    captions = [_caption(sample) for sample in samples]
    top, tallest = _LINE + 2 * _GAP, max(tile.height for tile in tiles)
    height = top + tallest + _LINE * max(map(len, captions)) + _GAP
    row = Image.new("RGB", (_WIDTH, height), _PAPER)
    pen = ImageDraw.Draw(row)

    title = f"{one.name}: {len(samples)} of {one.images} {'synthetic ' * synthetic}images"
    boxed = [sample for sample in samples if isinstance(sample, BoxSample)]
    labels = sorted({label for sample in boxed for label in sample.labels[~sample.crowd]})
    words = [(_legible(title), _INK), *((names[label], palette[label]) for label in labels)]
    if any(sample.crowd.any() for sample in boxed):
        words.append(("crossed: ignored", _FAINT))
    if any(_STAND_IN in text for text in chain(dict(words), *captions)):
        words.insert(1, (f"{_STAND_IN}: letters that this sheet's font lacks", _FAINT))
    left: float = _GAP
    for text, colour in words:
        pen.text((left, _GAP + 2), text, colour, _FONT)
        left += pen.textlength(text, _FONT) + 3 * _GAP

    for column, (tile, caption) in enumerate(zip(tiles, captions, strict=True)):
        left = _GAP + column * (_SIDE + _GAP)
        row.paste(tile, (left, top))
        for number, line in enumerate(caption):
            place = left, top + tile.height + 2 + number * _LINE
            pen.text(place, line, _INK if number else _FAINT, _FONT)
    return row


def _chosen(samples: Sequence[Sample]) -> list[Sample]:
    """Evenly spaced, but a label that these would miss displaces one of them."""
    places = np.linspace(0, len(samples) - 1, min(_COLUMNS, len(samples))).round().astype(int)
    evenly = [samples[place] for place in places]
    labels = {label for sample in evenly for label in sample.label_names()}
    rare: list[Sample] = []
    for sample in samples:
        if len(rare) < _COLUMNS // 2 and not labels.issuperset(sample.label_names()):
            labels.update(sample.label_names())
            rare.append(sample)
    return evenly[: _COLUMNS - len(rare)] + rare


def _tile(sample: Sample, colours: Sequence[str], numbered: bool) -> Image.Image:
    image = Image.fromarray(read_image(sample.path).permute(1, 2, 0).numpy())
    scale = _SIDE / max(image.size)
    tile = image.resize((max(round(scale * image.width), 1), max(round(scale * image.height), 1)))
    if isinstance(sample, BoxSample):
        pen = ImageDraw.Draw(tile)
        for (x1, y1, x2, y2), label, crowd in zip(
            (scale * sample.boxes).tolist(), sample.labels, sample.crowd, strict=True
        ):
            pen.rectangle((x1, y1, x2, y2), outline=_FAINT if crowd else colours[label])
            if crowd:
                pen.line((x1, y1, x2, y2), _FAINT)
                pen.line((x1, y2, x2, y1), _FAINT)
            elif numbered:
                pen.text((x1 + 2, y1), str(label + 1), colours[label], _FONT)
    return tile


def _legible(text: str) -> str:
    """The font's empty boxes would make sound text look garbled."""
    return _NOT_IN_FONT.sub(_STAND_IN, text)


def _caption(sample: Sample) -> list[str]:
    name = _legible(sample.path.name)
    lines = [name if len(name) < _LINE_LENGTH - 8 else f"...{name[12 - _LINE_LENGTH :]}"]
    if isinstance(sample, ReportSample):
        report = "[normal] " * bool(sample.normal) + _legible(sample.report)
        lines += textwrap.wrap(report, _LINE_LENGTH, max_lines=_REPORT_LINES, placeholder=" ...")
    return lines
