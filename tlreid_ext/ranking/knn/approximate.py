"""An approximate neighbor search, whose time grows linearly with the number of points.

Candidates come from a FAISS index and from neighbors of neighbors, and are ranked by their exact similarities. An
exact search for a sample of the points gives the recall, which decides how much of each step is done.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor

from ...utils.log import logger
from .faiss_index import CandidateFinder
from .local_search import Proposer, create_expander, rank_candidates, replace_lists, sort_by_locality
from .queries import NeighborQuery, Neighbors
from .scan import sample_points, scan_rows
from .settings import SearchSettings
from .spaces import FeatureSpace
from .subspace import sample_rows
from .top_k_buffer import TopKBuffer

_SAMPLE_SIZE = 512
_INDEX_RECALL = 0.95  # the index scans more codes until it reaches this, or its limit
_MIN_SCANNED_CODES, _MAX_SCANNED_DIMENSIONS = 1024, 2 << 20  # for each point; the limit is codes times their width
_LOW_RECALL, _HIGH_RECALL = 0.9, 0.98
_MAX_EXPANSIONS = 5


def search_approximately(
    space: FeatureSpace,
    queries: Sequence[NeighborQuery],
    cameras: Tensor | None,
    search: SearchSettings,
    previous: Sequence[Neighbors],
) -> list[Neighbors]:
    """Return approximate lists for `queries`, and log their recall. `previous` is as in `find_neighbors`."""
    sample = sample_points(space, _SAMPLE_SIZE)
    # The farthest points of the sample are the candidates for the farthest points of all.
    probes = [replace(query, k=min(query.k + 1, space.size)) if query.is_farthest else query for query in queries]
    exact = dict(zip(queries, scan_rows(space, sample, probes, cameras, search), strict=True))
    results = {query: _find_farthest(space, query, exact[query], search) for query in exact if query.is_farthest}
    if nearest := {query: buffer for query, buffer in exact.items() if not query.is_farthest}:
        state = _NearestSearch(space, list(nearest), cameras, search)
        state.select_points(torch.arange(space.size, device=space.device), sample, list(nearest.values()))
        state.improve_lists(previous)
        recalls = state.recalls
        message = f"Approximate neighbors of {space.size:,} images: sampled recall {state.format_recalls()}"
        if search.query_count and min(recalls) < _HIGH_RECALL:
            state.improve_query_lists()
            message += f"; around the queries, {state.format_recalls()}"
        if min(state.recalls) < _LOW_RECALL:
            logger.warning(f'{message}. If that is too low, use neighbor_search="exact".')
        else:
            logger.info(f"{message}.")
        for query, buffer, recall in zip(nearest, state.buffers, recalls, strict=True):
            results[query] = Neighbors.from_buffer(buffer, space.max_similarity, recall)
    return [results[query] for query in queries]


def _find_farthest(space: FeatureSpace, query: NeighborQuery, exact: TopKBuffer, search: SearchSettings) -> Neighbors:
    """Search among the farthest points of the sample, `exact`. A few outliers are far from nearly all points."""
    candidates, points = exact.get_lists()[0].unique(), torch.arange(space.size, device=space.device)
    buffer = query.create_buffer(space.size, space.device)
    blocks = search.ranks.get_shard(points.split(4096))
    keys = search.map_blocks(lambda block: scan_rows(space, block, [query], None, search, candidates)[0].keys, blocks)
    buffer.keys = search.ranks.concatenate(torch.cat([buffer.keys[:0], *keys]))
    # The first sample gave the candidates, so the recall is measured on other points.
    sample = sample_points(space, _SAMPLE_SIZE + 64)[-64:]
    expected, actual = scan_rows(space, sample, [query], None, search)[0].get_lists()[1], buffer.get_lists(sample)[1]
    return Neighbors.from_buffer(buffer, space.max_similarity, _compute_recall(-actual, -expected))


def _compute_recall(actual: Tensor, expected: Tensor) -> float:
    """Compare two lists of descending similarities (n, k). A tie counts as found, and the point itself does not."""
    is_expected = expected.isfinite()
    min_similarity = expected.masked_fill(~is_expected, torch.inf).amin(1, keepdim=True)
    found_count = int((actual.isfinite() & (actual >= min_similarity - 2e-6)).sum())
    return min(1.0, found_count / expected_count) if (expected_count := int(is_expected.sum())) else 1.0


class _NearestSearch:
    """The best lists so far. A step is tried on the sample, and is applied to all points only if it gains enough."""

    def __init__(
        self, space: FeatureSpace, queries: Sequence[NeighborQuery], cameras: Tensor | None, search: SearchSettings
    ) -> None:
        self._space, self._queries, self._cameras, self._search = space, queries, cameras, search
        self.buffers = [query.create_buffer(space.size, space.device) for query in queries]

    @cached_property
    def _finder(self) -> CandidateFinder:
        return CandidateFinder(self._space, self._cameras, self._search)

    def select_points(self, points: Tensor, sample: Tensor, exact: Sequence[TopKBuffer]) -> None:
        """Apply later steps to `points`, and measure them on `sample`, whose `exact` lists are given."""
        # The order by camera gives each index large batches.
        self._points = points if self._cameras is None else points[self._cameras[points].argsort(stable=True)]
        self._sample, self._expected = sample, [buffer.get_lists()[1] for buffer in exact]
        self.recalls = self._share_recalls(self.buffers, sample)

    def format_recalls(self) -> str:
        pairs = zip(self._queries, self.recalls, strict=True)
        return ", ".join(f"{recall:.1%} (k={query.k}, {query.among})" for query, recall in pairs)

    def improve_lists(self, previous: Sequence[Neighbors]) -> None:
        if previous:
            self._apply(create_expander([result.index for result in previous]), previous[0].index)
            self._expand_lists(min_gain=0.02)
        if min(self.recalls) < _LOW_RECALL:
            propose = self._tune_index(_INDEX_RECALL)
            if not previous or max(self._measure_gains(propose)) >= 0.05:
                self._apply(propose)
                self._expand_lists(min_gain=0.004)

    def improve_query_lists(self) -> None:
        """Search further for the queries, their neighbors, and the points that are closest to those.

        Only these lists affect a ranking. A distractor that misses its true neighbors lists some person's images
        instead, and then competes with them.
        """
        space, lists = self._space, [buffer.get_lists()[0] for buffer in self.buffers]
        is_near = torch.zeros(space.size + 1, dtype=torch.bool, device=space.device)  # the last entry is for -1
        for index in lists:
            is_near[index[: self._search.query_count]] = True
        is_near[: self._search.query_count], is_near[-1] = True, False
        closest = torch.cat([index[:, : index.shape[1] // 4 + 1] for index in lists], dim=1)
        points = (is_near[:-1] | is_near[closest].any(1)).nonzero()[:, 0]
        sample = sample_rows(points, _SAMPLE_SIZE // 2)
        self.select_points(points, sample, scan_rows(space, sample, self._queries, self._cameras, self._search))
        if min(self.recalls) < _HIGH_RECALL:
            self._apply(self._tune_index(_HIGH_RECALL, limit_factor=min(max(space.size // len(points), 3), 16)))

    def _tune_index(self, target_recall: float, limit_factor: int = 1) -> Proposer:
        """Return a search of the index that scans no more codes than each query needs for `target_recall`."""
        max_count = min(limit_factor * _MAX_SCANNED_DIMENSIONS // self._finder.width, self._space.size)
        proposers = []
        for number, query in enumerate(self._queries):
            if self.recalls[number] >= target_recall:
                continue
            count = _MIN_SCANNED_CODES * limit_factor
            while True:
                propose = partial(self._finder.find_candidates, query=query, scanned_count=min(count, max_count))
                if count >= max_count or self._measure_recalls(propose)[number] >= target_recall:
                    break
                count *= 2
            proposers.append(propose)
        return lambda points: torch.cat([propose(points) for propose in proposers], dim=1)

    def _expand_lists(self, min_gain: float) -> None:
        """Add neighbors of neighbors. After the first round, each must find a third of what is missing."""
        for round_number in range(_MAX_EXPANSIONS):
            if min(self.recalls) > 1 - min_gain:
                return
            lists = [buffer.get_lists()[0] for buffer in self.buffers]
            expand = create_expander(lists)
            required = [max(min_gain, (1 - recall) / 3 if round_number else 0) for recall in self.recalls]
            if all(gain < limit for gain, limit in zip(self._measure_gains(expand), required, strict=True)):
                return
            self._apply(expand, lists[0])

    def _measure_recalls(self, propose: Proposer) -> list[float]:
        """Return the recalls that `propose` would give. They are rank 0's, so that all ranks take the same steps."""
        return self._share_recalls(self._rank_candidates(self._sample, propose))

    def _share_recalls(self, sample_buffers: Sequence[TopKBuffer], rows: slice | Tensor = slice(None)) -> list[float]:
        actual = [buffer.get_lists(rows)[1] for buffer in sample_buffers]
        return self._search.ranks.gather_objects(lambda: list(map(_compute_recall, actual, self._expected)))[0]

    def _measure_gains(self, propose: Proposer) -> list[float]:
        return [new - old for new, old in zip(self._measure_recalls(propose), self.recalls, strict=True)]

    def _apply(self, propose: Proposer, index: Tensor | None = None) -> None:
        """Merge the proposed candidates of all selected points. `index` are the lists that they come from, if any."""
        points = self._points if index is None else sort_by_locality(self._points, index)
        replace_lists(self.buffers, points, partial(self._rank_candidates, propose=propose), self._search)
        self.recalls = self._share_recalls(self.buffers, self._sample)

    def _rank_candidates(self, points: Tensor, propose: Proposer) -> list[TopKBuffer]:
        """Return new buffers for `points`, from themselves, their current lists and the proposed candidates."""
        current = [buffer.get_lists(points)[0] for buffer in self.buffers]
        candidates = torch.cat([*current, propose(points)], dim=1)
        return rank_candidates(self._space, self._queries, self._cameras, points, candidates)
