from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional
from torchvision import ops

from data.boxes.index import BoxSample
from data.dataset import Dataset
from fedsilo_core.hardware import autocast
from models.detector import formulas, views
from models.detector.boxes import PADDING, Detections, Truth, encode
from models.detector.losses import anchor_losses, region_losses, teacher_losses
from models.detector.settings import PRESETS
from models.detector.task import Detection
from models.roles import Role
from models.task import Batch, TaskSpec
from server_app.experiment import merged

SUPERVISED = {"rpn_class", "rpn_box", "roi_class", "roi_box"}


def make_task(adaptation="probabilistic-teacher", preset="tiny", classes=("a", "b"), **changes):
    tables = merged(PRESETS[preset], merged({"training": {"schedule-steps": 10}}, changes))
    model, training = tables.get("model", {}), tables["training"]
    spec = {"task": "detection", "classes": classes, "adaptation": adaptation}
    torch.manual_seed(0)
    return Detection(TaskSpec(**spec, model=model, training=training))


def make_batch(boxes=((20, 30, 60, 50),), crowd=False):
    boxes = np.array(boxes, np.float32).reshape(-1, 4)
    labels, crowds = np.zeros(len(boxes), np.int64), np.full(len(boxes), crowd)
    sample = BoxSample(Path("x.png"), "x", 128, 96, boxes, labels, crowds)
    images = list(torch.randint(256, (4, 3, 96, 128), dtype=torch.uint8))
    return Batch([sample] * 2, images[:2], images[2:])


def scan_of(model, batch):
    seen = [views.plain(model, image) for image in batch.images]
    truth = views.truth_of(batch.samples, batch.images, seen)
    return model.scan(views.paint(model, seen), training=True), truth


@pytest.mark.parametrize(("classes", "count"), [(1, 43_867_035), (8, 43_931_610)])
def test_paper_has_the_published_parameter_count(classes, count):
    parameters = list(
        make_task(preset="paper", classes=tuple("abcdefgh"[:classes])).build().parameters()
    )
    assert sum(p.numel() for p in parameters) == count
    assert sum(p.numel() for p in parameters if not p.requires_grad) == 260_160


def test_paper_has_the_published_ema_rate_and_short_runs_scale_it():
    assert make_task(preset="paper", training={"schedule-steps": 9000}).training.ema_update == 4e-4
    assert make_task(preset="paper", training={"schedule-steps": 90}).training.ema_update == 4e-2


@pytest.mark.parametrize(
    "backbone", ["mobilenetv3_small_050", "convnext_atto", "test_efficientnet"]
)
def test_other_timm_backbones_train(backbone):
    task = make_task("none", model={"backbone": backbone, "frozen-stride": 4})
    model = task.build()
    sum(task.learner(model, Dataset()).forward(make_batch(), 0).losses.values()).backward()
    trained = [p.grad is not None for p in model.parameters() if p.requires_grad]
    assert all(trained)
    assert len(trained) < len(list(model.parameters()))


@pytest.mark.parametrize("adaptation", ["none", "unbiased-teacher", "probabilistic-teacher"])
@pytest.mark.parametrize("case", ["usual", "no boxes", "no pseudo-labels", "v=0", "v=1"])
@pytest.mark.parametrize("background", [True, False])
def test_losses_and_gradients_are_finite(adaptation, case, background, device):
    task = make_task(adaptation, training={"source-views": "both", "target-background": background})
    model = task.build().to(device)
    with torch.no_grad():
        if case == "no pseudo-labels":
            model.region_head.logits.bias[-1] = 30
        if case.startswith("v="):
            for layer in (model.region_head.gaussians, model.proposal_head.gaussians):
                layer.bias.view(-1, 8)[:, 4:] = -50 if case == "v=0" else 50
    batch = make_batch([]) if case == "no boxes" else make_batch()
    with autocast(device, "bfloat16"):
        losses = task.learner(model, Dataset()).forward(batch, step=9).losses
    sum(losses.values()).backward()
    assert all(loss.isfinite() and loss.dtype == torch.float32 for loss in losses.values())
    assert all(p.grad.isfinite().all() for p in model.parameters())
    on_target = {"none": [], "unbiased-teacher": ["rpn_class", "roi_class"]}.get(
        adaptation, SUPERVISED
    )
    assert set(losses) == SUPERVISED | {f"target_{name}" for name in on_target}
    if case == "no pseudo-labels" and adaptation == "probabilistic-teacher":
        silent = {"rpn_box", "roi_box"} if background else SUPERVISED
        assert all(losses[f"target_{name}"] == 0 for name in silent)


def test_teacher_losses_equal_the_plain_formulas():
    published = {"target-background": False, "anchor-iou": [0.3, 0.7]}
    task = make_task(training={"regions-sampled": 60} | published)
    model = task.build()
    scan, _ = scan_of(model, make_batch())
    logits = torch.tensor([[2.0, 0, 0], [0, 1, 0.5], [0, 0, 1.5]]).expand(2, 3, 3)
    boxes, variances = scan.proposals[:, [0, 7, 20]] + 1, torch.rand(2, 3, 4)
    pseudo = Detections(boxes, torch.zeros(2, 3, dtype=torch.long), None, logits, variances)

    sums, counts = dict.fromkeys(SUPERVISED, 0.0), {"roi_class": 0, "roi_box": 0}
    regions = model.regions(scan.features, scan.proposals)
    for b in range(2):
        q, w_class = (logits[b] / 0.5).softmax(1), formulas.class_focal_weight(logits[b], 0.5)

        def kl(g, reference, weights, output, b=b):
            offsets = encode(boxes[b, g], reference, weights)
            terms = formulas.gaussian_divergence(offsets, 0.5 * variances[b, g], output)
            return (formulas.box_focal_weight(variances[b, g], 0.5) * terms).sum()

        iou = ops.box_iou(scan.anchors.boxes, boxes[b])
        for n in ((iou.amax(1) >= 0.7) | (iou >= iou.amax(0) * (1 - 1e-5)).any(1)).nonzero()[:, 0]:
            g, o = iou[n].argmax(), scan.objectness[b, n]
            likelihood = (1 - q[g, 2]) * functional.logsigmoid(o) + q[g, 2] * functional.logsigmoid(
                -o
            )
            sums["rpn_class"] -= w_class[g] * likelihood
            if g != 2:
                sums["rpn_box"] += kl(g, scan.anchors.boxes[n], (1, 1), scan.gaussians[b, n])
        iou = ops.box_iou(scan.proposals[b], boxes[b])
        for n in (iou.amax(1) >= 0.5).nonzero()[:, 0]:
            g = iou[n].argmax()
            sums["roi_class"] -= w_class[g] * (q[g] * regions.logits[b, n].log_softmax(0)).sum()
            counts["roi_class"] += 1
            if g != 2:
                sums["roi_box"] += kl(g, scan.proposals[b, n], (3, 1.5), regions.gaussians[b, n, g])
                counts["roi_box"] += 4
    ours = teacher_losses(model, scan, pseudo, task.training)
    for name, total in sums.items():
        assert ours[name].item() == pytest.approx(total.item() / counts.get(name, 2 * 64), rel=1e-4)


@pytest.mark.parametrize("background", [True, False])
def test_what_the_teacher_does_not_detect(background):
    task = make_task(training={"target-background": background}, model={"quick-heads": False})
    model = task.build()
    scan, _ = scan_of(model, make_batch())
    boxes, labels = torch.zeros(2, 1, 4), torch.full((2, 1), PADDING)
    nothing = Detections(boxes, labels, None, torch.ones(2, 1, 3), torch.full((2, 1, 4), 0.5))
    losses = teacher_losses(model, scan, nothing, task.training)
    by_chance = {"rpn_class": np.log(2), "roi_class": np.log(3), "rpn_box": 0, "roi_box": 0}
    for name, loss in losses.items():
        assert loss.item() == pytest.approx(by_chance[name] * background, rel=0.1)


@pytest.mark.parametrize(("logits", "teaches"), [([2.0, 0, 0], True), ([0.0, 0, 2], False)])
def test_a_doubted_detection_is_not_taught_as_background(logits, teaches):
    task = make_task()
    model = task.build()
    scan, _ = scan_of(model, make_batch())
    boxes, labels = scan.anchors.boxes[500].expand(2, 1, 4), torch.zeros(2, 1, dtype=torch.long)
    logits, variances = torch.tensor(logits).expand(2, 1, 3), torch.full((2, 1, 4), 0.1)
    pseudo = Detections(boxes, labels, None, logits, variances)
    loss = teacher_losses(model, scan, pseudo, task.training)["rpn_class"]
    [gradient] = torch.autograd.grad(loss, scan.objectness)
    assert gradient[:, 500].sign().tolist() == [-1 if teaches else 0] * 2
    assert (gradient > 0).any()


def test_an_untrained_detector_has_the_losses_of_chance():
    task = make_task("none", model={"quick-heads": False})
    model = task.build()
    scan, truth = scan_of(model, make_batch([]))
    assert anchor_losses(scan, truth, task.training)["rpn_class"].item() == pytest.approx(
        np.log(2), rel=0.02
    )
    losses, _ = region_losses(model, scan, truth, task.training)
    assert losses["roi_class"].item() == pytest.approx(np.log(3), rel=0.1)
    assert losses["roi_box"] == 0


def test_crowds_are_neither_objects_nor_background():
    task = make_task("none")
    model = task.build()
    scan, truth = scan_of(model, make_batch([(0, 0, 128, 96)], crowd=True))
    _, instances = region_losses(model, scan, truth, task.training)
    assert (instances.labels == PADDING).all()
    _, instances = region_losses(model, scan, Truth(truth.boxes, truth.labels), task.training)
    assert (instances.labels == model.classes).all()


def test_the_teacher_starts_after_burn_in_and_follows_slowly():
    task = make_task(training={"burn-in": 0.5, "teacher-span": 0.4})
    model, key = task.build(), "region_head.logits.bias"
    learner = task.learner(model, Dataset())
    assert set(learner.forward(make_batch(), 4).losses) == SUPERVISED
    assert not learner.wants_target(4)
    assert not learner.companions()
    learner.forward(make_batch(), 5)
    model.state_dict()[key].fill_(1)
    learner.after_step(5)
    assert learner.companions()["teacher"].state_dict()[key][:2].tolist() == [0.25] * 2
    next_round = task.learner(model, Dataset())
    next_round.forward(make_batch(), 6)
    assert next_round.companions()["teacher"].state_dict()[key][:2].tolist() == [1] * 2


def test_anchors_adapt_through_the_target_box_term_alone():
    task = make_task(model={"adapt-anchors": True})
    model = task.build()
    assert task.roles(model)["anchors.log_sizes"] is Role.TRAINABLE
    assert task.parameter_groups(model)[-1]["weight_decay"] == 0
    losses = task.learner(model, Dataset()).forward(make_batch(), 9).losses
    for name, loss in losses.items():
        [found] = torch.autograd.grad(
            loss, model.anchors.log_sizes, retain_graph=True, allow_unused=True
        )
        assert (found is not None) == (name == "target_rpn_box")


@pytest.mark.parametrize("window", [(0, 0), (80, 48), (500, 48)])
@pytest.mark.parametrize("seed", range(6))
def test_boxes_follow_flips_zooms_and_windows(seed, window):
    model = make_task().build()
    image = torch.zeros(3, 96, 128, dtype=torch.uint8)
    image[:, 20:50, 10:60] = 255
    sample = make_batch([(20, 40, 120, 100)]).samples[0]
    sample = BoxSample(**vars(sample) | {"width": 256, "height": 192})  # the file is twice as large
    torch.manual_seed(seed)
    view = views.zoomed(views.weak(model, image), (0.5, 1.4), window, views.boxes_in(sample, image))
    assert view.size == {0: (128, 96), 80: (80, 48), 500: (128, 48)}[window[0]]
    white = views.paint(model, [view]).pixels[0, 0] > 200
    expected = ops.masks_to_boxes(white[None])[0] + torch.tensor([0, 0, 1, 1])
    truth = views.truth_of([sample], [image], [view])
    assert torch.allclose(truth.boxes[0, 0], expected, atol=1.01)


@pytest.mark.parametrize(
    ("window", "expected"), [((40, 40), (40, 80)), ((8, 0), (30, 0)), ((90, 90), (90, 90))]
)
def test_the_window_grows_for_a_rare_class_of_large_objects(window, expected):
    task = make_task(training={"window": window, "zoom": [0.5, 1]})
    boxes = np.array([(0, 0, 20, 20)] * 5 + [(100, 10, 160, 170)], np.float32)
    labels = np.array([0] * 5 + [1])
    twice_as_large = BoxSample(Path("x.png"), "x", 256, 192, boxes, labels, labels < 0)
    empty = BoxSample(Path("y.png"), "y", 256, 192, boxes[:0], labels[:0], labels[:0] < 0)
    train = Dataset([empty, twice_as_large, *[empty] * 3000])
    assert task.learner(task.build(), train).training.window == expected


def test_a_window_holds_an_object_and_forgets_those_outside_it():
    model, batch = make_task().build(), make_batch([(2, 2, 12, 12), (110, 80, 120, 90)])
    sample, image, seen = batch.samples[0], batch.images[0], set()
    for _ in range(20):
        view = views.zoomed(views.weak(model, image), (1, 1), (40, 40), sample.boxes)
        truth = views.truth_of([sample], [image], [view])
        assert (truth.labels != PADDING).tolist() == truth.boxes.any(-1).tolist()
        seen.add(tuple(truth.labels[0].tolist()))
    assert seen == {(0, PADDING), (PADDING, 0)}


@pytest.mark.parametrize("adaptation", ["unbiased-teacher", "probabilistic-teacher"])
@pytest.mark.parametrize("shape", [(96, 128), (17, 300), (600, 700)])
def test_small_takes_a_step_on_images_of_any_shape(adaptation, shape, device):
    task = make_task(adaptation, "small", training={"window": [96, 64]})
    model, batch = task.build().to(device), make_batch()
    images = [torch.randint(256, (3, *shape), dtype=torch.uint8)]
    optimizer = task.training.make_optimizer(task.parameter_groups(model))
    before = model.proposal_head.hidden.weight.clone()
    learner = task.learner(model, Dataset())
    sum(learner.forward(Batch(batch.samples[:1], images, images), 9).losses.values()).backward()
    task.training.take_step(optimizer, 1.0)
    assert all(p.isfinite().all() for p in model.parameters())
    assert not torch.equal(before, model.proposal_head.hidden.weight)


@pytest.mark.parametrize("adaptation", ["none", "probabilistic-teacher"])
def test_adaptation_lends_the_targets_colours_from_the_first_step(adaptation):
    task = make_task(adaptation, training={"restyle": 1.0, "source-views": "weak", "zoom": [1, 1]})
    model, batch, passes = task.build(), make_batch(), []
    model.backbone.register_forward_pre_hook(lambda _, inputs: passes.append(inputs[0]))
    learner = task.learner(model, Dataset())
    learner.forward(Batch(batch.samples, batch.images, [i * 0 for i in batch.images]), 0)
    [pixels] = passes
    assert learner.wants_target(0) == (pixels.mean() < 110) == (adaptation != "none")


def test_only_the_student_sees_the_target_masked():
    task = make_task(training={"target-mask": 1.0})
    model, passes = task.build(), []
    model.backbone.register_forward_pre_hook(lambda _, inputs: passes.append(inputs[0]))
    task.learner(model, Dataset()).forward(make_batch(), 9)
    assert [bool((pixels == model.backbone.mean).all()) for pixels in passes] == [0, 0, 1]


def test_a_step_waits_for_the_gpu_only_in_nms(device, monkeypatch):
    if device.type != "cuda":
        pytest.skip("only a GPU can be waited for")
    from models.detector import network

    def unwatched(*arguments, suppress=network.suppress):
        torch.cuda.set_sync_debug_mode(0)
        try:
            return suppress(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("error")

    task = make_task()
    learner = task.learner(task.build().to(device), Dataset())
    learner.forward(make_batch(), 9)
    monkeypatch.setattr(network, "suppress", unwatched)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = sum(learner.forward(make_batch(), 9).losses.values())
        loss.backward()
        learner.after_step(9)
    finally:
        torch.cuda.set_sync_debug_mode(0)
    assert loss.isfinite()


@pytest.mark.parametrize(("balanced", "low", "high"), [(True, 0.3, 0.6), (False, 0.0, 0.2)])
def test_balanced_sampling_gives_a_rare_class_its_turn(balanced, low, high):
    task = make_task("none", training={"regions-sampled": 4, "balanced-sampling": balanced})
    model = task.build()
    scan, truth = scan_of(model, make_batch([(5 * n, 0, 5 * n + 4, 4) for n in range(20)]))
    truth.labels[:, 0] = 1
    with torch.no_grad():
        drawn = torch.cat(
            [region_losses(model, scan, truth, task.training)[1].labels for _ in range(60)]
        )
    assert low < (drawn == 1).sum() / (drawn < 2).sum() < high
