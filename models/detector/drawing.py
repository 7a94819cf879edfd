"""Detections drawn on their image."""

from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from models.task import Prediction

MIN_SCORE = 0.3
_MIN_WIDTH = 640  # smaller images are enlarged, so that captions do not hide the objects
# Okabe and Ito's palette, which stays distinct for colour-blind readers.
_COLOURS = ("#E69F00", "#56B4E9", "#009E73", "#F0E442", "#D55E00", "#CC79A7")


def draw_detections(image: Tensor, prediction: Prediction, classes: Sequence[str]) -> Image.Image:
    picture = Image.fromarray(image.permute(1, 2, 0).numpy())
    zoom = max(_MIN_WIDTH // max(picture.size), 1)
    picture = picture.resize((picture.width * zoom, picture.height * zoom))
    pen = ImageDraw.Draw(picture)
    line = max(max(picture.size) // 400, 1)
    size = 9 + 3 * line
    font = ImageFont.load_default(size)
    for found in reversed(prediction["detections"]):
        if found["score"] < MIN_SCORE:
            continue
        colour = _COLOURS[classes.index(found["label"]) % len(_COLOURS)]
        box = [zoom * value for value in found["box"]]
        pen.rectangle(box, outline=colour, width=line + 1)
        name = f"{found['label']} " if len(classes) > 1 else ""
        caption = f"{name}{found['score']:.2f}"
        corner = (box[0] + 1, max(box[1], size + 2))
        left, top, right, bottom = pen.textbbox(corner, caption, font, "ld")
        pen.rectangle((left - 1, top - 1, right + 1, bottom + 1), colour)
        pen.text(corner, caption, "black", font, "ld")
    return picture
