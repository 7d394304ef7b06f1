"""The one reader behind `IMAGES`, `--root`, `-s` and `-t`."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from ..errors import UserError
from ..utils.files import PathLike
from ..utils.log import logger
from .crop_directory import is_crop_directory, read_crop_directory
from .csv_dataset import LIST_SUFFIXES, read_csv_list
from .directory_dataset import create_pattern_record, read_directory
from .file_names import parse_cameras
from .path_pattern import PathPattern
from .records import JUNK_IDENTITY, SPLITS, ImageSet, Record, Splits
from .splits import complete_splits


def is_image_file(source: Path) -> bool:
    """Return True if `source` names a single image, and not a directory or a list."""
    return source.is_file() and source.suffix.lower() not in LIST_SUFFIXES


def read_images(
    source: PathLike,
    path_pattern: str | None = None,
    mask_directories: Iterable[PathLike | None] = (),
    *,
    log_summary: bool = True,
) -> ImageSet:
    """Return the records of a directory, a CSV list or one image file.

    Labels are optional here, so junk images and images without an identity are included.
    """
    source = Path(source).expanduser()
    if is_image_file(source):
        return _read_image_file(source, path_pattern)
    image_set = _read_source(source, path_pattern, mask_directories, needs_identities=False)
    if log_summary:
        counts = Counter(filter(None, image_set.split_names))
        logger.info(image_set.format_summary(", ".join(f"{split} {count:,}" for split, count in counts.items())))
    return image_set


def read_dataset(
    source: PathLike, seed: int = 0, path_pattern: str | None = None, mask_directories: Iterable[PathLike | None] = ()
) -> Splits:
    """Return the splits of a labeled directory or CSV list, without junk images. `seed` samples missing splits."""
    source = Path(os.path.abspath(Path(source).expanduser()))
    image_set = _read_source(source, path_pattern, mask_directories, needs_identities=True)
    if image_set.identity_error:
        raise UserError(image_set.identity_error)
    parts = defaultdict(list)
    default_split = "" if any(image_set.split_names) else "train"
    for record, split in zip(image_set.records, image_set.split_names, strict=True):
        parts["junk" if record.identity == JUNK_IDENTITY else split or default_split].append(record)
    validation_use = _assign_validation_split(parts)
    splits, sampling_note = complete_splits(source.name if source.is_dir() else source.stem, parts, seed)
    splits.layout = image_set.layout

    unused = {"junk": "junk images with identity -1", "val": "images of the split val", "": "images in no split"}
    for split, reason in unused.items():
        image_set.skipped[reason] = [record.path.name for record in parts[split]]
    if parts["junk"]:
        splits.notes.append(f"{len(parts['junk']):,} junk images (identity -1) are left out.")
    counts = ", ".join(f"{split} {len(getattr(splits, split)):,}" for split in SPLITS)
    logger.info(image_set.format_summary("; ".join(filter(None, [counts, validation_use, sampling_note]))))
    return splits


def _read_source(
    source: Path, path_pattern: str | None, mask_directories: Iterable[PathLike | None], *, needs_identities: bool
) -> ImageSet:
    pattern = PathPattern(path_pattern) if path_pattern else None
    if source.is_file():
        return read_csv_list(source, pattern, needs_identities=needs_identities)
    directories = [Path(directory).expanduser() for directory in mask_directories if directory]
    if is_crop_directory(source) and not pattern:
        return read_crop_directory(source, directories, needs_identities=needs_identities)
    return read_directory(source, pattern, directories, needs_identities=needs_identities)


def _read_image_file(path: Path, path_pattern: str | None) -> ImageSet:
    if not path_pattern:
        return ImageSet(path, "one file", [Record(path, camera=parse_cameras([path])[0])], [""])
    return ImageSet(path, "one file", [create_pattern_record(path, PathPattern(path_pattern))], [""])


def _assign_validation_split(parts: dict[str, list[Record]]) -> str:
    """If "val" is the only evaluation split, move it to "test", or to "train" if it shows training identities."""
    if not parts["val"] or parts["gallery"] or parts["test"]:
        return ""
    records = parts.pop("val")
    train_identities = {record.identity for record in parts["train"]}
    if parts["query"] or train_identities.isdisjoint(record.identity for record in records):
        parts["test"] = records
        return "val is the test split"
    parts["train"] += records
    return "val has training identities and is merged with train"
