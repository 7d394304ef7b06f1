"""Scoring features that were computed elsewhere."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from ..data.near_duplicates import group_near_duplicates
from ..data.records import JUNK_IDENTITY, NO_CAMERAS_NOTE, Record, Splits
from ..embedding.embedder import EmbeddingResult
from ..errors import UserError
from ..ranking.methods import METHODS
from .feature_files import FeatureFile, read_feature_file
from .feature_labels import create_records, locate_images
from .protocols import apply_protocol, merge_groups
from .scoring import Evaluation, score_rows, select_embeddings
from .settings import EvaluationSettings

DATASET_NAME = "features"
_NO_IMAGES_NOTE = (
    "Scored without the same-camera rule, as there are no camera ids or only one camera; "
    "only a query's own track and exact copies of its features are left out."
)


def evaluate_feature_files(
    query_path: Path,
    gallery_path: Path,
    settings: EvaluationSettings,
    device: torch.device,
    path_pattern: str = "",
    image_root: Path | None = None,
    *,
    keep_rankings: bool = False,
) -> Evaluation:
    """Score every method that `settings` requests on two feature files. Junk rows are dropped before re-ranking."""
    files = read_feature_file(query_path), read_feature_file(gallery_path)
    _check_compatible(files, settings.rerank)
    has_masked_features = all(file.masked is not None for file in files)
    settings = replace(settings, masks="", has_masked_features=has_masked_features)
    sides, notes = create_records(files, path_pattern)
    if images := locate_images(files, image_root):
        sides = [
            [record._replace(path=path) for record, path in zip(records, paths, strict=True)]
            for records, paths in zip(sides, images, strict=True)
        ]
    query, gallery = ([record for record in side if record.identity != JUNK_IDENTITY] for side in sides)
    records = sides[0] + sides[1]
    if junk_count := len(records) - len(query) - len(gallery):
        notes.append(f"{junk_count:,} junk images (identity -1) are left out.")
    splits = Splits(DATASET_NAME, [], query, gallery, [*files[0].notes, *files[1].notes, *notes])
    splits.check_scorable()
    protocol = apply_protocol(splits, settings.protocol, search_directories=False)
    protocol.rows.check_scorable(clothes_changing=settings.protocol == "clothes-changing")
    embedded = EmbeddingResult(
        [record.path for record in records],
        np.concatenate([file.features for file in files]),
        np.concatenate([file.masked for file in files if file.masked is not None]) if has_masked_features else None,
        0,
        [],
    )
    # Equal records may be separate rows, as when a path is listed twice, so they are told apart by object identity.
    rows = {id(record): row for row, record in enumerate(records)}
    embedded = select_embeddings(embedded, [rows[id(record)] for record in protocol.images.test])
    groups = None
    if not splits.has_cameras:
        groups = group_near_duplicates(protocol.images) if images else _group_copies(protocol.images.test, embedded)
    result = score_rows(protocol, embedded, settings, device, groups, keep_rankings)
    result.has_images, result.has_paths = images is not None, all(file.paths for file in files)
    result.notes = [_NO_IMAGES_NOTE if note == NO_CAMERAS_NOTE and not images else note for note in result.notes]
    return result


def _check_compatible(files: Sequence[FeatureFile], method: str) -> None:
    query, gallery = files
    if query.fingerprint and gallery.fingerprint and query.fingerprint != gallery.fingerprint:
        raise UserError(f"{query.source} and {gallery.source} come from different models; embed both with one")
    for name, first, second in (
        ("features", query.features, gallery.features),
        ("masked_features", query.masked, gallery.masked),
    ):
        if first is not None and second is not None and first.shape[1] != second.shape[1]:
            raise UserError(
                f"{name} has {first.shape[1]:,} dimensions in {query.source} and {second.shape[1]:,} in "
                f"{gallery.source}; embed both with one model"
            )
    unmasked = [file.source for file in files if file.masked is None]
    if len(unmasked) == 1 and (method == "all" or METHODS[method].uses_masks):
        raise UserError(
            f"{unmasked[0]} has no masked_features, but the other file has; save them in both or in neither"
        )
    if unmasked and method != "all" and METHODS[method].needs_masks:
        raise UserError(
            f"{method} needs masked_features, the features of the images without background, in both files; add them, "
            "or use bar-plus"
        )


def _group_copies(records: Sequence[Record], embedded: EmbeddingResult) -> list[int]:
    """Return a group id for each row. Rows of one identity are grouped if they have equal features or one track."""
    key_indices: dict[tuple[str, object], int] = {}
    rows, keys = [], []
    for row, (record, features) in enumerate(zip(records, embedded.features, strict=True)):
        for key in filter(None, (hashlib.sha256(features.tobytes()).digest(), record.track)):
            rows.append(row)
            keys.append(key_indices.setdefault((record.identity, key), len(key_indices)))
    return merge_groups(rows, keys)
