"""The round loop: train, score, checkpoint; then export."""

import time
from dataclasses import replace

import torch

from data.images import UnreadableImage
from fedsilo_core.errors import RunFailed, UserError
from fedsilo_core.logs import log
from fedsilo_core.seeds import derive_seed
from fedsilo_core.wire import Damaged, Tensors
from models.roles import load_tensors
from models.saved import save_model
from models.task import Scores
from server_app.checkpoints import Checkpoint
from server_app.checks import Rejected, check_tensors
from server_app.cross_site import score_across_sites
from server_app.experiment import TARGET
from server_app.history import best_round, describe_round, headline_of
from server_app.masked_sites import CohortBroken
from server_app.opening import Opening
from server_app.sites import BelowQuorum, RoundSites
from server_app.tensorboard_log import TensorBoardLog
from strategies.base import State

_SECONDS_BEFORE_RETRY = 60  # at most: the wait ends when the missing sites are back
_SPENT = (
    "this seed has served other sites, data or settings before, and a second sum could expose a "
    "site. So the run goes on with fresh randomness; for a repeatable one, choose a new `seed`"
)


class Federation:
    def __init__(self, opening: Opening) -> None:
        self.opening = opening
        self.experiment, self.folder = opening.experiment, opening.folder
        self.work, self.task = opening.strategy.work, opening.strategy.work.task
        self._is_seed_spent = False

    def run(self) -> None:
        rounds, first = self.experiment.rounds, self.checkpoint.state.round + 1
        self.folder.write_metrics(self.checkpoint.history)
        board = None
        if self.experiment.report.tensorboard:
            board = TensorBoardLog(self.folder.tensorboard, self.checkpoint.history)
        started = time.monotonic()
        for number in range(first, rounds + 1):
            self._play(number)
            left = (time.monotonic() - started) / (number - first + 1) * (rounds - number)
            rows = [row for row in self.checkpoint.history if row["round"] == number]
            if board:
                board.add(rows)
            eta = f"  ({left / 60:.1f} min left)" * (number < rounds)
            log.info("round %d/%d  %s%s", number, rounds, describe_round(rows, self._headline), eta)
        self._export()

    @property
    def checkpoint(self) -> Checkpoint:
        """The newest. It has one holder, so that no earlier model stays in memory."""
        return self.opening.checkpoint

    @property
    def _headline(self) -> str:
        return headline_of(self.task, self.checkpoint.history)

    def _play(self, number: int) -> None:
        state, sites = self._train(number)
        is_due = self.experiment.scores_round(number)
        scores = self._score(sites, state.model, final=False) if is_due else {}
        rows = dict(sites.rows)
        if TARGET in scores:
            rows[TARGET] = {"round": number, "site": TARGET}
        for site, row in rows.items():
            if site in state.weights:
                row["weight"] = float(state.weights[site])
            if site in scores:
                row["scores"] = scores[site]

        count = self.experiment.faults.checkpoints
        history = [*self.checkpoint.history, *rows.values()]
        turns = [*self.checkpoint.turns, sites.accepted][-count:]
        self.opening.checkpoint = replace(
            self.checkpoint, state=state, history=history, turns=turns
        )
        recent = range(number - count + 1, number + 1)
        best = (best_round(history, self._headline, up_to) for up_to in recent)
        self.folder.checkpoints.save(self.checkpoint, keep={*recent, *filter(None, best)})
        self.folder.write_metrics(history)

    def _train(self, number: int) -> tuple[State, RoundSites]:
        before, lost_state = replace(self.checkpoint.state, round=number), set[str]()
        tries, fresh = self.experiment.faults.retries + 1, self._is_seed_spent
        self.opening.require_a_sum_to_do(before)
        while True:
            sites = self.opening.sites(number, self.checkpoint.turns, fresh=fresh)
            for site in lost_state:
                sites.accepted.pop(site, None)
            torch.manual_seed(derive_seed(self.experiment.seed, "server", number))
            try:
                state = self.opening.strategy.round(before, sites)
                sites.settle()
                if not isinstance(state, State):
                    kind = type(state).__name__
                    raise UserError(f"a strategy must return `state.next(…)`, not a {kind}")
                check_tensors({"model": state.model}, {"model": before.model}, self.work.roles)
                return state, sites
            except Rejected as flaw:
                raise RunFailed(f"round {number}: in the strategy's result, {flaw}") from None
            except BelowQuorum as shortfall:
                broken = shortfall if isinstance(shortfall, CohortBroken) else None
                if broken and broken.was_spent and not fresh:
                    self._is_seed_spent = fresh = True
                    log.warning("round %d: %s", number, _SPENT)
                    continue
                tries -= 1
                if not tries:
                    raise RunFailed(f"round {number} failed: {shortfall}") from None
                if broken:
                    fresh = True
                    again = "is trained anew with fresh randomness"
                    log.warning("round %d has no sum (%s), and %s", number, shortfall, again)
                else:
                    log.warning("round %d is below its quorum, and starts again", number)
                lost_state |= sites.lost_state
                self.opening.roster.welcome_back(
                    self.experiment.faults.deadline or _SECONDS_BEFORE_RETRY
                )

    def _score(self, sites: RoundSites, model: Tensors, *, final: bool) -> dict[str, Scores]:
        return sites.evaluate(model, final=final) | self._on_target(model, final=final)

    def _on_target(self, model: Tensors, *, final: bool = False) -> dict[str, Scores]:
        if not (test := self.opening.target_test):
            return {}
        load_tensors(self.work.model, model)
        try:
            with self.work.autocast():
                return {TARGET: self.task.evaluate(self.work.model, test, final=final)}
        except UnreadableImage as error:  # a score is not worth a trained round
            log.warning("the target gave no scores: %s", error)
            return {}

    def _export(self) -> None:
        last = self.checkpoint.state.round
        best = best_round(self.checkpoint.history, self._headline, last) or last
        rounds = {"last": last, "best": best}
        self.folder.summary_file.unlink(missing_ok=True)  # it describes the model that now goes
        other = "best" if self.experiment.export == "last" else "last"
        chosen = self._load(rounds[self.experiment.export])
        final = self._final_scores(chosen)
        across = {}
        if self.experiment.scores_across_sites:
            sites = self.opening.sites(last, [])
            across = score_across_sites(self.checkpoint, sites, self._on_target)
        self._save("model", chosen)
        for kind in rounds:
            self.folder.remove_model(f"model-{kind}")
        if best != last:
            self._save(f"model-{other}", self._load(rounds[other]))
        undelivered = []
        if self.experiment.deployed_sites:
            undelivered = self.opening.sites(chosen.state.round, []).deliver(chosen.state.model)
        warnings = [f"{s}: {text}" for s in final for text in self.task.warnings(final[s])]
        for warning in warnings:
            log.warning("%s", warning)
        self.folder.write_summary(
            status="completed",
            rounds=last,
            export=self.experiment.export,
            model_round=chosen.state.round,
            best_round=best,
            synthetic_data=self.experiment.demo_data is not None,
            headline=self._headline,
            warnings=warnings,
            final=final,
            cross_site=across,
            masked=self.opening.masked,
            undelivered=undelivered,
        )

    def _load(self, number: int) -> Checkpoint:
        if number == self.checkpoint.state.round:
            return self.checkpoint
        try:
            return self.folder.checkpoints.load(number)
        except (Damaged, FileNotFoundError):
            log.warning("the checkpoint of the best round, %d, is lost; using the last", number)
            return self.checkpoint

    def _final_scores(self, chosen: Checkpoint) -> dict[str, Scores]:
        """Of exactly the exported model. Its round's scores serve where they are the same."""
        number = chosen.state.round
        rows = [row for row in chosen.history if row["round"] == number]
        personal = self.opening.strategy.Site.local_keys(self.work.roles)
        known = {row["site"]: row["scores"] for row in rows if "scores" in row}
        is_whole = known and not any("unscored" in row for row in rows)
        if self.task.has_final_scores or personal or not is_whole:
            return self._score(self.opening.sites(number, []), chosen.state.model, final=True)
        return known

    def _save(self, name: str, checkpoint: Checkpoint) -> None:
        origin = f"the global model (the sites' students) after round {checkpoint.state.round}"
        tensors = checkpoint.frozen | checkpoint.state.model
        save_model(self.folder.path / name, self.opening.shared_spec, tensors, origin)
