"""The options of `export`."""

from typing import Any

from .common import add_command, add_model_options, parse_path


def add_commands(commands: Any) -> None:
    add = add_command(commands, "export", "export:export_model", "export a model to ONNX")
    add_model_options(add)
    add("--out", type=parse_path, required=True, metavar="FILE.onnx", help="the ONNX file to write")
    add("--device", choices=["cpu"], default="cpu", help="the graph is always traced and verified on the CPU")
    target_help = "the tracker whose input the graph accepts (default: the model's own size and normalization)"
    add("--target", choices=["ultralytics", "boxmot"], help=target_help)
    add("--int8", action="store_true", help="quantize the graph, if its features still agree with the float ones")
    images_help = "a directory or CSV list of your own crops, which calibrate and check --int8"
    add("--images", type=parse_path, metavar="IMAGES", help=images_help)
