"""timm's Swin Transformer (eq. 1-6). No other file imports timm."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import timm
import torch
from timm.layers import DropPath
from timm.models.swin_transformer import WindowAttention, checkpoint_filter_fn
from torch import Tensor, nn

from ..errors import UserError, get_first_line
from ..utils.files import PathLike
from ..utils.serialization import StateDict, get_state_dict, load_state_strictly, read_checkpoint


@dataclass(frozen=True)
class Architecture:
    swin: str
    size: tuple[int, int] = (224, 224)
    window: int = 7
    last_stride: int = 2  # 1 keeps the third stage's resolution in the last stage
    pools_foreground: bool = False
    embedding_width: int = 2048


ARCHITECTURES = {
    "tl_transnet": Architecture("base"),
    "tl_transnet_small": Architecture("small"),
    "tl_transnet_tiny": Architecture("tiny"),
    "tl_transnet_lite": Architecture("tiny", (128, 64), window=8),
    "tl_transnet_lite_tall": Architecture("tiny", (192, 96), window=6),
    "tl_transnet_fg": Architecture("base", (256, 128), 8, last_stride=1, pools_foreground=True, embedding_width=1024),
    "tl_transnet_lite_fg": Architecture("tiny", (128, 64), 8, pools_foreground=True, embedding_width=1024),
    "tl_transnet_lite_tall_fg": Architecture("tiny", (192, 96), 6, pools_foreground=True, embedding_width=1024),
    "tl_transnet_tiny_fg": Architecture("tiny", (256, 128), 8, pools_foreground=True, embedding_width=1024),
}


@contextmanager
def _suppress_resize_warnings() -> Iterator[None]:
    """Suppress the indexing warning that timm raises when it resizes the position biases to another window."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"timm\.layers\.interpolate")
        yield


def build_swin(architecture: Architecture, pretrained: bool) -> Any:
    """Build a Swin for any input size, optionally `pretrained` on ImageNet-22k and then 1k."""
    name = f"swin_{architecture.swin}_patch4_window7_224.ms_in22k_ft_in1k"
    # timm fits each stage's windows to `img_size`. With a stride of 1, the last stage's are those of a doubled size.
    size = tuple(side * 2 // architecture.last_stride for side in architecture.size)
    geometry: dict[str, Any] = {"img_size": size, "window_size": architecture.window, "strict_img_size": False}
    try:
        with _suppress_resize_warnings():
            swin = timm.create_model(name, pretrained=pretrained, num_classes=0, drop_path_rate=0.0, **geometry)
    except Exception as error:  # the hub client raises the errors of whichever HTTP library it uses
        if not pretrained:
            raise
        raise UserError(
            f"cannot get the pretrained backbone timm/{name} ({get_first_line(error)}); "
            "set model.backbone_weights to a local Swin file"
        ) from error
    if architecture.last_stride == 1:
        with _suppress_resize_warnings():
            _remove_last_stride(swin, architecture)
    return swin


def _remove_last_stride(swin: Any, architecture: Architecture) -> None:
    for stage, stride in zip(swin.layers, (4, 8, 16), strict=False):
        for block in stage.blocks:
            block.set_input_size(tuple(side // stride for side in architecture.size), (architecture.window,) * 2)
    swin.layers[3].downsample.register_forward_pre_hook(_overlap_patches)


def _overlap_patches(patch_merging: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """Repeat the rows and columns of maps (B, h, w, C) as 0 1 1 2 2 3 ..., so that 2 x 2 merging has a stride of 1."""
    (maps,) = inputs
    for dimension in (1, 2):
        length = maps.shape[dimension]
        following = torch.cat([maps.narrow(dimension, 1, length - 1), maps.narrow(dimension, length - 1, 1)], dimension)
        maps = torch.stack([maps, following], dimension + 1).flatten(dimension, dimension + 1)
    return maps


def compute_last_stages(swin: Any, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the outputs (B, h, w, C) of the third and the last stage."""
    maps = swin.patch_embed(inputs)
    for stage in list(swin.layers)[:3]:
        maps = stage(maps)
    return maps, swin.norm(swin.layers[3](maps))


def set_drop_path(swin: Any, rate: float) -> None:
    """Drop each residual branch with a probability that rises linearly from 0 in the first block to `rate`."""
    blocks = [block for stage in swin.layers for block in stage.blocks]
    for index, block in enumerate(blocks):
        block.drop_path1, block.drop_path2 = (DropPath(rate * index / (len(blocks) - 1)) for _ in range(2))


def list_window_attentions(network: nn.Module) -> dict[str, Any]:
    """Return the attention modules of `network` by their qualified names."""
    return {name: module for name, module in network.named_modules() if isinstance(module, WindowAttention)}


def use_fused_attention(swin: Any, fused: bool) -> None:
    for attention in list_window_attentions(swin).values():
        attention.fused_attn = fused


def load_swin(swin: Any, path: PathLike) -> None:
    """Load an ImageNet Swin saved by timm, by Microsoft's original code or by Hugging Face transformers."""
    checkpoint = read_checkpoint(path)
    state = get_state_dict(checkpoint.get("model", checkpoint))
    if any(key.startswith("swin.") for key in state):
        state = _convert_transformers_state(state)
    try:
        with _suppress_resize_warnings():
            state = checkpoint_filter_fn(state, swin)
    except (AttributeError, AssertionError, RuntimeError, ValueError) as error:
        raise UserError(f"{path} is a Swin of another size than this model's ({get_first_line(error)})") from error
    load_state_strictly(swin, {key: value for key, value in state.items() if not key.startswith("head.")}, path)


_TRANSFORMERS_NAMES = {
    r"^swin\.(encoder\.)?": "",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^embeddings": "patch_embed",
    r"^layernorm\.": "norm.",
    r"^classifier": "head",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"attention\.self": "attn",
    r"attention\.output\.dense": "attn.proj",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
}


def _convert_transformers_state(state: StateDict) -> StateDict:
    """Convert to the original implementation's keys, concatenating the query, key and value projections."""
    for pattern, name in _TRANSFORMERS_NAMES.items():
        state = {re.sub(pattern, name, key): value for key, value in state.items()}
    for key in [key for key in state if ".query." in key]:
        parts = [state.pop(key.replace("query", part)) for part in ("query", "key", "value")]
        state[key.replace("query", "qkv")] = torch.cat(parts)
    return state
