"""Making the masks of a directory."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ..data.images import (
    MASKS_MANIFEST,
    Pixels,
    UnreadableImageError,
    decode_image,
    list_images,
    read_bytes,
    read_image,
    read_skipping_errors,
    resize_image,
)
from ..errors import UserError, format_truncated_list
from ..utils.device import get_max_batch_pixels
from ..utils.distributed import gather_results, get_local_shard, lock_directory_on_rank_zero, run_on_rank_zero
from ..utils.files import PathLike, check_version, find_common_root, read_json, write_json
from ..utils.log import logger
from ..utils.outputs import CONTACT_SHEET_NAME, MASK_DIRECTORY, check_output, read_header
from ..utils.progress import prefetch_map, track_progress
from ..utils.threads import map_concurrently
from .foreground import extract_foreground
from .naming import list_image_names
from .segmenter import Segmenter
from .store import (
    FORMAT_VERSION,
    MIN_FOREGROUND,
    Mask,
    MaskMetadata,
    MaskStore,
    compute_image_digest,
    read_mask_metadata,
)


@dataclass
class MaskReport:
    """The result of `make_masks`. `foreground` maps each image that has a mask to its foreground fraction."""

    store: MaskStore
    created_count: int = 0
    foreground: dict[Path, float] = field(default_factory=dict)
    skipped: list[UnreadableImageError] = field(default_factory=list)

    @property
    def empty(self) -> list[Path]:
        return [path for path, fraction in self.foreground.items() if fraction < MIN_FOREGROUND]


@dataclass
class _PendingImage:
    path: Path
    digest: str
    size: tuple[int, int]
    pixels: Pixels


def make_masks(
    images: PathLike,
    out: PathLike,
    segmenter: Segmenter,
    *,
    overwrite: bool = False,
    paths: Sequence[Path] | None = None,
) -> MaskReport:
    """Give every image under `images` a mask under `out`, skipping those that have a current one.

    Masks from another segmenter or tool are replaced only with `overwrite`. `paths` replaces the listing of
    `images`; if some lie outside it, `out` mirrors the nearest directory that contains them all.
    """
    paths = list_images(images) if paths is None else list(dict.fromkeys(paths))
    store = MaskStore(out, find_common_root(images, paths))
    if store.directory.resolve() == store.images.resolve():
        raise UserError(f"masks need a directory of their own, not the images' directory {out}")
    check_output(store.directory, MASK_DIRECTORY)
    paths = _exclude_masks(store, paths)
    store.check_unique_mask_paths(paths)
    _check_destinations(store, paths)
    manifest = store.directory / MASKS_MANIFEST
    header = {"version": FORMAT_VERSION, "segmenter": segmenter.description}
    with lock_directory_on_rank_zero(store.directory):
        if manifest.exists():
            check_version(manifest, read_json(manifest).get("version"), FORMAT_VERSION)
        shard = get_local_shard(paths)
        existing_metadata: dict[Path, MaskMetadata] = {}
        gather_results(
            lambda: existing_metadata.update(_read_existing_metadata(store, shard, segmenter.identity, overwrite))
        )
        run_on_rank_zero(lambda: write_json(manifest, header))
        report = MaskReport(store)
        for shard_report in gather_results(lambda: _segment_images(store, shard, existing_metadata, segmenter)):
            report.created_count += shard_report.created_count
            report.foreground |= shard_report.foreground
            report.skipped += shard_report.skipped
        if not report.foreground:
            raise UserError(f"no image in {images} can be read: {format_truncated_list(report.skipped, 1)}")
        counts = {
            "masks": len(report.foreground),
            "empty": len(report.empty),
            "skipped": list(map(str, report.skipped)),
        }
        run_on_rank_zero(lambda: write_json(manifest, header | counts))
    if len(report.empty) > len(report.foreground) / 2:
        logger.warning(f"most masks in {store.directory} are empty, so other commands will refuse them.")
    return report


def _exclude_masks(store: MaskStore, paths: Sequence[Path]) -> list[Path]:
    """Drop the masks that a listing found because the mask directory is inside the image directory."""
    directory = store.directory.resolve()
    parents = list(map(os.path.dirname, paths))
    inner_parents = {parent for parent in set(parents) if Path(parent).resolve().is_relative_to(directory)}
    image_paths = [path for path, parent in zip(paths, parents, strict=True) if parent not in inner_parents]
    if inner_parents:
        outputs = {store.get_mask_path(path).resolve() for path in image_paths} | {directory / CONTACT_SHEET_NAME}
        if inputs := [path for path in sorted(set(paths) - set(image_paths)) if path.resolve() not in outputs]:
            raise UserError(
                f"{store.directory} holds input images ({format_truncated_list(inputs, 1)}); choose another --out"
            )
    return image_paths


def _check_destinations(store: MaskStore, paths: Sequence[Path]) -> None:
    """Raise if a mask would replace an input image, or if a directory of images would become a mask directory."""

    def get_file_id(path: Path) -> tuple[int, int]:
        return (status := path.stat()).st_dev, status.st_ino

    if existing := store.find_existing_masks(paths).values():
        input_ids = {get_file_id(path) for path in paths if os.path.exists(path)}
        if linked := [mask_path for mask_path in existing if get_file_id(mask_path) in input_ids]:
            raise UserError(f"writing {linked[0]} would overwrite an input of this run; choose another --out")
    if not (store.directory / MASKS_MANIFEST).exists():  # listings skip a directory once it has the manifest
        for directory, _, _ in store.directory.walk():
            names = sorted(name for name in list_image_names(directory) if name != CONTACT_SHEET_NAME)
            other_names = [name for name in names if not name.endswith(".png")]
            other_names += [name for name in names[:: len(names) // 8 + 1] if _is_photograph(directory / name)]
            if other_names:
                raise UserError(f"{directory} holds images such as {other_names[0]}; choose another --out")


def _is_photograph(path: Path) -> bool:
    try:
        return extract_foreground(decode_image(path)) is None
    except UnreadableImageError:
        return False


def _is_truncated_mask(path: Path) -> bool:
    """Return True if the file is empty, zeroed or truncated after the start of its metadata, as after power loss."""
    header = read_header(path)
    return not header.strip(b"\0") or (header.startswith(b"\x89PNG") and (b"tlreid" in header or len(header) < 48))


def _make_not_mask_error(path: Path) -> UserError:
    return UserError(f"writing {path} would overwrite a file that is not a mask; choose another --out, or delete it")


def _read_existing_metadata(
    store: MaskStore, paths: Sequence[Path], identity: str, overwrite: bool
) -> dict[Path, MaskMetadata]:
    """Return the metadata of the masks made by the segmenter `identity`. Raise if others may not be overwritten."""
    existing_metadata, foreign_paths = {}, []
    for path, mask_path in store.find_existing_masks(paths).items():
        try:
            metadata = read_mask_metadata(mask_path)
        except UnreadableImageError:
            if not _is_truncated_mask(mask_path):
                raise _make_not_mask_error(mask_path) from None
            continue
        if metadata is None and overwrite and _is_photograph(mask_path):
            raise _make_not_mask_error(mask_path)
        if metadata and metadata.segmenter == identity:
            existing_metadata[path] = metadata
        else:
            foreign_paths.append(mask_path)
    if foreign_paths and not overwrite:
        raise UserError(
            f"{store.directory} holds {len(foreign_paths):,} masks from another segmenter or tool "
            f"({format_truncated_list(foreign_paths, 1)}); choose another --out, or add --overwrite"
        )
    return existing_metadata


def _segment_images(
    store: MaskStore, paths: Sequence[Path], existing_metadata: dict[Path, MaskMetadata], segmenter: Segmenter
) -> MaskReport:
    """Segment the images without a current mask. Reading, inference and writing each have their own threads."""
    report = MaskReport(store)

    def read_pending(path: Path) -> _PendingImage | None:
        content = read_bytes(path)
        digest = compute_image_digest(content)
        if path in existing_metadata and existing_metadata[path].image == digest:
            report.foreground[path] = existing_metadata[path].foreground
            return None
        image = read_image(path, content)
        size = image.height, image.width
        return _PendingImage(path, digest, size, resize_image(image, segmenter.get_input_size(*size)))

    def segment_batch(batch: list[_PendingImage]) -> tuple[list[_PendingImage], list[Mask]]:
        return batch, segmenter([item.pixels for item in batch], [item.size for item in batch])

    def write_batch(batch: tuple[list[_PendingImage], list[Mask]]) -> int:
        for item, mask in zip(*batch, strict=True):
            report.foreground[item.path] = fraction = int(np.count_nonzero(mask)) / mask.size
            store.write(item.path, mask, MaskMetadata(identity, item.digest, fraction))
        return len(batch[0])

    identity = segmenter.identity
    segmenter.prepare(len(paths) - len(existing_metadata))
    decoded = track_progress(read_skipping_errors(read_pending, paths, report.skipped), "masks", total=len(paths))
    items = (item for _, item in decoded if item)
    max_pixels, max_workers = (1 << 22, 1) if segmenter.device.type == "cuda" else (1 << 19, 2)
    batches = _batch_by_size(items, min(max_pixels, get_max_batch_pixels(segmenter.device, segmenter.dtype)))
    results = map_concurrently(segment_batch, batches, max_workers)
    report.created_count = sum(prefetch_map(write_batch, results))
    return report


def _batch_by_size(items: Iterable[_PendingImage], max_pixels: int) -> Iterator[list[_PendingImage]]:
    """Yield batches of one input size and about `max_pixels`. A very large image ends its batch, to bound memory."""
    pending: dict[tuple[int, ...], list[_PendingImage]] = defaultdict(list)
    for item in items:
        shape = item.pixels.shape
        batch = pending[shape]
        batch.append(item)
        if len(batch) * shape[0] * shape[1] >= max_pixels or item.size[0] * item.size[1] >= 4 * max_pixels:
            yield pending.pop(shape)
    yield from pending.values()
