"""mmsegmentation's DeepLabV3+. No other file imports mmseg."""

import hashlib
import json
import math
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UserError, check_opencv, get_first_line, require_extra

with require_extra("masks", "DeepLabV3+"), warnings.catch_warnings():
    warnings.simplefilter("ignore")  # about optional operators and old torch interfaces that we do not use
    check_opencv()
    import mmseg
    import mmseg.models
    from mmengine import Config, ConfigDict, DefaultScope
    from mmengine.model import revert_sync_batchnorm
    from mmseg.registry import MODELS


class DeepLab(nn.Module):
    """Images (B, 3, H, W), RGB in 0..255 -> class logits (B, C, H/4, W/4)."""

    mean: Tensor
    std: Tensor

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        self.config_digest = _hash_settings(settings)
        settings = {**_replace_sync_norms(settings), "pretrained": None}  # or it would download an ImageNet backbone
        with DefaultScope.overwrite_default_scope("mmseg"), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about settings of the training losses
            self.segmentor = revert_sync_batchnorm(MODELS.build(ConfigDict(settings)))
        # mmseg reads images as BGR, and converts them only if the config says so.
        preprocessor = settings.get("data_preprocessor") or {}
        self.takes_rgb = bool(preprocessor.get("bgr_to_rgb") or preprocessor.get("rgb_to_bgr"))
        for name, neutral in (("mean", 0.0), ("std", 1.0)):
            self.register_buffer(name, torch.tensor(preprocessor.get(name) or [neutral]).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        images = images if self.takes_rgb else images.flip(1)
        # Broadcast from a whole row, because the CPU does not vectorize over the 3 values of a channels-last pixel.
        mean, std = (
            torch.zeros_like(images[:1, :, :1], dtype=values.dtype).add_(values) for values in (self.mean, self.std)
        )
        logits, head = self.segmentor((images - mean).div_(std), mode="tensor"), self.segmentor.decode_head
        if head.out_channels > 1:
            return logits
        # A single output stands for class 1, where its sigmoid is above the head's threshold.
        return torch.cat([torch.full_like(logits, math.log(head.threshold / (1 - head.threshold))), logits], dim=1)


def _hash_settings(settings: dict[str, Any]) -> str:
    """Return a digest of resolved model settings, which covers inherited files and ignores comments and key order."""
    text = json.dumps(settings, sort_keys=True, default=lambda value: getattr(value, "__qualname__", str(value)))
    return hashlib.sha256(text.encode()).hexdigest()


def _replace_sync_norms(settings: Any) -> Any:
    """Replace SyncBN by BN. mmengine's own conversion gives a private class that cannot be folded into convolutions."""
    if type(settings) in (list, tuple):
        return type(settings)(map(_replace_sync_norms, settings))
    if not isinstance(settings, dict):
        return settings
    replaced = {key: _replace_sync_norms(value) for key, value in settings.items()}
    return replaced | {"type": "BN"} if replaced.get("type") == "SyncBN" else replaced


def get_shipped_config_path(name: str) -> Path:
    return Path(mmseg.__file__).parent / ".mim" / "configs" / "deeplabv3plus" / name


def build_from_config(path: Path) -> DeepLab:
    if not path.is_file():
        raise UserError(f"no mmsegmentation config at {path}")
    try:
        config = Config.fromfile(path).to_dict()
        return DeepLab({"data_preprocessor": config.get("data_preprocessor"), **config["model"]})
    except Exception as error:  # a config is a program, and can fail in any way
        raise UserError(f"{path} does not describe an mmsegmentation model: {get_first_line(error)}") from error


# Two classes, on a ResNet-18 of a quarter of the usual width with an output stride of 16.
COMPACT = {
    "type": "EncoderDecoder",
    "test_cfg": {"mode": "whole"},
    "data_preprocessor": {"type": "SegDataPreProcessor", "mean": [115.0] * 3, "std": [58.0] * 3, "bgr_to_rgb": True},
    "backbone": {
        "type": "ResNetV1c",
        "depth": 18,
        "stem_channels": 32,
        "base_channels": 16,
        "strides": (1, 2, 2, 1),
        "dilations": (1, 1, 1, 2),
        "contract_dilation": True,
        "norm_cfg": {"type": "BN"},
    },
    "decode_head": {
        "type": "DepthwiseSeparableASPPHead",
        "in_channels": 128,
        "in_index": 3,
        "channels": 48,
        "dilations": (1, 2, 3),
        "c1_in_channels": 16,
        "c1_channels": 16,
        "dropout_ratio": 0,
        "num_classes": 2,
        "norm_cfg": {"type": "BN"},
    },
}


def build_compact_model() -> DeepLab:
    return DeepLab(COMPACT)
