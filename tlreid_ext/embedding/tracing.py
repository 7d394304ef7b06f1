"""Converting a torch model to an ONNX graph that is verified against it."""

import copy
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import UserError
from ..model.preprocessing import Preprocessing
from ..utils.onnx_export import export_with_dynamo, export_with_torchscript, isolate_export
from .lazy_network import LazyNetwork
from .onnx_network import Floats, OnnxNetwork
from .pipeline import EmbeddingPipeline
from .static_swin import specialize_swin
from .trained_model import TrainedModel, get_input_adapter

TOLERANCE = 1e-3  # on the distance between two unit features


def generate_images(count: int, size: tuple[int, int]) -> Tensor:
    """Return seeded images (`count`, 3, *`size`) in [0, 1], with coarse color regions and fine noise."""
    generator = torch.Generator().manual_seed(0)
    colors, noise = (torch.rand(count, 3, *shape, generator=generator, dtype=torch.float32) for shape in ((6, 3), size))
    return 0.9 * F.interpolate(colors, size, mode="bilinear") + 0.1 * noise


def trace_model(
    model: TrainedModel, batch_sizes: tuple[int, ...] = (2,), *, quick_only: bool = False
) -> tuple[OnnxNetwork, float]:
    """Return a graph from normalized images to unit features, and its largest distance from torch's features.

    The TorchScript exporter is about ten times as fast as the one that is based on `torch.export`. It lacks some
    operators and ignores data-dependent branches, so it is tried on built-in architectures only.

    Args:
        model: A torch model.
        batch_sizes: The batch sizes at which the graph is compared with torch.
        quick_only: Whether to fail instead of trying the slower exporter.

    Raises:
        UserError: If the model cannot be exported, or the distance exceeds `TOLERANCE`.
    """
    with isolate_export():
        pipeline = copy.deepcopy(EmbeddingPipeline(model)).cpu().float().eval()
        normalize, pipeline.normalize = pipeline.normalize, nn.Identity()  # type: ignore[assignment]
        size = model.preprocessing.size
        inputs = normalize(generate_images(max(batch_sizes), size))
        expected = pipeline(inputs).numpy()
        preprocessing = Preprocessing(size, normalize.mean.flatten().tolist(), normalize.std.flatten().tolist())
        metadata = _describe_model(model) | describe_input(preprocessing)
        is_built_in = isinstance(model.source, LazyNetwork) and model.source.is_built_in
        if get_input_adapter(pipeline.network):
            specialize_swin(pipeline.network.backbone, size)

        def verify_graph(graph: onnx.ModelProto) -> tuple[OnnxNetwork, float]:
            network = OnnxNetwork(serialize_graph(graph, metadata), "the exported graph")
            return network, check_graph(network, inputs.numpy(), expected, batch_sizes)

        if is_built_in:
            with suppress(*() if quick_only else (UserError,)):
                return verify_graph(export_with_torchscript(pipeline, inputs[:1]))
        return verify_graph(export_with_dynamo(pipeline, inputs[:2]))


def check_graph(network: OnnxNetwork, inputs: Floats, expected: Floats, batch_sizes: tuple[int, ...]) -> float:
    """Return the largest distance from `expected` at `batch_sizes`, or raise `UserError` if it exceeds `TOLERANCE`."""
    errors = [np.linalg.norm(network.run_batch(inputs[:count]) - expected[:count], axis=1) for count in batch_sizes]
    error = float(np.concatenate(errors).max())
    if not error <= TOLERANCE:
        raise UserError(f"the exported graph differs from PyTorch by {error:.2g}, over {TOLERANCE}; use the checkpoint")
    return error


def describe_input(preprocessing: Preprocessing) -> dict[str, Any]:
    """Return the metadata that tells a program how to prepare a graph's input."""
    return {
        "height": preprocessing.size[0],
        "width": preprocessing.size[1],
        "resize": "bilinear with antialiasing (Pillow's), ignoring the aspect ratio",
        "layout": "NCHW, RGB, (pixel / 255 - mean) / std",
        "mean": preprocessing.mean,
        "std": preprocessing.std,
    }


def serialize_graph(graph: onnx.ModelProto, metadata: Mapping[str, Any]) -> bytes:
    """Replace the metadata of `graph`, with each value that is not a string as JSON, and serialize the graph."""
    onnx.helper.set_model_props(
        graph, {key: value if isinstance(value, str) else json.dumps(value) for key, value in metadata.items()}
    )
    return graph.SerializeToString()


def _describe_model(model: TrainedModel) -> dict[str, Any]:
    return {
        "model": model.name or "",
        "fingerprint": model.fingerprint,
        "flip_averaging": model.flip,
        "was_trained": model.was_trained,
    }
