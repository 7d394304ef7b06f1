"""Writing a model as an ONNX file for other programs."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch.nn.functional as F
from onnx.helper import make_node, make_tensor_value_info
from onnx.numpy_helper import from_array
from PIL import Image

from ..data.images import read_all_images, resize_image
from ..errors import UserError, make_unknown_name_error
from ..model.preprocessing import Normalize, Preprocessing
from ..utils.onnx_export import INPUT_NAME
from ..utils.outputs import ONNX_MODEL, check_output, open_output
from .onnx_network import Floats, OnnxNetwork, normalize_pixels
from .quantization import iterate_quantized_graphs
from .tracing import check_graph, describe_input, generate_images, serialize_graph, trace_model
from .trained_model import TrainedModel

CHECKED_BATCHES = (1, 3, 14)
# Limits on the cosine similarity between an image's int8 and float features.
MIN_MEAN_SIMILARITY, MIN_SIMILARITY = 0.997, 0.98
_MAX_SAMPLE_IMAGES = 128
_MIN_SAMPLE_IMAGES = 16  # for calibrating activation ranges


@dataclass(frozen=True)
class Target:
    """The input that a tracker feeds to a Re-ID graph. Without `has_fixed_size`, its size is only a typical one."""

    preprocessing: Preprocessing
    has_fixed_size: bool


TARGETS = {
    # Some releases of Ultralytics send 224 x 224 whatever the graph declares.
    "ultralytics": Target(Preprocessing((224, 224), (0, 0, 0), (1, 1, 1)), has_fixed_size=False),
    "boxmot": Target(Preprocessing((256, 128)), has_fixed_size=True),
}


@dataclass(frozen=True)
class ExportResult:
    """What the checks of an export measured.

    Attributes:
        float_error: The largest distance between the features of the float graph and those of PyTorch.
        quantization: What is in int8, if anything is.
        similarities: The cosine similarity of int8 and float features for each checked image, shape (N,).
    """

    float_error: float
    quantization: str | None = None
    similarities: Floats | None = None


def export_onnx(
    model: TrainedModel, out: Path, target: str | None = None, int8: bool = False, image_paths: Sequence[Path] = ()
) -> ExportResult:
    """Write a graph from images (B, 3, H, W) to unit features (B, D), if it agrees with PyTorch.

    Args:
        model: A torch model.
        out: The file to write.
        target: A key of `TARGETS`, for a graph that converts that tracker's input to the model's.
        int8: Whether to quantize the graph.
        image_paths: Images, of which a sample calibrates and checks the int8 graph. The default is synthetic ones.

    Raises:
        UserError: If the model cannot be exported, or a check fails. Nothing is written then.
    """
    if isinstance(model.source, OnnxNetwork):
        raise UserError("the weights are an ONNX graph already; export the checkpoint that it came from")
    if target is not None and target not in TARGETS:
        raise make_unknown_name_error("target", target, TARGETS)
    check_output(out, ONNX_MODEL)
    sample = _read_sample(image_paths)
    network, error = trace_model(model, CHECKED_BATCHES)
    result = ExportResult(error)
    if target:
        network = _adapt_input(network, TARGETS[target])
    if int8:
        network, result = _quantize_graph(network, sample, error)
    graph, metadata = onnx.load_from_string(network.content), dict[str, Any](network.metadata)
    if model.calibration and not (target or int8):  # thresholds hold only for the features that they were fitted on
        metadata["calibration"] = asdict(model.calibration)
        metadata["threshold"] = model.calibration.get_threshold()
        metadata["false_match_rate"] = model.calibration.false_match_rate
    with open_output(out, ONNX_MODEL) as file:
        file.write(serialize_graph(graph, metadata))
    return result


def _read_sample(paths: Sequence[Path]) -> list[Image.Image]:
    """Return up to `_MAX_SAMPLE_IMAGES` images, evenly spaced in `paths`."""
    indices = np.linspace(0, len(paths) - 1, min(len(paths), _MAX_SAMPLE_IMAGES)).astype(int)
    return list(read_all_images([paths[index] for index in indices]))


def _adapt_input(network: OnnxNetwork, target: Target) -> OnnxNetwork:
    """Return `network` behind nodes that resize and normalize the input of `target`, after verifying them."""
    fed, own = target.preprocessing, network.preprocessing
    assert own is not None
    model = onnx.load_from_string(network.content)
    graph, nodes, constants = model.graph, list[onnx.NodeProto](), dict[str, np.ndarray]()

    def append_node(operator: str, constant: np.ndarray, *omitted_inputs: str, **attributes: Any) -> None:
        previous, name = nodes[-1].output[0] if nodes else INPUT_NAME, f"{INPUT_NAME}.{operator}"
        constants[f"{name}.constant"] = constant
        nodes.append(make_node(operator, [previous, *omitted_inputs, f"{name}.constant"], [name], **attributes))

    if not target.has_fixed_size or fed.size != own.size:
        append_node("Resize", np.array(own.size, np.int64), "", "", mode="linear", antialias=1, axes=[2, 3])
    if (fed.mean, fed.std) != (own.mean, own.std):
        append_node("Mul", np.divide(fed.std, own.std).astype(np.float32).reshape(3, 1, 1))
        append_node("Add", (np.subtract(fed.mean, own.mean) / own.std).astype(np.float32).reshape(3, 1, 1))
    for node in graph.node if nodes else ():
        node.input[:] = [nodes[-1].output[0] if name == INPUT_NAME else name for name in node.input]
    for node in reversed(nodes):
        graph.node.insert(0, node)
    graph.initializer.extend(from_array(values, name) for name, values in constants.items())
    size = fed.size if target.has_fixed_size else ("height", "width")
    graph.input[0].CopyFrom(make_tensor_value_info(INPUT_NAME, onnx.TensorProto.FLOAT, ["batch", 3, *size]))

    # A reader of the metadata avoids the second resampling where the graph takes any size.
    described = fed if target.has_fixed_size else replace(fed, size=own.size)
    adapted = OnnxNetwork(serialize_graph(model, {**network.metadata, **describe_input(described)}), network.source)
    images = generate_images(2, fed.size)
    resized = F.interpolate(images, own.size, mode="bilinear", antialias=True)
    expected = network.run(Normalize(own).float()(resized).numpy())
    check_graph(adapted, Normalize(fed).float()(images).numpy(), expected, (2,))
    return adapted


def _quantize_graph(
    network: OnnxNetwork, sample: list[Image.Image], float_error: float
) -> tuple[OnnxNetwork, ExportResult]:
    """Return the first quantization of `network` whose features agree with the float ones on `sample`."""
    preprocessing = network.preprocessing
    assert preprocessing is not None
    if sample:
        pixels = np.stack([resize_image(image, preprocessing.size) for image in sample])
    else:
        pixels = (255 * generate_images(max(CHECKED_BATCHES), preprocessing.size)).byte().permute(0, 2, 3, 1).numpy()
    inputs = normalize_pixels(pixels, preprocessing)
    # Images that set the activation ranges would flatter the check, so they are held out of it.
    calibration_count = len(inputs) // 2 if len(sample) >= _MIN_SAMPLE_IMAGES else 0
    order = np.random.default_rng(0).permutation(len(inputs))
    calibration_inputs, inputs = np.split(inputs[order], [calibration_count])
    expected = network.run(inputs)
    for quantization, candidate in iterate_quantized_graphs(network, calibration_inputs):
        batches = np.split(inputs, range(max(CHECKED_BATCHES), len(inputs), max(CHECKED_BATCHES)))
        similarities = np.vecdot(np.concatenate([candidate.run_batch(batch) for batch in batches]), expected)
        if similarities.mean() >= MIN_MEAN_SIMILARITY and similarities.min() >= MIN_SIMILARITY:
            return candidate, ExportResult(float_error, quantization, similarities)
    raise UserError(
        f"int8 features have a cosine similarity of {similarities.mean():.4f} on average and {similarities.min():.4f} "
        f"at least to the float ones, where {MIN_MEAN_SIMILARITY} and {MIN_SIMILARITY} are required; "
        + ("export without --int8" if sample else "check on real images with --images, or export without --int8")
    )
