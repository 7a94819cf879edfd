"""Questions to the rows of `metrics.jsonl`."""

import statistics
from collections import defaultdict
from collections.abc import Sequence

from models.task import Task
from server_app.experiment import TARGET
from server_app.sites import Row


def headline_of(task: Task, history: Sequence[Row]) -> str:
    """The score that chooses a round: the task's second, where no site's data defines its first."""
    scored = [row for row in history if row.get("scores")]
    rows = [row for row in scored if row["site"] != TARGET] or scored
    if rows and all(row["scores"].get(task.headline) is None for row in rows):
        return task.second_headline or task.headline
    return task.headline


def best_round(history: Sequence[Row], headline: str, up_to: int) -> int | None:
    """By the mean over the sites' validation. The target's labels never choose.

    Only the rounds that the most sites scored compete, or a weak site's absence would win.
    """
    scores = defaultdict(list)
    for row in history:
        score = row.get("scores", {}).get(headline)
        if row["site"] != TARGET and row["round"] <= up_to and score is not None:
            scores[row["round"]].append(score)
    return max(scores, key=lambda n: (len(scores[n]), statistics.mean(scores[n]), n), default=None)


def describe_round(rows: Sequence[Row], headline: str) -> str:
    losses = [row["loss"] for row in rows if "loss" in row]
    scores = {row["site"]: row.get("scores", {}).get(headline) for row in rows}
    scored = [f"{site} {score:.3g}" for site, score in scores.items() if score is not None]
    parts = [f"loss {statistics.mean(losses):.3f}"] if losses else []
    return "  ".join(parts + [f"{headline}: {', '.join(scored)}"] * bool(scored))
