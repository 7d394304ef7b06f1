"""What a gallery stores about an image, and finding its file after the gallery has moved."""

import filecmp
import json
import os
import unicodedata
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from ..data.records import JUNK_IDENTITY
from ..masks.store import compute_image_digest
from ..utils.files import PathLike

# The stored keys, which are also the names of the fields.
_TEXT_KEYS = "identity", "camera", "track", "digest", "file_digest", "cache_tags"
_PATH_KEYS = "path", "real_path", "root", "origin"


@dataclass(frozen=True, slots=True)
class ImageRecord:
    """An image of a gallery. A field that is unknown is empty, as are all paths of an image added as an array.

    Attributes:
        path: The absolute path under which the file was added.
        real_path: `path` with the symlinks in its directory resolved.
        root: The directory that was indexed, or the mount point below it that contains the file.
        origin: The absolute path that the gallery had when the file was added.
        digest: Of the file followed by its mask's, which together determine the features.
        file_digest: Of the file alone.
        cache_tags: The tags of the image's entries in the feature cache, separated by spaces. None if the image was
            indexed in format 1, which did not record them.
    """

    identity: str = ""
    camera: str = ""
    track: str = ""
    path: str = ""
    real_path: str = ""
    root: str = ""
    origin: str = ""
    digest: str = ""
    file_digest: str = ""
    cache_tags: str | None = ""

    def serialize(self) -> bytes:
        stored = {key: getattr(self, key) for key in _TEXT_KEYS}
        stored |= {key: encode_path(getattr(self, key)) for key in _PATH_KEYS}
        return json.dumps({key: value for key, value in stored.items() if value != ""}).encode()

    @classmethod
    def deserialize(cls, content: bytes) -> Self:
        stored = json.loads(content)
        paths = {key: decode_path(stored[key]) for key in _PATH_KEYS if key in stored}
        return cls(**{key: stored[key] for key in _TEXT_KEYS if key in stored}, **paths)

    def inherit_labels(self, previous: "ImageRecord") -> Self:
        """Return a copy whose unknown labels are those of `previous`."""
        return replace(
            self,
            identity=self.identity or previous.identity,
            camera=self.camera or previous.camera,
            track=self.track or previous.track,
        )

    def locate_file(self, directory: Path) -> Path | None:
        """Return the file's path for a gallery in `directory`, which may have been moved or copied with its images."""
        if not self.path:
            return None
        path, moved_path = Path(self.path), Path(rebase_path(self.path, self.origin, directory))
        if not os.path.exists(path):
            return next((other for other in (moved_path, Path(self.real_path)) if os.path.exists(other)), path)
        with suppress(OSError):
            if not moved_path.samefile(path) and filecmp.cmp(moved_path, path, shallow=False):
                return moved_path
        return path

    def differs_from(self, path: Path) -> bool:
        """Return True if `path` is a readable file with other content than was indexed."""
        with suppress(OSError):
            if self.file_digest and path.is_file():
                return compute_image_digest(path.read_bytes()) != self.file_digest
        return False


def normalize_label(label: object) -> str:
    """Return an identity, camera or track as NFC text. None gives an empty string."""
    return "" if label is None else unicodedata.normalize("NFC", str(label))


def normalize_identity(identity: object) -> str:
    """Call `normalize_label`, and treat the junk identity as unknown."""
    text = normalize_label(identity)
    return "" if text == JUNK_IDENTITY else text


def rebase_path(path: str, old_directory: PathLike, new_directory: PathLike) -> str:
    """Return where `path` is if it has moved together with `old_directory` to `new_directory`."""
    if os.fspath(old_directory) == os.fspath(new_directory) or Path(path).drive != Path(old_directory).drive:
        return path
    return os.path.normpath(os.path.join(new_directory, os.path.relpath(path, old_directory)))


def resolve_parent(path: PathLike) -> str:
    """Return the absolute `path` with the symlinks in its directory resolved. The last component may be absent."""
    directory, name = os.path.split(os.path.abspath(path))
    return os.path.join(os.path.realpath(directory), name)


def is_within(path: str, directory: str) -> bool:
    return path == directory or path.startswith(os.path.join(directory, ""))


def encode_path(path: PathLike) -> str:
    """Return the path's bytes read as UTF-8, so that the stored text does not depend on the locale."""
    return os.fsencode(path).decode("utf-8", "surrogateescape")


def decode_path(text: str) -> str:
    return os.fsdecode(text.encode("utf-8", "surrogateescape"))
