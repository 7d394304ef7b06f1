"""torch's two ONNX exporters, for a network with one input, one output and any batch size."""

import io
import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from ..errors import UserError, get_first_line

INPUT_NAME = "pictures"  # part of the exported interface
_OUTPUT_NAME = "features"
_EXPORT_OPTIONS: dict[str, Any] = {"input_names": [INPUT_NAME], "output_names": [_OUTPUT_NAME], "opset_version": 20}
_EXPORT_LOCK = threading.Lock()  # torch's exporters have global state


@contextmanager
def isolate_export() -> Iterator[None]:
    """Exclude other exports, override the caller's gradient and autocast modes, and hide the exporters' warnings."""
    with (
        _EXPORT_LOCK,
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


@contextmanager
def _convert_export_errors() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # an unsupported operator surfaces as any error of the tracer or of its C++ passes
        cause = get_first_line(error.__cause__ or error)
        raise UserError(f"PyTorch cannot export this model ({cause}); use the checkpoint") from error


def export_with_torchscript(network: nn.Module, example: Tensor) -> onnx.ModelProto:
    """Trace `network` on `example`. This is fast, but lacks some operators and ignores data-dependent branches."""
    buffer: Any = io.BytesIO()
    axes = {name: {0: "batch"} for name in (INPUT_NAME, _OUTPUT_NAME)}
    # The exporter enables its C++ log whatever `verbose` is, and a failure would dump the whole graph to stdout.
    disable_log = network.register_forward_pre_hook(lambda *_: torch._C._jit_set_onnx_log_enabled(False))
    with disable_log, _convert_export_errors():
        torch.onnx.export(network, (example,), buffer, dynamo=False, dynamic_axes=axes, **_EXPORT_OPTIONS)
    graph = onnx.load_from_string(buffer.getvalue())
    graph.graph.output[0].type.tensor_type.shape.dim[1].dim_value = network(example).shape[1]
    return graph


def export_with_dynamo(network: nn.Module, example: Tensor) -> onnx.ModelProto:
    """Export `network` through `torch.export`, which needs an `example` of two images or more."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    shapes = ({0: torch.export.Dim("batch", max=65535)},)
    with _convert_export_errors():
        program = torch.onnx.export(network, (example,), dynamic_shapes=shapes, verbose=False, **_EXPORT_OPTIONS)
    assert program is not None
    graph = program.model_proto
    for node in graph.graph.node:
        del node.metadata_props[:]  # stack traces, which contain local paths
    return graph
