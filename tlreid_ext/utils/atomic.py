"""Atomic file writes that keep what the destination is: its mode, its symlink, or its pipe."""

import os
import re
import secrets
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ..errors import UserError

if sys.platform != "win32":
    import fcntl

_TEMPORARY_SUFFIX = ".tlreid-partial"
_STANDARD_STREAMS = {"/dev/stdout": 1, "/dev/stderr": 2}


@contextmanager
def atomic_write(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Yield a file whose content reaches `path` only once it is complete.

    An existing file keeps its mode and owner, a symlink's target is replaced, and a pipe or device is written to.
    `durable` also calls fsync; turn it off for many small files that can be regenerated.
    """
    try:
        with _write_stream(path) if is_stream(path) else _replace_file(path, durable) as file:
            yield file
    except (OSError, RuntimeError) as error:
        # torch.save reports a failed or interrupted write as a RuntimeError.
        cause: BaseException | None = error
        while isinstance(cause, RuntimeError):
            cause = cause.__context__
        if isinstance(cause, KeyboardInterrupt | BrokenPipeError):
            raise cause from None
        if isinstance(cause, OSError):
            raise UserError(f"cannot write {path}: {cause.strerror or cause}") from error
        raise


def is_stream(path: Path) -> bool:
    """Return True for a pipe, a character device, or a name of an open descriptor such as /dev/stdout."""
    try:
        mode = os.stat(path).st_mode
    except OSError:
        return False
    return stat.S_ISFIFO(mode) or stat.S_ISCHR(mode) or get_descriptor(path) is not None


def get_descriptor(path: Path) -> int | None:
    """Return the file descriptor that `path` names, directly or through symlinks, or None."""
    name = os.path.abspath(path)
    if match := re.fullmatch(r"/(?:dev|proc/self)/fd/(\d+)", name):
        return int(match[1])
    if name not in _STANDARD_STREAMS and os.path.islink(name) and os.path.exists(name):
        return get_descriptor(Path(os.path.realpath(os.path.dirname(name)), os.readlink(name)))
    return _STANDARD_STREAMS.get(name)


def remove_abandoned_files(directory: Path) -> None:
    """Delete the temporary files of killed writers in `directory`. A live writer holds a lock on its own."""
    for path in directory.glob(f".*{_TEMPORARY_SUFFIX}"):
        with suppress(OSError), ExitStack() as stack:
            if sys.platform != "win32":  # Windows refuses to delete an open file
                fcntl.flock(stack.enter_context(path.open("r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()


@contextmanager
def _write_stream(path: Path) -> Iterator[BinaryIO]:
    with tempfile.TemporaryFile() as buffer:  # zip writers seek
        yield buffer
        buffer.seek(0)
        descriptor = get_descriptor(path)  # reopening it by name would truncate a file that the shell appends to
        with open(path if descriptor is None else os.dup(descriptor), "wb") as stream:
            shutil.copyfileobj(buffer, stream)


@contextmanager
def _replace_file(path: Path, durable: bool) -> Iterator[BinaryIO]:
    target = os.path.realpath(path) if os.path.islink(path) else os.fspath(path)
    directory = os.path.dirname(target) or os.curdir
    if not os.path.isdir(directory):
        os.makedirs(directory, exist_ok=True)
    temporary = os.path.join(directory, f".{secrets.token_hex(8)}{_TEMPORARY_SUFFIX}")
    with ExitStack() as stack:
        stack.callback(Path(temporary).unlink, missing_ok=True)
        with _open_temporary(temporary, stack) as file:
            _copy_permissions(target, file.name)
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
            if file.name != temporary:
                # src_dir_fd selects linkat(), which follows the link in /proc.
                os.link(file.name, temporary, src_dir_fd=file.fileno())
        os.replace(temporary, target)


def _open_temporary(path: str, stack: ExitStack) -> BinaryIO:
    """Open a file that stays locked until `stack` closes.

    Where the file system supports O_TMPFILE, it is not linked at `path` yet, so a kill leaves nothing behind.
    """
    if sys.platform == "win32":
        return open(path, "xb")
    while True:
        descriptor, name = None, path
        if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
            with suppress(OSError):
                descriptor = os.open(os.path.dirname(path), os.O_TMPFILE | os.O_WRONLY, 0o666)
                name = f"/proc/self/fd/{descriptor}"
        if descriptor is None:
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        stack.callback(os.close, descriptor)
        with suppress(OSError):  # without lock support, `remove_abandoned_files` deletes nothing
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        if os.path.exists(name):  # otherwise another process deleted it before the lock was taken
            return open(name, "wb")


def _copy_permissions(source: str, destination: str) -> None:
    try:
        status = os.stat(source)
    except FileNotFoundError:
        return
    if sys.platform != "win32":
        for owner in (-1, status.st_gid), (status.st_uid, -1):
            with suppress(OSError):  # only root may give a file away
                os.chown(destination, *owner)
    if stat.S_IMODE(os.stat(destination).st_mode) != stat.S_IMODE(status.st_mode):
        os.chmod(destination, stat.S_IMODE(status.st_mode))
