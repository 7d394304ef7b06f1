"""Validation and conversion of the arguments of re-ranking and scoring."""

import warnings
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import UserError
from .knn.settings import SearchSettings

MAX_K = 500
Array = Any  # a NumPy array, a tensor or nested lists


@dataclass
class RerankInputs:
    """The validated arguments of `rerank`. In each tensor, the Q queries precede the G gallery images."""

    views: list[Tensor]  # unit features (Q + G, D), and those of the masked images if the method uses them
    cameras: Tensor | None  # codes (Q + G,), if the method uses them and there are several cameras
    shape: tuple[int, int]
    k1: int | None
    k2: int | None
    jaccard_weight: float
    fused_original: bool
    device: torch.device
    search: SearchSettings
    ridge: float | None = None
    deviation_count: float | None = None

    def __post_init__(self) -> None:
        self.search = replace(self.search, query_count=self.shape[0])

    @property
    def max_entries(self) -> int:
        return self.search.max_entries


def convert_to_matrix(name: str, values: Array) -> Tensor:
    """Return a 2-D float tensor. It may share the caller's memory, and must not be modified."""
    if not isinstance(values, Tensor):
        try:
            values = np.asarray(values)
            if values.dtype == object and values.ndim == 1:  # a pandas column of vectors
                values = np.stack(values.tolist())
            if values.dtype.kind != "f" or not values.dtype.isnative:
                values = values.astype(np.float64)
        except (ValueError, TypeError) as error:
            raise UserError(f"{name} must be a matrix of numbers") from error
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            values = torch.from_numpy(values.copy() if min(values.strides, default=0) < 0 else values)
    if values.ndim != 2 or 0 in values.shape:
        raise UserError(f"{name} must be a matrix with at least one row and column, got shape {tuple(values.shape)}")
    return values.detach() if values.is_floating_point() else values.double()


def stack_normalized(device: torch.device, **parts: Array) -> Tensor:
    """Return the named feature matrices stacked and L2-normalized, as a new float32 tensor (N, D)."""
    matrices = {name: convert_to_matrix(name, values) for name, values in parts.items()}
    widths = {name: matrix.shape[1] for name, matrix in matrices.items()}
    if len(set(widths.values())) > 1:
        raise UserError(f"feature widths differ ({widths}); embed all images with one model")
    counts = [len(matrix) for matrix in matrices.values()]
    result = allocate_matrix((sum(counts), max(widths.values())), device)
    for (name, matrix), target in zip(matrices.items(), result.split(counts), strict=True):
        for start in range(0, len(matrix), 4096):
            block = matrix[start : start + 4096].to(device)
            block = block if block.dtype == torch.float64 else block.float()
            norms = block.norm(dim=1, keepdim=True)
            if not ((norms > 1e-12) & (norms < 1e12)).all():
                block, norms = _rescale_rows(name, block, start)
            torch.div(block, norms, out=target[start : start + 4096])
    return result


def _rescale_rows(name: str, block: Tensor, start: int) -> tuple[Tensor, Tensor]:
    """Return rescaled rows and their norms, for rows whose squares would overflow or underflow."""
    max_magnitude = block.abs().amax(1, keepdim=True)
    if not max_magnitude.isfinite().all():
        row = start + int((~max_magnitude.isfinite()).nonzero()[0, 0])
        raise UserError(f"{name} holds NaN or infinite values, first in row {row}")
    block = block / torch.where(max_magnitude > 0, max_magnitude, 1)
    return block, block.norm(dim=1, keepdim=True).clamp(min=1)


def allocate_matrix(shape: tuple[int, int], device: torch.device) -> Tensor:
    """Return an uninitialized float32 tensor. On the CPU, NumPy's huge pages make the first write much faster."""
    if device.type == "cpu":
        return torch.from_numpy(np.empty(shape, np.float32))
    return torch.empty(shape, dtype=torch.float32, device=device)


def check_settings(k1: int | None, k2: int | None, weight: float, weight_name: str = "jaccard_weight") -> None:
    for name, k in (("k1", k1), ("k2", k2)):
        if k is not None and not (isinstance(k, Integral) and 1 <= k <= MAX_K):
            raise UserError(f"{name} must be a whole number from 1 to {MAX_K}, got {k!r}")
    if not 0 <= weight <= 1:
        raise UserError(f"{weight_name} must be between 0 and 1, got {weight!r}")
