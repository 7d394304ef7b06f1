"""Detecting, without labels, that the queries and the gallery come from different cameras.

docs/bar-plus.md has the equations.
"""

import torch
from torch import Tensor

from ..utils.matmul import compute_dot_products
from .camera_alignment import compute_redundancy
from .knn.queries import NeighborQuery
from .knn.scan import scan_rows
from .knn.settings import SearchSettings
from .knn.spaces import FeatureSpace
from .knn.subspace import sample_rows

_ANCHOR_COUNT, _NEIGHBOR_COUNT = 512, 5
_MAX_CROSSING_RATIO, _MIN_SHIFT_RATIO = 0.8, 0.55
_MIN_PAIR_COUNT, _MIN_PERSON_COUNT = 36, 12


def has_domain_shift(features: Tensor, query_count: int, search: SearchSettings) -> bool:
    """Return whether the first `query_count` centered unit `features` (N, D) differ from the others by their camera.

    Neighbors then tend to stay on their own side, but they also do if the two sides show different people. Only a
    camera's offset remains between matching images, and only on sides with many people is a mean free of identity.
    """
    space = FeatureSpace([features])
    sides = sorted(torch.arange(space.size, device=space.device).tensor_split([query_count]), key=len)
    if len(sides[0]) < _MIN_PAIR_COUNT:
        return False
    anchors = [sample_rows(side, _ANCHOR_COUNT) for side in sides]

    def find_nearest(points: Tensor, count: int, candidates: Tensor | None = None) -> Tensor:
        return scan_rows(space, points, [NeighborQuery(count)], None, search, candidates)[0].get_lists()[0]

    crossing_count = 0.0
    for side, points in zip(sides, anchors, strict=True):
        is_query = find_nearest(points, _NEIGHBOR_COUNT + 1) < query_count
        crossing_count += len(side) * float((is_query[:, 1:] != is_query[:, :1]).float().mean())
    expected_count = 2 * query_count * (space.size - query_count) / (space.size - 1)
    if crossing_count > _MAX_CROSSING_RATIO * expected_count:
        return False
    if min(_estimate_person_count(features[points]) for points in anchors) < _MIN_PERSON_COUNT:
        return False
    matches = find_nearest(anchors[0], 1, sides[1])[:, 0]
    is_mutual = find_nearest(matches, 1, sides[0])[:, 0] == anchors[0]
    differences = features[anchors[0][is_mutual]] - features[matches[is_mutual]]
    offset = features[anchors[0]].mean(0) - features[anchors[1]].mean(0)
    is_shifted = differences.mean(0) @ offset > _MIN_SHIFT_RATIO * offset @ offset
    return len(differences) >= _MIN_PAIR_COUNT and bool(is_shifted)


def _estimate_person_count(features: Tensor) -> float:
    """Return about how many people centered unit `features` show."""
    return len(features) / float(compute_redundancy(compute_dot_products(features, features), len(features)))
