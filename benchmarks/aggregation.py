"""Time and memory of aggregation, ours beside Flower's, on the `paper` detector. Linux only.

python benchmarks/aggregation.py
"""

import ctypes
import gc
import logging
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from flwr.app import ArrayRecord, Message, Metadata, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower

from client_app.messages import HELLO, Hello, Reply, Request
from fedsilo_core.wire import Packet, Tensors, pack
from models.detector.settings import PRESETS
from models.detector.task import Detection
from models.roles import copy_tensors, moving_keys
from models.task import TaskSpec
from server_app.deadlines import Deadlines
from server_app.roster import Roster
from server_app.site_logs import SiteLogs
from server_app.sites import RoundSites
from server_app.transport import Transport
from strategies.base import State, Strategy, Update, Workspace
from strategies.registry import strategy_class

MIB = 2**20
ROBUST = {
    "median": flower.FedMedian,
    "trimmed-mean": lambda: flower.FedTrimmedAvg(beta=1 / 8),
    "krum": lambda: flower.Krum(num_malicious_nodes=2),
}


class Replies(Transport):
    """Sites that answer at once. Each reply is read from disk, as one that came early is."""

    def __init__(self, file: Path) -> None:
        self._file = file

    def send(self, site: str, packet: Packet) -> tuple[str, str]:
        return site, packet.header

    def poll(self, ticket: tuple[str, str]) -> Packet:
        request = Request.model_validate_json(ticket[1])
        hello = Hello(counts={"images": 1}, digests={}, device="cpu", threads=1, bfloat16=False)
        reply = Reply(site=ticket[0], round=request.round, turn=request.turn, examples=1)
        if request.verb == HELLO:
            return reply.model_copy(update={"hello": hello}).packet()
        return Packet(reply.packet().header, self._file.read_bytes())


def measure(work: Callable[..., object], *arguments: object) -> tuple[float, float]:
    """CPU seconds, and the peak of resident memory above that at the start, in MiB."""

    def mib(field: str) -> float:
        return (
            int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
        )

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, started = mib("VmRSS"), time.process_time()
    work(*arguments)
    return time.process_time() - started, mib("VmHWM") - before


def ours(name: str, work: Workspace) -> Strategy:
    kind = strategy_class(name)
    strategy = kind(kind.Options())
    strategy.work = work
    return strategy


def message(number: int, model: Tensors) -> Message:
    content = {"arrays": ArrayRecord(model), "metrics": MetricRecord({"num-examples": 1})}
    metadata = Metadata(1, str(number), number, 0, "", "", 0, 60, "train")
    return Message(RecordDict(content), metadata=metadata)


def round_sites(count: int, strategy: Strategy, file: Path) -> RoundSites:
    names = [f"site{number:02}" for number in range(count)]
    roster = Roster(names, Replies(file), Deadlines(None, 1), Request(verb=HELLO, run="0"), {}, {})
    roster.greet()
    logs, template = SiteLogs(file.parent), Request(verb="", run="0", round=1)
    return RoundSites(roster, logs, template, [], strategy.work.roles, strategy.options, count)


def compare(name: str, theirs: flower.FedAvg, work: Workspace, models: list[Tensors]) -> None:
    """Both get their inputs ready in memory. Flower's rules may consume theirs."""
    updates = [Update(str(n), 1 / len(models), {"model": model}) for n, model in enumerate(models)]
    seconds, mib = measure(ours(name, work).aggregate, State(models[0]), iter(updates))
    messages = [message(*row) for row in enumerate(models)]
    their_seconds, their_mib = measure(theirs.aggregate_train, 1, messages)
    print(
        f"| `{name}` | {len(models)} | {seconds:.2f} | {mib:,.0f} | {their_seconds:.2f} "
        f"| {their_mib:,.0f} | {their_seconds / seconds:.1f} |"
    )


def main() -> None:
    torch.set_num_threads(1)
    logging.getLogger("flwr").setLevel(logging.ERROR)
    task = Detection(TaskSpec(task="detection", classes=("car",), model=PRESETS["paper"]["model"]))
    model = task.build()
    work = Workspace(task, model, task.roles(model), [], 0, 1, 1, "float32")
    start = copy_tensors(model, moving_keys(work.roles))
    size = sum(tensor.nbytes for tensor in start.values()) / MIB
    print(f"A model has {sum(map(torch.numel, start.values())):,} numbers, {size:.0f} MiB.\n")

    print("| Sites | CPU s | Extra MiB | In models |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        file, fedavg = Path(folder, "reply"), ours("fedavg", work)
        file.write_bytes(pack({"model": start}))
        for count in (2, 8, 20):
            seconds, mib = measure(fedavg.round, State(start), round_sites(count, fedavg, file))
            print(f"| {count} | {seconds:.2f} | {mib:,.0f} | {mib / size:.1f} |")

    print("\n| Rule | Sites | CPU s | Extra MiB | Flower's s | Flower's MiB | Times as fast |")
    print("|---|---|---|---|---|---|---|")
    models = [{k: t + 0.01 * torch.randn_like(t) for k, t in start.items()} for _ in range(8)]
    for count in (2, 8, 20):
        compare("fedavg", flower.FedAvg(), work, (models * 3)[:count])
    for name, theirs in ROBUST.items():
        compare(name, theirs(), work, models)


if __name__ == "__main__":
    main()
