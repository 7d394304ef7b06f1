"""Grids of crops, drawn with Pillow."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from ..data.images import read_image
from ..masks.store import MaskStore, remove_background
from ..utils.outputs import CONTACT_SHEET_NAME
from .figures import save_figure

TILE_SIZE = (64, 128)  # width, height
_GAP = 4


def sample_evenly[T](items: Sequence[T], count: int) -> list[T]:
    """Return up to `count` evenly spaced items."""
    return [items[index] for index in np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)]


def draw_grid(rows: Sequence[Sequence[Image.Image]]) -> Image.Image:
    width, height = TILE_SIZE[0] + _GAP, TILE_SIZE[1] + _GAP
    grid = Image.new("RGB", (max(map(len, rows)) * width + _GAP, len(rows) * height + _GAP), "white")
    for y, row in enumerate(rows):
        for x, image in enumerate(row):
            grid.paste(image.resize(TILE_SIZE), (x * width + _GAP, y * height + _GAP))
    return grid


def join_panels(panels: Sequence[Image.Image]) -> Image.Image:
    """Return the crops side by side, each at `TILE_SIZE`."""
    return Image.fromarray(np.hstack([np.asarray(panel.convert("RGB").resize(TILE_SIZE)) for panel in panels]))


def draw_mask_panels(store: MaskStore, path: Path) -> list[Image.Image]:
    """Return an image, its mask and the masked image."""
    image = read_image(path)
    mask = store.read(path, image.size)
    return [image, Image.fromarray(mask * np.uint8(255)), remove_background(image, mask)]


def draw_mask_grid(store: MaskStore, paths: Sequence[Path]) -> Image.Image:
    """Draw rows of images, masks and masked images (Fig. 5)."""
    return draw_grid(list(zip(*(draw_mask_panels(store, path) for path in sample_evenly(paths, 16)), strict=True)))


def write_contact_sheet(store: MaskStore, paths: Sequence[Path]) -> Path:
    """Write the mask grid into the store, as a JPEG so that it is not read as a mask, and return its path."""
    target = store.directory / CONTACT_SHEET_NAME
    save_figure(target, draw_mask_grid(store, paths))
    return target
