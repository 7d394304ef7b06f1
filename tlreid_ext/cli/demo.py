"""The command `demo`."""

from argparse import Namespace

from ..demo import pipeline


def run_demo(options: Namespace) -> None:
    pipeline.run_demo(options.out, options.device, quick=options.quick)
