"""The `tlreid` command. Handlers are imported on demand, so that help and usage errors do not import torch."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module

from ..errors import UserError, get_first_line
from .output_options import check_output_options, redirect_log
from .parser import parse_arguments
from .runtime import prepare_runtime


def main(arguments: Sequence[str] | None = None) -> int:
    command_line = sys.argv[1:] if arguments is None else list(arguments)
    options = parse_arguments(command_line)
    options.command_line = tuple(command_line)  # pages record it
    module_name, function_name = options.handler.split(":")
    try:
        check_output_options(options)
        with redirect_log(options), prepare_runtime(options):
            getattr(import_module(f".{module_name}", __name__), function_name)(options)
    except UserError as error:
        return _report_error(str(error))
    except BrokenPipeError:  # as from `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 141
    except OSError as error:
        if options.command == "run":  # errors in the script keep their tracebacks
            raise
        return _report_error(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except (MemoryError, RuntimeError) as error:
        from ..utils.device import is_out_of_memory

        if not is_out_of_memory(error):
            raise
        return _report_error(f"out of memory ({get_first_line(error)}); close other programs, or use another --device")
    except KeyboardInterrupt:
        return 130
    return 0


def _report_error(message: str) -> int:
    print(f"tlreid: error: {' '.join(message.splitlines())}", file=sys.stderr)
    return 1
