"""Average precision, 0 to 100: COCO's, and VOC's all-point AP50, which the papers report."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import hotcoco
import numpy as np

from data.boxes.index import BoxSample
from models.task import Scores


class Found(NamedTuple):
    """One image's detections, in its own pixels."""

    boxes: np.ndarray  # [N, 4]
    labels: np.ndarray
    scores: np.ndarray


def score_detections(
    found: Sequence[Found], samples: Sequence[BoxSample], classes: Sequence[str]
) -> Scores:
    """A class without true boxes is undefined, and left out of the means."""
    present = sorted({int(label) for s in samples for label in s.labels[~s.crowd]})
    precision = _coco_precision(found, samples, len(classes))
    by_class = {
        "ap50": {label: precision[0, :, label].mean() for label in present},
        "ap": {label: precision[:, :, label].mean() for label in present},
        "ap50_voc": {label: _voc_ap50(found, samples, label) for label in present},
    }
    scores: Scores = {
        name: 100 * float(np.mean(list(values.values()))) if values else None
        for name, values in by_class.items()
    }
    for label, name in enumerate(classes):
        scores[f"ap50/{name}"] = 100 * float(by_class["ap50"][label]) if label in present else None
    return scores


def _coco_precision(
    found: Sequence[Found], samples: Sequence[BoxSample], classes: int
) -> np.ndarray:
    """[IoU thresholds, recall points, classes], for all sizes and 100 detections an image."""
    annotations: list[dict[str, Any]] = []
    for image, sample in enumerate(samples):
        rows = zip(_xywh(sample.boxes).tolist(), sample.labels.tolist(), sample.crowd, strict=True)
        for box, label, crowd in rows:
            entry = {"image_id": image, "category_id": label, "bbox": box, "iscrowd": int(crowd)}
            annotations.append({"id": len(annotations) + 1, "area": box[2] * box[3], **entry})
    images = [{"id": i, "width": s.width, "height": s.height} for i, s in enumerate(samples)]
    categories = [{"id": label, "name": str(label)} for label in range(classes)]
    truth = hotcoco.COCO({"images": images, "annotations": annotations, "categories": categories})
    results = [
        np.column_stack([np.full(len(f.scores), image), _xywh(f.boxes), f.scores, f.labels])
        for image, f in enumerate(found)
    ]
    scorer = hotcoco.COCOeval(truth, truth.load_res(np.concatenate(results)), "bbox")
    scorer.evaluate()
    scorer.accumulate()
    assert scorer.eval
    return np.asarray(scorer.eval["precision"])[..., 0, -1].clip(min=0)


def _voc_ap50(found: Sequence[Found], samples: Sequence[BoxSample], label: int) -> float:
    """The area under the precision envelope (VOC 2010).

    `difficult` objects follow VOC's rule. It has none for regions, which therefore follow COCO's.
    """
    scores, hits, positives = [], [], 0
    for detections, sample in zip(found, samples, strict=True):
        boxes, crowd = sample.boxes[sample.labels == label], sample.crowd[sample.labels == label]
        positives += int((~crowd).sum())
        ours = np.flatnonzero(detections.labels == label)
        ours = ours[np.argsort(-detections.scores[ours], kind="stable")]
        hit, counts = np.zeros(len(ours), bool), np.ones(len(ours), bool)
        if len(boxes):
            iou = _voc_iou(detections.boxes[ours], boxes)
            iou[:, crowd & (not sample.difficult)] = 0
            match = np.where(iou.max(1) > 0.5, iou.argmax(1), -1)
            matched, first = np.unique(match, return_index=True)
            hit[first[matched >= 0]] = True
            if sample.difficult:
                counts = ~((match >= 0) & crowd[match])
            else:
                counts = hit | ~_within(detections.boxes[ours], boxes[crowd])
        scores.append(detections.scores[ours][counts].round(3))
        hits.append(hit[counts])
    hit = np.concatenate(hits)[np.argsort(-np.concatenate(scores), kind="stable")]
    precision = hit.cumsum() / np.arange(1, len(hit) + 1)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    return float(envelope[hit].sum() / positives)


def _within(boxes: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """Whether at least half of each box lies in one of the regions."""
    a, b = boxes[:, None], regions[None]
    extent = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    shared = extent.clip(min=0).prod(-1)
    return np.asarray((2 * shared >= (a[..., 2:] - a[..., :2]).prod(-1)).any(1))


def _voc_iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """VOC counts both edge pixels, so every extent is one more than the difference."""
    a, b = a[:, None], b[None]
    extent = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2]) + 1
    shared = extent.clip(min=0).prod(-1)
    areas = sum((boxes[..., 2:] - boxes[..., :2] + 1).prod(-1) for boxes in (a, b))
    iou: np.ndarray = shared / (areas - shared)
    return iou


def _xywh(boxes: np.ndarray) -> np.ndarray:
    return np.column_stack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).astype(np.float64)
