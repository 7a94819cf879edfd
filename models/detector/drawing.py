"""Detections drawn on their image."""

from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from models.task import Prediction

MIN_SCORE = 0.3
_MIN_WIDTH = 640  # smaller images are enlarged, so that captions do not hide the objects
# Okabe and Ito's palette, which stays distinct for colour-blind readers.
_COLOURS = ("#E69F00", "#56B4E9", "#009E73", "#F0E442", "#D55E00", "#CC79A7", "#0072B2")


def draw_detections(image: Tensor, prediction: Prediction, classes: Sequence[str]) -> Image.Image:
    picture = Image.fromarray(image.permute(1, 2, 0).numpy())
    zoom = max(_MIN_WIDTH // max(picture.size), 1)
    picture = picture.resize((picture.width * zoom, picture.height * zoom))
    pen = ImageDraw.Draw(picture)
    line = max(max(picture.size) // 400, 1)
    font = ImageFont.load_default(7 + 3 * line)
    for found in reversed(prediction["detections"]):
        if found["score"] < MIN_SCORE:
            continue
        colour = _COLOURS[classes.index(found["label"]) % len(_COLOURS)]
        box = [zoom * value for value in found["box"]]
        pen.rectangle(box, outline=colour, width=line + 1)
        name = f"{found['label']} " if len(classes) > 1 else ""
        caption = f"{name}{found['score']:.2f}"
        corner = (box[0], max(box[1], 8 + 3 * line))
        pen.text(corner, caption, colour, font, "ld", stroke_width=1, stroke_fill="black")
    return picture
