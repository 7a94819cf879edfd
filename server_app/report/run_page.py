"""The report of one run."""

import traceback

from fedsilo_core.logs import log
from server_app.experiment import TARGET
from server_app.report import sections
from server_app.report.charts import Chart, Line
from server_app.report.features import feature_section
from server_app.report.page import Cell, Page, Section, Table
from server_app.report.records import Arm, Measure, RunRecord, decimals_for, figure, site_mean
from server_app.report.samples import draw_samples
from server_app.run_folder import RunFolder

_MEAN = "mean over sites"


def refresh_report(folder: RunFolder) -> None:
    """Write the report unless it is newer than the summary. Its failure is never the run's."""
    summary, report = folder.summary_file, folder.report_file
    try:
        written = report.stat().st_mtime_ns if report.exists() else -1
        if not summary.exists() or written >= summary.stat().st_mtime_ns:
            return
        report.unlink(missing_ok=True)
        folder.samples_file.unlink(missing_ok=True)
        run = RunRecord.read(folder, folder.read_experiment())
        if run.rows:
            try:
                draw_samples(run)
            except Exception as error:
                warn_of_missing("the report's sample predictions", error)
            _page(run).save(report)
    except Exception as error:
        warn_of_missing(str(report), error)


def warn_of_missing(what: str, error: Exception) -> None:
    log.debug("%s", traceback.format_exc())
    log.warning("could not write %s (%s: %s); no result is lost", what, type(error).__name__, error)


def _page(run: RunRecord) -> Page:
    arm, measure = Arm("", [run]), Measure.of([run])
    facts = [*sections.facts([run]), f"seed {run.experiment.seed}"]
    warnings = [run.error] * bool(run.error) + run.summary.get("warnings", [])
    return Page(
        f"Run {run.folder.path.name}",
        " · ".join(facts),
        _answer(arm, measure),
        warnings + sections.cautions([run]),
        [
            _scores(arm, measure),
            *sections.tallies([arm]),
            _curves(arm, measure),
            sections.teacher_and_student([arm], measure),
            sections.across_sites([arm], measure),
            sections.weights([arm]),
            sections.left_out([arm]),
            *_features(run),
            sections.predictions(arm),
        ],
    )


def _features(run: RunRecord) -> list[Section]:
    try:
        return [feature_section(run)]
    except Exception as error:
        warn_of_missing("the report's picture of features", error)
        return []


def _answer(arm: Arm, measure: Measure) -> str:
    [run] = arm.runs
    if not run.summary:
        done = max(row["round"] for row in run.rows)
        return f"This run stopped with {done} of {run.experiment.rounds} rounds finished."
    if (score := measure.read(run.final)) is None:
        return f"The run is complete, but no validation or test data gave it a {measure.score}."
    answer = f"The model of round {run.summary['model_round']} scores {measure.text(score)}"
    answer += f" ({measure})."
    if worst := sections.worst_site(arm, measure):
        answer += f" Its worst site is {worst[0]}, with {measure.text(worst[1])}."
    return answer


def _scores(arm: Arm, measure: Measure) -> Section:
    [run] = arm.runs
    final = {place: run.final[place] for place in sections.in_order(run.final)}
    every = dict.fromkeys(name for scores in final.values() for name in scores)
    target = {TARGET: final.pop(TARGET)} if TARGET in final else {}
    worst, _ = sections.worst_site(arm, measure) or ("", 0)
    if len(final) > 1:
        final[_MEAN] = {name: site_mean(run.final, name) for name in every}
    final |= target

    def table(title: str, names: dict[str, str]) -> Table:
        rows: list[list[Cell | str]] = []
        for label, name in names.items():
            decimals = decimals_for(scores.get(name) for scores in final.values())
            is_headline = name == measure.score
            if name.partition("/")[0] == measure.score:
                decimals = measure.decimals
            cells = [
                Cell(figure(scores.get(name), decimals), "bad" if place == worst else "strong")
                for place, scores in final.items()
            ]
            rows.append(
                [Cell(label, "strong"), *cells]
                if is_headline
                else [label, *(cell.text for cell in cells)]
            )
        return Table(title, ["", *(p + " (worst)" * (p == worst) for p in final)], rows)

    overall = sorted((name for name in every if "/" not in name), key=lambda n: n != measure.score)
    return Section(
        "Scores by site and class",
        "The exported model on each site's validation data and on the target's test data. In the "
        "mean every site counts once, whatever its size. A dash is a score that the data leaves "
        "undefined.",
        [
            table("All scores", {name: name for name in overall}),
            table(f"{measure.score} by class", sections.class_scores([run], measure)),
        ],
    )


def _curves(arm: Arm, measure: Measure) -> Section:
    [run] = arm.runs
    scores, losses = [], []
    places = sections.in_order(row["site"] for row in run.rows)
    for style, place in enumerate(places):
        rows = [row for row in run.rows if row["site"] == place]
        points = ((row["round"], row.get("scores", {}).get(measure.score)) for row in rows)
        scores.append(Line.through_means(place, points, style))
        losses.append(Line.through_means(place, ((r["round"], r.get("loss")) for r in rows), style))
    style = len(places) - measure.on_target
    line = sections.by_megabytes(Arm(TARGET if measure.on_target else _MEAN, [run]), measure, style)
    return Section(
        "Curves",
        f"The global model after each round. {sections.TRAFFIC}",
        [
            Chart("By round", scores, measure.score),
            Chart("By megabytes sent", [line], str(measure), sections.MEGABYTES),
            Chart("Training loss", losses, "mean loss of the round"),
        ],
    )
