"""Sharing a job between the processes that torchrun starts. With one process, no function communicates."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import UserError
from .device import Device, resolve_device
from .files import lock_directory

_is_enabled = False


@contextmanager
def use_process_group(device: Device = None) -> Iterator[None]:
    """Share training, embedding and evaluation between all ranks, which must all make the same calls.

    Outside this context the library runs no collective, even if the caller has a process group.

    Args:
        device: This rank's device. It selects the backend where torchrun started the process and there is no group
            yet; the group is then created and destroyed here.

    Raises:
        UserError: If `device` is not usable.

    Example:
        >>> import tlreid_ext
        >>> with tlreid_ext.use_process_group():
        ...     features = tlreid_ext.Embedder.load("model.pth")("crops")
    """
    global _is_enabled
    creates_group = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized()
    if creates_group:
        device = resolve_device(device)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        backend = "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
        dist.init_process_group(backend, timeout=timedelta(hours=2))
    was_enabled, _is_enabled = _is_enabled, dist.is_available() and dist.is_initialized()
    try:
        yield
    finally:
        _is_enabled = was_enabled
    # Not after an error: NCCL would wait for ranks that are blocked in a collective. torchrun ends those.
    if creates_group:
        dist.destroy_process_group()


def get_world_size() -> int:
    return dist.get_world_size() if _is_enabled else 1


def get_rank() -> int:
    return dist.get_rank() if get_world_size() > 1 else 0


def get_local_shard[T](items: Sequence[T]) -> Sequence[T]:
    """Return this rank's contiguous slice of `items`."""
    return RankGroup(get_rank(), get_world_size()).get_shard(items)


def gather_results[T](function: Callable[[], T]) -> list[T]:
    """Return the result of `function` on each rank, in rank order. A `UserError` on one rank is raised on all."""
    return RankGroup(get_rank(), get_world_size()).gather_objects(function)


def run_on_rank_zero[T](function: Callable[[], T]) -> T:
    """Call `function` on rank 0 only, and return its result on every rank."""
    results: list[Any] = gather_results(lambda: function() if get_rank() == 0 else None)
    return results[0]


@contextmanager
def lock_directory_on_rank_zero(directory: Path) -> Iterator[None]:
    """Lock `directory` on behalf of the whole process group."""
    with ExitStack() as stack:
        run_on_rank_zero(lambda: stack.enter_context(lock_directory(directory)))
        yield


@dataclass(frozen=True)
class RankGroup:
    """The processes that share one computation. The default is this process alone, which never communicates."""

    rank: int = 0
    size: int = 1

    @classmethod
    def from_process_group(cls) -> Self:
        """Return all ranks of the default process group, or this process if torchrun did not start it."""
        if dist.is_available() and dist.is_initialized():
            return cls(dist.get_rank(), dist.get_world_size())
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise UserError("distributed=True requires a process group; call it inside tlreid_ext.use_process_group()")
        return cls()

    def get_shard[T](self, items: Sequence[T]) -> Sequence[T]:
        """Return this rank's contiguous slice of `items`."""
        return items[len(items) * self.rank // self.size : len(items) * (self.rank + 1) // self.size]

    def gather_objects[T](self, function: Callable[[], T]) -> list[T]:
        """Return the result of `function` on each rank, in rank order. A `UserError` on one rank is raised on all."""
        if self.size == 1:
            return [function()]
        if not dist.is_initialized():
            raise UserError("the process group has ended; read a distributed result inside use_process_group()")
        result: T | UserError
        try:
            result = function()
        except UserError as error:
            result = error
        results: list[Any] = [None] * self.size
        dist.all_gather_object(results, result)
        for result in results:
            if isinstance(result, UserError):
                raise result
        return results

    def gather_tensors(self, tensor: Tensor) -> list[Tensor]:
        """Return each rank's `tensor`, on the device of this rank's. Their shapes may differ."""
        parts = []
        for rank, shape in enumerate(self.gather_objects(lambda: tuple(tensor.shape))):
            part = tensor.contiguous() if rank == self.rank else tensor.new_empty(shape)
            if self.size > 1 and part.numel():
                part = part.cuda() if dist.get_backend() == "nccl" else part
                dist.broadcast(part, rank)
            parts.append(part.to(tensor.device))
        return parts

    def concatenate(self, tensor: Tensor) -> Tensor:
        """Concatenate the ranks' tensors along their first dimension."""
        return torch.cat(self.gather_tensors(tensor)) if self.size > 1 else tensor


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local_batch: Tensor) -> Tensor:
        local_batches = [torch.empty_like(local_batch) for _ in range(get_world_size())]
        dist.all_gather(local_batches, local_batch.contiguous())
        return torch.cat(local_batches)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        total = gradient.contiguous().clone()
        dist.all_reduce(total)
        return total.chunk(get_world_size())[get_rank()]


def gather_batch(local_batch: Tensor) -> Tensor:
    """Concatenate the tensors (b, ...) of all ranks into (B, ...).

    Gradients are summed over the processes, which DDP's averaging undoes, so they equal those of one process.
    """
    return _Gather.apply(local_batch) if get_world_size() > 1 else local_batch


def get_local_rows(batch: Tensor) -> Tensor:
    """Return this rank's rows (b, ...) of `batch` (B, ...), which inverts `gather_batch`."""
    return batch.chunk(get_world_size())[get_rank()]
