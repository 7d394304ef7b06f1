"""The options of `train` and `run`."""

import argparse
from typing import Any

from .common import (
    add_command,
    add_data_options,
    add_device_option,
    add_hardware_options,
    parse_path,
    parse_size,
)


def add_commands(commands: Any) -> None:
    add = add_command(commands, "train", "training:train_model", "train a model, or resume its training")
    add_data_options(add)
    add("--transforms", nargs="+", metavar="NAME", help="the training augmentations; sets data.transforms")
    add("--weights", type=parse_path, metavar="FILE", help="a checkpoint to fine-tune; sets model.load_weights")
    add("--model", metavar="NAME", help="the architecture; sets model.name")
    add("--input-size", type=parse_size, metavar="HxW", help="the input size; sets data.height and data.width")
    add_hardware_options(add)

    add = add_command(commands, "run", "script:launch_script", "run an unmodified torchreid script with this plugin")
    add_device_option(add)
    add("script", type=parse_path, metavar="SCRIPT", help="a Python script, such as torchreid's scripts/main.py")
    add("arguments", nargs=argparse.REMAINDER, metavar="ARGS", help="the arguments that are passed to the script")
