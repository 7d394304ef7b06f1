"""Fast eager inference with a trained network."""

import copy
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from .device import create_autocast, reuse_freed_memory
from .matmul import PackedLinear

Call = tuple[nn.Module, Tensor, Tensor]
_FOLDING_TOLERANCE = 2e-3  # relative to the norm of the output


class PickledByValue:
    """Makes `multiprocessing` send an object as one byte string.

    By default torch shares each tensor through a file descriptor, and a few networks exhaust the process's limit.
    """

    def __getstate__(self) -> bytes:
        return pickle.dumps(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))  # part of a pickle that the caller is already loading


class InferenceModel(PickledByValue):
    """An inference-only copy of a network, with folded batch norms, channels-last layout and cast, packed weights.

    `example` is a batch (B, 3, H, W) on the target device.
    """

    def __init__(self, network: nn.Module, example: Tensor, dtype: torch.dtype) -> None:
        reuse_freed_memory()
        self.device, self.dtype = example.device, dtype
        network = copy.deepcopy(network).to(self.device).eval().requires_grad_(False)
        self.network = _fold_batch_norms(network, example)
        try:
            calls = self._set_memory_format(torch.channels_last, example)
        except RuntimeError:  # a network that calls `view` on its feature maps, as PCB does
            calls = self._set_memory_format(torch.contiguous_format, example)
        for module, _, output in calls:
            if isinstance(module, nn.Conv2d | nn.Linear):
                module.to(output.dtype)  # what autocast would otherwise do for every batch
            if type(module) is nn.Linear:
                module.forward = PackedLinear(module.weight, module.bias, exact=False)  # type: ignore[method-assign,assignment]

    def _set_memory_format(self, memory_format: torch.memory_format, example: Tensor) -> list[Call]:
        """Convert the network, and return the calls of a trial batch. Some views fail only on two images or more."""
        self._memory_format = memory_format
        self.network.to(memory_format=memory_format)  # type: ignore[call-overload]
        with _record_calls(self.network) as calls:
            self(torch.cat([example, example]))
        return calls

    def __call__(self, batch: Tensor) -> Tensor:
        with torch.no_grad(), create_autocast(self.device, self.dtype):
            return self.network(batch.contiguous(memory_format=self._memory_format))


@contextmanager
def _record_calls(network: nn.Module) -> Iterator[list[Call]]:
    """Record each call of a convolution, linear layer or batch norm, with its input and output."""
    calls: list[Call] = []

    def record_call(module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        calls.append((module, inputs[0], output))

    modules = (module for module in network.modules() if isinstance(module, nn.Conv2d | nn.Linear | nn.BatchNorm2d))
    hooks = [module.register_forward_hook(record_call) for module in modules]
    try:
        yield calls
    finally:
        for hook in hooks:
            hook.remove()


def _fold_batch_norms(network: nn.Module, example: Tensor) -> nn.Module:
    """Fold each batch norm into the convolution that feeds it.

    That is wrong where a convolution's output is also used elsewhere, so the result is kept only if it agrees.
    """
    if not any(isinstance(module, nn.BatchNorm2d) for module in network.modules()):
        return network
    folded = copy.deepcopy(network)
    with _record_calls(folded) as calls:
        expected = folded(example)
    producers = {id(output): module for module, _, output in calls}
    names = {module: name for name, module in folded.named_modules()}
    # Keyed by module, so that a layer that is called several times is folded once.
    for norm, conv in {module: producers.get(id(inputs)) for module, inputs, _ in calls}.items():
        if isinstance(norm, nn.BatchNorm2d) and isinstance(conv, nn.Conv2d) and norm.track_running_stats:
            statistics: Any = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
            folded.set_submodule(names[norm], nn.Identity())
    return folded if (folded(example) - expected).norm() <= _FOLDING_TOLERANCE * expected.norm() else network
