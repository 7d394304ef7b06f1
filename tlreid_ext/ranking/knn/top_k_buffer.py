"""The running top-k of each row of a matrix that arrives in tiles."""

import threading

import torch
from torch import Tensor

from .kernels import find_nonzero, find_passing_cells, pack_pairs, sort_values, unpack_pairs

_EMPTY_KEY = 0x7F800000 << 32  # an infinite cost
_MAX_COST = torch.finfo(torch.float32).max


def _flip_negative_bits(bits: Tensor) -> Tensor:
    """Convert between the bits of float32 values and int32 values in the same order."""
    return (bits >> 31).bitwise_and_(0x7FFFFFFF).bitwise_xor_(bits)


class TopKBuffer:
    """The `k` greatest values so far in each of `size` rows, or the least if `largest` is False.

    A value and its column form one integer key. Equal values are thus ordered by column, and the result does not
    depend on the order of the updates or on which process made them. The worst infinity marks an excluded entry.
    Threads may call `update` concurrently.

    `margins` has an entry for each column, by which its values are improved before they are ranked and stored.
    """

    def __init__(
        self, size: int, k: int, device: torch.device, largest: bool = True, margins: Tensor | None = None
    ) -> None:
        self._margins, self._lock = margins, threading.Lock()
        self.k, self.largest, self._sign = k, largest, -1 if largest else 1  # a cost is sign * value
        self.keys = torch.full((size, k), _EMPTY_KEY, device=device)
        # The k-th best value of each row is at least as good as its threshold.
        self.thresholds = torch.full((size,), self._sign * _MAX_COST, dtype=torch.float32, device=device)

    def get_lists(self, rows: slice | Tensor = slice(None)) -> tuple[Tensor, Tensor]:
        """Return the columns and the values of `rows`, best first. Unfilled slots have column -1."""
        keys = self.keys[rows]
        return keys.int().long().masked_fill_(keys >= _EMPTY_KEY, -1), self._decode_values(keys)

    def update(self, tile: Tensor, rows: slice | None, columns: slice | None, indices: tuple[Tensor, Tensor]) -> None:
        """Merge the contiguous `tile` (R, C) into the buffer's `rows`, and its transpose into the rows `columns`.

        Either may be None. `indices` are the R and C numbers under which the tile's rows and columns are listed.
        Few values pass a threshold, and only those are sorted, since sorting a tile costs as much as its product.
        """
        sides = [(block, axis) for axis, block in enumerate((rows, columns)) if block is not None]
        limits = [self._get_limits(tile, block, axis, indices[1 - axis]) for block, axis in sides]
        cells = find_passing_cells(tile, limits, self.largest)
        if len(cells) > tile.numel() // 4:
            for block, axis in sides:
                self.merge_lists(block, indices[1 - axis], tile.T.contiguous() if axis else tile)
            return
        values, tile_rows = tile.view(-1).index_select(0, cells), cells // tile.shape[1]
        positions = tile_rows, cells.sub_(tile_rows, alpha=tile.shape[1])
        for (block, axis), limit in zip(sides, limits, strict=True):
            own, other, passing = positions[axis], positions[1 - axis], values
            if axis or len(sides) > 1:
                excess = values - limit.view(-1).index_select(0, own)
                entries = find_nonzero(excess >= 0 if self.largest else excess <= 0)
                if axis:
                    entries = sort_values(pack_pairs(own.index_select(0, entries), entries)).int()
                own, other, passing = (part.index_select(0, entries) for part in (own, other, values))
            self.merge_entries(own + block.start, indices[1 - axis].index_select(0, other), passing)

    def _get_limits(self, tile: Tensor, block: slice, axis: int, columns: Tensor) -> Tensor:
        """Return the thresholds of `block`, shaped to broadcast. `tile` gives one to rows that have none yet."""
        limits, length, group_count = self.thresholds[block].clone(), tile.shape[1 - axis], max(64, 3 * self.k)
        if length >= group_count and (limits.abs() == _MAX_COST).any():
            # The k-th best of the best values of some groups is at most as good as the k-th best of all.
            groups = tile.narrow(1 - axis, 0, length - length % group_count).unflatten(1 - axis, (-1, group_count))
            best = groups.amax(1 - axis) if self.largest else groups.amin(1 - axis)
            bounds = self._sign * sort_values(self._sign * (best.T.contiguous() if axis else best))[:, self.k - 1]
            limits = limits.clamp(min=bounds) if self.largest else limits.clamp(max=bounds)
        if self._margins is not None:
            limits = limits + self._sign * 1.01 * self._margins[columns].max()  # 1% covers the rounding
        return limits.unsqueeze(1 - axis)

    def merge_lists(self, rows: slice | Tensor, columns: Tensor, values: Tensor) -> None:
        """Merge `values` (R, C) at `columns` (R, C) or (C,), which `rows` do not hold yet."""
        self.merge_keys(rows, self._encode_keys(values, columns.clamp(min=0)))

    def merge_entries(self, rows: Tensor, columns: Tensor, values: Tensor) -> None:
        """Merge single entries that are sorted by row."""
        if len(rows) == 0:
            return
        unique_rows, row_indices, counts = rows.unique_consecutive(return_inverse=True, return_counts=True)
        width = int(counts.max())
        shifts = torch.arange(0, len(counts) * width, width, device=rows.device) - (counts.cumsum(0) - counts)
        slots = shifts.index_select(0, row_indices).add_(torch.arange(len(rows), device=rows.device))
        padded = self.keys.new_full((len(counts) * width,), _EMPTY_KEY)
        self.merge_keys(unique_rows, padded.scatter_(0, slots, self._encode_keys(values, columns)).view(-1, width))

    def merge_keys(self, rows: slice | Tensor, keys: Tensor) -> None:
        """Merge `keys` (R, C) of this or another buffer."""
        if isinstance(rows, slice):
            rows = torch.arange(*rows.indices(len(self.keys)), device=keys.device)
        with self._lock:
            keys = sort_values(torch.cat([self.keys.index_select(0, rows), keys], dim=1), in_place=True)[:, : self.k]
            self.keys.index_copy_(0, rows, keys)
            self.raise_thresholds(rows, self._decode_values(keys[:, -1]))

    def raise_thresholds(self, rows: Tensor, values: Tensor) -> None:
        """Exclude from later updates what is worse than `values`, which `k` entries of each row are known to reach."""
        self.thresholds.scatter_reduce_(0, rows, values, "amax" if self.largest else "amin")

    def _encode_keys(self, values: Tensor, columns: Tensor) -> Tensor:
        costs = self._sign * values
        if self._margins is not None:
            costs -= self._margins[columns]
        return pack_pairs(_flip_negative_bits(costs.view(torch.int32)), columns)

    def _decode_values(self, keys: Tensor) -> Tensor:
        return _flip_negative_bits(unpack_pairs(keys)[0]).view(torch.float32).mul_(self._sign)
