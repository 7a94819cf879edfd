"""A source's `where`, with a check that it names things that the data has."""

from collections.abc import Iterable, Mapping

from data.dataset import TRUTHS, Source, Wanted, bare, each, folded
from fedsilo_core.errors import UserError, unknown_name

_MOST_VALUES_SHOWN = 20


class Selection:
    """Letter case does not matter, nor do separators in a name; `true` matches `yes` and `1`."""

    def __init__(self, source: Source) -> None:
        self._path = source.path
        self._wanted = {name: each(wanted) for name, wanted in source.where.items()}
        self._values: dict[str, set[str]] = {name: set() for name in source.where}
        self._names: set[str] = set()
        self._kept = 0

    def keeps(self, attributes: Mapping[str, str]) -> bool:
        """Readers ask this before they open an image. An absent attribute counts as empty."""
        if not self._wanted:
            return True
        self._names.update(attributes)
        cells, kept = {bare(name): cell for name, cell in attributes.items()}, True
        for name, wanted in self._wanted.items():
            self._values[name].add(cell := cells.get(bare(name), ""))
            kept &= any(_matches(cell, value) for value in wanted)
        self._kept += kept
        return kept

    def finish(self) -> list[str]:
        """Notes on values that no image has. An unknown name or an empty choice is refused."""
        notes = []
        for name, wanted in self._wanted.items():
            if bare(name) not in map(bare, self._names):
                mistake = unknown_name("attribute", name, self._names)
                raise UserError(f"{self._path}: `where` has an {mistake}")
            cells = self._values[name]
            notes += [
                f"{self._path}: no image has `{name}` '{value}', only: {some_of(cells)}"
                for value in wanted
                if not any(_matches(cell, value) for cell in cells)
            ]
        if self._wanted and not self._kept:
            raise UserError(notes[0] if notes else f"{self._path}: no image meets all of `where`")
        return notes


def some_of(values: Iterable[str]) -> str:
    shown = [f"{value:.40}" or "(empty)" for value in sorted(values)]
    return ", ".join(shown[:_MOST_VALUES_SHOWN]) + ", …" * (len(shown) > _MOST_VALUES_SHOWN)


def _matches(cell: str, wanted: Wanted) -> bool:
    text = folded(cell)
    if isinstance(wanted, bool):
        return TRUTHS.get(text) is wanted
    if isinstance(wanted, int):
        text = text.removesuffix(".0")
    return text == folded(str(wanted))
