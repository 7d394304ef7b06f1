"""From the names and paths in a config to data sets."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from ..config import Config
from ..data.images import SUFFIXES
from ..data.reader import read_dataset
from ..data.records import SPLIT_NAMES, Splits
from ..data.splits import combine_splits, hold_out_identities
from ..errors import UserError, make_unknown_name_error
from .datasets import get_registered_datasets, is_video_dataset, load_registered_dataset

# The small benchmarks have ten splits. torchreid gives some two ids for each, one for either camera as the query.
_SPLIT_COUNT = 10
_IDS_PER_SPLIT = {"viper": 2, "cuhk01": 2, "grid": 1, "prid": 1, "ilids": 1, "ilidsvid": 1, "prid2011": 1}


@dataclass(frozen=True)
class SourceSettings:
    """The config keys that determine how a data set is found and split."""

    root: Path
    split_id: int
    validation_count: int
    path_pattern: str
    masks: str
    combine_all: bool
    training_names: list[str]
    dataset_options: dict[str, bool]  # for the constructors of torchreid's data sets

    @classmethod
    def from_config(cls, config: Config) -> Self:
        data = config.data
        options = {
            "cuhk03_labeled": config.cuhk03.labeled_images,
            "cuhk03_classic_split": config.cuhk03.classic_split,
            "market1501_500k": config.market1501.use_500k_distractors,
        }
        root = Path(data.root).expanduser()
        return cls(
            root, data.split_id, data.validation, data.path_pattern, data.masks, data.combineall, data.sources, options
        )


def load_source(name: str, settings: SourceSettings, *, tracklets: bool = False) -> Splits:
    """Load a data set that torchreid knows, or a directory or CSV list relative to the working directory or root."""
    if name in get_registered_datasets() or is_video_dataset(name):
        options = {"split_id": settings.split_id, "combineall": settings.combine_all, **settings.dataset_options}
        splits = load_registered_dataset(name, settings.root, tracklets=tracklets, **options)
    elif path := find_dataset_path(name, settings.root):
        splits = read_dataset(path, settings.split_id, settings.path_pattern, [settings.masks])
        splits = replace(splits, train=combine_splits(splits)) if settings.combine_all else splits
    elif os.sep in name or "." in name:
        raise UserError(f"{name} does not exist")
    else:
        raise make_unknown_name_error("data set", name, get_registered_datasets())
    if settings.combine_all and name in settings.training_names:
        splits.notes.append("Leak: data.combineall adds the test identities to the training split.")
    if count := settings.validation_count:
        return hold_out_identities(f"{splits.name}-validation", splits.train, settings.split_id, count)
    return splits


def find_dataset_path(name: str, root: Path) -> Path | None:
    return next((path for path in (Path(name).expanduser(), root / name) if path.exists()), None)


def load_targets(config: Config, *, tracklets: bool = False) -> list[Splits]:
    """Load the data sets to evaluate on. With `tracklets`, they may be video data sets."""
    settings = SourceSettings.from_config(config)
    return [load_source(name, settings, tracklets=tracklets) for name in config.data.targets or config.data.sources]


def load_other_splits(splits: Splits, config: Config) -> list[Splits]:
    """Return the other splits of a small benchmark whose first one is `splits`, or none for any other data set."""
    name, settings = splits.name, SourceSettings.from_config(config)
    is_chosen = config.is_set_by_user("data.split_id") or settings.split_id or settings.combine_all
    if is_chosen or splits.layout or name not in _IDS_PER_SPLIT:
        return []
    return [
        replace(
            load_registered_dataset(name, settings.root, tracklets=True, split_id=split_id, mode="query"),
            split_index=split_id // _IDS_PER_SPLIT[name],
        )
        for split_id in range(1, _SPLIT_COUNT * _IDS_PER_SPLIT[name])
    ]


def is_dataset_path(root: Path, max_depth: int = 2) -> bool:
    """Return True if `root` is a list or has images within `max_depth` levels, and holds no torchreid data set."""
    if not root.is_dir():
        return root.is_file()
    names = {child.name for child in root.iterdir()}
    if any(str(getattr(dataset, "dataset_dir", "")) in names for dataset in get_registered_datasets().values()):
        return False
    if "list_query.txt" in names or any(name.lower() in SPLIT_NAMES for name in names):
        return True
    patterns = ("/".join("*" * depth) for depth in range(1, max_depth + 1))
    return any(path.suffix.lower() in SUFFIXES for pattern in patterns for path in root.glob(pattern))
