"""How well explanations do on a demo's target, where the true place of everything is known.

    python benchmarks/explanations.py RUN [IMAGES [COUNTERFACTUAL_IMAGES]]

RUN is the folder of a finished demo. The method was chosen on the sites' validation images, so the
target's test images are the test.
"""

import json
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from scipy.stats import spearmanr
from torch import Tensor, nn
from torchvision.ops import box_iou

import fedsilo
from data.dataset import Source
from data.images import read_image
from data.synthetic.chest import draw_phantom
from data.synthetic.phantoms import HOSPITALS, TARGET, studies
from models.captioner.text.labeller import label
from models.detector.drawing import MIN_SCORE
from models.explain.case import Case
from models.explain.changes import blur, slopes, stretch
from models.explain.grad_cam import baseline, grad_cam
from models.optional import Claim, Evidence

Truth = list[tuple[str, list[float]]]
DELETED = (0.1, 0.25, 0.5)  # of the claim's box or, for a sentence, a fifth of these of the image
Figures = dict[str, list[float]]


def truths(model: fedsilo.Model, run: Path, count: int) -> Iterator[tuple[Path, Truth]]:
    folder = run / "demo-data" / TARGET
    if classes := model.task.spec.classes:
        for sample in model.task.read(Source(path=folder / "test.json"), {}).samples[:count]:
            names = [classes[index] for index in sample.labels]
            yield sample.path, list(zip(names, sample.boxes.tolist(), strict=True))
        return
    for study in studies(TARGET, "test", count):
        scanner = HOSPITALS[TARGET].scanner
        boxes = draw_phantom(
            study.findings, scanner, patient=study.patient, visit=study.visit
        ).boxes
        path = folder / "test" / f"{study.patient}-{study.visit}.png"
        yield path, [(finding.name, list(box)) for finding, box in boxes.items()]


def mask_of(box: list[float], shape: torch.Size) -> Tensor:
    mask = torch.zeros(shape, dtype=torch.bool)
    x1, y1, x2, y2 = map(round, box)
    mask[y1:y2, x1:x2] = True
    return mask


def own_box(claim: Claim, shape: torch.Size) -> list[float]:
    shares = claim.box or [0, 0, 1, 1]
    return [share * side for share, side in zip(shares, [shape[1], shape[0]] * 2, strict=True)]


def right_place(claim: Claim, truth: Truth, shape: torch.Size) -> Tensor | None:
    """None for a false claim. A box must match its object; a sentence has one true finding."""
    for name, box in truth:
        overlap = box_iou(torch.tensor([box]), torch.tensor([own_box(claim, shape)]))
        if name == claim.topic and (not claim.box or overlap >= 0.5):
            return mask_of(box, shape)
    return None


def plain_grad_cam(model: nn.Module, evidence: Evidence, pixels: Tensor, claim: Claim) -> Tensor:
    """As published: the backbone's last map, weighed by the mean gradient at the image."""
    maps: list[Tensor] = []
    with model.backbone.register_forward_hook(lambda _, __, output: maps.append(output[-1])):
        score = claim.score(evidence.read(pixels.clone().requires_grad_()))
    weights = slopes(score, maps)[0].mean((2, 3), keepdim=True)
    return stretch((weights * maps[0]).sum((0, 1)).relu().detach(), pixels.shape[1:])


@torch.no_grad()
def fall(evidence: Evidence, pixels: Tensor, claim: Claim, heat: Tensor, area: float) -> float:
    """The score's mean fall when the map's highest pixels are blurred away."""
    order, empty = heat.flatten().argsort(descending=True), baseline(pixels)
    scores = []
    for share in (0, *DELETED):
        gone = torch.zeros(heat.numel(), dtype=torch.bool)
        gone[order[: round(share * area)]] = True
        scores.append(claim.score(evidence.read(empty.where(gone.view_as(heat), pixels))).item())
    return scores[0] - statistics.fmean(scores[1:])


def likeness(one: Tensor, other: Tensor, within: Tensor) -> list[float]:
    """Unsigned, so that opposite cases do not cancel. A flat map has none."""
    one, other = one[within], other[within]
    return [abs(spearmanr(one, other).statistic)] if one.std() and other.std() else []


def measure_maps(model: fedsilo.Model, run: Path, count: int) -> Figures:
    figures: Figures = defaultdict(list)
    scrambled = fedsilo.load_model(run, "cpu")
    for path, truth in truths(model, run, count):
        case = Case(model.task, model.network, read_image(path))
        evidence, pixels = case.evidence, case.evidence.pixels(case.image)
        shape = pixels.shape[1:]
        found = [own for own in case.explanations if own.claim.present and own.claim.topic]
        # The same claims, scored by newly drawn weights.
        scrambled.network.load_state_dict(model.network.state_dict())
        other = scrambled.task.evidence(scrambled.network)
        twins = other.claims(case.image, case.prediction, [])
        scrambled.network.load_state_dict(model.task.build().state_dict())
        blind = list(grad_cam(other, pixels, [twins[own.number - 1] for own in found]))
        for own, blind_heat in zip(found, blind, strict=True):
            claim, heat = own.claim, own.heat
            place = right_place(claim, truth, shape)
            figures["claims that are true"].append(place is not None)
            if place is None:
                continue
            maps = {
                "map": heat,
                "plain Grad-CAM": plain_grad_cam(model.network, evidence, pixels, claim),
            }
            maps["random weights"] = blind_heat
            if own.attention is not None:
                maps["attention"] = stretch(own.attention, shape)
            for name, values in maps.items():
                hit = bool(values.any() and place.flatten()[values.argmax()])
                figures[f"peak in the right place: {name}"].append(hit)
            figures[f"peak in the right place: map, {claim.topic}"].append(
                figures["peak in the right place: map"][-1]
            )
            figures["peak in the right place: a random point"].append(place.float().mean().item())
            figures["peak in the right place: the centre"].append(
                bool(place[shape[0] // 2, shape[1] // 2])
            )

            box = mask_of(own_box(claim, shape), shape)
            area = box.sum().item() / (1 if claim.box else 5)
            noise = blur(torch.rand(shape), 3)
            ours = fall(evidence, pixels, claim, heat, area)
            figures["fall of the score: map"].append(ours)
            controls = {"anywhere": noise} | ({"in the box": noise * box} if claim.box else {})
            for where, control in controls.items():
                theirs = fall(evidence, pixels, claim, control, area)
                figures[f"fall of the score: random, {where}"].append(theirs)
                figures[f"map falls further than random, {where}"].append(ours > theirs)
            figures["rank correlation with random weights' map"] += likeness(heat, blind_heat, box)
    return figures


def says(prediction: dict, topic: str, box: list[float] | None) -> bool:
    """Written apart from the product's own test of a flip."""
    if box is None:
        return topic.replace(" ", "_") in label(prediction["report"])
    return any(
        found["label"] == topic
        and found["score"] >= MIN_SCORE
        and box_iou(torch.tensor([found["box"]]), torch.tensor([box])) >= 0.5
        for found in prediction["detections"]
    )


def something_to_induce(model: fedsilo.Model, truth: Truth, number: int) -> str | None:
    """A finding that the image lacks, or an object at a place where there is none."""
    if not model.task.spec.classes:
        names = ["cardiomegaly", "consolidation", "nodule", "effusion", "pneumothorax"]
        absent = [name for name in names if name not in dict(truth)]
        return absent[number % len(absent)] if absent else None
    name, width, height = [("car", 34, 18), ("person", 13, 28)][number % 2]
    for x, y in np.random.default_rng(number).integers((0, 30), (94, 68), (50, 2)).tolist():
        box = [x, y, x + width, y + height]
        if not any(box_iou(torch.tensor([box]), torch.tensor([own])) for _, own in truth):
            return f"{name}@{','.join(map(str, box))}"
    return None


def measure_counterfactuals(model: fedsilo.Model, run: Path, count: int) -> Figures:
    """One removal and one induction an image, judged by predicting from the saved PNG file."""
    figures: Figures = defaultdict(list)
    for number, (path, truth) in enumerate(truths(model, run, count)):
        with tempfile.TemporaryDirectory() as out:
            [plain] = model.explain(path, Path(out, "maps"), counterfactuals=0)
            found = [c["number"] for c in plain["claims"] if c["goal"] == "remove" and c["topic"]]
            only = [found[number % len(found)]] if found else []
            induce = list(filter(None, [something_to_induce(model, truth, number)]))
            [result] = model.explain(
                path, out, counterfactuals=0, only=only, induce=induce, budget=0
            )
            for claim in (claim for claim in result["claims"] if "counterfactual" in claim):
                goal, altered, flips = claim["goal"], claim["counterfactual"], False
                if altered:
                    [again] = model.predict(altered["image"])
                    flips = says(again, claim["topic"], claim.get("box")) == (goal == "induce")
                    figures["flips, of those returned"].append(flips)
                    figures[f"size in levels of 255: {goal}"].append(255 * altered["size"])
                    share = share_in_place(path, Path(altered["image"]), claim, truth)
                    if goal == "remove" and share is not None:
                        figures["share of a removal's energy in the true place"].append(share)
                figures[f"flips, of those sought: {goal}"].append(flips)
                figures["flips, of those sought"].append(flips)
    return figures


def share_in_place(path: Path, altered: Path, claim: dict, truth: Truth) -> float | None:
    energy = (read_image(altered).float() - read_image(path)).square().sum(0)
    box = claim.get("box") or dict(truth).get(claim["topic"])
    return (energy[mask_of(box, energy.shape)].sum() / energy.sum()).item() if box else None


def main(run: str, images: str = "100", counterfactual_images: str = "30") -> None:
    torch.manual_seed(0)
    model = fedsilo.load_model(run, "cpu")
    figures = measure_maps(model, Path(run), int(images))
    figures |= measure_counterfactuals(model, Path(run), int(counterfactual_images))
    for name, values in sorted(figures.items()):
        print(f"{statistics.fmean(values):8.3f}  of {len(values):3}  {name}")
    final = json.loads(Path(run, "summary.json").read_text())["final"]
    print({place: round(scores[model.task.headline], 3) for place, scores in final.items()})


if __name__ == "__main__":
    main(*sys.argv[1:])
