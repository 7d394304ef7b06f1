"""The parser of all commands. The manual's command reference is generated from the help texts."""

import argparse

from .. import __version__
from .arguments import adaptation, datasets, evaluation, export, masks, retrieval, training, verification


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of `tlreid`. Each command sets `handler` to the "module:function" that runs it."""
    parser = argparse.ArgumentParser(
        prog="tlreid", description="Person re-identification with TL-TransNet and torchreid."
    )
    parser.add_argument("--version", action="version", version=__version__, help="print the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True, help="the command to run")
    for module in (datasets, masks, training, adaptation, evaluation, retrieval, verification, export):
        module.add_commands(commands)
    return parser


def parse_arguments(arguments: list[str]) -> argparse.Namespace:
    parser = build_parser()
    commands = next(action.choices for action in parser._actions if isinstance(action, argparse._SubParsersAction))
    # Only a command's own parser accepts options between its positional arguments.
    if arguments and arguments[0] in commands and arguments[0] != "run":
        return commands[arguments[0]].parse_intermixed_args(arguments[1:], argparse.Namespace(command=arguments[0]))
    return parser.parse_args(arguments)
