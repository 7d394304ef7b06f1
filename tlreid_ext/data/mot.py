"""Box files in the MOTChallenge format, as trackers, annotation tools and spreadsheets write them."""

import csv
import math
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..errors import UserError, get_first_line
from ..utils.files import read_text

# Headings in lower case and without punctuation, in the order of a file without a header.
_HEADINGS = {
    "frame": "frame frameid frameindex frameidx framenumber framenum frameno",
    "track": "track id trackid trackerid trackingid objectid objid targetid personid identity",
    "x": "left bbleft bboxleft x1 xmin bboxx tlx cx xc xcenter centerx x",
    "y": "top bbtop bboxtop y1 ymin bboxy tly cy yc ycenter centery y",
    "width": "width bbwidth bboxwidth w bboxw x2 xmax right",
    "height": "height bbheight bboxheight h bboxh y2 ymax bottom",
    "confidence": "confidence conf score flag notignored",
    "class": "class classid cls category categoryid label classname",
    "visibility": "visibility vis",
}
_FIELDS = list(_HEADINGS)
_REQUIRED_FIELDS = ("frame", "x", "y", "width", "height")
_ABSENT = -1.0  # the format's own placeholder
_OTHER_CLASS = 1e9  # a class that is given by a name other than "person"
_HEADER_SEARCH_ROWS = 50
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_EXPECTED_ROW = "expected lines of frame,track,left,top,width,height"


@dataclass(frozen=True)
class BoxTable:
    """The rows of a box file. An optional value that is absent is -1."""

    source: Path
    frames: NDArray[np.int64]  # (N,)
    tracks: NDArray[np.int64]  # (N,); -1 for a detection without a track
    coordinates: NDArray[np.float64]  # (N, 4), in `box_format`
    confidences: NDArray[np.float64]  # (N,)
    classes: NDArray[np.float64]  # (N,)
    visibilities: NDArray[np.float64]  # (N,)
    box_format: str | None  # "xyxy" or "cxcywh" if the header says so


def read_mot_file(source: Path) -> BoxTable:
    """Read the rows `frame, track, left, top, width, height[, confidence, class, visibility]`, in any order.

    Raises:
        UserError: If the file has no boxes, or a row is malformed. The message names the line.
    """
    if source.is_dir():
        raise UserError(f"{source} is a directory; --boxes takes a text file, such as gt/gt.txt of a MOT sequence")
    lines = re.sub("[\0\x1a\u200b\ufeff]", "", read_text(source)).replace("\N{MINUS SIGN}", "-").splitlines()
    delimiter, start = _find_first_row(source, lines)
    header = next((cells for _, cells in reversed(list(_split_rows(source, lines[:start], delimiter)))), [])
    columns, box_format = _find_columns(header)
    values, line_numbers, required_count = array("d"), array("q"), 0
    for line_number, cells in _split_rows(source, lines, delimiter):
        if line_number <= start or cells == header or cells[0].startswith("#"):
            continue
        try:
            required_count = required_count or 1 + max(columns[_FIELDS.index(name)] for name in _REQUIRED_FIELDS)
            if len(cells) < required_count:
                raise ValueError(f"it has {len(cells)} values; {_EXPECTED_ROW}")
            values.extend(_parse_row(cells, columns, has_decimal_comma=delimiter != ","))
        except ValueError as error:
            raise UserError(f"{source}, line {line_number}: {error}") from None
        line_numbers.append(line_number)
    rows = np.frombuffer(values).reshape(-1, len(_FIELDS))
    frames, tracks, coordinates = rows[:, 0], rows[:, 1], rows[:, 2:6]
    for requirement, is_valid in {
        "the frame must be a non-negative integer": _is_integer(frames) & (frames >= 0),
        "the track must be an integer of at most 15 digits": _is_integer(tracks),
        "the box must be four finite numbers": np.isfinite(coordinates).all(1),
    }.items():
        if not is_valid.all():
            line_number = line_numbers[int(is_valid.argmin())]
            raise UserError(f"{source}, line {line_number}: {requirement}, got {lines[line_number - 1][:80]!r}")
    confidences, classes, visibilities = rows[:, 6:].T
    if not (_is_integer(classes) & (classes >= _ABSENT)).all():  # the world coordinates of MOT15
        classes = visibilities = np.full(len(rows), _ABSENT)
    frame_numbers, track_ids = frames.astype(np.int64), np.maximum(tracks, -1).astype(np.int64)
    return BoxTable(source, frame_numbers, track_ids, coordinates, confidences, classes, visibilities, box_format)


def _is_integer(values: NDArray[np.float64]) -> NDArray[np.bool_]:
    return (values == values.round()) & (np.abs(values) < 1e15)


def _find_first_row(source: Path, lines: list[str]) -> tuple[str, int]:
    """Return the delimiter and the index of the first line with at least four numbers."""
    for index, line in enumerate(lines[:_HEADER_SEARCH_ROWS]):
        for delimiter in ";\t|, ":
            for _, cells in _split_rows(source, [line], delimiter):
                if sum(map(bool, map(_NUMBER.fullmatch, cells))) >= 4 and not cells[0].startswith("#"):
                    return delimiter, index
    raise UserError(f"{source} has no boxes; {_EXPECTED_ROW}")


def _split_rows(source: Path, lines: list[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of each row that is not empty."""
    stripped_lines = (" ".join(line.split()) for line in lines) if delimiter == " " else lines
    reader = csv.reader(stripped_lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if any(stripped_cells := [cell.strip() for cell in cells]):
                yield reader.line_num, stripped_cells
    except csv.Error as error:
        raise UserError(f"{source}, line {reader.line_num}: {get_first_line(error)}; {_EXPECTED_ROW}") from error


def _find_columns(header: list[str]) -> tuple[list[int], str | None]:
    """Return the column index of each field, or -1, and the box format that the headings imply."""
    headings = [heading for cell in header if (heading := re.sub(r"[\W_]", "", cell.lower())) or cell != "#"]
    found = {
        name: next((alias for alias in aliases.split() if alias in headings), "") for name, aliases in _HEADINGS.items()
    }
    if not all(found[name] for name in _REQUIRED_FIELDS):
        return list(range(len(_FIELDS))), None
    is_corner, is_center = found["width"] in ("x2", "xmax", "right"), "c" in found["x"]
    columns = [headings.index(heading) if heading else -1 for heading in found.values()]
    if not found["track"] and columns[0] == 0 and columns[2] == 2:  # the usual position, under another heading
        columns[1] = 1
    return columns, "xyxy" if is_corner else "cxcywh" if is_center else None


def _parse_row(cells: list[str], columns: list[int], *, has_decimal_comma: bool) -> list[float]:
    values = []
    for name, column in zip(_FIELDS, columns, strict=True):
        cell = cells[column] if 0 <= column < len(cells) else ""
        try:
            value = float(cell.replace(",", ".") if has_decimal_comma else cell)
        except ValueError:
            if name not in _REQUIRED_FIELDS and cell.lower() in ("", "none", "null", "na", "person", "pedestrian"):
                value = _ABSENT
            elif name == "class" and cell[0].isalpha():
                value = _OTHER_CLASS
            else:
                raise ValueError(f"the {name} must be a plain number, got {cell[:40]!r}") from None
        values.append(_ABSENT if math.isnan(value) and name not in _REQUIRED_FIELDS else value)
    return values
