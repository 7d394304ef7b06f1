"""What each command writes, checked against the rule for outputs before the command starts."""

import sys
from argparse import Namespace
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from pathlib import Path

from ..errors import UserError
from ..utils import outputs
from ..utils.atomic import get_descriptor, is_stream

# Command -> option -> kind. The other commands name their own files, and check them themselves.
OUTPUT_OPTIONS: dict[str, dict[str, outputs.OutputKind | outputs.DirectoryKind]] = {
    "make-masks": {"out": outputs.MASK_DIRECTORY},
    "fit-segmenter": {"out": outputs.SEGMENTER},
    "test": {"json": outputs.SCORES, "html": outputs.REPORT_PAGE},
    "cluster": {"out": outputs.CLUSTER_LIST, "html": outputs.CLUSTER_PAGE},
    "embed": {"out": outputs.FEATURES},
    "index": {"out": outputs.GALLERY},
    "search": {"json": outputs.SEARCH_RESULTS, "html": outputs.SEARCH_PAGE},
    "calibrate": {"out": outputs.CALIBRATED_MODEL},
    "export": {"out": outputs.ONNX_MODEL},
}


def check_output_options(options: Namespace) -> None:
    """Raise `UserError` unless every output option may be written. Every other path option is an input."""
    kinds, destinations = OUTPUT_OPTIONS.get(options.command, {}), _get_destinations(options)
    values = (value for name, value in vars(options).items() if name not in kinds)
    inputs = [item for value in values for item in (value if isinstance(value, list) else [value])]
    inputs = [path for path in inputs if isinstance(path, Path)]
    option_by_file: dict[Path, str] = {}
    for name, path in destinations.items():
        if not is_stream(path) and (other := option_by_file.setdefault(path.resolve(), name)) != name:
            raise UserError(f"--{other} and --{name} both name {path}; give each its own file")
        is_in_place = options.command == "calibrate" and options.weights and path.resolve() == options.weights.resolve()
        if is_in_place and outputs.MODEL.matches(path):
            continue
        # `index` adds to its directory, which may therefore be that of the images.
        outputs.check_output(path, kinds[name], () if options.command == "index" else inputs)


def redirect_log(options: Namespace) -> AbstractContextManager[object]:
    """Send the log to stderr while stdout carries an output, as with `--json /dev/stdout`."""
    uses_stdout = any(get_descriptor(path) == 1 for path in _get_destinations(options).values())
    return redirect_stdout(sys.stderr) if uses_stdout else nullcontext()


def _get_destinations(options: Namespace) -> dict[str, Path]:
    return {name: path for name in OUTPUT_OPTIONS.get(options.command, {}) if (path := getattr(options, name))}
