"""The steps from neighbor lists to k-reciprocal encodings, on sparse rows.

`max_entries` bounds the entries that a step processes at once.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...utils.threads import map_concurrently
from .kernels import find_nonzero, pack_pairs, sort_values, unpack_pairs
from .queries import Neighbors
from .spaces import Space
from .sparse import CSRMatrix, split_by_cost

# Encodings are in fixed point, since integer sums do not depend on the order of addition.
FIXED_POINT_ONE = 1 << 30
# Each point's similarity (N,) to its farthest point, by which torchreid scales distances, or a temperature.
type DistanceScale = Tensor | float


def find_reciprocal_neighbors(index: Tensor, max_entries: int) -> Tensor:
    """Return eq. 14: the lists `index` (N, k), with -1 for each neighbor that does not list the point."""
    index = index.int()
    points = torch.arange(len(index), device=index.device, dtype=torch.int32)
    block_size = max(1, max_entries // index.shape[1] ** 2)
    is_reciprocal = [
        (index.index_select(0, block.clamp(min=0).flatten()).view(*block.shape, -1) == point[:, None, None]).any(2)
        for block, point in zip(index.split(block_size), points.split(block_size), strict=True)
    ]
    return torch.where(torch.cat(is_reciprocal), index, -1)


def expand_sets(sets: CSRMatrix, half_k_sets: CSRMatrix, max_entries: int) -> CSRMatrix:
    """Return eq. 16: each set, united with every half-k set of its members that overlaps it by over two thirds."""
    width, parts = len(half_k_sets), []
    for row_range in split_by_cost(sets.count_gathered_entries(half_k_sets), max_entries):
        block = sets[row_range]
        keys = block.get_flat_indices(width)
        members, entries = half_k_sets.gather_entries(block.columns)
        candidates = (keys - block.columns).index_select(0, members).add_(half_k_sets.columns.index_select(0, entries))
        is_member = keys.index_select(0, torch.searchsorted(keys, candidates).clamp_(max=len(keys) - 1)) == candidates
        overlap = torch.zeros_like(keys).scatter_add_(0, members, is_member.long())
        is_accepted = 3 * overlap > 2 * half_k_sets.get_row_lengths(block.columns)
        additions = candidates.index_select(0, find_nonzero(is_accepted.index_select(0, members) & ~is_member))
        keys = sort_values(torch.cat([keys, additions]), in_place=True).unique_consecutive()
        parts.append(CSRMatrix.from_entries(keys // width, keys % width, len(block)))
    return CSRMatrix.stack(parts)


def weight_sets(sets: CSRMatrix, distances: Tensor, max_distance: float = 1) -> CSRMatrix:
    """Return each set as a vector of weights exp(-distance), normalized to sum to `FIXED_POINT_ONE`."""
    weights = (distances.clamp(0, max_distance).neg_().exp_() * FIXED_POINT_ONE).long()
    rows = sets.get_row_indices()
    totals = weights.new_zeros(len(sets)).scatter_add_(0, rows, weights)
    return CSRMatrix(sets.offsets, sets.columns, (weights * FIXED_POINT_ONE // totals[rows]).int())


def encode_sets(
    sets: CSRMatrix, points: slice, space: Space, lists: Sequence[Neighbors], scale: DistanceScale
) -> CSRMatrix:
    """Apply `weight_sets` to the `sets` of `points`. Only similarities that are not in `lists` are computed."""
    index = torch.cat([result.index[points] for result in lists], dim=1)
    index, order = unpack_pairs(sort_values(pack_pairs(index, torch.arange(index.shape[1], device=index.device))))
    rows, stride = sets.get_row_indices(), space.size + 1  # with room for -1, so that the keys ascend
    listed_keys = (torch.arange(len(sets), device=index.device)[:, None] * stride + index).flatten()
    keys = rows * stride + sets.columns
    entries = torch.searchsorted(listed_keys, keys).clamp_(max=len(listed_keys) - 1)
    similarity = torch.cat([result.similarity[points] for result in lists], dim=1).gather(1, order.long())
    similarity, is_unlisted = similarity.take(entries), listed_keys.index_select(0, entries) != keys
    similarity[is_unlisted] = space.compute_pairs(sets.select_entries(is_unlisted), points.start)
    if isinstance(scale, Tensor):
        return weight_sets(sets, space.convert_to_distance(similarity, scale[points].index_select(0, rows)))
    return weight_sets(sets, (1 - similarity) / scale, max_distance=2 / scale)


def truncate_encodings(encodings: CSRMatrix, max_length: int) -> CSRMatrix:
    """Keep the `max_length` greatest weights of each row, and any that tie with the last. They are not rescaled."""
    rows, lengths = encodings.get_row_indices(), encodings.get_row_lengths()
    ascending = sort_values(pack_pairs(rows, encodings.values), in_place=True).int()
    last_kept = (encodings.offsets[1:] - lengths.clamp(max=max_length)).index_select(0, rows)
    return encodings.select_entries(encodings.values >= ascending.index_select(0, last_kept))


def average_encodings(
    encodings: CSRMatrix, nearest: CSRMatrix, width: int, max_entries: int, max_workers: int = 1
) -> CSRMatrix:
    """Return, for each row of `nearest`, the mean of the encodings that it lists (local query expansion)."""

    def average_block(rows: slice) -> CSRMatrix:
        block = nearest[rows]
        part = block.multiply(encodings, width)
        part.values = (part.values // block.get_row_lengths(part.get_row_indices())).int()
        return part

    blocks = nearest.split_product(encodings, width, max_entries)
    return CSRMatrix.stack(list(map_concurrently(average_block, blocks, max_workers)))
