"""From a video and a tracker's boxes to person crops with their camera, track and frame."""

import hashlib
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..errors import UserError
from ..utils.files import PathLike, atomic_write
from ..utils.log import logger
from ..utils.progress import track_progress
from .box_selection import Boxes, BoxOptions, format_skipped_counts, select_boxes
from .crop_directory import CropDirectory, Recording, format_crop_name, list_crop_names
from .csv_dataset import normalize_label
from .mot import BoxTable, read_mot_file
from .near_duplicates import compute_thumbnail, is_same_view
from .video import FrameDirectory, VideoFile, open_frames

_JPEG_OPTIONS = {"quality": 95, "subsampling": 0}


@dataclass(frozen=True)
class CropReport:
    """The result of `crop_video`."""

    list_path: Path  # the list of all crops in the directory
    crop_count: int  # of this video
    created_count: int  # written by this call
    offset: int  # added to the track and frame numbers of this video
    skipped: Counter[str]  # the number of boxes without a crop, by reason


def crop_video(
    frames: PathLike,
    boxes_file: PathLike,
    camera: str,
    output_directory: PathLike,
    box_options: BoxOptions | None = None,
    *,
    first_frame: int | None = None,
    frame_numbering: str | None = None,
    rotate: bool = True,
    thin: bool = True,
    overwrite: bool = False,
) -> CropReport:
    """Add the person crops of one video to `output_directory` and to its `crops.csv`, or resume doing so.

    Args:
        frames: A video file, a directory of frames, or a MOTChallenge sequence directory.
        boxes_file: The boxes in MOT format.
        camera: The camera's name.
        output_directory: A new directory, or one with the crops of other videos.
        box_options: How to interpret and filter the boxes.
        first_frame: The number that the boxes give the first frame. By default 1, or 0 if a box has that.
        frame_numbering: For a directory, whether frame numbers follow the file "names" or the files' "order".
        rotate: Whether to apply the display rotation of a video file.
        thin: Whether to skip a box that looks the same as the previous crop of its track.
        overwrite: Whether to replace this video's crops from other boxes or options.

    Raises:
        UserError: If an input is unreadable, or the boxes do not fit the frames.
    """
    camera = _normalize_camera(camera)
    frames, boxes_file = Path(frames), Path(boxes_file)
    output = CropDirectory(Path(output_directory), [frames, boxes_file])
    table, source = read_mot_file(boxes_file), open_frames(frames, rotate=rotate)
    numbers = np.unique(table.frames)
    indices = _find_frame_indices(table, source, numbers, first_frame, frame_numbering)
    has_frame = indices[np.searchsorted(numbers, table.frames)] >= 0
    boxes, skipped = select_boxes(table, has_frame, source.frame_size, box_options or BoxOptions())
    frame_indices = indices[np.searchsorted(numbers, boxes.frames)]
    logger.info(
        f"{frames}: {source.frame_count:,} frames of {source.frame_size[0]}x{source.frame_size[1]}. {boxes_file}: "
        f"{len(table.frames):,} boxes, from frame {boxes.frames[0]} ({source.get_frame_name(frame_indices[0])}) "
        f"to {boxes.frames[-1]} ({source.get_frame_name(frame_indices[-1])})."
    )

    digest = hashlib.sha256(np.column_stack([*boxes, frame_indices]).tobytes() + bytes([rotate, thin])).hexdigest()
    max_number = int(max(boxes.frames.max(), boxes.tracks.max()))
    with output.open_recording(
        camera, frames.resolve().stem, source.compute_fingerprint(), digest, max_number, overwrite=overwrite
    ) as recording:
        ranks = np.arange(len(boxes.frames)) - np.searchsorted(boxes.frames, boxes.frames)
        frame_numbers, tracks = boxes.frames.tolist(), boxes.tracks.tolist()
        names = list(map(format_crop_name, frame_numbers, tracks, ranks.tolist()))
        existing_names = list_crop_names(recording.directory)
        has_crop = np.array([name in existing_names for name in names])
        existing_count, unreadable_count = int(has_crop.sum()), 0
        if not recording.is_complete:
            unreadable_count = _write_crops(source, frame_indices, boxes, names, has_crop, recording, thin=thin)
            output.add_crops(recording, [(names[i], tracks[i], frame_numbers[i]) for i in np.flatnonzero(has_crop)])
    crop_count = int(has_crop.sum())
    skipped["in unreadable frames"] = unreadable_count
    skipped["near-identical to their track's previous crop"] = len(names) - crop_count - unreadable_count
    if not crop_count:
        raise UserError(f"{boxes_file} has no box to crop: {format_skipped_counts(skipped)}")
    return CropReport(output.list_path, crop_count, crop_count - existing_count, recording.offset, +skipped)


def _normalize_camera(name: str) -> str:
    """Return the label that readers of the list will see, so that names which they merge are one camera here too."""
    label = normalize_label(name)
    if not (label and label.isprintable()):
        raise UserError(f"--camera {name!r} would be read as a missing value or is not printable; choose another name")
    return label


def _find_frame_indices(
    table: BoxTable,
    source: VideoFile | FrameDirectory,
    numbers: NDArray[np.int64],
    first_frame: int | None,
    frame_numbering: str | None,
) -> NDArray[np.int64]:
    """Return the index in `source` for each of the ascending frame `numbers`, or -1 where a directory has a gap."""
    first_frame = min(1, int(numbers[0])) if first_frame is None else first_frame
    if numbers[0] < first_frame:
        raise UserError(f"{table.source} has a box in frame {numbers[0]}, which is before --first-frame {first_frame}")
    indices = source.find_indices(numbers, first_frame, frame_numbering)
    if indices.max() >= source.frame_count:
        raise UserError(
            f"the boxes in {table.source} do not fit {source.path}: they run from frame {numbers[0]} to {numbers[-1]}, "
            f"and it has {source.frame_count:,} frames; check that they belong to this video and that it is complete"
        )
    return indices


def _find_last_boxes(tracks: NDArray[np.int64], is_candidate: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Mark the last candidate of each track."""
    candidates = np.flatnonzero(is_candidate & (tracks >= 0))[::-1]
    is_last = np.zeros(len(tracks), bool)
    is_last[candidates[np.unique(tracks[candidates], return_index=True)[1]]] = True
    return is_last


def _write_crops(
    source: VideoFile | FrameDirectory,
    frame_indices: NDArray[np.int64],
    boxes: Boxes,
    names: list[str],
    has_crop: NDArray[np.bool_],
    recording: Recording,
    *,
    thin: bool,
) -> int:
    """Write the missing crops in order, update `has_crop`, and return the number of boxes in unreadable frames.

    No box is thinned in a frame where a track starts. Two tracks that overlap in time therefore have crops in a common
    frame, from which clustering knows that they are two people.
    """
    is_last = _find_last_boxes(boxes.tracks, np.ones(len(names), bool))
    start_frames = boxes.frames[np.unique(boxes.tracks, return_index=True)[1]]
    is_required = has_crop | np.isin(boxes.frames, start_frames) | (boxes.tracks < 0) | (not thin)
    is_pending = np.ones(len(names), bool)
    if recording.is_interrupted and has_crop.any():
        # Of the boxes up to the last crop, only each unfinished track's latest crop is read again, as its reference.
        is_pending[: np.flatnonzero(has_crop)[-1] + 1] = False
        is_unfinished = np.isin(boxes.tracks, boxes.tracks[is_pending])
        is_pending |= (is_required & ~has_crop) | (_find_last_boxes(boxes.tracks, has_crop) & is_unfinished)
    pending = np.flatnonzero(is_pending)
    indices, starts = np.unique(frame_indices[pending], return_index=True)
    references: dict[int, NDArray[np.float32]] = {}  # the thumbnail of each active track's latest crop
    unreadable_count = 0
    with closing(source.read_frames(indices.tolist())) as frames:
        progress = track_progress(frames, "Cropping", total=len(indices), unit="frame")
        for pixels, box_indices in zip(progress, np.split(pending, starts[1:]), strict=False):
            if pixels is None:
                unreadable_count += int((~has_crop[box_indices]).sum())
                continue
            if pixels.shape[1::-1] != source.frame_size:
                raise UserError(
                    "{}: {} is {}x{}, and the first frame is {}x{}; crop each resolution as a video of its own".format(
                        source.path,
                        source.get_frame_name(frame_indices[box_indices[0]]),
                        *pixels.shape[1::-1],
                        *source.frame_size,
                    )
                )
            for index in box_indices.tolist():
                track, (left, top, right, bottom) = int(boxes.tracks[index]), boxes.corners[index]
                image = Image.fromarray(pixels[top:bottom, left:right])
                is_kept = True
                if thin and track >= 0:
                    thumbnail, reference = compute_thumbnail(image), references.pop(track, None)
                    if reference is not None and not is_required[index] and is_same_view(reference, thumbnail):
                        is_kept, thumbnail = False, reference
                    if not is_last[index]:
                        references[track] = thumbnail
                if is_kept and not has_crop[index]:
                    with atomic_write(recording.directory / names[index], durable=False) as file:
                        image.save(file, "JPEG", **_JPEG_OPTIONS)
                    has_crop[index] = True
    return unreadable_count
