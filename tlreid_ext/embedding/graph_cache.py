"""A disk cache of exported graphs, so that a later process runs a model without building its torch network."""

import hashlib
import os
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from ..errors import UserError
from ..utils.files import atomic_write, check_writable, get_cache_directory

DIRECTORY_NAME = "graphs"
_MAX_BYTES = 2 << 30
_DIGEST_BYTES = 32
# Package -> the source files that define a built-in network or its export. torchreid has two layouts.
_SOURCE_PATTERNS = {
    "tlreid_ext": ("embedding/*.py", "model/*.py", "torchreid_adapter/models.py", "utils/onnx_export.py"),
    "torchreid": ("models/*.py", "reid/models/*.py"),
    "timm": ("version.py", "models/swin_transformer.py"),
    "torch": ("version.py",),
}


def read_graph(key: str) -> bytes | None:
    """Return the graph under `key`, or None if it is absent, damaged or from other source code."""
    path = _get_graph_path(key)
    with suppress(OSError), path.open("rb") as file:
        digest, content = file.read(_DIGEST_BYTES), file.read()
        if digest == hashlib.sha256(content).digest():
            with suppress(OSError):
                os.utime(path)
            return content
    return None


def write_graph(key: str, content: bytes) -> None:
    """Store a graph, and evict the least recently used ones beyond 2 GB. A storage fault only loses the entry."""
    path = _get_graph_path(key)
    with suppress(OSError, UserError):
        path.parent.mkdir(mode=0o700, exist_ok=True)
        check_writable(path)
        with atomic_write(path, durable=False) as file:
            file.writelines([hashlib.sha256(content).digest(), content])
        total_bytes = 0
        for entry in sorted(path.parent.glob("*.graph"), key=os.path.getmtime, reverse=True):
            total_bytes += entry.stat().st_size
            if total_bytes > _MAX_BYTES and entry != path:
                entry.unlink()


def _get_graph_path(key: str) -> Path:
    name = hashlib.sha256(key.encode() + _compute_source_digest()).hexdigest()
    return get_cache_directory() / DIRECTORY_NAME / f"{name}.graph"


@cache
def _compute_source_digest() -> bytes:
    """Hash the source files without importing them, so that an upgrade or an edit invalidates every graph."""
    digest = hashlib.sha256()
    for package, patterns in _SOURCE_PATTERNS.items():
        if (spec := find_spec(package)) and spec.origin:
            for path in sorted(path for pattern in patterns for path in Path(spec.origin).parent.glob(pattern)):
                digest.update(path.read_bytes())
    return digest.digest()
