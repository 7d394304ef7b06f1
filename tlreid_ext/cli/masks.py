"""The commands `make-masks` and `fit-segmenter`."""

from argparse import Namespace

from ..data.images import log_skipped
from ..data.reader import read_images
from ..masks.fit import fit_segmenter
from ..masks.make import make_masks
from ..masks.segmenter import Segmenter
from ..masks.store import MaskStore
from ..report.image_grid import write_contact_sheet
from ..utils.device import format_device, resolve_device, resolve_dtype
from ..utils.distributed import run_on_rank_zero
from ..utils.log import logger


def generate_masks(options: Namespace) -> None:
    paths = read_images(options.images, options.path_pattern, [options.out, options.against]).paths
    settings = {name: getattr(options, name) for name in ("height", "person_class", "precision", "device")}
    logger.info(format_device(device := resolve_device(options.device), resolve_dtype(options.precision, device)))
    segmenter = Segmenter(options.segmenter, options.config, **settings)
    report = make_masks(options.images, options.out, segmenter, overwrite=options.overwrite, paths=paths)
    paths = sorted(report.foreground)
    grid_path = run_on_rank_zero(lambda: write_contact_sheet(report.store, paths))
    log_skipped(report.skipped)
    logger.info(
        f"{len(paths):,} masks in {options.out}: {report.created_count:,} made now, "
        f"{len(report.empty):,} empty. See {grid_path}"
    )
    if options.against:
        mean_iou = report.store.compute_mean_iou(MaskStore.locate(options.against, paths), paths)
        logger.info(f"Mean IoU with {options.against}: {mean_iou:.3f}")


def train_segmenter(options: Namespace) -> None:
    paths = read_images(options.images, options.path_pattern, [options.masks]).paths
    logger.info(format_device(device := resolve_device(options.device), resolve_dtype("auto", device)))
    mean_iou = fit_segmenter(
        options.images,
        options.masks,
        options.out,
        steps=options.steps,
        seed=options.seed,
        device=options.device,
        paths=paths,
    )
    logger.info(f"Saved {options.out}. Mean IoU on the held-out images: {mean_iou:.3f}")
