"""Fitting a compact DeepLabV3+ to crops and their masks."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.images import Pixels, list_images
from ..errors import UserError
from ..model.checkpoint import serialize_segmenter_metadata
from ..utils.device import (
    Device,
    create_autocast,
    preserve_random_state,
    resolve_device,
    resolve_dtype,
    reuse_freed_memory,
    seed_generators,
)
from ..utils.files import PathLike
from ..utils.outputs import SEGMENTER, check_output
from ..utils.progress import track_progress
from ..utils.serialization import StateDict, is_finite_state, write_checkpoint
from . import deeplab
from .decoded_dataset import decode_dataset
from .store import MIN_FOREGROUND, MaskStore, compute_iou

SIZE = (128, 64)
_BATCH_SIZE = 32
_MIN_IMAGES = 8
_MAX_FOREGROUND = 0.98


def fit_segmenter(
    images: PathLike,
    masks: PathLike,
    out: PathLike,
    *,
    steps: int = 4000,
    seed: int = 0,
    device: Device = None,
    paths: Sequence[Path] | None = None,
) -> float:
    """Train from scratch and write the segmenter to `out`. Return its mean IoU on a 5% validation split.

    `paths` replaces the listing of `images`.
    """
    check_output(out, SEGMENTER)
    device = resolve_device(device)
    paths = list_images(images) if paths is None else list(dict.fromkeys(paths))
    if len(paths) < _MIN_IMAGES or steps < 1:
        raise UserError(f"fitting needs {_MIN_IMAGES} images and 1 step at least, got {len(paths)} and {steps}")
    store = MaskStore.locate(masks, paths)
    store.check(paths)
    data = decode_dataset(paths, SIZE, store, fill_empty=False)
    # Empty masks are segmentation failures and full ones have no boundary, so the IoU with either is uninformative.
    foreground_fractions = np.array([np.mean(sample[..., 3] > 127) for sample in data])
    usable = np.flatnonzero((foreground_fractions >= MIN_FOREGROUND) & (foreground_fractions <= _MAX_FOREGROUND))
    if len(usable) < max(_MIN_IMAGES, len(paths) / 2):
        raise UserError(
            f"only {len(usable):,} of {len(paths):,} masks in {masks} have both foreground and background, and fitting "
            f"needs half of them and at least {_MIN_IMAGES}; give masks that outline the person"
        )
    rng = np.random.default_rng(seed)
    validation_indices, train_indices = np.split(rng.permutation(usable), [min(1000, math.ceil(len(usable) / 20))])
    with preserve_random_state():
        seed_generators(seed)
        order = np.concatenate(
            [rng.permutation(train_indices) for _ in range(math.ceil(steps * _BATCH_SIZE / len(train_indices)))]
        )
        state, predicted = _train_network(
            data, order[: steps * _BATCH_SIZE].reshape(steps, _BATCH_SIZE), validation_indices, device
        )
    if not is_finite_state(state):
        raise UserError("fitting diverged, so nothing was written; try another --seed")
    write_checkpoint(Path(out), serialize_segmenter_metadata(SIZE) | {"state_dict": state})
    targets = data[validation_indices, ..., 3] > 127
    return float(np.mean(list(map(compute_iou, predicted, targets))))


@torch.enable_grad()
def _train_network(
    data: Pixels, batches: np.ndarray, validation_indices: np.ndarray, device: torch.device
) -> tuple[StateDict, np.ndarray]:
    """Train on `batches` (steps, B) of indices into `data`. Return the weights, and the masks of the validation set."""
    reuse_freed_memory()
    network = deeplab.build_compact_model().to(device, torch.float32, memory_format=torch.channels_last)  # type: ignore[call-overload]
    dtype = resolve_dtype("auto", device)
    scaler = torch.GradScaler(device.type, enabled=dtype == torch.float16)

    def load_batch(indices: np.ndarray) -> Tensor:
        return torch.from_numpy(data[indices]).to(device).permute(0, 3, 1, 2).float()

    def compute_margins(images: Tensor) -> Tensor:
        """Return the person logit minus the background logit, shape (B, 1, H, W)."""
        with create_autocast(device, dtype):
            logits = network(images.contiguous(memory_format=torch.channels_last))
        return F.interpolate(logits.float().diff(dim=1).contiguous(), SIZE, mode="bilinear")

    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=len(batches) + 20, pct_start=0.1)
    for indices in track_progress(batches, "fitting"):
        batch = _augment_batch(load_batch(indices))
        images = batch[:, :3] * batch.new_empty(_BATCH_SIZE, 3, 1, 1).uniform_(0.85, 1.15)
        scaler.scale(F.binary_cross_entropy_with_logits(compute_margins(images), batch[:, 3:] / 255)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        schedule.step()

    state = {key: value.cpu() for key, value in network.eval().segmentor.state_dict().items()}
    with torch.no_grad():
        predicted = (
            torch.cat([compute_margins(part[:, :3]) > 0 for part in load_batch(validation_indices).split(_BATCH_SIZE)])[
                :, 0
            ]
            .cpu()
            .numpy()
        )
    return state, predicted


def _augment_batch(batch: Tensor) -> Tensor:
    """Flip every second sample, and scale and translate each by up to 10%, since bounding boxes vary."""
    jitter = batch.new_empty(len(batch), 2, 3).uniform_(-0.1, 0.1)
    affine = torch.eye(2, 3, dtype=batch.dtype, device=batch.device) + jitter
    affine[:, 0, 1] = affine[:, 1, 0] = 0
    affine[::2, 0] *= -1
    grid = F.affine_grid(affine, list(batch.shape), align_corners=False)
    return F.grid_sample(batch, grid, padding_mode="border", align_corners=False)
