"""What a neighbor search is asked for, and what it returns."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from .top_k_buffer import TopKBuffer


@dataclass(frozen=True)
class NeighborQuery:
    """A request for `k` neighbors of each point, starting with itself unless its camera is excluded.

    `among` is "all", "same camera" or "other cameras"; or "farthest" for the least similar points.
    """

    k: int
    among: str = "all"

    @property
    def is_farthest(self) -> bool:
        return self.among == "farthest"

    @property
    def uses_cameras(self) -> bool:
        return self.among in ("same camera", "other cameras")

    def create_buffer(self, size: int, device: torch.device, margins: Tensor | None = None) -> TopKBuffer:
        return TopKBuffer(size, self.k, device, not self.is_farthest, margins)

    def count_eligible(self, size: int, cameras: Tensor | None) -> float:
        """Return how many of the `size` points a point may list, on average."""
        if cameras is None or not self.uses_cameras:
            return size
        same_count = float(cameras.unique(return_counts=True)[1].square().sum()) / size
        return same_count if self.among == "same camera" else size - same_count

    def match_cameras(self, first: Tensor, second: Tensor) -> Tensor:
        """Return whether points of the cameras `first` may list points of the cameras `second`."""
        return first == second if self.among == "same camera" else first != second


FARTHEST = NeighborQuery(1, "farthest")


@dataclass
class Neighbors:
    """Neighbor lists, best first and then by index, padded with the index -1 and an infinite similarity."""

    index: Tensor  # (N, k)
    similarity: Tensor  # (N, k)
    recall: float = 1.0  # the estimated fraction of the exact neighbors that the lists hold

    @classmethod
    def from_buffer(cls, buffer: TopKBuffer, max_similarity: float, recall: float = 1.0) -> Self:
        """Read `buffer`, in which a point's similarity to itself is infinite so that it precedes its duplicates."""
        index, similarity = buffer.get_lists()
        if buffer.largest:
            similarity.masked_fill_(similarity == torch.inf, max_similarity)
        return cls(index, similarity, recall)
