"""The linear maps of bar-plus, which make the features of different cameras comparable.

docs/bar-plus.md has the equations. The functions change the features in place, block by block.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..utils.matmul import PackedLinear, compute_dot_products
from .knn.subspace import reduce_dimensions, sample_rows
from .smoothing import BLOCK_ROWS, group_rows, normalize_in_place

# A camera's mean and covariance are shrunk as if it had this many more samples of average cameras.
_MEAN_PRIOR_COUNT, _COVARIANCE_PRIOR_COUNT = 10, 50
_MIN_TESTED_SAMPLES = 6  # fewer may all show one person, whose mean is far from zero too
_REDUNDANCY_SAMPLE_SIZE, _MAX_REDUNDANCY = 1024, 8
_MIN_OWN_MAP_IMAGES, _MAX_OWN_MAPS = 16, 64
_WHITENING_RIDGE, _SMALL_SET_RIDGE = 0.2, 0.01  # the latter applies at 500 images
_REGRESSION_RIDGE = 1.0
# A direction is suppressed from this ratio of its variance to the typical one. The ratio is lower for a label with
# more of the images, which is more likely to cover several cameras.
_MAX_DOMINANCE_RATIO, _DOMINANCE_RATIO_RANGE = 5, 2
MAX_WIDTH = 512  # wider features have no more effective dimensions


@dataclass(frozen=True)
class CameraGroups:
    """The cameras that share each matrix. A large camera has its own, and group 0 holds all the others."""

    camera_groups: Tensor  # (C,), the group of each camera
    rows: tuple[Tensor, ...]  # the images of each group

    @classmethod
    def from_cameras(cls, cameras: Tensor) -> Self:
        counts = cameras.bincount()
        largest = counts.argsort(descending=True, stable=True)[: _MAX_OWN_MAPS if len(counts) > 1 else 0]
        largest = largest[counts[largest] >= _MIN_OWN_MAP_IMAGES]
        camera_groups = torch.zeros_like(counts)
        camera_groups[largest] = torch.arange(1, len(largest) + 1, device=cameras.device)
        return cls(camera_groups, group_rows(camera_groups[cameras]))


def project_onto_span(features: Tensor) -> Tensor:
    """Return features with the same dot products and, if they span fewer dimensions than they have, a smaller width."""
    if len(features) >= features.shape[1]:
        return reduce_dimensions(features)
    return torch.linalg.qr(features.T, mode="r").R.T.contiguous()


def compute_moments(features: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sum (D,) and the sum of the outer products (D, D) of `features[rows]`."""
    total, scatter = features.new_zeros(features.shape[1]), features.new_zeros(features.shape[1], features.shape[1])
    for block in rows.split(BLOCK_ROWS) if len(rows) else ():
        transposed = features[block].T.contiguous()
        total += transposed.sum(1)
        scatter += compute_dot_products(transposed, transposed)
    return total, scatter


def compute_redundancy(cosines: Tensor, image_count: int) -> Tensor:
    """Return about how many of `image_count` images show one person, from the `cosines` (n, n) of a centered sample.

    The cosines of unrelated images are symmetric about zero, so the sum of their cubes counts the related ones.
    `cosines` is overwritten.
    """
    return (1 + 3 * cosines.fill_diagonal_(0).pow_(3).sum() * image_count / len(cosines) ** 2).clamp(min=1)


def _estimate_redundancy(features: Tensor, cameras: Tensor, means: Tensor) -> Tensor:
    """Return about how many images of one camera count as one independent sample, since they show one person."""
    rows = sample_rows(torch.arange(len(features), device=features.device), _REDUNDANCY_SAMPLE_SIZE)
    centered = F.normalize(features[rows] - means[cameras[rows]])
    cosines = compute_dot_products(centered, centered) * (cameras[rows, None] == cameras[rows])
    return compute_redundancy(cosines, len(features)).clamp(max=_MAX_REDUNDANCY)


def _shrink_means(means: Tensor, sample_counts: Tensor, spread: Tensor) -> Tensor:
    """Shrink `means` (C, D) towards zero, since the mean of few independent samples mostly describes their people.

    A mean of enough samples that is far larger than its sampling error is shrunk less, as James and Stein do.
    """
    errors = spread / (sample_counts * means.square().sum(1, keepdim=True)).clamp(min=1e-12)
    significance = (1 - errors.square()) * (sample_counts >= _MIN_TESTED_SAMPLES)
    return means * torch.maximum(sample_counts / (sample_counts + _MEAN_PRIOR_COUNT), significance)


def center_cameras(features: Tensor, cameras: Tensor) -> Tensor:
    """Subtract each camera's mean and normalize. Return those means (C + 1, D), and last that of all images."""
    counts = cameras.bincount()[:, None].to(features.dtype)
    sums = features.new_zeros(len(counts), features.shape[1]).index_add_(0, cameras, features)
    means = sums / counts
    spreads = 1 - means.square().sum(1, keepdim=True)  # the variance of unit vectors about their mean
    total, spread = sums.sum(0, keepdim=True), (spreads * counts).sum() / len(features)
    redundancy = _estimate_redundancy(features, cameras, means)
    common = _shrink_means(total / len(features), counts.sum(0, keepdim=True) / redundancy, spread)
    means = common + _shrink_means(means - common, counts / redundancy, spread) * (len(counts) > 1)
    for block, block_cameras in zip(features.split(BLOCK_ROWS), cameras.split(BLOCK_ROWS), strict=True):
        block -= means[block_cameras]
    normalize_in_place(features)
    return torch.cat([means, common])


def whiten_cameras(features: Tensor, groups: CameraGroups, width: int, power: float) -> Tensor:
    """Whiten by each group's covariance, to the `power` from 0 to 1, and normalize. Return the symmetric matrices.

    `width` is that of the model's features, up to `MAX_WIDTH`. The ridge is larger for a small set, in which the
    leading directions tell the few people apart and must be kept. A direction that dominates the others is mostly
    an unlabeled camera or a change of light, and is suppressed further.
    """
    ridge = _WHITENING_RIDGE / width + _SMALL_SET_RIDGE * min(500 / len(features), (500 / len(features)) ** 1.5)
    scatters = [compute_moments(features, rows)[1] for rows in groups.rows]
    prior, matrices = torch.stack(scatters).sum(0) / len(features), []
    for group, (rows, scatter) in enumerate(zip(groups.rows, scatters, strict=True)):
        shrunk = (scatter + _COVARIANCE_PRIOR_COUNT * prior) / (len(rows) + _COVARIANCE_PRIOR_COUNT)
        variances, directions = torch.linalg.eigh((shrunk if group else prior).double())
        ratio = _MAX_DOMINANCE_RATIO - _DOMINANCE_RATIO_RANGE * len(rows) / len(features)
        # The variances sum to 1, so the sum of their squares is a weighted mean. It is large among few people.
        dominance = variances / (ratio * variances.square().sum()).clamp(min=1e-12)
        scales = ((1 + variances.clamp(min=0) / ridge) * (1 + dominance**4)) ** (-power / 2)
        matrices.append(((directions * scales) @ directions.T).float())
        multiply = PackedLinear(matrices[-1])
        for block in rows.split(BLOCK_ROWS):
            features[block] = F.normalize(multiply(features[block]), dim=1)
    return torch.stack(matrices)


def regress_cameras(
    features: Tensor, groups: CameraGroups, get_targets: Callable[[Tensor], Tensor], weights: Tensor, gain: float
) -> Tensor:
    """Add `gain` times each group's ridge regression of the targets on the features, and normalize.

    An image gets the prediction of a fit that leaves it out, so it cannot simply copy its own target.

    Args:
        get_targets: Returns the targets (n, D) of the rows (n,).
        weights: The weight of each image in the fit, shape (N,), from 0 to 1.

    Returns:
        Each group's matrix M (D, D), with which a new feature x becomes unit(x + M x).
    """
    width, matrices = features.shape[1], []
    for rows in groups.rows:
        blocks = rows.split(BLOCK_ROWS) if len(rows) else ()
        scatter, cross = features.new_zeros(2, width, width)
        for block in blocks:
            transposed = features[block].T.contiguous()
            weighted = transposed * weights[block]
            scatter += compute_dot_products(weighted, transposed)
            cross += compute_dot_products(get_targets(block).T.contiguous(), weighted)
        scatter.diagonal().add_(_REGRESSION_RIDGE * (1 + len(rows) / MAX_WIDTH))
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(scatter))
        matrix = compute_dot_products(cross, inverse)
        multiply_inverse, predict = PackedLinear(inverse), PackedLinear(matrix)
        for block in blocks:
            inputs = features[block]
            leverage = (weights[block] * torch.linalg.vecdot(multiply_inverse(inputs), inputs))[:, None]
            held_out = (predict(inputs) - leverage * get_targets(block)) / (1 - leverage)
            features[block] = F.normalize(inputs.add_(held_out, alpha=gain), dim=1)
        matrices.append(gain * matrix)
    return torch.stack(matrices)
