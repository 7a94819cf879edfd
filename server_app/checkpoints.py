"""Checkpoints: atomic, checksummed, bounded in number, and all that a run needs to go on."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from fedsilo_core.errors import RunFailed
from fedsilo_core.logs import log
from fedsilo_core.wire import Damaged, Packet, Tensors, unpack
from server_app.sites import Row, Turns
from strategies.base import State

_MEMORY = "memory."


@dataclass(frozen=True)
class Checkpoint:
    run: str
    state: State
    frozen: Tensors
    assets: dict[str, str]
    history: list[Row] = field(default_factory=list)
    turns: list[Turns] = field(default_factory=list)
    """The sites' accepted states, at this checkpoint and at those kept before it."""


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def rounds(self) -> list[int]:
        """A user's own copy, such as `round-0002 copy.checkpoint`, is left alone."""
        numbers = (p.stem.removeprefix("round-") for p in self.folder.glob("round-*.checkpoint"))
        return sorted(int(number) for number in numbers if number.isdecimal())

    def save(self, checkpoint: Checkpoint, keep: set[int]) -> None:
        """Others than this one and `keep` go, once this one is safe on disk."""
        state = checkpoint.state
        fields = {name: getattr(checkpoint, name) for name in ("run", "assets", "history", "turns")}
        groups = {"model": state.model, "frozen": checkpoint.frozen}
        groups |= {_MEMORY + name: tensors for name, tensors in state.memory.items()}
        Packet.of(fields | {"weights": state.weights}, groups).save(self._file(state.round))
        for number in set(self.rounds()) - keep - {state.round}:
            self._file(number).unlink()

    def load(self, number: int) -> Checkpoint:
        packet = Packet.load(self._file(number))
        fields, groups = json.loads(packet.header), unpack(packet.buffer)
        memory = {k.removeprefix(_MEMORY): v for k, v in groups.items() if k.startswith(_MEMORY)}
        state = State(groups["model"], memory, fields.pop("weights"), number)
        return Checkpoint(state=state, frozen=groups.get("frozen", {}), **fields)

    def newest(self) -> Checkpoint | None:
        """None if the run starts from the beginning, which stands before round 1."""
        rounds = self.rounds()
        for number in reversed(rounds):
            try:
                return self.load(number)
            except Damaged as damage:
                log.warning("%s; going back to the one before", damage)
        if rounds and rounds != [1]:
            raise RunFailed(f"every checkpoint in {self.folder} is damaged")
        return None

    def _file(self, number: int) -> Path:
        return self.folder / f"round-{number:04}.checkpoint"
