"""Labels in the file names of Market-1501, DukeMTMC-reID, VeRi, LTCC, MSMT17 and MARS."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path

from ..errors import UserError, format_truncated_list
from .records import JUNK_IDENTITY, Record

_MARKET_NAME = re.compile(r"(.+?)_c(\d+)(?![a-rt-z])", re.IGNORECASE)
_LTCC_NAME = re.compile(r"(\d{3})_(\d{1,2})_c(\d{1,2})_\d+\.\w+$")
_MSMT17_NAME = re.compile(r"(\d{4})_\d{3}_(\d{2})_\d{4}(?:morning|noon|afternoon)_")
_MARS_NAME = re.compile(r"(\d{4}|00-1)C(\d)T(\d{4})F(\d+)\.\w+$")
_INTEGER = re.compile(r"-?\d+")


def parse_market_name(path: Path) -> Record | None:
    """Parse `0042_c12s1_...jpg` as identity 42 and camera 12. Only the file name is used."""
    match = _MARKET_NAME.match(path.name)
    if match is None:
        return None
    identity, camera = match.groups()
    identity = str(int(identity)) if _INTEGER.fullmatch(identity) else unicodedata.normalize("NFC", identity)
    return Record(path, identity, str(int(camera)))


def parse_file_name(path: Path) -> Record | None:
    """Return the labels of an LTCC, MSMT17, MARS or Market-style name, or None for any other name."""
    if match := _LTCC_NAME.match(path.name):
        return Record(path, str(int(match[1])), str(int(match[3])), clothes=str(int(match[2])))
    if match := _MSMT17_NAME.match(path.name):
        return Record(path, str(int(match[1])), str(int(match[2])))
    if match := _MARS_NAME.match(path.name):
        identity = JUNK_IDENTITY if match[1] == "00-1" else str(int(match[1]))
        # MARS numbers the tracks of each identity from 1, and a track id must be unique within its camera.
        return Record(path, identity, match[2], f"{identity}/{int(match[3])}", int(match[4]))
    return parse_market_name(path)


def parse_cameras(paths: Sequence[Path]) -> list[str]:
    """Return the camera in each file name, or all empty unless every name has one."""
    cameras = []
    for path in paths:
        if (record := parse_file_name(path)) is None:
            return [""] * len(paths)
        cameras.append(record.camera)
    return cameras


def count_common_directories(paths: Iterable[Path]) -> int:
    """Return the number of leading directories that all `paths` share. They may be relative or absolute."""
    levels = zip(*{path.parts[:-1] for path in paths}, strict=False)
    return sum(1 for _ in takewhile(lambda names: len(set(names)) == 1, levels))


def read_market_names(paths: list[Path]) -> list[Record]:
    """Return the labels of images with Market-style names, without the junk images."""
    records = [parse_market_name(path) for path in paths]
    if unparsed := [path for path, record in zip(paths, records, strict=True) if record is None]:
        raise UserError(
            f"cannot tell the identity of {format_truncated_list(unparsed, 2)}; name images like 0042_c1_1.jpg"
        )
    return [record for record in records if record and record.identity != JUNK_IDENTITY]
