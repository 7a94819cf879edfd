import pytest
import torch

from data.images import read_image
from fedsilo_core.errors import UserError
from models.captioner.evidence import _topic
from models.captioner.text.labeller import label
from models.explain.case import Case
from models.task import Batch


@pytest.fixture(scope="module")
def learnt(make_captioning, clinic):
    """A model that knows the clinic's six images by heart, and those images."""
    task = make_captioning({"layers": 1}, {"augment": 0.0})
    model, (train, _) = task.build(), task.read_site(clinic)
    learner, optimizer = task.learner(model, train), torch.optim.Adam(model.parameters(), 4e-3)
    batch = Batch(train.samples, task.images.load(train.samples))
    for step in range(90):
        optimizer.zero_grad()
        sum(learner.forward(batch, step).losses.values()).backward()
        optimizer.step()
    return task, model.eval(), [read_image(sample.path) for sample in train.samples]


def test_each_sentence_is_a_claim_about_its_finding(learnt):
    task, model, images = learnt
    case = Case(task, model, images[3], ["Pleural_thickening", "cardiomegaly"])
    claims = [own.claim for own in case.explanations]
    assert [(c.text, c.topic, c.said, c.present) for c in claims] == [
        ("The heart is enlarged.", "cardiomegaly", True, True),
        ("No nodule is seen.", "nodule", True, False),
        ("Pleural thickening", "pleural thickening", False, False),
    ]
    assert case.needless == ["cardiomegaly"]
    assert not Case(task, model, images[3], ["cardiomegaly"]).choose(3)
    reading = case.evidence.read(case.evidence.pixels(images[3]))
    assert [claim.score(reading).item() > 0 for claim in claims] == [True, True, False]
    assert all(claim.lead(reading) > 0 for claim in claims)
    with pytest.raises(UserError, match="did you mean 'nodule'"):
        Case(task, model, images[3], ["nodul"])


@pytest.mark.parametrize(("image", "induce"), [(1, []), (0, ["effusion"])])
def test_a_finding_is_removed_and_induced(learnt, image, induce):
    task, model, images = learnt
    case = Case(task, model, images[image], induce)
    [own] = chosen = case.choose(1)
    case.add_counterfactuals(chosen, 0)
    [again] = task.predict(model, [own.counterfactual.image])
    assert ("effusion" in label(case.prediction["report"])) == (not induce)
    assert ("effusion" in label(again["report"])) == bool(induce)


@pytest.mark.parametrize(
    ("sentence", "alternatives", "rest", "topic"),
    [
        ("The heart is normal.", ["No nodule.", "Enlarged heart."], "No nodule.", "cardiomegaly"),
        ("No left effusion.", [], "There is a right effusion.", ""),
        ("Normal chest radiograph.", ["No nodule."], "No nodule.", ""),
        ("Kein Pneumothorax nachweisbar.", [], "Herz nicht vergrößert.", ""),
    ],
)  # fmt: skip
def test_the_topic_of_a_sentence_that_states_no_finding(sentence, alternatives, rest, topic):
    assert _topic(sentence, alternatives, f"{sentence} {rest}") == topic


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"decoder": "plain", "normals": "pair", "difference": "product"},
        {"difference": "bilinear", "order": "compare-first", "concat": False},
    ],
)
def test_every_kind_of_captioner_has_attention_and_normals(make_captioning, learnt, settings):
    task, images = make_captioning(settings | {"max-tokens": 3}), learnt[2]
    model = task.build().eval()
    task.use_normals(model, images[:3])
    case = Case(task, model, images[3])
    [own], pixels = case.explanations, case.evidence.pixels(images[3])
    assert case.evidence.attention(own.claim).sum().item() == pytest.approx(1, abs=1e-4)
    assert own.attention.shape == (2, 2)
    assert own.normals.sum().item() == pytest.approx(1)
    assert own.normals.count_nonzero() == (1 if settings.get("normals") == "pair" else 3)

    place, sentence = own.claim.place, own.claim.written
    state = case.evidence.read(pixels)
    listed = own.claim.others[:5]
    scored = place.log_probabilities(state, [sentence, *(ids for _, ids in listed)])
    assert scored[1:].tolist() == pytest.approx([log for log, _ in listed], abs=1e-3)
    again = place.log_probabilities(state, [sentence])  # the reading is not used up
    assert again.item() == pytest.approx(scored[0].item(), abs=1e-3)


def test_the_backbone_runs_no_more_often_for_more_sentences(learnt):
    task, model, images = learnt
    passes = []
    with model.backbone.register_forward_hook(lambda *_: passes.append(1)):
        Case(task, model, images[3])
        few = len(passes)
        Case(task, model, images[3], ["edema", "fracture"])
    assert len(passes) == 2 * few
