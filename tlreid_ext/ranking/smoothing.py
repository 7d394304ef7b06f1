"""Averaging features over neighbor lists: the graph convolution of `gcr` and `bar-plus`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .inputs import allocate_matrix

BLOCK_ROWS = 4096


def normalize_in_place(features: Tensor) -> Tensor:
    return F.normalize(features, dim=1, out=features)


def sum_neighbors(features: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    """Return the sums (n, D) of the rows `index` (n, k) of `features`, times `weights` (n, k). Padding has weight 0."""
    return F.embedding_bag(index.clamp(min=0), features, per_sample_weights=weights.contiguous(), mode="sum")


def sum_columns(index: Tensor, weights: Tensor) -> Tensor:
    """Return the total weight (N,) with which the lists `index` (N, k) name each point."""
    return weights.new_zeros(len(index)).index_add_(0, index.clamp(min=0).flatten(), weights.flatten())


def divide_by_degrees(index: Tensor, weights: Tensor) -> Tensor:
    """Divide each of `weights` (N, k) by the square roots of its row's sum and of its column's sum."""
    return weights * (weights.sum(1, keepdim=True) * sum_columns(index, weights)[index.clamp(min=0)]).rsqrt_()


def smooth_features(features: Tensor, index: Tensor, weights: Tensor) -> Tensor:
    """Return the unit vectors of `sum_neighbors` for all N points, as a new tensor."""
    result = allocate_matrix((len(features), features.shape[1]), features.device)
    for block, *lists in zip(*(part.split(BLOCK_ROWS) for part in (result, index, weights)), strict=True):
        F.normalize(sum_neighbors(features, *lists), dim=1, out=block)
    return result


def group_rows(codes: Tensor) -> tuple[Tensor, ...]:
    """Return the ascending indices of the rows with each code, for `codes` (N,) from 0."""
    return torch.argsort(codes, stable=True).split(codes.bincount().tolist())
