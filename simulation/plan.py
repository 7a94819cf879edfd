"""How many simulated sites train at once, and on what."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from fedsilo_core.errors import UserError
from fedsilo_core.hardware import NO_GPU, choose_device
from server_app.experiment import Experiment, Resources
from server_app.report.records import counted
from simulation.footprint import Footprint
from simulation.machine import Card, Machine

MOST_CLIENTS_A_GPU = 4
MOST_THREADS = 16
MOST_THREADS_BESIDE_A_GPU = 8  # they only decode images
_LEAST_THREADS_BESIDE_A_GPU = 2  # before a further run starts
MOST_CLIENTS_A_RUN = 32  # Flower has no more messages under way
_THREAD_SCALING = 0.85  # n threads are about n^0.85 times as fast as one
_FLOWER_GIB = 1.0  # the SuperLink and Ray's services
_AMPLE_GIB = {"tiny": 2, "small": 6}
"""With this much for each process, a CPU run starts without the seconds that measuring takes."""

Measure = Callable[[], Footprint | None]


@dataclass(frozen=True)
class Lane:
    """A server and its clients, which take one run after another."""

    clients: int
    cards: tuple[Card, ...] = ()
    """One for each client, or none."""
    server_card: Card | None = None


@dataclass(frozen=True)
class Plan:
    sites: int
    threads: int
    lanes: tuple[Lane, ...]
    free_gib: float
    footprint: Footprint | None = None
    is_tight: bool = False
    """Whether the clients may not fit into memory."""
    address: str | None = None
    """Of an existing Ray cluster."""
    shares: tuple[int, float] | None = None
    """The CPUs and GPUs of a client that is not placed on a card by this plan."""

    @property
    def clients(self) -> int:
        return self.lanes[0].clients

    def federation_config(self) -> str:
        cpus, gpus = self.shares or (self.threads, float(bool(self.lanes[0].cards)))
        return (
            f"num-supernodes={self.sites} client-resources-num-cpus={cpus} "
            f"client-resources-num-gpus={gpus}"
        )

    def __str__(self) -> str:
        text = f"{counted(self.sites, 'site')} on {counted(self.clients, 'client')}, each with "
        text += f"{counted(self.threads, 'CPU')}, {self._memory()} and {self._gpu()}"
        if len(self.lanes) > 1:
            text += f"; {len(self.lanes)} runs side by side"
        if self.address:
            text += f", on the cluster at {self.address}"
        return "\n  ".join([text, *self._cards()])

    def _memory(self) -> str:
        if self.footprint:
            return f"{self.footprint.host:.1f} GiB of memory (measured)"
        processes = sum(lane.clients + 1 for lane in self.lanes)
        return f"room for {self.free_gib / processes:.1f} GiB of memory"

    def _gpu(self) -> str:
        if not (self.lanes[0].cards or (self.shares and self.shares[1])):
            return "no GPU"
        return f"{self.footprint.client:.1f} GiB of a GPU" if self.footprint else "a GPU"

    def _cards(self) -> list[str]:
        clients = Counter(card for lane in self.lanes for card in lane.cards)
        servers = Counter(lane.server_card for lane in self.lanes if lane.server_card)
        each = f" of {self.footprint.server:.1f} GiB" if self.footprint else ""
        lines = []
        for card in sorted(clients | servers, key=lambda card: card.index):
            users = [counted(clients[card], "client")] * bool(clients[card])
            users += [counted(servers[card], "server") + each] * bool(servers[card])
            lines.append(f"GPU {card.name}, {card.free_gib:.1f} GiB free: {' and '.join(users)}")
        return lines


@dataclass(frozen=True)
class Demand:
    """What some runs ask of the one plan that they share."""

    sites: int
    runs: int
    asked: Resources
    ample_gib: float = math.inf

    @classmethod
    def of(cls, experiments: Sequence[Experiment], runs: int) -> "Demand":
        """Pass finished runs too, so that the new runs of a comparison get their threads."""
        widest = max(experiments, key=lambda experiment: len(experiment.training_sites))
        threads = max(experiment.resources.cpus_per_client or 0 for experiment in experiments)
        asked = widest.resources.model_copy(update={"cpus_per_client": threads or None})
        ample = max(_AMPLE_GIB.get(experiment.preset, math.inf) for experiment in experiments)
        return cls(len(widest.sites), runs, asked, ample)


def make_plan(demand: Demand, machine: Machine, measure: Measure) -> Plan:
    """`measure` is called only where its answer can change the plan."""
    asked = demand.asked
    if asked.device == "cuda" and not machine.cards:
        raise UserError(NO_GPU)
    # A continued run keeps its threads on a smaller machine too, and then runs one client.
    room = max(machine.cpus // (asked.cpus_per_client or 1), 1)
    wanted = min(asked.clients or room, demand.sites * demand.runs)
    if wanted > room:
        raise UserError(
            f"`resources.clients` is {asked.clients}, but {counted(machine.cpus, 'CPU')} can "
            f"serve only {room}"
        )
    if machine.cards and asked.device != "cpu":
        return _on_gpus(demand, machine, wanted, measure())
    plan = _on_cpus(demand, machine, wanted, None)
    is_alone = plan.clients == len(plan.lanes) == 1
    is_ample = _lanes_that_fit(machine, plan.clients, demand.ample_gib) >= len(plan.lanes)
    if asked.clients or is_alone or is_ample:
        return plan
    footprint = measure()
    return _on_cpus(demand, machine, wanted if footprint else 1, footprint)


def plan_in_process(demand: Demand, machine: Machine) -> Plan:
    """One client, on PyTorch's current device."""
    on_gpu = choose_device(demand.asked.device).type == "cuda"
    most = MOST_THREADS_BESIDE_A_GPU if on_gpu else MOST_THREADS
    threads = demand.asked.cpus_per_client or min(machine.cpus, most)
    return Plan(demand.sites, threads, (Lane(1),), machine.free_gib, shares=(threads, on_gpu))


def _on_cpus(demand: Demand, machine: Machine, wanted: int, footprint: Footprint | None) -> Plan:
    """Sums depend on the threads, so a run has the same whether or not others run beside it."""
    asked, sites = demand.asked, demand.sites
    gib = footprint.host if footprint else 0.0

    def threads(clients: int) -> int:
        return asked.cpus_per_client or min(machine.cpus // clients, MOST_THREADS)

    def round_time(clients: int) -> float:
        return float(math.ceil(sites / clients) / threads(clients) ** _THREAD_SCALING)

    clients = min(wanted, sites, MOST_CLIENTS_A_RUN)
    if not asked.clients:
        fitting = [n for n in range(1, clients + 1) if _lanes_that_fit(machine, n, gib)]
        clients = min(fitting, key=round_time, default=1)
    each = threads(wanted if asked.clients else clients)
    fit = _lanes_that_fit(machine, clients, gib)
    lanes = max(min(demand.runs, min(wanted, machine.cpus // each) // clients, fit), 1)
    return Plan(sites, each, (Lane(clients),) * lanes, machine.free_gib, footprint, not fit)


def _on_gpus(demand: Demand, machine: Machine, wanted: int, footprint: Footprint | None) -> Plan:
    asked = demand.asked
    clients = min(wanted, demand.sites, MOST_CLIENTS_A_RUN)
    gib = footprint.host if footprint and not asked.clients else 0.0
    while clients > 1 and not _lanes_that_fit(machine, clients, gib):
        clients -= 1
    seats = _Seats(machine.cards, footprint)
    lanes = [seats.take(clients, at_least=clients if asked.clients else 1)]
    clients = lanes[0].clients

    if not (asked.clients or asked.cpus_per_client):
        wanted = min(wanted, machine.cpus // _LEAST_THREADS_BESIDE_A_GPU)
    most = min(demand.runs, wanted // clients, _lanes_that_fit(machine, clients, gib))
    while len(lanes) < most and (asked.clients or seats.best(clients).clients == clients):
        lanes.append(seats.take(clients, at_least=clients))
    share = min(machine.cpus // (clients * len(lanes)), MOST_THREADS_BESIDE_A_GPU)
    threads = asked.cpus_per_client or share
    return Plan(demand.sites, threads, tuple(lanes), machine.free_gib, footprint, seats.is_overfull)


class _Seats:
    """Hands out the cards' memory. A client of unknown size gets a card to itself."""

    def __init__(self, cards: Sequence[Card], footprint: Footprint | None) -> None:
        self._cards = cards
        self._need = footprint or Footprint(0.0)
        self._most_a_card = MOST_CLIENTS_A_GPU if footprint else 1
        self._taken: list[Lane] = []

    @property
    def is_overfull(self) -> bool:
        return any(self._left(card, self._taken) < 0 for card in self._cards)

    def best(self, clients: int) -> Lane:
        """Up to `clients`, with the server where it displaces the fewest of them."""
        roomiest = sorted(self._cards, key=lambda card: -self._left(card, self._taken))
        fitting = [card for card in roomiest if self._left(card, self._taken) >= self._need.server]
        options = [self._filled(Lane(0, (), card), clients) for card in fitting]
        return max(options, key=lambda lane: lane.clients, default=Lane(0, (), roomiest[0]))

    def take(self, clients: int, *, at_least: int) -> Lane:
        lane = self.best(clients)
        while lane.clients < at_least:
            lanes = [*self._taken, lane]
            card = max(self._cards, key=lambda c: (self._left(c, lanes), -_clients_on(c, lanes)))
            lane = _with_client(lane, card)
        self._taken.append(lane)
        return lane

    def _filled(self, lane: Lane, clients: int) -> Lane:
        """Every card gets a client before any gets a second."""
        while lane.clients < clients:
            lanes = [*self._taken, lane]
            free = [
                card
                for card in self._cards
                if self._left(card, lanes) >= self._need.client
                and _clients_on(card, lanes) < self._most_a_card
            ]
            if not free:
                break
            card = min(free, key=lambda c: (_clients_on(c, lanes), -self._left(c, lanes)))
            lane = _with_client(lane, card)
        return lane

    def _left(self, card: Card, lanes: Sequence[Lane]) -> float:
        servers = sum(lane.server_card == card for lane in lanes)
        used = _clients_on(card, lanes) * self._need.client + servers * self._need.server
        return card.free_gib - used


def _clients_on(card: Card, lanes: Sequence[Lane]) -> int:
    return sum(lane.cards.count(card) for lane in lanes)


def _with_client(lane: Lane, card: Card) -> Lane:
    return replace(lane, clients=lane.clients + 1, cards=(*lane.cards, card))


def _lanes_that_fit(machine: Machine, clients: int, gib_a_process: float) -> int:
    if not gib_a_process:
        return machine.cpus
    return int(machine.free_gib / ((clients + 1) * gib_a_process + _FLOWER_GIB))
