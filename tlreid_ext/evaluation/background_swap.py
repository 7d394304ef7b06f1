"""The background stress test, which scores images whose backgrounds are swapped."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from ..data.images import read_image, resize_image
from ..masks.background import inpaint_backgrounds
from ..masks.store import MaskStore, is_empty

_BLOCK_SIZE = 32  # the images that a reader thread takes at once
_CACHED_BLOCKS = 16  # two for each reader thread
_MAX_BATCH_PIXELS = 1 << 17  # larger batches do not fit in a CPU's cache


def shuffle_paths(paths: Sequence[Path], seed: int = 0) -> list[Path]:
    return [paths[index] for index in np.random.default_rng(seed).permutation(len(paths)).tolist()]


def create_swapping_reader(paths: Sequence[Path], masks: MaskStore) -> Callable[[Path], Image.Image]:
    """Return a reader that gives each image the background of the next one in `paths`, unless its mask is empty.

    Called in the order of `paths`, it decodes each file about once and inpaints in batches.
    """
    indices, cycle = {path: index for index, path in enumerate(paths)}, [*paths, *paths[:1]]

    @lru_cache(_CACHED_BLOCKS)
    def swap_block(block_index: int) -> list[Image.Image]:
        return _swap_backgrounds(cycle[block_index * _BLOCK_SIZE : (block_index + 1) * _BLOCK_SIZE + 1], masks)

    def read_swapped_image(path: Path) -> Image.Image:
        block_index, offset = divmod(indices[path], _BLOCK_SIZE)
        return swap_block(block_index)[offset]

    return read_swapped_image


def _swap_backgrounds(paths: Sequence[Path], masks: MaskStore) -> list[Image.Image]:
    """Return each image but the last on the background of the next. Images of one size share a batch."""
    images = [read_image(path) for path in paths]
    foregrounds = [masks.read(path, image.size) for path, image in zip(paths, images, strict=True)]
    mattes = [Image.fromarray(foreground * np.uint8(255)) for foreground in foregrounds]
    results, indices_by_size = images[:-1], defaultdict(list)
    for index, foreground in enumerate(foregrounds[:-1]):
        if not is_empty(foreground):
            indices_by_size[foreground.shape].append(index)
    for size, indices in indices_by_size.items():
        batch_size = max(1, _MAX_BATCH_PIXELS // (size[0] * size[1]))
        for start in range(0, len(indices), batch_size):
            batch = indices[start : start + batch_size]
            donors, donor_masks = (
                torch.from_numpy(np.stack([resize_image(source[index + 1], size) for index in batch])) / 255
                for source in (images, mattes)
            )
            backgrounds = inpaint_backgrounds(donors.permute(0, 3, 1, 2), donor_masks[:, None])
            pixels = backgrounds.mul_(255).round_().byte().permute(0, 2, 3, 1).contiguous().numpy()
            for index, background in zip(batch, pixels, strict=True):
                results[index] = Image.composite(images[index], Image.fromarray(background), mattes[index])
    return results
