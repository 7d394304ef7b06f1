"""Adding images to a gallery and removing them, in time proportional to the change."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from ..data.file_names import parse_cameras
from ..data.images import read_bytes, read_image, resize_image
from ..data.reader import read_images
from ..data.records import Record
from ..embedding.cache import FILE_NAME, FeatureCache, compute_image_tag
from ..embedding.embedder import Embedder
from ..embedding.inputs import convert_to_image, iterate_images
from ..errors import UserError
from ..masks.store import compute_image_digest
from ..utils.device import get_precision_name
from ..utils.files import PathLike, get_cache_directory
from .database import Features, Transaction
from .records import ImageRecord, is_within, normalize_identity, normalize_label, rebase_path, resolve_parent

MODEL_MISMATCH_MESSAGE = "these features are from another model than the gallery's; embed with gallery.embedder"


def embed_images(images: Any, embedder: Embedder, directory: Path, *, bgr: bool) -> tuple[list[ImageRecord], Features]:
    """Return the records and the features of images in any form, for the gallery in `directory`."""
    records: list[ImageRecord] = []
    is_listing = isinstance(images, str | os.PathLike)
    items = read_images(images, log_summary=False).records if is_listing else iterate_images(images)

    def iterate_decoded() -> Iterator[Image.Image]:
        for item in items:
            if isinstance(item, str | os.PathLike):
                item = Record(Path(item), camera=parse_cameras([Path(item)])[0])
            if isinstance(item, Record):
                content = read_bytes(item.path)
                image, digest = read_image(item.path, content), compute_image_digest(content)
                record = create_file_record(
                    item, os.path.dirname(os.path.abspath(item.path)), directory, digest, digest
                )
            else:
                image, record = convert_to_image(item, bgr), ImageRecord()
            tag = compute_image_tag(resize_image(image, embedder.model.preprocessing.size))
            records.append(replace(record, cache_tags=tag))
            yield image

    return records, embedder(iterate_decoded())


def create_file_record(labels: Record, root: str, directory: Path, digest: str, file_digest: str) -> ImageRecord:
    return ImageRecord(
        identity=normalize_identity(labels.identity),
        camera=labels.camera,
        track=labels.track,
        path=os.path.abspath(labels.path),
        real_path=resolve_parent(labels.path),
        root=root,
        origin=str(directory),
        digest=digest,
        file_digest=file_digest,
    )


def broadcast_label(name: str, label: Any, count: int) -> list[str]:
    """Return `count` labels as text, given one label for all images or one for each."""
    label = label.tolist() if hasattr(label, "tolist") else label
    if isinstance(label, str | bytes) or not isinstance(label, Iterable):
        label = [label] * count
    labels = list(map(normalize_identity if name == "identity" else normalize_label, label))
    if len(labels) != count:
        raise UserError(
            f"{name} has {len(labels):,} values for {count:,} images; give one value, or one for each image"
        )
    return labels


def apply_labels(records: Sequence[ImageRecord], **labels: Any) -> list[ImageRecord]:
    """Return `records` with each label that is not None."""
    columns: dict[str, Any] = {
        name: broadcast_label(name, label, len(records)) for name, label in labels.items() if label is not None
    }
    return [
        replace(record, **{name: values[index] for name, values in columns.items()})
        for index, record in enumerate(records)
    ]


def insert_images(
    transaction: Transaction, directory: Path, records: Sequence[ImageRecord], features: Features
) -> None:
    """Insert images, each replacing any earlier one at its path. Without a mask, the masked view is the whole image."""
    set_width(transaction, features.shape[1])
    for record, vector in zip(records, features, strict=True):
        for image_id, previous in find_by_path(transaction, directory, record.path).items() if record.path else ():
            if previous.file_digest in (record.file_digest, ""):
                record = record.inherit_labels(previous)
            else:
                erase_cached_features([previous])
            transaction.delete_image(image_id, previous)
        transaction.insert_image(record, [vector] * len(transaction.state.views))


def set_width(transaction: Transaction, width: int) -> None:
    if transaction.state.width not in (0, width):
        raise UserError(MODEL_MISMATCH_MESSAGE)
    transaction.state.width = width


def adopt_settings(transaction: Transaction, embedder: Embedder) -> None:
    """Store the precision of `embedder`. A new calibration of its model replaces the gallery's calibrations."""
    state, calibration = transaction.state, embedder.model.calibration
    state.precision = get_precision_name(embedder.dtype)
    if calibration and (calibration := replace(calibration, other_flip=None)) != state.model_calibration:
        state.model_calibration, state.own_calibration = calibration, None


def find_by_path(transaction: Transaction, directory: Path, path: PathLike) -> dict[int, ImageRecord]:
    """Return the images at or under `path`, which may be absent, a symlink, or moved together with the gallery."""
    path = os.path.abspath(path)
    forms = {path, resolve_parent(path), *([os.path.realpath(path)] if os.path.isdir(path) else [])}
    old_forms = {rebase_path(path, directory, origin) for origin in transaction.get_origins()}
    ids = {image_id for form in forms | old_forms for image_id in transaction.find_ids("path", form)}
    return {
        image_id: record
        for image_id, record in transaction.read_records(sorted(ids)).items()
        if any(is_within(stored, form) for stored in (record.path, record.real_path) for form in forms)
        or is_within(rebase_path(record.path, record.origin, directory), path)
    }


def find_by_identity(transaction: Transaction, identity: object) -> dict[int, ImageRecord]:
    """Return the images of `identity`. A zero-padded number also finds the identity of Market-style names."""
    name = normalize_identity(identity)
    ids = transaction.find_ids("identity", name)
    if not ids and name.isdecimal():
        ids = transaction.find_ids("identity", str(int(name)))
    return transaction.read_records(ids)


def erase_images(transaction: Transaction, records: Mapping[int, ImageRecord]) -> None:
    """Delete images and their cached features. The cache is first, so that an interrupted removal can be repeated."""
    erase_cached_features(list(records.values()))
    for image_id, record in records.items():
        transaction.delete_image(image_id, record)


def erase_cached_features(records: Sequence[ImageRecord]) -> None:
    """Delete the cache entries of `records`, or all entries if those of any record are unknown."""
    if records and (get_cache_directory() / FILE_NAME).exists():
        tags = [tag for record in records for tag in (record.cache_tags or "").split()]
        with closing(FeatureCache(get_cache_directory())) as cache:
            cache.erase(None if any(record.cache_tags is None for record in records) else tags)
