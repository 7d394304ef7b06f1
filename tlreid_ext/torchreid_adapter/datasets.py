"""torchreid's data sets as our records."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from ..data.records import Record, Splits
from ..errors import UserError
from .imports import import_torchreid_module, torchreid
from .patches import register

_datasets = import_torchreid_module("data.datasets")


def get_registered_datasets() -> dict[str, Any]:
    """Return torchreid's image data set classes by name."""
    return vars(_datasets)["__image_datasets"]


def load_registered_dataset(name: str, root: Path, *, tracklets: bool = False, **options: Any) -> Splits:
    """Load one of torchreid's image data sets or, with `tracklets`, the frames of one of its video data sets."""
    register()
    options = {"root": str(root), "mode": "train", "verbose": False, **options}
    if tracklets and is_video_dataset(name):
        dataset = _datasets.init_video_dataset(name, transform=[], **options)  # required, and never applied
        train = _convert_tracklets(dataset.train, "train", "train ")
        return Splits(
            name, train, _convert_tracklets(dataset.query, "query"), _convert_tracklets(dataset.gallery, "gallery")
        )
    dataset = _datasets.init_image_dataset(name, **options)
    check_default_getitem(dataset)
    # torchreid renumbers the training identities, so an equal number in a test split is another person.
    train = convert_to_records(dataset.train, "train ")
    return Splits(name, train, convert_to_records(dataset.query), convert_to_records(dataset.gallery))


def convert_to_records(items: Sequence[Sequence[Any]], prefix: str = "") -> list[Record]:
    return [Record(Path(path), f"{prefix}{identity}", str(camera)) for path, identity, camera, *_ in items]


def _convert_tracklets(items: Sequence[Sequence[Any]], split: str, prefix: str = "") -> list[Record]:
    return [
        Record(Path(path), f"{prefix}{identity}", str(camera), f"{split} {track}", frame)
        for track, (paths, identity, camera, *_) in enumerate(items)
        for frame, path in enumerate(sorted(paths))
    ]


def check_default_getitem(dataset: Any) -> None:
    """Raise `UserError` if `dataset` changes how images are read, which reading its files directly would skip."""
    stock_class = torchreid.data.ImageDataset
    for method in ("__getitem__", "_transform_image"):
        if getattr(type(dataset), method, None) is not getattr(stock_class, method, None):
            raise UserError(
                f"{type(dataset).__name__} overrides {method}, which TwoFoldEngine and tlreid's commands would skip "
                "because they read the files directly; use a stock engine, or call engine.forward_backward(batch) in "
                "your own loop"
            )


def is_video_dataset(name: str) -> bool:
    return name in vars(_datasets)["__video_datasets"] and not Path(name).exists()


def is_builtin_dataset(name: str) -> bool:
    return name in get_registered_datasets() and get_registered_datasets()[name].__module__.startswith("torchreid.")


class SplitsDataset(torchreid.data.ImageDataset):
    """`Splits` as a torchreid data set, with numbered identities and cameras."""

    def __init__(self, splits: Splits, **options: Any) -> None:
        cameras = {name: index for index, name in enumerate(sorted({r.camera for r in splits.train + splits.test}))}

        def number_records(records: list[Record]) -> list[tuple[str, int, int]]:
            identities = {name: index for index, name in enumerate(sorted({r.identity for r in records}))}
            return [(str(record.path), identities[record.identity], cameras[record.camera]) for record in records]

        test, query_count = number_records(splits.test), len(splits.query)
        train = number_records(splits.train) or test[:1]  # torchreid requires one, even of a target
        super().__init__(train, test[:query_count], test[query_count:], **options | {"combineall": False})


def register_splits(name: str, splits: Splits) -> AbstractContextManager[Any]:
    """Return a context in which torchreid's data managers load `splits` under `name`."""
    return mock.patch.dict(get_registered_datasets(), {name: partial(SplitsDataset, splits)})
