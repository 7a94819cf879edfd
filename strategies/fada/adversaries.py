"""The small networks that align and disentangle a site's features. They never leave the site.

Each has critics, which take a step of their own on detached features before the model faces them.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

WIDTH = 128
_LEARNING_RATE = 1e-3
_BETAS = (0.5, 0.999)  # with more momentum, the players circle each other
_LARGEST_STATISTIC = 5.0  # unbounded, the information estimate diverges on a small batch


class Alignment(nn.Module):
    """The domain identifier DI. Both domains' features are pushed towards "source"."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.identifier = _mlp(features, 1)
        self._critics = _optimizer(self.identifier)

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        """−ln DI(source) − ln DI(target), as a mean over [N, D] and [M, D]."""
        source, target = _standardised(source), _standardised(target)
        _descend(self._critics, self.identifier_loss(source.detach(), target.detach()))
        return _surprise(self.identifier(source)) + _surprise(self.identifier(target))

    def identifier_loss(self, source: Tensor, target: Tensor) -> Tensor:
        """−ln DI(source) − ln(1 − DI(target))."""
        return _surprise(self.identifier(source)) + _surprise(-self.identifier(target))


class Disentanglement(nn.Module):
    """Splits features into an invariant part, which holds the class, and a specific part."""

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.disentangler = _mlp(features, 2 * WIDTH)
        self.classifier = nn.Linear(WIDTH, classes)
        self.reconstructor = _mlp(2 * WIDTH, features)
        self.class_identifier = _mlp(WIDTH, classes)
        self.estimator = _mlp(2 * WIDTH, 1)
        self._critics = _optimizer(self.class_identifier, self.estimator)
        self._players = _optimizer(self.disentangler, self.classifier, self.reconstructor)

    def forward(self, features: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Of [N, D] and [N]. The last two terms train the disentangler, and not the model."""
        features = _standardised(features)
        invariant, specific = self.disentangler(features).chunk(2, 1)
        parts = self.disentangler(features.detach())
        order = torch.randperm(len(features))
        identified = functional.cross_entropy(self.class_identifier(specific.detach()), labels)
        _descend(self._critics, identified - self.information(parts.detach(), order))
        guesses = self.class_identifier(specific).log_softmax(1)
        return {
            "class": functional.cross_entropy(self.classifier(invariant), labels),
            "confusion": -guesses.mean() - math.log(guesses.shape[1]),  # 0 if they are uniform
            "information": self.information(parts, order).clamp(min=0),
            "reconstruction": functional.mse_loss(self.reconstructor(parts), features.detach()),
        }

    def information(self, parts: Tensor, order: Tensor) -> Tensor:
        """mean T(invariant, specific) − ln mean exp T(invariant, specific[order])."""
        invariant, specific = parts.chunk(2, 1)
        joint, apart = (
            _LARGEST_STATISTIC * (self.estimator(pairs) / _LARGEST_STATISTIC).tanh()
            for pairs in (parts, torch.cat([invariant, specific[order]], 1))
        )
        estimate: Tensor = joint.mean() - apart.logsumexp((0, 1)) + math.log(len(parts))
        return estimate

    def step(self) -> None:
        """After the model's backward pass, which also reached the networks on its side."""
        self._players.step()
        self._players.zero_grad()


def _mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, WIDTH), nn.LeakyReLU(0.2), nn.Linear(WIDTH, outputs))


def _optimizer(*networks: nn.Module) -> torch.optim.Optimizer:
    """Apart from the model's, whose rate would not suit and whose clipping they would disturb."""
    parameters = nn.ModuleList(networks).parameters()
    return torch.optim.Adam(parameters, _LEARNING_RATE, _BETAS, foreach=True)


def _descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()  # also drops what the model's last backward pass left here
    loss.backward()
    optimizer.step()


def _standardised(features: Tensor) -> Tensor:
    """So that the model cannot fool a critic by the scale of its features."""
    return functional.layer_norm(features.float(), features.shape[1:])


def _surprise(logits: Tensor) -> Tensor:
    return -functional.logsigmoid(logits).mean()
