"""The `.npz` file that `tlreid embed` writes."""

from pathlib import Path
from typing import Any

import numpy as np

from ..utils.outputs import FEATURES, open_output
from .embedder import EmbeddingResult

FORMAT_VERSION = 1


def write_features(path: Path, embedded: EmbeddingResult, fingerprint: str) -> None:
    """Write plain arrays only, so that `np.load` works without `allow_pickle`."""
    arrays: dict[str, Any] = {"features": embedded.features, "paths": [str(path) for path in embedded.paths]}
    if embedded.masked is not None:
        arrays["masked_features"] = embedded.masked
    with open_output(path, FEATURES) as file:
        np.savez(file, **arrays, fingerprint=fingerprint, version=FORMAT_VERSION)
