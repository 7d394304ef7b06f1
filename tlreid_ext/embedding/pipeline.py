"""The computation from resized images to features, which torch runs and which is exported to ONNX."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..model.preprocessing import Normalize
from .trained_model import TrainedModel, get_input_adapter


class EmbeddingPipeline(nn.Module):
    """Images (B, 3, H, W) of the model's size, RGB in [0, 1] -> features (B, D) of unit length."""

    def __init__(self, model: TrainedModel) -> None:
        super().__init__()
        # TL-TransNet's input adapter converts from the `fed` normalization to that of its training.
        adapter = get_input_adapter(model.network)
        self.normalize = Normalize(adapter.fed if adapter else model.preprocessing)
        self.network, self.flip = model.network, model.flip

    def forward(self, images: Tensor) -> Tensor:
        inputs = self.normalize(images)
        features = self.network(torch.cat([inputs, inputs.flip(3)]) if self.flip else inputs).float()
        if self.flip:
            features = features.reshape(2, -1, features.shape[1]).sum(0)
        return F.normalize(features, dim=1)
