"""The boxes of a MOT file that are worth cropping, and the checks that they belong to the video."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import UserError, format_truncated_list
from ..utils.log import logger
from .mot import BoxTable

_MIN_VISIBILITY = 0.25
_MAX_OUTSIDE_FRACTION = 0.3  # boxes for 1080p put over half of their centers outside a 720p frame
_MAX_REPEATED_FRACTION = 0.1
_MIN_TRACKS_FOR_EXTENT = 10  # fewer people may all keep to one corner by chance


@dataclass(frozen=True)
class BoxOptions:
    """How to interpret and filter a box file. None means that the value is inferred from the file."""

    box_format: str | None = None  # "xywh", "xyxy" or "cxcywh"
    resolution: tuple[int, int] | None = None  # the width and height that the coordinates refer to
    person_class: int | None = None
    min_confidence: float | None = None
    min_size: tuple[int, int] = (24, 8)  # height and width in pixels, after clipping


class Boxes(NamedTuple):
    """Boxes inside the frame, sorted by frame and then by track."""

    frames: NDArray[np.int64]  # (N,)
    tracks: NDArray[np.int64]  # (N,); -1 for a detection without a track
    corners: NDArray[np.int64]  # (N, 4): left, top, right, bottom


def select_boxes(
    table: BoxTable, has_frame: NDArray[np.bool_], frame_size: tuple[int, int], options: BoxOptions
) -> tuple[Boxes, Counter[str]]:
    """Return the clipped boxes of visible pedestrians, and the number of other boxes by reason.

    Args:
        table: The rows of the box file.
        has_frame: Whether the frame of each row exists, shape (N,).
        frame_size: The width and height of a frame.
        options: The interpretation and the filters.

    Raises:
        UserError: If the boxes do not fit `frame_size`, or none is left.
    """
    is_selected, skipped = np.ones(len(table.frames), bool), Counter[str]()

    def exclude_rows(reason: str, is_excluded: NDArray[np.bool_]) -> None:
        skipped[reason] = int((is_selected & is_excluded).sum())
        is_selected[is_excluded] = False
        if not is_selected.any():
            raise UserError(f"{table.source} has no box to crop: {format_skipped_counts(skipped)}")

    is_ground_truth = bool(
        np.isin(table.confidences, (0, 1)).all() and ((table.visibilities >= 0) & (table.visibilities <= 1)).all()
    )
    exclude_rows("of other classes", _find_other_classes(table, options.person_class, is_ground_truth))
    if table.confidences.any():  # a column of zeros is a placeholder
        exclude_rows("with confidence 0", table.confidences == 0)
    if options.min_confidence is not None:
        exclude_rows("below --min-confidence", table.confidences < options.min_confidence)
    if is_ground_truth and table.visibilities.any():
        exclude_rows("mostly occluded", table.visibilities < _MIN_VISIBILITY)

    corners = _convert_to_corners(table, options.box_format or table.box_format or "xywh")
    if options.resolution:
        corners = corners * np.tile(np.divide(frame_size, options.resolution), 2)
    if not (options.box_format or table.box_format):
        _check_box_format(table, is_selected, options.resolution or frame_size)
    _check_resolution(table, is_selected, corners, frame_size, is_stated=options.resolution is not None)

    exclude_rows("in frames that have no file", ~has_frame)
    clipped = corners.clip(0, np.tile(frame_size, 2)).round().astype(np.int64)
    exclude_rows("outside the frame", ((corners[:, :2] >= frame_size) | (corners[:, 2:] <= 0)).any(1))
    is_small = (clipped[:, 2:] - clipped[:, :2] < np.maximum(options.min_size[::-1], 1)).any(1)
    exclude_rows("smaller than --min-size {}x{}".format(*options.min_size), is_small)
    order = np.lexsort((*clipped.T, -table.confidences, table.tracks, table.frames))
    exclude_rows("repeated", _find_repeated_rows(table, clipped, order[is_selected[order]]))
    order = order[is_selected[order]]
    return Boxes(table.frames[order], table.tracks[order], clipped[order]), skipped


def format_skipped_counts(skipped: Counter[str]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in skipped.items() if count)


def _find_other_classes(table: BoxTable, person_class: int | None, is_ground_truth: bool) -> NDArray[np.bool_]:
    """Pedestrians are class 1 in MOTChallenge's ground truth, and class 0 for detectors that are trained on COCO."""
    classes = np.unique(table.classes).astype(int).tolist()
    if person_class is None:
        person_class = 0 if 0 in classes and not (is_ground_truth and 1 in classes) else 1
    if not {person_class, -1} & set(classes):
        raise UserError(
            f"{table.source} has no box of class {person_class}, only of {format_truncated_list(classes, 6)}; "
            "give the class of pedestrians with --person-class"
        )
    return ~np.isin(table.classes, (person_class, -1))


def _convert_to_corners(table: BoxTable, box_format: str) -> NDArray[np.float64]:
    first, second = table.coordinates[:, :2], table.coordinates[:, 2:]
    if box_format == "cxcywh":
        first = first - second / 2
    return np.hstack([first, second if box_format == "xyxy" else first + second])


def _check_box_format(table: BoxTable, is_selected: NDArray[np.bool_], frame_size: tuple[int, int]) -> None:
    """Raise if the last two coordinates are valid as a corner in the frame, and implausible as a width and height."""
    positions, sizes = np.hsplit(table.coordinates[is_selected], 2)
    if (sizes > positions).all(1).mean() < 0.98 or (sizes > frame_size).any(1).mean() > 0.5:
        return
    follows_position = len(sizes) >= 5 and (sizes - positions)[:, 0].std() < 0.5 * sizes[:, 0].std()
    overflows = (positions + sizes > np.multiply(frame_size, 1.02)).any(1).mean() > 0.5
    is_wide = np.median(sizes[:, 0] - sizes[:, 1]) > 0 > np.median(np.subtract(*(sizes - positions).T))
    if follows_position or overflows or is_wide:
        raise UserError(
            f"the boxes in {table.source} look like left,top,right,bottom; give --box-format xyxy, "
            "or --box-format xywh if they are left,top,width,height"
        )


def _check_resolution(
    table: BoxTable,
    is_selected: NDArray[np.bool_],
    corners: NDArray[np.float64],
    frame_size: tuple[int, int],
    *,
    is_stated: bool,
) -> None:
    corners, tracks = corners[is_selected], table.tracks[is_selected]
    extent = corners[:, 2:].max(0)
    if extent.max() <= 2 and not is_stated:
        raise UserError(
            f"the boxes in {table.source} are fractions of the frame, not pixels; give --box-resolution 1x1, "
            "and --box-format cxcywh if they start with the center"
        )
    sizes = "they reach x={:.0f} and y={:.0f}, and a frame is {}x{}".format(*extent, *frame_size)
    remedy = "give the size that the tracker saw with --box-resolution WIDTHxHEIGHT"
    outside_count = int(((corners[:, :2] + corners[:, 2:]) / 2 > frame_size).any(1).sum())
    if outside_count > max(1, _MAX_OUTSIDE_FRACTION * len(corners)):
        is_transposed = (extent <= np.multiply(frame_size[::-1], 1.1)).all()
        remedy += ", or --no-rotate if it ignored the video's rotation" if is_transposed else ""
        raise UserError(
            f"{outside_count:,} of {len(corners):,} boxes in {table.source} do not fit the frames: {sizes}; check that "
            f"they belong to this video, or {remedy}"
        )
    coverage = (extent / frame_size).max()
    if coverage <= 0.7 and not is_stated:
        message = f"the boxes in {table.source} keep to the top left, as if made for a smaller video: {sizes}; {remedy}"
        if len(np.unique(tracks)) >= _MIN_TRACKS_FOR_EXTENT or (tracks < 0).sum() >= 100 * _MIN_TRACKS_FOR_EXTENT:
            raise UserError(f"{message}, even if that is the frame's own")
        if coverage <= 0.52:
            logger.warning(message)


def _find_repeated_rows(table: BoxTable, corners: NDArray[np.int64], order: NDArray[np.intp]) -> NDArray[np.bool_]:
    """Mark the copies of a row, and all but the most confident box of a track in a frame. `order` sorts them so."""
    previous, current = order[:-1], order[1:]
    has_same_key = (table.frames[previous] == table.frames[current]) & (table.tracks[previous] == table.tracks[current])
    is_copy = has_same_key & (corners[previous] == corners[current]).all(1)
    conflicts = current[has_same_key & ~is_copy & (table.tracks[current] >= 0)]
    if len(conflicts) > max(1, _MAX_REPEATED_FRACTION * len(order)):
        raise UserError(
            f"{table.source}: track {table.tracks[conflicts[0]]} has several boxes in frame "
            f"{table.frames[conflicts[0]]}, and so on for {len(conflicts):,} boxes; give each video its own box file, "
            "and write track -1 for detections"
        )
    is_repeated = np.zeros(len(corners), bool)
    is_repeated[current[is_copy]] = is_repeated[conflicts] = True
    return is_repeated
