"""The rows of `metrics.jsonl` as TensorBoard scalars, with a TensorBoard run for each site."""

import importlib.util
import shutil
from collections.abc import Sequence
from pathlib import Path

from fedsilo_core.errors import UserError
from server_app.sites import Row


def require_tensorboard() -> None:
    if not importlib.util.find_spec("tensorboard"):
        raise UserError("`report.tensorboard` needs TensorBoard: pip install tensorboard")


class TensorBoardLog:
    def __init__(self, folder: Path, history: Sequence[Row]) -> None:
        """Starts from the checkpoint's history, so a round that is played again shows once."""
        from torch.utils.tensorboard import SummaryWriter

        shutil.rmtree(folder, ignore_errors=True)
        self._folder, self._open = folder, SummaryWriter
        self.add(history)

    def add(self, rows: Sequence[Row]) -> None:
        for site in {row["site"] for row in rows}:
            with self._open(str(self._folder / site)) as writer:
                for row in (row for row in rows if row["site"] == site):
                    for tag, value in _scalars(row).items():
                        writer.add_scalar(tag, value, row["round"])


def _scalars(row: Row) -> dict[str, float]:
    tables = {name: row.get(name, {}) for name in ("scores", "losses")}
    tables |= {f"{name}-on-target": scores for name, scores in row.get("on_target", {}).items()}
    tables["round"] = {name: row.get(name) for name in ("loss", "weight", "seconds", "bytes_up")}
    return {
        f"{table}/{name}": value
        for table, values in tables.items()
        for name, value in values.items()
        if value is not None
    }
