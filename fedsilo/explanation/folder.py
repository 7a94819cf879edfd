"""Explains images one after another, with progress on standard error, and writes the page."""

import base64
import functools
import hashlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import jinja2
from pydantic import Field
from torch import nn

from data.images import read_image
from fedsilo.explanation.earlier import set_aside
from fedsilo.explanation.pictures import HEAT_COLOURS
from fedsilo.explanation.sheet import Record, Sheet
from fedsilo.explanation.template import PAGE, SCRIPT
from fedsilo_core.files import naming_unwritable, write_atomically
from fedsilo_core.logs import log
from fedsilo_core.settings import Count, Settings, Share, Whole
from models.explain.case import Case
from models.explain.counterfactuals import LIMIT
from models.task import Task
from simulation.terminal import ProgressBar

PAGE_FILE = "explanation.html"


class Wishes(Settings):
    counterfactuals: Whole = 3
    """For how many claims of an image the smallest change is sought."""
    only: tuple[Count, ...] = ()
    """The numbers of the claims to seek it for, instead."""
    induce: tuple[str, ...] = ()
    """Findings, or `CLASS@x1,y1,x2,y2`, to seek it for, instead."""
    budget: Annotated[Share, Field(le=LIMIT)] = 0.03
    """The size of the changes for and against those claims; 0 for none."""


def explain_into(
    task: Task,
    model: nn.Module,
    stems: Sequence[tuple[Path, Path]],
    wishes: Wishes,
    normals: Sequence[Path],
) -> list[Record]:
    """`stems` pairs each image with the start of its pictures' paths, all in one folder."""
    sheets: list[Sheet] = []
    folder = stems[0][1].parent
    try:
        with naming_unwritable(folder), ProgressBar() as bar:
            for number, (source, stem) in enumerate(stems, 1):
                which = f"image {number} of {len(stems)}: " * (len(stems) > 1)
                report = functools.partial(_show, bar, which)
                report("drawing the maps", 0)
                case = Case(task, model, read_image(source), wishes.induce, report)
                _warn_of_unmet(wishes, case, source)
                chosen = case.choose(wishes.counterfactuals, wishes.only)
                case.add_counterfactuals(chosen, wishes.budget, report)
                if not sheets:  # only now, so that a mistake or Ctrl-C leaves the folder as it was
                    set_aside(folder / PAGE_FILE, [stem for _, stem in stems])
                sheets.append(Sheet(case, source, stem, normals, report))
    finally:
        if sheets:  # also after Ctrl-C or a bad image: finished work is kept
            _write_page(folder / PAGE_FILE, [sheet.view for sheet in sheets], task)
    return [sheet.record for sheet in sheets]


def _show(bar: ProgressBar, which: str, doing: str, done: float) -> None:
    bar.show(which + doing, done, work=which + doing)


def _warn_of_unmet(wishes: Wishes, case: Case, source: Path) -> None:
    for request in case.needless:
        log.warning("%s: the answer has '%s' already, so it is not induced", source, request)
    for number in wishes.only:
        if number > len(case.explanations):
            log.warning("%s: the answer has no %s %d", source, case.evidence.noun, number)


def _headings(paths: Sequence[Path]) -> list[str]:
    """File names, with only as many folders as tell them apart: those may name a patient."""
    depth, headings = 1, {path.absolute(): path.name for path in paths}
    while shared := {name for name, count in Counter(headings.values()).items() if count > 1}:
        depth += 1
        headings |= {p: str(Path(*p.parts[-depth:])) for p in headings if headings[p] in shared}
    return [headings[path.absolute()] for path in paths]


def _write_page(path: Path, images: Sequence[Record], task: Task) -> None:
    names = _headings([image["source"] for image in images])
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    page = environment.from_string(PAGE).render(
        images=[image | {"name": name} for image, name in zip(images, names, strict=True)],
        robust=task.training.robust_budget > 0,
        limit=LIMIT,
        colours=HEAT_COLOURS,
        script=SCRIPT,
        script_hash=base64.b64encode(hashlib.sha256(SCRIPT.encode()).digest()).decode(),
    )
    with naming_unwritable(path):
        write_atomically(path, page.encode(errors="replace"))
