"""A check's result for a reader, on standard output."""

from rich import box
from rich.table import Table

from fedsilo.checking.result import Check, CheckedSet
from fedsilo_core.logs import printable
from models import captioner
from simulation.terminal import print_table

_MOST_PROBLEMS_SHOWN = 10
_MOST_CLASS_COLUMNS = 8


def print_check(found: Check) -> None:
    """Counts, problems and notes. The caller says what follows from `found.refusals`."""
    if found.synthetic:
        print("This demo's data is synthetic.")
    print_table(_counts(found))
    for one in found.sets:
        if lines := _remarks(one, with_boxes=len(_classes(found)) > _MOST_CLASS_COLUMNS):
            print(printable(one.name), *map(printable, lines), sep="\n  ", end="\n\n")
    if found.sheet:
        print(f"Look at the images and their labels in {printable(str(found.sheet))}")


def _classes(found: Check) -> list[str]:
    return list(dict.fromkeys(name for one in found.sets for name in one.boxes))


def _counts(found: Check) -> Table:
    classes = _classes(found) if len(_classes(found)) <= _MOST_CLASS_COLUMNS else []
    of_reports = ["patients", "reports", "normal"] if found.task == captioner.TASK_NAME else []
    table = Table("site", "split", box=box.SIMPLE_HEAD, pad_edge=False)
    for name in ("images", *of_reports, *classes, "skipped", "problems"):
        table.add_column(printable(name), justify="right")
    for one in found.sets:
        labelled = [one.dataset.counts.get(name) for name in of_reports]
        labelled += map(one.boxes.get, classes)
        counts = (one.images, *labelled, one.dataset.skipped, len(one.problems))
        cells = ("-" if count is None else f"{count:,}" for count in counts)
        table.add_row(printable(one.site), one.split, *cells)
    return table


def _remarks(one: CheckedSet, *, with_boxes: bool) -> list[str]:
    lines = one.problems[:_MOST_PROBLEMS_SHOWN]
    if more := len(one.problems) - len(lines):
        lines.append(f"and {more:,} more problems, which `fedsilo check --json` lists")
    lines += (f"note: {note}" for note in one.dataset.notes)
    if with_boxes and one.boxes:
        lines.insert(0, "boxes: " + ", ".join(f"{name} {n:,}" for name, n in one.boxes.items()))
    return lines
