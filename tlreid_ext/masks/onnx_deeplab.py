"""Running a DeepLabV3+ of one input size with ONNX Runtime, on the CPU."""

import copy

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import UserError
from ..utils.onnx_export import INPUT_NAME, export_with_torchscript, isolate_export
from ..utils.onnx_sessions import SessionCache

_CHUNK_SIZE = 16  # the activations of larger chunks spill out of the CPU's cache
_TOLERANCE = 1e-4  # relative to the norm of the logits


class OnnxDeepLab:
    """The graph of a `DeepLab` in float32, for images of `size` (height, width).

    Raises:
        UserError: If `network` cannot be exported, or the graph's logits differ from torch's.
    """

    def __init__(self, network: nn.Module, size: tuple[int, int]) -> None:
        with isolate_export():
            network = copy.deepcopy(network)
            images = 255 * torch.rand(2, 3, *size, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
            graph, expected = export_with_torchscript(network, images[:1]), network(images)
        self._sessions = SessionCache(graph.SerializeToString(), "the exported segmenter")
        if not (self(images) - expected).norm() <= _TOLERANCE * expected.norm():
            raise UserError(f"the exported segmenter differs from PyTorch by over {_TOLERANCE}")

    def __call__(self, images: Tensor) -> Tensor:
        """Return the logits (B, C, H/4, W/4) of images (B, 3, H, W), using as many threads as torch does."""
        session = self._sessions.get_session(torch.get_num_threads())
        chunks = (np.ascontiguousarray(chunk) for chunk in map(Tensor.numpy, images.split(_CHUNK_SIZE)))
        return torch.from_numpy(np.concatenate([session.run(None, {INPUT_NAME: chunk})[0] for chunk in chunks]))
