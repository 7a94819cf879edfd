"""The labeller's F1 against the MeSH terms of the Open-i reports, and the tokenizer's thrift.

    python benchmarks/labeller.py NLMCXR_reports.tgz

The rules were written on the even-numbered reports, so the odd ones are the test.
"""

import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from data.dataset import Source
from data.reports import open_i
from models.captioner.text.labeller import is_normal, label
from models.captioner.text.tokenizer import ReportTokenizer, default_tokenizer

# The MeSH headings that stand for each of our findings.
HEADINGS = {
    "normal": r"normal$",
    "atelectasis": r"Pulmonary Atelectasis",
    "cardiomegaly": r"Cardiomegaly|Cardiac Shadow/.*(enlarged|borderline)",
    "consolidation": r"Consolidation",
    "device": r"Catheters|Tube, Inserted|Implanted Medical Device|Medical Device|Stents",
    "edema": r"Pulmonary Edema",
    "effusion": r"Pleural Effusion",
    "emphysema": r"(Pulmonary |Bullous )?Emphysema|Pulmonary Disease, Chronic Obstructive",
    "fracture": r"Fractures, Bone",
    "granuloma": r"(Calcified )?Granuloma",
    "nodule": r"Nodule|Mass",
    "opacity": r"Opacity|Infiltrate|Airspace Disease",
    "pleural_thickening": r"Thickening/.*pleura",
    "pneumonia": r"Pneumonia",
    "pneumothorax": r"(Hydrop|Hemop|P)neumothorax",
    "scarring": r"Cicatrix|(Pulmonary )?Fibrosis",
}


@dataclass(frozen=True)
class Report:
    number: int
    text: str
    """The findings and the impression."""
    terms: tuple[str, ...]

    @property
    def indexed(self) -> bool:
        return self.terms != ("No Indexing",)

    @property
    def truth(self) -> set[str]:
        return {n for n, h in HEADINGS.items() if any(re.match(h, term) for term in self.terms)}

    @property
    def labelled(self) -> set[str]:
        return {"normal"} if is_normal(self.text) else set(label(self.text))


def read_collection(archive: Path) -> list[Report]:
    """Those with text."""
    studies = {row.cells["study"]: row.cells for row in open_i.read(Source(path=archive)).rows}
    return [
        Report(int(number), text, tuple(cells["mesh"].split(";")))
        for number, cells in studies.items()
        if (text := f"{cells['findings']} {cells['impression']}".strip())
    ]


def half(reports: Iterable[Report], *, odd: bool) -> list[Report]:
    """Without the reports that were never indexed."""
    return [r for r in reports if r.number % 2 == odd and r.indexed]


def agreement(reports: Sequence[Report]) -> dict[str, dict[str, float]]:
    pairs = [(report.labelled, report.truth) for report in reports]
    table = {}
    for name in HEADINGS:
        said = sum(name in labelled for labelled, _ in pairs)
        true = sum(name in truth for _, truth in pairs)
        hits = sum(name in labelled and name in truth for labelled, truth in pairs)
        table[name] = {
            "true": true,
            "precision": hits / max(said, 1),
            "recall": hits / max(true, 1),
            "f1": 2 * hits / max(said + true, 1),
        }
    return table


def tokens_per_word(texts: Sequence[str]) -> float:
    """Words are separated by white space; punctuation adds tokens but no words."""
    tokenizer = ReportTokenizer(default_tokenizer())
    return sum(len(tokenizer.encode(t)) for t in texts) / sum(len(t.split()) for t in texts)


def main(archive: Path) -> None:
    reports = read_collection(archive)
    even, odd = half(reports, odd=False), half(reports, odd=True)
    on_even = agreement(even)
    print(f"{len(odd)} odd reports; {len(even)} even reports\n")
    print("| Label | Odd reports with it | Precision | Recall | F1 | F1 on the even |")
    print("|---|---|---|---|---|---|")
    for name, row in agreement(odd).items():
        figures = (row["precision"], row["recall"], row["f1"], on_even[name]["f1"])
        print(f"| {name} | {row['true']} | {' | '.join(f'{x:.3f}' for x in figures)} |")
    texts = [report.text for report in reports]
    plain = [text.replace("XXXX", "") for text in texts]
    print(f"\n{ReportTokenizer(default_tokenizer()).size} tokens in the vocabulary")
    print(f"{tokens_per_word(texts):.3f} tokens a word on {len(texts)} reports")
    print(f"{tokens_per_word(plain):.3f} with the XXXX placeholders taken out")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
