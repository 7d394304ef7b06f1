"""Activation maps (Fig. 7)."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from matplotlib import colormaps
from PIL import Image

from ..data.images import read_image, resize_image
from ..embedding.embedder import EmbeddingPipeline
from ..embedding.trained_model import TrainedModel
from .blocks import Legend, Section, Strip, Tile
from .image_grid import TILE_SIZE, draw_grid, join_panels
from .provenance import format_model_name
from .records import RecordPresenter


def has_feature_maps(model: TrainedModel) -> bool:
    return hasattr(model.network, "featuremaps")


def build_activation_section(
    models: Sequence[TrainedModel], paths_by_title: Mapping[str, Sequence[Path]], presenter: RecordPresenter
) -> Section:
    paths = list(chain.from_iterable(paths_by_title.values()))
    rows = _draw_activation_rows(models, paths)
    images = dict(zip(paths, map(join_panels, zip(*rows, strict=True)), strict=True))
    strips = [
        Strip([Tile(images[path], presenter.format_path(path)) for path in group], title, panel_count=len(rows))
        for title, group in paths_by_title.items()
    ]
    names = [f"{format_model_name(model)} ({model.fingerprint[:8]})" for model in models]
    legend = Legend({"left to right": ", ".join(["the image", *names]), "scale": "weak to strong, within each map"})
    text = "The energy of the last feature maps shows where the model responds. It should lie on the person."
    return Section("Activation maps", text, [legend, *strips], figures={"activation-maps": partial(draw_grid, rows)})


def _draw_activation_rows(models: Sequence[TrainedModel], paths: Sequence[Path]) -> list[list[Image.Image]]:
    """Return a row of images, then a row per model with the energy of its last feature maps overlaid."""
    images = [read_image(path) for path in paths]
    rows = [images]
    for model in models:
        batch = torch.from_numpy(np.stack([resize_image(image, model.preprocessing.size) for image in images]))
        device = next(model.network.parameters()).device
        inputs = EmbeddingPipeline(model).normalize(batch.permute(0, 3, 1, 2) / 255).to(device)
        with torch.no_grad():
            energy = model.network.eval().featuremaps(inputs).square().sum(1).cpu().numpy()  # type: ignore[operator]
        rows.append([_overlay_heatmap(image, energy_map) for image, energy_map in zip(images, energy, strict=True)])
    return rows


def _overlay_heatmap(image: Image.Image, energy: np.ndarray) -> Image.Image:
    smooth = np.asarray(Image.fromarray(energy).resize(TILE_SIZE, Image.Resampling.BICUBIC))
    heatmap = colormaps["inferno"]((smooth - smooth.min()) / (np.ptp(smooth) + 1e-12), bytes=True)
    return Image.blend(image.resize(TILE_SIZE), Image.fromarray(heatmap[..., :3]), 0.6)
