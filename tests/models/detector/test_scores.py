from pathlib import Path

import numpy as np
import pytest

from data.boxes.index import BoxSample
from models.detector.scores import Found, score_detections


def truth(boxes, labels=None, crowd=None):
    labels, crowd = labels or [0] * len(boxes), crowd or [False] * len(boxes)
    boxes = np.array(boxes, np.float32).reshape(-1, 4)
    return BoxSample(Path("x"), "x", 500, 500, boxes, np.array(labels, int), np.array(crowd, bool))


def found(boxes, scores):
    return Found(np.array(boxes, float).reshape(-1, 4), np.zeros(len(boxes), int), np.array(scores))


A, B, C, NOWHERE = [0, 0, 20, 20], [50, 0, 70, 20], [100, 0, 120, 20], [300, 300, 320, 320]


def test_voc_all_point_ap_by_hand():
    # Hit, duplicate, miss, hit; one box is never found: (1 + 2/4) / 3.
    scores = score_detections(
        [found([A, A, NOWHERE, B], [0.9, 0.8, 0.7, 0.6])], [truth([A, B, C])], ["car"]
    )
    assert scores["ap50_voc"] == pytest.approx(50)
    assert scores["ap50"] == pytest.approx(100 * (34 + 33 * 0.5) / 101)


def test_a_detection_on_a_crowd_is_not_a_mistake():
    scores = score_detections(
        [found([B, A], [0.9, 0.8])], [truth([A, B], crowd=[False, True])], ["car"]
    )
    assert scores == pytest.approx(dict.fromkeys(["ap50", "ap", "ap50_voc", "ap50/car"], 100))


def test_no_detections_score_zero_and_a_class_without_boxes_is_undefined():
    scores = score_detections([found([], [])], [truth([A])], ["car", "tram"])
    assert scores == {"ap50": 0, "ap": 0, "ap50_voc": 0, "ap50/car": 0, "ap50/tram": None}


def test_no_true_boxes_leave_every_score_undefined():
    assert set(score_detections([found([A], [0.5])], [truth([])], ["car"]).values()) == {None}
