"""The paper's losses (eq. 7-11). B is the batch, D the embedding and C the number of identities.

All are computed in float32, whatever the precision of their input.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import UserError, make_unknown_name_error

Labels = Tensor | np.ndarray | Sequence[int]


def _convert_labels(labels: Labels, device: torch.device) -> Tensor:
    if not isinstance(labels, Tensor):
        try:
            labels = torch.tensor(np.asarray(labels).tolist(), dtype=torch.int64)
        except (TypeError, ValueError, RuntimeError) as error:
            raise UserError("labels must be integers, in a tensor, an array or a list") from error
    return labels.to(device)


def _compute_pair_similarities(features: Tensor, labels: Labels) -> tuple[Tensor, Tensor, Tensor]:
    """Return cosine similarities and the masks of positive and negative pairs, each (B, B), without self-pairs."""
    labels = _convert_labels(labels, features.device)
    if features.ndim != 2 or labels.shape != features.shape[:1]:
        raise UserError(
            f"expected features (B, D) and labels (B,), got {tuple(features.shape)} and {tuple(labels.shape)}"
        )
    with torch.autocast(features.device.type, enabled=False):
        # The floor on the norm keeps the gradient of an all-zero feature within float16's range.
        normalized = F.normalize(features.float(), dim=1, eps=1e-2 if features.dtype == torch.float16 else 1e-6)
        similarity = normalized @ normalized.T
    same_label = labels[:, None] == labels[None, :]
    diagonal = torch.eye(len(labels), dtype=torch.bool, device=same_label.device)
    return similarity, same_label & ~diagonal, ~same_label


def _compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of `values[mask]`, or zero if it is empty, without a host sync."""
    return torch.where(mask, values, 0).sum() / mask.sum().clamp(min=1)


class CircleLoss(nn.Module):
    """Eq. 7-8: circle loss (Sun et al., CVPR 2020) on the pairs of a batch.

    The mean is over the anchors that have both a positive and a negative. The paper gives neither `margin` nor
    `gamma`; the defaults are those of layumi's baseline, whose recipe it follows.

    Args:
        margin: The relaxation margin m. Positives are optimized towards 1 + m and negatives towards -m.
        gamma: The scale of the logits.

    Example:
        >>> import torch
        >>> from tlreid_ext import CircleLoss
        >>> loss = CircleLoss()(torch.randn(4, 8), [0, 0, 1, 1])
    """

    def __init__(self, margin: float = 0.25, gamma: float = 32) -> None:
        super().__init__()
        self.margin, self.gamma = margin, gamma

    def extra_repr(self) -> str:
        return f"margin={self.margin}, gamma={self.gamma:g}"

    def forward(self, features: Tensor, labels: Labels) -> Tensor:
        """Return the scalar loss of `features` (B, D) and `labels` (B,)."""
        similarity, positive, negative = _compute_pair_similarities(features, labels)
        detached = similarity.detach()  # eq. 8's weights stay outside the gradient
        positive_logits = -self.gamma * (1 + self.margin - detached).relu() * (similarity - 1 + self.margin)
        negative_logits = self.gamma * (detached + self.margin).relu() * (similarity - self.margin)
        masked_logit = -1e30  # finite, so that an anchor with no pair has a zero gradient and not NaN
        exponent = torch.where(positive, positive_logits, masked_logit).logsumexp(1)
        exponent = exponent + torch.where(negative, negative_logits, masked_logit).logsumexp(1)
        return _compute_masked_mean(F.softplus(exponent), positive.any(1) & negative.any(1))


class ContrastiveLoss(nn.Module):
    """Table 3's baseline: the mean of 1 - s over positive pairs, plus that of s - margin over negative pairs above it.

    Args:
        margin: The cosine similarity s below which a negative pair has no loss.

    Example:
        >>> import torch
        >>> from tlreid_ext import ContrastiveLoss
        >>> ContrastiveLoss()(torch.eye(2), [0, 0]).item()
        1.0
    """

    def __init__(self, margin: float = 0.3) -> None:
        super().__init__()
        self.margin = margin

    def forward(self, features: Tensor, labels: Labels) -> Tensor:
        """Return the scalar loss of `features` (B, D) and `labels` (B,)."""
        similarity, positive, negative = _compute_pair_similarities(features, labels)
        excess = similarity - self.margin
        return _compute_masked_mean(1 - similarity, positive) + _compute_masked_mean(excess, negative & (excess > 0))


class InstanceLoss(nn.Module):
    """Eq. 9-10: cross-entropy over identities, on the logits of the model's bias-free classifier.

    Args:
        label_smoothing: The probability mass that is spread uniformly over all identities.
        class_margin: If nonzero, the logits must be cosines. The margin is subtracted from the target's, and all are
            scaled by 30 (CosFace, Wang et al., CVPR 2018). The paper has no such margin.

    Example:
        >>> import torch
        >>> from tlreid_ext import InstanceLoss
        >>> round(InstanceLoss()(torch.zeros(2, 2), [0, 1]).item(), 3)
        0.693
    """

    def __init__(self, label_smoothing: float = 0.0, class_margin: float = 0.0) -> None:
        super().__init__()
        self.label_smoothing, self.class_margin = label_smoothing, class_margin

    def extra_repr(self) -> str:
        return f"label_smoothing={self.label_smoothing}, class_margin={self.class_margin}"

    def forward(self, logits: Tensor, labels: Labels) -> Tensor:
        """Return the scalar loss of `logits` (B, C) and `labels` (B,)."""
        logits, labels = logits.float(), _convert_labels(labels, logits.device).long()
        if self.class_margin:
            logits = 30 * logits.scatter(1, labels[:, None], logits.gather(1, labels[:, None]) - self.class_margin)
        return F.cross_entropy(logits, labels, label_smoothing=self.label_smoothing)


LOSSES = ("circle_instance", "contrastive_instance", "contrastive_circle", "circle", "instance")


class TwoFoldLoss(nn.Module):
    """Eq. 11: (1 - instance_weight) * circle + instance_weight * instance.

    Args:
        instance_weight: The weight of the second term, in [0, 1].
        margin: See `CircleLoss`.
        gamma: See `CircleLoss`.
        label_smoothing: See `InstanceLoss`.
        class_margin: See `InstanceLoss`.
        name: The terms, for the paper's ablations: "circle_instance", "contrastive_instance", "contrastive_circle",
            "circle" or "instance".

    Raises:
        UserError: If `name` is unknown, or `instance_weight` is outside [0, 1].

    Example:
        >>> import torch
        >>> from tlreid_ext import TwoFoldLoss
        >>> logits, features = torch.randn(4, 2), torch.randn(4, 8)
        >>> loss = TwoFoldLoss()(logits, features, [0, 0, 1, 1])
    """

    def __init__(
        self,
        instance_weight: float = 0.5,
        margin: float = 0.25,
        gamma: float = 32,
        label_smoothing: float = 0.0,
        class_margin: float = 0.0,
        *,
        name: str = "circle_instance",
    ) -> None:
        super().__init__()
        if name not in LOSSES:
            raise make_unknown_name_error("loss", name, LOSSES)
        if not 0 <= instance_weight <= 1:
            raise UserError(f"instance_weight must be between 0 and 1, got {instance_weight}")
        terms = name.split("_")
        term_weights = [1.0] if len(terms) == 1 else [1 - instance_weight, instance_weight]
        self.weights = dict(zip(terms, term_weights, strict=True))
        self.circle = CircleLoss(margin, gamma)
        self.contrastive = ContrastiveLoss()
        self.instance = InstanceLoss(label_smoothing, class_margin)

    @property
    def needs_pairs(self) -> bool:
        return any(weight > 0 for name, weight in self.weights.items() if name != "instance")

    def compute_terms(self, logits: Tensor, features: Tensor, labels: Labels) -> dict[str, Tensor]:
        """Return each term by name, and their weighted sum as "loss"."""
        terms = {name: getattr(self, name)(logits if name == "instance" else features, labels) for name in self.weights}
        return {"loss": sum(self.weights[name] * term for name, term in terms.items()), **terms}

    def forward(self, logits: Tensor, features: Tensor, labels: Labels) -> Tensor:
        """Return the scalar loss of `logits` (B, C), `features` (B, D) and `labels` (B,)."""
        return self.compute_terms(logits, features, labels)["loss"]
