"""DeXTr's training step and beam search, ours beside the plain formulas in float32.

python benchmarks/captioner_step.py [--device cpu] [--cpu-time]

Weights and images are random. The baseline is `captioner_formulas.py`, on the same weights.

Step: ours includes its share of encoding the bank of normals, which the baseline has no need of.
Search: both start from the encoder's output, in float32, and are made to write the same number of
tokens. `paper` without a cache would take many minutes on a CPU, so that baseline is estimated:
its middle step is timed, on a CPU for two images only, and multiplied up. A step's cost is convex
in the length and in the batch, so the estimate errs in the baseline's favour.
"""

import argparse
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional as F

from benchmarks.captioner_formulas import PlainCaptioner
from benchmarks.timing import Row, Timer, print_rows
from data.reports import ReportSample
from fedsilo_core.hardware import Precision, autocast, choose_device
from models.captioner.learner import CaptionerLearner
from models.captioner.network import Captioner, inference
from models.captioner.normals import NormalBank
from models.captioner.plain import PlainState
from models.captioner.search import BeamSearch
from models.captioner.settings import PRESETS
from models.captioner.task import TOKENIZER, Captioning
from models.captioner.text.tokenizer import default_tokenizer
from models.task import Batch, TaskSpec

# In the Indiana University collection a report has 49 tokens on average, and the longest of
# four has 79.
TRAINED_TOKENS, USUAL_TOKENS = 80, 50
SEARCHED_IMAGES = 16


def build(preset: str, device: torch.device) -> tuple[Captioning, Captioner]:
    torch.manual_seed(0)
    tables = {name: PRESETS[preset].get(name, {}) for name in ("model", "training")}
    task = Captioning(
        TaskSpec(task="captioning", assets={TOKENIZER: default_tokenizer()}, **tables)
    )
    return task, task.build().to(device)


def random_images(task: Captioning, count: int) -> list[Tensor]:
    size = task.settings.image_size
    return list(torch.randint(256, (count, 3, size, size), dtype=torch.uint8))


def step_rows(preset: str, timer: Timer) -> Iterator[Row]:
    task, model = build(preset, timer.device)
    training, tokenizer, plain = task.training, task.tokenizer, PlainCaptioner(model)
    size, steps = PRESETS[preset]["batch-size"], PRESETS[preset]["local-steps"]
    images, normals = random_images(task, size), random_images(task, task.settings.normal_count)
    report = " ".join(["clear"] * (TRAINED_TOKENS - 2)) + "."
    batch = Batch([ReportSample(Path(), "", report, False)] * size, images)
    ids = [tokenizer.start, *tokenizer.encode(report), tokenizer.stop]
    ids = torch.tensor([ids] * size, device=timer.device)
    optimizer = training.make_optimizer(task.parameter_groups(model.train()))

    def update(loss: Tensor) -> None:
        loss.backward()
        training.take_step(optimizer, 1.0)

    def our_step() -> None:
        with autocast(timer.device, training.precision):
            losses = learner.forward(batch, 0).losses
        update(sum(losses.values()))

    def plain_step() -> None:
        with torch.no_grad():
            described = plain.encode(model.pixels(normals)).mean(1)[None]
        logits = plain(model.pixels(images), ids[:, :-1], described)
        update(F.cross_entropy(logits.mT, ids[:, 1:], label_smoothing=training.label_smoothing))

    timer.peak_gib()
    with autocast(timer.device, training.precision):
        bank = NormalBank(model, normals[:16])
        an_image = timer(bank.refresh) / len(bank.images)
    learner = CaptionerLearner(model, tokenizer, training, bank)
    # A full bank is encoded as a round starts, and again every `bank-refresh` steps.
    encoded_a_step = training.bank_size * math.ceil(steps / training.bank_refresh) / steps
    ours, our_peak = timer(our_step, 2, 3) + an_image * encoded_a_step, timer.peak_gib()
    baseline, their_peak = timer(plain_step, 1), timer.peak_gib()
    name = f"DeXTr step, `{preset}`, batch {size}, {ids.shape[1] - 1} tokens"
    yield Row(name, ours, baseline)
    if timer.device.type == "cuda":
        yield Row(f"{name}: peak GiB", our_peak, their_peak)


def search_row(preset: str, timer: Timer, length: int | None, *, whole: bool) -> Row:
    """No `length` is the preset's limit. Unless `whole`, only the baseline's middle step runs."""
    task, model = build(preset, timer.device)
    settings, tokenizer, plain = task.settings, task.tokenizer, PlainCaptioner(model)
    length = length or settings.max_tokens
    search = BeamSearch(tokenizer, settings.beams, length, settings.length_penalty)
    shape = (SEARCHED_IMAGES, 1 + 2 * settings.grid**2, settings.width)
    memory = torch.randn(shape, device=timer.device)
    sampled = memory[:2] if memory.is_cpu else memory

    def ours() -> None:
        state = model.decoder.start(memory[:, :1], memory[:, 1:])
        assert search.run(model.decoder, state, len(memory), timer.device).shape[1] == length

    def uncached() -> None:
        search.run(plain.next_logits, PlainState(memory), len(memory), timer.device)

    def middle_step() -> None:
        shape = (len(sampled) * settings.beams, (length + 1) // 2)
        ids = torch.randint(tokenizer.size, shape, device=timer.device)
        plain.next_logits(ids, PlainState(sampled))

    with inference(model):
        model.decoder.output[-1].bias[[tokenizer.stop, *tokenizer.sentence_ends]] = -1e4
        seconds = timer(ours)
        if whole:
            baseline = timer(uncached)
        else:
            baseline = timer(middle_step, 1) * length * len(memory) / len(sampled)
    name = f"Beam search, `{preset}`, {len(memory)} reports of {length} tokens"
    return Row(name if whole else f"{name} (baseline estimated)", seconds, baseline)


def estimated_gib(precision: Precision) -> float:
    """A `paper` step at its longest reports, from what one image's pass saves on the CPU.

    Weights, gradients, RAdam's two moments and its update count too; a GPU's workspaces do not.
    """
    device = torch.device("cpu")
    task, model = build("paper", device)
    weights = {p.untyped_storage().data_ptr(): p.nbytes for p in model.parameters()}
    saved = {}

    def count(tensor: Tensor) -> Tensor:
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            saved[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    ids = torch.zeros(1, task.settings.max_tokens, dtype=torch.long)
    with saved_tensors_hooks(count, lambda tensor: tensor), autocast(device, precision):
        model.train()(model.pixels(random_images(task, 1)), ids).float().log_softmax(-1)
    batch = PRESETS["paper"]["batch-size"]
    return (5 * sum(weights.values()) + batch * sum(saved.values())) / 2**30


def measure(
    device: torch.device | None = None, clock: Callable[[], float] = time.perf_counter
) -> list[Row]:
    timer = Timer(device or choose_device(), clock)
    on_gpu = timer.device.type == "cuda"
    return [
        *step_rows("paper", timer),
        search_row("small", timer, USUAL_TOKENS, whole=True),
        search_row("paper", timer, USUAL_TOKENS, whole=on_gpu),
        search_row("paper", timer, None, whole=False),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread of a busy machine")
    options = parser.parse_args()
    device = choose_device(options.device)
    print(f"{device}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    print_rows(measure(device, time.process_time if options.cpu_time else time.perf_counter))
    half, full = estimated_gib("bfloat16"), estimated_gib("float32")
    print(f"\n`paper` needs an estimated {half:.1f} GiB in bfloat16 and {full:.1f} GiB in float32.")


if __name__ == "__main__":
    main()
