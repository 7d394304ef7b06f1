"""The output directory of `tlreid crop`: a subdirectory for each recording, a manifest, and the list of all crops."""

import hashlib
import json
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from ..errors import UserError
from ..utils.files import check_version, check_writable, lock_directory, read_json, write_json
from ..utils.outputs import DirectoryKind, check_output
from .csv_dataset import read_csv_list, read_raw_table, write_csv_table
from .images import scan_directory
from .records import ImageSet

CROP_DIRECTORY = DirectoryKind("a crop directory", "tlreid-crops.json", "recordings")
LIST_NAME = "crops.csv"
_VERSION = 1
_COLUMNS = ("path", "camera", "track", "frame")
_CROP_NAME = re.compile(r"f\d+-[td]\d+\.jpg")
_OFFSET_STEP = 1_000_000  # a round offset leaves the tracker's own numbers readable


@dataclass(frozen=True)
class Recording:
    """One video of one camera."""

    directory: Path
    camera: str
    offset: int  # added to the track and frame numbers, so that they differ from those of the camera's other videos
    is_interrupted: bool  # an earlier run with the same boxes wrote the first crops
    is_complete: bool  # every crop is on disk and in the list


def is_crop_directory(path: Path) -> bool:
    return (path / CROP_DIRECTORY.manifest_name).is_file()


def read_crop_directory(directory: Path, mask_directories: Iterable[Path], *, needs_identities: bool) -> ImageSet:
    """Return the listed crops that still exist, with their cameras, tracks and frames."""
    if not (directory / LIST_NAME).exists():
        raise UserError(f"{directory} has no {LIST_NAME}; run the same `tlreid crop` again to finish it")
    image_set = read_csv_list(directory / LIST_NAME, None, needs_identities=needs_identities, skip_missing=True)
    listed_paths = set(image_set.paths)
    image_set.skipped[f"images that are not in {LIST_NAME}"] = [
        str(path.relative_to(directory))
        for path in scan_directory(directory, mask_directories).paths
        if Path(os.path.normpath(path)) not in listed_paths
    ]
    return image_set


def format_crop_name(frame: int, track: int, rank: int) -> str:
    """Return the file name of a track's crop, or that of the `rank`-th box in `frame` if `track` is -1."""
    return f"f{frame:06}-t{track}.jpg" if track >= 0 else f"f{frame:06}-d{rank}.jpg"


def list_crop_names(directory: Path) -> set[str]:
    return {entry.name for entry in os.scandir(directory) if _CROP_NAME.fullmatch(entry.name) and entry.stat().st_size}


class CropDirectory:
    """Several processes may add recordings at once: each locks its subdirectory, and the shared files only briefly."""

    def __init__(self, path: Path, inputs: Iterable[Path]) -> None:
        self.path, self.list_path = path, path / LIST_NAME
        self._manifest_path = path / CROP_DIRECTORY.manifest_name
        check_output(path, CROP_DIRECTORY, inputs)
        if self.list_path.exists() and self.list_path.stat().st_size and not is_crop_directory(path):
            raise UserError(f"{self.list_path} was not written by `tlreid crop`; choose another directory")

    @contextmanager
    def open_recording(
        self, camera: str, video_name: str, video_digest: str, boxes_digest: str, max_number: int, *, overwrite: bool
    ) -> Iterator[Recording]:
        """Lock the recording of this camera and video, and register it if it is new.

        `max_number` is its highest track or frame number. With another `boxes_digest` than before, its crops are
        deleted, which needs `overwrite` once they are in the list.
        """
        key = hashlib.sha256(json.dumps([camera, video_digest]).encode()).hexdigest()[:12]
        with ExitStack() as stack:
            with self._edit_manifest() as recordings:
                entry = recordings.get(key)
                name = entry["directory"] if entry else f"{_make_slug(camera)}-{_make_slug(video_name)}-{key}"
                if not re.fullmatch(r"[\w-]+", name):
                    raise UserError(f"{self._manifest_path} is damaged: {name!r} is not the name of a subdirectory")
                stack.enter_context(lock_directory(directory := self.path / name))
                header, path_column, rows = self._read_list()
                listed_names = {Path(row[path_column]).name for row in rows if _is_under(row[path_column], name)}
                is_new = entry is None or entry["boxes"] != boxes_digest
                if entry is None or is_new:
                    if listed_names and not overwrite:
                        raise UserError(
                            f"{self.path} has {len(listed_names):,} crops of {video_name} for camera {camera!r} from "
                            "other boxes or options; give --overwrite to replace them, or choose another directory"
                        )
                    if listed_names:
                        other_rows = [row for row in rows if not _is_under(row[path_column], name)]
                        write_csv_table(self.list_path, header, other_rows)
                    for crop_name in list_crop_names(directory):
                        (directory / crop_name).unlink()
                    recordings.pop(key, None)
                    offset = _find_offset([e for e in recordings.values() if e["camera"] == camera], max_number)
                    entry = recordings[key] = {
                        "directory": name,
                        "camera": camera,
                        "video": video_name,
                        "boxes": boxes_digest,
                        "offset": offset,
                        "max_number": max_number,
                        "crop_count": None,
                    }
            is_complete = entry["crop_count"] == len(listed_names & list_crop_names(directory))
            yield Recording(directory, camera, entry["offset"], not is_new and entry["crop_count"] is None, is_complete)

    def add_crops(self, recording: Recording, crops: list[tuple[str, int, int]]) -> None:
        """List each (file name, track, frame) and mark `recording` as complete. Existing rows keep their edits."""
        with self._edit_manifest() as recordings:
            header, path_column, rows = self._read_list()
            listed_paths = {row[path_column].replace("\\", "/") for row in rows}
            for name, track, frame in crops:
                if (path := f"{recording.directory.name}/{name}") not in listed_paths:
                    track_label = str(track + recording.offset) if track >= 0 else ""
                    values = path, recording.camera, track_label, str(frame + recording.offset)
                    cells = dict(zip(_COLUMNS, values, strict=True))
                    rows.append([cells.get(heading, "") for heading in header])
            write_csv_table(self.list_path, header, rows)
            (entry,) = (entry for entry in recordings.values() if entry["directory"] == recording.directory.name)
            entry["crop_count"] = len(crops)

    @contextmanager
    def _edit_manifest(self) -> Iterator[dict[str, dict[str, Any]]]:
        """Lock the manifest and the list, yield the recordings by key, and save them."""
        check_writable(self._manifest_path)
        check_writable(self.list_path)
        with FileLock(self.path / ".tlreid-crops-lock"):
            manifest: dict[str, Any] = {"version": _VERSION, "recordings": {}}
            if self._manifest_path.exists():
                manifest = read_json(self._manifest_path)
            check_version(self._manifest_path, manifest["version"], _VERSION)
            yield manifest["recordings"]
            write_json(self._manifest_path, manifest)

    def _read_list(self) -> tuple[list[str], int, list[list[str]]]:
        """Return the header, the index of its path column and the rows, with any columns that the user has added."""
        if not (self.list_path.exists() and self.list_path.stat().st_size):
            return list(_COLUMNS), 0, []
        header, columns, rows = read_raw_table(self.list_path)
        for name in _COLUMNS:
            if name not in columns:
                raise UserError(f"{self.list_path} no longer has the column {name}; restore it, or delete the file")
            header[columns[name]] = name
        return header, columns["path"], rows


def _is_under(cell: str, directory_name: str) -> bool:
    return cell.replace("\\", "/").startswith(f"{directory_name}/")


def _make_slug(text: str) -> str:
    """Return a short ASCII form of `text` that is valid in a file name on every system."""
    ascii_text = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return "-".join(re.findall(r"[a-z0-9]+", ascii_text.lower()))[:32] or "unnamed"


def _find_offset(entries: list[dict[str, Any]], max_number: int) -> int:
    """Return the lowest round offset at which the numbers up to `max_number` overlap none of `entries`."""
    offset = 0
    for entry in sorted(entries, key=lambda entry: entry["offset"]):
        if offset + max_number >= entry["offset"]:
            offset = ((entry["offset"] + entry["max_number"]) // _OFFSET_STEP + 1) * _OFFSET_STEP
    return offset
