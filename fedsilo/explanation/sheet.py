"""One image's explanations: as PNG files, as JSON, and as a part of the page."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from data.images import read_image
from fedsilo.explanation import pictures
from fedsilo.explanation.pictures import embedded, picture
from fedsilo_core.files import write_atomically
from models.explain.case import Case, Explanation, Progress
from models.explain.changes import extent
from models.explain.counterfactuals import Altered

_NORMALS_SHOWN = 4
Record = dict[str, Any]


class Sheet:
    """Writes `STEM-NN-KIND.png` for claim NN. It keeps no picture but the page's own."""

    def __init__(
        self, case: Case, source: Path, stem: Path, normals: Sequence[Path], progress: Progress
    ) -> None:
        self._stem, self._normals = stem, normals
        parts = []
        for explanation in case.explanations:
            parts.append(self._claim(case, explanation))
            progress("saving the pictures", len(parts) / len(case.explanations))
        claims = [record for record, _ in parts]
        self.record = {"image": str(source), **case.prediction, "claims": claims}
        original, views = picture(case.image), [view for _, view in parts]
        self.view = {
            "source": source,
            "width": original.width,
            "height": original.height,
            "noun": case.evidence.noun,
            "src": embedded(original, exact=True),
            "claims": views,
            "shows_normals": any(view.get("normals") for view in views),
            "first": min(views, key=lambda view: not view["searched"], default=None),
        }

    def _claim(self, case: Case, own: Explanation) -> tuple[Record, Record]:
        claim, sides = own.claim, [case.image.shape[2], case.image.shape[1]] * 2
        record: Record = {"number": own.number, "text": claim.text, "said": claim.said}
        record |= {"topic": claim.topic, "goal": "remove" if claim.present else "induce"}
        view = record | {"box": claim.box, "searched": own.searched, "blank": not own.heat.any()}
        if claim.box:
            record["box"] = [round(v * side, 2) for v, side in zip(claim.box, sides, strict=True)]
            view["extent"] = extent(claim.box)  # small boxes go on top, or they get no clicks

        heats = {"map": own.heat}
        if own.attention is not None:
            heats["attention"] = pictures.smooth_grid(own.attention)
        for kind, heat in heats.items():
            layer = pictures.heat_layer(heat)
            record[kind] = self._save(own, kind, pictures.overlay(case.image, layer, claim.box))
            view[kind] = embedded(layer, exact=True)

        if own.searched:
            record["counterfactual"] = None  # unless one was found
        for kind in ("counterfactual", "favouring", "opposing"):
            if altered := getattr(own, kind):
                record[kind], view[kind] = self._altered(case, own, kind, altered)

        if own.normals is not None:
            shares = dict(zip(self._normals, own.normals.tolist(), strict=False))
            most = sorted(filter(shares.get, shares), key=lambda p: -shares[p])[:_NORMALS_SHOWN]
            record["normals"] = [{"image": str(p), "share": round(shares[p], 4)} for p in most]
            view["bank"], view["given"] = len(own.normals), len(self._normals)
            # Without their names: they are other patients', and the page may be handed on.
            view["normals"] = [(shares[p], _thumbnail(p)) for p in most]
        return record, view

    def _altered(
        self, case: Case, own: Explanation, kind: str, altered: Altered
    ) -> tuple[Record, Record]:
        image = picture(altered.image)
        change, gain, largest = pictures.difference(case.image, altered.image)
        facts = {
            "size": round(altered.size, 5),
            "largest": largest,
            "flips": not own.claim.holds(altered.prediction),
            "outcome": own.claim.outcome(altered.prediction),
        }
        files = {
            "image": self._save(own, kind, image),
            "change": self._save(own, f"{kind}-change", change),
        }
        shown = {"image": embedded(image), "change": embedded(change), "gain": gain}
        return files | facts, shown | facts

    def _save(self, own: Explanation, kind: str, image: Image.Image) -> str:
        path, file = Path(f"{self._stem}-{own.number:02}-{kind}.png"), io.BytesIO()
        image.save(file, "png", compress_level=1)
        write_atomically(path, file.getvalue())
        return str(path)


def _thumbnail(path: Path) -> str:
    image = picture(read_image(path))
    image.thumbnail((320, 320))
    return embedded(image)
