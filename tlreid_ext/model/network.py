"""TL-TransNet, under torchreid's model contract."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import make_unknown_name_error
from .backbone import ARCHITECTURES, build_swin, compute_last_stages, use_fused_attention
from .losses import LOSSES
from .pooling import ForegroundPooling
from .preprocessing import InputAdapter


class TLTransNet(nn.Module):
    """Swin, pooling, a linear layer with batch norm, and a bias-free classifier behind dropout.

    Every parameter is inside `backbone`, `neck` or `classifier`, the names that `staged_lr` and `fixbase` select, or
    inside `pooling` in an architecture that pools the foreground.
    """

    def __init__(
        self, name: str, num_classes: int, loss: str = "softmax", pretrained: bool = True, use_gpu: bool = True
    ) -> None:
        super().__init__()
        if loss not in ("softmax", "triplet", *LOSSES):
            raise make_unknown_name_error("loss", loss, ("softmax", "triplet", *LOSSES))
        architecture = ARCHITECTURES[name]
        self.name, self.loss, self.feature_dim = name, loss, architecture.embedding_width
        self.cosine_logits = False  # for an instance loss with a class margin
        self.input = InputAdapter(architecture.size)
        self.backbone = build_swin(architecture, pretrained)
        last_width = self.backbone.num_features
        self.pooling = ForegroundPooling(last_width // 2) if architecture.pools_foreground else None
        projection = nn.Linear(last_width * 3 // 2 if self.pooling else last_width, self.feature_dim, bias=False)
        self.neck = nn.Sequential(projection, nn.BatchNorm1d(self.feature_dim))
        self.dropout = nn.Dropout(0.5)
        self.classifier = nn.Linear(self.feature_dim, num_classes, bias=False)
        nn.init.kaiming_normal_(projection.weight, mode="fan_out")
        nn.init.normal_(self.classifier.weight, std=0.001)

    @property
    def was_trained(self) -> bool:
        """Whether the neck has processed a training batch."""
        return bool(self.neck.get_buffer("1.num_batches_tracked"))

    def freeze_stages(self, count: int) -> None:
        """Stop the gradient of the patch embedding and the first `count` of the four stages."""
        for module in [self.backbone.patch_embed, *self.backbone.layers[:count]] if count else []:
            module.requires_grad_(False)

    def _compute_cosine_logits(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            return F.normalize(features) @ F.normalize(self.classifier.weight).T

    def _compute_last_stages(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        # The CPU's fused kernel has no gradient for the position bias, and its fallback is slower than timm's own.
        use_fused_attention(self.backbone, inputs.is_cuda or not torch.is_grad_enabled())
        return compute_last_stages(self.backbone, self.input(inputs))

    def featuremaps(self, inputs: Tensor) -> Tensor:
        """Return the last stage's feature maps (B, C, h, w) of images (B, 3, H, W)."""
        return self._compute_last_stages(inputs)[1].permute(0, 3, 1, 2)

    def forward(
        self, inputs: Tensor, return_featuremaps: bool = False, return_foreground: bool = False
    ) -> Tensor | tuple[Any, Any]:
        """Return the features (B, D) or the feature maps (B, C, h, w) of images (B, 3, H, W).

        In training: logits (B, identities) for the softmax loss, and (logits, features) for any other. With
        `return_foreground`, that output is paired with the foreground logits (B, 1, H / 16, W / 16).
        """
        if self.training:
            self.input.record_training_size((inputs.shape[2], inputs.shape[3]))
        if return_featuremaps:
            return self.featuremaps(inputs).contiguous()
        third_stage, last_stage = self._compute_last_stages(inputs)
        dtype = self.classifier.weight.dtype
        # Batch norm subtracts a large mean, which would amplify low-precision rounding errors.
        with torch.autocast(inputs.device.type, enabled=False):
            if self.pooling is None:
                pooled, foreground = last_stage.to(dtype).permute(0, 3, 1, 2).mean((2, 3)), None
            else:
                pooled, foreground = self.pooling(third_stage.to(dtype), last_stage.to(dtype))
            outputs = features = self.neck(pooled)
        if self.training:
            classify = self._compute_cosine_logits if self.cosine_logits else self.classifier
            logits = classify(self.dropout(features))
            outputs = logits if self.loss == "softmax" else (logits, features)
        return (outputs, foreground) if return_foreground else outputs
