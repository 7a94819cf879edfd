import copy
from dataclasses import replace

import pytest
import safetensors.torch
import timm
import torch

from client_app.silo import SiloData, SiloReader
from data.images import read_image
from fedsilo_core.errors import UserError
from fedsilo_core.hardware import autocast
from models.captioner import task as task_module
from models.captioner.task import TOKENIZER, Captioning
from models.captioner.text.labeller import FINDINGS
from models.saved import open_model, save_model
from models.task import Batch, TaskSpec

CPU = torch.device("cpu")
PRODUCT = {"difference": "product"}


def batch_of(task, samples):
    return Batch(samples, task.images.load(samples))


def gradients(task, site, precision="float32"):
    """A model after one backward pass over a site's images, and that pass."""
    model, (train, _) = task.build(), task.read_site(site)
    learner = task.learner(model.train(), train)
    with autocast(CPU, precision):
        forward = learner.forward(batch_of(task, train.samples), 0)
    sum(forward.losses.values()).backward()
    return model, forward


def overfit(make_captioning, clinic, width=32, training=()):
    training = {"augment": 0.0, "bank-refresh": 10} | dict(training)
    task = make_captioning({"layers": 1, "width": width}, training)
    model, (train, _) = task.build(), task.read_site(clinic)
    samples = train.samples[:4]
    learner = task.learner(model.train(), train)
    optimizer = task.training.make_optimizer(task.parameter_groups(model))
    for step in range(90):
        optimizer.zero_grad()
        sum(learner.forward(batch_of(task, samples), step).losses.values()).backward()
        optimizer.step()
        learner.after_step(step)
    return task, model.eval(), samples


@pytest.fixture(scope="module")
def overfitted(make_captioning, clinic):
    return overfit(make_captioning, clinic)


def test_four_images_are_overfitted_into_four_reports(overfitted, make_captioning, clinic):
    default = Captioning.Training()
    as_small = {"optimizer": default.optimizer, "learning-rate": default.learning_rate}
    by_default = overfit(make_captioning, clinic, 64, as_small)  # Muon skips thinner layers
    for task, model, samples in (overfitted, by_default):
        predictions = task.predict(model, (read_image(sample.path) for sample in samples))
        assert [p["report"] for p in predictions] == [sample.report for sample in samples]


def test_scores_do_not_depend_on_batch_size(overfitted, clinic, monkeypatch):
    task, model, _ = overfitted
    samples = task.read_site(clinic)[1].samples
    with autocast(CPU, "bfloat16"):
        together = task.evaluate(model, samples)
    for size in (1, 4):
        monkeypatch.setattr(task_module, "SCORED_AT_ONCE", size)
        assert task.evaluate(model, samples) == together
    assert together["bleu4"] > 0.5


def test_a_model_that_ignores_the_image_gets_a_warning(overfitted):
    task, model, samples = overfitted
    blind = copy.deepcopy(model)
    torch.nn.init.zeros_(blind.embedding.linear.weight)

    assert task.warnings(task.evaluate(model, samples * 10)) == []
    (warning,) = task.warnings(task.evaluate(blind, samples * 10))
    assert "ignore the image" in warning


def test_a_saved_model_writes_the_same_reports(overfitted, tmp_path):
    task, model, samples = overfitted
    save_model(tmp_path / "model", task.spec, model.state_dict(), "a test")
    loaded_task, loaded = open_model(tmp_path / "model")
    (prediction,) = loaded_task.predict(loaded, [read_image(samples[1].path)])
    assert prediction == {"report": samples[1].report}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"normals": "none", "finding-loss": 0.0, "positions": False},
        {"normals": "one", **PRODUCT},
        {"normals": "pair", "order": "compare-first", **PRODUCT},
        {"normals": "random", "backprop-normals": True, **PRODUCT},
        {"normals": "pair", "concat": False},
        {"difference": "bilinear", "order": "compare-first"},
        {"decoder": "plain", "trained-blocks": "none"},
    ],
    ids=str,
)
def test_each_variant_trains_all_its_parameters_and_predicts(make_captioning, clinic, settings):
    task = make_captioning(settings | {"dropout": 0.2, "max-tokens": 6})
    model, forward = gradients(task, clinic, "bfloat16")

    grouped = [p for group in task.parameter_groups(model) for p in group["params"]]
    assert set(grouped) == {p for p in model.parameters() if p.requires_grad}
    assert all(p.grad is not None and p.grad.isfinite().all() for p in grouped)
    assert forward.features.dtype == torch.float32
    assert forward.instances.labels.tolist() == [0, 1, 1, 1, 0, 0]
    images = [torch.randint(255, (3, 50, 40 + n), dtype=torch.uint8) for n in range(3)]
    if model.contrast:
        task.use_normals(model, images[:2])
    assert len(list(task.predict(model, images))) == 3


def test_training_depends_on_the_seed_alone(make_captioning, clinic):
    first, second = (gradients(make_captioning({"dropout": 0.2}), clinic)[0] for _ in range(2))
    for one, other in zip(first.parameters(), second.parameters(), strict=True):
        assert one.grad is other.grad is None or torch.equal(one.grad, other.grad)


def test_features_are_those_of_the_training_pass(make_captioning, clinic):
    task = make_captioning({"dropout": 0.5}, {"augment": 0.0})
    model, forward = gradients(task, clinic)
    images = task.images.load(task.read_site(clinic)[0].samples)
    torch.testing.assert_close(task.features(model, images), forward.features)


@pytest.mark.parametrize("share", [1e-9, 1.0])
def test_the_stand_in_learns_when_the_bank_is_dropped(make_captioning, clinic, share):
    model, _ = gradients(make_captioning(training={"stand-in-share": share}), clinic)
    assert bool(model.contrast.stand_in.grad.any()) == (share == 1)


def test_the_stand_in_cannot_be_left_untrained(make_captioning):
    with pytest.raises(UserError, match=r"stand-in-share.*greater than 0"):
        make_captioning(training={"stand-in-share": 0.0})


def test_a_bank_leaves_no_trace_in_the_model(make_captioning, clinic):
    task = make_captioning()
    model, (train, _) = task.build().train(), task.read_site(clinic)
    before = copy.deepcopy(model.state_dict())

    learner = task.learner(model, train)
    assert len(learner.bank.descriptions) == train.counts["normal"] == 3
    assert model.site_bank is None
    task.use_normals(model, task.images.load(train.samples))

    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.backbone.body.bn1.training


def test_the_bank_is_encoded_only_when_it_is_stale(make_captioning, clinic):
    task = make_captioning(training={"bank-refresh": 2})
    model, (train, _) = task.build().train(), task.read_site(clinic)
    encoded = []
    model.backbone.register_forward_hook(lambda _, inputs, maps: encoded.append(len(inputs[0])))

    learner = task.learner(model, train)
    for step in range(3):
        with autocast(CPU, "bfloat16"):
            forward = learner.forward(batch_of(task, train.samples[:2]), step)
        learner.after_step(step)

    assert encoded == [3, 2, 2, 3, 2]
    forward.losses["report"].backward()
    assert model.embedding.linear.weight.grad.any()


def test_a_pair_is_the_nearest_normal_but_never_the_image_itself(make_captioning):
    task = make_captioning({"normals": "pair", **PRODUCT})
    model = task.build()
    greys = [torch.full((3, 32, 32), grey, dtype=torch.uint8) for grey in (0, 100, 130, 30)]
    task.use_normals(model, greys[:3])
    bank = model.site_bank
    assert torch.equal(bank.draw(greys), bank.descriptions[[1, 2, 1, 0]])


def test_a_sites_bank_serves_prediction_but_not_scores(overfitted):
    task, model, samples = overfitted
    model, images, seen = copy.deepcopy(model), task.images.load(samples), []
    model.contrast.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[1][0]))

    task.use_normals(model, images[:1])
    list(task.predict(model, images))
    task.evaluate(model, samples)

    torch.testing.assert_close(seen[0], task.features(model, images[:1]))
    assert torch.equal(seen[1], model.contrast.stand_in)


def test_a_bank_that_cannot_be_used_is_refused(make_captioning):
    for settings, cause in (({}, "at least one"), ({"normals": "none"}, "without normal images")):
        task = make_captioning(settings)
        with pytest.raises(UserError, match=cause):
            task.use_normals(task.build(), [])


def test_a_site_without_normals_trains_on_the_stand_in_and_says_so(
    make_captioning, clinic, tmp_path
):
    folder = clinic.train.path.parent
    rows = [f"{folder}/{n}.png,no,Normal chest radiograph.{' Again.' * 9 * n}" for n in range(4)]
    (tmp_path / "all.csv").write_text("\n".join(["image,normal,report", *rows]))
    task, site = make_captioning(), SiloData.parse({"train": "all.csv"}, folder=tmp_path)

    train, val = task.read_site(site)

    assert (train.counts["images"], val.counts["images"]) == (3, 1)
    assert train.counts["normal"] == val.counts["normal"] == 0
    reader, part = SiloReader(task), {"name": "site-1", "sites": 1}
    for kind in ({}, {"part": part}, {"part": part}, {"pooled-with": [site.dump()]}):
        notes = " ".join(reader.silo("a", SiloData.parse(site.dump() | kind)).train.notes)
        assert notes.count("no normal images") == notes.count("longer than model.max-tokens") == 1
    assert gradients(task, site)[0].contrast.stand_in.grad.any()


@pytest.mark.parametrize("weight", [1.0, 5.0])
def test_the_loss_smooths_labels_skips_padding_and_weighs_findings(make_captioning, clinic, weight):
    settings = {"normals": "none", "live-statistics": False}
    training = {"label-smoothing": 0.1, "augment": 0.0, "finding-weight": weight}
    task = make_captioning(settings, training)
    model, (train, _) = task.build(), task.read_site(clinic)
    too_long = "No nodule. Small effusion. " * 20
    samples = [train.samples[0], replace(train.samples[1], report=too_long)]
    weights = torch.tensor([1] * 5 + [1, 1, 1, weight, weight, weight] * 2 + [1] * 4)
    tokenizer, terms = task.tokenizer, []
    for sample in samples:
        ids = torch.tensor([tokenizer.start, *tokenizer.encode(sample.report), tokenizer.stop][:17])
        scores = model(model.pixels(task.images.load([sample])), ids[None, :-1])[0].log_softmax(1)
        wanted = torch.full_like(scores, 0.1 / (tokenizer.size - 1)).scatter(1, ids[1:, None], 0.9)
        terms.append(-(wanted * scores).sum(1))

    forward = task.learner(model, train).forward(batch_of(task, samples), 0)

    torch.testing.assert_close(forward.losses["report"], torch.cat(terms) @ weights / weights.sum())


def test_a_site_is_told_which_settings_need_english(make_captioning, clinic):
    task = make_captioning(training={"finding-weight": 5.0})
    train, _ = task.read_site(clinic)
    assert task.training_notes(train) == []
    train.samples = [replace(sample, report="Kein Erguss.") for sample in train.samples]
    (note,) = task.training_notes(train)
    assert note.endswith("set model.finding-loss to 0 and training.finding-weight to 1")


def test_the_finding_loss_teaches_what_the_reports_state(overfitted):
    task, model, samples = overfitted
    logits = model.findings(model.encode(model.pixels(task.images.load(samples))))
    found = [
        [name for name, logit in zip(FINDINGS, row, strict=True) if logit > 0] for row in logits
    ]
    assert found == [[], ["effusion"], ["effusion"], ["cardiomegaly"]]


def test_distillation_moves_only_the_student_and_is_zero_for_a_copy(overfitted):
    task, trained, samples = overfitted
    teacher, student, images = copy.deepcopy(trained), task.build(), task.images.load(samples)
    teacher.zero_grad()

    assert task.distillation_loss(teacher, [trained, trained], images).abs() < 1e-5
    with autocast(CPU, "bfloat16"):
        loss = task.distillation_loss(student.train(), [teacher], images)
    loss.backward()

    assert loss > 1
    assert student.training
    assert all(p.grad is not None for p in student.decoder.parameters())
    assert student.embedding.linear.weight.grad.any()
    assert all(p.grad is None for p in teacher.parameters())


def test_only_the_initial_model_reads_the_weights_file(make_captioning, tmp_path):
    weights, path = timm.create_model("test_resnet").state_dict(), tmp_path / "chest.safetensors"
    weights["bn1.bias"] += 7
    safetensors.torch.save_file(weights, path)
    task = make_captioning({"weights": str(path)})

    assert task.build(initial=True).backbone.body.bn1.bias.mean() == 7
    path.unlink()
    assert task.build().backbone.body.bn1.bias.mean() == 0


def test_a_coordinator_can_name_a_corpus_or_a_tokenizer(tmp_path):
    def tokenizer_of(**model):
        spec = TaskSpec(task="captioning", model=model)
        assets = Captioning(spec).make_assets()
        (tmp_path / TOKENIZER).write_text(assets[TOKENIZER], encoding="utf-8")
        return Captioning(spec.model_copy(update={"assets": assets})).tokenizer

    (tmp_path / "public.txt").write_text("Derrame pleural derecho.\n" * 50)
    trained = tokenizer_of(corpus=str(tmp_path / "public.txt"))
    named = tokenizer_of(tokenizer=str(tmp_path / TOKENIZER))

    text = "Derrame pleural derecho."
    assert named.encode(text) == trained.encode(text)
    assert len(trained.encode(text)) < len(tokenizer_of().encode(text))
