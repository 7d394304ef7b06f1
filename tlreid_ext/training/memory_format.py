"""The memory format in which a network is fed during training."""

import copy

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from ..model.network import TLTransNet


def select_memory_format(network: nn.Module, size: tuple[int, int]) -> torch.memory_format:
    """Return channels-last if a copy of `network` can train on it. OSNet then trains over twice as fast on a CPU."""
    if isinstance(network, TLTransNet):
        return torch.contiguous_format
    images = next(network.parameters()).new_zeros(2, 3, *size).contiguous(memory_format=torch.channels_last)
    try:
        outputs = tree_leaves(copy.deepcopy(network).train()(images.requires_grad_()))
        torch.stack([output.sum() for output in outputs]).sum().backward()
    except (RuntimeError, TypeError, AttributeError, ValueError):  # above all from `view` on a feature map, as in PCB
        return torch.contiguous_format
    return torch.channels_last
