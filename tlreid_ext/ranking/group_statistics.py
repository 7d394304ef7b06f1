"""What neighbor lists reveal, without labels, about the groups of images that show one person."""

import numpy as np
import torch
from torch import Tensor

from ..utils.matmul import compute_dot_products
from .knn.queries import NeighborQuery
from .knn.scan import sample_points, scan_rows
from .knn.settings import SearchSettings
from .knn.spaces import FeatureSpace
from .knn.subspace import sample_rows

_ANCHOR_COUNT = 1024
# What sets with two images of each person reach: with isotropic noise, with a network's features, and with strong ones.
_CHANCE_CLOSURES, _PAIR_CLOSURE, _PAIR_MUTUAL_SHARE = (0.26, 0.335), 0.5, 0.71
_MAX_SIDE_IMBALANCE, _PAIR_SIDE_EXCESS = 0.2, 0.62
_EVIDENCE_RANGE, _ANISOTROPY_RANGE = 0.06, 0.15
_PLATEAUS = 0.65, 0.8  # shares of the highest closure: with isotropic noise, and with a network's features
_VIEW_ANCHOR_COUNT, _VIEW_K = 512, 12
_VIEW_TEMPERATURE = 0.04  # the difference of closures at which one view has e times the other's weight
_FULL_AGREEMENT = 0.15


def compute_closure(index: Tensor, anchors: Tensor) -> Tensor:
    """Return, for each k from 1 to K, the fraction of the k nearest of an anchor's k nearest that it lists too.

    `index` (N, K + 1) has lists that start with the point itself. Only the anchors' and their neighbors' are read.
    """
    lists, max_k = index[anchors], index.shape[1] - 1
    k = torch.arange(1, max_k + 1, device=index.device)
    # A neighbor's neighbor that the anchor also lists counts from the k at which all three lists contain the pair.
    is_listed = index[lists[:, 1:]][:, :, 1:, None] == lists[:, None, None]
    _, first_rank, second_rank, direct_rank = is_listed.nonzero().unbind(1)
    first_k = torch.stack([first_rank + 1, second_rank + 1, direct_rank]).amax(0)
    return first_k.bincount(minlength=max_k + 1).cumsum(0)[1:] / (len(lists) * k**2)


def estimate_anisotropy(features: Tensor, width: int, search: SearchSettings) -> float:
    """Return how much, from 0 to 1, the differences between neighbors follow the leading directions of `features`.

    A network's do, since pose and lighting are among those directions. Where they do not, the leading directions hold
    identity alone, and whitening would only amplify noise. `width` is the features' number of dimensions.
    """
    space = FeatureSpace([features])
    anchors, sample = sample_points(space, _ANCHOR_COUNT), sample_rows(features, 4 * _ANCHOR_COUNT)
    nearest = scan_rows(space, anchors, [NeighborQuery(min(3, space.size))], None, search)[0].get_lists()[0]
    differences = (features[anchors, None] - features[nearest]).flatten(0, 1)
    variance = compute_dot_products(differences, sample).square().mean(1).sum()
    isotropic_variance = differences.square().sum() * (1 / width + 1 / len(sample))
    return float(((variance / isotropic_variance.clamp(min=1e-12) - 1) / _ANISOTROPY_RANGE).clamp(0, 1))


def estimate_groups(space: FeatureSpace, index: Tensor, anisotropy: float, query_count: int) -> tuple[int, float]:
    """Return the typical number of images of a person, and the evidence, from 0 to 1, that it is over two.

    While k is below that number, the closure is high, and beyond it the closure falls. Evidence for larger groups is a
    closure above chance, or nearest neighbors that are indifferent to the first `query_count` images being queries.
    Evidence against them is that nearly all nearest neighbors are mutual, or link a query and a gallery image, unless
    the closure shows duplicated images.
    """
    if index.shape[1] <= 3:
        return 2, 0.0
    closure = compute_closure(index, sample_points(space, _ANCHOR_COUNT))
    k = torch.arange(1, len(closure) + 1, device=index.device)
    excess_closure = closure - k / space.size  # in a small set, lists overlap by chance
    max_excess = float(excess_closure[2:].max())
    plateau = float(np.interp(anisotropy, (0, 1), _PLATEAUS)) * max_excess
    image_count = 1 + int((k * (excess_closure >= plateau)).max())
    points, nearest = index[:, 0], index[:, 1]
    support = max_excess - float(np.interp(anisotropy, (0, 1), _CHANCE_CLOSURES))
    against_pairs = _PAIR_MUTUAL_SHARE - float((nearest[nearest] == points).float().mean())
    if expected_crossings := 2 * query_count * (space.size - query_count) / (space.size - 1):
        excess = int(((points < query_count) != (nearest < query_count)).sum()) / expected_crossings - 1
        imbalance = max(excess, -excess / 3)  # pairs cause an excess; a deficit says only that the two sides differ
        support = max(support, _MAX_SIDE_IMBALANCE - imbalance - 3 / expected_crossings)
        against_pairs = min(against_pairs, _PAIR_SIDE_EXCESS - excess)
    against_pairs = max(against_pairs, max_excess - _PAIR_CLOSURE)
    return image_count, float(np.clip(min(support, against_pairs) / _EVIDENCE_RANGE, 0, 1))


def estimate_masked_weight(original: Tensor, masked: Tensor, search: SearchSettings) -> float:
    """Return the weight of the masked view, from 0 to 1: the view whose lists have the higher closure gets more.

    The weight falls to 0 as the two views' lists stop agreeing above chance, since then they show different things.
    """
    spaces, k = [FeatureSpace([view]) for view in (original, masked)], min(_VIEW_K, len(original) // 8)
    if k < 3:
        return 0.5 * float(torch.linalg.vecdot(original, masked).mean().clamp(min=0))
    anchors, closures, lists = sample_points(spaces[0], _VIEW_ANCHOR_COUNT), [], []
    for space in spaces:
        index, rows = anchors.new_zeros(space.size, k + 1), anchors
        for _ in range(2):  # the anchors, and then their neighbors
            index[rows] = scan_rows(space, rows, [NeighborQuery(k + 1)], None, search)[0].get_lists()[0]
            rows = index[anchors, 1:].unique()
        closures.append(compute_closure(index, anchors)[2:].mean())
        lists.append(index[anchors, 1:])
    agreement = (lists[0][:, :, None] == lists[1][:, None]).any(2).float().mean() - k / len(original)
    return float(
        ((closures[1] - closures[0]) / _VIEW_TEMPERATURE).sigmoid() * (agreement / _FULL_AGREEMENT).clamp(0, 1)
    )
