"""Running a script as `__main__`, in this process and in its workers, with the patches applied."""

import ast
import multiprocessing
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from multiprocessing import spawn
from pathlib import Path
from types import ModuleType
from typing import Any

from ..errors import UserError
from ..torchreid_adapter.patches import apply_patches
from ..torchreid_adapter.workers import find_unguarded_call, make_missing_guard_error
from .main_script import MainScriptHooks, is_main_script


def run_script(script: Path, arguments: Sequence[str]) -> None:
    if not script.is_file():
        raise UserError(f"no script at {script}")
    _apply_all_patches()
    _patch_worker_startup()
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    path = str(script.absolute())
    tree = ast.parse(script.read_bytes(), path)
    # Workers import the script by this module's path, which is how they find the classes that it defines.
    main_module = sys.modules["__main__"] = ModuleType("__main__")
    main_module.__file__ = path
    with ExitStack() as exit_stack:
        if is_main_script(tree):
            _insert_hook_call(tree)
            vars(main_module)["__tlreid_hook__"] = MainScriptHooks(tree, vars(main_module), exit_stack).install
        try:
            exec(compile(tree, path, "exec", dont_inherit=True), vars(main_module))
        except UserError as error:
            if "in DataLoader worker" not in str(error):
                raise
            # torch puts the worker's traceback in the message.
            raise UserError(str(error).strip().splitlines()[-1].partition(": ")[2]) from error


def _insert_hook_call(tree: ast.Module) -> None:
    """Call `__tlreid_hook__` after the script's last top-level definition, and so before its entry point."""
    definitions = ast.FunctionDef | ast.ImportFrom
    index = max(index for index, node in enumerate(tree.body) if isinstance(node, definitions))
    tree.body.insert(index + 1, ast.parse("__tlreid_hook__()").body[0])


def _apply_all_patches() -> None:
    apply_patches("register")
    apply_patches("run")


class _PatchOnUnpickle:
    def __reduce__(self) -> tuple[Any, ...]:
        return _apply_all_patches, ()


def _patch_worker_startup() -> None:
    """Have each worker apply the patches before it imports the script, whose own imports may depend on them."""
    get_preparation_data = spawn.get_preparation_data

    def add_patches(name: str) -> dict[str, Any]:
        if location := find_unguarded_call():
            raise make_missing_guard_error(location)
        return {**get_preparation_data(name), "tlreid_ext": _PatchOnUnpickle()}

    spawn.get_preparation_data = add_patches
    multiprocessing.set_forkserver_preload([__name__])  # or each worker of each epoch would import torch again
