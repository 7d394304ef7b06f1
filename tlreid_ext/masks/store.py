"""A directory of masks that mirrors a directory of images."""

import hashlib
import os
import struct
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import putchunk

from ..data.images import UnreadableImageError, decode_image, read_bytes, read_image_size, read_skipping_errors
from ..errors import UserError, format_truncated_list
from ..utils.files import PathLike, atomic_write, check_version
from ..utils.log import logger
from ..utils.outputs import MASK_DIRECTORY
from ..utils.progress import track_progress
from .foreground import Mask as Mask
from .foreground import extract_foreground
from .naming import MaskNaming, infer_naming, list_image_names

FORMAT_VERSION = 1
MIN_FOREGROUND = 0.1
_MIN_UNUSABLE = 3  # a search with one or two queries proceeds even if their masks are empty
_MTIME_TOLERANCE_SECONDS = 2.0  # the timestamp resolution of FAT and zip


@dataclass(frozen=True)
class MaskMetadata:
    """The PNG text chunk of a generated mask: the segmenter's digest, the image's, and the foreground fraction."""

    segmenter: str
    image: str
    foreground: float

    def serialize(self) -> str:
        return f"{FORMAT_VERSION} {self.segmenter} {self.image} {self.foreground:.6f}"


def compute_image_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def is_empty(mask: Mask) -> bool:
    return int(np.count_nonzero(mask)) < MIN_FOREGROUND * mask.size


def compute_iou(first: Mask, second: Mask) -> float:
    """Return the intersection over union, or 1 if both masks are blank."""
    union = np.count_nonzero(first | second)
    return np.count_nonzero(first & second) / union if union else 1.0


def read_mask_metadata(path: Path) -> MaskMetadata | None:
    """Return the metadata of a mask file, or None if another tool made it."""
    return _parse_metadata(path, decode_image(path))


def _parse_metadata(path: Path, image: Image.Image) -> MaskMetadata | None:
    text = image.info.get("tlreid")
    if text is None:
        return None
    version, *fields = text.split()
    check_version(path, int(version), FORMAT_VERSION)
    return MaskMetadata(fields[0], fields[1], float(fields[2]))


def read_mask(path: Path, size: tuple[int, int]) -> Mask:
    """Return the foreground (H, W) of a mask file, resized to its image's `size` (width, height)."""
    image = decode_image(path)
    width, height = size
    if abs(image.width * height / (image.height * width) - 1) > 0.05:
        raise UserError(f"{path} is {image.height}x{image.width} but its image is {height}x{width}; make it again")
    mask = _get_foreground(path, image)
    return mask if image.size == size else np.array(Image.fromarray(mask).resize(size, Image.Resampling.NEAREST))


def _get_foreground(path: Path, image: Image.Image) -> Mask:
    mask = np.asarray(image) > 0 if "tlreid" in image.info and image.mode == "L" else extract_foreground(image)
    if mask is None:
        raise UserError(f"{path} has no uniform background, so it is a photograph; give the directory of the masks")
    return mask


def _is_inverted(mask: Mask) -> bool:
    """Return True if the foreground covers the left and right edges, and much less of the center."""
    height, width = mask.shape
    center = mask[height // 4 : height - height // 4, width // 3 : width - width // 3]
    return bool(mask[:, [0, -1]].mean() > max(0.8, center.mean() + 0.4))


class MaskStore:
    """The mask of `images/a/b.jpg` is `directory/a/b.png`, or as `naming` says."""

    def __init__(self, directory: PathLike, images: PathLike, naming: MaskNaming | None = None) -> None:
        self.naming = naming or MaskNaming()
        self.directory = Path(directory).expanduser()
        self.images = Path(os.path.abspath(images))
        if self.images.is_file():
            self.images = self.images.parent

    @classmethod
    def locate(cls, directory: PathLike, paths: Sequence[Path]) -> "MaskStore":
        """Return the store in `directory` for `paths`, whichever ancestor it mirrors and however it names its files."""
        if not Path(directory).expanduser().is_dir():
            raise UserError(f"no mask directory at {directory}; make it with `tlreid make-masks`")
        common = Path(os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path in paths]))
        sample = paths[:: max(1, len(paths) // 50)]
        candidates = [cls(directory, parent) for parent in (common, *common.parents)]
        store = max(candidates, key=lambda candidate: sum(map(candidate._has_mask, sample)))
        best_count = sum(map(store._has_mask, sample))
        if best_count < len(sample) and not store._has_manifest():
            for candidate in candidates:
                naming, count = infer_naming([(path, candidate.get_mask_path(path).parent) for path in sample])
                if count > best_count:
                    store, best_count = cls(directory, candidate.images, naming), count
        return store

    def _has_mask(self, image_path: Path) -> bool:
        mask_path = self.get_mask_path(image_path)
        return mask_path.is_file() and not (os.path.exists(image_path) and mask_path.samefile(image_path))

    def _has_manifest(self) -> bool:
        return (self.directory / MASK_DIRECTORY.manifest_name).exists()

    @cached_property
    def _prefix(self) -> str:
        return os.path.join(self.images, "")

    def get_mask_path(self, image: Path) -> Path:
        return Path(self._format_mask_path(image))

    def find_existing_masks(self, paths: Sequence[Path]) -> dict[Path, Path]:
        """Return the mask path of each image in `paths` that has a file there."""
        if not os.path.isdir(self.directory):
            return {}
        return {path: Path(name) for path in paths if os.path.exists(name := self._format_mask_path(path))}

    def _format_mask_path(self, image: Path) -> str:
        absolute = os.path.abspath(image)
        if not absolute.startswith(self._prefix):
            raise UserError(f"{image} is outside {self.images}, the directory that {self.directory} mirrors")
        directory, name = os.path.split(absolute.removeprefix(self._prefix))
        return os.path.join(self.directory, directory, self.naming.format_name(name))

    def check_unique_mask_paths(self, paths: Sequence[Path]) -> None:
        if self.naming.keeps_extension:
            return
        stems = {path: os.path.splitext(path)[0] for path in paths}
        counts = Counter(stems.values())
        if shared := sorted(path for path, stem in stems.items() if counts[stem] > 1):
            raise UserError(
                f"{format_truncated_list(shared, 2)} differ only in suffix and would share a mask; rename one"
            )

    def check(self, paths: Sequence[Path]) -> int:
        """Raise unless every image has a current mask and most masks are usable. Log and return the empty count."""
        self.check_unique_mask_paths(paths)
        if missing := [path for path in paths if not self._has_mask(path)]:
            examples = format_truncated_list(list(map(self.get_mask_path, missing)), 2)
            hint = self._format_missing_hint(paths, missing)
            raise UserError(f"{len(missing):,} of {len(paths):,} masks are missing ({examples}); {hint}")
        stale, foreign, empty, inverted = [], [], [], []
        for path in track_progress(paths, "checking masks"):
            image = decode_image(mask_path := self.get_mask_path(path))
            if metadata := _parse_metadata(mask_path, image):
                if metadata.image != compute_image_digest(read_bytes(path)):
                    stale.append(path)
            else:
                foreign.append((path, path.stat().st_mtime, mask_path.stat().st_mtime))
            if is_empty(mask := _get_foreground(mask_path, image)):
                empty.append(mask_path)
            elif not metadata and _is_inverted(mask):
                inverted.append(mask_path)
        if stale:
            raise UserError(
                f"{len(stale):,} image(s) changed after their masks were made ({format_truncated_list(stale, 2)}); "
                "run `tlreid make-masks` again"
            )
        self._check_modification_times(foreign)
        for unusable, problem, hint in (
            (empty, f"are empty, with under {MIN_FOREGROUND:.0%} foreground", "make them with another segmenter"),
            (inverted, "are inverted, with foreground around the person", "save them with background 0"),
        ):
            if len(unusable) > len(paths) / 2 and len(unusable) >= _MIN_UNUSABLE:
                examples = format_truncated_list(unusable, 2)
                raise UserError(f"{len(unusable):,} of {len(paths):,} masks {problem} ({examples}); {hint}")
        if empty:
            logger.info(f"{len(empty):,} of {len(paths):,} masks are empty ({format_truncated_list(empty, 1)}).")
        return len(empty)

    def _format_missing_hint(self, paths: Sequence[Path], missing: Sequence[Path]) -> str:
        """Return the cause and the remedy. `make-masks` is the remedy only where no other tool's masks are."""
        mask_paths = {os.path.realpath(self.get_mask_path(path)) for path in paths}
        if any(os.path.realpath(path) in mask_paths for path in missing):
            return f"{self.directory} holds the images themselves; keep the masks in a directory of their own"
        if not self._has_manifest():
            for directory, _, _ in self.directory.walk():
                unmatched = (directory / name for name in sorted(list_image_names(directory)))
                example = next((path for path in unmatched if os.path.realpath(path) not in mask_paths), None)
                if example and len(missing) == len(paths):
                    return (
                        f"{self.directory} holds files such as {example}; give each its image's name and subdirectory"
                    )
                if example or len(missing) < len(paths):
                    return "add them with the tool that made the others, or run `tlreid make-masks` with another --out"
        return f"run `tlreid make-masks {self.images} --out {self.directory}`"

    def check_readable(self, paths: Sequence[Path], skipped: list[UnreadableImageError]) -> list[Path]:
        """Run `check` and return `paths`, without the unreadable images that lack a mask, which go to `skipped`."""
        unmasked = {path for path in paths if not self.get_mask_path(path).is_file()}
        decoded = read_skipping_errors(lambda path: decode_image(path).size, sorted(unmasked), skipped)
        unreadable = unmasked - {path for path, _ in decoded}
        paths = [path for path in paths if path not in unreadable]
        self.check(paths)
        return paths

    def _check_modification_times(self, foreign: list[tuple[Path, float, float]]) -> None:
        """Raise if masks are older than their images. Other tools' masks have no image digest to compare."""
        newer = [
            path for path, image_mtime, mask_mtime in foreign if image_mtime > mask_mtime + _MTIME_TOLERANCE_SECONDS
        ]
        if len(newer) == len(foreign) > 20:
            logger.info(
                f"Every image is newer than its mask in {self.directory}; taking the images to be a fresh copy."
            )
        elif newer:
            raise UserError(
                f"{len(newer):,} mask(s) in {self.directory} are older than their images "
                f"({format_truncated_list(newer, 2)}); make them again, or `touch` them if the images were only copied"
            )

    def read(self, image: Path, size: tuple[int, int]) -> Mask:
        try:
            return read_mask(self.get_mask_path(image), size)
        except UnreadableImageError as error:  # callers skip unreadable images, but must not skip masks
            raise UserError(str(error)) from error

    def compute_mean_iou(self, other: "MaskStore", paths: Sequence[Path]) -> float:
        """Return the mean IoU of the two stores' masks, over the images whose mask in `other` is not empty."""
        other.check(paths)
        ious = []
        for path in paths:
            size = read_image_size(path)[::-1]
            if not is_empty(reference := other.read(path, size)):
                ious.append(compute_iou(self.read(path, size), reference))
        if not ious:
            raise UserError(
                f"every mask in {other.directory} is empty, so an IoU is undefined; compare with other masks"
            )
        return float(np.mean(ious))

    def write(self, image: Path, mask: Mask, metadata: MaskMetadata) -> None:
        """Write an 8-bit grayscale PNG. Rows are unfiltered, which is several times as fast as Pillow's encoder."""
        height, width = mask.shape
        rows = np.zeros((height, 1 + width), np.uint8)  # each row starts with its filter type
        np.multiply(mask, np.uint8(255), out=rows[:, 1:])
        with atomic_write(self.get_mask_path(image), durable=False) as file:
            file.write(b"\x89PNG\r\n\x1a\n")
            putchunk(file, b"IHDR", struct.pack(">IIB4x", width, height, 8))
            putchunk(file, b"tEXt", b"tlreid\0", metadata.serialize().encode())
            putchunk(file, b"IDAT", zlib.compress(rows.data, 1))
            putchunk(file, b"IEND")


def remove_background(image: Image.Image, mask: Mask) -> Image.Image:
    """Zero the background (eq. 12). An empty mask keeps the image, since all-black images would match each other."""
    return image if is_empty(mask) else Image.fromarray(np.asarray(image) * mask[..., None])
