"""The input pipeline of training: decode once, gather on other threads, augment on the device."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import UserError
from ..masks.decoded_dataset import decode_dataset
from ..masks.store import MaskStore
from ..model.preprocessing import Normalize
from ..utils.device import seed_generators
from ..utils.distributed import gather_results, get_rank, get_world_size
from ..utils.progress import prefetch_map
from .augmentation import Augmentation
from .data import TrainingData
from .options import TrainingOptions
from .sampler import Indices


class BatchLoader:
    """Provides the augmented batches of any epoch, as a function of `seed` alone."""

    def __init__(
        self, data: TrainingData, options: TrainingOptions, seed: int, device: torch.device, yields_masks: bool = False
    ) -> None:
        shares = options.remove_background, options.swap_background
        if sum(shares) > (1 if options.masks else 0):
            raise UserError("remove_background and swap_background require masks, and their sum must be at most 1")
        self.data, self.masks, self.seed, self.device = data, options.masks, seed, device
        self.yields_masks, self.memory_format = yields_masks, torch.contiguous_format
        self.augment = Augmentation(data.transforms, data.preprocessing.size, *shares)
        self.normalize = Normalize(data.preprocessing).to(device)

    def decode_images(self) -> None:
        """Decode the training set. Images smaller than the input size are stored as they are."""

        def decode_on_this_rank() -> None:
            needs_masks = self.augment.needs_masks or self.yields_masks
            masks = MaskStore.locate(self.masks, self.data.paths) if needs_masks else None
            if masks:
                masks.check(self.data.paths)
            self._pixels = decode_dataset(self.data.paths, self.data.preprocessing.size, masks, enlarge=False)

        gather_results(decode_on_this_rank)

    def iterate_epoch(self, epoch: int, first_step: int) -> Iterator[tuple[Tensor, ...]]:
        """Yield this rank's shard of the images (b, 3, H, W), and the labels (B,) of the whole batch.

        With `yields_masks`, the shard's masks (b, 1, H, W) follow.

        torch is seeded for each step, which covers dropout too, so the result does not depend on `first_step`.
        """
        batches = self.data.sample_batches(self.seed, epoch)[first_step:]
        for step, batch in enumerate(prefetch_map(self._gather_batch, batches), first_step):
            seed_generators(int(np.random.SeedSequence([self.seed, epoch, step, get_rank()]).generate_state(1)[0]))
            images, labels = (tensor.to(self.device, non_blocking=True) for tensor in batch)
            images = self.augment(images)
            inputs = self.normalize(images[:, :3]).contiguous(memory_format=self.memory_format)
            yield inputs, labels, *([images[:, 3:]] if self.yields_masks else [])

    def _gather_batch(self, indices: Indices) -> list[Tensor]:
        arrays = self._pixels[np.split(indices, get_world_size())[get_rank()]], self.data.labels[indices]
        tensors = [torch.from_numpy(array) for array in arrays]
        if self.device.type != "cuda":
            return tensors
        if self.device.index:  # a new thread starts on GPU 0, where pinning would create a context
            torch.cuda.set_device(self.device)
        return [tensor.pin_memory() for tensor in tensors]

    def get_recipe(self) -> dict[str, Any]:
        """Return the settings that a resumed run must share, in the form that checkpoints store."""
        data, preprocessing = self.data, self.data.preprocessing
        return {
            "training set": data.compute_digest(),
            "batching": [data.batch_size, data.num_instances, data.by_identity, self.seed],
            "input size or normalisation": (
                f"Preprocessing(size={preprocessing.size}, mean={preprocessing.mean}, std={preprocessing.std})"
            ),
            "augmentation": [sorted(data.transforms), self.augment.remove_share, self.augment.swap_share],
        }
