"""DeXTr on real language and synthetic images: federated against alone, pooled and no contrast.

    python benchmarks/phantom_reports.py SHARED OUT [--seeds N]

Each Open-i report in SHARED is paired with a phantom that is drawn from its MeSH terms. OUT gets
the phantoms, the experiment and the runs; the same command continues. The experiment does not
name the test set, so the scores in its runs and reports are of the sites' validation data.
"""

import argparse
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

import fedsilo
from benchmarks.labeller import HEADINGS, Report, read_collection
from benchmarks.timing import mean_and_spread, results_of
from data.synthetic.chest import Finding
from data.synthetic.phantoms import SITES, TARGET, Study, write_table
from fedsilo_core.seeds import generator
from models.captioner.text.agreement import Agreement, finding_table
from models.captioner.text.labeller import FINDINGS
from models.captioner.text.scores import score_reports
from models.task import Scores

ARCHIVE = "data/formats/open-i/NLMCXR_reports.tgz"
TEST_SHARE, VAL_SHARE = 0.25, 0.12
USUAL_SITE_ODDS = 3
# The findings that a phantom can show: the lesion, its size unless the term gives one, and the
# site that sees most of them. The other nine findings leave no trace in the image.
DRAWN = {
    "pneumothorax": ("pneumothorax", None, "emergency"),
    "nodule": ("nodule", "large", "screening"),
    "effusion": ("effusion", None, "cardiac"),
    "cardiomegaly": ("cardiomegaly", None, "cardiac"),
    "opacity": ("consolidation", None, "emergency"),
    "granuloma": ("nodule", "small", "screening"),
}
EXPERIMENT = {
    "task": "captioning",
    "preset": "tiny",
    "rounds": 10,
    "local-steps": 70,
    "model": {"max-tokens": 64},
    "training": {"optimizer": "muon", "learning-rate": 2e-3, "finding-weight": 10},
    "resources": {"cpus-per-client": 1},
    "report": {"score-every": 1000, "cross-site": False, "samples": 0},
    "sites": {site: {part: f"{site}/{part}.csv" for part in ("train", "val")} for site in SITES},
}
COLUMNS = ("finding_f1", "finding_f1_shuffled", "drawn_f1", "cider", "bleu4")

Places = dict[tuple[str, str], list[Report]]


def deal(reports: list[Report]) -> Places:
    """By hospital and split. The collection has one study of each patient."""
    places: Places = defaultdict(list)
    for report in reports:
        rng = generator("deal", report.number)
        usual = next((site for name, (*_, site) in DRAWN.items() if name in report.truth), None)
        odds = np.array([USUAL_SITE_ODDS if site == usual else 1 for site in SITES])
        site = SITES[rng.choice(len(SITES), p=odds / odds.sum())]
        split = "val" if rng.random() < VAL_SHARE else "train"
        places[(TARGET, "test") if rng.random() < TEST_SHARE else (site, split)].append(report)
    return places


def lesions(report: Report) -> tuple[Finding, ...]:
    """A term without a side gets one at random."""
    rng, found = generator("sides", report.number), []
    for name, (lesion, size, _) in DRAWN.items():
        for term in (term for term in report.terms if re.match(HEADINGS[name], term)):
            sides = [side for side in ("left", "right") if re.search(f"/({side}|bilateral)", term)]
            sides = sides or ["left" if rng.random() < 0.5 else "right"]
            sides = [None] if lesion == "cardiomegaly" else sides
            stated = "large" if re.search("/(moderate|large|severe)", term) else "small"
            found += [Finding(lesion, side, size or stated) for side in sides]
    return tuple(dict.fromkeys(found))


def write(places: Places, out: Path) -> None:
    for (hospital, split), reports in places.items():
        listed = (Study(str(r.number), 0, lesions(r), r.text, "normal" in r.truth) for r in reports)
        write_table(out, hospital, split, listed)


def train(experiment: Path, seeds: int) -> dict[str, list[Path]]:
    """Each arm's run folders."""

    def compare(name: str, settings: dict, **how: Any) -> Iterator[tuple[dict, Path]]:
        folder = experiment.with_name(name)
        done = fedsilo.compare(experiment, out=folder, settings=settings, in_process=True, **how)
        return ((row, folder / row["folder"]) for row in results_of(done))

    runs = defaultdict(list)
    for row, run in compare("baselines", {}, seeds=seeds, baselines=True):
        runs[row["baseline"] or "federated"].append(run)
    for _, run in compare("no-contrast", {"model.normals": "none"}, seeds=seeds):
        runs["federated, no Contrastive Attention"].append(run)
    for _, run in compare("no-weight", {"training.finding-weight": 1}, seeds=1):
        runs["federated, no `finding-weight`"].append(run)
    return runs


def score(run: Path, images: Path, reports: list[Report]) -> Scores:
    """`drawn_f1` is over the findings in `DRAWN`, with the MeSH terms as the truth."""
    paths = [images / f"{report.number}-0.png" for report in reports]
    generated = [result["report"] for result in fedsilo.load_model(run).predict(paths)]
    drawn = np.array([[n in DRAWN and n in r.truth for n in FINDINGS] for r in reports], float)
    scores = score_reports(generated, [report.text for report in reports], final=False)
    return scores | {"drawn_f1": Agreement(finding_table(generated), drawn).f1()}


def print_row(name: str, seeds: list[Scores], prefix: str = "") -> None:
    cells = []
    for column in COLUMNS:
        values = [scores[prefix + column] for scores in seeds if prefix + column in scores]
        cells.append(mean_and_spread(values, 3) if values else "")
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shared", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()

    places = deal([r for r in read_collection(options.shared / ARCHIVE) if r.indexed])
    experiment = options.out / "experiment.toml"
    if not experiment.exists():
        write(places, options.out)
    experiment.write_text(tomli_w.dumps(EXPERIMENT))
    arms = train(experiment, options.seeds)

    print(f"| Arm | {' | '.join(f'`{column}`' for column in COLUMNS)} |")
    print("|---" * (1 + len(COLUMNS)) + "|")
    for arm, runs in arms.items():
        seeds = [score(run, options.out / TARGET / "test", places[TARGET, "test"]) for run in runs]
        print_row(arm, seeds)
    print_row("the best constant report", seeds[:1], prefix="constant_")


if __name__ == "__main__":
    main()
