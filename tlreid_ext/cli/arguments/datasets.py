"""The options of `demo`, `download` and `crop`."""

import argparse
import re
from typing import Any

from .common import add_command, add_device_option, parse_path, parse_size


def parse_resolution(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text.lower())):
        raise argparse.ArgumentTypeError(f"expected WIDTHxHEIGHT, such as 1920x1080, got {text!r}")
    return int(match[1]), int(match[2])


def add_commands(commands: Any) -> None:
    add = add_command(commands, "demo", "demo:run_demo", "run the whole pipeline on a synthetic data set")
    add("--out", type=parse_path, default="tlreid-demo", metavar="DIR", help="output directory (default: %(default)s)")
    add("--quick", action="store_true", help="run every stage on a tiny data set, whose scores are meaningless")
    add_device_option(add)

    add = add_command(commands, "download", "download:download_dataset", "download, verify and unpack a data set")
    add("dataset", choices=["market1501"], help="the name of the data set")
    add("--root", type=parse_path, required=True, metavar="DIR", help="the directory that contains the data sets")
    add("--url", help="the URL of a mirror of the same archive")

    add = add_command(commands, "crop", "crop:crop_tracks", "crop the people that a tracker found in a video")
    add("frames", type=parse_path, metavar="FRAMES", help="a video file, or a directory of its frames")
    boxes_help = "the boxes in MOT format: frame,track,left,top,width,height"
    add("--boxes", type=parse_path, required=True, metavar="FILE", help=boxes_help)
    add("--camera", required=True, metavar="NAME", help="the name of the camera")
    add("--out", type=parse_path, required=True, metavar="DIR", help="the crop directory to create or add to")
    add("--keep-all", action="store_true", help="also keep the near-identical frames of a track")
    size_help = "the smallest crop to keep (default: 24x8)"
    add("--min-size", type=parse_size, default=(24, 8), metavar="HxW", help=size_help)
    add("--min-confidence", type=float, metavar="SCORE", help="leave out boxes with a lower confidence")
    add("--person-class", type=int, metavar="N", help="the class to crop (default: 1 in ground truth, otherwise 0)")
    format_help = "the top left corner and the size (default), two corners, or the center and the size"
    add("--box-format", choices=["xywh", "xyxy", "cxcywh"], help=format_help)
    resolution_help = "the frame size that the boxes refer to, or 1x1 for fractions (default: the video's)"
    add("--box-resolution", type=parse_resolution, metavar="WxH", help=resolution_help)
    add("--first-frame", type=int, metavar="N", help="the number of the first frame (default: 1, or 0 if a box has it)")
    numbers_help = "whether the boxes use the numbers in a directory's file names, or count its files"
    add("--frame-numbers", choices=["names", "order"], help=numbers_help)
    add("--no-rotate", action="store_true", help="ignore a video's rotation metadata, if the tracker did")
    add("--overwrite", action="store_true", help="replace this video's crops from other boxes or options")
