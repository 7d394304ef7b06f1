"""The command `train`."""

from argparse import Namespace

from ..training.from_config import train_from_config
from .options import build_config


def train_model(options: Namespace) -> None:
    config = build_config(options)
    height, width = options.input_size or (None, None)
    precision = None if options.precision == "auto" else options.precision
    overrides = {"model.load_weights": options.weights, "model.name": options.model}
    overrides |= {"data.height": height, "data.width": width, "train.precision": precision, "test.precision": precision}
    config.merge_from_list([item for pair in overrides.items() if pair[1] is not None for item in pair])
    train_from_config(config, options.device)
