"""The input size and normalization that a model was trained with."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import UserError

MAX_SIDE = 2048


@dataclass(frozen=True)
class Preprocessing:
    """Resize to `size` (height, width), scale RGB to [0, 1], subtract `mean`, divide by `std`.

    Defaults: torchreid's.
    """

    size: tuple[int, int] = (256, 128)
    mean: Sequence[float] = (0.485, 0.456, 0.406)
    std: Sequence[float] = (0.229, 0.224, 0.225)

    def __post_init__(self) -> None:
        if not all(32 <= side <= MAX_SIDE for side in self.size):
            raise UserError(f"the input height and width must be between 32 and {MAX_SIDE}, got {self.size}")
        if len(self.mean) != 3 or len(self.std) != 3 or min(self.std) <= 0:
            raise UserError("data.norm_mean and data.norm_std must hold three numbers each, the latter positive")
        object.__setattr__(self, "size", tuple(map(int, self.size)))
        for name in ("mean", "std"):  # rounded, to be invariant under a float32 round trip
            object.__setattr__(self, name, tuple(round(float(value), 6) for value in getattr(self, name)))


class Normalize(nn.Module):
    """Images (B, 3, H, W) in [0, 1] -> a network's input."""

    mean: Tensor
    std: Tensor

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(preprocessing.mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(preprocessing.std).view(3, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


class InputAdapter(nn.Module):
    """Converts the input that a tool provides to the input that the model was trained on.

    Attributes:
        fed: The caller's normalization, which is ImageNet's unless it is set.
    """

    def __init__(self, size: tuple[int, int]) -> None:
        super().__init__()
        self.fed = Preprocessing()
        # DataParallel's replicas are shallow copies, so they share a mutable container but not an attribute.
        self._shared = {"trained": Preprocessing(size)}

    @property
    def trained(self) -> Preprocessing:
        """The size and normalization of training, which are stored in the state dict."""
        return self._shared["trained"]

    def record_training_size(self, size: tuple[int, int]) -> None:
        """Record that the model is being trained at `size`, with the `fed` normalization."""
        if (size, self.fed.mean, self.fed.std) != (self.trained.size, self.trained.mean, self.trained.std):
            self._shared["trained"] = Preprocessing(size, self.fed.mean, self.fed.std)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, dtype in (("size", torch.int64), ("mean", torch.float32), ("std", torch.float32)):
            destination[prefix + name] = torch.tensor(getattr(self.trained, name), dtype=dtype)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        keys, missing_keys = [prefix + name for name in ("size", "mean", "std")], arguments[2]
        missing_keys += [key for key in keys if key not in state]
        if all(key in state for key in keys):
            self._shared["trained"] = Preprocessing(*(state[key].tolist() for key in keys))

    def forward(self, inputs: Tensor) -> Tensor:
        fed, trained = self.fed, self.trained
        if (fed.mean, fed.std) != (trained.mean, trained.std):
            channels = zip(inputs.unbind(1), fed.std, fed.mean, trained.mean, trained.std, strict=True)
            inputs = torch.stack(
                [(channel * std + mean - new_mean) / new_std for channel, std, mean, new_mean, new_std in channels], 1
            )
        if inputs.shape[-2:] != trained.size:
            inputs = F.interpolate(inputs.float(), trained.size, mode="bilinear", antialias=True).to(inputs.dtype)
        return inputs
