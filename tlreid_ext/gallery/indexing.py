"""Synchronizing a gallery with a directory or a list of images."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import import_module
from pathlib import Path

from ..data.images import UnreadableImageError, read_bytes, read_image, read_skipping_errors, resize_image
from ..data.records import Record
from ..embedding.cache import compute_image_tag
from ..embedding.embedder import Embedder, EmbeddingResult
from ..errors import UserError, format_truncated_list
from ..masks.store import MaskStore, compute_image_digest, remove_background
from ..utils.device import get_precision_name
from ..utils.distributed import gather_results, get_local_shard, lock_directory_on_rank_zero, run_on_rank_zero
from ..utils.files import find_common_root
from ..utils.log import logger
from ..utils.outputs import GALLERY, check_output
from ..utils.progress import track_progress
from . import store
from .database import Transaction
from .editing import adopt_settings, create_file_record, erase_cached_features, find_by_path, set_width
from .records import ImageRecord, is_within, rebase_path
from .store import MANIFEST, GalleryStore, create_gallery


@dataclass
class IndexReport:
    image_count: int = 0
    embedded_count: int = 0
    removed_count: int = 0
    skipped: list[UnreadableImageError] = field(default_factory=list)
    unavailable_directories: list[str] = field(default_factory=list)  # whose images were kept

    def log_unavailable(self) -> None:
        if self.unavailable_directories:
            logger.info(
                f"Kept the images in {format_truncated_list(self.unavailable_directories)}, which may be unmounted. "
                "If they were deleted, drop them with `tlreid remove`."
            )


def index_images(
    source: Path,
    labels: Sequence[Record],
    directory: Path,
    embedder: Embedder,
    mask_directory: Path | None = None,
    query_precision: str | None = None,
) -> IndexReport:
    """Add the new and changed images of the directory or list `source`, and remove those that were deleted from it.

    `labels` is the listing of `source`. An image stays in the gallery for as long as its file exists or its directory
    is unavailable, unless `source` has a moved, copied or linked form of it. `query_precision` is stored as the
    default of searches, in place of the precision of `embedder`.
    """
    check_output(directory, GALLERY)
    source, directory = Path(os.path.abspath(source)), Path(os.path.abspath(directory))
    labels_by_path = {Path(os.path.abspath(record.path)): record for record in labels}
    root = find_common_root(source, labels_by_path)
    masks = MaskStore.locate(mask_directory, list(labels_by_path)) if mask_directory else None
    report, precision = IndexReport(), query_precision or get_precision_name(embedder.dtype)
    with lock_directory_on_rank_zero(directory):
        existing = GalleryStore(directory) if (directory / MANIFEST).exists() else None
        run_on_rank_zero(lambda: _check_compatible(existing, embedder, len(labels_by_path), masks is not None))
        records = _create_records(labels_by_path, root, directory, masks, report.skipped)
        new_paths = run_on_rank_zero(lambda: _list_new_paths(existing, records))
        embedded = embedder.embed_files(new_paths, masks, skip_unreadable=True)
        report.skipped += embedded.skipped
        shards = gather_results(lambda: _compute_cache_tags(get_local_shard(embedded.paths), embedder, masks))
        records |= {path: replace(records[path], cache_tags=tags) for shard in shards for path, tags in shard.items()}

        def update_gallery(transaction: Transaction) -> None:
            adopt_settings(transaction, embedder)
            transaction.state.precision = precision
            transaction.state.has_masks = masks is not None
            superseded = _find_superseded(transaction, directory, source, root, records, report)
            _replace_images(transaction, superseded, records, embedded, report)
            if report.image_count == 0:
                raise UserError(f"no image in {source} can be read: {format_truncated_list(report.skipped, 1)}")
            report.image_count, report.embedded_count = transaction.state.image_count, len(embedded.paths)

        def commit_changes() -> IndexReport:
            if existing:
                with existing.write() as transaction:
                    update_gallery(transaction)
            else:
                create_gallery(directory, embedder.model, update_gallery)
            # With the cached graph, a search starts without torchreid and timm.
            Embedder(embedder.model, device=embedder.device, precision=precision).optimize()
            return report

        return run_on_rank_zero(commit_changes)


def _check_compatible(existing: GalleryStore | None, embedder: Embedder, added_count: int, with_masks: bool) -> None:
    """Raise `UserError` before any embedding if the images cannot be added. Convert a gallery of format 1."""
    if existing:
        existing.check_model(embedder.model)
        existing.migrate()
        with existing.read() as transaction:
            state = transaction.state
        if state.image_count and with_masks != state.has_masks:
            raise UserError(
                f"{existing.directory} was made {'without' if with_masks else 'with'} --masks; "
                "do the same, or choose another --out"
            )
    if added_count > store.MAX_EXACT_SIZE:
        import_module(".faiss_index", __package__)


def _create_records(
    labels: dict[Path, Record],
    root: Path,
    directory: Path,
    masks: MaskStore | None,
    skipped: list[UnreadableImageError],
) -> dict[Path, ImageRecord]:
    """Return a record, without its cache tags, for each file whose bytes can be read."""
    paths = masks.check_readable(list(labels), skipped) if masks else list(labels)

    @cache
    def find_root(parent: Path) -> str:
        is_root = parent == root or os.path.ismount(parent) or os.path.islink(parent)
        return str(parent) if is_root else find_root(parent.parent)

    def create_record(path: Path) -> ImageRecord:
        content = read_bytes(path)
        digest = file_digest = compute_image_digest(content)
        if masks:
            digest = compute_image_digest(content + read_bytes(masks.get_mask_path(path)))
        return create_file_record(labels[path], find_root(path.parent), directory, digest, file_digest)

    return dict(track_progress(read_skipping_errors(create_record, paths, skipped), "reading", total=len(paths)))


def _list_new_paths(existing: GalleryStore | None, records: dict[Path, ImageRecord]) -> list[Path]:
    if existing is None:
        return list(records)
    with existing.read() as transaction:
        paths = [path for path, record in records.items() if not transaction.find_ids("digest", record.digest, 1)]
        if transaction.state.image_count + len(paths) > store.MAX_EXACT_SIZE:
            import_module(".faiss_index", __package__)  # raises before embedding if FAISS is not installed
    return paths


def _compute_cache_tags(paths: Sequence[Path], embedder: Embedder, masks: MaskStore | None) -> dict[Path, str]:
    def compute_tags(path: Path) -> str:
        views = [read_image(path)]
        if masks:
            views.append(remove_background(views[0], masks.read(path, views[0].size)))
        return " ".join(compute_image_tag(resize_image(view, embedder.model.preprocessing.size)) for view in views)

    return dict(track_progress(read_skipping_errors(compute_tags, paths, []), "reading", total=len(paths)))


def _find_superseded(
    transaction: Transaction,
    directory: Path,
    source: Path,
    root: Path,
    records: dict[Path, ImageRecord],
    report: IndexReport,
) -> dict[int, ImageRecord]:
    """Return the stored images that `records` replace, and those that were deleted from `source`."""
    real_paths, paths_by_digest = {record.real_path for record in records.values()}, defaultdict(list)
    for record in records.values():
        paths_by_digest[record.digest].append(record.path)
    is_csv_list = source.is_file() and source not in records
    in_scope = find_by_path(transaction, directory, root if is_csv_list else source)
    other_ids = {image_id for digest in paths_by_digest for image_id in transaction.find_ids("digest", digest)}
    stored = in_scope | transaction.read_records(sorted(other_ids - in_scope.keys()))

    # The images that were moved or copied together with the gallery are at their rebased paths.
    rebased_paths = {image_id: rebase_path(old.path, old.origin, directory) for image_id, old in stored.items()}
    moved_roots = {
        (old.root, old.origin)
        for image_id, old in stored.items()
        if rebased_paths[image_id] in paths_by_digest.get(old.digest, ())
    }
    resolve_directory, exists, is_available = cache(os.path.realpath), cache(os.path.exists), cache(_is_available)
    real_root, unavailable = resolve_directory(str(root)), set()

    def is_superseded(image_id: int, old: ImageRecord) -> bool:
        path, old_root = old.path, old.root
        moved_root = rebase_path(old.root, old.origin, directory)
        if (old.root, old.origin) in moved_roots or (not exists(old_root) and exists(moved_root)):
            path, old_root = rebased_paths[image_id], moved_root
        parent, name = os.path.split(path)
        real_path = os.path.join(resolve_directory(parent), name)
        if real_path in real_paths or old.real_path in real_paths:
            return True
        if new_paths := paths_by_digest.get(old.digest):  # a copy under the same relative name, or a renamed file
            relative_name = os.sep + os.path.relpath(old.path, old.root)
            return any(new_path.endswith(relative_name) for new_path in new_paths) or not os.path.exists(path)
        is_inside = is_within(path, str(root)) or is_within(real_path, real_root)
        if not is_inside or os.path.exists(path) or (is_csv_list and resolve_directory(old_root) != real_root):
            return False
        if not (exists(old_root) and is_available(parent)):
            unavailable.add(parent if exists(old_root) else old_root)
            return False
        return True

    superseded = {image_id: old for image_id, old in stored.items() if is_superseded(image_id, old)}
    report.unavailable_directories = sorted(unavailable)
    return superseded


def _is_available(directory: str) -> bool:
    """Return False if `directory` or its nearest existing ancestor is empty or unreadable, as a mount point can be."""
    if not os.path.lexists(directory):
        return _is_available(os.path.dirname(directory))
    try:
        with os.scandir(directory) as entries:
            return next(entries, None) is not None and os.access(directory, os.X_OK)
    except OSError:
        return False


def _replace_images(
    transaction: Transaction,
    superseded: dict[int, ImageRecord],
    records: dict[Path, ImageRecord],
    embedded: EmbeddingResult,
    report: IndexReport,
) -> None:
    """Insert `records` and delete `superseded`, except for the images that are in both. Count each in `report`."""
    new_rows = {records[path].digest: row for row, path in enumerate(embedded.paths)}
    new_views = [view for view in (embedded.features, embedded.masked) if view is not None]
    if new_rows:
        set_width(transaction, embedded.features.shape[1])
    ids_by_record = {record: image_id for image_id, record in superseded.items()}
    by_digest = {record.digest: record for record in superseded.values()}
    by_path = {record.real_path: record for record in superseded.values()}
    for record in records.values():
        previous = by_path.get(record.real_path)
        if previous is None or (previous.digest != record.digest and previous.file_digest != record.file_digest):
            previous = by_digest.get(record.digest)
        if previous:
            record = record.inherit_labels(previous)
        if record.digest in new_rows:
            transaction.insert_image(record, [view[new_rows[record.digest]] for view in new_views])
        elif ids := transaction.find_ids("digest", record.digest, 1):
            same_content = by_digest.get(record.digest) or transaction.read_records(ids)[ids[0]]
            record = replace(record, cache_tags=same_content.cache_tags)
            if record in ids_by_record:
                del superseded[ids_by_record[record]]
            else:
                vectors = [transaction.read_features(ids, view)[1][0] for view in transaction.state.views]
                transaction.insert_image(record, vectors)
        else:  # the file is not an image
            continue
        report.image_count += 1
    for image_id, record in superseded.items():
        transaction.delete_image(image_id, record)
    removed = [record for digest, record in by_digest.items() if not transaction.find_ids("digest", digest, 1)]
    report.removed_count = len(removed)
    erase_cached_features([record for record in removed if record.cache_tags is not None])
