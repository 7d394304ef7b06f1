"""Eq. 13: the nearest neighbors of every point, without an N x N array."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...errors import UserError
from ...utils.log import logger
from .int8_prefilter import plan_prefilter, search_with_prefilter
from .queries import NeighborQuery, Neighbors
from .scan import scan_tiles
from .settings import SearchSettings
from .spaces import FeatureSpace, Space
from .top_k_buffer import TopKBuffer

MAX_EXACT_POINTS = 32_768  # a search among this many points is no faster if it is approximate


def find_neighbors(
    space: Space,
    queries: Sequence[NeighborQuery],
    cameras: Tensor | None = None,
    *,
    search: SearchSettings,
    previous: Sequence[Neighbors] = (),
) -> list[Neighbors]:
    """Return the lists for each of `queries`. An exact search answers them all in one pass over the pairs.

    `previous` are any lists of the same points in a similar space, such as before smoothing. An approximate search
    refines them if that gives enough recall, which saves building an index. An exact search ignores them.
    """
    queries = [replace(query, k=min(query.k, space.size)) for query in queries]
    if search.ranks.size > 1:
        _check_ranks_agree(space, queries, search)
    results: dict[NeighborQuery, Neighbors] = {}
    if search.is_approximate and isinstance(space, FeatureSpace):
        from .approximate import search_approximately  # imports FAISS

        if large := [query for query in queries if query.count_eligible(space.size, cameras) > MAX_EXACT_POINTS]:
            results |= zip(large, search_approximately(space, large, cameras, search, previous), strict=True)
        elif not previous:
            logger.info(f"Neighbors of {space.size:,} images: recall 100%, since an exact search is faster here.")
    if remaining := [query for query in queries if query not in results]:
        for query, buffer in zip(remaining, _search_exactly(space, remaining, cameras, search), strict=True):
            results[query] = Neighbors.from_buffer(buffer, space.max_similarity)
    return [results[query] for query in queries]


def _search_exactly(
    space: Space, queries: Sequence[NeighborQuery], cameras: Tensor | None, search: SearchSettings
) -> list[TopKBuffer]:
    if isinstance(space, FeatureSpace):
        # Ranks on different hardware may plan differently, and must all take one path.
        plan, *other_plans = search.ranks.gather_objects(lambda: plan_prefilter(space, queries, cameras, search))
        if plan and all(other_plans):
            return search_with_prefilter(space, queries, cameras, search, plan)
    return scan_tiles(space.bind_columns, space, queries, cameras, search)


def _check_ranks_agree(space: Space, queries: Sequence[NeighborQuery], search: SearchSettings) -> None:
    """Compare the ranks' requests, and the similarities of their first points to their last points."""
    tile = space.bind_columns(slice(0, min(8, space.size)))(slice(max(0, space.size - 8), space.size))
    request = space.size, queries, search.is_approximate
    for other_request, values in search.ranks.gather_objects(lambda: (request, tile.tolist())):
        if other_request != request or not torch.allclose(tile, tile.new_tensor(values), atol=1e-2):
            raise UserError("distributed=True requires the same features and settings on every rank, but they differ")
