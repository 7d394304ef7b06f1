"""What the engine requires of a loss, and torchreid's losses in that form."""

import re
from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ..errors import UserError
from ..model.losses import InstanceLoss, TwoFoldLoss

type Losses = dict[str, Tensor]


class Criterion(Protocol):
    """A loss for `TwoFoldEngine`: any callable with this signature.

    If it is an `nn.Module`, its parameters are moved to the device, trained and stored in the checkpoints. Batches hold
    several images of each identity, unless it has an attribute `needs_pairs` that is False.

    Example:
        >>> import torch.nn.functional as F
        >>> def compute_loss(logits, features, labels):
        ...     return {"identity": F.cross_entropy(logits, labels), "norm": 1e-4 * features.square().mean()}
    """

    def __call__(self, logits: Tensor, features: Tensor, labels: Tensor, /) -> Tensor | Mapping[str, Tensor]:
        """Compute the loss of a batch.

        Args:
            logits: Shape (B, identities), float32.
            features: Shape (B, D), float32. None if the model returns logits alone.
            labels: Shape (B,), from 0.

        Returns:
            A scalar, or named scalars that are all logged. Their entry "loss" is minimized, or else their sum.
        """


class StockLoss(nn.Module):
    """The weighted sum of torchreid's "triplet" and "softmax" losses."""

    def __init__(self, weights: dict[str, float], instance: InstanceLoss, triplet_margin: float) -> None:
        super().__init__()
        self.weights = {name: weight for name, weight in weights.items() if weight > 0}
        if not self.weights:
            raise UserError("loss.triplet.weight_t and weight_x are both 0, so nothing would be trained")
        self.needs_pairs = "triplet" in self.weights
        self.instance, self.triplet_margin = instance, triplet_margin

    def forward(self, logits: Tensor, features: Tensor, labels: Tensor) -> Losses:
        terms = {
            name: self.instance(logits, labels) if name == "softmax" else self._compute_triplet_loss(features, labels)
            for name in self.weights
        }
        return {"loss": torch.stack([self.weights[name] * term for name, term in terms.items()]).sum(), **terms}

    def _compute_triplet_loss(self, features: Tensor, labels: Tensor) -> Tensor:
        """Equal to torchreid's batch-hard loss, which waits for the device twice for each image."""
        squared_norms, is_positive = features.square().sum(1), labels[:, None] == labels
        distances = (squared_norms[:, None] + squared_norms - 2 * features @ features.T).clamp(min=1e-12).sqrt()
        hardest_positive = torch.where(is_positive, distances, 0).amax(1)
        hardest_negative = torch.where(is_positive, torch.inf, distances).amin(1)
        return (hardest_positive - hardest_negative + self.triplet_margin).relu().mean()


def compute_losses(criterion: Criterion, logits: Tensor, features: Any, labels: Tensor) -> Losses:
    """Return the named terms of `criterion`, with the total under "loss"."""
    result = (criterion.compute_terms if type(criterion) is TwoFoldLoss else criterion)(logits, features, labels)
    losses = dict(result) if isinstance(result, Mapping) else {"loss": result}
    for name, value in losses.items():
        if not isinstance(value, Tensor) or value.numel() != 1:
            actual = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise UserError(f"criterion must return a scalar tensor or a dict of them, but {name!r} is of {actual}")
    if not losses:
        raise UserError("criterion returned an empty dict")
    losses = {name: value.reshape(()) for name, value in losses.items()}
    return losses if "loss" in losses else {"loss": torch.stack(list(losses.values())).sum(), **losses}


def needs_pairs(criterion: Criterion) -> bool:
    return getattr(criterion, "needs_pairs", True)


def uses_logits(criterion: Criterion) -> bool | None:
    """Return whether the classifier receives a gradient, or None for a user's criterion."""
    if not isinstance(criterion, TwoFoldLoss | StockLoss):
        return None
    return any(criterion.weights.get(name) for name in ("instance", "softmax"))


def uses_cosine_logits(criterion: Criterion) -> bool:
    parts = criterion.modules() if isinstance(criterion, nn.Module) else []
    return any(isinstance(part, InstanceLoss) and part.class_margin > 0 for part in parts)


def serialize_criterion(criterion: Criterion) -> list[Any]:
    """Return the description that checkpoints store, by which a run is matched with its own checkpoints."""
    if isinstance(criterion, StockLoss):
        triplet = "TripletLoss(\n    (ranking_loss): MarginRankingLoss()\n  )"
        return [criterion.weights, f"StockLoss(\n  (instance): {criterion.instance}\n  (triplet): {triplet}\n)"]
    weights = criterion.weights if isinstance(criterion, TwoFoldLoss) else None
    return [weights, re.sub(r" at 0x\w+", "", repr(criterion))]
