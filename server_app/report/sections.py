"""The sections that both reports have. A single run is an arm with one seed."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from fedsilo_core.errors import UserError
from models.registry import task_class
from server_app.experiment import MOST_SITES_CROSS_SCORED, TARGET, Experiment
from server_app.report.charts import Chart, Line, on_one_scale
from server_app.report.page import Cell, Section, Table
from server_app.report.records import Arm, Measure, RunRecord, counted, mean
from server_app.report.samples import stored_samples
from strategies.registry import strategy_class

MEGABYTES = "megabytes sent"
TRAFFIC = "Megabytes count every round's messages, to and from all sites, scoring included."


def facts(runs: Sequence[RunRecord]) -> list[str]:
    """What all of `runs` have in common."""
    described = [
        [
            e.task,
            f"preset {e.preset}",
            f"strategy {e.strategy.rpartition('/')[2]}",  # without a user's folders
            f"adaptation {e.adaptation}",
            counted(len(e.training_sites), "training site"),
            f"{counted(e.rounds, 'round')} of {counted(e.local_steps, 'step')}",
            f"batch size {e.batch_size}",
        ]
        for e in (run.experiment for run in runs)
    ]
    return [same[0] for same in zip(*described, strict=True) if len(set(same)) == 1]


def cautions(runs: Sequence[RunRecord]) -> list[str]:
    found = []
    if any(run.experiment.demo_data for run in runs):
        found.append("The data is synthetic. These scores say nothing about real images.")
    if any(_absences(run) for run in runs):
        found.append("Some sites missed rounds or gave no scores: see “Sites left out” below.")
    for run in (run for run in runs if run.summary):
        if lost := {row["site"] for row in run.rows if "scores" in row} - run.final.keys():
            found.append(
                f"A mean over sites lacks {', '.join(sorted(lost))}: no final scores came."
            )
    found += filter(None, (_caveat(run.experiment) for run in runs))
    return list(dict.fromkeys(found))


def _caveat(experiment: Experiment) -> str:
    try:
        return strategy_class(experiment.strategy).caveat(experiment.local_steps)
    except UserError:  # a user's file that has since moved
        return ""


def tallies(arms: Sequence[Arm]) -> list[Section]:
    """The task's counts by class, such as finding words, generated against true."""
    return [
        Section(
            title,
            f"Counts for the exported model, as {' / '.join(scores)}.",
            [_tally(arm, list(scores.values())) for arm in arms],
        )
        for title, scores in task_class(arms[0].runs[0].experiment.task).tallies.items()
    ]


def _tally(arm: Arm, scores: Sequence[str]) -> Table:
    found = [
        (place, name.partition("/")[2])
        for run in arm.completed
        for place, own in run.final.items()
        for name in own
        if name.partition("/")[0] in scores
    ]
    places = in_order(place for place, _ in found)

    def cell(place: str, kind: str) -> str:
        finals = [run.final[place] for run in arm.completed if place in run.final]
        means = (mean(own.get(f"{score}/{kind}", 0) for own in finals) for score in scores)
        return " / ".join(f"{round(value or 0, 1):g}" for value in means)

    kinds = sorted({kind for _, kind in found})
    return Table(arm.name, ["", *places], [[k, *(cell(p, k) for p in places)] for k in kinds])


def by_megabytes(arm: Arm, measure: Measure, style: int) -> Line:
    rounds = defaultdict(list)
    for run in arm.completed or arm.runs:
        for number, scores in run.scores_by_round().items():
            rounds[number].append((run.megabytes(number), measure.read(scores)))
    points = ((mean(x for x, _ in at) or 0.0, mean(y for _, y in at)) for at in rounds.values())
    return Line.through_means(arm.name, points, style)


def teacher_and_student(arms: Sequence[Arm], measure: Measure) -> Section:
    charts = []
    for arm in arms:
        values = defaultdict(list)
        for row in (row for run in arm.completed or arm.runs for row in run.rows):
            own = {"global": row["scores"]} if row["site"] == TARGET else row.get("on_target", {})
            for name, scores in own.items():
                values[name].append((row["round"], scores.get(measure.score)))
        if len(values) > 1:
            lines = [Line.through_means(n, values[n], at) for at, n in enumerate(sorted(values))]
            charts.append(Chart(arm.name, lines, f"{measure.score} on the target"))
    experiments = [arm.runs[0].experiment for arm in arms]
    # No real site holds the target's labels.
    can_score = any(e.target.test and not e.deployed_sites for e in experiments)
    adapts = any(e.adaptation != "none" for e in experiments)
    return Section(
        "Teacher, student and global model" if adapts else "Local and global models",
        "A student is a site's own model after its local steps, shown as a mean over sites. The "
        "global model is the round's aggregate."
        + " Each site has a teacher once adaptation begins, averaged likewise."
        * adapts,
        on_one_scale(charts),
        "The sites' own models were not scored, since that multiplies the time spent on scoring. "
        "To see them, run with `--set report.local-models=true` in a new folder." * can_score,
    )


def across_sites(arms: Sequence[Arm], measure: Measure) -> Section:
    tables = []
    for arm in arms:
        grids = [run.summary.get("cross_site", {}) for run in arm.completed]
        owners = sorted({owner for grid in grids for owner in grid})
        places = in_order(place for grid in grids for row in grid.values() for place in row)
        tables.append(
            {
                (owner, place): mean(
                    grid.get(owner, {}).get(place, {}).get(measure.score) for grid in grids
                )
                for owner in owners
                for place in places
            }
        )
    highest = max((value or 0 for table in tables for value in table.values()), default=0)
    runs = [run for arm in arms for run in arm.completed]
    is_off = any(len(r.experiment.training_sites) > 1 for r in runs) and not any(
        r.experiment.scores_across_sites for r in runs
    )
    return Section(
        "Each site's model on every site's data",
        f"The {measure.score} of each site's own model at the end of the last round, before "
        "aggregation. A row is a model and a column is data; bold is a site's own data.",
        [_grid(a.name, t, highest, measure) for a, t in zip(arms, tables, strict=True)],
        f"Not scored. It is off by default in a deployment and above {MOST_SITES_CROSS_SCORED} "
        "sites; to see it, run with `--set report.cross-site=true` in a new folder." * is_off,
    )


def _grid(
    title: str, values: dict[tuple[str, str], float | None], highest: float, measure: Measure
) -> Table:
    rows: dict[str, list[Cell | str]] = {owner: [owner] for owner, _ in values}
    for (owner, place), value in values.items():
        shade = (value or 0) / (highest or 1)
        rows[owner].append(Cell(measure.text(value), "strong" * (owner == place), shade))
    return Table(title, ["Model of", *in_order(place for _, place in values)], list(rows.values()))


def weights(arms: Sequence[Arm]) -> Section:
    """Weights that never change would be lines on top of each other, so they get a table."""
    charts, steady, unweighted = [], {}, []
    sites = sorted({site for arm in arms for site in arm.runs[0].experiment.site_names})
    for arm in arms:
        shares = defaultdict(list)
        rows = [row for run in arm.completed or arm.runs for row in run.rows]
        for row in (row for row in rows if row["site"] != TARGET):
            shares[row["site"]].append((row["round"], row.get("weight", 0.0)))
        if not any("weight" in row for row in rows):
            unweighted += [arm.name] * bool(rows)
        elif all(math.isclose(share, own[0][1]) for own in shares.values() for _, share in own):
            steady[arm.name] = [f"{shares[s][0][1]:.3f}" if s in shares else "–" for s in sites]
        else:
            lines = [Line.through_means(site, shares[site], n) for n, site in enumerate(sites)]
            charts.append(Chart(arm.name, lines, "weight"))
    table = Table("The same in every round", ["", *sites], [[n, *row] for n, row in steady.items()])
    none = ""
    if unweighted:
        none = f"{', '.join(filter(None, unweighted)) or 'This strategy'}: no weights by site."
    note = f"Each site's share in the round's global model. {none}"
    return Section("Aggregation weights", note, [*on_one_scale(charts), table], none)


def left_out(arms: Sequence[Arm]) -> Section:
    rows = [
        [", ".join(filter(None, [arm.name, f"seed {run.experiment.seed}"])), site, _spans(at), why]
        for arm in arms
        for run in arm.runs
        for (site, why), at in _absences(run).items()
    ]
    return Section(
        "Sites left out",
        "A site that is left out of a round has no share in that round's model, and one that "
        "gives no scores is missing from the mean over sites.",
        [Table("", ["Run", "Site", "Rounds", "Cause"], rows, words=range(4))],
    )


def _absences(run: RunRecord) -> dict[tuple[str, str], list[int]]:
    """The rounds, by site and cause."""
    rounds = defaultdict(list)
    for row in run.rows:
        if row.get("status") == "left-out":
            rounds[row["site"], row["cause"]].append(row["round"])
        elif "unscored" in row:
            rounds[row["site"], f"no scores: {row['unscored']}"].append(row["round"])
    return rounds


def _spans(numbers: Sequence[int]) -> str:
    starts = [n for n in numbers if n - 1 not in numbers]
    ends = [n for n in numbers if n + 1 not in numbers]
    return ", ".join(f"{a}–{b}" if a < b else str(a) for a, b in zip(starts, ends, strict=True))


def predictions(arm: Arm) -> Section:
    pictures, whose = [], ""
    for run in arm.completed[:1]:
        pictures = stored_samples(run)
        whose = f" of {arm.name}, seed {run.experiment.seed}," * bool(arm.name)
    return Section(
        "Sample predictions",
        f"By the exported model{whose} on images at even intervals through the target and the "
        "sites' validation data. The images are part of this file, so mind them before you share "
        "it; a run with `--set report.samples=0` has none."
        + " Objects with a low score are not marked."
        * bool(arm.runs[0].experiment.classes),
        pictures,
    )


def in_order(places: Iterable[str]) -> list[str]:
    """Sites by name, then the target."""
    return sorted(set(places), key=lambda place: (place == TARGET, place))


def class_scores(runs: Iterable[RunRecord], measure: Measure) -> dict[str, str]:
    """Each class, and the name of its headline score."""
    prefix = f"{measure.score}/"
    names = (name for run in runs for scores in run.final.values() for name in scores)
    return {name.removeprefix(prefix): name for name in names if name.startswith(prefix)}


def worst_site(arm: Arm, measure: Measure) -> tuple[str, float] | None:
    sites = sorted({site for run in arm.completed for site in run.final} - {TARGET})
    found = [
        (site, score) for site in sites if (score := arm.final(site, measure.score)) is not None
    ]
    all_alike = len({score for _, score in found}) < 2
    return None if all_alike else min(found, key=lambda pair: pair[1])
