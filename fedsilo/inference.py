"""Using a trained model from Python."""

import collections
import io
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from data.dataset import Source
from data.images import find_images, image_size, read_image
from fedsilo_core.errors import UserError
from fedsilo_core.files import naming_unwritable, write_atomically
from fedsilo_core.hardware import DeviceChoice, autocast, choose_device
from models.optional import UsesNormals
from models.saved import open_model
from models.task import Prediction, Scores, device_of

Images = str | Path | Iterable[str | Path]


class Model:
    def __init__(self, path: str | Path, device: DeviceChoice = "auto") -> None:
        chosen = choose_device(device)
        self.task, network = open_model(Path(path).expanduser())
        self.network = network.to(chosen)
        self._normals: list[Path] = []

    def predict(self, images: Images, draw: str | Path | None = None) -> list[Prediction]:
        """A result for each image, in order; a folder stands for the images in it."""
        return list(self.stream(images, draw))

    def stream(self, images: Images, draw: str | Path | None = None) -> Iterator[Prediction]:
        """As `predict`, with each result as soon as it is ready."""
        paths = _image_paths(images)
        pictures = self._picture_paths(paths, draw) if draw else None
        unanswered: collections.deque[Tensor] = collections.deque()

        def read() -> Iterator[Tensor]:
            for path in paths:
                unanswered.append(read_image(path))
                yield unanswered[-1]

        results = self.task.predict(self.network, read())
        for number, path in enumerate(paths):
            with self._computing(), torch.no_grad():  # not across a yield, into the caller
                prediction = next(results)
            image = unanswered.popleft()
            if pictures:
                self.task.draw(image, prediction).save(file := io.BytesIO(), "PNG")
                with naming_unwritable(pictures[number]):
                    write_atomically(pictures[number], file.getvalue())
            yield {"image": str(path), **prediction}

    def evaluate(
        self, data: str | Path, rename: Mapping[str, str] | None = None, **how: Any
    ) -> Scores:
        """Scores on labelled data. `rename` maps the data's class names to the model's.

        `how` has a data path's other keys, such as `format`, `where` and `encoding`.
        """
        dataset = self.task.read(Source.parse({"path": data} | how), rename or {})
        dataset.report()
        with self._computing():
            return self.task.evaluate(self.network, dataset.samples, final=True)

    def use_normals(self, images: Images) -> None:
        """Compare with a site's own normal images from now on, instead of the learned stand-in."""
        if not isinstance(self.task, UsesNormals):
            raise UserError(f"a {self.task.spec.task} model has no use for normal images")
        paths = _image_paths(images)
        with self._computing(), torch.no_grad():
            self.task.use_normals(self.network, map(read_image, paths))
        self._normals = paths

    def explain(self, images: Images, out: str | Path, **wishes: Any) -> list[Prediction]:
        """Write PNG files and `explanation.html` into `out`. Gives each prediction with `claims`.

        The `wishes` are `counterfactuals`, `only`, `induce` and `budget`.
        """
        from fedsilo.explanation.folder import Wishes, explain_into

        checked, paths = Wishes.parse(wishes), _image_paths(images)
        if not paths:
            raise UserError("name at least one image to explain")
        names = self._picture_paths(paths, out)
        stems = [(path, name.with_suffix("")) for path, name in zip(paths, names, strict=True)]
        with self._computing():
            return explain_into(self.task, self.network, stems, checked, self._normals)

    def _picture_paths(self, images: Sequence[Path], out: str | Path) -> list[Path]:
        """Makes the folder, which must hold no input and no link that stands for one."""
        folder = Path(out).expanduser()
        for what, paths in {"images themselves": images, "normal images": self._normals}.items():
            homes = {home for p in paths for home in (p.parent.resolve(), p.resolve().parent)}
            if folder.resolve() in homes:
                raise UserError(f"{folder} holds the {what}; choose another folder")
        with naming_unwritable(folder):
            folder.mkdir(parents=True, exist_ok=True)
        return [folder / name for name in _picture_names(images)]

    def _computing(self) -> AbstractContextManager[object]:
        """In the training's precision where this device has it, so that scores agree."""
        in_float32 = self.task.training.precision == "float32"
        return autocast(device_of(self.network), "float32" if in_float32 else "auto")


def load_model(path: str | Path, device: DeviceChoice = "auto") -> Model:
    """`path` is a run folder, or the `model/` folder in it."""
    return Model(path, device)


def predict(model: str | Path, images: Images, draw: str | Path | None = None) -> list[Prediction]:
    return Model(model).predict(images, draw)


def evaluate(
    model: str | Path, data: str | Path, rename: Mapping[str, str] | None = None, **how: Any
) -> Scores:
    return Model(model).evaluate(data, rename, **how)


def _image_paths(images: Images) -> list[Path]:
    """All are checked first, so that a bad file does not end a long job halfway."""
    paths: list[Path] = []
    for given in [images] if isinstance(images, str | os.PathLike) else images:
        path = Path(given).expanduser()
        if not (found := find_images(path) if path.is_dir() else [path]):
            raise UserError(f"{path} holds no images")
        paths += found
    for path in paths:
        image_size(path)
    return paths


def _picture_names(images: Sequence[Path]) -> Iterator[str]:
    """`NAME.png` for each image, numbered where names repeat."""
    taken = set()
    for path in images:
        # The last number of a DICOM UID is no extension.
        name = stem = path.name if path.suffix[1:].isdigit() else path.stem
        number = 1
        while name.casefold() in taken:
            number += 1
            name = f"{stem}-{number}"
        taken.add(name.casefold())
        yield f"{name}.png"
