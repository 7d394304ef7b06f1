"""The training set, the evaluation targets and the batching settings."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from ..data.near_duplicates import group_near_duplicates
from ..data.records import Splits
from ..errors import UserError
from ..evaluation.settings import EvaluationSettings
from ..model.preprocessing import Preprocessing
from ..torchreid_adapter.datasets import check_default_getitem, convert_to_records
from ..torchreid_adapter.transforms import get_augmentation_names, get_preprocessing
from ..utils.distributed import get_world_size, run_on_rank_zero
from ..utils.log import logger
from .sampler import Indices, sample_identity_batches, sample_shuffled_batches

_SAMPLERS = ("RandomSampler", "RandomIdentitySampler")


@dataclass
class TrainingData:
    sources: list[Splits]
    targets: list[Splits]
    preprocessing: Preprocessing
    transforms: Sequence[str]
    batch_size: int
    num_instances: int = 4
    by_identity: bool = False
    paths: list[Path] = field(init=False)
    labels: Indices = field(init=False)  # from 0

    train_loader = test_loader = None  # torchreid's Engine reads these

    def __post_init__(self) -> None:
        self.paths = [record.path for source in self.sources for record in source.train]
        # Shorter names first, so that torchreid's own numbering is kept.
        identities = [
            (index, len(record.identity), record.identity)
            for index, source in enumerate(self.sources)
            for record in source.train
        ]
        label_by_identity = {identity: label for label, identity in enumerate(sorted(set(identities)))}
        self.labels = np.array([label_by_identity[identity] for identity in identities], np.int64)
        self.num_train_pids = len(label_by_identity)

    @classmethod
    def from_manager(cls, manager: Any) -> Self:
        if getattr(manager, "data_type", None) != "image":
            raise UserError("TwoFoldEngine requires an ImageDataManager")
        loader, normalization = manager.train_loader, get_preprocessing(manager.transform_te)
        test_sets = manager.test_dataset.items()
        for data_loader in [loader, *(pair[split] for pair in manager.test_loader.values() for split in pair)]:
            check_default_getitem(data_loader.dataset)
        if getattr(loader.dataset, "k_tfm", 1) != 1 or getattr(manager, "train_loader_t", None):
            raise UserError("data.k_tfm and data.load_train_targets require a stock engine")
        return cls(
            [Splits("+".join(manager.sources), convert_to_records(loader.dataset.train, "train "), [], [])],
            [
                Splits(name, [], convert_to_records(test["query"]), convert_to_records(test["gallery"]))
                for name, test in test_sets
            ],
            Preprocessing((manager.height, manager.width), normalization.mean, normalization.std),
            get_augmentation_names(loader.dataset.transform),
            loader.batch_size,
            getattr(loader.sampler, "num_instances", 4),
            is_identity_sampler(type(loader.sampler).__name__),
        )

    @property
    def steps_per_epoch(self) -> int:
        return len(self.paths) // self.batch_size

    def sample_batches(self, seed: int, epoch: int) -> Indices:
        rng = np.random.default_rng([seed, epoch])
        if self.by_identity:
            return sample_identity_batches(self.labels, self.batch_size, self.num_instances, rng)
        return sample_shuffled_batches(self.labels, self.batch_size, rng)

    def compute_digest(self) -> str:
        """Return a digest of the file names and labels, which does not depend on the root directory."""
        names = "\n".join(path.name for path in self.paths).encode(errors="surrogateescape")
        return hashlib.sha256(names + self.labels.tobytes()).hexdigest()[:16]

    def check_batching(self, needs_pairs: bool) -> None:
        """Raise `UserError` if the batches are unusable for the model or the loss."""
        if self.num_train_pids < 2:
            raise UserError(
                f"training requires at least 2 identities, and the training split has {self.num_train_pids}"
            )
        if self.steps_per_epoch == 0:
            raise UserError(
                f"train.batch_size {self.batch_size} is larger than the {len(self.paths)} training images; lower it"
            )
        if self.batch_size < 2:
            raise UserError("train.batch_size must be at least 2, for batch normalization")
        if self.batch_size % get_world_size():
            raise UserError(
                f"train.batch_size {self.batch_size} must be a multiple of the {get_world_size()} processes"
            )
        if self.by_identity and self.batch_size % self.num_instances:
            raise UserError(
                f"train.batch_size {self.batch_size} must be a multiple of sampler.num_instances {self.num_instances}"
            )
        if needs_pairs and not 2 <= self.num_instances <= self.batch_size // 2:
            raise UserError(
                f"the loss requires 2 identities in a batch and 2 images of each, but train.batch_size is "
                f"{self.batch_size} and sampler.num_instances is {self.num_instances}"
            )
        if needs_pairs and np.bincount(self.labels).max() < 2:
            raise UserError(f"the loss requires positive pairs, but all {self.num_train_pids} identities have 1 image")

    def check_targets(self, settings: EvaluationSettings) -> None:
        """Raise `UserError` if a target cannot be scored. Otherwise log its splits, unscorable queries and leaks."""
        for target in self.targets:
            settings.open_masks(target)
            # Equal names in different data sets are different people.
            training_records = [
                record if source is target else record._replace(identity=f"source {index}: {record.identity}")
                for index, source in enumerate(self.sources)
                for record in source.train
            ]
            splits = replace(target, train=training_records)
            warnings, leaks = splits.check_scorable(), run_on_rank_zero(splits.find_leaks)
            if not splits.has_cameras:
                run_on_rank_zero(partial(group_near_duplicates, splits))  # raises if no query keeps a match
            target.notes += [leak for leak in leaks if leak not in target.notes]
            logger.info("\n".join([splits.format_summary(), *warnings, *target.notes]))


def is_identity_sampler(sampler: str) -> bool:
    if sampler not in _SAMPLERS:
        raise UserError(f"the sampler must be {' or '.join(_SAMPLERS)}, got {sampler}; others require a stock engine")
    return sampler == "RandomIdentitySampler"
