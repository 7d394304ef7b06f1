"""A network with its preprocessing, flip averaging and calibration."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ..errors import UserError
from ..model.checkpoint import FORMAT_KEY, ModelMetadata, read_model_metadata, serialize_preprocessing
from ..model.preprocessing import InputAdapter, Preprocessing
from ..model.training_record import TrainingRecord
from ..ranking.calibration import Calibration
from ..torchreid_adapter.models import check_input_size, get_stock_input_size
from ..utils.files import PathLike
from ..utils.outputs import CALIBRATED_MODEL, MODEL, check_output
from ..utils.serialization import (
    StateDict,
    get_state_dict,
    is_classifier,
    is_finite_state,
    read_checkpoint,
    write_checkpoint,
)
from ..utils.weights import is_onnx_file, resolve_weights
from .lazy_network import LazyNetwork, count_identities, is_tl_transnet_state, recognize_architecture
from .lazy_network import build_network as build_network
from .onnx_network import GRAPH_KEY, OnnxNetwork

UNTRAINED_MODEL_NOTE = "This model has ImageNet weights at most: it was never trained for Re-ID."
_IMAGENET_CLASSES = 1000


@dataclass
class TrainedModel:
    """What determines the features of an image, and the thresholds that were calibrated on them.

    Attributes:
        source: A torch network, an `OnnxNetwork`, or the weights of a network that is built on first use.
        name: The architecture. It is None for a network that was built or exported outside this package.
        knows_preprocessing: False if `preprocessing` is assumed to be torchreid's default.
    """

    source: nn.Module | LazyNetwork
    name: str | None
    preprocessing: Preprocessing
    flip: bool
    was_trained: bool = True
    knows_preprocessing: bool = True
    calibration: Calibration | None = None

    @classmethod
    def from_network(cls, network: nn.Module, preprocessing: Preprocessing, flip: bool | None) -> "TrainedModel":
        """Wrap a network in training. `preprocessing` is ignored for a TL-TransNet, which records its own."""
        name = getattr(network, "name", None)
        if adapter := get_input_adapter(network):
            return cls(network, name, adapter.trained, flip is not False, bool(network.was_trained))
        return cls(network, name, preprocessing, bool(flip))

    @classmethod
    def load(
        cls,
        path: PathLike,
        name: str | None = None,
        flip: bool | None = None,
        input_size: tuple[int, int] | None = None,
    ) -> "TrainedModel":
        """Load a checkpoint or an ONNX file, given in any form that `resolve_weights` accepts.

        `name` is needed only if the tensors fit several architectures, and `input_size` if the file does not record it.
        """
        local_path = resolve_weights(path)
        if is_onnx_file(local_path):
            network = OnnxNetwork.read(local_path)
            model = _load_onnx_model(network, _read_onnx_metadata(network), input_size)
        else:
            checkpoint = read_checkpoint(local_path)
            metadata, state = read_model_metadata(checkpoint, path), get_state_dict(checkpoint)
            if GRAPH_KEY in state:
                model = _load_onnx_model(OnnxNetwork(state[GRAPH_KEY].numpy().tobytes(), path), metadata, input_size)
            else:
                model = _load_torch_model(state, metadata, FORMAT_KEY in checkpoint, path, name, input_size)
        if name and model.name not in (None, name):
            raise UserError(f"{path} holds a {model.name}, not a {name}; leave --model out")
        if input_size and tuple(input_size) != model.preprocessing.size:
            height, width = model.preprocessing.size
            raise UserError(f"{path} records that it was trained at {height}x{width}; leave --input-size out")
        if flip is False and isinstance(model.source, OnnxNetwork) and model.source.averages_flip:
            raise UserError(f"{path} averages over mirror images inside its graph; export it again with --no-flip")
        if flip is not None and flip != model.flip:  # each flip setting has its own calibration
            return replace(model, flip=flip, calibration=model.calibration and model.calibration.get_other_flip())
        return model

    @property
    def network(self) -> nn.Module:
        """The network. The first access builds that of a checkpoint, which imports timm or torchreid."""
        return self.source.get_network() if isinstance(self.source, LazyNetwork) else self.source

    @property
    def training_record(self) -> TrainingRecord | None:
        """What the model was trained on, if that is known. This does not build the network."""
        return getattr(self.source, "training_record", None)

    @property
    def metadata(self) -> ModelMetadata:
        calibration = asdict(self.calibration) if self.calibration else None
        return ModelMetadata(self.name, self.preprocessing, self.flip, calibration, self.training_record)

    def check_input_size(self) -> None:
        """Raise `UserError` if the network cannot process images of the size in `preprocessing`."""
        if isinstance(self.source, OnnxNetwork):
            self.source.check_input_size(self.preprocessing.size)
        elif self.preprocessing.size != get_stock_input_size(str(self.name)):
            check_input_size(self.network, str(self.name), self.preprocessing.size)

    def get_metadata(self) -> dict[str, Any]:
        """Return the stored metadata without the training record, as JSON-serializable data."""
        return replace(self.metadata, training_record=None).serialize()[FORMAT_KEY]

    def get_weights(self) -> StateDict:
        return {key: value.cpu() for key, value in self.source.state_dict().items()}

    def save(self, path: Path) -> None:
        """Write a checkpoint that `load` reads. That of an ONNX model contains its graph."""
        check_output(path, MODEL)
        write_checkpoint(path, self.metadata.serialize() | {"state_dict": self.get_weights()})

    @cached_property
    def fingerprint(self) -> str:
        """SHA-256 of what determines the features: architecture, weights, preprocessing and flip averaging."""
        return self.compute_fingerprint()

    def compute_fingerprint(self) -> str:
        digest = hashlib.sha256(
            json.dumps([self.name, serialize_preprocessing(self.preprocessing), self.flip]).encode()
        )
        for key, value in sorted(self.get_weights().items()):
            if not is_classifier(key):
                digest.update(value.contiguous().view(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()


def get_input_adapter(network: nn.Module) -> InputAdapter | None:
    """Return the input adapter of a TL-TransNet, and None for any other network. This does not import timm."""
    adapter = getattr(network, "input", None)
    return adapter if isinstance(adapter, InputAdapter) else None


def store_calibration(model: TrainedModel, source: PathLike, out: Path) -> None:
    """Copy the checkpoint `source` to `out` with the calibration of `model`, preserving its other entries.

    For an ONNX file, `out` is a checkpoint that contains the graph.
    """
    source = resolve_weights(source)
    check_output(out, MODEL if out.exists() and out.samefile(source) else CALIBRATED_MODEL)
    checkpoint = model.get_weights() if is_onnx_file(source) else read_checkpoint(source)
    if "state_dict" not in checkpoint:
        checkpoint = {"state_dict": get_state_dict(checkpoint)}
    checkpoint = {key: value.item() if isinstance(value, np.generic) else value for key, value in checkpoint.items()}
    metadata = replace(model.metadata, run=read_model_metadata(checkpoint, source).run)
    write_checkpoint(out, checkpoint | metadata.serialize())


def _load_torch_model(
    state: StateDict,
    metadata: ModelMetadata,
    has_metadata: bool,
    source: PathLike,
    name: str | None,
    input_size: tuple[int, int] | None,
) -> TrainedModel:
    if any(key.startswith(("head.", "swin.")) for key in state) or {"fc.weight", "conv1.weight"} <= set(state):
        raise UserError(
            f"{source} is an ImageNet classifier that was never trained for Re-ID; train it with `tlreid train`"
        )
    name = metadata.name or name or recognize_architecture(state, source)
    network, calibration = LazyNetwork(name, state, source, metadata.training_record), _read_calibration(metadata)
    is_tl_transnet = is_tl_transnet_state(state)
    if not (network.is_built_in and (has_metadata or not is_tl_transnet) and is_finite_state(state)):
        network.get_network()  # only building shows whether these weights fit
    if is_tl_transnet:
        (height, width), mean, std = (state[f"input.{key}"].tolist() for key in ("size", "mean", "std"))
        preprocessing = Preprocessing((height, width), mean, std)
        was_trained = bool(state["neck.1.num_batches_tracked"])
        return TrainedModel(network, name, preprocessing, metadata.flip is not False, was_trained, True, calibration)
    preprocessing = metadata.preprocessing or Preprocessing(input_size or get_stock_input_size(name))
    was_trained = has_metadata or count_identities(state) != _IMAGENET_CLASSES
    model = TrainedModel(network, name, preprocessing, bool(metadata.flip), was_trained, has_metadata, calibration)
    if not metadata.preprocessing:
        model.check_input_size()
    return model


def _read_onnx_metadata(network: OnnxNetwork) -> ModelMetadata:
    calibration = json.loads(network.metadata.get("calibration", "null"))
    return ModelMetadata(
        network.metadata.get("model") or None, network.preprocessing, network.averages_flip, calibration
    )


def _load_onnx_model(network: OnnxNetwork, metadata: ModelMetadata, input_size: tuple[int, int] | None) -> TrainedModel:
    """Without metadata, the input is that of torchreid's export: normalized for ImageNet, at the graph's own size."""
    height, width = (fixed or default for fixed, default in zip(network.size, Preprocessing().size, strict=True))
    preprocessing = metadata.preprocessing or Preprocessing(input_size or (height, width))
    was_trained = network.metadata.get("was_trained") != "false"
    calibration, knows_preprocessing = _read_calibration(metadata), metadata.preprocessing is not None
    model = TrainedModel(
        network, metadata.name, preprocessing, bool(metadata.flip), was_trained, knows_preprocessing, calibration
    )
    if not network.metadata:  # this package's exports were verified when they were written
        model.check_input_size()
    return model


def _read_calibration(metadata: ModelMetadata) -> Calibration | None:
    return Calibration(**metadata.calibration) if metadata.calibration else None
