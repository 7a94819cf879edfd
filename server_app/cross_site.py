"""Scores each site's own model of the last round on every site's data."""

from collections.abc import Callable

from fedsilo_core.logs import log
from fedsilo_core.wire import Tensors
from models.task import Scores
from server_app.checkpoints import Checkpoint
from server_app.sites import RoundSites


def score_across_sites(
    last: Checkpoint, sites: RoundSites, on_target: Callable[[Tensors], dict[str, Scores]]
) -> dict[str, dict[str, Scores]]:
    """By the model's owner, then by the data's. Only one model is in memory at a time.

    The models wait on their sites' disks, so a run that stopped after its last round has them.
    """
    rows = (row for row in last.history if row["round"] == last.state.round)
    owners = [
        row["site"] for row in rows if row.get("status") == "ok" and row["site"] in sites.names
    ]
    log.info("scoring each site's own model on every site's data")
    scores = {}
    for owner in owners:
        if model := sites.own_model(owner, last.state.model):
            scores[owner] = sites.evaluate(model, as_sent=True) | on_target(model)
        del model
    return scores
