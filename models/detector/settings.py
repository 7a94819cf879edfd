"""The detector's `[model]` and `[training]`. The defaults are the preset `small`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, StrictBool, model_validator

from fedsilo_core.settings import Count, NonNegative, Positive, Settings, Share, UserPath, Whole
from models.training import Decay, Momentum, Optimizer, TrainingSettings


class DetectorSettings(Settings):
    backbone: str = "convnext_pico.d1_in1k"
    pretrained: StrictBool = True
    weights: UserPath | None = None
    """A local file with the backbone's weights, instead of a download."""
    frozen_stride: Whole = 8
    """The backbone is frozen up to its map of this stride."""
    live_statistics: StrictBool = False
    """Whether BatchNorm layers update their statistics."""
    strides: Annotated[tuple[Count, ...], Field(min_length=1)] = (8, 16)
    pyramid_width: Whole = 96
    """The channels of the feature pyramid; 0 uses a single backbone map as it is."""
    anchor_sizes: tuple[tuple[Positive, ...], ...] = ((12, 20, 32, 48), (64, 96, 144, 216))
    """√area in pixels: a list for each stride."""
    anchor_ratios: Annotated[tuple[Positive, ...], Field(min_length=1)] = (0.5, 1, 2)
    """Height over width."""
    adapt_anchors: StrictBool = False
    head_width: Count = 256
    quick_heads: StrictBool = True
    """Norm layers, and a start that expects background: they learn in hundreds of steps."""
    region_weights: tuple[Positive, Positive] = (3.0, 1.5)
    """Of a region's centre and size offsets. Variances end at 1, so these must suit the errors."""
    short_side: Count = 480
    long_side: Count = 1024
    candidates: tuple[Count, Count] = (600, 1200)
    """Anchors that enter NMS, in training and in prediction."""
    proposals: tuple[Count, Count] = (150, 300)
    """Proposals that leave it."""
    nms_iou: tuple[Share, Share] = (0.45, 0.45)
    """The overlap from which a detection is a duplicate: the teacher's, and in prediction."""
    detections: Count = 100
    min_probability: Share = 0.05

    def scale(self, *sides: int) -> float:
        """By how much an image with these sides is resized."""
        return min(self.short_side / min(sides), self.long_side / max(sides))

    @model_validator(mode="after")
    def _levels_agree(self) -> Self:
        if list(self.strides) != sorted(set(self.strides)):
            raise ValueError("`strides` must rise")
        lengths = {len(sizes) for sizes in self.anchor_sizes}
        if len(self.anchor_sizes) != len(self.strides) or len(lengths) > 1 or 0 in lengths:
            raise ValueError("`anchor-sizes` needs a list for each of `strides`, all equally long")
        if len(self.strides) > 1 and not self.pyramid_width:
            raise ValueError("several `strides` need a `pyramid-width` above 0")
        return self


class DetectorTraining(TrainingSettings):
    optimizer: Optimizer = "muon"
    learning_rate: Positive = 1.4e-3
    momentum: Momentum = 0.8
    """Low, because the optimiser starts afresh in each short round."""
    warm_up: Share = 0.02
    decay: Decay = "late"
    backbone_rate: Positive = 0.5
    anchors_sampled: Count = 256
    regions_sampled: Count = 64
    balanced_sampling: StrictBool = True
    """Whether each class, and each of its objects, has the same chance among the positives."""
    anchor_iou: tuple[Share, Share] = (0.3, 0.5)
    """Anchors are negative below the first IoU, and positive from the second."""
    source_views: Literal["strong", "weak", "both"] = "strong"
    zoom: tuple[Positive, Positive] = (0.6, 1.1)
    """The least and the greatest scale of a training view."""
    window: tuple[Whole, Whole] = (448, 256)
    """The least width and height to which a training view is cut; 0 for the image's own."""
    colours: Share = 0.5
    """The strength of a labelled view's colour changes; 1 is the published one."""
    target_colours: Share = 1.0
    blur: Share = 0.0
    solarise: Share = 0.0
    restyle: Share = 0.7
    """With any adaptation: the probability that a labelled image borrows a target's colours."""
    burn_in: Share = 0.5
    """The share of the schedule that is trained without the teacher."""
    teacher_span: Positive = 0.25
    """The EMA's time constant, as a share of the schedule."""
    target_weight: NonNegative = 1.0
    target_mask: Share = 0.5
    """The share of the student's target view that is hidden."""
    target_background: StrictBool = True
    """Whether what the teacher does not detect is background, and what it doubts is ignored."""
    class_temperature: Positive = 0.5
    box_temperature: Positive = 0.5
    entropy_exponent: NonNegative = 0.5
    """λ of the entropy focal weights; 0 switches them off."""
    pseudo_threshold: Share = 0.7
    """Unbiased Teacher: the probability above which a detection becomes a label."""
    focal_exponent: NonNegative = 1.5
    """Unbiased Teacher: γ of the regions' focal loss."""

    @model_validator(mode="after")
    def _ranges_rise(self) -> Self:
        for name, (low, high) in {"zoom": self.zoom, "anchor-iou": self.anchor_iou}.items():
            if low > high:
                raise ValueError(f"`{name}` must give its lower bound first")
        return self

    @property
    def ema_update(self) -> float:
        """1 − α: the student's share in each update of the teacher."""
        return 1 / max(self.steps(self.teacher_span), 1)


_PUBLISHED_VIEWS = {
    "window": [0, 0],
    "colours": 1.0,
    "blur": 0.5,
    "restyle": 0.0,
    "target-mask": 0.0,
}
PRESETS: dict[str, dict[str, Any]] = {
    "tiny": {
        "rounds": 10,
        "local-steps": 50,
        "batch-size": 4,
        "model": {
            "backbone": "test_resnet",
            "pretrained": False,
            "frozen-stride": 0,
            "live-statistics": True,
            "strides": [8, 16],
            "pyramid-width": 48,
            "anchor-sizes": [[16, 24], [36, 56]],
            "head-width": 128,
            "short-side": 96,
            "long-side": 160,
            "candidates": [300, 150],
            "proposals": [60, 30],
            "detections": 20,
            "nms-iou": [0.5, 0.4],
        },
        "training": {
            **_PUBLISHED_VIEWS,
            "optimizer": "adamw",
            "learning-rate": 3e-3,
            "decay": "cosine",
            "momentum": 0.9,
            "warm-up": 0.05,
            "backbone-rate": 1.0,
            "anchors-sampled": 64,
            "regions-sampled": 32,
            "zoom": [0.8, 1],
        },
    },
    "small": {"rounds": 8, "local-steps": 50, "batch-size": 2},
    "paper": {
        "rounds": 3,
        "local-steps": 3000,
        "batch-size": 16,
        "report": {"local-models": True},
        "model": {
            "backbone": "vgg16.tv_in1k",
            "frozen-stride": 2,
            "strides": [16],
            "pyramid-width": 0,
            "anchor-sizes": [[128, 256, 512]],
            "head-width": 1024,
            "quick-heads": False,
            "region-weights": [10, 5],
            "short-side": 600,
            "long-side": 1333,
            "candidates": [12000, 6000],
            "proposals": [2000, 1000],
            "nms-iou": [0.5, 0.5],
        },
        "training": {
            **_PUBLISHED_VIEWS,
            "optimizer": "sgd",
            "learning-rate": 0.016,
            "momentum": 0.9,
            "backbone-rate": 1.0,
            "decay": "none",
            # The published 400 and 4,000 of 30,000 steps; α = 0.9996 at 3 × 3,000 steps.
            "warm-up": 400 / 30_000,
            "burn-in": 4000 / 30_000,
            "teacher-span": 2500 / 9000,
            "regions-sampled": 512,
            "balanced-sampling": False,
            "anchor-iou": [0.3, 0.7],
            "target-background": False,
            "source-views": "both",
            "zoom": [0.5, 1],
            "solarise": 0.2,
        },
    },
}
