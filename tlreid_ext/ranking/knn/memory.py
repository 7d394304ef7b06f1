"""Bounds on the number of array entries that re-ranking processes at once."""

import torch

from ...errors import UserError
from ...utils.device import get_free_memory

_BYTES_PER_ENTRY = 16  # a step holds about four float32 arrays of a block's size
_CPU_BLOCK_ENTRIES = 1 << 23  # the most that one tile or one sparse step takes of `max_entries` on a CPU
_MAX_WORKERS = 4  # more would wait for the interpreter lock


def get_max_block_entries(memory_mb: float | None, device: torch.device) -> int:
    """Return how many entries a dense block may have for its temporary arrays to fit in `memory_mb`."""
    if memory_mb is None:
        memory_mb = min(4096, get_free_memory(device) / 2**21) if device.type == "cuda" else 512
    if not memory_mb > 0:
        raise UserError(f"memory_mb must be positive, got {memory_mb}")
    return max(64, int(memory_mb * 2**20) // _BYTES_PER_ENTRY)


def get_max_sparse_entries(max_entries: int, device: torch.device) -> int:
    """Return the same bound for a sparse step, which has more arrays. On a CPU they also fit in its cache."""
    return min(max_entries, _CPU_BLOCK_ENTRIES) // 16 if device.type == "cpu" else max_entries // 8


def get_max_workers(max_entries: int, device: torch.device, block_entries: int = 0) -> int:
    """Return how many tiles, sparse steps or blocks of `block_entries` fit in `max_entries` at once; on a GPU, one."""
    count = max_entries // max(block_entries, _CPU_BLOCK_ENTRIES) if device.type == "cpu" else 1
    return min(max(count, 1), _MAX_WORKERS)
