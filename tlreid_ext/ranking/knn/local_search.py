"""Searches among a few candidates for each point, such as the neighbors of its neighbors."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .kernels import pack_pairs, sort_values, unpack_pairs
from .neighbors import find_neighbors
from .queries import NeighborQuery, Neighbors
from .scan import split_into_blocks
from .settings import SearchSettings
from .spaces import FeatureSpace
from .top_k_buffer import TopKBuffer

MAX_EXHAUSTIVE_POINTS = 6000  # comparing all pairs of this many points is no slower
_LOCALITY_LINKS, _LOCALITY_ROUNDS = 6, 3

Proposer = Callable[[Tensor], Tensor]  # takes points (n,), and returns their candidates (n, c), padded with -1


def update_neighbors(space: FeatureSpace, k: int, previous: Neighbors, search: SearchSettings) -> Neighbors:
    """Return each point's `k` nearest among those within two links of it in `previous`; in a small set, among all.

    It suits features that were smoothed over `previous`, since that moves a point only towards those points.
    """
    query = NeighborQuery(k)
    if space.size <= MAX_EXHAUSTIVE_POINTS:
        return find_neighbors(space, [query], search=search)[0]
    buffer, propose = query.create_buffer(space.size, space.device), create_expander([previous.index])
    points = sort_by_locality(torch.arange(space.size, device=space.device), previous.index)
    replace_lists([buffer], points, lambda rows: rank_candidates(space, [query], None, rows, propose(rows)), search)
    return Neighbors.from_buffer(buffer, space.max_similarity)


def sort_by_locality(points: Tensor, index: Tensor) -> Tensor:
    """Return `points` in an order in which those with overlapping lists `index` (N, k) are close together.

    Consecutive points then share most of their candidates, whose features are read from the cache instead of memory.
    """
    links, labels = index[:, :_LOCALITY_LINKS], torch.arange(len(index), device=index.device)
    for _ in range(_LOCALITY_ROUNDS):  # each round's groups are larger, and keep the order of the smaller ones
        labels = torch.minimum(labels, labels[links].amin(1))
        points = points[labels[points].argsort(stable=True)]
    return points


def rank_candidates(
    space: FeatureSpace, queries: Sequence[NeighborQuery], cameras: Tensor | None, points: Tensor, candidates: Tensor
) -> list[TopKBuffer]:
    """Return a buffer for each query, with a row for each of `points` (n,), from itself and its `candidates` (n, c)."""
    candidates, similarity = space.compute_lists(points, torch.cat([points[:, None], candidates], dim=1))
    similarity.masked_fill_(candidates == points[:, None], torch.inf).masked_fill_(candidates < 0, -torch.inf)
    buffers = [query.create_buffer(len(points), points.device) for query in queries]
    for query, buffer in zip(queries, buffers, strict=True):
        scores = similarity
        if query.uses_cameras:
            assert cameras is not None
            scores = similarity.masked_fill(
                ~query.match_cameras(cameras[points, None], cameras[candidates]), -torch.inf
            )
        buffer.merge_lists(slice(None), candidates, scores)
    return buffers


def replace_lists(
    buffers: Sequence[TopKBuffer],
    points: Tensor,
    rank_block: Callable[[Tensor], list[TopKBuffer]],
    search: SearchSettings,
) -> None:
    """Replace the rows `points` of `buffers` with the results of `rank_block`. The ranks share the blocks."""
    ranks, width = search.ranks, sum(4 * buffer.k + 32 for buffer in buffers) + 256
    blocks = split_into_blocks(len(points), min(4096, search.max_entries // (4 * width * search.max_workers)))
    results = search.map_blocks(rank_block, [points[rows] for rows in blocks[ranks.rank :: ranks.size]])
    points = torch.cat([points[rows] for rank in range(ranks.size) for rows in blocks[rank :: ranks.size]])
    for number, buffer in enumerate(buffers):
        keys = torch.cat([buffer.keys[:0], *(result[number].keys for result in results)])
        buffer.keys.index_copy_(0, points, ranks.concatenate(keys))


def create_expander(lists: Sequence[Tensor]) -> Proposer:
    """Return a function that proposes the points within two links, where a link is a list entry or its reverse."""
    total_width = sum(index.shape[1] for index in lists)

    def take_nearest(count: int) -> Tensor:
        widths = [max(3, round(count * index.shape[1] / total_width)) for index in lists]
        return torch.cat([index[:, :width].int() for index, width in zip(lists, widths, strict=True)], dim=1)

    forward = take_nearest(max(13, total_width // 2))
    reverse = _reverse_lists(forward, 16)
    first_links = torch.cat([take_nearest(8), reverse[:, :4]], dim=1)
    # The index -1 selects a last row of padding.
    second_links = torch.nn.functional.pad(torch.cat([forward, reverse[:, :4]], dim=1), (0, 0, 0, 1), value=-1)

    def propose_candidates(points: Tensor) -> Tensor:
        links = reverse[points], *(index[points] for index in lists)
        return torch.cat([*links, second_links[first_links[points]].flatten(1)], dim=1)

    return propose_candidates


def _reverse_lists(index: Tensor, count: int) -> Tensor:
    """Return for each point up to `count` other points whose rows of `index` list it, in the order of its position."""
    size = len(index)
    points = torch.arange(size, device=index.device, dtype=torch.int32)
    targets = index.masked_fill(index == points[:, None], -1).T.flatten()
    targets, positions = unpack_pairs(sort_values(pack_pairs(targets, torch.arange(len(targets), device=index.device))))
    entries = torch.searchsorted(targets, points)[:, None] + torch.arange(count, device=index.device)
    is_valid = entries < torch.searchsorted(targets, points, right=True)[:, None]
    return (positions[entries.clamp_(max=len(targets) - 1)] % size).masked_fill_(~is_valid, -1)
