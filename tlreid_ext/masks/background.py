"""Removing and replacing backgrounds. Images are (B, 3, H, W) and masks (B, 1, H, W), both floats in [0, 1]."""

import torch
import torch.nn.functional as F
from torch import Tensor


def inpaint_backgrounds(images: Tensor, masks: Tensor) -> Tensor:
    """Return the images with each foreground inpainted from the surrounding background."""
    known = 1 - F.max_pool2d(masks, 5, stride=1, padding=2)  # dilated, to exclude foreground pixels at the boundary
    return _interpolate_push_pull(images * known, known)


def _interpolate_push_pull(weighted: Tensor, known: Tensor) -> Tensor:
    """Fill unknown pixels recursively from the same image at half the size."""
    if max(known.shape[-2:]) == 1:
        return weighted / known.clamp(min=1e-6)
    half_size = ((known.shape[-2] + 1) // 2, (known.shape[-1] + 1) // 2)
    coarse = _interpolate_push_pull(F.adaptive_avg_pool2d(weighted, half_size), F.adaptive_avg_pool2d(known, half_size))
    return weighted + (1 - known) * F.interpolate(coarse, size=known.shape[-2:], mode="bilinear")


def swap_background(images: Tensor, masks: Tensor, donors: Tensor, donor_masks: Tensor) -> Tensor:
    """Composite each foreground onto the inpainted background of its donor image."""
    return torch.lerp(inpaint_backgrounds(donors, donor_masks), images, masks)
