"""The options of `calibrate` and `compare`."""

from typing import Any

from .common import add_command, add_data_options, add_embedding_options, parse_path


def add_commands(commands: Any) -> None:
    add = add_command(commands, "calibrate", "verification:calibrate_threshold", "fit the same-person threshold")
    add_embedding_options(add, required=False)
    add_data_options(add)
    add("--gallery", type=parse_path, metavar="GALLERY", help="calibrate this gallery on its own identities instead")
    rate_help = "the accepted fraction of searches for an unknown person, and of pairs (default: %(default)s)"
    add("--false-match-rate", type=float, default=0.01, metavar="RATE", help=rate_help)
    output_help = "the calibrated checkpoint to write (default: --weights, if tlreid wrote that file)"
    add("--out", type=parse_path, metavar="FILE", help=output_help)

    add = add_command(commands, "compare", "verification:compare_images", "print the similarity of two images")
    add("first", type=parse_path, metavar="A", help="the first image")
    add("second", type=parse_path, metavar="B", help="the second image")
    add_embedding_options(add)
