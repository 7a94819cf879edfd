"""Writes the report of a synthetic phantom: a sentence for each finding, present or absent."""

from collections.abc import Sequence

import numpy as np

from data.synthetic.chest import Finding, Name

_PRESENT: dict[Name, tuple[str, ...]] = {
    "cardiomegaly": (
        "The heart is {degree}ly enlarged.",
        "There is {degree} cardiomegaly.",
        "The cardiac silhouette is {degree}ly enlarged.",
    ),
    "consolidation": (
        "There is a {size} {side} consolidation.",
        "A {size} consolidation is seen on the {side}.",
        "The {side} lung shows a {size} consolidation.",
    ),
    "nodule": (
        "There is a {size} {side} nodule.",
        "A {size} nodule is seen on the {side}.",
        "The {side} lung contains a {size} nodule.",
    ),
    "effusion": (
        "There is a {size} {side} pleural effusion.",
        "A {size} {side} effusion is present.",
        "Pleural effusion on the {side} is {size}.",
    ),
    "pneumothorax": (
        "There is a {size} {side} pneumothorax.",
        "A {size} {side} pneumothorax is present.",
        "Pneumothorax on the {side} is {size}.",
    ),
}
_ABSENT: dict[Name, tuple[str, ...]] = {
    "cardiomegaly": (
        "The heart is normal in size.",
        "There is no cardiomegaly.",
        "The cardiac silhouette is not enlarged.",
    ),
    "consolidation": (
        "There is no focal consolidation.",
        "No consolidation is seen.",
        "The lungs are free of consolidation.",
    ),
    "nodule": ("There is no pulmonary nodule.", "No nodule is seen.", "Negative for lung nodule."),
    "effusion": (
        "There is no pleural effusion.",
        "No effusion is present.",
        "Pleural effusion is not seen.",
    ),
    "pneumothorax": (
        "There is no pneumothorax.",
        "No evidence of pneumothorax.",
        "Pneumothorax is not seen.",
    ),
}
_NORMAL = ("Normal chest radiograph.", "No acute cardiopulmonary abnormality.")
_DEGREES = {"small": "mild", "large": "severe"}
NAMES = tuple(_PRESENT)


def write_report(findings: Sequence[Finding], rng: np.random.Generator) -> str:
    def pick(choices: tuple[str, ...]) -> str:
        return choices[rng.integers(len(choices))]

    sentences = []
    for name in NAMES:
        sentences += [
            pick(_PRESENT[name]).format(side=f.side, size=f.size, degree=_DEGREES[f.size])
            for f in findings
            if f.name == name
        ] or [pick(_ABSENT[name])]
    if not findings:
        sentences.append(pick(_NORMAL))
    return " ".join(sentences)
