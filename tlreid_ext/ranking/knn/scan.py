"""Exhaustive searches: over all pairs of points, tile by tile, or for some points only."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ...utils.distributed import RankGroup
from .queries import NeighborQuery
from .settings import SearchSettings
from .spaces import FeatureSpace, Space, TileFunction
from .top_k_buffer import TopKBuffer

_ALIGNMENT = 16  # matrix products are fastest on multiples of the SIMD width


def get_tile_size(space: Space, search: SearchSettings) -> int:
    """Return the side of a tile. On a CPU, the tile and its operands should fit in the cache."""
    preferred = 2048 if space.device.type == "cpu" else 16384
    # Where most of a tile's entries tie, their int64 keys take twice the memory that `max_entries` assumes.
    return min(preferred, max(_ALIGNMENT, int((search.max_entries / 2) ** 0.5) // _ALIGNMENT * _ALIGNMENT))


def split_into_blocks(size: int, max_size: int, start: int = 0) -> list[slice]:
    """Return nearly equal blocks of `size` points from `start`. All but the last are multiples of `_ALIGNMENT`."""
    group_count = -(-size // _ALIGNMENT)
    block_count = max(1, -(-group_count // max(1, max_size // _ALIGNMENT)))
    edges = [min(size, group_count * part // block_count * _ALIGNMENT) for part in range(block_count + 1)]
    return [slice(start + first, start + last) for first, last in pairwise(edges) if last > first]


def _split_by_camera(counts: list[int], tile_size: int) -> list[slice]:
    """Return blocks of points that are sorted by camera. Only small cameras share a block."""
    edges, stop = {0}, 0
    for count in counts:
        stop += count
        if count >= tile_size // 4:
            edges |= {stop - count, stop}
    spans = pairwise(sorted(edges | {stop}))
    return [block for first, last in spans for block in split_into_blocks(last - first, tile_size, first)]


def scan_tiles(
    bind_columns: Callable[[Any], TileFunction],
    space: Space,
    queries: Sequence[NeighborQuery],
    cameras: Tensor | None,
    search: SearchSettings,
    margins: Tensor | None = None,
) -> list[TopKBuffer]:
    """Return a buffer for each query. In a symmetric space, a tile of the upper triangle also updates its columns.

    Points are visited in the order of their cameras. Most tiles then hold only same-camera pairs or none, so they need
    no mask, and a tile that no query can use is not computed. `margins` are passed to the buffers.
    """
    tile_size, ranks = get_tile_size(space, search), search.ranks
    points, blocks = torch.arange(space.size, device=space.device), split_into_blocks(space.size, tile_size)
    selections: Sequence[slice | Tensor] = blocks
    camera_ranges = [(0, 0)] * len(blocks)
    if is_sorted := any(query.uses_cameras for query in queries):
        assert cameras is not None
        cameras, points = cameras.sort(stable=True)
        blocks = _split_by_camera(cameras.unique_consecutive(return_counts=True)[1].tolist(), tile_size)
        selections = [points[block] for block in blocks]
        camera_ranges = [(int(cameras[block.start]), int(cameras[block.stop - 1])) for block in blocks]
    buffers = [query.create_buffer(space.size, space.device, margins) for query in queries]
    # The farthest points are read first, before the diagonal is overwritten.
    targets = sorted(zip(queries, buffers, strict=True), key=lambda target: not target[0].is_farthest)
    get_tile_function = lru_cache(search.max_workers)(lambda j: bind_columns(selections[j]))

    def list_targets(i: int, j: int) -> list[tuple[NeighborQuery, TopKBuffer, bool]]:
        """Return the queries that can use tile (i, j), their buffers, and whether the tile mixes cameras."""
        (first_min, first_max), (second_min, second_max) = camera_ranges[i], camera_ranges[j]
        has_pairs = {
            "same camera": first_min <= second_max and second_min <= first_max,
            "other cameras": min(first_min, second_min) != max(first_max, second_max),
        }
        return [(*target, all(has_pairs.values())) for target in targets if has_pairs.get(target[0].among, True)]

    def scan_tile(position: tuple[int, int]) -> None:
        i, j = position
        rows, columns, tile = blocks[i], blocks[j], get_tile_function(j)(selections[i])
        for query, buffer, is_mixed in list_targets(i, j):
            if i == j and not query.is_farthest:
                tile.diagonal().fill_(torch.inf)
            scores = tile
            if is_mixed and query.uses_cameras:
                assert cameras is not None
                scores = _mask_cameras(tile, query, cameras[rows], cameras[columns])
            mirrored = columns if space.is_symmetric and i != j else None
            buffer.update(scores, rows, mirrored, (points[rows], points[columns]))

    # Diagonal tiles come first: in data sorted by identity or time, they raise the thresholds most.
    search.map_blocks(scan_tile, ranks.get_shard([(i, i) for i in range(len(blocks)) if list_targets(i, i)]))
    _share_thresholds(buffers, ranks)
    tiles = [(i, j) for j in range(len(blocks)) for i in reversed(range(j)) if list_targets(i, j)]
    tiles += [] if space.is_symmetric else sorted(((j, i) for i, j in tiles), key=lambda tile: tile[1])
    search.map_blocks(scan_tile, tiles[ranks.rank :: ranks.size])
    for buffer in buffers:
        _merge_ranks(buffer, ranks, search.max_entries)
        if is_sorted:
            buffer.keys = torch.empty_like(buffer.keys).index_copy_(0, points, buffer.keys)
    return buffers


def _share_thresholds(buffers: Sequence[TopKBuffer], ranks: RankGroup) -> None:
    for buffer in buffers if ranks.size > 1 else ():
        rows = torch.arange(len(buffer.keys), device=buffer.keys.device)
        for thresholds in ranks.gather_tensors(buffer.thresholds.clone()):
            buffer.raise_thresholds(rows, thresholds)


def _merge_ranks(buffer: TopKBuffer, ranks: RankGroup, max_entries: int) -> None:
    """Add to `buffer` what the other ranks found in their tiles."""
    if ranks.size > 1:
        for rows in split_into_blocks(len(buffer.keys), max_entries // (4 * buffer.k * ranks.size)):
            parts = ranks.gather_tensors(buffer.keys[rows])
            buffer.merge_keys(rows, torch.cat(parts[: ranks.rank] + parts[ranks.rank + 1 :], dim=1))


def _mask_cameras(tile: Tensor, query: NeighborQuery, row_cameras: Tensor, column_cameras: Tensor) -> Tensor:
    """Return a copy of `tile` with -inf for the pairs that `query` excludes."""
    unique_cameras, camera_indices = row_cameras.unique(return_inverse=True)
    infinity = tile.new_tensor(torch.inf)
    limits = torch.where(query.match_cameras(unique_cameras[:, None], column_cameras), infinity, -infinity)
    return limits.index_select(0, camera_indices).clamp_(max=tile)


def scan_rows(
    space: FeatureSpace,
    points: Tensor,
    queries: Sequence[NeighborQuery],
    cameras: Tensor | None,
    search: SearchSettings,
    candidates: Tensor | None = None,
) -> list[TopKBuffer]:
    """Return a buffer for each query, with a row for each of `points`. This rank does all of the work.

    `candidates` are the ascending indices of the points that may be listed; by default, all.
    """
    buffers = [query.create_buffer(len(points), space.device) for query in queries]
    targets = sorted(zip(queries, buffers, strict=True), key=lambda target: not target[0].is_farthest)
    indices = torch.arange(space.size, device=space.device) if candidates is None else candidates
    self_columns, tile_size = torch.searchsorted(indices, points), get_tile_size(space, search)
    for rows in split_into_blocks(len(points), tile_size):
        # The few `points` are the packed operand, so the many candidates are read only once, in place.
        compute_tile, block = space.bind_columns(points[rows]), points[rows]
        for columns in split_into_blocks(len(indices), min(8 * tile_size, tile_size**2 // len(block))):
            tile = compute_tile(columns if candidates is None else indices[columns])
            positions = (self_columns[rows] - columns.start).clamp_(0, len(tile) - 1)
            self_rows = (indices[columns][positions] == block).nonzero()[:, 0]
            for query, buffer in targets:
                if not query.is_farthest:
                    tile[positions[self_rows], self_rows] = torch.inf
                scores = tile
                if query.uses_cameras:
                    assert cameras is not None
                    scores = _mask_cameras(tile, query, cameras[indices[columns]], cameras[block])
                buffer.update(scores, None, rows, (indices[columns], block))
    return buffers


def sample_points(space: Space, count: int) -> Tensor:
    """Return the indices of up to `count` points in a random order that depends only on `space.size`."""
    return torch.randperm(space.size, generator=torch.Generator().manual_seed(0), device="cpu")[:count].to(space.device)
