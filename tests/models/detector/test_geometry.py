"""The batched, fast forms against torchvision's plain operators."""

import pytest
import torch
from torchvision import ops

from models.detector import boxes, roi_align
from models.detector.anchors import Anchors
from models.detector.settings import DetectorSettings


def random_boxes(*shape, width=120, height=90, device="cpu"):
    corners = torch.rand(*shape, 2, 2) * torch.tensor([width, height])
    return torch.cat([corners.amin(-2), corners.amax(-2) + 0.5], -1).to(device)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_coding_round_trip_and_known_value():
    a, b = random_boxes(50), random_boxes(50) + torch.tensor([0, 0, 5, 5])
    assert torch.allclose(boxes.decode(boxes.encode(a, b, (10, 5)), b, (10, 5)), a, atol=1e-3)
    offsets = boxes.encode(torch.tensor([0.0, 0, 20, 10]), torch.tensor([0.0, 0, 10, 10]), (10, 5))
    assert offsets.tolist() == pytest.approx([5, 0, 3.46574, 0], abs=1e-4)


@pytest.mark.parametrize("form", [roi_align.sparse_sums, roi_align.dense_products])
def test_roi_align_equals_torchvision(form, device, monkeypatch):
    monkeypatch.setattr(roi_align, "sparse_sums", form)  # so that a CPU tests a GPU's form too
    monkeypatch.setattr(roi_align, "_REGIONS_A_PRODUCT", 16)
    features = torch.randn(2, 5, 12, 16, device=device, requires_grad=True)
    regions = random_boxes(2, 40, device=device)
    regions[:, 0] = torch.tensor([0, 0, 128, 96])
    ours = roi_align.roi_align(features, regions, 8).permute(0, 1, 4, 2, 3).flatten(0, 1)
    plain = ops.roi_align(features, list(regions), 7, 1 / 8, aligned=True)
    assert torch.allclose(ours, plain, atol=1e-4)
    weights = torch.randn_like(plain)
    [a], [b] = (torch.autograd.grad((out * weights).sum(), features) for out in (ours, plain))
    assert torch.allclose(a, b, atol=1e-3)


def test_roi_align_in_bfloat16_sums_in_float32():
    features = torch.ones(1, 16, 4, 4, dtype=torch.bfloat16, requires_grad=True)
    padding = torch.zeros(1, 100, 4)  # 4,900 bins of one cell; a sum in bfloat16 stops at 256
    pooled = roi_align.roi_align(features, padding, 8)
    pooled.sum().backward()
    assert pooled.dtype == torch.bfloat16
    assert (pooled == 1).all()
    assert features.grad[0, :, 0, 0].tolist() == pytest.approx([4900] * 16, rel=0.01)


def test_anchor_matching_equals_plain_iou(device):
    maps = [torch.empty(2, 1, 96 // stride, 128 // stride) for stride in (8, 16)]
    grid = Anchors(DetectorSettings()).to(device)(maps)
    truth = random_boxes(2, 6, device=device)
    truth[1, 4:] = 0  # padding
    matches = grid.match(truth)
    for image, count in enumerate((6, 4)):
        iou = ops.box_iou(grid.boxes, truth[image, :count])
        assert torch.allclose(matches.iou[image], iou.amax(1), atol=1e-5)
        assert torch.allclose(iou.gather(1, matches.row[image, :, None])[:, 0], iou.amax(1))
        assert torch.equal(matches.is_best[image], (iou >= iou.amax(0) * (1 - 1e-5)).any(1))


def test_anchors_have_their_area_and_ratio():
    settings = DetectorSettings(strides=(16,), pyramid_width=0, anchor_sizes=((128,),))
    first = Anchors(settings)([torch.empty(1, 1, 2, 2)]).boxes[3]  # row 0, column 1, h/w = 0.5
    assert first.tolist() == pytest.approx([16 - 90.51, -45.25, 16 + 90.51, 45.25], abs=0.01)


def test_suppression_equals_nms_image_by_image_and_class_by_class(device):
    found, scores = random_boxes(3, 200, device=device), torch.rand(3, 200, device=device)
    alive = scores > torch.tensor([[0.2], [0.97], [2]], device=device)
    rows, real = boxes.suppress(found, scores, alive, 0.5, limit=30, classes=2)
    for image in range(3):
        [candidates] = alive[image].nonzero(as_tuple=True)
        kept = ops.batched_nms(
            found[image, candidates], scores[image, candidates], candidates % 2, 0.5
        )
        assert rows[image, real[image]].tolist() == candidates[kept][:30].tolist()


@pytest.mark.parametrize(
    ("positives", "negatives", "expected"), [(50, 50, (4, 12)), (1, 50, (1, 15)), (9, 2, (4, 2))]
)
def test_sampling_fills_up_with_negatives(positives, negatives, expected):
    index = torch.arange(120)[None]
    positive, negative = index < positives, index >= 120 - negatives
    rows, drawn = boxes.sample(positive, negative, count=16, most_positive=4)
    rows = rows[drawn]
    assert len(rows.unique()) == len(rows) == sum(expected)
    assert (positive[0, rows].sum(), negative[0, rows].sum()) == expected
