"""DataLoader workers that start by forkserver or spawn, and so import the main script and inherit no patch."""

import ast
import linecache
import multiprocessing
import sys
import traceback
from collections.abc import Callable
from typing import Any

from ..errors import UserError


def find_unguarded_call() -> str | None:
    """Return the main script's line that is running now, unless it is under `if __name__ == "__main__"`."""
    path = getattr(sys.modules["__main__"], "__file__", None)
    for frame, line in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "<module>" and frame.f_code.co_filename == path:
            if frame.f_globals.get("__name__") != "__main__" or not (source := "".join(linecache.getlines(path))):
                return None
            is_guarded = any(
                isinstance(node, ast.If)
                and node.lineno <= line <= (node.end_lineno or 0)
                and "__name__" in ast.unparse(node.test)
                for node in ast.walk(ast.parse(source))
            )
            return None if is_guarded else f"{path}, line {line}"
    return None


def make_missing_guard_error(location: str) -> UserError:
    return UserError(
        f'{location} starts worker processes, which import the script again; move its code under `if __name__ == "'
        '__main__":`, or use 0 workers'
    )


def init_data_manager(original: Callable[..., None], manager: Any, *args: Any, **kwargs: Any) -> None:
    """Have the workers of a script without a main guard start by fork, as they did by default before Python 3.14."""
    original(manager, *args, **kwargs)
    test_loaders = [loader for pair in manager.test_loader.values() for loader in pair.values()]
    loaders: list[Any] = [manager.train_loader, getattr(manager, "train_loader_t", None), *test_loaders]
    loaders = [loader for loader in loaders if loader is not None and loader.num_workers]
    if loaders and multiprocessing.get_start_method(allow_none=True) != "fork" and (location := find_unguarded_call()):
        if sys.platform != "linux":
            raise make_missing_guard_error(location)
        for loader in loaders:
            loader.multiprocessing_context = "fork"
