"""The command `crop`."""

from argparse import Namespace

from ..data.box_selection import BoxOptions, format_skipped_counts
from ..data.cropping import crop_video
from ..utils.log import logger


def crop_tracks(options: Namespace) -> None:
    report = crop_video(
        options.frames,
        options.boxes,
        options.camera,
        options.out,
        BoxOptions(
            options.box_format, options.box_resolution, options.person_class, options.min_confidence, options.min_size
        ),
        first_frame=options.first_frame,
        frame_numbering=options.frame_numbers,
        rotate=not options.no_rotate,
        thin=not options.keep_all,
        overwrite=options.overwrite,
    )
    logger.info(
        f"{report.crop_count:,} crops of camera {options.camera} in {report.list_path}: "
        f"{report.created_count:,} made now."
    )
    if report.skipped:
        logger.info(f"Left out {report.skipped.total():,} boxes: {format_skipped_counts(report.skipped)}.")
    if report.offset:
        logger.info(f"This camera has other videos, so {report.offset:,} is added to the track and frame numbers.")
