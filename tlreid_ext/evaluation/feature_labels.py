"""The records of two feature files, from their label arrays or their paths, and the images that they name."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from ..data.directory_dataset import infer_records
from ..data.images import list_images
from ..data.path_pattern import PathPattern
from ..data.records import Record
from ..errors import UserError
from ..ranking.labels import read_column
from .feature_files import LABEL_FIELDS, FeatureFile

_ARRAY_NAMES = {"identity": "identities", "camera": "cameras", "track": "tracks", "clothes": "clothes"}
_INTEGER = re.compile(r"-?\d{1,20}(?=(\.0)?$)")


def create_records(files: Sequence[FeatureFile], path_pattern: str = "") -> tuple[list[list[Record]], list[str]]:
    """Return the records of the query file and of the gallery file, and notes on how their labels were read."""
    pattern = PathPattern(path_pattern) if path_pattern else None
    sides = zip(files, ("query", "gallery"), strict=True)
    records = [_read_path_labels(file, side, pattern) for file, side in sides]
    notes: list[str] = []
    for field in LABEL_FIELDS:
        columns = _resolve_field(field, files, records, notes)
        records = [
            [record._replace(**{field: label}) for record, label in zip(side, column, strict=True)]  # type: ignore[arg-type]
            for side, column in zip(records, columns, strict=True)
        ]
    return records, notes


def _read_path_labels(file: FeatureFile, side: str, pattern: PathPattern | None) -> list[Record]:
    """Return records with the labels that the paths give, if any. Without paths, rows are named by their index."""
    if file.paths is None:
        if "identity" not in file.labels:
            raise UserError(
                f"{file.source} has no labels; add the arrays identities and cameras, or Market-style paths"
            )
        return [Record(Path(f"{side} row {row}")) for row in range(len(file.features))]
    if pattern or "identity" not in file.labels:
        try:
            return infer_records(file.paths, pattern)
        except UserError as error:
            raise UserError(f"{file.source}: {error}; or add the arrays identities and cameras") from error
    with suppress(UserError):
        return infer_records(file.paths, None)
    return [Record(path) for path in file.paths]


def _resolve_field(
    field: str, files: Sequence[FeatureFile], records: Sequence[list[Record]], notes: list[str]
) -> list[list[str]]:
    """Return the labels of both files. They come from one kind of source if possible, as frameworks renumber them."""
    path_columns = [[getattr(record, field) for record in side] for side in records]
    has_arrays = [field in file.labels for file in files]
    if not any(has_arrays) or (not all(has_arrays) and all(map(all, path_columns))):
        columns = path_columns
    else:
        columns = [
            _convert_to_text(field, file) if has_array else column
            for file, has_array, column in zip(files, has_arrays, path_columns, strict=True)
        ]
        if not all(field in file.labels and file.labels[field].dtype.kind == "U" for file in files):
            # Beside numbers or Market-style names, the text "0042" is the number 42.
            columns = [[str(int(m[0])) if (m := _INTEGER.match(text)) else text for text in c] for c in columns]
        if field == "camera" and not all(has_arrays) and all(map(all, columns)):
            index = has_arrays.index(True)
            columns[index] = _align_cameras(files[index], columns[index], set(columns[1 - index]), notes)
    is_required = field == "identity" or (field == "camera" and any(map(any, columns)))
    for file, column in zip(files, columns, strict=True):
        if is_required and not all(column):
            raise UserError(
                f"{file.source} gives no {field} for row {column.index('')}; save {_ARRAY_NAMES[field]} for every row "
                "of both files"
            )
    return columns


def _convert_to_text(field: str, file: FeatureFile) -> list[str]:
    """Return the array of `field` as text, which is empty for NaN and blanks."""
    values = file.labels[field]
    is_missing = np.strings.strip(values) == "" if values.dtype.kind == "U" else values != values
    placeholders = np.where(is_missing, np.ones((), values.dtype), values)
    labels, indices = read_column(f"{_ARRAY_NAMES[field]} in {file.source}", placeholders, len(values))
    texts = [str(int(label) if isinstance(label, float) and label.is_integer() else label) for label in labels]
    return ["" if missing else texts[index] for index, missing in zip(indices, is_missing, strict=True)]


def _align_cameras(file: FeatureFile, cameras: list[str], named_cameras: set[str], notes: list[str]) -> list[str]:
    """Return the `cameras` of an array in the numbering of the other file's names, which starts at 1."""
    if "0" in cameras and "0" not in named_cameras and all(map(str.isdecimal, cameras)):
        notes.append(
            f"The cameras in {file.source.name} count from 0, so its camera 0 is c1 in the other file's paths."
        )
        return [str(int(camera) + 1) for camera in cameras]
    if any(map(str.isdecimal, named_cameras)) and not all(map(str.isdecimal, cameras)):
        raise UserError(
            f"the cameras in {file.source} are text, and those in the other file's paths are numbers; save cameras in "
            "both files"
        )
    return cameras


def locate_images(files: Sequence[FeatureFile], root: Path | None) -> list[list[Path]] | None:
    """Return the image of each row of each file, or None unless all exist.

    Paths are relative to the working directory or to their feature file. With `root`, the images are looked up under
    that directory by the ends of their paths, and one that is missing is an error.
    """
    if root is not None:
        images_by_name = defaultdict(list)
        for image in list_images(root):
            images_by_name[image.name].append(image)
        return [_find_under_root(file, root, images_by_name) for file in files]
    located = []
    for file in files:
        directories = (Path(), file.source.parent) if file.paths else ()
        candidates = ([directory / path for path in file.paths or ()] for directory in directories)
        located.append(next((paths for paths in candidates if all(map(Path.is_file, paths))), []))
    return located if all(located) else None


def _find_under_root(file: FeatureFile, root: Path, images_by_name: dict[str, list[Path]]) -> list[Path]:
    if file.paths is None:
        raise UserError(f"{file.source} has no paths to look up under --root; add them, or leave out --root")
    located = []
    for path in file.paths:
        candidates = images_by_name.get(path.name, [])
        if not candidates:
            raise UserError(f"{path.name}, which {file.source} lists, is not under {root}; correct --root")
        for depth in range(2, len(path.parts) + 1):
            if len(candidates) == 1:
                break
            candidates = [image for image in candidates if image.parts[-depth:] == path.parts[-depth:]] or candidates
        located.append(candidates[0])
    return located
