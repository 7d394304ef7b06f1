"""Reading and writing CSV lists of images and labels, including the variants that spreadsheets write."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path

from ..errors import UserError, format_truncated_list, get_first_line, make_unknown_name_error
from ..utils.files import read_text, write_text
from .file_names import parse_cameras
from .path_pattern import PathPattern
from .records import JUNK_IDENTITY, SPLIT_NAMES, ImageSet, Record

LIST_SUFFIXES = frozenset({".csv", ".tsv", ".txt"})
# Headings in lower case and without punctuation. A heading that is the field's own name takes precedence.
_HEADINGS = {
    "path": "path filepath imagepath imgpath file filename image img imagefile imagename imgname picture",
    "identity": "identity identityid id pid person personid personname label vehicleid",
    "camera": "camera cam camid cameraid cameraname camname",
    "track": "track trackid tracklet trackletid",
    "frame": "frame frameid frameindex frameidx framenumber",
    "clothes": "clothes clothesid clothid clothing outfit outfitid",
    "split": "split subset set partition splitname",
}
_HEADER_SEARCH_ROWS = 50
_MISSING_VALUES = frozenset({"", "nan", "NaN", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "None"})
_FORMULA = re.compile(r"'*(?![-+]\d+(\.\d+)?$)[-+=@]")
_EXPONENT_NUMBER = re.compile(r"-?\d(?:[.,](\d+))?[eE]\+(\d\d)")
_GROUPED_NUMBER = re.compile(r"[1-9]\d{0,2}([,' ]\d{3})+")


def read_csv_list(
    source: Path, pattern: PathPattern | None, *, needs_identities: bool, skip_missing: bool = False
) -> ImageSet:
    """Read a list whose paths are relative to it. `pattern` supplies the fields that have no column.

    A listed file that does not exist is an error, or with `skip_missing` is left out and counted.
    """
    columns, unused_headings, rows = _read_table(source)
    image_set = ImageSet(source, f"columns {', '.join(columns)}", [], [], {"columns": unused_headings})
    listed: dict[tuple[Path, str], Record] = {}
    missing_files = []
    for line_number, row in rows:
        location = f"{source}, line {line_number}"
        if not row["path"]:
            raise UserError(f"{location}: the path is empty")
        path = _resolve_path(source.parent, _unescape_cell(row["path"]))
        if not os.path.isfile(path):
            if skip_missing:
                image_set.skipped.setdefault("listed images that do not exist", []).append(row["path"])
                continue
            missing_files.append(f"line {line_number}: {path}")
        if pattern:
            if (pattern_labels := pattern.match_path(path.absolute().parts)) is None:
                raise UserError(f"{location}: {path} does not match the path pattern {pattern.text!r}")
            row = pattern_labels | row
        record, split = _parse_row(path, row, location)
        if not (record.identity or image_set.identity_error):
            image_set.identity_error = (
                f"{location}: the identity is empty; fill it in, or write -1 for a junk image"
                if "identity" in row
                else f"{source} has no column named identity; add one, or give --path-pattern"
            )
        if needs_identities and "split" in row and not split:
            raise UserError(f"{location}: the split is empty")
        if (path, split) not in listed:
            image_set.records.append(record)
            image_set.split_names.append(split)
        if listed.setdefault((path, split), record) != record:
            raise UserError(f"{location}: {path.name} was listed before with other labels")
    if missing_files:
        examples = format_truncated_list(missing_files, 2)
        raise UserError(f"{source} lists {len(missing_files):,} image(s) that do not exist ({examples})")
    if not listed:
        raise UserError(f"{source} lists no images" + " that exist" * skip_missing)
    records = image_set.records
    if not any(record.camera for record in records):
        cameras = parse_cameras([record.path for record in records])
        image_set.records = [record._replace(camera=camera) for record, camera in zip(records, cameras, strict=True)]
    elif needs_identities and (names := [r.path.name for r in records if not r.camera and r.identity != JUNK_IDENTITY]):
        raise UserError(f"{source} gives no camera for {format_truncated_list(names, 2)}; set it for all or none")
    return image_set


def read_raw_table(source: Path) -> tuple[list[str], dict[str, int], list[list[str]]]:
    """Return the header, the column index of each field, and the rows as text, for `write_csv_table`."""
    header, columns, rows = _find_header(source)
    all_columns = {str(index): index for index in range(len(header))}
    selected_rows = _select_cells(source, rows, header, all_columns)
    return header, columns, [[_unescape_cell(cell) for cell in row.values()] for _, row in selected_rows]


def write_csv_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Write a list atomically. A cell that a spreadsheet would run as a formula gets a leading apostrophe."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(header)
    writer.writerows([f"'{cell}" if _FORMULA.match(cell) else cell for cell in row] for row in rows)
    write_text(path, buffer.getvalue())


def _unescape_cell(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def _resolve_path(directory: Path, cell: str) -> Path:
    """Return the path in `cell`, in whichever Unicode normal form exists on disk."""
    text = os.path.expanduser(cell.replace("\\", "/"))
    if text.isascii():
        return Path(os.path.normpath(directory / text))
    forms = [text, *(unicodedata.normalize(form, text) for form in ("NFC", "NFD"))]
    forms += [os.fsdecode(form.encode()) for form in forms]  # UTF-8 names under another locale
    paths = [Path(os.path.normpath(directory / form)) for form in forms]
    return next(filter(os.path.isfile, paths), paths[0])


def _parse_row(path: Path, row: dict[str, str], location: str) -> tuple[Record, str]:
    labels = {name: normalize_label(_unescape_cell(cell)) for name, cell in row.items() if name != "path"}
    for name, label in labels.items():
        if _EXPONENT_NUMBER.fullmatch(label):
            raise UserError(f"{location}: a spreadsheet has rounded the {name} to {label}; format the column as text")
    split, frame = labels.pop("split", "").lower(), labels.pop("frame", "")
    if split and split not in SPLIT_NAMES:
        raise UserError(f"{location}: {make_unknown_name_error('split', split, dict.fromkeys(SPLIT_NAMES.values()))}")
    if frame and not re.fullmatch(r"\d+|\d{1,3}(\.\d{3})+", frame):
        raise UserError(f"{location}: the frame must be a non-negative integer, got {frame!r}")
    frame_index = int(frame.replace(".", "")) if frame else None
    return Record(path, frame=frame_index, **labels), SPLIT_NAMES.get(split, "")


def normalize_label(cell: str) -> str:
    """Return equal text for cells that look equal, and plain digits for an integer that a spreadsheet has formatted."""
    text = " ".join(unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-").split())
    if text in ("(1)", "1-"):  # accounting formats
        return JUNK_IDENTITY
    if _GROUPED_NUMBER.fullmatch(text):
        return re.sub(r"\D", "", text)
    if (match := _EXPONENT_NUMBER.fullmatch(text)) and len(match[1] or "") >= int(match[2]):  # no digit is lost
        return f"{Decimal(text.replace(',', '.')).normalize():f}"
    return "" if text in _MISSING_VALUES else re.sub(r"^(-?\d+)[.,]00?$", r"\1", text)


def _read_table(source: Path) -> tuple[list[str], list[str], Iterator[tuple[int, dict[str, str]]]]:
    """Return the fields that have a column, the unused headings, and each row with its line number."""
    header, columns, rows = _find_header(source)
    unused = [cell for index, cell in enumerate(header) if cell and index not in columns.values()]
    return list(columns), unused, _select_cells(source, rows, header, columns)


def _find_header(source: Path) -> tuple[list[str], dict[str, int], Iterator[tuple[int, list[str]]]]:
    """Return the header, the column index of each field, and the rows after the header."""
    text = re.sub("[\0\x1a\u200b\ufeff]", "", read_text(source))
    for delimiter in ",;\t|":
        rows = _split_rows(source, text, delimiter)
        for _, (_, header) in zip(range(_HEADER_SEARCH_ROWS), rows, strict=False):
            if columns := _find_columns(source, header):
                return header, columns, rows
    raise UserError(f"{source} has no header with a column named path; start it with a line such as path,identity")


def _split_rows(source: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise UserError(f"{source}, line {reader.line_num}: {get_first_line(error)}") from error


def _select_cells(
    source: Path, rows: Iterator[tuple[int, list[str]]], header: list[str], columns: dict[str, int]
) -> Iterator[tuple[int, dict[str, str]]]:
    for line_number, cells in rows:
        if any(cells[len(header) :]):
            raise UserError(
                f"{source}, line {line_number} has more cells than the header; quote cells that contain the delimiter"
            )
        if any(cells) and cells != header:
            yield line_number, {name: cells[index] if index < len(cells) else "" for name, index in columns.items()}


def _find_columns(source: Path, header: list[str]) -> dict[str, int] | None:
    """Return the column index of each field, or None if `header` has no path column."""
    normalized_headings = [re.sub(r"[\W_]", "", cell.lower()) for cell in header]
    candidates = {
        name: [
            index
            for heading in headings.split()
            for index, normalized in enumerate(normalized_headings)
            if normalized == heading
        ]
        for name, headings in _HEADINGS.items()
    }
    if not candidates["path"]:
        return None
    for name in ("identity", "split"):
        if len(candidates[name]) > 1 and normalized_headings.count(name) != 1:
            headings = format_truncated_list([header[index] for index in candidates[name]])
            raise UserError(f"{source}: the columns {headings} could each be the {name}; name exactly one {name!r}")
    return {name: indices[0] for name, indices in candidates.items() if indices}
