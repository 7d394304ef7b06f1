"""Finding and decoding images."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from io import BytesIO
from itertools import batched
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from ..errors import UserError, format_truncated_list, get_first_line
from ..utils.files import OUTPUT_MARKER, PathLike
from ..utils.log import logger
from ..utils.progress import prefetch_map

SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", ".avif"}
    | {".heic", ".heif"}
)
MAX_PIXELS = 64_000_000
MASKS_MANIFEST = "tlreid-masks.json"
# Pillow detects the format from the content, and would pass a PostScript file named .jpg to Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM", "AVIF")
_DECODER_ERRORS = (ValueError, SyntaxError, EOFError, RuntimeError, RuntimeWarning)

Pixels = NDArray[np.uint8]

_OUTPUT_MANIFESTS = frozenset({MASKS_MANIFEST, "gallery.json"})
_SYSTEM_FILES = frozenset({"__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini"})
_NUMBERED_TOKEN = re.compile(r"[^\W_]*\d[^\W_]*")
_MASK_WORD = re.compile(r"(?<![a-z])(masks?|segs?|segmentations?|parsing)(?![a-z])", re.IGNORECASE)
_MASK_ENDING = re.compile(r"([_.-]mask)?\.png$", re.IGNORECASE)


class UnreadableImageError(UserError):
    """An image cannot be decoded. Jobs on a directory skip and report it; all other jobs fail."""


def is_ignored_file(name: str) -> bool:
    """Return True for hidden files and for the metadata that file managers, archivers and NAS devices write."""
    return name.startswith(".") or name in _SYSTEM_FILES


@dataclass
class DirectoryScan:
    """The sorted image paths under a directory, and the relative paths that were skipped, by reason."""

    paths: list[Path] = field(default_factory=list)
    skipped: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))


def format_skipped(skipped: dict[str, list[str]]) -> str:
    return "; ".join(
        f"{len(names):,} {reason} ({format_truncated_list(names, 2)})" for reason, names in skipped.items() if names
    )


def list_images(source: PathLike) -> list[Path]:
    """Return the sorted image paths under the directory `source`, or `source` itself if it is a file."""
    return [Path(source)] if os.path.isfile(source) else scan_directory(source).paths


def scan_directory(root: PathLike, mask_directories: Iterable[PathLike] = ()) -> DirectoryScan:
    """Find the input images under `root`. Masks, galleries, figures and files of other types are skipped."""
    root = Path(root)
    if not os.path.isdir(root):
        raise UserError(f"{root} does not exist")
    excluded = {os.path.realpath(directory) for directory in mask_directories}
    has_inline_masks = os.path.realpath(root) in excluded
    scan, image_paths, visited = DirectoryScan(), list[str](), set[str]()
    for directory, subdirectories, names in root.walk(on_error=_raise_listing_error, follow_symlinks=True):
        relative_prefix = os.path.join(*directory.parts[len(root.parts) :], "")
        prefix, real_path = os.path.join(root, relative_prefix), os.path.realpath(directory)
        if real_path in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        if relative_prefix and (real_path in excluded or _is_output_directory(str(directory), names)):
            scan.skipped["mask or output directories"].append(relative_prefix)
            subdirectories.clear()
            continue
        subdirectories[:] = sorted(name for name in subdirectories if not is_ignored_file(name))
        image_names = []
        for name in sorted(name for name in names if not is_ignored_file(name)):
            if os.path.splitext(name)[1].lower() in SUFFIXES:
                image_names.append(name)
            else:
                scan.skipped["files of other types"].append(relative_prefix + name)
        derived = set() if MASKS_MANIFEST in names else _find_derived_images(prefix, relative_prefix, image_names)
        if has_inline_masks:
            derived |= _find_inline_masks(image_names)
        scan.skipped["masks or figures"] += [relative_prefix + name for name in sorted(derived)]
        image_paths += [prefix + name for name in image_names if name not in derived]
    if not image_paths:
        skipped = format_skipped(scan.skipped)
        raise UserError(
            f"no images in {root} (looked for {' '.join(sorted(SUFFIXES))})" + (skipped and f"; skipped {skipped}")
        )
    scan.paths = [Path(path) for path in sorted(image_paths)]
    return scan


def _is_output_directory(directory: str, names: list[str]) -> bool:
    if directory.endswith("-figures") and os.path.isfile(directory.removesuffix("-figures") + ".html"):
        return True
    if "gallery.json" in names and any(os.path.splitext(name)[1].lower() in SUFFIXES for name in names):
        return False  # the annotations of a data set; a gallery directory contains no images
    return not _OUTPUT_MANIFESTS.isdisjoint(names)


def _find_derived_images(prefix: str, relative_prefix: str, names: list[str]) -> set[str]:
    """Return the names of masks and figures.

    Names that differ only in their numbers form a series. A series whose first and last files are inputs is not opened
    any further, so the cost grows with the number of directories and not with that of images.
    """
    series = defaultdict(list)
    for name in names:
        series[_NUMBERED_TOKEN.sub("0", name)].append(name)

    def is_derived(name: str) -> bool:
        return _is_derived_image(prefix + name, relative_prefix + name)

    candidates = (group for group in series.values() if any(map(is_derived, {group[0], group[-1]})))
    return {name for group in candidates for name in group if is_derived(name)}


def _is_derived_image(path: str, relative_path: str) -> bool:
    """Return True if the header has this package's marker, or is that of a single-channel PNG named as a mask."""
    if not os.path.isfile(path):  # opening a FIFO would block
        return False
    try:
        with open(path, "rb", buffering=0) as file:
            header = file.read(1024)
    except OSError:  # reported when the image is decoded
        return False
    is_single_channel_png = header.startswith(b"\x89PNG") and header[25:26] in (b"\0", b"\3")
    has_marker = OUTPUT_MARKER.encode() in header or b"tEXttlreid\0" in header
    return has_marker or (is_single_channel_png and _MASK_WORD.search(relative_path) is not None)


def _find_inline_masks(names: list[str]) -> set[str]:
    """Return the names such as `x.png` and `x_mask.png` that are beside an image `x`."""
    image_names = {os.path.splitext(name)[0]: name for name in sorted(names, key=lambda name: name[-4:] != ".png")}
    return {name for name in names if image_names.get(_MASK_ENDING.sub("", name), name) != name}


def _raise_listing_error(error: OSError) -> None:
    raise UserError(f"cannot list {error.filename}: {error.strerror}")


@contextmanager
def _convert_read_errors(path: PathLike) -> Iterator[None]:
    try:
        yield
    except Image.UnidentifiedImageError as error:
        raise UnreadableImageError(f"cannot read {path}: it is empty or not an image") from error
    except (OSError, Image.DecompressionBombError, *_DECODER_ERRORS) as error:
        cause = getattr(error, "strerror", None) or get_first_line(error)
        raise UnreadableImageError(f"cannot read {path}: {cause}") from error


def read_bytes(path: PathLike) -> bytes:
    with _convert_read_errors(path), open(path, "rb") as file:
        return file.read()


def _open_image(source: PathLike | BytesIO) -> Image.Image:
    try:
        return Image.open(source, formats=_FORMATS)
    except Image.UnidentifiedImageError as error:
        # The class is used directly, because registering it would change `Image.open` for the whole process.
        from pillow_heif import HeifImageFile

        try:
            return HeifImageFile(BytesIO(source.getvalue()) if isinstance(source, BytesIO) else os.fspath(source))
        except SyntaxError:
            raise error from None


def decode_image(path: PathLike, content: bytes | None = None) -> Image.Image:
    """Return the image in its stored mode, after EXIF orientation. `content` is the file, if already read."""
    with _convert_read_errors(path), _open_image(path if content is None else BytesIO(content)) as image:
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"{image.height}x{image.width} is over the limit of {MAX_PIXELS:,} pixels")
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return image


def read_image_size(path: PathLike) -> tuple[int, int]:
    """Return the height and width after EXIF orientation, from the header alone."""
    with _convert_read_errors(path), _open_image(path) as image:
        is_transposed = image.getexif().get(ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
        # Pillow has already applied the orientation to the size of a TIFF.
        return image.size if is_transposed and image.format != "TIFF" else image.size[::-1]


def _scale_to_8_bits(image: Image.Image) -> Image.Image:
    """Convert mode I, I;16 or F, taking the smallest of 1, 255 and 65,535 that fits the values as white."""
    values = np.asarray(image)
    minimum, maximum = float(values.min()), float(values.max())
    levels = (1, 255, 65535) if image.mode == "F" else (255, 65535)
    white = next((level for level in levels if maximum <= 1.2 * level), None)  # resampling overshoots
    if white is None or minimum < -0.2 * white:
        raise UserError(f"mode {image.mode} values span {minimum:g} to {maximum:g}; scale to 0-1, 0-255 or 0-65535")
    scaled = values // 256 if white == 65535 else (values * (255 / white)).round()
    return Image.fromarray(scaled.clip(0, 255).astype(np.uint8))


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Convert to 8-bit RGB, with transparency composited over white."""
    if image.mode.startswith(("I", "F")):
        image = _scale_to_8_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def read_image(path: PathLike, content: bytes | None = None) -> Image.Image:
    """Return the image as 8-bit RGB, with its EXIF orientation applied."""
    image = decode_image(path, content)
    with _convert_read_errors(path):
        return convert_to_rgb(image)


def resize_image(image: Image.Image, size: tuple[int, int]) -> Pixels:
    """Return pixels of shape (height, width, ...), resampled as torchreid's test transform does."""
    return np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR))


def log_skipped(errors: Iterable[UnreadableImageError]) -> None:
    for error in errors:
        logger.info(f"Skipped: {error}")


def read_all_images[T](paths: Sequence[Path], read: Callable[[Path], T] = read_image) -> Iterator[T]:  # type: ignore[assignment]
    """Read every image, and at the end raise one error for all that could not be read."""
    failures: list[UnreadableImageError] = []
    for _, result in read_skipping_errors(read, paths, failures):
        yield result
    if failures:
        raise UnreadableImageError(
            f"{len(failures):,} unreadable image(s), to replace or remove: {format_truncated_list(failures)}"
        )


def read_skipping_errors[T, R](
    read: Callable[[T], R], items: Iterable[T], failures: list[UnreadableImageError]
) -> Iterator[tuple[T, R]]:
    """Yield each item with `read(item)`, prefetched on threads. Append the errors of unreadable ones to `failures`."""

    def try_read(item: T) -> tuple[T, R | UnreadableImageError]:
        try:
            return item, read(item)
        except UnreadableImageError as error:
            return item, error

    for chunk in prefetch_map(lambda chunk: [try_read(item) for item in chunk], batched(items, 32)):
        for item, result in chunk:
            if isinstance(result, UnreadableImageError):
                failures.append(result)
            else:
                yield item, result
