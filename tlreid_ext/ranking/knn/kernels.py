"""Sorting and filtering. On a CPU they call NumPy, whose SIMD versions are three to six times as fast as torch's."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def sort_values(values: Tensor, *, in_place: bool = False) -> Tensor:
    """Sort along the last dimension. `in_place` allows `values` to be overwritten."""
    if not values.is_cpu:
        return values.sort().values
    values = values if in_place else values.clone(memory_format=torch.contiguous_format)
    values.numpy().sort()
    return values


def find_nonzero(mask: Tensor) -> Tensor:
    """Return the flat indices at which the boolean `mask` is True."""
    return torch.from_numpy(np.flatnonzero(mask.numpy())) if mask.is_cpu else mask.flatten().nonzero()[:, 0]


def find_passing_cells(tile: Tensor, limits: Sequence[Tensor], largest: bool) -> Tensor:
    """Return the flat indices at which `tile` (R, C) is at least, or at most, any of `limits` (R, 1) or (1, C)."""
    passes = operator.ge if largest else operator.le
    values, first, *others = (tensor.numpy() if tensor.is_cpu else tensor for tensor in (tile, *limits))
    mask: Any = passes(values, first)
    for other in others:
        mask |= passes(values, other)
    return find_nonzero(torch.from_numpy(mask) if tile.is_cpu else mask)


def allocate_counters(shape: tuple[int, int], device: torch.device) -> Tensor:
    """Return int32 zeros. On a CPU, NumPy's huge pages make the first write to a large array much faster."""
    if device.type == "cpu":
        return torch.from_numpy(np.zeros(shape, np.int32))
    return torch.zeros(shape, dtype=torch.int32, device=device)


def pack_pairs(high: Tensor, low: Tensor) -> Tensor:
    """Return int64 keys that sort by `high`, then by `low`. Both fit in int32, and `low` is not negative."""
    return torch.add(low.long(), high.long(), alpha=1 << 32)


def unpack_pairs(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Invert `pack_pairs`, giving two int32 tensors."""
    return (keys >> 32).int(), keys.int()
