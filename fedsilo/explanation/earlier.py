"""Makes room for a new explanation in a folder, without losing what is there."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from fedsilo_core.logs import log

_KINDS = "map|attention|counterfactual|favouring|opposing"


def set_aside(page: Path, stems: Sequence[Path]) -> None:
    """Move the page, and pictures under these names, into a new `earlier-N` beside them.

    Pictures that a new one would not replace go too, or they might pass for another claim's.
    """
    names, folder = {stem.name.casefold() for stem in stems}, page.parent

    def is_in_the_way(name: str) -> bool:
        picture = re.fullmatch(rf"(.*)-\d\d+-({_KINDS})(-change)?\.png", name, re.DOTALL)
        return picture[1] in names if picture else name == page.name

    if files := [path for path in folder.iterdir() if is_in_the_way(path.name.casefold())]:
        places = (folder / f"earlier-{number}" for number in itertools.count(1))
        place = next(place for place in places if not place.exists())
        place.mkdir()
        for path in files:
            path.rename(place / path.name)
        log.warning("the earlier explanation is now in %s", place)
