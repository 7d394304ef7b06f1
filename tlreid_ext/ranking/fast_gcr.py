"""Fast-GCR (Yang et al., CVPR 2025): graph convolution over the images that are unusually near, in linear memory."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ..utils.matmul import PackedLinear
from .camera_alignment import compute_moments, project_onto_span
from .inputs import RerankInputs
from .knn.kernels import find_passing_cells
from .knn.scan import split_into_blocks
from .knn.settings import SearchSettings
from .knn.sparse import CSRMatrix
from .smoothing import BLOCK_ROWS

_ROUND_COUNT, _TEMPERATURE = 2, 0.2
_MAX_THRESHOLD = 1 - 1e-5  # an image is always linked to itself


def compute_fast_gcr_features(inputs: RerankInputs) -> Tensor:
    """Return the unit features (Q + G, D) whose Euclidean distances are the result of Fast-GCR."""
    features = project_onto_span(inputs.views.pop())
    # The authors publish no default. The larger the set, the more unrelated images pass a fixed number of deviations.
    deviation_count = inputs.deviation_count or max(2, math.log2(len(features)) / 2 - 2)
    for _ in range(_ROUND_COUNT):
        thresholds = _compute_thresholds(features, deviation_count)
        features = _convolve(features, thresholds, inputs.search)
    return features


def _compute_thresholds(features: Tensor, deviation_count: float) -> Tensor:
    """Return the mean of each image's similarities to all images, plus `deviation_count` standard deviations (N,)."""
    mean = features.mean(0)
    multiply = PackedLinear(compute_moments(features - mean, torch.arange(len(features), device=features.device))[1])
    squares = torch.cat([torch.linalg.vecdot(multiply(block), block) for block in features.split(BLOCK_ROWS)])
    deviations = (squares / (len(features) - 1)).clamp_(min=0).sqrt_()
    return (torch.linalg.vecdot(features, mean) + deviation_count * deviations).clamp_(max=_MAX_THRESHOLD)


def _convolve(features: Tensor, thresholds: Tensor, search: SearchSettings) -> Tensor:
    """Return the unit sums of each image's links. There are too many links to store, so each pass finds them anew."""
    size, multiply = len(features), PackedLinear(features)

    def reduce_links(get_limits: Callable[[slice], Tensor], reduce: Callable[[CSRMatrix], Tensor]) -> Tensor:
        def reduce_block(rows: slice) -> Tensor:
            tile = multiply(features[rows])
            cells = find_passing_cells(tile, [get_limits(rows)], largest=True)
            weights = (tile.view(-1).index_select(0, cells) / _TEMPERATURE).exp_()
            return reduce(CSRMatrix.from_entries(cells // size, cells % size, len(tile), weights))

        blocks = search.ranks.get_shard(split_into_blocks(size, search.max_entries // (2 * size * search.max_workers)))
        # Every rank has at least one block, which may be empty, so that all return tensors of one shape.
        return search.ranks.concatenate(torch.cat(search.map_blocks(reduce_block, blocks or [slice(0, 0)])))

    def sum_rows(links: CSRMatrix) -> Tensor:
        return links.values.new_zeros(len(links)).index_add_(0, links.get_row_indices(), links.values)

    # Similarity is symmetric, so a column's links are the entries of its row that pass the other images' thresholds.
    scales = reduce_links(lambda rows: thresholds[None], sum_rows).rsqrt_()

    def sum_features(links: CSRMatrix) -> Tensor:
        columns = links.columns.long()
        weights = links.values * scales[columns]
        return F.normalize(
            F.embedding_bag(columns, features, links.offsets[:-1], mode="sum", per_sample_weights=weights)
        )

    return reduce_links(lambda rows: thresholds[rows, None], sum_features)
