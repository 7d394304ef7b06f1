"""What every command does before its work: select the device, import plugins and join torchrun's process group."""

import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from ..errors import UserError


@contextmanager
def prepare_runtime(options: Namespace) -> Iterator[None]:
    device_name = getattr(options, "device", "cpu")
    if options.command == "run" and device_name:
        _hide_other_devices(device_name)
    for plugin in options.plugins:
        _import_plugin(plugin)
    if options.command == "run":  # the script may select its GPUs, or create a process group, by itself
        yield
        return

    import torch

    from ..utils.device import find_gpu_problem, resolve_device
    from ..utils.distributed import use_process_group
    from ..utils.log import logger

    if device_name is None and (problem := find_gpu_problem()):
        logger.warning(f"running on the CPU, because {problem}")
    device = resolve_device(device_name)
    if device.type == "cuda" and device.index:
        torch.cuda.set_device(device)
    with use_process_group(device):
        yield


def _hide_other_devices(device_name: str) -> None:
    """Apply --device through `CUDA_VISIBLE_DEVICES`, because torchreid's scripts use every visible GPU."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if device_name == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif device_name != "cuda":
        match = re.fullmatch(r"cuda:(\d+)", device_name)
        if not match or (visible is not None and int(match[1]) >= len(visible.split(","))):
            raise UserError(f"cannot use device {device_name!r}; give cpu, cuda, or cuda:N for a visible GPU")
        os.environ["CUDA_VISIBLE_DEVICES"] = match[1] if visible is None else visible.split(",")[int(match[1])]
    if device_name != "cpu":
        from ..utils.device import resolve_device

        resolve_device("cuda")


def _import_plugin(name: str) -> None:
    """Import a module by its name, from the working directory too, or by the path of its file."""
    path = Path(name).expanduser()
    directory, module_name = (path.parent, path.stem) if name.endswith(".py") else (Path(), name)
    sys.path.append(str(directory.absolute()))
    try:
        import_module(module_name)
    except ModuleNotFoundError as error:
        raise UserError(f"cannot import --plugin {name}: {error}") from error
