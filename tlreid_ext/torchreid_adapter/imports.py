"""Imports torchreid so that both of its builds have the same module names."""

import sys
import warnings
from importlib import import_module
from typing import Any

from ..errors import check_opencv

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "Cython evaluation")  # our scorer replaces it
    check_opencv()
    import torchreid

__all__ = ["import_torchreid_module", "replace_everywhere", "torchreid"]

# PyPI's build keeps its modules under torchreid.reid. All of them get their upstream names too: with only some
# aliased, an import of the others would load second copies of their classes.
for _name, _module in list(sys.modules.items()):
    if _name.startswith("torchreid.reid."):
        sys.modules.setdefault(_name.replace(".reid.", ".", 1), _module)


def import_torchreid_module(name: str) -> Any:
    """Return `torchreid.<name>`, by its upstream name."""
    return import_module(f"torchreid.{name}")


def replace_everywhere(original: Any, replacement: Any) -> None:
    """Rebind a function in every torchreid module that has imported it."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "torchreid":
            for attribute, value in list(vars(module).items()):
                if value is original:
                    setattr(module, attribute, replacement)
