"""Replacements for the functions with which torchreid finds and lists its data sets."""

import glob
import inspect
import os
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..data.file_names import read_market_names
from ..data.images import list_images
from ..errors import UserError, get_first_line, make_unknown_name_error
from ..utils.log import logger
from .imports import import_torchreid_module

# iLIDS shuffles its files in the order of `glob`, which depends on the file system.
SORTED_GLOB = SimpleNamespace(glob=lambda pattern: sorted(glob.glob(pattern)))


def _make_missing_dataset_error(name: str, directory: str) -> UserError:
    root = os.path.dirname(directory)
    hint = (
        f"run `tlreid download market1501 --root {root}`"
        if name == "market1501"
        else "put it there as torchreid's documentation describes"
    )
    return UserError(f"no {name} under {root} ({directory} is missing or empty); {hint}")


def _is_empty(directory: str) -> bool:
    return not os.path.isdir(directory) or all(name.startswith(".") for name in os.listdir(directory))


def refuse_download(dataset: Any, dataset_dir: str, dataset_url: str | None) -> None:
    if _is_empty(dataset_dir):
        raise _make_missing_dataset_error(type(dataset).__name__.lower(), dataset_dir)


def list_market_directory(dataset: Any, dir_path: str, relabel: bool = False) -> list[tuple[str, int, int]]:
    records = read_market_names(list_images(dir_path))
    if invalid := [record.path for record in records if not record.identity.isdecimal()]:
        raise UserError(f"{invalid[0]} does not begin with an identity's number")
    numbers = sorted({int(record.identity) for record in records})
    labels = {number: label if relabel else number for label, number in enumerate(numbers)}
    return [(str(record.path), labels[int(record.identity)], int(record.camera) - 1) for record in records]


@contextmanager
def _use_fixed_seed() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(0)
    np.random.seed(0)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def init_dataset(original: Callable[..., Any], name: str, **options: Any) -> Any:
    """Construct a data set. A built-in one draws its splits with a fixed seed, and fails with a `UserError`."""
    tables = vars(import_torchreid_module("data.datasets"))
    data_type, other_type = ("image", "video") if "image" in original.__name__ else ("video", "image")
    classes = tables[f"__{data_type}_datasets"]
    if name not in classes:
        if name in tables[f"__{other_type}_datasets"]:
            hint = ", or `tlreid test --protocol tracklet`" * (other_type == "video")
            raise UserError(
                f"{name} is a data set of {other_type}s; use `tlreid run` with data.type {other_type}{hint}"
            )
        raise make_unknown_name_error("data set", name, classes)
    if not classes[name].__module__.startswith("torchreid."):
        return original(name, **options)
    root = os.path.abspath(os.path.expanduser(options.get("root", "")))
    directory = os.path.join(root, classes[name].dataset_dir)
    if _is_empty(directory):
        raise _make_missing_dataset_error(name, directory)
    try:
        with _use_fixed_seed():
            dataset = original(name, **options)
    except UserError:
        raise
    except Exception as error:  # each class validates its files in its own way, or not at all
        raise UserError(f"cannot read {name} in {directory}: {_describe_error(error, Path(directory))}") from error
    path = dataset.train[0][0] if data_type == "image" else dataset.train[0][0][0]
    if not os.path.exists(path):
        raise UserError(
            f"{name} has been moved: its cached splits list {path}, which does not exist; "
            f"correct the paths in the .json files in {directory}, or delete those files to have the splits drawn again"
        )
    if options.get("mode") == "train" and "split_id" in inspect.signature(classes[name]).parameters:
        logger.info(f"{name}: split {options.get('split_id', 0)} (data.split_id)")
    return dataset


def _describe_error(error: Exception, directory: Path) -> str:
    message = get_first_line(error)
    if "split_id" in message:
        return f"{message}; set data.split_id within that range"
    if message.endswith(f'{os.sep}images" is not found'):
        return f"{message}; unpack the 500k distractors there, or set market1501.use_500k_distractors false"
    for path in directory.glob("**/*.mat") if "is not found" not in message else ():
        with path.open("rb") as file:
            if file.read(512).lstrip().startswith(b"<"):
                return f"{path} is a web page, not a MATLAB file; download it again"
    return f"{message}; compare the directory with the layout in torchreid's documentation"
