"""The argument types and the options that several commands share."""

import argparse
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

PRECISIONS = ("auto", "fp32", "bf16", "fp16")
WEIGHTS_HELP = "a checkpoint, an ONNX file, hf://OWNER/REPO/FILE, or a published model such as osnet_ain_x1_0_msmt17"
type AddArgument = Callable[..., object]


def parse_path(text: str) -> Path:
    return Path(text).expanduser()


def parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def parse_size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+) ?[x×,] ?(\d+)", text.lower())):  # noqa: RUF001
        raise argparse.ArgumentTypeError(f"expected HEIGHTxWIDTH, such as 384x128, got {text!r}")
    return int(match[1]), int(match[2])


def add_command(commands: Any, name: str, handler: str, summary: str) -> AddArgument:
    """Add a command, and return the `add_argument` method of its parser."""
    parser = commands.add_parser(name, help=summary, description=summary)
    parser.set_defaults(handler=handler)
    plugin_help = "a module or .py file to import first, which may register models and re-rankers; repeatable"
    parser.add_argument("--plugin", dest="plugins", action="append", default=[], metavar="MODULE", help=plugin_help)
    return parser.add_argument


def add_device_option(add: AddArgument) -> None:
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if one is usable)")


def add_hardware_options(add: AddArgument) -> None:
    add_device_option(add)
    add("--precision", choices=PRECISIONS, default="auto", help="the float type (default: the fastest native one)")


def add_model_options(add: AddArgument, *, required: bool = True) -> None:
    add("--weights", type=parse_path, required=required, metavar="FILE", help=WEIGHTS_HELP)
    add("--model", metavar="NAME", help="the architecture, if it cannot be recognized from the checkpoint")
    add("--input-size", type=parse_size, metavar="HxW", help="the input size, if the checkpoint does not record it")
    flip_help = "average the features of each image and its mirror image (default: the checkpoint's setting)"
    add("--flip", action=argparse.BooleanOptionalAction, help=flip_help)


def add_embedding_options(add: AddArgument, *, required: bool = True) -> None:
    add_model_options(add, required=required)
    add("--no-cache", action="store_true", help="do not read or write the feature cache")
    add_device_option(add)
    precision_help = "the number type; int8 runs on the CPU (default: the fastest float type for the model)"
    add("--precision", choices=(*PRECISIONS, "int8"), default="auto", help=precision_help)


def add_path_pattern_option(add: AddArgument) -> None:
    add("--path-pattern", metavar="PATTERN", help="the labels in each path, such as '{identity}/{camera}_{}.png'")


def add_images_argument(add: AddArgument) -> None:
    add("images", type=parse_path, metavar="IMAGES", help="a directory of images, or a CSV list of their paths")
    add_path_pattern_option(add)


def add_data_options(add: AddArgument) -> None:
    add("--config-file", metavar="CONFIG", help="a YAML file, or the name of a shipped recipe")
    root_help = "the directory that contains torchreid's data sets, or a labeled directory or CSV list"
    add("--root", type=parse_path, metavar="DIR", help=root_help)
    add_path_pattern_option(add)
    add("-s", "--sources", nargs="+", metavar="NAME", help="data sets to train on: names, directories or CSV lists")
    add("-t", "--targets", nargs="+", metavar="NAME", help="data sets to evaluate on (default: the sources)")
    add("--masks", type=parse_path, metavar="MASKS", help="a directory of person masks")
    add("--allow-training-identities", action="store_true", help="allow test identities that the model was trained on")
    add("pairs", nargs="*", metavar="KEY VALUE", help="config overrides, such as: train.max_epoch 10")
