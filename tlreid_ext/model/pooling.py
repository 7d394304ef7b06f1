"""Pooling by a learned foreground map."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_MIN_WEIGHT = 1e-3  # so that an image without foreground gets the plain mean


class ForegroundPooling(nn.Module):
    """Averages the last two stages of a Swin over the pixels that a linear head classifies as the person.

    The head reads the third stage, whose stride is 16. Training masks supervise it, so inference needs no segmenter.
    """

    def __init__(self, third_stage_width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(third_stage_width)
        self.head = nn.Linear(third_stage_width, 1)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, third_stage: Tensor, last_stage: Tensor) -> tuple[Tensor, Tensor]:
        """Return the pooled features (B, C + C') and the foreground logits (B, 1, h, w).

        Args:
            third_stage: Shape (B, h, w, C).
            last_stage: Shape (B, h, w, C'), or half of that height and width.
        """
        third_stage = self.norm(third_stage)
        logits = self.head(third_stage).permute(0, 3, 1, 2)
        weights = logits.sigmoid() + _MIN_WEIGHT
        is_halved = last_stage.shape[1] != third_stage.shape[1]
        last_weights = F.avg_pool2d(weights, 2, ceil_mode=True) if is_halved else weights
        pooled = _compute_weighted_mean(third_stage, weights), _compute_weighted_mean(last_stage, last_weights)
        return torch.cat(pooled, dim=1), logits


def _compute_weighted_mean(maps: Tensor, weights: Tensor) -> Tensor:
    """Return the mean (B, C) of `maps` (B, h, w, C) under `weights` (B, 1, h, w)."""
    weights = weights.flatten(2)
    return ((weights / weights.sum(2, keepdim=True)) @ maps.flatten(1, 2))[:, 0]


def compute_foreground_losses(logits: Tensor, masks: Tensor) -> Tensor:
    """Return each image's cross-entropy (B,) of `logits` (B, 1, h, w) against `masks` (B, 1, H, W) in [0, 1]."""
    targets = F.adaptive_avg_pool2d(masks, (logits.shape[2], logits.shape[3]))
    return F.binary_cross_entropy_with_logits(logits.float(), targets, reduction="none").mean((1, 2, 3))
