"""The stages of the demo, which call the same functions as the other commands."""

from pathlib import Path

from ..config import load_config
from ..embedding.trained_model import TrainedModel
from ..errors import UserError
from ..masks.fit import fit_segmenter
from ..masks.make import make_masks
from ..masks.segmenter import Segmenter
from ..report.evaluation import write_report
from ..report.image_grid import write_contact_sheet
from ..report.provenance import Provenance
from ..training.from_config import train_from_config
from ..utils.device import Device
from ..utils.files import lock_directory, write_text
from ..utils.log import logger
from ..utils.outputs import REPORT_PAGE, OutputKind, check_output, read_header
from .own_cameras import search_new_cameras
from .synthetic_dataset import generate_dataset

_NOTICE = "The demo's data is synthetic: the pedestrians are drawn, and its scores say nothing about real ones."
_QUICK_NOTICE = "With --quick the models are barely trained, so the scores mean nothing."
_MARKER_NAME = "SYNTHETIC.txt"
_MARKER_KIND = OutputKind("the demo's notice", lambda path: read_header(path).startswith(_NOTICE.encode()))


def run_demo(output_directory: Path, device: Device = None, *, quick: bool = False) -> None:
    """Run every stage, or resume the run in `output_directory`. `quick` uses a tiny data set and few steps."""
    notice = f"{_NOTICE} {_QUICK_NOTICE}" if quick else _NOTICE
    marker, report_path = output_directory / _MARKER_NAME, output_directory / "report.html"
    true_masks, predicted_masks = output_directory / "drawn-masks", output_directory / "masks"
    if not marker.exists() and any(output_directory.glob("[!.]*")):
        raise UserError(f"{output_directory} holds other files; choose a new directory with --out")
    check_output(marker, _MARKER_KIND)
    check_output(report_path, REPORT_PAGE)
    with lock_directory(output_directory):
        if marker.exists() and (_QUICK_NOTICE.encode() in read_header(marker)) != quick:
            raise UserError(f"the demo in {output_directory} was run with another --quick setting; change --out")
        write_text(marker, notice + "\n")
        logger.info(f"{notice}\n\n1/6 Generating synthetic pedestrians")
        sizes = {"train": 4, "test": 4, "cameras": 2, "images_per_camera": 2} if quick else {}
        generate_dataset(image_directory := output_directory / "synthetic", true_masks, **sizes)

        logger.info("2/6 Training DeepLabV3+ on the ground-truth masks of the training split")
        segmenter_path = output_directory / "segmenter.pth"
        if not segmenter_path.exists():
            train_directory, steps = image_directory / "bounding_box_train", 40 if quick else 200
            mean_iou = fit_segmenter(train_directory, true_masks, segmenter_path, steps=steps, device=device)
            logger.info(f"Held-out IoU {mean_iou:.2f}")

        logger.info("3/6 Predicting masks")
        report = make_masks(image_directory, predicted_masks, Segmenter(segmenter_path, device=device), overwrite=True)
        write_contact_sheet(report.store, sorted(report.foreground))

        logger.info("4/6 Training tl_transnet_lite without pretrained weights, and scoring each re-ranking method")
        settings = {
            "data.sources": [str(image_directory)],
            "data.masks": predicted_masks,
            "data.save_dir": output_directory / "run",
            "model.pretrained": False,
            "train.max_epoch": 1 if quick else 5,
            "train.batch_size": 8 if quick else 32,
            "train.keep_checkpoints": 1,
            "test.rerank": "all",
        }
        config = load_config("tl_transnet_lite", [item for pair in settings.items() for item in pair])
        engine = train_from_config(config, device)

        logger.info("5/6 Writing the report")
        model = TrainedModel.load(weights := output_directory / "run" / "model.pth")
        provenance, title = Provenance(["demo", *["--quick"] * quick], [weights]), "Demo on synthetic pedestrians"
        write_report(report_path, engine.evaluations, [model], title=title, provenance=provenance)

        logger.info("6/6 Cropping the videos of new cameras, adapting the model without labels, and searching")
        search_path = search_new_cameras(weights, output_directory / "new-cameras", device, quick=quick)
        logger.info(f"\nOpen {report_path} and {search_path}\n{notice}")
