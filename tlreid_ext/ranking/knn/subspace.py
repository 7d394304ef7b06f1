"""Low-dimensional subspaces of features."""

import torch
from torch import Tensor

from ...utils.matmul import PackedLinear, compute_dot_products
from ..inputs import allocate_matrix

_MIN_WIDTH = 1024  # below this, products are not most of the work
_MIN_RESIDUAL = 2e-5  # a smaller component outside the span of the earlier points is rounding error
_TOLERANCE = 3e-6  # of a squared length; float32 itself rounds a product of wide features by about 1e-6


def sample_rows(points: Tensor, count: int) -> Tensor:
    """Return up to `count` evenly spaced rows."""
    return points[
        torch.linspace(0, len(points) - 1, min(count, len(points)), dtype=torch.float32, device=points.device).long()
    ]


def reduce_dimensions(points: Tensor) -> Tensor:
    """Project unit features (N, D) to (N, d) with equal dot products, if they span about half of D or less.

    TL-TransNet's do, as an affine image of 768 or 1,024 pooled channels in 2,048 dimensions. The basis comes from a
    sample, and is used only if it preserves the norm of every point, which bounds the change in any product.
    """
    size, width = points.shape
    if width < _MIN_WIDTH or size < 4 * width:
        return points
    reflectors, scales = torch.geqrf(sample_rows(points, width // 2 + 64).T)
    rank = 1 + int(((reflectors.diagonal().abs() > _MIN_RESIDUAL) * torch.arange(len(scales)).to(points.device)).max())
    reduced_width = (rank + 8 + 31) // 32 * 32  # 8 extra directions absorb the error of the last ones
    if reduced_width > len(scales):
        return points
    project = PackedLinear(torch.linalg.householder_product(reflectors[:, :reduced_width], scales[:reduced_width]).T)
    result = allocate_matrix((size, reduced_width), points.device)
    for block, target in zip(points.split(1024), result.split(1024), strict=True):
        target.copy_(project(block))
        if (block.norm(dim=1).square() - target.norm(dim=1).square()).abs().max() > _TOLERANCE:
            return points
    return result


def find_principal_directions(points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the `count` principal directions (count, D) of `points`, and their unnormalized variances, ascending.

    This is subspace iteration with its own generator, since `torch.svd_lowrank` would use the global one.
    """
    generator, transposed = torch.Generator().manual_seed(0), points.T.contiguous()
    directions = torch.randn(count, points.shape[1], dtype=torch.float32, generator=generator).to(points.device)
    for _ in range(4):
        directions = torch.linalg.qr(compute_dot_products(transposed, compute_dot_products(directions, points))).Q.T
    projections = compute_dot_products(directions, points)
    variances, rotation = torch.linalg.eigh(compute_dot_products(projections, projections))
    return compute_dot_products(rotation.T, directions.T), variances
