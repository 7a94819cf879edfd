"""A source's `where`, with a check that it names things that the data has."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from data.dataset import Source, bare
from fedsilo_core.errors import UserError, unknown_name

_MOST_VALUES_SHOWN = 20


def attributes_of(entry: Mapping[str, Any]) -> dict[str, str]:
    """An entry's plain fields, and those in its `attributes`, as text under lower-case names."""
    inner = entry.get("attributes")
    fields = {**entry, **inner} if isinstance(inner, dict) else entry
    plain = str | int | float
    return {k.lower(): str(v).strip() for k, v in fields.items() if isinstance(v, plain)}


class Selection:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._asked = set(map(bare, source.where))
        self._values: dict[str, set[str]] = defaultdict(set)
        self._kept = 0

    def keeps(self, attributes: Mapping[str, str]) -> bool:
        """Readers ask this first, so that an image that is left out is never opened."""
        if not self._asked:
            return True
        for name, value in attributes.items():
            values = self._values[bare(name)]
            if bare(name) in self._asked:
                values.add(value)
        kept = self._source.keeps(attributes)
        self._kept += kept
        return kept

    def finish(self) -> list[str]:
        """Notes on values that no image has. An unknown name or an empty choice is refused."""
        source, notes = self._source, []
        for name, wanted in source.where.items():
            if bare(name) not in self._values:
                mistake = unknown_name("attribute", name, self._values)
                raise UserError(f"{source.path}: `where` has an {mistake}")
            values = sorted(self._values[bare(name)])
            shown = ", ".join(values[:_MOST_VALUES_SHOWN]) + ", …" * (
                len(values) > _MOST_VALUES_SHOWN
            )
            for value in wanted if isinstance(wanted, tuple) else (wanted,):
                one = source.model_copy(update={"where": {name: value}})
                if value != "" and not any(one.keeps({name: cell}) for cell in values):
                    notes.append(f"{source.path}: no image has `{name}` '{value}', only: {shown}")
        if self._asked and not self._kept:
            raise UserError(notes[0] if notes else f"{source.path}: no image meets all of `where`")
        return notes
