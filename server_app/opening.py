"""All that precedes a run's next round: the model, the handshake, and the settings it fixes."""

import uuid
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from client_app.messages import HELLO, LEAST_COHORT, Fault, Request, digests
from data.dataset import Dataset
from data.target import read_target
from fedsilo_core.errors import RunFailed, UserError
from fedsilo_core.files import replacing_folder
from fedsilo_core.hardware import choose_device, has_bfloat16
from fedsilo_core.logs import log
from fedsilo_core.seeds import derive_seed
from models.registry import make_task
from models.roles import copy_tensors, load_tensors, moving_keys
from models.task import Task, TaskSpec
from server_app.checkpoints import Checkpoint
from server_app.deadlines import Deadlines
from server_app.experiment import Experiment
from server_app.job import make_job
from server_app.masked_sites import MaskedSites, uses_masks
from server_app.roster import Roster
from server_app.run_folder import RunFolder
from server_app.site_logs import SiteLogs, SitesRefuse
from server_app.sites import RoundSites, Turns
from server_app.transport import Transport
from strategies.base import State, Workspace
from strategies.linearity import needs_only_the_sum
from strategies.registry import check_model, make_strategy

_LASTING = (Fault.SETUP, Fault.REFUSED)


class Opening:
    def __init__(self, experiment: Experiment, folder: RunFolder, transport: Transport) -> None:
        self.experiment, self.folder = experiment, folder
        device = choose_device(experiment.resources.device)
        self.strategy = make_strategy(experiment.strategy, experiment.strategy_options)
        task, model, self.checkpoint = self._model()
        roles = task.roles(model)
        check_model(experiment.strategy, self.strategy.needs, roles)

        write_demo_data(experiment, task)
        target = experiment.target
        unlabelled = _reported(read_target(target.unlabelled)) if target.unlabelled else []
        self.target_test = _reported(task.read(target.test, target.rename)) if target.test else []

        work = Workspace(
            task, model.to(device), roles, unlabelled, experiment.seed, experiment.batch_size,
            experiment.local_steps, experiment.training["precision"],
        )  # fmt: skip
        self.strategy.work = work
        self.masked = self._decide_on_masks()

        folder.write_site_files(experiment)
        if self.masked and experiment.sites:
            folder.write_site_keys(experiment.site_names)
        self._logs = SiteLogs(folder.sites)
        self._task = task
        self.roster = self._greet(model, transport)
        self.experiment = self._with_fixed_settings(device)
        folder.write_experiment(self.experiment)
        torch.set_num_threads(self.experiment.resources.cpus_per_client or 1)
        self.strategy.work = replace(work, precision=self.experiment.training["precision"])

    @property
    def shared_spec(self) -> TaskSpec:
        """For sites and saved models, which must not depend on the server's files."""
        own = self._task.Model.parse(self.experiment.model).paths()
        model = {key: value for key, value in self.experiment.model.items() if key not in own}
        changes = {"model": model, "assets": self.checkpoint.assets}
        return self.experiment.spec.model_copy(update=changes)

    def sites(self, number: int, turns: list[Turns], *, fresh: bool = False) -> RoundSites:
        work, experiment = self.strategy.work, self.experiment
        template = Request(
            verb="",
            run=self.checkpoint.run,
            round=number,
            threads=self.experiment.resources.cpus_per_client,
            precision=work.precision,
            keep_model=experiment.scores_across_sites and number == experiment.rounds,
            fresh=fresh,
        )
        rules = self.strategy.options, experiment.quorum, experiment.training_sites
        kind = MaskedSites if self.masked else RoundSites
        bits = experiment.exchange.bits
        return kind(self.roster, self._logs, template, turns, work.roles, *rules, bits)

    def require_a_sum_to_do(self, state: State) -> None:
        """Before each round, since a user's rule may change with the round or its memory."""
        sites, is_custom = self.experiment.training_sites, self.experiment.strategy_digest
        if self.masked and is_custom and not needs_only_the_sum(self.strategy, state, sites):
            raise UserError(
                f"in round {state.round} the strategy needs each site's update by itself, and "
                "under masks it gets only their mean; continue with `exchange.masking = false`"
            )

    def _decide_on_masks(self) -> bool:
        """A user's rule may look at single updates without saying so, so it is tried out."""
        experiment, strategy = self.experiment, self.strategy
        masked = uses_masks(experiment, strategy.needs.single_updates)
        if masked and experiment.strategy_digest:
            state, sites = self.checkpoint.state, experiment.training_sites
            trials = (replace(state, round=n) for n in {state.round + 1, experiment.rounds})
            is_linear = all(needs_only_the_sum(strategy, trial, sites) for trial in trials)
            masked = uses_masks(experiment, not is_linear)
        if masked:
            log.info("updates are masked: only their sum can be read here")
        elif experiment.deployed_sites:
            log.warning("updates are not masked in this run, so each site's policy must allow that")
        return masked

    def _model(self) -> tuple[Task, nn.Module, Checkpoint]:
        """From the newest checkpoint, or else the whole initial model, which all sites share."""
        checkpoint = self.folder.checkpoints.newest()
        task = task_with_assets(self.experiment.spec, checkpoint.assets if checkpoint else None)
        model = seeded_model(self.experiment, task, initial=checkpoint is None)
        if checkpoint:
            log.info("continuing after round %d", checkpoint.state.round)
            load_tensors(model, checkpoint.frozen)
            return task, model, checkpoint
        self.folder.remove_site_states()
        if task.training.steps(1) < (steps := self.experiment.rounds * self.experiment.local_steps):
            log.warning(
                "the schedules end after %d of this run's %d steps; see `training.schedule-steps`",
                task.training.steps(1),
                steps,
            )
        roles = task.roles(model)
        state = State(copy_tensors(model, sorted(moving_keys(roles))))
        frozen = copy_tensors(model, roles.keys() - state.model.keys())
        return task, model, Checkpoint(uuid.uuid4().hex, state, frozen, task.spec.assets)

    def _greet(self, model: nn.Module, transport: Transport) -> Roster:
        experiment, names = self.experiment, self.experiment.site_names
        job = make_job(experiment, self.shared_spec, self.strategy, masked=self.masked)
        images = len(names) * experiment.local_steps * experiment.batch_size
        roster = Roster(
            names,
            transport,
            Deadlines(experiment.faults.deadline, images, experiment.faults.patience),
            Request(verb=HELLO, run=self.checkpoint.run, job=job),
            {"frozen": self.checkpoint.frozen},
            digests(self._task, model),
            needed=max(experiment.quorum, LEAST_COHORT * self.masked),
        )
        rejections = roster.greet()
        if refusing := [site for site, why in rejections.items() if why.fault in _LASTING]:
            reasons = (f"site {s}: {self._logs.last_error(s) or rejections[s]}" for s in refusing)
            raise (SitesRefuse if experiment.sites else UserError)("\n".join(reasons))
        for site in names:
            self._logs.relay(site)
        causes = [f"site {site}: {why}" for site, why in rejections.items()]
        if len(roster.hellos) < experiment.quorum:
            raise RunFailed(f"too few sites passed the handshake: {'; '.join(causes)}")
        for cause in causes:
            log.warning("%s; the run starts without it", cause)
        hellos = roster.hellos.values()
        validates = any(hello.validates for hello in hellos)
        check_sites(experiment, self._task, (hello.counts for hello in hellos), validates)
        trainers = (site for site in experiment.training_sites if site in roster.hellos)
        sizes = (f"{site} ({roster.hellos[site].counts['images']})" for site in trainers)
        log.info("sites and their training images: %s", ", ".join(sizes))
        return roster

    def _with_fixed_settings(self, device: torch.device) -> Experiment:
        """Threads and precision change the sums, so a run keeps those of its first start."""
        hellos = self.roster.hellos.values()
        has_idle_gpu = device.type == "cuda" and all(hello.device == "cpu" for hello in hellos)
        if has_idle_gpu and self.experiment.sites:
            log.warning(
                "this machine has a GPU, but Flower gave the sites none. Add "
                "--federation-config 'client-resources-num-gpus=0.5' to `flwr run`, or use "
                "`fedsilo run`"
            )
        precision = self.experiment.training["precision"]
        if precision == "auto":
            everywhere = has_bfloat16(device) and all(hello.bfloat16 for hello in hellos)
            precision = "bfloat16" if everywhere else "float32"
        threads = self.experiment.resources.cpus_per_client or min(h.threads for h in hellos)
        return self.experiment.changed(
            {"training": {"precision": precision}, "resources": {"cpus-per-client": threads}}
        )


def task_with_assets(spec: TaskSpec, assets: Mapping[str, str] | None = None) -> Task:
    """Ready to build its model. Unless `assets` are given, it makes them."""
    assets = make_task(spec).make_assets() if assets is None else assets
    return make_task(spec.model_copy(update={"assets": assets}))


def check_sites(
    experiment: Experiment, task: Task, counts: Iterable[Mapping[str, int]], any_validates: bool
) -> None:
    """Refuses what only the sites' data together shows. `counts` are of their training data."""
    if experiment.export == "best" and not any_validates:
        raise UserError('`export = "best"` needs a site with `val` data')
    total: Counter[str] = Counter()
    for own in counts:
        total.update(own)
    task.check_counts(total)


def seeded_model(experiment: Experiment, task: Task, *, initial: bool) -> nn.Module:
    """With `initial`, the model that the run starts from, whenever it is built."""
    torch.manual_seed(derive_seed(experiment.seed, "initial model"))
    return task.build(initial=initial)


def write_demo_data(experiment: Experiment, task: Task) -> None:
    """Unless it is there already: the runs of a comparison share it."""
    if experiment.demo_data and not experiment.demo_data.exists():
        with replacing_folder(experiment.demo_data) as partial:
            task.write_demo(partial)


def _reported(dataset: Dataset[Any]) -> list[Any]:
    dataset.report()
    return dataset.samples
