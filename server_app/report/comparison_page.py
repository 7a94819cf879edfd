"""The report of a comparison."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from server_app.experiment import TARGET
from server_app.report import sections
from server_app.report.charts import STYLES_A_DASH, Chart, Line
from server_app.report.page import Cell, Page, Section, Table
from server_app.report.ranking import BETTER, WORSE, Ranking
from server_app.report.records import COMPLETED, Arm, Measure, counted, mean, site_mean

_BASELINES = (
    "Baselines are in italics, and have no rank. A site alone takes the steps that it takes in "
    "the federation; pooled data takes as many as all sites together. So does the oracle, "
    "which trains on the target's own labels if the experiment has a `target.train`."
)
_VERDICT_STYLES = {BETTER: "good", WORSE: "bad"}


def comparison_page(ranking: Ranking, folder: Path) -> Page:
    measure, arms = ranking.measure, [standing.arm for standing in ranking.standings]
    rivals = [arm for arm in arms if not arm.baseline]
    facts = sections.facts([run for arm in rivals for run in arm.runs])
    return Page(
        f"Comparison {folder.name}",
        " · ".join([*facts, counted(len(arms[0].runs), "seed")]),
        ranking.answer(),
        _warnings(arms),
        [
            _ranking(ranking),
            _curves(ranking),
            sections.teacher_and_student(rivals, measure),
            _by_site_and_class(arms, measure),
            *sections.tallies(arms),
            sections.across_sites(rivals, measure),
            sections.weights(rivals),
            sections.left_out(arms),
            sections.predictions(arms[0]),
            _runs(ranking, folder),
        ],
    )


def _warnings(arms: Sequence[Arm]) -> list[str]:
    runs = [run for arm in arms for run in arm.runs]
    found = sections.cautions(runs)
    if missing := sum(run.status != COMPLETED for run in runs):
        found.append(
            f"{missing} of {len(runs)} runs failed or are unfinished, and count in no mean: see "
            "“Runs” below. The same command continues them."
        )
    concerned: dict[str, dict[str, dict[str, None]]] = defaultdict(lambda: defaultdict(dict))
    for arm in arms:
        for warning in (text for run in arm.completed for text in run.summary["warnings"]):
            site, _, text = warning.partition(": ")
            concerned[text][arm.name][site] = None
    for text, by_arm in concerned.items():
        where = "; ".join(f"{name} at {', '.join(sites)}" for name, sites in by_arm.items())
        found.append(f"{text} ({where})")
    return found


def _ranking(ranking: Ranking) -> Section:
    header, texts = ranking.table()
    rows = []
    for standing, row in zip(ranking.standings, texts, strict=True):
        style = "aside" if standing.arm.baseline else "strong" * (standing.rank == 1)
        verdict = standing.difference.verdict if standing.difference else ""
        cells = [Cell(text, style) for text in row[:-1]]
        rows.append([*cells, Cell(row[-1], _VERDICT_STYLES.get(verdict, style))])
    noise = (
        "A difference is within noise when its 95% interval (Student's t) holds zero, which does "
        "not show that the arms are equal."
    )
    if (seeds := len(ranking.reference.runs)) < 3:
        noise += (
            f" {'One seed gives no interval' if seeds == 1 else 'Two seeds give a very wide one'}"
            "; run the same command with more `--seeds`, and only the new runs are trained."
        )
    if seeds > 1 and len(ranking.arms) > 2:
        noise += " Each interval stands alone, so about one equal arm in 20 will seem to differ."
    return Section(
        f"Ranking by {ranking.measure}",
        f"Differences are from {ranking.reference.name}, paired by seed.",
        [Table("", header, rows, words=(1, 6))],
        footnotes=[noise, *[_BASELINES] * any(arm.baseline for arm in ranking.arms)],
    )


def _curves(ranking: Ranking) -> Section:
    measure, by_round, by_megabytes = ranking.measure, [], []
    rivals = sum(not arm.baseline for arm in ranking.arms)
    for number, arm in enumerate(ranking.arms):
        style = number + -rivals % STYLES_A_DASH * bool(arm.baseline)  # baselines: another dash
        rounds = (item for run in arm.completed for item in run.scores_by_round().items())
        points = ((number, measure.read(scores)) for number, scores in rounds)
        by_round.append(Line.through_means(arm.name, points, style))
        if arm.completed and not arm.baseline:
            by_megabytes.append(sections.by_megabytes(arm, measure, style))
    return Section(
        "Curves",
        f"The global model after each round. From here on, every figure is a mean over seeds. "
        f"{sections.TRAFFIC}",
        [
            Chart("By round", by_round, str(measure)),
            Chart("By megabytes sent", by_megabytes, str(measure), sections.MEGABYTES),
        ],
    )


def _by_site_and_class(arms: Sequence[Arm], measure: Measure) -> Section:
    runs = [run for arm in arms for run in arm.completed]
    places = sections.in_order(place for run in runs for place in run.final)
    sites, target = [p for p in places if p != TARGET], [p for p in places if p == TARGET]
    classes = sections.class_scores(runs, measure)
    by_site: list[list[Cell | str]] = []
    by_class: list[list[Cell | str]] = []
    for arm in (arm for arm in arms if arm.completed):
        name = Cell(arm.name, "aside" * bool(arm.baseline))
        worst, _ = sections.worst_site(arm, measure) or ("–", 0)
        cells = [
            Cell(measure.text(arm.final(place, measure.score)), "bad" * (place == worst))
            for place in places
        ]
        overall = mean(site_mean(run.final, measure.score) for run in arm.completed)
        summary = [measure.text(overall), worst] * bool(sites)
        by_site.append([name, *cells[: len(sites)], *summary, *cells[len(sites) :]])
        values = (mean(measure.read(r.final, s) for r in arm.completed) for s in classes.values())
        by_class.append([name, *map(measure.text, values)])
    header = ["Arm", *sites, *["mean over sites", "worst site"] * bool(sites), *target]
    return Section(
        "Scores by site and class",
        "Each arm's exported model on the sites' validation data and on the target's test data. "
        "In the mean every site counts once, whatever its size.",
        [
            Table(f"{measure.score} by site", header, by_site),
            Table(f"By class: {measure}", ["Arm", *classes], by_class),
        ],
    )


def _runs(ranking: Ranking, folder: Path) -> Section:
    rows: list[list[Cell | str]] = []
    for arm in ranking.arms:
        for run in arm.runs:
            report = run.folder.report_file
            link = report.relative_to(folder).as_posix() if report.exists() else ""
            status = Cell(f"{run.status}: {run.error}", "bad") if run.error else run.status
            score = ranking.measure.text(ranking.measure.read(run.final))
            rows.append([Cell(arm.name, link=link), str(run.experiment.seed), score, status])
    header = ["Arm", "Seed", str(ranking.measure), "Status"]
    note = "Each links to its own report. results.csv holds all their scores."
    return Section("Runs", note, [Table("", header, rows, words=(0, 3))])
