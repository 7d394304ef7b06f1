"""Paths as a page shows them: relative to the data, and without the other directories of the machine."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from ..utils.files import PathLike

_LIST_ITEM = re.compile(r"""'[^']*'|"[^"]*"|[^][(),'"\s][^][(),'"]*""")
_ABSOLUTE_PATH = re.compile(r"""(?<![^\s('"=])(?:~|\.\.?|[A-Za-z]:)?[/\\][^\s,;()'"]+""")


def get_name(path: PathLike) -> str:
    """Return the last component of `path`, or "~" for the home directory, whose name is the user's."""
    absolute = os.path.abspath(os.path.expanduser(path))
    return "~" if absolute == os.path.expanduser("~") else os.path.basename(absolute) or "."


def strip_directories(argument: str) -> str:
    """Reduce a path, or each path of a list such as `['/a/b', '/c']`, to its last component. Other text is kept."""
    if argument.startswith("hf://") or not ("/" in argument or os.sep in argument):
        return argument
    if argument[0] + argument[-1] in ("[]", "()"):
        return _LIST_ITEM.sub(lambda item: repr(strip_directories(item[0].strip("'\" "))), argument)
    return get_name(argument)


def find_data_directories(paths: Iterable[Path], source: Path | None = None) -> list[Path]:
    """Return the common directory of `paths`, or several if that would be a home or a top-level directory.

    If all of `paths` are under `source`, or beside or below the list that it names, that directory is returned.
    """
    directories = {Path(os.path.abspath(name)) for name in {os.path.dirname(path) for path in paths}}
    if source:
        root = Path(os.path.abspath(source.parent if source.is_file() else source))
        if not _is_system_directory(root) and all(directory.is_relative_to(root) for directory in directories):
            return [root]
    return _group_directories(directories, 1)


def _is_system_directory(directory: Path) -> bool:
    """Return True if paths relative to `directory` would show the layout of the machine, and not that of the data."""
    return len(directory.parts) <= 2 or Path(os.path.expanduser("~")).is_relative_to(directory)


def _group_directories(directories: set[Path], depth: int) -> list[Path]:
    """Return the roots of `directories`, which are grouped by their first `depth` components."""
    groups, roots = defaultdict(set), []
    for directory in directories:
        groups[directory.parts[:depth]].add(directory)
    for group in groups.values():
        common = Path(os.path.commonpath(group))
        if not _is_system_directory(common):
            roots.append(common)
        else:
            roots += [common] * (common in group) + _group_directories(group - {common}, len(common.parts) + 1)
    return sorted(roots)


class PathFormatter:
    """Formats paths relative to the data's `roots`. With several, or with `names_root`, a path starts with its root."""

    def __init__(self, roots: Iterable[PathLike], *, names_root: bool = False) -> None:
        self._roots = {Path(os.path.abspath(root)) for root in roots}
        self._names_root = names_root or len(self._roots) > 1
        self._prefixes: dict[str, str] = {}

    def format_path(self, path: Path) -> str:
        """Return `path` relative to the nearest root above it, or only its name if there is none."""
        directory, name = os.path.split(path)
        if directory not in self._prefixes:
            self._prefixes[directory] = self._format_directory(directory)
        return self._prefixes[directory] + name

    def _format_directory(self, directory: str) -> str:
        absolute = Path(os.path.abspath(directory))
        root = next((parent for parent in (absolute, *absolute.parents) if parent in self._roots), absolute)
        prefix = [get_name(root)] if self._names_root and root in self._roots and root.name else []
        return "".join(f"{part}/" for part in (*prefix, *absolute.relative_to(root).parts))


def strip_directories_in_text(text: str, paths: Iterable[Path]) -> str:
    """Reduce the paths in a sentence to their names. Those in a directory of `paths` may contain spaces."""
    if os.sep not in text:
        return text
    for directory in sorted({os.path.dirname(path) for path in paths} - {""}, key=len, reverse=True):
        text = text.replace(os.path.join(directory, ""), "")
    return _ABSOLUTE_PATH.sub(lambda path: get_name(path[0]), text)
