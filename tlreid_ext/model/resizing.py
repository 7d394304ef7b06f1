"""Transfer of trained weights to the same architecture at another input size, for progressive resizing."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from .backbone import ARCHITECTURES, list_window_attentions
from .network import TLTransNet
from .training_record import get_training_record, set_training_record


def is_resized_architecture(first_name: str, second_name: str) -> bool:
    """Return whether two tl_transnet models differ in nothing but their input size and their attention window."""
    if not {first_name, second_name} <= ARCHITECTURES.keys():
        return False
    first, second = ARCHITECTURES[first_name], ARCHITECTURES[second_name]
    return replace(first, size=second.size, window=second.window) == second


def resample_position_biases(
    table: Tensor, window: tuple[int, int], new_window: tuple[int, int], scales: tuple[float, float]
) -> Tensor:
    """Return the relative position biases of `new_window`, for an image that is magnified by `scales` (y, x).

    An offset gets the interpolated bias of the offset that spanned the same part of the image before, and one beyond
    `window` gets the nearest bias. Tables have the shape ((2 h - 1) (2 w - 1), heads) for a window (h, w).
    """
    rows, columns = (
        torch.arange(1 - new_side, new_side) / scale / max(side - 1, 1)
        for side, new_side, scale in zip(window, new_window, scales, strict=True)
    )
    grid = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=-1)
    maps = table.T.unflatten(1, (2 * window[0] - 1, 2 * window[1] - 1))
    return F.grid_sample(maps[None], grid[None], padding_mode="border", align_corners=True)[0].flatten(1).T


def copy_resized_weights(source: TLTransNet, target: TLTransNet) -> None:
    """Copy the weights and the training record of `source` to `target`, which keeps its own input size."""
    (height, width), (new_height, new_width) = source.input.trained.size, target.input.trained.size
    scales = new_height / height, new_width / width
    state, new_attentions = source.state_dict(), list_window_attentions(target)
    state["input.size"] = torch.tensor(target.input.trained.size)
    for name, attention in list_window_attentions(source).items():
        key = f"{name}.relative_position_bias_table"
        state[key] = resample_position_biases(
            state[key], attention.window_size, new_attentions[name].window_size, scales
        )
    target.load_state_dict(state)
    set_training_record(target, get_training_record(source))
