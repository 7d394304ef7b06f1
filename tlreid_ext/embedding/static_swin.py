"""Swin's layers, specialized to one input size for ONNX export.

timm derives the shifts, padding, windows and masks from the input's shape, which exports as thousands of nodes. At a
fixed size, they reduce to one constant permutation of the tokens and one constant attention bias for each block.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def specialize_swin(swin: Any, size: tuple[int, int]) -> None:
    """Replace the blocks and patch merging layers of timm's `swin`, in place, for inputs of `size` (height, width)."""
    height, width = (side // patch for side, patch in zip(size, swin.patch_embed.patch_size, strict=True))
    with torch.no_grad():
        for stage in swin.layers:
            if not isinstance(stage.downsample, nn.Identity):
                stage.downsample = _PatchMerging(stage.downsample, height, width)
                height, width = stage.downsample.output_shape[1:3]
            stage.blocks = nn.Sequential(*(_Block(block, height, width) for block in stage.blocks))


class _TokenGather(nn.Module):
    """Selects `indices` from tokens (B, `token_count`, C). The index `token_count` selects a token of zeros."""

    indices: Tensor

    def __init__(self, indices: Tensor, token_count: int) -> None:
        super().__init__()
        self.register_buffer("indices", indices.flatten())
        self.is_identity = torch.equal(self.indices, torch.arange(token_count))
        self.has_padding = bool(indices.max() == token_count)

    def forward(self, tokens: Tensor) -> Tensor:
        if self.is_identity:
            return tokens
        return (F.pad(tokens, (0, 0, 0, 1)) if self.has_padding else tokens).index_select(1, self.indices)


def _partition_indices(grid: Tensor, window: tuple[int, int], padding_index: int) -> Tensor:
    """Pad a grid (H, W) of token indices with `padding_index`, and split it into shape (rows, columns, *window)."""
    padded = F.pad(grid, (0, -grid.shape[1] % window[1], 0, -grid.shape[0] % window[0]), value=padding_index)
    return padded.unflatten(1, (-1, window[1])).unflatten(0, (-1, window[0])).transpose(1, 2)


class _PatchMerging(nn.Module):
    def __init__(self, merging: Any, height: int, width: int) -> None:
        super().__init__()
        grid = torch.arange(height * width).view(1, height, width, 1)
        for rearrange_tokens in merging._forward_pre_hooks.values():  # a stride of 1 repeats rows and columns
            grid = rearrange_tokens(merging, (grid,))
        indices = _partition_indices(grid[0, :, :, 0], (2, 2), height * width).transpose(2, 3)
        self.gather, self.norm, self.reduction = _TokenGather(indices, height * width), merging.norm, merging.reduction
        self.input_shape = -1, height * width, merging.dim
        self.output_shape = -1, *indices.shape[:2], 4 * merging.dim

    def forward(self, grid: Tensor) -> Tensor:
        return self.reduction(self.norm(self.gather(grid.reshape(self.input_shape)).reshape(self.output_shape)))


class _Block(nn.Module):
    attention_bias: Tensor

    def __init__(self, block: Any, height: int, width: int) -> None:
        super().__init__()
        attention, token_count = block.attn, height * width
        grid = torch.arange(token_count).view(height, width).roll([-shift for shift in block.shift_size], (0, 1))
        windows = _partition_indices(grid, block.window_size, token_count)
        indices = windows.flatten()
        self.partition = _TokenGather(indices, token_count)
        self.merge = _TokenGather(indices.argsort()[:token_count], len(indices))

        bias = attention._get_rel_pos_bias()
        mask = block.get_attn_mask(bias.new_zeros(1, *(windows.shape[i] * windows.shape[i + 2] for i in (0, 1)), 1))
        self.register_buffer("attention_bias", bias if mask is None else bias + mask[:, None])

        # Separate projections need no copy to split their output, and the query's absorbs the scale.
        parts = zip(attention.qkv.weight.chunk(3), attention.qkv.bias.chunk(3), (attention.scale, 1, 1), strict=True)
        self.projections = nn.ModuleList(_create_linear(weight * scale, bias * scale) for weight, bias, scale in parts)
        self.norm1, self.proj, self.norm2, self.mlp = block.norm1, attention.proj, block.norm2, block.mlp
        self.grid_shape = -1, height, width, block.dim
        self.token_shape = -1, token_count, block.dim
        self.padded_shape = -1, len(indices), block.dim
        self.head_shape = -1, block.window_area, attention.num_heads, block.dim // attention.num_heads
        self.score_shape = tuple(self.attention_bias.shape)

    def forward(self, grid: Tensor) -> Tensor:
        tokens = grid.reshape(self.token_shape)
        windows = self.partition(self.norm1(tokens))
        query, key, value = (project(windows).reshape(self.head_shape) for project in self.projections)
        scores = (query.transpose(1, 2) @ key.permute(0, 2, 3, 1)).reshape(-1, *self.score_shape) + self.attention_bias
        attended = scores.reshape(-1, *self.score_shape[1:]).softmax(3) @ value.transpose(1, 2)
        tokens = tokens + self.proj(self.merge(attended.transpose(1, 2).reshape(self.padded_shape)))
        return (tokens + self.mlp(self.norm2(tokens))).reshape(self.grid_shape)


def _create_linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    linear.weight, linear.bias = nn.Parameter(weight), nn.Parameter(bias)
    return linear
