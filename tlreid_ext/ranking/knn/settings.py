"""The settings that every neighbor search of one job shares."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self

import torch

from ...errors import make_unknown_name_error
from ...utils.distributed import RankGroup
from ...utils.progress import track_progress
from ...utils.threads import map_concurrently
from .memory import get_max_block_entries, get_max_workers

NEIGHBOR_SEARCHES = ("exact", "approximate")


@dataclass(frozen=True)
class SearchSettings:
    """How `find_neighbors` and `build_graph` do their work."""

    max_entries: int  # of a dense block
    is_approximate: bool = False
    ranks: RankGroup = field(default_factory=RankGroup)  # the processes that share the work; by default this one alone
    query_count: int = 0  # of leading points, around which an approximate search is more thorough
    max_workers: int = 1  # the threads that may each process a block

    @classmethod
    def from_options(
        cls,
        device: torch.device,
        memory_mb: float | None = None,
        neighbor_search: str = "exact",
        distributed: bool = False,
    ) -> Self:
        """Validate the arguments of these names that public functions such as `rerank` take."""
        if neighbor_search not in NEIGHBOR_SEARCHES:
            raise make_unknown_name_error("neighbor_search", neighbor_search, NEIGHBOR_SEARCHES)
        ranks = RankGroup.from_process_group() if distributed else RankGroup()
        # Ranks must split the work alike, although their GPUs may have different amounts of free memory.
        max_entries = min(ranks.gather_objects(lambda: get_max_block_entries(memory_mb, device)))
        max_workers = get_max_workers(max_entries, device)
        return cls(max_entries, neighbor_search == "approximate", ranks, max_workers=max_workers)

    def map_blocks[T, R](self, function: Callable[[T], R], blocks: Sequence[T], label: str = "neighbors") -> list[R]:
        """Return `function` of each of `blocks`, computed concurrently behind a progress bar with `label`."""
        return list(track_progress(map_concurrently(function, blocks, self.max_workers), label, total=len(blocks)))
