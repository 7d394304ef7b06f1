"""The pairwise similarities of N points, from their features or from their distances."""

import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...utils.matmul import PackedLinear
from .kernels import find_nonzero, sort_values
from .sparse import CSRMatrix, compute_offsets

_warning_filter_lock = threading.Lock()  # the filters are global

TileFunction = Callable[[Any], Tensor]  # takes rows as a slice or as indices


class Space(ABC):
    """A similarity is `max_similarity` minus the distance, so the nearest points have the greatest."""

    size: int
    device: torch.device
    max_similarity: float
    is_symmetric: bool

    @abstractmethod
    def bind_columns(self, columns: slice) -> TileFunction:
        """Return a function that computes the similarities (R, C) of any rows to `columns`, as a new tensor."""

    @abstractmethod
    def compute_pairs(self, pairs: CSRMatrix, start: int = 0) -> Tensor:
        """Return the similarity of each entry of `pairs`, whose first row is the point `start`."""

    def convert_to_distance(self, similarity: Tensor, min_similarity: Tensor) -> Tensor:
        """Apply torchreid's scaling in place: the squared distance divided by that of the row's farthest point."""
        max_distance = (self.max_similarity - min_similarity).clamp(
            min=1e-5 * self.max_similarity + 1e-18
        )  # anything less is rounding error
        return similarity.sub_(self.max_similarity).div_(max_distance).square_()


class FeatureSpace(Space):
    """Cosine similarity, as a weighted mean over views (N, D) whose rows have unit length.

    It equals the similarity of the concatenated views (eq. 15), without copying them.
    """

    max_similarity, is_symmetric = 1.0, True

    def __init__(self, views: Sequence[Tensor], weights: Sequence[float] = (1.0,)) -> None:
        self.views = [(view, weight / sum(weights)) for view, weight in zip(views, weights, strict=True)]
        self.size, self.device = len(views[0]), views[0].device
        self.width = sum(view.shape[1] for view in views)

    def get_features(self, rows: slice | Tensor) -> Tensor:
        """Return the concatenated views (n, D), scaled so that their dot products are the similarities."""
        if len(self.views) == 1:
            return self.views[0][0][rows]
        return torch.cat([view[rows] * weight**0.5 for view, weight in self.views], dim=1)

    def bind_columns(self, columns: slice | Tensor) -> TileFunction:
        (first, first_weight, multiply_first), *others = (
            (view, weight, PackedLinear(view[columns])) for view, weight in self.views
        )

        def compute_tile(rows: slice | Tensor) -> Tensor:
            total = multiply_first(first[rows]).mul_(first_weight) if others else multiply_first(first[rows])
            for view, weight, multiply in others:
                total.add_(multiply(view[rows]), alpha=weight)
            return total

        return compute_tile

    def compute_pairs(self, pairs: CSRMatrix, start: int = 0) -> Tensor:
        return self._compute_pairs(pairs, slice(start, start + len(pairs)))

    def compute_lists(self, points: Tensor, candidates: Tensor) -> tuple[Tensor, Tensor]:
        """Return `candidates` (n, c), sorted and with -1 for each repetition, and their similarities to `points`."""
        candidates = sort_values(candidates.int()).long()
        candidates[:, 1:].masked_fill_(candidates[:, 1:] == candidates[:, :-1], -1)
        is_entry = candidates >= 0
        entries = find_nonzero(is_entry)
        columns = candidates.view(-1).index_select(0, entries)
        values = self._compute_pairs(CSRMatrix(compute_offsets(is_entry.sum(1)), columns, columns[:0]), points)
        return candidates, values.new_zeros(candidates.numel()).scatter_(0, entries, values).view_as(candidates)

    def _compute_pairs(self, pairs: CSRMatrix, rows: slice | Tensor) -> Tensor:
        total = torch.zeros(len(pairs.columns), dtype=torch.float32, device=self.device)
        with _warning_filter_lock, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse (CSR tensor support is in beta|invariant checks)")
            pattern = torch.sparse_csr_tensor(
                pairs.offsets, pairs.columns.long(), total.clone(), (len(pairs), self.size)
            )
        for view, weight in self.views:
            total.add_(torch.sparse.sampled_addmm(pattern, view[rows], view.T, beta=0).values(), alpha=weight)
        return total


class MatrixSpace(Space):
    """Precomputed distances, read as torchreid's `re_ranking` reads them: by column, and as absolute values."""

    max_similarity, is_symmetric = 0.0, False

    def __init__(self, q_g: Tensor, q_q: Tensor, g_g: Tensor) -> None:
        self.queries, self.size, self.device = len(q_q), len(q_q) + len(g_g), q_g.device
        self.quadrants = [[q_q.T, q_g], [q_g.T, g_g.T]]

    def bind_columns(self, columns: slice) -> TileFunction:
        return partial(self._compute_tile, columns=columns)

    def _compute_tile(self, rows: slice, columns: slice) -> Tensor:
        def split_at_queries(indices: slice) -> list[slice]:
            return [indices, slice(max(indices.start - self.queries, 0), max(indices.stop - self.queries, 0))]

        strips = [
            torch.cat(
                [
                    quadrant[row_range, column_range]
                    for quadrant, column_range in zip(quadrants, split_at_queries(columns), strict=True)
                ],
                dim=1,
            )
            for quadrants, row_range in zip(self.quadrants, split_at_queries(rows), strict=True)
        ]
        return torch.cat(strips).float().abs_().neg_()

    def compute_pairs(self, pairs: CSRMatrix, start: int = 0) -> Tensor:
        rows, columns = pairs.get_row_indices() + start, pairs.columns.long()
        result = torch.empty(len(rows), dtype=torch.float32, device=self.device)
        for quadrant_row, quadrants in enumerate(self.quadrants):
            for quadrant_column, quadrant in enumerate(quadrants):
                is_inside = ((rows >= self.queries) == quadrant_row) & ((columns >= self.queries) == quadrant_column)
                result[is_inside] = quadrant[
                    rows[is_inside] - quadrant_row * self.queries, columns[is_inside] - quadrant_column * self.queries
                ].float()
        return result.abs_().neg_()
