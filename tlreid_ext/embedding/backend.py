"""Selecting torch or ONNX Runtime for a model, and running batches through it."""

import threading
from contextlib import suppress
from functools import cached_property

import torch
from torch import Tensor

from ..data.images import Pixels
from ..errors import UserError
from ..utils.device import BatchSplitter, format_device, get_int8_weight_bits, resolve_dtype
from ..utils.inference import InferenceModel
from ..utils.log import logger
from ..utils.serialization import is_classifier
from .graph_cache import read_graph, write_graph
from .lazy_network import LazyNetwork
from .onnx_network import Floats, OnnxNetwork
from .pipeline import EmbeddingPipeline
from .trained_model import TrainedModel

# Exporting costs about what ONNX Runtime saves on this many images, for small and large networks alike.
MIN_EXPORT_IMAGES = 256
# A caller that returns this often is a tracker or a service, which will embed far more than it has so far.
MIN_EXPORT_CALLS = 3
# Smaller networks are limited by memory traffic and per-operator overhead, which bf16 products do not reduce.
_MIN_BF16_PARAMETERS = 10_000_000
_GRAPH_LOCK = threading.RLock()


def resolve_inference_dtype(precision: str, device: torch.device, model: TrainedModel) -> torch.dtype:
    """Return the dtype of `precision`, which may be "int8". For "auto", return the fastest float type for `model`."""
    if precision == "int8":
        return torch.int8
    dtype = resolve_dtype(precision, device)
    if isinstance(model.source, OnnxNetwork):
        if precision not in ("auto", "fp32"):
            raise UserError(f"an ONNX model cannot run in {precision}; use the precision auto, fp32 or int8")
        return torch.float32
    if precision == "auto" and device.type == "cpu":
        weights = model.source.state_dict()
        if sum(value.numel() for key, value in weights.items() if not is_classifier(key)) < _MIN_BF16_PARAMETERS:
            return torch.float32
    return dtype


class Backend:
    """Maps resized images to unit features.

    ONNX Runtime runs ONNX models and int8. It also takes over from torch for a checkpoint of a built-in architecture in
    float32 on a CPU, once the graph is in the cache or the workload justifies exporting it.
    """

    def __init__(self, model: TrainedModel, device: torch.device, dtype: torch.dtype) -> None:
        self.model, self.device, self.dtype = model, device, dtype
        self._is_built_in = isinstance(model.source, LazyNetwork) and model.source.is_built_in
        self._requires_graph = isinstance(model.source, OnnxNetwork) or dtype == torch.int8
        self._can_export = self._is_built_in and device.type == "cpu" and dtype == torch.float32
        self._graph: OnnxNetwork | None = None
        self._has_read_cache = False
        self._call_count = self._image_count = 0
        self._splitter = BatchSplitter()

    @property
    def uses_onnx_runtime(self) -> bool:
        return self._requires_graph or self._graph is not None

    def format_device(self) -> str:
        return format_device("cpu" if self._requires_graph else self.device, self.dtype)

    def record_call(self) -> None:
        """Count one request of the caller that has images to compute."""
        self._call_count += 1

    def prepare(self, upcoming_count: int) -> None:
        """Switch to ONNX Runtime if it is required or pays off, with `upcoming_count` images still to come."""
        if self._graph or not (self._requires_graph or self._can_export):
            return
        with _GRAPH_LOCK:
            if self._is_built_in and not self._has_read_cache:
                self._has_read_cache, content = True, read_graph(self._compute_cache_key())
                with suppress(UserError):  # another release of ONNX Runtime may reject it
                    self._graph = OnnxNetwork(content) if content else None
            if self._graph:
                return
            if self._requires_graph:
                self._graph = self._create_graph()
            elif self._can_export and (
                self._call_count >= MIN_EXPORT_CALLS or self._image_count + upcoming_count >= MIN_EXPORT_IMAGES
            ):
                try:
                    self._graph = self._create_graph()
                    vars(self).pop("_torch_network", None)
                except UserError as error:
                    self._can_export = False
                    logger.debug(f"Continuing with torch: {error}")

    def __call__(self, pixels: Pixels) -> Floats:
        """Return the features (B, D) of RGB images (B, H, W, 3) of the model's size."""
        self.prepare(len(pixels))
        self._image_count += len(pixels)
        if graph := self._graph:
            return graph.embed_pixels(pixels, graph.preprocessing or self.model.preprocessing, self.model.flip)

        def embed_chunk(chunk: Tensor) -> Tensor:
            return self._torch_network(chunk.to(self.device).permute(0, 3, 1, 2).float() / 255).cpu()

        return self._splitter(embed_chunk, torch.from_numpy(pixels)).numpy()

    @cached_property
    def _torch_network(self) -> InferenceModel:
        height, width = self.model.preprocessing.size
        example = torch.linspace(0, 1, 3 * height * width, dtype=torch.float32, device=self.device)
        return InferenceModel(EmbeddingPipeline(self.model).float(), example.view(1, 3, height, width), self.dtype)

    def _compute_cache_key(self) -> str:
        """The fingerprint is recomputed, because the caller may have changed the weights since it was cached."""
        return f"{self.model.compute_fingerprint()} {self.dtype} {get_int8_weight_bits()}"

    def _create_graph(self) -> OnnxNetwork:
        if not isinstance(graph := self.model.source, OnnxNetwork):
            from .tracing import trace_model

            graph, _ = trace_model(self.model, quick_only=not self._requires_graph)
        if self.dtype == torch.int8:
            from .quantization import quantize_matrix_products

            float_graph, graph = graph, quantize_matrix_products(graph, get_int8_weight_bits())
            if graph is float_graph:
                logger.info("This model has no float token projections to quantize; see `tlreid export --int8`.")
            elif not graph.metadata:
                graph.check_input_size(self.model.preprocessing.size)
        if self._is_built_in:
            write_graph(self._compute_cache_key(), graph.content)
        return graph
