"""The checkpoint format: torchreid's dictionary, with this package's metadata under `FORMAT_KEY`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import nn

from ..errors import UserError
from ..utils.files import check_version
from .preprocessing import Preprocessing
from .training_record import TrainingRecord, get_training_record

FORMAT_KEY = "tlreid"
FORMAT_VERSION = 1
_RUN_KEYS = ("step", "recipe", "history", "scaler", "criterion", "final_digest")


@dataclass(frozen=True)
class ModelMetadata:
    """The metadata of a Re-ID model. A field is None if the checkpoint does not record it.

    Attributes:
        calibration: The fields of a `Calibration`, as plain data.
        run: The state that resumes a training run, under the keys in `_RUN_KEYS`.
    """

    name: str | None = None
    preprocessing: Preprocessing | None = None
    flip: bool | None = None
    calibration: Mapping[str, Any] | None = None
    training_record: TrainingRecord | None = None
    run: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def from_network(cls, network: nn.Module, preprocessing: Preprocessing) -> Self:
        return cls(getattr(network, "name", None), preprocessing, training_record=get_training_record(network))

    def serialize(self) -> dict[str, Any]:
        """Return `{FORMAT_KEY: plain data}`, to be merged into a checkpoint."""
        stored = {"version": FORMAT_VERSION, "kind": "model", "name": self.name, "calibration": self.calibration}
        if self.preprocessing:
            stored["preprocessing"] = serialize_preprocessing(self.preprocessing)
        if self.flip is not None:
            stored["flip"] = self.flip
        if record := self.training_record:
            stored["training"] = {"image_digests": torch.from_numpy(record.image_digests), "split": dict(record.split)}
        return {FORMAT_KEY: stored | {key: self.run[key] for key in _RUN_KEYS if key in self.run}}


def serialize_preprocessing(preprocessing: Preprocessing) -> dict[str, Any]:
    """Return the stored form. Model fingerprints depend on its keys and on their order."""
    return {"size": preprocessing.size, "mean": preprocessing.mean, "std": preprocessing.std}


def read_model_metadata(checkpoint: Mapping[str, Any], source: object) -> ModelMetadata:
    """Return the metadata of `checkpoint`, which is empty if another tool wrote it. Errors name `source`."""
    stored = _read_entry(checkpoint, source)
    if stored.get("kind", "model") != "model":
        raise UserError(f"{source} is a {stored['kind']}, not a Re-ID model")
    preprocessing, training = stored.get("preprocessing"), stored.get("training")
    return ModelMetadata(
        name=stored.get("name"),
        preprocessing=preprocessing and Preprocessing(*(preprocessing[key] for key in ("size", "mean", "std"))),
        flip=stored.get("flip"),
        calibration=stored.get("calibration"),
        training_record=training and TrainingRecord(training["image_digests"].numpy(), training["split"]),
        run={key: stored[key] for key in _RUN_KEYS if key in stored},
    )


def serialize_segmenter_metadata(size: tuple[int, int]) -> dict[str, Any]:
    """Return `{FORMAT_KEY: plain data}` for a compact segmenter with the input `size` (height, width)."""
    return {FORMAT_KEY: {"version": FORMAT_VERSION, "kind": "segmenter", "height": size[0], "width": size[1]}}


def read_segmenter_size(checkpoint: Mapping[str, Any], source: object) -> tuple[int, int] | None:
    """Return the input (height, width) of a compact segmenter, or None for any other checkpoint."""
    stored = _read_entry(checkpoint, source)
    return (stored["height"], stored["width"]) if stored.get("kind") == "segmenter" else None


def _read_entry(checkpoint: Mapping[str, Any], source: Any) -> Mapping[str, Any]:
    stored = checkpoint.get(FORMAT_KEY, {"version": FORMAT_VERSION})
    if not isinstance(stored, Mapping) or not isinstance(stored.get("version"), int):
        raise UserError(f"{source} is damaged: its {FORMAT_KEY!r} entry has no format version; copy it again")
    check_version(source, stored["version"], FORMAT_VERSION)
    return stored
