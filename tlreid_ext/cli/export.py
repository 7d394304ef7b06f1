"""The command `export`."""

from argparse import Namespace

from ..data.reader import read_images
from ..embedding.export import CHECKED_BATCHES, export_onnx
from ..embedding.trained_model import TrainedModel
from ..errors import UserError, format_truncated_list
from ..utils.log import logger


def export_model(options: Namespace) -> None:
    if options.images and not options.int8:
        raise UserError("--images calibrates and checks an int8 graph; add --int8, or leave --images out")
    image_paths = read_images(options.images).paths if options.images else []
    model = TrainedModel.load(options.weights, options.model, options.flip, options.input_size)
    settings = "int8" if options.int8 else "fp32", *model.preprocessing.size
    logger.info("Device: cpu, precision: {}, input: {} x {}".format(*settings))
    result = export_onnx(model, options.out, options.target, options.int8, image_paths)
    subject, batch_sizes = "its float graph" if options.int8 else "it", format_truncated_list(CHECKED_BATCHES)
    logger.info(
        f"Wrote {options.out}. At batches of {batch_sizes} {subject} is within {result.float_error:.1e} of PyTorch."
    )
    if (similarities := result.similarities) is not None:
        images = "of your images" if image_paths else "synthetic images"
        logger.info(
            f"In int8: {result.quantization}. On {len(similarities)} {images}, the cosine similarity to the float "
            f"features is {similarities.mean():.4f} on average and {similarities.min():.4f} at least."
        )
        if not image_paths:
            logger.info("Add --images IMAGES to calibrate and check it on your own images.")
