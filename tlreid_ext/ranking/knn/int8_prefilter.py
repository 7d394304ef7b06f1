"""An exact neighbor search that does most of its work in 8-bit integers.

Integer products give a bound on every similarity, and each point keeps the candidates with the best bounds.
Those are ranked in float32. A row is proven if its k-th similarity is better than the bound of every point that was
not kept; any other row is searched again in float32.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ...utils.matmul import MAX_INT8_CODE, PackedInt8Linear, PackedLinear, get_int8_speedup
from .queries import NeighborQuery
from .scan import get_tile_size, sample_points, scan_rows, scan_tiles, split_into_blocks
from .settings import SearchSettings
from .spaces import FeatureSpace, TileFunction
from .top_k_buffer import TopKBuffer

_ROTATION_SIZE = 64
_ERROR_RATIO = 0.011  # the typical norm of a vector's rounding error, over its own norm
_FLOAT32_MARGIN = 1e-5  # for each of two points; it covers the rounding of the float32 steps
_SAMPLE_SIZE = 96
# Measured costs, in units of one multiply-add of a float32 matrix product with AVX2.
_PAIR_COST = 30  # scaling one entry of a tile
_CANDIDATE_COST = 30_000  # keeping one more candidate in a row's buffer
_CHECK_COST = 8  # for each dimension: one candidate's float32 similarity, whose operand is not in the cache
_SETUP_COST = 800  # for each dimension: quantizing one point, and its share of the sample


class _Quantizer:
    """Centers features, rotates them so that no coordinate is much larger than the others, and rounds them."""

    def __init__(self, space: FeatureSpace) -> None:
        self._space, self._mean = space, space.get_features(sample_points(space, 1024)).mean(0)
        noise = torch.randn(2 * [_ROTATION_SIZE], generator=torch.Generator().manual_seed(0), dtype=torch.float64)
        self._rotate = PackedLinear(torch.linalg.qr(noise).Q.float())

    def __call__(self, rows: slice | Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return codes (n, D'), and scales, offsets and errors (n,).

        The similarity of points i and j is within `errors[i] + errors[j]` of
        `scales[i] * scales[j] * codes[i] @ codes[j] + offsets[i] + offsets[j]`.
        """
        centered = self._space.get_features(rows) - self._mean
        offsets = (centered * self._mean).sum(1) + self._mean.square().sum() / 2
        padded = F.pad(centered, (0, -centered.shape[1] % _ROTATION_SIZE))
        # Each rotation mixes evenly spaced coordinates, since those with large variances are often adjacent.
        rotated = self._rotate(padded.view(len(padded), _ROTATION_SIZE, -1).mT.reshape(-1, _ROTATION_SIZE))
        rotated = rotated.view(len(padded), -1)
        scales = rotated.abs().amax(1, keepdim=True).clamp_(min=1e-12) / MAX_INT8_CODE
        codes = (rotated / scales).round_()
        norms, residuals = rotated.norm(dim=1), rotated.addcmul_(codes, scales, value=-1).norm(dim=1)
        # With norms n and residuals e, Cauchy-Schwarz bounds the error by e_i n_j + n_i e_j + e_i e_j. The inequality
        # 2 a b <= a^2 / c + c b^2 splits that into a term for each point.
        errors = (residuals.square() * (1 / _ERROR_RATIO + 1) + _ERROR_RATIO * norms.square()) / 2
        return codes.to(torch.int8), scales[:, 0], offsets, errors + _FLOAT32_MARGIN


def plan_prefilter(
    space: FeatureSpace, queries: Sequence[NeighborQuery], cameras: Tensor | None, search: SearchSettings
) -> list[int] | None:
    """Return the number of candidates to keep for each query, or None if a float32 search would be as fast.

    An exact search for a sample shows how many candidates a proof takes. Near-duplicates, as in video, take many.
    """
    speedup = get_int8_speedup(space.device)
    pair_count = min(space.size, sum(query.count_eligible(space.size, cameras) for query in queries)) / 2
    overhead = max(1.0, speedup / 2)  # CPUs with faster integer products also have faster float32 products
    candidate_cost = overhead * (_CANDIDATE_COST + _CHECK_COST * space.width)
    saving = pair_count * (space.width * (1 - 1 / speedup) - overhead * _PAIR_COST)
    saving = 0.8 * saving - overhead * _SETUP_COST * space.width
    spare_count = int(saving / candidate_cost) - sum(query.k for query in queries) // 2
    if spare_count < 8 * len(queries):
        return None
    sample = sample_points(space, _SAMPLE_SIZE)
    errors = _Quantizer(space)(sample)[3]
    probes = [replace(query, k=min(query.k + min(spare_count, 4 * query.k + 128), space.size)) for query in queries]
    counts = []
    for query, buffer in zip(queries, scan_rows(space, sample, probes, cameras, search), strict=True):
        similarity = buffer.get_lists()[1]
        slack = errors + errors.mean()
        gaps = (similarity[:, query.k - 1 :] - similarity[:, query.k - 1 : query.k]).abs()
        # The fraction of rows that are unproven with each number of extra candidates, and the cost of that number.
        unproven = (gaps <= slack[:, None]).float().mean(0)
        costs = unproven * space.size * space.width + torch.arange(len(unproven)) * candidate_cost
        saving -= float(costs.min()) + query.k * overhead * _CHECK_COST * space.width
        counts.append(min(query.k + math.ceil(1.15 * int(costs.argmin())) + 2, space.size))
    return counts if saving > 0 else None


def search_with_prefilter(
    space: FeatureSpace,
    queries: Sequence[NeighborQuery],
    cameras: Tensor | None,
    search: SearchSettings,
    candidate_counts: Sequence[int],
) -> list[TopKBuffer]:
    """Return the buffers of an exact search that keeps `candidate_counts` candidates for the `queries`."""
    quantize, tile_size, ranks = _Quantizer(space), get_tile_size(space, search), search.ranks
    parts = search.map_blocks(quantize, split_into_blocks(space.size, min(tile_size, 2**18 // space.width)))
    codes, scales, offsets, errors = map(torch.cat, zip(*parts, strict=True))
    del parts

    def bind_columns(columns: slice | Tensor) -> TileFunction:
        multiply, column_offsets = PackedInt8Linear(codes[columns], scales[columns]), offsets[columns]

        def estimate_similarities(rows: slice | Tensor) -> Tensor:
            tile = multiply(codes[rows])
            return torch.addcmul(column_offsets, tile, scales[rows, None], out=tile).add_(offsets[rows, None])

        return estimate_similarities

    wide_queries = [replace(query, k=count) for query, count in zip(queries, candidate_counts, strict=True)]
    candidate_buffers = scan_tiles(bind_columns, space, wide_queries, cameras, search, errors)
    buffers = [query.create_buffer(space.size, space.device) for query in queries]
    is_proven = torch.ones(space.size, dtype=torch.bool)
    blocks = ranks.get_shard(split_into_blocks(space.size, tile_size))

    def rank_block(rows: slice) -> None:
        for candidates, buffer in zip(candidate_buffers, buffers, strict=True):
            is_proven[rows] &= _rank_candidates(space, candidates, buffer, rows, errors[rows, None])

    search.map_blocks(rank_block, blocks)
    shard = slice(blocks[0].start, blocks[-1].stop) if blocks else slice(0, 0)
    for buffer in buffers:
        buffer.keys = ranks.concatenate(buffer.keys[shard])
    unproven = (~ranks.concatenate(is_proven[shard])).nonzero()[:, 0]
    batches = ranks.get_shard([unproven[rows] for rows in split_into_blocks(len(unproven), min(tile_size, 512))])
    results = search.map_blocks(lambda points: scan_rows(space, points, queries, cameras, search), batches)
    for index, buffer in enumerate(buffers):
        keys = torch.cat([buffer.keys[:0], *(result[index].keys for result in results)])
        buffer.keys[unproven] = ranks.concatenate(keys)
    return buffers


def _rank_candidates(
    space: FeatureSpace, candidates: TopKBuffer, buffer: TopKBuffer, rows: slice, row_errors: Tensor
) -> Tensor:
    """Fill `rows` of `buffer` with the best `candidates` in float32, and return whether each row is proven.

    The values of `candidates` include the error of their column, so adding `row_errors` (n, 1) makes them bounds.
    """
    points, (columns, values) = torch.arange(rows.start, rows.stop), candidates.get_lists(rows)

    def can_improve() -> Tensor:
        thresholds = buffer.thresholds[rows, None]
        return values + row_errors >= thresholds if buffer.largest else values - row_errors <= thresholds

    _merge_candidates(buffer, rows, space, points, columns[:, : buffer.k])
    _merge_candidates(buffer, rows, space, points, columns.masked_fill(~can_improve(), -1)[:, buffer.k :])
    return ~can_improve()[:, -1] | (candidates.k == space.size)


def _merge_candidates(buffer: TopKBuffer, rows: slice, space: FeatureSpace, points: Tensor, candidates: Tensor) -> None:
    """Merge into `rows` of `buffer` the similarities of `points` (n,) to `candidates` (n, c), where -1 is padding."""
    candidates, similarity = space.compute_lists(points, candidates)
    if buffer.largest:
        similarity.masked_fill_(candidates == points[:, None], torch.inf)
    similarity.masked_fill_(candidates < 0, -torch.inf if buffer.largest else torch.inf)
    buffer.merge_lists(rows, candidates, similarity)
