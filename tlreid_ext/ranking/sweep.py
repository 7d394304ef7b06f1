"""Scoring a re-ranker over a grid of k1, k2 and lambda."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ..errors import UserError
from ..utils.progress import track_progress
from .inputs import check_settings, stack_normalized
from .k_reciprocal import Graph, build_graph, create_blended_ranking, find_reciprocal_sets, select_k2_nearest
from .knn.encoding import encode_sets, expand_sets
from .knn.jaccard import InvertedIndex, blend_distances
from .knn.settings import SearchSettings
from .knn.spaces import FeatureSpace
from .knn.subspace import reduce_dimensions
from .labels import encode_cameras
from .methods import METHODS, rerank
from .metrics import Scorer, Scores

# The neighbor lists of these methods do not depend on the settings, so one search serves the whole grid.
SHARED_SEARCH_METHODS = ("k-reciprocal", "ca-jaccard", "bar")
MAX_GRID_SIZE = 1000
type Setting = tuple[int, int, float]  # k1, k2 and jaccard_weight


@dataclass(frozen=True)
class SweepGrid:
    """The values of each setting. The defaults include Zhong et al.'s."""

    k1: tuple[int, ...] = (10, 15, 20, 30)
    k2: tuple[int, ...] = (1, 3, 6)
    jaccard_weight: tuple[float, ...] = (0.5, 0.7, 0.9)

    def __post_init__(self) -> None:
        if not 0 < (size := len(self.k1) * len(self.k2) * len(self.jaccard_weight)) <= MAX_GRID_SIZE:
            raise UserError(f"a sweep takes 1 to {MAX_GRID_SIZE:,} settings, got {size:,}; list fewer values")
        for setting in self.list_settings():
            check_settings(*setting, weight_name="lambda")

    def list_settings(self) -> list[Setting]:
        return list(product(self.k1, self.k2, self.jaccard_weight))


def sweep_reranking(
    method: str, grid: SweepGrid, create_scorer: Callable[[], Scorer], arguments: dict[str, Any]
) -> dict[Setting, Scores]:
    """Return the scores of `rerank(method=method, **arguments)` at each setting of `grid`."""
    scorers = {setting: create_scorer() for setting in grid.list_settings()}
    compute_blocks = _compute_shared_blocks if method in SHARED_SEARCH_METHODS else _compute_separate_blocks
    for setting, rows, distances in compute_blocks(method, grid, arguments):
        scorers[setting].add_block(rows, distances)
    return {setting: scorer.compute_scores() for setting, scorer in scorers.items()}


def _compute_separate_blocks(
    method: str, grid: SweepGrid, arguments: dict[str, Any]
) -> Iterator[tuple[Setting, slice, Tensor]]:
    for setting in track_progress(grid.list_settings(), "sweep"):
        overrides = dict(zip(("k1", "k2", "jaccard_weight"), setting, strict=True))
        for rows, distances in rerank(method=method, **arguments | overrides).blocks():
            yield setting, rows, distances


def _compute_shared_blocks(
    method: str, grid: SweepGrid, arguments: dict[str, Any]
) -> Iterator[tuple[Setting, slice, Tensor]]:
    """Search once for the longest lists. Each k1 then shares its sets, and each k2 its Jaccard distances."""
    device, shape = arguments["device"], (len(arguments["query"]), len(arguments["gallery"]))
    views = [
        reduce_dimensions(stack_normalized(device, **{side: arguments[side + suffix] for side in ("query", "gallery")}))
        for suffix in (("", "_masked") if METHODS[method].uses_masks else ("",))
    ]
    cameras = None
    if METHODS[method].uses_cameras:
        cameras = encode_cameras(arguments["query_cams"], arguments["gallery_cams"], shape)
        cameras = None if cameras is None else cameras.to(device)
    search, fused = SearchSettings.from_options(device), FeatureSpace(views, [1] * len(views))
    graph = build_graph(fused, max(grid.k1), max(grid.k2), search, cameras, expand=False)
    original_space = fused if arguments["fused_original"] or len(views) == 1 else FeatureSpace(views[:1])
    # The Jaccard distance has the weight 0 here, so the smallest settings give it.
    original_ranking = create_blended_ranking(_derive_graphs(graph, 1, (1,))[0], original_space, shape[0], 0.0, search)
    gallery, is_needed = slice(shape[0], None), torch.ones(fused.size, dtype=torch.bool, device=device)
    for k1 in track_progress(grid.k1, "sweep"):
        graphs = _derive_graphs(graph, k1, grid.k2)
        indexes = [
            InvertedIndex(derived.unaveraged_encodings, derived.k2_nearest[gallery], is_needed, search.max_entries)
            for derived in graphs
        ]
        for rows, original in original_ranking.blocks():
            for k2, derived, index in zip(grid.k2, graphs, indexes, strict=True):
                queries = derived.compute_encodings(rows)
                jaccard = blend_distances(torch.zeros_like(original), queries, index, 1.0, search.max_entries)
                for weight in grid.jaccard_weight:
                    yield (k1, k2, weight), rows, original.lerp(jaccard, weight)


def _derive_graphs(graph: Graph, k1: int, k2_values: tuple[int, ...]) -> list[Graph]:
    """Return the graph that `build_graph` gives for `k1` and each k2, from prefixes of the lists in `graph`."""
    sets = find_reciprocal_sets(graph.neighbors, k1, graph.max_sparse_entries)
    if len(graph.neighbors) == 1:
        half_k_sets = find_reciprocal_sets(graph.neighbors, k1, graph.max_sparse_entries, half_k=True)
        sets = expand_sets(sets, half_k_sets, graph.max_sparse_entries)
    encodings = encode_sets(sets, slice(0, graph.space.size), graph.space, graph.neighbors, graph.scale)
    graph = replace(graph, unaveraged_encodings=encodings)
    return [replace(graph, k2_nearest=select_k2_nearest(graph.neighbors, k2)) for k2 in k2_values]
