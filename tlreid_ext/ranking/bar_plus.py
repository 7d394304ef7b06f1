"""bar-plus: adapt the features to the unlabeled data, and then apply k-reciprocal re-ranking.

docs/bar-plus.md has the equations, and docs/results.md says on which data the constants were chosen.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import UserError
from .camera_alignment import (
    MAX_WIDTH,
    CameraGroups,
    center_cameras,
    project_onto_span,
    regress_cameras,
    whiten_cameras,
)
from .domain_shift import has_domain_shift
from .group_statistics import estimate_anisotropy, estimate_groups, estimate_masked_weight
from .inputs import RerankInputs
from .k_reciprocal import Graph, build_graph, create_blended_ranking
from .knn.local_search import update_neighbors
from .knn.neighbors import find_neighbors
from .knn.queries import NeighborQuery, Neighbors
from .knn.settings import SearchSettings
from .knn.spaces import FeatureSpace
from .result import Ranking
from .smoothing import BLOCK_ROWS, divide_by_degrees, normalize_in_place, smooth_features, sum_neighbors

_LIST_LENGTH = 26
_SELF_WEIGHT = 0.4
_MIN_CAMERA_DIVERSITY = 0.5  # below it, one label covers over 85% of the images and may stand for several cameras
_SAME_CAMERA_WEIGHT, _SAME_CAMERA_TARGET_WEIGHT = 0.3, 0.05
_HALF_CONFIDENCE = 0.1  # the total link weight at which an image counts half in the regression
_REGRESSION_GAIN = 1.75
# With few images of a person, the regression mostly repeats the errors of the lists, unless the set is large.
_MIN_REGRESSION_GROUP, _IMAGES_PER_EXTRA_MEMBER = 7, 4000
SMOOTHED_SHARE = 0.65
_K1_FACTOR, _MIN_K1, _MAX_K1 = 2, 4, 44
_ENCODING_TEMPERATURE = 0.35


def compute_link_weights(similarity: Tensor, own_floor: Tensor, neighbor_floors: Tensor) -> Tensor:
    """Return the squared excess of each similarity over the mean of both images' floors, from 0 to 1.

    An image's floor is the similarity at the end of its list, which is what a different person reaches by chance.
    """
    floor = (own_floor + neighbor_floors) / 2
    return ((similarity - floor) / (1 - floor).clamp(min=1e-4)).clamp_(0, 1).square_()


def compute_camera_diversity(cameras: Tensor) -> Tensor:
    """Return twice the probability that two images are from different cameras, up to 1."""
    return (2 - 2 * (cameras.bincount().float() / len(cameras)).square().sum()).clamp(max=1)


def weight_links(weights: Tensor, penalties: Tensor, *, for_targets: bool = False) -> Tensor:
    """Discount the links (n, k) within a camera, and set the first column, which links each image to itself."""
    discount = _SAME_CAMERA_TARGET_WEIGHT if for_targets else _SAME_CAMERA_WEIGHT
    weights = weights * discount**penalties
    weights[:, 0] = 0 if for_targets else _SELF_WEIGHT
    return weights


def get_list_length(image_count: int) -> int:
    return min(_LIST_LENGTH, max(3, image_count // 8))


@dataclass
class Links:
    """The weighted neighbor lists of all N images, each starting with the image itself."""

    neighbors: Neighbors
    floors: Tensor  # (N,)
    weights: Tensor  # (N, k)
    penalties: Tensor  # (N, k): the camera diversity for a link within a camera, and otherwise 0

    @classmethod
    def find(
        cls, features: Tensor, cameras: Tensor | None, search: SearchSettings, previous: Sequence[Neighbors] = ()
    ) -> Self:
        query = NeighborQuery(get_list_length(len(features)) + 1)
        (neighbors,) = find_neighbors(FeatureSpace([features]), [query], search=search, previous=previous)
        return cls.from_neighbors(neighbors, cameras)

    @classmethod
    def from_neighbors(cls, neighbors: Neighbors, cameras: Tensor | None) -> Self:
        is_padding = neighbors.index < 0
        floors = neighbors.similarity.masked_fill(is_padding, 1).amin(1)
        weights = compute_link_weights(neighbors.similarity, floors[:, None], floors[neighbors.index])
        penalties = torch.zeros_like(weights)
        if cameras is not None:
            penalties = (cameras[neighbors.index] == cameras[:, None]) * compute_camera_diversity(cameras)
        return cls(neighbors, floors, weights.masked_fill_(is_padding, 0), penalties)

    def get_smoothing_weights(self) -> Tensor:
        return divide_by_degrees(self.neighbors.index, weight_links(self.weights, self.penalties))


@dataclass
class AdaptedFeatures:
    """The result of `adapt_features`, and the maps that gave it."""

    features: Tensor  # (N, D), of unit length
    neighbors: Neighbors  # of the last search, which was before the last smoothing
    images_per_person: int
    strength: float  # from 0 to 1; it scales every step that relies on groups of three or more images
    means: Tensor  # (C + 1, D), as `center_cameras` returns them
    groups: CameraGroups
    whitening: Tensor  # (groups, D, D)
    regression: Tensor  # (groups, D, D)

    def get_k1(self) -> int:
        return min(max(_K1_FACTOR * self.images_per_person, _MIN_K1), _MAX_K1)

    def get_k2(self, k1: int | None = None) -> int:
        return max(1, round((k1 or self.get_k1()) / 4))

    def build_graph(self, search: SearchSettings, k1: int | None = None, k2: int | None = None) -> Graph:
        """Return the k-reciprocal encodings of `features`.

        The set of a person with fewer than `k1` images includes other people. torchreid's weights are nearly uniform
        and would count those in full, so the weights here decay faster, and the sets are not expanded.
        """
        return build_graph(
            FeatureSpace([self.features]),
            k1 or self.get_k1(),
            k2 or self.get_k2(k1),
            search,
            expand=False,
            temperature=_ENCODING_TEMPERATURE,
            previous=[self.neighbors],
        )


def adapt_features(
    features: Tensor,
    cameras: Tensor | None,
    search: SearchSettings,
    width: int,
    *,
    query_count: int = 0,
    observe_round: Callable[[Tensor, Links], None] = lambda features, links: None,
) -> AdaptedFeatures:
    """Center, whiten, regress and smooth unit `features` (N, D), in place.

    Args:
        cameras: Codes (N,) from 0, or None.
        width: The width of the model's features, which `features` may have been reduced from.
        query_count: The number of leading rows that are queries.
        observe_round: Is called with the input of each of the two final smoothing rounds.
    """
    codes = features.new_zeros(len(features), dtype=torch.int64) if cameras is None else cameras
    groups, means = CameraGroups.from_cameras(codes), center_cameras(features, codes)
    anisotropy = estimate_anisotropy(features, min(width, MAX_WIDTH), search)
    whitening = whiten_cameras(features, groups, min(width, MAX_WIDTH), anisotropy)
    links = Links.find(features, cameras, search)
    images_per_person, strength = estimate_groups(
        FeatureSpace([features]), links.neighbors.index, anisotropy, query_count
    )
    regression = torch.zeros_like(whitening)
    if strength > 0:

        def smooth_once(links: Links) -> tuple[Tensor, Links]:
            smoothed = smooth_features(features, links.neighbors.index, links.get_smoothing_weights())
            neighbors = update_neighbors(FeatureSpace([smoothed]), links.weights.shape[1], links.neighbors, search)
            return smoothed, Links.from_neighbors(neighbors, cameras)

        support = (images_per_person + len(features) / _IMAGES_PER_EXTRA_MEMBER - _MIN_REGRESSION_GROUP) / 4
        if gain := _REGRESSION_GAIN * strength * anisotropy * min(max(support, 0), 1):
            regression = _regress_on_neighbors(features, *smooth_once(links), groups, gain)
            links = Links.find(features, cameras, search, [links.neighbors])
        observe_round(features, links)
        smoothed, links = smooth_once(links)
        observe_round(smoothed, links)
        parts = features, links.neighbors.index, links.get_smoothing_weights()
        for block, *lists in zip(*(part.split(BLOCK_ROWS) for part in parts), strict=True):
            block.lerp_(F.normalize(sum_neighbors(smoothed, *lists), dim=1), strength * SMOOTHED_SHARE)
        normalize_in_place(features)
    return AdaptedFeatures(features, links.neighbors, images_per_person, strength, means, groups, whitening, regression)


def _regress_on_neighbors(
    features: Tensor, smoothed: Tensor, links: Links, groups: CameraGroups, gain: float
) -> Tensor:
    """Move each feature towards what its camera's features predict about the same person in the other cameras."""
    weights = weight_links(links.weights, links.penalties, for_targets=True)
    totals = weights.sum(1)

    def get_targets(rows: Tensor) -> Tensor:
        return F.normalize(sum_neighbors(smoothed, links.neighbors.index[rows], weights[rows]), dim=1)

    confidences = totals / (totals + _HALF_CONFIDENCE)
    return regress_cameras(features, groups, get_targets, confidences, gain)


def fuse_views(views: list[Tensor], cameras: Tensor | None, search: SearchSettings) -> Tensor:
    """Return the weighted mean of the original and the masked view. It empties `views`."""
    if len(views) == 1:
        return views.pop()
    masked, original = views.pop(), views.pop()
    if original.shape != masked.shape:
        raise UserError("bar-plus needs masked features of the same width, from the same model")
    codes = original.new_zeros(len(original), dtype=torch.int64) if cameras is None else cameras
    for view in (original, masked):
        center_cameras(view, codes)
    return normalize_in_place(original.lerp_(masked, estimate_masked_weight(original, masked, search)))


def infer_cameras(features: Tensor, cameras: Tensor | None, query_count: int, search: SearchSettings) -> Tensor | None:
    """Return `cameras` or, if they hide that the queries come from another camera, codes that separate the queries."""
    codes = features.new_zeros(len(features), dtype=torch.int64) if cameras is None else cameras
    if compute_camera_diversity(codes) >= _MIN_CAMERA_DIVERSITY:
        return cameras
    center_cameras(centered := features.clone(), codes)
    if not has_domain_shift(centered, query_count, search):
        return cameras
    is_query = torch.arange(len(codes), device=codes.device) < query_count
    return (2 * codes + is_query).unique(return_inverse=True)[1]


def rerank_bar_plus(inputs: RerankInputs) -> Ranking:
    search, width = inputs.search, inputs.views[0].shape[1]
    cameras = infer_cameras(inputs.views[0], inputs.cameras, inputs.shape[0], search)
    features = project_onto_span(fuse_views(inputs.views, cameras, search))
    adapted = adapt_features(features, cameras, search, width, query_count=inputs.shape[0])
    graph = adapted.build_graph(search, inputs.k1, inputs.k2)
    jaccard_weight = adapted.strength * inputs.jaccard_weight
    return create_blended_ranking(graph, graph.space, inputs.shape[0], jaccard_weight, search)
