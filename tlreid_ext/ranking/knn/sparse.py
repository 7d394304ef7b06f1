"""A compressed sparse row matrix, with the operations that re-ranking needs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...utils.distributed import RankGroup
from .kernels import find_nonzero, pack_pairs, sort_values, unpack_pairs


def compute_offsets(counts: Tensor) -> Tensor:
    """Return the cumulative sums (n + 1,) of `counts` (n,), starting with 0."""
    return torch.cat([counts.new_zeros(1, dtype=torch.int64), counts.cumsum(0)])


def split_by_cost(costs: Tensor, max_entries: int) -> Iterator[slice]:
    """Yield consecutive non-empty slices of the rows, each with a total cost of about `max_entries`."""
    _, lengths = (compute_offsets(costs)[:-1] // max_entries).unique_consecutive(return_counts=True)
    start = 0
    for length in lengths.tolist():
        yield slice(start, start + length)
        start += length


@dataclass
class CSRMatrix:
    """Row i has the entries `offsets[i]:offsets[i + 1]` of `columns` and `values`."""

    offsets: Tensor  # (n + 1,) int64
    columns: Tensor  # (entries,) int32
    values: Tensor  # (entries,), or empty where only the sparsity pattern is needed

    @classmethod
    def from_entries(cls, rows: Tensor, columns: Tensor, row_count: int, values: Tensor | None = None) -> "CSRMatrix":
        """Create a matrix from entries that are sorted by `rows`."""
        offsets = torch.searchsorted(rows, torch.arange(row_count + 1, device=rows.device, dtype=rows.dtype))
        return cls(offsets, columns.int(), columns.new_empty(0).int() if values is None else values)

    @classmethod
    def from_padded(cls, columns: Tensor, keep: Tensor | None = None) -> "CSRMatrix":
        """Create a matrix with sorted columns from lists (n, k), in which -1 is padding."""
        ordered = sort_values((columns if keep is None else torch.where(keep, columns, -1)).int())
        is_entry = ordered >= 0
        entries = ordered.flatten().index_select(0, find_nonzero(is_entry))
        return cls(compute_offsets(is_entry.sum(1)), entries, entries.new_empty(0))

    @classmethod
    def from_sums(cls, cells: Tensor, values: Tensor, shape: tuple[int, int]) -> "CSRMatrix":
        """Create a matrix of int64 sums from positive int32 `values` at `cells`, which are int32 flat indices."""
        if shape[0] * shape[1] <= 4 * len(cells):
            sums = cells.new_zeros(shape[0] * shape[1], dtype=torch.int64).scatter_add_(0, cells.long(), values.long())
            cells = find_nonzero(sums > 0)
            sums = sums.index_select(0, cells)
        else:
            cells, values = unpack_pairs(sort_values(pack_pairs(cells, values), in_place=True))
            is_last = torch.cat([cells[1:] != cells[:-1], torch.ones_like(cells[:1], dtype=torch.bool)])
            ends = find_nonzero(is_last)
            cells, totals = cells.index_select(0, ends), values.cumsum(0).index_select(0, ends)
            sums = totals.diff(prepend=totals.new_zeros(1))
        rows = cells // shape[1]
        return cls.from_entries(rows, cells.sub_(rows, alpha=shape[1]), shape[0], sums)

    @classmethod
    def stack(cls, parts: Sequence["CSRMatrix"]) -> "CSRMatrix":
        offsets = compute_offsets(torch.cat([part.get_row_lengths() for part in parts]))
        return cls(offsets, torch.cat([part.columns for part in parts]), torch.cat([part.values for part in parts]))

    def concatenate_ranks(self, ranks: RankGroup) -> "CSRMatrix":
        """Stack the matrices of all `ranks`."""
        lengths, columns, values = map(ranks.concatenate, (self.get_row_lengths(), self.columns, self.values))
        return CSRMatrix(compute_offsets(lengths), columns, values)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, rows: slice) -> "CSRMatrix":
        start, stop, _ = rows.indices(len(self))
        first, last = self.offsets[[start, stop]].tolist()
        return CSRMatrix(self.offsets[start : stop + 1] - first, self.columns[first:last], self.values[first:last])

    def get_row_lengths(self, rows: Tensor | None = None) -> Tensor:
        if rows is None:
            return self.offsets.diff()
        return self.offsets[1:].index_select(0, rows) - self.offsets.index_select(0, rows)

    def get_row_indices(self) -> Tensor:
        """Return the row of each entry."""
        return torch.repeat_interleave(self.get_row_lengths(), output_size=len(self.columns))

    def get_flat_indices(self, width: int) -> Tensor:
        """Return `row * width + column` for each entry."""
        return self.get_row_indices() * width + self.columns

    def gather_entries(self, rows: Tensor, first: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return, for every entry of the listed `rows`, its row's index in that list and its own index in `columns`.

        `first` has the index in `columns` at which to start each of `rows`; by default, that of its first entry.
        """
        first = self.offsets.index_select(0, rows) if first is None else first
        lengths = self.offsets.index_select(0, rows + 1) - first
        list_indices = torch.repeat_interleave(lengths)
        shift = first - (lengths.cumsum(0) - lengths)
        return list_indices, shift.index_select(0, list_indices).add_(
            torch.arange(len(list_indices), device=rows.device)
        )

    def select_rows(self, rows: Tensor) -> "CSRMatrix":
        entries, offsets = self.gather_entries(rows)[1], compute_offsets(self.get_row_lengths(rows))
        return CSRMatrix(offsets, self.columns.index_select(0, entries), self._select_values(entries))

    def select_entries(self, mask: Tensor) -> "CSRMatrix":
        entries = find_nonzero(mask)
        offsets = torch.searchsorted(entries, self.offsets)
        return CSRMatrix(offsets, self.columns.index_select(0, entries), self._select_values(entries))

    def _select_values(self, entries: Tensor) -> Tensor:
        return self.values.index_select(0, entries) if len(self.values) else self.values

    def count_gathered_entries(self, other: "CSRMatrix") -> Tensor:
        """Return, for each row, how many entries `other.gather_entries` returns for its columns."""
        return compute_offsets(other.get_row_lengths(self.columns))[self.offsets].diff()

    def split_product(self, other: "CSRMatrix", width: int, max_entries: int) -> Iterator[slice]:
        """Yield the slices of rows for which `multiply` gathers about `max_entries`, and its cells fit in int32."""
        return split_by_cost(self.count_gathered_entries(other) + (width * max_entries >> 30) + 1, max_entries)

    def multiply(self, other: "CSRMatrix", width: int) -> "CSRMatrix":
        """Return the int64 product with `other`, which has `width` columns. One of the two is a pattern of ones."""
        own_entries, other_entries = other.gather_entries(self.columns)
        cells = (self.get_row_indices() * width).int().index_select(0, own_entries)
        cells += other.columns.index_select(0, other_entries)
        values = self._select_values(own_entries) if len(self.values) else other._select_values(other_entries)
        return CSRMatrix.from_sums(cells, values, (len(self), width))

    def transpose(self, width: int) -> "CSRMatrix":
        return self.transpose_with_order(width)[0]

    def transpose_with_order(self, width: int) -> tuple["CSRMatrix", Tensor]:
        """Return the transpose, and for each of its entries the int32 index of that entry in this matrix."""
        keys = torch.arange(len(self.columns), device=self.columns.device).add_(self.columns, alpha=1 << 32)
        keys = sort_values(keys, in_place=True)
        offsets, order = torch.searchsorted(keys, torch.arange(width + 1, device=keys.device) << 32), keys.int()
        del keys
        rows = torch.repeat_interleave(self.get_row_lengths().int(), output_size=len(order)).index_select(0, order)
        return CSRMatrix(offsets, rows, self._select_values(order)), order
