"""Graph convolution re-ranking (Zhang et al., ICASSP 2022), on sparse neighbor lists."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..utils.matmul import PackedLinear
from .camera_alignment import compute_moments, project_onto_span
from .inputs import RerankInputs
from .knn.neighbors import find_neighbors
from .knn.queries import NeighborQuery, Neighbors
from .knn.settings import SearchSettings
from .knn.spaces import FeatureSpace
from .smoothing import BLOCK_ROWS, divide_by_degrees, group_rows, smooth_features

# The defaults of the authors' code.
RIDGE, _K1, _K2 = 0.06, 15, 3
_ROUND_COUNT, _TEMPERATURE, _CROSS_CAMERA_WEIGHT = 3, 0.2, 0.3


def compute_gcr_features(inputs: RerankInputs) -> Tensor:
    """Return the unit features (Q + G, D) whose Euclidean distances are the result of GCR."""
    features, cameras, neighbors = project_onto_span(inputs.views.pop()), inputs.cameras, list[Neighbors]()
    _project_cameras(features, cameras, inputs.shape[0], inputs.ridge or RIDGE)
    for _ in range(_ROUND_COUNT):
        features, neighbors = _convolve(features, cameras, inputs.k1 or _K1, inputs.k2 or _K2, inputs.search, neighbors)
    return features


def _project_cameras(features: Tensor, cameras: Tensor | None, query_count: int, ridge: float) -> None:
    """Subtract the mean of each camera's n gallery features X, and multiply by (X'X / n + ridge I)^-1, in place.

    A camera with fewer than two gallery images, which the authors' code cannot process, uses the whole gallery's X.
    """
    all_rows = torch.arange(len(features), device=features.device)
    gallery = all_rows[query_count:]
    groups = group_rows(cameras) if cameras is not None else [all_rows]
    references = [rows[rows >= query_count] for rows in groups]
    jobs = [(rows, reference) for rows, reference in zip(groups, references, strict=True) if len(reference) > 1]
    if others := [rows for rows, reference in zip(groups, references, strict=True) if len(reference) <= 1]:
        jobs.insert(0, (torch.cat(others), gallery))  # first, while the gallery is unchanged
    for rows, reference in jobs:
        total, scatter = compute_moments(features, reference)
        scatter.div_(len(reference)).diagonal().add_(ridge)
        project = PackedLinear(torch.cholesky_inverse(torch.linalg.cholesky(scatter)))
        for block in rows.split(BLOCK_ROWS):
            features[block] = F.normalize(project(features[block] - total / len(reference)), dim=1)


def _convolve(
    features: Tensor, cameras: Tensor | None, k1: int, k2: int, search: SearchSettings, previous: Sequence[Neighbors]
) -> tuple[Tensor, list[Neighbors]]:
    """Return unit(0.7 A X + 0.3 B X), and the lists. A links the `k1` nearest, and B `k2` across cameras."""
    queries = [NeighborQuery(k1)] + [NeighborQuery(k2 - 1, "other cameras")] * (cameras is not None and k2 > 1)
    neighbors = find_neighbors(FeatureSpace([features]), queries, cameras, search=search, previous=previous)
    nearest, *others = neighbors
    # B's lists start with the image itself.
    cross_index = torch.cat([nearest.index[:, :1], *(other.index for other in others)], dim=1)
    cross_similarity = torch.cat([nearest.similarity[:, :1], *(other.similarity for other in others)], dim=1)

    def compute_weights(index: Tensor, similarity: Tensor) -> Tensor:
        return divide_by_degrees(index, (similarity / _TEMPERATURE).exp_().masked_fill_(index < 0, 0))

    weights = [
        (1 - _CROSS_CAMERA_WEIGHT) * compute_weights(nearest.index, nearest.similarity),
        _CROSS_CAMERA_WEIGHT * compute_weights(cross_index, cross_similarity),
    ]
    return smooth_features(features, torch.cat([nearest.index, cross_index], 1), torch.cat(weights, 1)), neighbors
