"""The options of `cluster` and `adapt`."""

import argparse
import math
from typing import Any

from .common import (
    add_command,
    add_embedding_options,
    add_hardware_options,
    add_images_argument,
    add_model_options,
    parse_count,
    parse_path,
)


def _parse_minutes(text: str) -> float:
    try:
        minutes = float(text)
    except ValueError:
        minutes = math.nan
    if not 0 < minutes < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive number of minutes, got {text!r}")
    return minutes


def add_commands(commands: Any) -> None:
    add = add_command(commands, "cluster", "adaptation:cluster_images", "group unlabeled images by person")
    add_images_argument(add)
    add_embedding_options(add)
    add("--out", type=parse_path, required=True, metavar="FILE.csv", help="the list of identities to write")
    add("--html", type=parse_path, metavar="FILE", help="write a page of the clusters, the doubtful ones first")
    search_help = "approximate is faster for over 100,000 images, and requires FAISS (default: %(default)s)"
    add("--neighbor-search", choices=["exact", "approximate"], default="exact", help=search_help)

    add = add_command(commands, "adapt", "adaptation:adapt_weights", "fine-tune a model on unlabeled images")
    add_images_argument(add)
    add_model_options(add)
    add("--out", type=parse_path, required=True, metavar="DIR", help="the directory of the run, which gets model.pth")
    add("--max-minutes", type=_parse_minutes, metavar="N", help="shorten the schedule to end within this time")
    add("--steps", type=parse_count, metavar="N", help="the number of batches (default: from the number of images)")
    add("--seed", type=parse_count, default=1, metavar="N", help="the random seed (default: %(default)s)")
    add_hardware_options(add)
