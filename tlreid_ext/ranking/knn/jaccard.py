"""Jaccard distances between sparse encodings, through an inverted index."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .encoding import FIXED_POINT_ONE
from .kernels import allocate_counters, find_nonzero
from .memory import get_max_sparse_entries
from .sparse import CSRMatrix, split_by_cost

_DENSE_FRACTION = 1 / 16  # a row of the index with more of the gallery than this is faster as a dense vector
_MIN_STORED_ENTRIES = 128  # for each gallery image; the default k1 and k2 need fewer


class InvertedIndex:
    """The transposed encodings of a gallery, in parts of consecutive points.

    A part is computed straight from the unaveraged encodings. With large k1 and k2 the whole index is nearly N x G,
    so the parts that exceed the memory budget are computed again for each block of queries.
    """

    def __init__(self, unaveraged: CSRMatrix, nearest: CSRMatrix, is_needed: Tensor, max_entries: int) -> None:
        """Index the points with `is_needed` (N,), for the gallery whose rows of `nearest` list what they average."""
        point_count, self._counts = len(unaveraged), nearest.get_row_lengths()
        self._sets = unaveraged.select_entries(is_needed.index_select(0, unaveraged.columns)).transpose(point_count)
        self._images = nearest.transpose(point_count)
        max_sparse_entries = get_max_sparse_entries(max_entries, is_needed.device)
        self._ranges = list(self._sets.split_product(self._images, len(nearest), max_sparse_entries))
        self._stored: list[CSRMatrix] = []
        free_entries = max(max_entries // 4, _MIN_STORED_ENTRIES * len(nearest))
        for points in self._ranges:
            if free_entries <= 0:
                break
            self._stored.append(self._compute_part(points))
            free_entries -= len(self._stored[-1].columns)

    def _compute_part(self, points: slice) -> CSRMatrix:
        part = self._sets[points].multiply(self._images, len(self._counts))
        part.values = (part.values // self._counts.index_select(0, part.columns)).int()
        return part

    def __iter__(self) -> Iterator[CSRMatrix]:
        yield from self._stored
        yield from map(self._compute_part, self._ranges[len(self._stored) :])


def sum_minima(
    queries: CSRMatrix, inverted_index: CSRMatrix | InvertedIndex, gallery_size: int, max_entries: int
) -> Tensor:
    """Return the sum of the elementwise minima of each query's and each gallery image's encoding, int32 (q, G)."""
    sums = allocate_counters((len(queries), gallery_size), queries.values.device)
    max_entries, query_rows, start = get_max_sparse_entries(max_entries, sums.device) // 2, queries.get_row_indices(), 0
    for part in [inverted_index] if isinstance(inverted_index, CSRMatrix) else inverted_index:
        entries = find_nonzero((queries.columns >= start) & (queries.columns < start + len(part)))
        points = queries.columns.index_select(0, entries) - start
        start += len(part)
        is_dense = part.get_row_lengths(points) > max(_DENSE_FRACTION * gallery_size, 256)
        for add_minima, mask in ((_add_sparse_minima, ~is_dense), (_add_dense_minima, is_dense)):
            if len(chosen := find_nonzero(mask)):
                rows, values = (x.index_select(0, entries[chosen]) for x in (query_rows, queries.values))
                add_minima(sums, rows, points[chosen], values, part, max_entries)
    return sums


def _add_sparse_minima(
    sums: Tensor, rows: Tensor, points: Tensor, values: Tensor, index: CSRMatrix, max_entries: int
) -> None:
    """Add to `rows` of `sums` the minima of the queries' `values` and the rows `points` of `index`."""
    for chunk in split_by_cost(index.get_row_lengths(points), max_entries):
        query_entries, index_entries = index.gather_entries(points[chunk])
        cells = (rows[chunk] * sums.shape[1]).index_select(0, query_entries)
        cells += index.columns.index_select(0, index_entries)
        minima = index.values.index_select(0, index_entries).clamp_(max=values[chunk].index_select(0, query_entries))
        sums.view(-1).scatter_add_(0, cells, minima)


def _add_dense_minima(
    sums: Tensor, rows: Tensor, points: Tensor, values: Tensor, index: CSRMatrix, max_entries: int
) -> None:
    """Do the same with dense copies of the index's rows, one query at a time. `rows` ascend."""
    unique_points, slots = points.unique(return_inverse=True)
    step = min(len(unique_points), max(1, 2 * max_entries // sums.shape[1]))
    dense, buffer = sums.new_empty(2, step, sums.shape[1])
    for number, group in enumerate(unique_points.split(step)):
        sparse, entries = index.select_rows(group), find_nonzero(slots // step == number)
        dense.zero_().view(-1).scatter_(0, sparse.get_flat_indices(sums.shape[1]), sparse.values)
        unique_rows, counts = (part.tolist() for part in rows[entries].unique_consecutive(return_counts=True))
        queries = zip(
            unique_rows, (slots[entries] % step).split(counts), values[entries, None].split(counts), strict=True
        )
        for row, row_slots, row_values in queries:
            minima = torch.index_select(dense, 0, row_slots, out=buffer[: len(row_slots)]).clamp_(max=row_values)
            sums[row].add_(minima.sum(0, dtype=torch.int32))


def blend_distances(
    distances: Tensor,
    queries: CSRMatrix,
    inverted_index: CSRMatrix | InvertedIndex,
    jaccard_weight: float,
    max_entries: int,
) -> Tensor:
    """Apply eq. 17 in place: (1 - jaccard_weight) * distances + jaccard_weight * Jaccard distance.

    Args:
        distances: The original distances, shape (q, G).
        queries: The encodings of those q queries.
        inverted_index: The transposed encodings of the gallery, with a row for each point.
    """
    sums = sum_minima(queries, inverted_index, distances.shape[1], max_entries)
    step = max(1, get_max_sparse_entries(max_entries, distances.device) // (2 * distances.shape[1]))
    for block, block_sums in zip(distances.split(step), sums.split(step), strict=True):
        # The Jaccard distance is 1 - s / (2 - s), where s is the sum of minima.
        overlap = block_sums.float()
        block.lerp_(overlap.new_ones(()), jaccard_weight)
        block.addcdiv_(overlap, overlap - 2.0 * FIXED_POINT_ONE, value=jaccard_weight)
    return distances
