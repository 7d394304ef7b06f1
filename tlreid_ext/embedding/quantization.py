"""Quantizing an ONNX graph to int8."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, numpy_helper
from onnx.helper import make_node

from ..utils.device import PORTABLE_WEIGHT_BITS
from ..utils.onnx_export import INPUT_NAME
from .onnx_network import Floats, OnnxNetwork
from .tracing import serialize_graph

_CONVOLUTIONAL_OPERATORS = ["Conv", "Relu", "Add", "Mul", "MaxPool", "AveragePool", "GlobalAveragePool"]


def iterate_quantized_graphs(network: OnnxNetwork, calibration_inputs: Floats) -> Iterator[tuple[str, OnnxNetwork]]:
    """Yield what is quantized and the graph, from the fastest scheme to the most accurate one.

    `calibration_inputs` (N, 3, H, W) set the activation ranges of a convolutional network. N may be 0.
    """
    if (quantized := quantize_matrix_products(network)) is not network:
        yield "the matrix products", quantized
    elif len(calibration_inputs):
        yield "the convolutions and their activations", _quantize_convolutions(network, calibration_inputs)
    yield "the stored weights only, so the file is smaller but not faster", _quantize_stored_weights(network)


def quantize_matrix_products(network: OnnxNetwork, weight_bits: int = PORTABLE_WEIGHT_BITS) -> OnnxNetwork:
    """Return `network` with its linear layers over tokens in int8, or `network` itself if it has none.

    Weights get one scale for each output channel. Activations are quantized at run time, so no calibration is needed.
    Convolutions and the final projection stay in float32. ONNX Runtime's `quantize_dynamic` builds the same nodes,
    but takes seconds, which an `Embedder` would wait for.
    """
    model = onnx.load_from_string(network.content)
    weights = _find_weights(model.graph, ("MatMul",), min_outputs=16)
    if not weights:
        return network
    nodes, quantized_inputs = [], set()
    for node in model.graph.node:
        if node.op_type != "MatMul" or node.input[1] not in weights:
            nodes.append(node)
            continue
        (rows, matrix), (output,) = node.input, node.output
        codes, scale, zero_point = (f"{rows}.{part}" for part in ("uint8", "scale", "zero_point"))
        if rows not in quantized_inputs:
            quantized_inputs.add(rows)
            nodes.append(make_node("DynamicQuantizeLinear", [rows], [codes, scale, zero_point]))
        # ONNX Runtime fuses these, and the addition of a bias, into one kernel.
        nodes += [
            make_node("Mul", [scale, f"{matrix}.scale"], [f"{output}.product_scale"]),
            make_node("MatMulInteger", [codes, f"{matrix}.int8", zero_point, "int8_zero"], [f"{output}.int32"]),
            make_node("Cast", [f"{output}.int32"], [f"{output}.float"], to=TensorProto.FLOAT),
            make_node("Mul", [f"{output}.float", f"{output}.product_scale"], [output]),
        ]
    model.graph.initializer.append(numpy_helper.from_array(np.zeros((), np.int8), "int8_zero"))
    for name, values in weights.items():
        model.graph.initializer.extend(_quantize_tensor(name, values, (0,), weight_bits))
    _replace_nodes(model.graph, nodes, weights.keys() - {name for node in nodes for name in node.input})
    return OnnxNetwork(model.SerializeToString(), network.source)


def _quantize_stored_weights(network: OnnxNetwork) -> OnnxNetwork:
    """Store the weights in int8. A runtime folds their conversion when it loads the graph, and computes in float32."""
    model = onnx.load_from_string(network.content)
    nodes, replaced_names = [], set[str]()
    for operators in (("MatMul",), ("Conv", "Gemm")):
        for name, values in _find_weights(model.graph, operators).items():
            input_axes = (0,) if "MatMul" in operators else tuple(range(1, values.ndim))
            model.graph.initializer.extend(_quantize_tensor(name, values, input_axes, bits=8))
            nodes.append(make_node("Cast", [f"{name}.int8"], [f"{name}.float"], to=TensorProto.FLOAT))
            nodes.append(make_node("Mul", [f"{name}.float", f"{name}.scale"], [name]))
            replaced_names.add(name)
    _replace_nodes(model.graph, [*nodes, *model.graph.node], replaced_names)
    return OnnxNetwork(model.SerializeToString(), network.source)


def _quantize_convolutions(network: OnnxNetwork, calibration_inputs: Floats) -> OnnxNetwork:
    from onnxruntime.quantization import QuantType, quantize_static

    feeds = ({INPUT_NAME: image[None]} for image in calibration_inputs)
    with tempfile.TemporaryDirectory() as directory, _silence_root_logger():
        quantize_static(
            onnx.load_from_string(network.content),
            path := Path(directory, "model.onnx"),
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            op_types_to_quantize=_CONVOLUTIONAL_OPERATORS,
            per_channel=True,
            reduce_range=True,
            activation_type=QuantType.QUInt8,
        )
        return OnnxNetwork(serialize_graph(onnx.load(path), network.metadata), network.source)


@contextmanager
def _silence_root_logger() -> Iterator[None]:
    """Stop `logging.warning` from installing a handler for stderr, which it does if the root logger has none."""
    logging.root.addHandler(handler := logging.NullHandler())
    try:
        yield
    finally:
        logging.root.removeHandler(handler)


def _find_weights(graph: onnx.GraphProto, operators: tuple[str, ...], min_outputs: int = 1) -> dict[str, Floats]:
    """Return the constant float32 weights of `operators` whose last dimension is at least `min_outputs`."""
    names = {node.input[1] for node in graph.node if node.op_type in operators}
    rank = 2 if "MatMul" in operators else None
    return {
        item.name: numpy_helper.to_array(item)
        for item in graph.initializer
        if item.name in names and item.data_type == TensorProto.FLOAT
        if rank in (None, len(item.dims)) and item.dims[-1] >= min_outputs
    }


def _quantize_tensor(name: str, values: Floats, input_axes: tuple[int, ...], bits: int) -> list[TensorProto]:
    """Return the symmetric codes `name`.int8, and `name`.scale with one value for each output channel."""
    max_code = (1 << bits - 1) - 1
    scales = np.maximum(np.abs(values).max(axis=input_axes, keepdims=True), 1e-12) / max_code
    codes = np.rint(values / scales).astype(np.int8)
    if input_axes == (0,):  # the fused matrix product requires a vector
        scales = scales[0]
    return [numpy_helper.from_array(codes, f"{name}.int8"), numpy_helper.from_array(scales, f"{name}.scale")]


def _replace_nodes(graph: onnx.GraphProto, nodes: list[NodeProto], removed_weights: set[str]) -> None:
    del graph.node[:]
    graph.node.extend(nodes)
    for items in (graph.initializer, graph.input):  # old exporters also list the weights as inputs
        for index in reversed([index for index, item in enumerate(items) if item.name in removed_weights]):
            del items[index]
