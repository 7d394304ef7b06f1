"""Augmentation of whole batches on the training device. Images are (B, 3, H, W) floats in [0, 1].

A fourth channel, if present, is the person mask. It moves with the pixels, and is zero where they are covered.
Every random number comes from torch's generator for that device, and nothing here synchronizes with the host.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import make_unknown_name_error
from ..masks.background import swap_background


def _sample_uniform(images: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
    """Return one random number for each image, (B, 1, 1, 1)."""
    return images.new_empty(len(images), 1, 1, 1).uniform_(low, high)


def _sample_rectangles(images: Tensor, min_area: float, max_area: float) -> Tensor:
    """Return a mask (B, 1, H, W) with a rectangle in half of the images. Areas are fractions of the image's."""
    height, width = images.shape[-2:]
    area = _sample_uniform(images, min_area, max_area) * height * width
    aspect = _sample_uniform(images, -1.2, 1.2).exp()

    def sample_interval(length: Tensor, size: int) -> Tensor:
        length = length.clamp(max=size - 1)
        offset = torch.arange(size, device=images.device) - _sample_uniform(images) * (size - length)
        return (offset >= 0) & (offset < length)

    rows, columns = sample_interval((area * aspect).sqrt(), height).mT, sample_interval((area / aspect).sqrt(), width)
    return rows & columns & (_sample_uniform(images) < 0.5)


def _replace_colors(images: Tensor, colors: Tensor) -> Tensor:
    return torch.cat([colors, images[:, 3:]], dim=1)


def _cover_region(images: Tensor, region: Tensor, colors: Tensor) -> Tensor:
    """Replace the pixels in `region` (B, 1, H, W) by `colors` (B, 3, H, W), which are background."""
    return torch.where(region, F.pad(colors, [0, 0, 0, 0, 0, images.shape[1] - 3]), images)


def random_flip(images: Tensor) -> Tensor:
    return torch.where(_sample_uniform(images) < 0.5, images.flip(-1), images)


def random_crop(images: Tensor) -> Tensor:
    """Enlarge half of the images by 1/8 and crop them to their size, as torchreid does."""
    scale = torch.where(_sample_uniform(images) < 0.5, 1 / 1.125, 1.0)
    shift = torch.cat([_sample_uniform(images, -1, 1), _sample_uniform(images, -1, 1)], dim=2) * (1 - scale)
    affine = torch.cat([scale * torch.eye(2, device=images.device), shift], dim=3)[:, 0]
    grid = F.affine_grid(affine, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def pad_crop(images: Tensor) -> Tensor:
    """Shift by up to a 24th of the height each way, filling with black."""
    count, _, height, width = images.shape
    pad = max(1, round(height / 24))
    windows = F.pad(images, [pad] * 4).unfold(2, height, 1).unfold(3, width, 1)
    top, left = torch.randint(2 * pad + 1, (2, count), device=images.device)
    return windows[torch.arange(count, device=images.device), :, top, left]


def random_patch(images: Tensor) -> Tensor:
    """Cover a part with a part of another image."""
    others = images[torch.randperm(len(images), device=images.device), :3]
    return _cover_region(images, _sample_rectangles(images, 0.01, 0.5), others.roll(images.shape[2] // 2, 2))


def random_occlusion(images: Tensor) -> Tensor:
    """Cover a quarter to a half of 30% of the images, from the bottom or a side, with another image's left margin."""
    height, width = images.shape[-2:]
    margins = images[torch.randperm(len(images), device=images.device), :3, :, : max(1, width // 5)]
    occluders = F.interpolate(margins, (height, width), mode="bilinear").flip(2)
    rows = torch.linspace(0, 1, height, device=images.device)[:, None]
    columns = torch.linspace(0, 1, width, device=images.device)
    side = _sample_uniform(images)
    depth = torch.where(side < 0.6, 1 - rows, torch.where(side < 0.8, columns, 1 - columns))
    region = (depth < _sample_uniform(images, 0.25, 0.5)) & (_sample_uniform(images) < 0.3)
    return _cover_region(images, region, occluders)


def color_jitter(images: Tensor) -> Tensor:
    """Vary brightness by 0.2 and contrast by 0.15, as torchreid does."""
    colors = (images[:, :3] * _sample_uniform(images, 0.8, 1.2)).clamp(0, 1)
    colors = torch.lerp(colors.mean((1, 2, 3), keepdim=True), colors, _sample_uniform(images, 0.85, 1.15))
    return _replace_colors(images, colors.clamp(0, 1))


def camera_jitter(images: Tensor) -> Tensor:
    """Vary the exposure, white balance, gamma and saturation of half of the images, as another camera would."""
    colors = images[:, :3]
    gains = (colors.new_empty(len(images), 3, 1, 1).uniform_(-0.1, 0.1) + _sample_uniform(images, -0.3, 0.3)).exp()
    changed = (colors * gains).clamp(0, 1) ** _sample_uniform(images, -0.3, 0.3).exp()
    changed = torch.lerp(changed.mean(1, keepdim=True), changed, _sample_uniform(images, 0.7, 1.3)).clamp(0, 1)
    return _replace_colors(images, torch.where(_sample_uniform(images) < 0.5, changed, colors))


def random_erase(images: Tensor) -> Tensor:
    """Apply Zhong et al.'s random erasing, with the gray level 0.45."""
    return _cover_region(images, _sample_rectangles(images, 0.02, 0.4), torch.full_like(images[:, :3], 0.45))


# The functions have the names of the config values, and are applied in this order.
TRANSFORMS: dict[str, Callable[[Tensor], Tensor]] = {
    transform.__name__: transform
    for transform in (
        random_flip,
        random_crop,
        random_patch,
        random_occlusion,
        color_jitter,
        camera_jitter,
        pad_crop,
        random_erase,
    )
}


class Augmentation:
    """Removes and swaps the given fractions of the backgrounds, and then applies the named transforms."""

    def __init__(
        self, names: Sequence[str], size: tuple[int, int], remove_share: float = 0, swap_share: float = 0
    ) -> None:
        names = [name.lower() for name in names]
        for name in names:
            if name not in TRANSFORMS:
                raise make_unknown_name_error("transform", name, TRANSFORMS)
        self.transforms = [transform for name, transform in TRANSFORMS.items() if name in names]
        self.size, self.remove_share, self.swap_share = size, remove_share, swap_share

    @property
    def needs_masks(self) -> bool:
        return self.remove_share + self.swap_share > 0

    def __call__(self, batch: Tensor) -> Tensor:
        """Convert uint8 (B, h, w, 3), or (B, h, w, 4) with the mask last, to images (B, 3 or 4, H, W) of `size`."""
        images = batch.permute(0, 3, 1, 2).contiguous() / 255
        if self.needs_masks:
            images = _replace_colors(images, self._change_backgrounds(images[:, :3], images[:, 3:]))
        if images.shape[-2:] != self.size:
            images = F.interpolate(images, self.size, mode="bilinear")
        for transform in self.transforms:
            images = transform(images)
        return images

    def _change_backgrounds(self, images: Tensor, masks: Tensor) -> Tensor:
        samples = _sample_uniform(images)
        changed = torch.where(samples < self.remove_share, images * masks, images)
        if self.swap_share == 0:
            return changed
        donors = torch.randperm(len(images), device=images.device)
        return torch.where(
            samples >= 1 - self.swap_share, swap_background(images, masks, images[donors], masks[donors]), changed
        )
