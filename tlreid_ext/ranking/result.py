"""The distances of all queries to all gallery images, computed block by block."""

from collections.abc import Callable, Iterator, Sequence
from typing import Self

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from ..errors import UserError
from ..utils.distributed import RankGroup
from ..utils.progress import track_progress
from ..utils.threads import map_concurrently
from .knn.memory import get_max_block_entries, get_max_workers

MAX_DENSE_ENTRIES = 1 << 32


def check_dense(rows: int, columns: int) -> None:
    if rows * columns > MAX_DENSE_ENTRIES:
        raise UserError(
            f"a {rows:,} x {columns:,} array is over the limit of {MAX_DENSE_ENTRIES:,} entries; "
            "use top(), blocks() or evaluate() on the result of rerank()"
        )


class Ranking:
    """The distances (Q, G) that `rerank` returns. Smaller distances are likelier matches.

    Only one block is in memory at a time. `np.asarray(ranking)` computes the whole matrix. After
    `rerank(..., distributed=True)`, the ranks share the blocks of `top` and `map_blocks`, which all of them must call;
    `blocks` and `np.asarray` involve no other rank.

    Attributes:
        shape: (Q, G).
        device: Where the blocks are computed.

    Example:
        >>> import numpy as np, tlreid_ext
        >>> ranking = tlreid_ext.rerank([[1, 0]], [[0, 1], [1, 0], [1, 1]], method="none")
        >>> distances, indices = ranking.top(2)
        >>> indices.tolist(), np.asarray(ranking).shape
        ([[1, 2]], (1, 3))
    """

    def __init__(
        self,
        shape: tuple[int, int],
        compute: Callable[[slice], Tensor],
        device: torch.device,
        max_entries: int,
        ranks: RankGroup | None = None,
    ) -> None:
        self._ranks = ranks or RankGroup()
        self.shape, self.device, self._compute = shape, device, compute
        # 256 rows keep a CPU's matrix product efficient; more would not fit in its cache. On a GPU, the block
        # leaves memory for scoring, which takes up to 49 bytes an entry.
        preferred_rows = max(256, 2**21 // shape[1]) if device.type == "cpu" else max_entries // (4 * shape[1])
        self._block_rows = max(1, min(preferred_rows, max_entries // shape[1]))
        self._max_workers = get_max_workers(max_entries, device, 3 * self._block_rows * shape[1])

    @classmethod
    def from_matrix(cls, matrix: Tensor) -> Self:
        """Wrap distances (Q, G), without copying them or losing float64's precision."""

        def get_block(rows: slice) -> Tensor:
            return matrix[rows].to(torch.promote_types(matrix.dtype, torch.float32)).contiguous()

        return cls((len(matrix), matrix.shape[1]), get_block, matrix.device, get_max_block_entries(None, matrix.device))

    def __repr__(self) -> str:
        return f"Ranking({self.shape[0]:,} queries x {self.shape[1]:,} gallery images)"

    def blocks(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield a slice of the queries and their distances (q, G) on `device`, for each block."""
        for rows in track_progress(self._list_blocks(), "ranking"):
            yield rows, self._compute(rows)

    def compute_rows(self, rows: Sequence[int]) -> Tensor:
        """Return the distances (len(rows), G) of a few queries, on `device`, without computing the others."""
        return torch.cat([self._compute(slice(row, row + 1)) for row in rows])

    def map_blocks[T](self, function: Callable[[slice, Tensor], T], *, is_thread_safe: bool = False) -> list[T]:
        """Apply `function` to each block. If the ranking is distributed, each rank computes some of the blocks.

        Args:
            function: It takes what `blocks` yields. Its result must be picklable, and hold no GPU tensor.
            is_thread_safe: Whether `function` may run on several blocks at once, which is faster on a CPU.

        Returns:
            The results for all blocks, in the order of the queries, on every rank.

        Example:
            >>> import tlreid_ext
            >>> ranking = tlreid_ext.rerank([[1, 0]], [[0, 1], [1, 0]], method="none")
            >>> ranking.map_blocks(lambda rows, distances: distances.argmin(1).tolist())
            [[1]]
        """
        blocks, max_workers = self._ranks.get_shard(self._list_blocks()), self._max_workers if is_thread_safe else 1
        results = self._ranks.gather_objects(lambda: self._map_own_blocks(function, blocks, max_workers))
        return [result for rank_results in results for result in rank_results]

    def _map_own_blocks[T](
        self, function: Callable[[slice, Tensor], T], blocks: Sequence[slice], max_workers: int
    ) -> list[T]:
        results = map_concurrently(lambda rows: function(rows, self._compute(rows)), blocks, max_workers)
        return list(track_progress(results, "ranking", total=len(blocks)))

    def _list_blocks(self) -> list[slice]:
        starts = range(0, self.shape[0], self._block_rows)
        return [slice(start, min(start + self._block_rows, self.shape[0])) for start in starts]

    def top(self, k: int) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        """Return the nearest gallery images of each query. Ties are ordered by index.

        Args:
            k: The number of images.

        Returns:
            Their distances and gallery indices, each of shape (Q, min(k, G)), nearest first.

        Raises:
            UserError: If `k` is below 1, or the result would have over 2^32 entries.
        """
        if k < 1:
            raise UserError(f"k must be at least 1, got {k}")
        k = min(k, self.shape[1])
        check_dense(self.shape[0], k)
        parts = self.map_blocks(
            lambda _, block: [part.cpu().numpy() for part in select_nearest(block, k)], is_thread_safe=True
        )
        distances, indices = zip(*parts, strict=True)
        return np.concatenate(distances, dtype=np.float32), np.concatenate(indices)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        check_dense(*self.shape)
        result = np.empty(self.shape, np.float32)
        target = torch.from_numpy(result)
        self._map_own_blocks(lambda rows, block: target[rows].copy_(block), self._list_blocks(), self._max_workers)
        return result if dtype is None else result.astype(dtype, copy=False)


def select_nearest(distances: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the values and indices of the first `k` entries of a stable sort of each row."""
    values, indices = distances.topk(min(k + 1, distances.shape[1]), dim=1, largest=False)
    has_ties = (values[:, 1:] == values[:, :-1]).any(1)
    if has_ties.any():
        rows, kth_values = distances[has_ties], values[has_ties, k - 1 : k]
        is_tied_with_kth = rows == kth_values
        free_slots = k - (rows < kth_values).sum(1, keepdim=True)
        selected = (
            ((rows < kth_values) | (is_tied_with_kth & (is_tied_with_kth.cumsum(1) <= free_slots)))
            .nonzero()[:, 1]
            .view(-1, k)
        )
        indices[has_ties, :k] = selected.gather(1, rows.gather(1, selected).argsort(dim=1, stable=True))
    return values[:, :k], indices[:, :k]
