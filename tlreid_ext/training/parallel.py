"""Training on several devices."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..utils.distributed import gather_batch, get_local_rows, get_world_size
from ..utils.serialization import unwrap_model


def get_data_parallel_devices(model: nn.Module) -> list[Any]:
    """Return the device ids of `model` if it will train in `DataParallel` replicas, else an empty list."""
    is_replicated = isinstance(model, nn.DataParallel) and len(model.device_ids) > 1 and get_world_size() == 1
    return list(model.device_ids) if is_replicated else []  # type: ignore[arg-type]


@contextmanager
def parallelize(
    model: nn.Module, device: torch.device, dtype: torch.dtype, *, uses_all_parameters: bool
) -> Iterator[nn.Module]:
    """Yield the module to call in training: the caller's `DataParallel`, a DDP wrapper, or the network itself.

    DDP covers the parameters that require gradients now, and its batch norms see the whole batch.
    """

    def set_autocast_dtype(module: nn.Module, inputs: tuple[Tensor]) -> None:
        # DataParallel enables autocast in its threads without passing the dtype, which defaults to float16 there.
        if dtype != torch.float32:
            torch.set_autocast_dtype(device.type, dtype)

    def gather_inputs(norm: nn.Module, inputs: tuple[Tensor]) -> Any:
        return (gather_batch(inputs[0]),) if norm.training else None

    def select_local_rows(norm: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Any:
        return get_local_rows(output).clone() if norm.training else None

    network = unwrap_model(model)
    with ExitStack() as hooks:
        if device.type == "cuda" and get_data_parallel_devices(model):
            hooks.enter_context(network.register_forward_pre_hook(set_autocast_dtype))
            yield model
        elif get_world_size() == 1:
            yield network
        else:
            if device.type == "cuda":  # exchanges statistics instead of activations, but has no CPU kernel
                nn.SyncBatchNorm.convert_sync_batchnorm(network)
            for module in network.modules():
                if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                    hooks.enter_context(module.register_forward_pre_hook(gather_inputs))
                    hooks.enter_context(module.register_forward_hook(select_local_rows))
            yield DistributedDataParallel(network, find_unused_parameters=not uses_all_parameters)
