"""Labeled images, and the splits of a data set."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import UserError, format_truncated_list
from .images import format_skipped, read_all_images, read_bytes, read_image

SPLITS = ("train", "query", "gallery")
_SPLIT_ALIASES = {
    "train": ("train", "training", "bounding_box_train", "image_train"),
    "val": ("val", "valid", "validation"),
    "query": ("query", "queries", "probe", "image_query"),
    "gallery": ("gallery", "bounding_box_test"),
    "test": ("test", "testing", "image_test"),
}
SPLIT_NAMES = {alias: split for split, aliases in _SPLIT_ALIASES.items() for alias in aliases}
JUNK_IDENTITY = "-1"
NO_CAMERAS_NOTE = (
    "Scored without the same-camera rule, as there are no camera ids or only one camera; "
    "near-identical frames of a query are left out instead."
)


class Record(NamedTuple):
    """An image and its labels. A label that is unknown is empty, or None for `frame`."""

    path: Path
    identity: str = ""
    camera: str = ""
    track: str = ""  # unique within a camera
    frame: int | None = None
    clothes: str = ""  # unique within an identity


@dataclass
class ImageSet:
    """The contents of a directory or a CSV list, in the order of the sorted paths or of the rows."""

    source: Path
    layout: str  # where the labels come from
    records: list[Record]
    split_names: list[str]  # for each record, a value of SPLIT_NAMES or ""
    skipped: dict[str, list[str]] = field(default_factory=dict)  # names, by reason
    identity_error: str = ""  # why some records have no identity, with the remedy

    @property
    def paths(self) -> list[Path]:
        """Each path once, even if it is listed in several splits."""
        return list(dict.fromkeys(record.path for record in self.records))

    def format_summary(self, split_summary: str = "") -> str:
        """Return one line of counts, and a second one if anything was skipped."""
        identities = {record.identity for record in self.records} - {"", JUNK_IDENTITY}
        camera_ids = {record.camera for record in self.records} - {""}
        summary = (
            f"{self.source}: {len(self.paths):,} images, {len(identities) or 'no'} identities, "
            f"{len(camera_ids) or 'no'} cameras ({self.layout})"
        )
        skipped = format_skipped(self.skipped)
        return summary + (split_summary and f"; {split_summary}") + "." + (skipped and f"\nSkipped {skipped}.")


@dataclass
class Splits:
    """The training, query and gallery records of a data set."""

    name: str
    train: list[Record]
    query: list[Record]
    gallery: list[Record]
    notes: list[str] = field(default_factory=list)  # reported and stored with every score
    layout: str = ""  # as in `ImageSet`
    has_sampled_queries: bool = False  # True if the queries were drawn from the test images
    split_index: int = 0  # among the several splits of a small benchmark

    @property
    def test(self) -> list[Record]:
        return self.query + self.gallery

    @property
    def has_cameras(self) -> bool:
        """Whether the same-camera rule applies: every test image names its camera, and there are several."""
        camera_ids = {record.camera for record in self.test}
        return len(camera_ids) > 1 and "" not in camera_ids

    def format_summary(self) -> str:
        lines = [f"{self.name}", f"  {'split':8}{'images':>10}{'identities':>12}{'cameras':>9}"]
        for split in SPLITS:
            records = getattr(self, split)
            identities, camera_ids = {r.identity for r in records}, {r.camera for r in records} - {""}
            lines.append(f"  {split:8}{len(records):>10,}{len(identities):>12,}{len(camera_ids) or '-':>9}")
        return "\n".join(lines)

    def check_scorable(self, *, clothes_changing: bool = False) -> list[str]:
        """Raise `UserError` if no query can be scored. Otherwise return notes on the limits of the score."""
        has_cameras = self.has_cameras
        gallery_labels, gallery_paths = defaultdict(set), {record.path for record in self.gallery}
        for record in self.gallery:
            gallery_labels[record.identity].add((record.camera, record.clothes))
        duplicates = [record.path for record in self.query if record.path in gallery_paths]
        if duplicates and not (has_cameras or self.has_sampled_queries):
            examples = format_truncated_list(duplicates, 1)
            raise UserError(f"{self.name}: {examples} in both query and gallery would match itself; list it once")
        unmatched_count = sum(
            all(
                (has_cameras and camera == query.camera) or (clothes_changing and clothes == query.clothes)
                for camera, clothes in gallery_labels[query.identity]
            )
            for query in self.query
        )
        if unmatched_count == len(self.query):
            conditions = " from another camera" * has_cameras + " in other clothes" * clothes_changing
            raise UserError(f"{self.name}: no query has an image of its identity{conditions} in the gallery")
        note = (
            f"{unmatched_count:,} of {len(self.query):,} queries have no match in the gallery and will not be scored."
        )
        return ([note] if unmatched_count else []) + ([] if has_cameras else [NO_CAMERAS_NOTE])

    def find_leaks(self) -> list[str]:
        """Return a message for each overlap of the training and test splits. Raise if a test image is unreadable."""

        def hash_images(records: Sequence[Record], decode: bool) -> dict[bytes, Path]:
            def hash_image(path: Path) -> tuple[bytes, Path]:
                content = read_bytes(path)
                if decode:
                    read_image(path, content)
                return hashlib.sha256(content).digest(), path

            return dict(read_all_images([record.path for record in records], hash_image))

        train, test = hash_images(self.train, decode=False), hash_images(self.test, decode=True)
        shared_identities = {record.identity for record in self.train} & {record.identity for record in self.test}
        leaks: dict[str, set[Any]] = {
            "identities are in both the training and the test split": shared_identities,
            "test images are copies of training images": {path for digest, path in test.items() if digest in train},
        }
        return [
            f"Leak: {len(items):,} {description} ({format_truncated_list(sorted(items), 2)})."
            for description, items in leaks.items()
            if items
        ]
