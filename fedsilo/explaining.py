"""`fedsilo explain`, for Python."""

from pathlib import Path
from typing import Any

from fedsilo.inference import Images, Model
from fedsilo_core.hardware import DeviceChoice
from models.task import Prediction


def explain(
    model: str | Path,
    images: Images,
    out: str | Path,
    *,
    normals: Images | None = None,
    device: DeviceChoice = "auto",
    **wishes: Any,
) -> list[Prediction]:
    """See `Model.explain`. `normals` are a site's own normal radiographs, for a captioner."""
    loaded = Model(model, device)
    if normals:
        loaded.use_normals(normals)
    return loaded.explain(images, out, **wishes)
