"""Embedding and training a network on images that are decoded once."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ...embedding.pipeline import EmbeddingPipeline
from ...embedding.trained_model import TrainedModel, get_input_adapter
from ...masks.decoded_dataset import decode_dataset
from ...utils.device import BatchSplitter, get_max_batch_pixels, seed_generators
from ...utils.distributed import RankGroup, gather_results, get_rank, get_world_size
from ...utils.inference import InferenceModel
from ...utils.progress import track_progress
from ...utils.serialization import is_classifier
from ..augmentation import Augmentation
from ..memory_format import select_memory_format
from ..muon import Muon
from ..optimizer import build_optimizer, enable_fused_kernel
from ..parallel import parallelize
from ..sampler import Indices
from ..step import TrainingStep
from .proxies import IMAGES_PER_CLUSTER, Proxies, ProxyLoss

_BATCH_SIZE = 64
_TRANSFORMS = "random_flip", "pad_crop", "random_erase"
_WEIGHT_DECAY, _WARMUP_SHARE, _DECAY_SHARE = 0.05, 0.1, 0.7
# The peak rate of a network with this many parameters, as OSNet x0.25 has. It falls with their fourth root.
_LEARNING_RATE, _REFERENCE_PARAMETER_COUNT = 2e-3, 200_000
_TRANSFORMER_RATE_FACTOR = 0.24


class _FeatureNetwork(nn.Module):
    """Returns the features that the network gives at inference, while its layers are in training mode."""

    def __init__(self, model: TrainedModel) -> None:
        super().__init__()
        self.pipeline = EmbeddingPipeline(replace(model, flip=False))

    def forward(self, images: Tensor) -> Tensor:
        self.pipeline.network.training = False  # by torchreid's contract, this flag alone selects the output
        return self.pipeline(images)


def _create_optimizer(network: nn.Module) -> torch.optim.Optimizer:
    """Return Muon, or AdamW for a TL-TransNet, where orthogonalizing can cost more than the rest of a step."""
    parameter_count = sum(p.numel() for name, p in network.named_parameters() if not is_classifier(name))
    rate = _LEARNING_RATE * min(1, _REFERENCE_PARAMETER_COUNT / parameter_count) ** 0.25
    if get_input_adapter(network):
        return build_optimizer(network, "adamw", lr=_TRANSFORMER_RATE_FACTOR * rate, weight_decay=_WEIGHT_DECAY)
    return Muon(network.parameters(), rate, _WEIGHT_DECAY)


class AdaptationTrainer:
    """Holds the network of `model`, which it changes, with its optimizer and the images."""

    def __init__(self, model: TrainedModel, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype, self._size = device, dtype, model.preprocessing.size
        self.network, self._module = model.network, _FeatureNetwork(model).to(device)
        self._memory_format = select_memory_format(self.network, self._size)
        self.network.to(memory_format=self._memory_format)  # type: ignore[call-overload]
        self.optimizer = _create_optimizer(self.network)
        self._peak_rate = self.optimizer.param_groups[0]["lr"]
        enable_fused_kernel(self.optimizer)
        group_size = math.lcm(IMAGES_PER_CLUSTER, get_world_size())
        self.batch_size = math.ceil(_BATCH_SIZE / group_size) * group_size
        self._step = TrainingStep(self._module, None, self.optimizer, 0, device, dtype)  # type: ignore[arg-type]
        self._splitter = BatchSplitter()

    def decode_images(self, paths: Sequence[Path]) -> None:
        def decode_on_this_rank() -> None:
            self._pixels = decode_dataset(paths, self._size, enlarge=False)

        gather_results(decode_on_this_rank)

    def _load_images(self, rows: Indices) -> Tensor:
        return torch.from_numpy(self._pixels[rows]).to(self.device, non_blocking=True)

    def create_embedding_function(self) -> Callable[[Indices], Tensor]:
        """Return a function from image indices to unit features (n, D), with a copy of the current weights."""
        resize, ranks = Augmentation([], self._size), RankGroup(get_rank(), get_world_size())
        network = InferenceModel(self._module.pipeline, resize(self._load_images(np.arange(1))), self.dtype)
        batch_size = max(1, get_max_batch_pixels(self.device, self.dtype) // math.prod(self._size))

        def embed_rows(rows: Indices) -> Tensor:
            shard = np.array_split(rows, ranks.size)[ranks.rank]
            batches = [shard[start : start + batch_size] for start in range(0, len(shard), batch_size)]
            features = [
                self._splitter(lambda images: network(resize(images)), self._load_images(batch))
                for batch in track_progress(batches, "embedding")
            ]
            return ranks.concatenate(torch.cat(features))

        return embed_rows

    def train_round(
        self,
        proxies: Proxies,
        features: Tensor,
        step_count: int,
        seed: Sequence[int],
        get_progress: Callable[[int], float],
    ) -> tuple[int, float]:
        """Train on `proxies`, and return the number of steps taken and their mean loss.

        Args:
            features: The current unit features of all images.
            get_progress: Maps a step of this round to the share of the schedule before it. At 1, the round ends.
        """
        augment, losses = Augmentation(_TRANSFORMS, self._size), []
        self._step.criterion = ProxyLoss(proxies, features)
        batches = proxies.sample_batches(step_count, self.batch_size, np.random.default_rng(seed))
        seed_generators(int(np.random.SeedSequence([*seed, get_rank()]).generate_state(1)[0]))
        with parallelize(self._module.train(), self.device, self.dtype, uses_all_parameters=False) as self._step.model:
            for step, batch in enumerate(track_progress(batches, "training")):
                if (progress := get_progress(step)) >= 1:
                    break
                rate_factor = min(1, 0.05 + progress / _WARMUP_SHARE, (1 - progress) / _DECAY_SHARE)
                for group in self.optimizer.param_groups:
                    group["lr"] = self._peak_rate * rate_factor
                images = augment(self._load_images(np.split(proxies.rows[batch], get_world_size())[get_rank()]))
                labels = torch.from_numpy(proxies.labels[batch]).to(self.device, non_blocking=True)
                losses.append(self._step(images.contiguous(memory_format=self._memory_format), labels)["loss"])
        return len(losses), float(torch.stack(losses).mean()) if losses else 0.0
