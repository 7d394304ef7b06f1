"""The options of `make-masks` and `fit-segmenter`."""

from typing import Any

from .common import add_command, add_device_option, add_hardware_options, add_images_argument, parse_count, parse_path


def add_commands(commands: Any) -> None:
    add = add_command(commands, "make-masks", "masks:generate_masks", "generate person masks with DeepLabV3+")
    add_images_argument(add)
    add("--out", type=parse_path, required=True, metavar="MASKS", help="the mask directory to create or update")
    add("--segmenter", default="voc-r50", metavar="NAME_OR_FILE", help="voc-r50 (default), voc-r101, or a checkpoint")
    add("--config", type=parse_path, metavar="FILE", help="the mmsegmentation config of that checkpoint")
    add("--height", type=parse_count, metavar="PIXELS", help="the height that images are resized to (default: 256)")
    add("--person-class", type=int, metavar="N", help="the person class index (default: 15 of 21 classes, 1 of 2)")
    add("--overwrite", action="store_true", help="replace masks from another segmenter or tool")
    add("--against", type=parse_path, metavar="MASKS", help="report the mean IoU with these reference masks")
    add_hardware_options(add)

    add = add_command(commands, "fit-segmenter", "masks:train_segmenter", "train a compact DeepLabV3+ on given masks")
    add_images_argument(add)
    add("masks", type=parse_path, metavar="MASKS", help="the directory of the images' masks")
    add("--out", type=parse_path, required=True, metavar="FILE", help="the segmenter checkpoint to write")
    add("--steps", type=parse_count, default=4000, metavar="N", help="batches of 32 images (default: %(default)s)")
    add("--seed", type=parse_count, default=1, metavar="N", help="the random seed (default: %(default)s)")
    add_device_option(add)
