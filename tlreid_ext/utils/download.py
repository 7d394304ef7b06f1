"""Atomic downloads: the target exists only once it is complete and verified."""

from collections.abc import Callable, Sequence
from pathlib import Path

import gdown
from filelock import FileLock
from requests import RequestException

from ..errors import UserError, get_first_line
from .files import atomic_write, check_writable, lock_directory


def download_file(url: str, target: Path, is_valid: Callable[[Path], bool]) -> None:
    with atomic_write(target) as file:
        try:
            gdown.download(url, file, use_cookies=False, timeout=60, log_messages={"output": f"To: {target}\n"})
        except (gdown.DownloadError, RequestException) as error:
            raise UserError(f"cannot download {url} ({get_first_line(error)}); try again later") from error
        file.flush()
        if not is_valid(Path(file.name)):
            raise UserError(
                f"{url} sent something else instead of {target.name}, perhaps a quota page; try again later"
            )


def download_once(urls: Sequence[str], target: Path, is_valid: Callable[[Path], bool]) -> None:
    """Download `target` from the first of `urls` that serves a valid file, unless it exists.

    Of several processes, one downloads and the others wait for it.
    """
    if target.exists():
        return
    check_writable(target)
    with FileLock(target.parent / ".tlreid-download-lock"), lock_directory(target.parent):
        failures = []
        for url in urls:
            try:
                if not target.exists():
                    download_file(url, target, is_valid)
                return
            except UserError as error:
                failures.append(str(error).removesuffix("; try again later"))
    raise UserError(f"{'; '.join(failures)}; try again later, or save the file as {target}")
