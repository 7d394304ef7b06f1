"""The command `run`."""

from argparse import Namespace


def launch_script(options: Namespace) -> None:
    from ..launcher.runner import run_script

    run_script(options.script, options.arguments)
