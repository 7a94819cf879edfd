import pytest
import torch

from models.detector import formulas

HALF = 0.0  # the logit of a variance of 0.5


def gaussians(mean, logit, dtype=torch.float32):
    return torch.tensor([mean] * 4 + [logit] * 4, dtype=dtype, requires_grad=True)


@pytest.mark.parametrize(("target", "expected"), [(0.0, 0.80737), (1.0, 1.80737)])
def test_gaussian_loss(target, expected):
    loss = formulas.gaussian_loss(torch.full((4,), target), gaussians(0.0, HALF))
    assert loss.tolist() == pytest.approx([expected] * 4, abs=1e-5)


def test_class_weight_and_sharpening():
    logits = torch.tensor([0.9, 0.1]).log()
    assert formulas.class_focal_weight(logits, 0.5).item() == pytest.approx(0.72870, abs=1e-5)
    assert formulas.sharpen(logits, 0.5)[0].item() == pytest.approx(0.98780, abs=1e-5)


def test_box_weight():
    weights = formulas.box_focal_weight(torch.tensor([0.1, 0.0585]), 0.5)
    assert weights[0].item() == pytest.approx(0.90076, abs=1e-5)
    assert weights[1].item() == pytest.approx(1, abs=1e-3)


def test_divergence():
    kl = formulas.gaussian_divergence(torch.zeros(4), torch.full((4,), 0.05), gaussians(0.2, HALF))
    assert kl.tolist() == pytest.approx([0.74129] * 4, abs=1e-5)


def test_an_outlier_keeps_its_gradient():
    output = gaussians(0.0, HALF)
    formulas.gaussian_loss(torch.full((4,), 10.0), output).sum().backward()
    assert output.grad[:4].tolist() == pytest.approx([-20] * 4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("logit", [-50.0, 50.0])
def test_extreme_variances_stay_finite(logit, dtype):
    output, far = gaussians(0.0, logit, dtype), torch.full((4,), 100.0)
    teacher = torch.tensor([0.0, 1e-30, 0.5, 1.0])
    loss = formulas.gaussian_loss(far, output)
    loss = loss + formulas.box_focal_weight(teacher, 0.5) * formulas.gaussian_divergence(
        far, teacher, output
    )
    loss.sum().backward()
    assert loss.isfinite().all()
    assert output.grad.isfinite().all()


@pytest.mark.parametrize(("logits", "expected"), [([200.0, -200, 0], 1), ([1e-7, 0, 0], 0)])
def test_class_weight_of_a_certain_or_clueless_teacher(logits, expected):
    weight = formulas.class_focal_weight(torch.tensor(logits), 0.5)
    assert weight.item() == pytest.approx(expected, abs=1e-3)
