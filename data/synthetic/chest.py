"""Draws one synthetic chest phantom. As in a radiograph, the patient's left is on the right.

Lengths are shares of the image's side, and brightness runs from 0 (air) to 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from PIL import Image

from fedsilo_core.seeds import generator

SIDE = 96
Box = tuple[int, int, int, int]
Name = Literal["cardiomegaly", "consolidation", "nodule", "effusion", "pneumothorax"]

_AXIS = (np.arange(SIDE, dtype=np.float32) + 0.5) / SIDE
_LUNG_X, _LUNG_Y, _LUNG_WIDTH, _LUNG_HEIGHT = 0.215, 0.60, 0.195, 0.52


@dataclass(frozen=True)
class Finding:
    name: Name
    side: Literal["left", "right"] | None
    """The patient's. Cardiomegaly has none."""
    size: Literal["small", "large"]


@dataclass(frozen=True)
class Scanner:
    gamma: float = 1.0
    black: float = 0.0
    white: float = 1.0
    noise: float = 0.015
    vignette: float = 0.0
    ribs: float = 0.05
    """How much brighter the ribs are than the lung."""


@dataclass(frozen=True, eq=False)
class Phantom:
    pixels: np.ndarray  # uint8 [SIDE, SIDE]
    boxes: dict[Finding, Box]
    """x1 y1 x2 y2, in pixels."""


def draw_phantom(
    findings: Sequence[Finding],
    scanner: Scanner | None = None,
    *,
    patient: str = "",
    visit: int = 0,
) -> Phantom:
    """The anatomy depends on `patient` alone, and the noise on `patient` and `visit`.

    So two phantoms that differ in one finding differ only at that finding's box.
    """
    scanner = scanner or Scanner()
    chest = _Chest(patient, visit)
    picture = chest.healthy(scanner.ribs)
    boxes = {}
    for finding in sorted(findings, key=lambda finding: list(_LESIONS).index(finding.name)):
        mask, brightness = _LESIONS[finding.name](chest, finding)
        picture += mask * (brightness - picture)
        rows, columns = np.nonzero(mask > 0.2)
        x1, y1, x2, y2 = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
        boxes[finding] = (int(x1), int(y1), int(x2), int(y2))
    return Phantom(_expose(picture, scanner, generator("exposure", patient, visit)), boxes)


def _inside(depth: np.ndarray, edge: float = 0.015) -> np.ndarray:
    """1 where `depth` is positive and 0 where it is negative, with a soft edge."""
    return np.clip(depth / edge + 0.5, 0, 1)


def _ellipse(
    x: np.ndarray, y: np.ndarray, width: float, height: float, edge: float = 0.015
) -> np.ndarray:
    """Centred on the origin, with the given half-axes."""
    return _inside((1 - np.hypot(x / width, y / height)) * min(width, height), edge)


class _Chest:
    """One patient's anatomy. A lesion is a mask, and the brightness within it."""

    def __init__(self, patient: str, visit: int) -> None:
        rng = generator("anatomy", patient)
        shift_x, shift_y, stretch_x, stretch_y, heart, self.rib_phase = rng.uniform(
            -1, 1, 6
        ).tolist()
        self.x = (_AXIS[None, :] - 0.5 - 0.02 * shift_x) * (1 + 0.04 * stretch_x)
        self.y = (_AXIS[:, None] - 0.5 - 0.02 * shift_y) * (1 + 0.04 * stretch_y) + 0.5
        self.heart_width = 0.125 + 0.012 * heart
        self.across = np.abs(self.x) - _LUNG_X  # from a lung's middle, outwards
        coarse = Image.fromarray(rng.random((SIDE // 3, SIDE // 3), dtype=np.float32))
        self.texture = np.asarray(coarse.resize((SIDE, SIDE), Image.Resampling.BICUBIC)) - 0.5
        self.offsets = generator("lesions", patient, visit).uniform(-1, 1, 4).tolist()

        diaphragm = 0.82 + 0.1 * self.x + 2.0 * (self.across + 0.03) ** 2
        self.lungs = self._lungs_within(0) * _inside(diaphragm - self.y)
        self.lungs *= 1 - self._heart(self.heart_width)

    def _lungs_within(self, gap: float) -> np.ndarray:
        """The lungs, drawn back by `gap` from the apex and by half as much from the chest wall."""
        width, height = _LUNG_WIDTH - gap / 4, _LUNG_HEIGHT - gap
        outline = _ellipse(self.across + gap / 4, self.y - _LUNG_Y, width, height)
        return outline * _inside(np.abs(self.x) - 0.05)

    def _heart(self, width: float) -> np.ndarray:
        return _ellipse(self.x - 0.25 * width, self.y - 0.71, width, 0.1 + 0.4 * width)

    def _half(self, finding: Finding) -> np.ndarray:
        return self.x > 0 if finding.side == "left" else self.x < 0

    def healthy(self, ribs: float) -> np.ndarray:
        body = _ellipse(self.x, self.y - 0.68, 0.49, 0.72, edge=0.04)
        spine = _inside(0.03 - np.abs(self.x)) * (0.1 + 0.03 * np.sin(90 * self.y))
        picture = 0.04 + body * (0.5 + spine)
        picture += self._heart(self.heart_width) * (0.76 - picture)
        arcs = np.sin(62 * (self.y - 1.6 * (self.across + 0.06) ** 2) + 3 * self.rib_phase)
        lung = 0.27 + ribs * np.clip(arcs, 0, 1) + 0.05 * self.texture - 0.1 * self.across
        return picture + self.lungs * (lung - picture)

    def pneumothorax(self, finding: Finding) -> tuple[np.ndarray, np.ndarray | float]:
        """Black air over the apex and along the wall, with the pleura as a bright line."""
        gap = 0.17 if finding.size == "large" else 0.1
        beside = _inside(self.across + 0.55 * (0.33 - self.y) + 0.04)
        above = _inside(0.42 + gap - self.y, edge=0.05)
        mask = self.lungs * self._half(finding) * beside * above
        return mask * (1 - self._lungs_within(gap + 0.025)), 0.6 * self._lungs_within(gap)

    def consolidation(self, finding: Finding) -> tuple[np.ndarray, np.ndarray | float]:
        """A mottled cloud in the middle zone."""
        radius = 0.115 if finding.size == "large" else 0.08
        x, y = self.across - 0.02 * self.offsets[0], self.y - 0.52 - 0.02 * self.offsets[1]
        cloud = _ellipse(x - 0.02, y, 1.15 * radius, radius, edge=0.05)
        return cloud * self.lungs * self._half(finding), 0.62 + 0.45 * self.texture

    def cardiomegaly(self, finding: Finding) -> tuple[np.ndarray, np.ndarray | float]:
        return self._heart(self.heart_width + (0.125 if finding.size == "large" else 0.075)), 0.76

    def effusion(self, finding: Finding) -> tuple[np.ndarray, np.ndarray | float]:
        """Fluid at the base, whose surface climbs the chest wall."""
        level = 0.66 if finding.size == "large" else 0.75
        fluid = _inside(self.y - level + 0.9 * (self.across + 0.1) ** 2)
        return fluid * self.lungs * self._half(finding), 0.88

    def nodule(self, finding: Finding) -> tuple[np.ndarray, np.ndarray | float]:
        """A bright disc in the upper zone."""
        radius = 0.062 if finding.size == "large" else 0.042
        x, y = self.across - 0.035 * self.offsets[2], self.y - 0.34 - 0.035 * self.offsets[3]
        return _ellipse(x + 0.02, y, radius, radius) * self._half(finding), 1.0


# In the order of painting.
_LESIONS = {
    "pneumothorax": _Chest.pneumothorax,
    "consolidation": _Chest.consolidation,
    "effusion": _Chest.effusion,
    "cardiomegaly": _Chest.cardiomegaly,
    "nodule": _Chest.nodule,
}


def _expose(picture: np.ndarray, scanner: Scanner, rng: np.random.Generator) -> np.ndarray:
    off_centre = (_AXIS[None, :] - 0.5) ** 2 + (_AXIS[:, None] - 0.5) ** 2
    gain = rng.uniform(0.95, 1.05) * (1 - 2 * scanner.vignette * off_centre)
    exposed = (picture.clip(0, 1) * gain) ** scanner.gamma
    exposed = scanner.black + (scanner.white - scanner.black) * exposed
    exposed += scanner.noise * rng.standard_normal(picture.shape, dtype=np.float32)
    return (255 * exposed.clip(0, 1)).round().astype(np.uint8)
