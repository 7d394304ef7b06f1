"""Near-identical images: within a track, and in a test split that has no camera ids for the same-camera rule."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..errors import UserError
from .images import read_all_images, read_image, resize_image
from .records import Splits

# On Market-1501, these values match the median image with its copy shifted by 3 pixels, and fewer than 0.01% of the
# pairs of one person from two cameras.
_THUMBNAIL_SIZE = (16, 8)
_MIN_CORRELATION = 0.85
_BLOCK_ROWS = 256
_MAX_RELATIVE_DIFFERENCE = 0.3  # of the thumbnail's standard deviation; about a shift by 2 pixels of 64
_NOISE_LEVEL = 2.0  # in 8-bit levels


def compute_thumbnail(image: Image.Image) -> NDArray[np.float32]:
    """Return the pixels of `image` at shape (16, 8, 3)."""
    return resize_image(image, _THUMBNAIL_SIZE).astype(np.float32)


def is_same_view(reference: NDArray[np.float32], thumbnail: NDArray[np.float32]) -> bool:
    """Return True if the RMS difference of two thumbnails is small beside the contrast of `reference`."""
    max_squared_difference = max(_MAX_RELATIVE_DIFFERENCE**2 * reference.var((0, 1)).mean(), _NOISE_LEVEL**2)
    return bool(np.square(thumbnail - reference).mean() <= max_squared_difference)


def group_near_duplicates(splits: Splits) -> list[int]:
    """Return a group id for each record of `splits.test`. A query must not be matched within its own group.

    A query's group has the images of its identity that share its track, or that a chain of near-identical images
    connects to it. If that leaves no match at all, as when each identity is one continuous track, it has only the
    images that are near-identical to the query itself.
    """
    records, query_count = splits.test, len(splits.query)
    query_identities = {record.identity for record in splits.query}
    indices_by_identity = defaultdict(list)
    for index, record in enumerate(records):
        if record.identity in query_identities:
            indices_by_identity[record.identity].append(index)
    chained, direct = np.arange(len(records)), np.arange(len(records))
    has_chained_match = has_direct_match = False
    for indices in map(np.array, indices_by_identity.values()):
        descriptors = np.stack(list(read_all_images([records[index].path for index in indices], _compute_descriptor)))
        tracks = np.array([records[index].track for index in indices])
        is_query = indices < query_count
        chained[indices] = indices[_assign_groups(descriptors, is_query, tracks)]
        direct[indices] = indices[_assign_groups(descriptors, is_query, None)]
        has_chained_match |= not is_query.all() and len(set(chained[indices])) > 1
        has_direct_match |= not is_query.all() and len(set(direct[indices])) > 1
    if not (has_chained_match or has_direct_match):
        raise UserError(
            f"{splits.name}: every true match is a near-identical frame of its query, so a score would be meaningless; "
            "add images from other times or cameras, or train with test.after_training false"
        )
    return (chained if has_chained_match else direct).tolist()


def _compute_descriptor(path: Path) -> NDArray[np.float32]:
    """Return a unit vector whose dot products are correlations of thumbnails.

    Most of each row's mean is removed: it is the color of the clothes, which different views share too.
    """
    pixels = compute_thumbnail(read_image(path))
    descriptor = (pixels - 0.99 * pixels.mean(1, keepdims=True) + 1e-3).ravel()
    return descriptor / np.linalg.norm(descriptor)


def _assign_groups(descriptors: np.ndarray, is_query: np.ndarray, tracks: np.ndarray | None) -> np.ndarray:
    """Return, for each image, the index of the query that it is grouped with, or its own index.

    With `tracks`, the search is transitive and also follows equal track ids.
    """
    groups = np.full(len(descriptors), -1)
    for query in np.flatnonzero(is_query).tolist():
        if groups[query] >= 0:
            continue
        groups[query], pending = query, [query]
        while pending:
            block, pending = pending[:_BLOCK_ROWS], pending[_BLOCK_ROWS:]
            is_linked = (descriptors @ descriptors[block].T >= _MIN_CORRELATION).any(1)
            if tracks is not None:
                is_linked |= np.isin(tracks, tracks[block]) & (tracks != "")
            added = np.flatnonzero(is_linked & (groups < 0))
            groups[added] = query
            if tracks is not None:
                pending += added.tolist()
    return np.where(groups < 0, np.arange(len(groups)), groups)
