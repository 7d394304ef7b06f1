"""The rule for outputs: an output replaces only an earlier output of its own kind, and never an input.

A kind is recognized by content, without unpickling, and includes the files that earlier releases wrote.
"""

import csv
import hashlib
import json
import mimetypes
import mmap
import pickletools
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from PIL import Image

from ..errors import UserError
from .atomic import atomic_write, is_stream
from .files import OUTPUT_MARKER, PathLike, check_writable

_HEADER_BYTES = 4096
_FIGURE_PATTERNS = (
    "matches.png",
    *(f"*{name}.png" for name in ("cmc", "rank-lists", "gained-most", "lost-most", "masks", "activation-maps")),
)


@dataclass(frozen=True)
class OutputKind:
    """`description` completes "it is not ...". `recognize` may raise on content of another kind."""

    description: str
    recognize: Callable[[Path], bool]

    def matches(self, path: Path) -> bool:
        try:
            return path.is_file() and self.recognize(path)
        except (OSError, ValueError, LookupError, TypeError, AttributeError, zipfile.BadZipFile):
            return False


@dataclass(frozen=True)
class DirectoryKind:
    """A directory that is updated in place, identified by its manifest file."""

    description: str
    manifest_name: str
    manifest_key: str


def check_output(path: PathLike, kind: OutputKind | DirectoryKind, inputs: Iterable[PathLike] = ()) -> None:
    """Raise `UserError` unless `path` may receive an output of `kind`. Call it before the long work.

    Args:
        path: The destination. It may be absent, empty, a stream, or an earlier output of `kind`.
        kind: What will be written.
        inputs: The files and directories that the run reads. None may be `path`, under any name.
    """
    path = Path(path)
    if isinstance(kind, OutputKind) and is_stream(path):
        return
    if path.exists() and any(Path(source).exists() and path.samefile(source) for source in inputs):
        raise UserError(f"writing {path} would overwrite an input of this run; choose another name")
    if isinstance(kind, DirectoryKind):
        _check_directory(path, kind)
        return
    if path.exists() and not path.is_dir() and not _is_replaceable(path, kind):
        raise UserError(
            f"writing {path} would overwrite a file that is not {kind.description}; choose another name, or delete it"
        )
    check_writable(path)
    if kind in (REPORT_PAGE, SEARCH_PAGE):
        directory = get_figure_directory(path)
        if directory.exists() and not directory.is_dir():
            raise UserError(f"cannot write the figures of {path}: {directory} is a file; choose another name")
        for figure_path in (match for pattern in _FIGURE_PATTERNS for match in directory.glob(pattern)):
            check_output(figure_path, FIGURE, inputs)


@contextmanager
def open_output(path: PathLike, kind: OutputKind, inputs: Iterable[PathLike] = ()) -> Iterator[BinaryIO]:
    """Call `check_output`, then yield the file of `atomic_write`."""
    check_output(path, kind, inputs)
    with atomic_write(Path(path)) as file:
        yield file


def get_figure_directory(page_path: Path) -> Path:
    return page_path.with_name(f"{page_path.stem}-figures")


def _is_replaceable(path: Path, kind: OutputKind) -> bool:
    # A file with an image's name may be an input through a directory or a list, whatever it contains.
    media_types = (mimetypes.guess_type(name)[0] or "" for name in (path.name, path.resolve().name))
    if kind is not FIGURE and any(media_type.startswith("image/") for media_type in media_types):
        return False
    return kind.matches(path) or (path.is_file() and path.stat().st_size == 0)  # as mktemp leaves it


def _check_directory(path: Path, kind: DirectoryKind) -> None:
    if path.exists() and not path.is_dir():
        raise UserError(f"cannot write {path}: it is a file, not {kind.description}; choose another name")
    manifest_path = path / kind.manifest_name
    if manifest_path.exists() and not _has_manifest(path, kind):
        raise UserError(
            f"{manifest_path} is damaged or not the manifest of {kind.description}; choose another directory"
        )
    for other_kind in (GALLERY, MASK_DIRECTORY):
        if not manifest_path.exists() and _has_manifest(path, other_kind):
            raise UserError(f"{path} is {other_kind.description}, not {kind.description}; choose another directory")
    if kind is MASK_DIRECTORY and (sheet_path := path / CONTACT_SHEET_NAME).exists():
        check_output(sheet_path, FIGURE)


def _has_manifest(directory: Path, kind: DirectoryKind) -> bool:
    def recognize(path: Path) -> bool:
        manifest = read_json_with_key(path, "version")
        return manifest["version"] > 1 or kind.manifest_key in manifest  # its reader rejects a newer version

    return OutputKind(kind.description, recognize).matches(directory / kind.manifest_name)


def read_header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEADER_BYTES)


def read_json_with_key(path: Path, key: str) -> Any:
    """Parse a JSON file, or raise `KeyError` without reading it all if `key` is not near its start."""
    if f'"{key}"'.encode() not in read_header(path):
        raise KeyError(key)
    return json.loads(path.read_bytes())


def _is_scores(path: Path) -> bool:
    results = read_json_with_key(path, "results")["results"]
    scores = [method_scores for methods in results.values() for method_scores in methods.values()]
    return bool(scores) and all({"mAP", "rank1"} <= method_scores.keys() for method_scores in scores)


def _is_search_results(path: Path) -> bool:
    results = read_json_with_key(path, "query")
    return isinstance(results, list) and all(
        isinstance(result["query"], str) and all({"path", "distance"} <= match.keys() for match in result["matches"])
        for result in results
    )


def _is_page(path: Path, is_search: bool) -> bool:
    header = read_header(path)
    # Pages up to release 0.2.0 have no generator tag, and are recognized by their style sheet.
    signatures = b'<meta name="generator" content="tlreid">', b"color: #1c1f23; background: white; max-width: 1120px"
    return (
        header.startswith(b"<!doctype html>")
        and any(signature in header for signature in signatures)
        and (b"<title>Search results</title>" in header) == is_search
    )


def _is_figure(path: Path) -> bool:
    with Image.open(path, formats=("PNG", "JPEG")) as image:
        if OUTPUT_MARKER in image.info or image.info.get("comment") == OUTPUT_MARKER.encode():
            return True
        # Up to release 0.2.0, a figure is an unmarked 700 x 400 plot, or a grid of 68 x 132 cells plus 4 pixels.
        is_grid = image.width % 68 == image.height % 132 == 4 < min(image.size)
        return image.mode == "RGB" and (is_grid or (image.size == (700, 400) and not image.info))


def _is_features(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return {"features.npy", "paths.npy", "fingerprint.npy", "version.npy"} <= set(archive.namelist())


def _is_onnx(path: Path) -> bool:
    """Look for the protobuf encoding of the metadata keys that `export_onnx` sets."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        keys = b"\n\x0bfingerprint\x12", b"\n\x0eflip_averaging\x12"
        return content[:1] == b"\x08" and all(content.rfind(key) >= 0 for key in keys)


def _has_pickled_strings(path: Path, *expected: str) -> bool:
    """Disassemble the pickle in a checkpoint, which runs none of it."""
    with zipfile.ZipFile(path) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        strings = {value for _, value, _ in pickletools.genops(archive.read(name)) if isinstance(value, str)}
    return {"tlreid", "state_dict", *expected} <= strings


def format_typicality_heading(identities: Iterable[str]) -> str:
    """Return the last heading of a cluster list. Its checksum reveals whether someone has corrected the identities."""
    return f"typicality (tlreid {hashlib.sha256(' '.join(identities).encode()).hexdigest()[:8]})"


def _is_uncorrected_cluster_list(path: Path) -> bool:
    if not read_header(path).startswith(b"path,identity,camera,track,frame,typicality"):
        return False
    with path.open(encoding="utf-8", errors="replace", newline="") as file, suppress(csv.Error):
        header, *rows = csv.reader(file)
        return header[-1] == format_typicality_heading(row[1] for row in rows)
    return False


CLUSTER_LIST = OutputKind("a tlreid cluster list without corrections", _is_uncorrected_cluster_list)
CLUSTER_PAGE = OutputKind(
    "a tlreid cluster page", lambda path: b'<meta name="generator" content="tlreid cluster">' in read_header(path)
)
SCORES = OutputKind("a tlreid scores file", _is_scores)
SEARCH_RESULTS = OutputKind("a tlreid search results file", _is_search_results)
REPORT_PAGE = OutputKind("a tlreid evaluation page", lambda path: _is_page(path, is_search=False))
SEARCH_PAGE = OutputKind("a tlreid search page", lambda path: _is_page(path, is_search=True))
FIGURE = OutputKind("a tlreid figure", _is_figure)
FEATURES = OutputKind("a tlreid feature file", _is_features)
ONNX_MODEL = OutputKind("a tlreid ONNX export", _is_onnx)
SEGMENTER = OutputKind("a tlreid segmenter", lambda path: _has_pickled_strings(path, "segmenter", "height"))
MODEL = OutputKind("a tlreid model checkpoint", lambda path: _has_pickled_strings(path, "model", "preprocessing"))
CALIBRATED_MODEL = OutputKind(
    "a calibrated tlreid checkpoint", lambda path: _has_pickled_strings(path, "calibration", "false_match_rate")
)
GALLERY = DirectoryKind("a gallery", "gallery.json", "generation")
MASK_DIRECTORY = DirectoryKind("a mask directory", "tlreid-masks.json", "segmenter")
CONTACT_SHEET_NAME = "contact-sheet.jpg"
