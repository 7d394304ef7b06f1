"""What a checkpoint records about its training data."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from ..data.images import read_all_images, read_bytes


def compute_image_digests(paths: Sequence[Path]) -> NDArray[np.int64]:
    """Return the first 64 bits of each file's SHA-256, shape (N,)."""
    digests = read_all_images(paths, lambda path: hashlib.sha256(read_bytes(path)).digest()[:8])
    return np.frombuffer(b"".join(digests), "<i8")


@dataclass(frozen=True, eq=False)
class TrainingRecord:
    """The training images, including those of the checkpoints that the model was fine-tuned from, and their split.

    Attributes:
        image_digests: Sorted digests of the files' content, shape (N,). They reveal no name or path.
        split: The config keys that selected the split, with their values.
    """

    image_digests: NDArray[np.int64]
    split: Mapping[str, Any] = field(default_factory=dict)


def get_training_record(network: nn.Module) -> TrainingRecord | None:
    """Return the record, which is an attribute of `network` so that it stays with the weights in torchreid's code."""
    return getattr(network, "training_record", None)


def set_training_record(network: nn.Module, record: TrainingRecord | None) -> None:
    vars(network)["training_record"] = record


def extend_training_record(network: nn.Module, paths: Sequence[Path], split: Mapping[str, Any]) -> None:
    """Record that `network` is being trained on `paths`, in addition to any earlier images."""
    digests = compute_image_digests(paths)
    earlier = get_training_record(network)
    set_training_record(
        network, TrainingRecord(np.union1d(digests, earlier.image_digests if earlier else digests), split)
    )
