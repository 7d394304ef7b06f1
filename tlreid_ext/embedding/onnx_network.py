"""Running an ONNX graph with ONNX Runtime, on the CPU."""

import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, Self, override

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ..data.images import Pixels
from ..errors import UserError, get_first_line
from ..model.preprocessing import Preprocessing
from ..utils.onnx_sessions import SessionCache

GRAPH_KEY = "onnx_graph"  # the only key in the state dict of a checkpoint that wraps an ONNX file
_INPUT_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(double)": np.float64}
_MAX_CHUNK_PIXELS = 1 << 17  # the activations of larger chunks spill out of the CPU's cache

type Floats = NDArray[np.float32]


def normalize_pixels(pixels: Pixels, preprocessing: Preprocessing) -> Floats:
    """Convert RGB images (B, H, W, 3) to a network's input (B, 3, H, W).

    This uses NumPy, because torch's idle threads would spin on the cores that ONNX Runtime needs next.
    """
    mean, std = (np.array(values, np.float32)[:, None, None] for values in (preprocessing.mean, preprocessing.std))
    inputs = pixels.transpose(0, 3, 1, 2).astype(np.float32, order="C")
    inputs -= 255 * mean
    inputs /= 255 * std
    return inputs


class OnnxNetwork(nn.Module):
    """An ONNX graph from normalized images (B, 3, H, W) to features (B, D).

    The graph's own batch size may be fixed, and its input may be channels-last or of another float type.

    Args:
        content: The serialized model, without external data.
        source: What error messages call the graph.

    Attributes:
        size: The input height and width, each of which is None unless the graph fixes it.
        metadata: The graph's metadata if this package exported it, and otherwise empty.

    Raises:
        UserError: If `content` is damaged, or does not map images to feature vectors.
    """

    def __init__(self, content: bytes, source: object = "the ONNX graph") -> None:
        super().__init__()
        self.content, self.source = content, str(source)
        self._sessions = SessionCache(content, self.source)
        session = self._sessions.get_session(torch.get_num_threads())
        inputs = session.get_inputs()
        shape = [side if isinstance(side, int) and side > 0 else None for side in inputs[0].shape] if inputs else []
        self._is_channels_last = shape[3:] == [3] and shape[1] != 3
        if self._is_channels_last:
            shape.insert(1, shape.pop())
        if len(inputs) != 1 or len(shape) != 4 or shape[1] not in (3, None) or inputs[0].type not in _INPUT_TYPES:
            actual = ", ".join(f"{item.type} of shape {item.shape}" for item in inputs)
            raise UserError(f"{source} takes {actual}; give a Re-ID model that takes float images (B, 3, H, W)")
        self._input_name, self._input_type = inputs[0].name, _INPUT_TYPES[inputs[0].type]
        self._output_name = self._select_output([output.name for output in session.get_outputs()])
        # Dynamic quantization scales by the range of the whole batch, so images would affect each other's features.
        self._fixed_batch_size = shape[0] or (1 if b"DynamicQuantize" in content else None)
        self.size = shape[2], shape[3]
        metadata = session.get_modelmeta().custom_metadata_map
        self.metadata: Mapping[str, str] = metadata if {"fingerprint", "flip_averaging"} <= metadata.keys() else {}

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read an ONNX file, and the external data files that it refers to."""
        import onnx

        try:
            content = onnx.load(path, format="protobuf").SerializeToString()
        except Exception as error:  # protobuf's and onnx's errors have no common base class
            raise UserError(
                f"{path} is damaged, or its external data file is missing ({get_first_line(error)}); copy it again"
            ) from error
        return cls(content, path)

    @cached_property
    def preprocessing(self) -> Preprocessing | None:
        """The input that the graph expects, if its metadata records it."""
        if not self.metadata:
            return None
        height, width, mean, std = (json.loads(self.metadata[key]) for key in ("height", "width", "mean", "std"))
        return Preprocessing((height, width), mean, std)

    @property
    def averages_flip(self) -> bool:
        """Whether the graph itself averages the features of each image and its mirror image."""
        return self.metadata.get("flip_averaging") == "true"

    def check_input_size(self, size: tuple[int, int]) -> None:
        """Raise `UserError` unless the graph maps images of `size` to feature vectors."""
        if any(fixed not in (None, side) for fixed, side in zip(self.size, size, strict=True)):
            raise UserError("{} takes an input of {} x {}; leave the input size out".format(self.source, *self.size))
        try:
            self.run_batch(np.zeros((2, 3, *size), np.float32))
        except UserError:  # many graphs declare any batch size, but were traced with constants for one image
            self._fixed_batch_size = self._fixed_batch_size or 1
            self.run(np.zeros((1, 3, *size), np.float32))

    def embed_pixels(self, pixels: Pixels, preprocessing: Preprocessing, flip: bool) -> Floats:
        """Return the unit features (B, D) of resized RGB images (B, H, W, 3)."""
        inputs = normalize_pixels(pixels, preprocessing)
        features = self.run(inputs)
        if flip and not self.averages_flip:
            features += self.run(inputs[..., ::-1])
        return features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-12)

    def run(self, inputs: Floats) -> Floats:
        """Return the output (B, D) for normalized images (B, 3, H, W), using as many threads as torch does.

        Threads share the work of each operator for a few images. For many, each thread takes whole chunks.
        """
        thread_count = torch.get_num_threads()
        is_parallel = 1 < thread_count <= len(inputs) // (self._fixed_batch_size or 1)
        max_chunk_size = max(1, _MAX_CHUNK_PIXELS // inputs[0, 0].size)
        worker_count = thread_count if is_parallel else 1
        chunk_size = self._fixed_batch_size or min(max_chunk_size, -(-len(inputs) // worker_count))
        chunks = [inputs[start : start + chunk_size] for start in range(0, len(inputs), chunk_size)]
        session = self._sessions.get_session(1 if is_parallel else thread_count)
        if not is_parallel:
            return np.concatenate([self._run_chunk(session, chunk) for chunk in chunks])
        with ThreadPoolExecutor(thread_count) as pool:
            return np.concatenate(list(pool.map(lambda chunk: self._run_chunk(session, chunk), chunks)))

    def run_batch(self, inputs: Floats) -> Floats:
        """Return the output for `inputs` as one batch, as another program would compute it."""
        return self._run_chunk(self._sessions.get_session(torch.get_num_threads()), inputs)

    @override
    def forward(self, inputs: Tensor) -> Tensor:
        return torch.from_numpy(self.run(inputs.numpy(force=True))).to(inputs.device)

    @override
    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[prefix + GRAPH_KEY] = torch.frombuffer(bytearray(self.content), dtype=torch.uint8)

    def _select_output(self, names: list[str]) -> str:
        matches = names if len(names) == 1 else [name for name in names if "feat" in name or "embed" in name]
        if len(matches) != 1:
            raise UserError(f"{self.source} has the outputs {', '.join(names)}; export it with the features alone")
        return matches[0]

    def _run_chunk(self, session: Any, chunk: Floats) -> Floats:
        image_count = len(chunk)
        if self._fixed_batch_size and image_count < self._fixed_batch_size:
            chunk = np.resize(chunk, (self._fixed_batch_size, *chunk.shape[1:]))
        chunk = chunk.transpose(0, 2, 3, 1) if self._is_channels_last else chunk
        feed: np.ndarray = np.ascontiguousarray(chunk, self._input_type)
        try:
            (output,) = session.run([self._output_name], {self._input_name: feed})
        except Exception as error:  # ONNX Runtime's errors have no common base class
            raise UserError(
                f"{self.source} fails on an input of shape {feed.shape} ({get_first_line(error)}); check --input-size"
            ) from error
        if output.shape[:1] != (len(chunk),) or sum(side > 1 for side in output.shape[1:]) != 1:
            raise UserError(
                f"{self.source} returns shape {output.shape} for {len(chunk)} image(s); "
                "give a Re-ID model that returns one feature vector for each, and check --input-size"
            )
        return output.reshape(len(chunk), -1)[:image_count].astype(np.float32, copy=False)
