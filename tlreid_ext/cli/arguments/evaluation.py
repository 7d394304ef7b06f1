"""The options of `test`."""

import argparse
from collections.abc import Callable
from typing import Any

from .common import add_command, add_data_options, add_embedding_options, parse_path, parse_size

PROTOCOLS = ("standard", "multi-query", "tracklet", "clothes-changing")


def _create_list_parser[T](convert: Callable[[str], T], example: str) -> Callable[[str], tuple[T, ...]]:
    def parse_list(text: str) -> tuple[T, ...]:
        try:
            return tuple(dict.fromkeys(map(convert, text.split(","))))
        except ValueError:
            raise argparse.ArgumentTypeError(f"expected a list such as {example}, got {text!r}") from None

    return parse_list


def add_commands(commands: Any) -> None:
    add = add_command(commands, "test", "evaluation:score_model", "evaluate a model, with and without re-ranking")
    add_embedding_options(add, required=False)
    add_data_options(add)
    file_pair: dict[str, Any] = {"type": parse_path, "nargs": 2, "metavar": ("QUERY.npz", "GALLERY.npz")}
    add("--features", **file_pair, help="score these features instead of a model; --root then locates their images")
    add("--protocol", choices=PROTOCOLS, default="standard", help="the evaluation protocol (default: standard)")
    add(
        "--rerank",
        metavar="METHOD",
        help="none, k-reciprocal, ca-jaccard, gcr, fast-gcr, bar, bar-plus, a plugin's, or all",
    )
    add("--stress", action="store_true", help="also evaluate with swapped backgrounds; requires --masks")
    add("--compare", type=parse_path, metavar="FILE", help="a second checkpoint, to compare with a paired interval")
    add("--compare-model", metavar="NAME", help="the architecture of --compare (default: --model)")
    add("--compare-input-size", type=parse_size, metavar="HxW", help="its input size (default: --input-size)")
    add("--compare-features", **file_pair, help="a second pair of feature files, to compare with --features")
    add("--sweep", action="store_true", help="also score the re-ranker over a grid of k1, k2 and lambda")
    for name, convert, default in (("k1", int, "10,15,20,30"), ("k2", int, "1,3,6"), ("lambda", float, "0.5,0.7,0.9")):
        sweep_help = f"the values of {name}, which imply --sweep (default: {default})"
        add(f"--sweep-{name}", type=_create_list_parser(convert, default), metavar="LIST", help=sweep_help)
    add("--json", type=parse_path, metavar="FILE", help="write the scores as JSON")
    add("--html", type=parse_path, metavar="FILE", help="write a page of curves, rank lists, masks and activations")
    add("--beside", type=parse_path, metavar="FILE", help="a second checkpoint, for the page's activation maps")
    add("--beside-model", metavar="NAME", help="the architecture of --beside, if its checkpoint does not record it")
