"""Writing files so that a kill, a full disk or a second writer never damages what is stored."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..errors import UserError, get_first_line
from .atomic import atomic_write as atomic_write
from .atomic import is_stream, remove_abandoned_files

PathLike = str | os.PathLike[str]
OUTPUT_MARKER = "tlreid-output"  # the PNG text chunk or JPEG comment of every figure
_LOCK_NAME = ".tlreid-lock"


def check_writable(path: Path) -> None:
    """Create the directory of an output file and delete what a killed writer left there, or raise `UserError`."""
    if is_stream(path):
        return
    if path.is_dir():
        raise UserError(f"cannot write {path}: it is a directory; name a file")
    directory = Path(os.path.realpath(path)).parent
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror} ({error.filename})") from error
    if not os.access(directory, os.W_OK):
        raise UserError(f"cannot write {path}: the directory {directory} is read-only")
    if path.exists() and not os.access(path, os.W_OK):
        raise UserError(f"cannot write {path}: the file is read-only")
    remove_abandoned_files(directory)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Lock `directory` against other writers, and delete the temporary files that a killed one left."""
    lock_file = directory / _LOCK_NAME
    check_writable(lock_file)
    try:
        lock = FileLock(lock_file).acquire(blocking=False)
    except Timeout:
        raise UserError(f"another process is writing to {directory}; wait, or choose another directory") from None
    with lock:
        for parent, children, _ in directory.walk():
            children[:] = [name for name in children if not os.path.exists(parent / name / _LOCK_NAME)]
            remove_abandoned_files(parent)
        yield


def find_common_root(directory: PathLike, paths: Iterable[Path]) -> Path:
    """Return the absolute `directory`, or its nearest ancestor that also contains all of `paths`."""
    root = os.path.abspath(directory)
    root = os.path.dirname(root) if os.path.isfile(root) else root
    return Path(os.path.commonpath([root, *{os.path.dirname(os.path.abspath(path)) for path in paths}]))


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode(errors="replace"))


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged: {get_first_line(error)}") from error


def read_text(path: Path) -> str:
    """Return the text of a file in UTF-8 or, with a byte order mark, UTF-16."""
    content = path.read_bytes()
    try:
        return content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: this is not UTF-8 text; save the file as UTF-8") from error


def check_version(source: object, version: object, max_version: int) -> None:
    """Raise `UserError` unless `version` is an integer from 1 to `max_version`."""
    if not isinstance(version, int) or not 1 <= version <= max_version:
        raise UserError(
            f"{source} has format version {version}, and this release reads up to {max_version}; upgrade tlreid_ext"
        )


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_cache_directory() -> Path:
    """Return the directory of downloads and cached features: `$TLREID_CACHE`, or the user's cache directory."""
    from platformdirs import user_cache_path

    directory = Path(os.environ.get("TLREID_CACHE") or user_cache_path("tlreid"))
    with suppress(OSError):  # a download reports this as an error, and the feature cache as a warning
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return directory
