"""The captioner's `[model]` and `[training]`, and its presets. The defaults are `small`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from fedsilo_core.settings import Count, NonNegative, Positive, Settings, Share, UserPath
from models.training import Optimizer, TrainingSettings


class CaptionerSettings(Settings):
    backbone: str = "densenet121.tv_in1k"
    pretrained: bool = True
    weights: UserPath | None = None
    """A file of the backbone's weights, instead of the download."""
    trained_blocks: Literal["all", "last", "none"] = "last"
    live_statistics: bool = False
    """Whether BatchNorm's statistics follow the training batches."""
    image_size: Count = 256
    stride: Count = 32
    """The side of an image token, in pixels."""
    positions: bool = True
    """Whether image tokens get a learned position code."""

    normals: Literal["none", "one", "pair", "random", "contrastive"] = "contrastive"
    """Which normal images an image is compared with."""
    normal_count: Count = 30
    """How many `contrastive` draws."""
    difference: Literal["attention", "bilinear", "product"] = "attention"
    order: Literal["embed-first", "compare-first"] = "embed-first"
    concat: bool = True
    """Whether the decoder reads the plain tokens beside the compared ones."""
    backprop_normals: bool = False
    finding_loss: NonNegative = 0.0
    """The weight of a second loss, by which image tokens learn the report's findings directly."""

    decoder: Literal["x-linear", "plain"] = "x-linear"
    width: Count = 256
    heads: Count = 4
    layers: Count = 2
    dropout: Share = 0.1
    """The rate where the paper has 0.5. Its 0.3 and 0.1 scale with it."""
    embedding_dropout: bool = True
    attention_dropout: Share = 0.0
    """Inside the attention's score, where it costs the most time."""

    tokenizer: UserPath | None = None
    corpus: UserPath | None = None
    """Public text to train a tokenizer on."""
    vocabulary_size: Count = 4000
    """The most tokens that are learned from `corpus`."""
    max_tokens: Count = 160
    beams: Count = 2
    length_penalty: NonNegative = 1.0
    """Beams rank by log-probability / length^penalty."""

    @property
    def grid(self) -> int:
        """Image tokens along each side."""
        return self.image_size // self.stride

    @property
    def draws(self) -> int:
        """Normal images for each image."""
        return self.normal_count if self.normals == "contrastive" else 1

    @property
    def block_dropout(self) -> float:
        return 0.6 * self.dropout

    @property
    def word_dropout(self) -> float:
        return 0.2 * self.dropout

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.image_size % self.stride:
            raise ValueError(f"image-size must be a multiple of the stride, {self.stride}")
        if self.width % (2 * self.heads):
            raise ValueError(f"width must be a multiple of twice the heads, {2 * self.heads}")
        if self.difference == "product" and self.normals == "contrastive":
            raise ValueError("a product takes one image: set normals to one, pair or random")
        if self.backprop_normals and self.difference != "product":
            raise ValueError("backprop-normals needs difference = 'product'")
        if self.tokenizer and self.corpus:
            raise ValueError("name a tokenizer or a corpus, not both")
        return self


class CaptionerTraining(TrainingSettings):
    optimizer: Optimizer = "muon"
    learning_rate: Positive = 5e-4
    clip_norm: NonNegative = 1.0
    backbone_rate: Positive = 0.1
    """Weight decay acts on the backbone alone."""
    label_smoothing: Share = 0.1
    finding_weight: Positive = 1.0
    """In the report loss, of a sentence that states a finding against one that does not."""
    augment: Share = 0.5
    """The strength of random changes of framing and tone."""
    stand_in_share: Annotated[Share, Field(gt=0)] = 0.5
    """The share of images that are compared with the stand-in, and so train it. Scores use it."""
    bank_size: Count = 256
    """The most normal images in a site's bank."""
    bank_refresh: Count = 200
    """Steps after which the bank is encoded again."""


PRESETS: dict[str, dict[str, Any]] = {
    "tiny": {
        "rounds": 10,
        "local-steps": 70,
        "batch-size": 16,
        "model": {
            "backbone": "test_resnet",
            "pretrained": False,
            "trained-blocks": "all",
            "live-statistics": True,
            "image-size": 96,
            "stride": 16,
            "normal-count": 8,
            "finding-loss": 4.0,
            "width": 64,
            "layers": 1,
            "dropout": 0.0,
            "max-tokens": 80,
        },
        "training": {
            "optimizer": "adamw",
            "learning-rate": 4e-3,
            "backbone-rate": 1.0,
            "label-smoothing": 0.0,
            "bank-size": 32,
            "bank-refresh": 35,
        },
    },
    "small": {"rounds": 20, "local-steps": 100, "batch-size": 8},
    "paper": {
        "rounds": 100,
        "local-steps": 250,
        "batch-size": 4,
        "model": {
            "trained-blocks": "all",
            "image-size": 448,
            "positions": False,
            "width": 512,
            "heads": 8,
            "layers": 6,
            "dropout": 0.5,
            "attention-dropout": 0.1,
            "max-tokens": 256,
            "length-penalty": 0.0,
        },
        "training": {
            "optimizer": "radam",
            "learning-rate": 4.4e-4,
            "warm-up": 0.4,
            "decay": "inverse-sqrt",
            "clip-norm": 0.0,
            "clip-value": 0.1,
        },
    },
}
