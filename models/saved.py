"""A model folder: `model.safetensors`, `config.json` and the task's assets."""

from pathlib import Path

import safetensors.torch
from torch import nn

from fedsilo_core.errors import UserError
from fedsilo_core.files import (
    FORMAT,
    check_format,
    read_json,
    read_text,
    replacing_folder,
    write_atomically,
    write_json,
)
from fedsilo_core.wire import Tensors
from models.registry import make_task
from models.task import Task, TaskSpec

CONFIG, WEIGHTS = "config.json", "model.safetensors"


def save_model(folder: Path, spec: TaskSpec, tensors: Tensors, origin: str) -> None:
    """`origin` says in words which model this is."""
    config = {"format": FORMAT, "origin": origin, **spec.dump(), "assets": sorted(spec.assets)}
    with replacing_folder(folder) as partial:
        write_atomically(partial / WEIGHTS, safetensors.torch.save(tensors))
        write_json(partial / CONFIG, config)
        for name, text in spec.assets.items():
            write_atomically(partial / name, text.encode())


def open_model(path: Path) -> tuple[Task, nn.Module]:
    """`path` is a model folder, its weights file, or a run folder that holds `model/`."""
    places = (path, path / "model", *([path.parent] if path.name == WEIGHTS else []))
    folder = next((place for place in places if (place / CONFIG).is_file()), None)
    if folder is None:
        raise UserError(f"{path} is not a model: a model folder holds {CONFIG} and {WEIGHTS}")
    config = read_json(folder / CONFIG)
    if not isinstance(config, dict) or "task" not in config:
        raise UserError(f"{folder / CONFIG} is not the configuration of a fedsilo model")
    check_format(config.pop("format", None), folder / CONFIG)
    config.pop("origin", None)
    config["assets"] = {n: read_text(folder / Path(n).name) for n in config.get("assets", [])}
    task = make_task(TaskSpec.parse(config))
    model = task.build()
    try:
        model.load_state_dict(safetensors.torch.load_file(folder / WEIGHTS))
    except (OSError, RuntimeError, safetensors.SafetensorError) as error:
        cause = " ".join(str(error).split())[:200]
        raise UserError(f"{folder / WEIGHTS} is damaged or not this model's: {cause}") from None
    return task, model.eval()
