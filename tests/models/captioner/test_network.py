import tomllib
from pathlib import Path

import pytest
import torch

from benchmarks.captioner_formulas import PlainCaptioner
from fedsilo_core.errors import UserError
from models.captioner import network
from models.captioner.contrast import ContrastiveAttention
from models.captioner.network import Captioner
from models.captioner.plain import PlainState
from models.captioner.search import BeamSearch
from models.captioner.settings import PRESETS, CaptionerSettings, CaptionerTraining
from models.captioner.xtransformer import XTransformer

PUBLISHED_VOCABULARY = 1807
EXAMPLES = sorted((Path(__file__).parents[3] / "examples" / "captioning").glob("*.toml"))


def paper(**changes):
    return CaptionerSettings.parse(PRESETS["paper"]["model"] | changes)


def size(module):
    """Without the stand-in bank, which the published model does not have."""
    return sum(p.numel() for name, p in module.named_parameters() if "stand_in" not in name)


def test_paper_has_the_published_parameter_counts():
    model = Captioner(paper(), PUBLISHED_VOCABULARY)
    transformer = model.decoder
    assert size(transformer.encoder.layers[0].attention) == 1_058_945
    assert size(transformer.encoder.layers[0]) == 3_685_505
    assert size(transformer.layers[0]) == 4_746_498
    assert size(transformer.layers[-1]) == 2_119_938
    assert size(transformer.encoder) == 23_949_574
    assert size(transformer) == 55_854_625
    assert size(model.backbone) == 6_953_856
    assert size(model.embedding) == 525_824
    assert size(model.contrast) == 4_203_008
    assert size(model) == 67_537_313
    with torch.device("meta"):
        assert size(ContrastiveAttention(paper(difference="bilinear"), 512)) == 9_722_375
        assert size(XTransformer(paper(width=768), PUBLISHED_VOCABULARY)) == 124_140_961


@pytest.mark.parametrize("decoder", ["x-linear", "plain"])
def test_later_words_never_change_earlier_logits(make_captioning, decoder):
    model = make_captioning({"decoder": decoder}).build().eval()
    pixels, ids = 255 * torch.rand(2, 3, 32, 32), torch.randint(200, (2, 9))
    changed = torch.cat([ids[:, :5], ids[:, 5:] + 1], dim=1)

    before, after = model(pixels, ids), model(pixels, changed)

    assert torch.equal(before[:, :5], after[:, :5])
    assert not torch.allclose(before[:, 5], after[:, 5])


@pytest.mark.parametrize("decoder", ["x-linear", "plain"])
def test_cached_and_full_decoding_agree_when_beams_swap_and_images_leave(make_captioning, decoder):
    model = make_captioning({"decoder": decoder}).build().eval()
    tokens, ids = torch.randn(3, 4, 32), torch.randint(200, (9, 7))
    rows = torch.tensor([2, 0, 0, 7, 8, 6])  # three beams an image

    state = model.read(tokens)
    model.decoder(ids[:, :3], state)
    state.keep(torch.tensor([0, 2]))
    state.reorder(rows)
    cached = torch.cat([model.decoder(ids[:6, [t]], state) for t in range(3, 7)], dim=1)
    whole = torch.cat([ids[rows, :3], ids[:6, 3:]], dim=1)
    full = model.decoder(whole, model.read(tokens[rows // 3]))

    torch.testing.assert_close(cached, full[:, 3:])


def test_logits_and_gradients_are_those_of_the_plain_formulas(make_captioning):
    model = make_captioning({"finding-loss": 0.0}).build().eval()
    inputs = 255 * torch.rand(2, 3, 32, 32), torch.randint(200, (2, 9)), torch.randn(2, 5, 32)
    wanted = [inputs[0].requires_grad_(), *(p for p in model.parameters() if p.requires_grad)]

    fast, plain = model(*inputs), PlainCaptioner(model)(*inputs)

    torch.testing.assert_close(fast, plain)
    gradients = (
        torch.autograd.grad(logits.square().mean(), wanted, materialize_grads=True)
        for logits in (fast, plain)
    )
    torch.testing.assert_close(*gradients)


def test_a_search_finds_the_same_words_with_and_without_the_cache(make_captioning):
    task = make_captioning()
    model, search = task.build().eval(), BeamSearch(task.tokenizer, 2, 8)
    plain, tokens, normals = PlainCaptioner(model), torch.randn(3, 4, 32), torch.randn(3, 5, 32)

    cached = search.run(model.decoder, model.read(tokens, normals), 3, tokens.device)
    state = PlainState(plain.memory(tokens, normals))

    assert torch.equal(cached, search.run(plain.next_logits, state, 3, tokens.device))


def test_images_encoded_in_turn_give_the_same_tokens(make_captioning, monkeypatch):
    monkeypatch.setattr(network, "CPU_PIXELS_AT_ONCE", 2 * 32**2)
    model = make_captioning().build().eval()
    images = list(torch.randint(256, (5, 3, 32, 32), dtype=torch.uint8))

    parts = list(model.encode_in_turn(images))

    assert [len(part) for part in parts] == [2, 2, 1]
    torch.testing.assert_close(torch.cat(parts), model.encode(model.pixels(images)))


@pytest.mark.parametrize(("blocks", "trained"), [("all", "1234"), ("last", "4"), ("none", "")])
def test_which_blocks_train(make_captioning, blocks, trained):
    body = make_captioning({"trained-blocks": blocks, "stride": 32}).build().backbone.body
    moving = [n for n in "1234" if next(body[f"layer{n}"].parameters()).requires_grad]
    assert "".join(moving) == trained


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_each_example_builds(path):
    experiment = tomllib.loads(path.read_text())
    model = paper(**experiment["model"])
    # The published depth and backbones cost seconds each, and other tests cover them.
    quick = model.model_copy(update={"layers": 1, "backbone": "test_resnet"})

    logits = Captioner(quick, 10)(torch.zeros(1, 3, *[model.image_size] * 2), torch.tensor([[1]]))

    assert experiment["preset"] == "paper"
    assert logits.shape == (1, 1, 10)


def test_the_examples_name_real_backbones_and_all_differ():
    import timm

    models = [paper(**tomllib.loads(path.read_text())["model"]) for path in EXAMPLES]
    assert len(set(models)) == len(models) > 2
    assert {model.backbone for model in models} <= set(timm.list_pretrained())


@pytest.mark.parametrize("preset", PRESETS)
def test_presets_are_valid(preset):
    model = CaptionerSettings.parse(PRESETS[preset].get("model", {}))
    CaptionerTraining.parse(PRESETS[preset].get("training", {}))
    assert model.pretrained == (preset != "tiny")


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"image-size": 100}, "multiple of the stride"),
        ({"width": 100}, "multiple of twice the heads"),
        ({"difference": "product"}, "one, pair or random"),
        ({"backprop-normals": True}, "needs difference"),
        ({"tokenizer": "a", "corpus": "b"}, "not both"),
    ],
)
def test_settings_that_do_not_fit_together_are_refused(values, cause):
    with pytest.raises(UserError, match=cause):
        CaptionerSettings.parse(values, "model")
