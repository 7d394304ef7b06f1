"""The section on masks (Fig. 5), which shows the empty and the odd ones first."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from ..data.images import decode_image, read_all_images
from ..masks.foreground import extract_foreground
from ..masks.store import MIN_FOREGROUND, MaskStore
from .blocks import Fact, Legend, Section, Strip, Tile
from .image_grid import draw_mask_grid, draw_mask_panels, join_panels, sample_evenly
from .records import RecordPresenter

_SHAPE_SIZE = (8, 16)  # width, height
_MAX_FOREGROUND = 0.9
_MAX_DEVIATIONS = 3
_TILES_PER_PROBLEM, _SAMPLE_TILES = 12, 8


def _read_shape(mask_path: Path) -> np.ndarray:
    """Return the foreground fraction of each cell of a coarse grid. `MaskStore.check` has accepted the file."""
    mask = Image.fromarray(np.asarray(extract_foreground(decode_image(mask_path)), np.float32))
    return np.asarray(mask.resize(_SHAPE_SIZE, Image.Resampling.BOX)).ravel()


def build_mask_section(store: MaskStore, paths: Sequence[Path], presenter: RecordPresenter) -> Section:
    shapes = np.stack(list(read_all_images([*map(store.get_mask_path, paths)], _read_shape)))
    fractions, differences = shapes.mean(1), np.abs(shapes - np.median(shapes, axis=0)).mean(1)
    is_empty, is_full = fractions < MIN_FOREGROUND, fractions > _MAX_FOREGROUND
    lower, median, upper = np.percentile(differences, [25, 50, 75])
    is_odd = (differences > median + _MAX_DEVIATIONS * max(upper - lower, 0.02)) & ~is_empty & ~is_full
    order = np.argsort(-differences, kind="stable")
    by_fraction = np.argsort(fractions, kind="stable")
    problems = {
        "empty": (by_fraction[is_empty[by_fraction]], f"under {MIN_FOREGROUND:.0%} foreground; used whole"),
        "odd": (order[is_odd[order]], "far from the median mask"),
        "full": (order[is_full[order]], f"over {_MAX_FOREGROUND:.0%} foreground"),
    }

    def build_tile(row: int, warning: str = "") -> Tile:
        image, facts = join_panels(draw_mask_panels(store, paths[row])), [Fact("foreground", f"{fractions[row]:.0%}")]
        return Tile(image, presenter.format_path(paths[row]), facts=facts, warning=warning)

    strips = []
    for name, (rows, description) in problems.items():
        tiles = [build_tile(row, f"{name} mask") for row in rows[:_TILES_PER_PROBLEM]]
        text = f"{len(rows):,} of {len(paths):,}, {description}" + f"; the first {len(tiles)}" * (
            len(tiles) < len(rows)
        )
        strips += [Strip(tiles, name, text, panel_count=3)] if tiles else []
    if others := sample_evenly(order[~(is_empty | is_full | is_odd)[order]].tolist(), _SAMPLE_TILES):
        text = "a sample, from the least to the most typical"
        strips.append(Strip([*map(build_tile, others)], "others" if strips else "masks", text, panel_count=3))
    legend = Legend({"left": "the image", "middle": "its mask, with the person in white", "right": "the masked image"})
    text = "Empty and odd masks come first." if len(strips) > bool(others) else "No mask is empty or odd."
    return Section("Masks", text, [legend, *strips], figures={"masks": partial(draw_mask_grid, store, paths)})
