"""Safe readers for the three file formats of `torch.save`: zip (1.6 and later), stream (before 1.6) and tar (0.1)."""

import io
import math
import mmap
import pickle
import struct
import tarfile
import zipfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .safe_pickle import PLAIN_GLOBALS, Constructor, PendingObject, load_pickle, require

_STREAM_MAGIC, _STREAM_PROTOCOL = 0x1950A86A20F9469CFC6C, 1001
_MAX_BROADCAST_ELEMENTS = 1 << 24  # of a tensor that has more elements than its storage, through a stride of 0
_MAX_COMPRESSION_RATIO = 20  # torch does not compress, but a repacked archive may
_STORAGE_DTYPES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
    "ComplexFloat": torch.complex64,
    "ComplexDouble": torch.complex128,
}


def read_torch_file(path: Path) -> Any:
    """Return the object in a `torch.save` file, on the CPU, without running its code or changing torch's allowlist.

    Raises `ForbiddenGlobalError` if it holds more than tensors and plain data, and any other `Exception` for damage.
    """
    with path.open("rb") as file:
        header = file.read(512)
        if header.startswith(b"PK\x03\x04"):
            # torch also reads sparse and quantized tensors, and the classes that the caller has allowlisted.
            with suppress(pickle.UnpicklingError):
                if not torch.serialization.get_unsafe_globals_in_checkpoint(path):
                    return torch.load(path, map_location="cpu", weights_only=True)
            return _read_zip(path)
        # Unlike a file's, the `read(n)` of a memory map allocates no more than the bytes that remain.
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as stream:
            return _read_tar(stream) if header[257:262] == b"ustar" else _read_stream(stream)


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 63


@dataclass(frozen=True)
class _Storage:
    elements: Tensor  # one-dimensional

    def get_view(self, offset: Any, count: Any) -> "_Storage":
        require(_is_count(offset) and _is_count(count), "invalid storage view")
        require(offset + count <= len(self.elements), "a storage view exceeds its storage")
        return _Storage(self.elements[offset : offset + count])

    def read_from(self, stream: Any) -> None:
        """Fill the storage with the next bytes of `stream`."""
        buffer = self.elements.view(torch.uint8).numpy().data
        for start in range(0, len(buffer), 1 << 24):
            size = min(1 << 24, len(buffer) - start)
            require(len(chunk := stream.read(size)) == size, "a storage is truncated")
            buffer[start : start + size] = chunk


class _StorageTable(dict[str | int, _Storage]):
    """Storages by key. Together they may not exceed `max_bytes`, the data that the file can hold."""

    def __init__(self, max_bytes: int) -> None:
        self.remaining_bytes = max_bytes

    def allocate_once(self, key: Any, dtype: Any, count: Any) -> _Storage:
        require((type(key) is str or _is_count(key)) and isinstance(dtype, torch.dtype), "invalid storage")
        require(_is_count(count), "invalid storage size")
        if key not in self:
            self.remaining_bytes -= count * dtype.itemsize
            require(self.remaining_bytes >= 0, "the storages are larger than the file")
            self[key] = _Storage(torch.empty(count, dtype=dtype, device="cpu"))
        elements = self[key].elements
        require((elements.dtype, len(elements)) == (dtype, count), "a storage is declared with two sizes or dtypes")
        return self[key]


def _build_tensor(storage: Any, offset: Any, shape: Any, strides: Any) -> Tensor:
    require(isinstance(storage, _Storage), "a tensor has no storage")
    require(isinstance(shape, tuple) and isinstance(strides, tuple), "invalid tensor shape")
    require(
        len(shape) == len(strides) <= 64 and all(map(_is_count, (offset, *shape, *strides))), "invalid tensor shape"
    )
    elements, element_count = storage.elements, math.prod(shape)
    if element_count == 0:
        require(max(shape) <= _MAX_BROADCAST_ELEMENTS, "an empty tensor has an implausible shape")
        return elements.new_empty(shape)
    last_index = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    require(last_index < len(elements), "a tensor's offset, shape and strides exceed its storage")
    require(element_count <= max(len(elements), _MAX_BROADCAST_ELEMENTS), "a tensor is far larger than its storage")
    return elements.as_strided(shape, strides, elements.storage_offset() + offset).detach()


def _build_tensor_v2(*arguments: Any) -> Tensor:
    *layout, requires_grad, _hooks = arguments
    return _build_tensor(*layout).requires_grad_(requires_grad is True)


def _build_parameter(data: Any, requires_grad: Any = True, *_hooks_and_state: Any) -> nn.Parameter:
    require(isinstance(data, Tensor), "a parameter has no tensor")
    return nn.Parameter(data, requires_grad is True and data.is_floating_point())


def _build_old_parameter(data: Any = None, requires_grad: Any = True) -> nn.Parameter | PendingObject:
    """Without `data`, the tensor is the first item of the state that follows."""
    if data is None:
        return PendingObject(lambda state: _build_parameter(state[0]))
    return _build_parameter(data, requires_grad)


def _build_size(sizes: Any) -> torch.Size:
    require(type(sizes) is tuple and all(map(_is_count, sizes)), "invalid torch.Size")
    return torch.Size(sizes)


_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": _build_tensor,
    "torch._utils._rebuild_tensor_v2": _build_tensor_v2,
    "torch._utils._rebuild_parameter": _build_parameter,
    "torch._utils._rebuild_parameter_with_state": _build_parameter,
    "torch.Size": _build_size,
    "torch.device": torch.device,
    # mmengine's logging state, and the `getattr` by which it names its methods, are read as None.
    "mmengine.logging.history_buffer.HistoryBuffer": lambda: PendingObject(lambda state: None),
    "builtins.getattr": lambda owner, name: None,
    # Before torch 0.4, tensors and parameters were pickled as a call of their class, followed by their state.
    "torch.nn.parameter.Parameter": _build_old_parameter,
    **{
        f"{module}.{name}Tensor": lambda: PendingObject(lambda state: _build_tensor(*state))
        for name in _STORAGE_DTYPES
        for module in ("torch", "torch.cuda")
    },
}
_GLOBALS: dict[str, Any] = {
    **PLAIN_GLOBALS,
    **{name: Constructor(function) for name, function in _CONSTRUCTORS.items()},
    **{str(dtype): dtype for dtype in _STORAGE_DTYPES.values()},
    **{
        f"{module}.{name}Storage": dtype
        for name, dtype in _STORAGE_DTYPES.items()
        for module in ("torch", "torch.cuda")
    },
}


def _read_stream(stream: Any) -> Any:
    """Five pickles (magic number, protocol, system, object, storage keys), then each storage's size and bytes."""
    for expected in (_STREAM_MAGIC, _STREAM_PROTOCOL):
        require(load_pickle(stream, PLAIN_GLOBALS) == expected, "no torch header")
    load_pickle(stream, {})
    storages = _StorageTable(len(stream))

    def load_storage(identifier: Any) -> _Storage:
        _kind, dtype, key, _device, count, view = identifier
        storage = storages.allocate_once(key, dtype, count)
        return storage if view is None else storage.get_view(view[1], view[2])

    content = load_pickle(stream, _GLOBALS, load_storage)
    keys = load_pickle(stream, {})
    require(type(keys) is list and all(type(key) in (str, int) for key in keys), "invalid storage keys")
    require(len(keys) == len(storages) and set(keys) == set(storages), "the storage keys do not match the tensors")
    for key in keys:
        require(_read_integers(stream, "q") == (len(storages[key].elements),), "a storage has the wrong size")
        storages[key].read_from(stream)
    return content


def _read_tar(stream: Any) -> Any:
    """Three members: the storages, each tensor's layout, and the pickle that refers to both by key."""
    storages = _StorageTable(len(stream))
    with tarfile.open(fileobj=stream, mode="r:") as archive:
        members = {member.name: member for member in archive}

    def open_member(name: str) -> io.BytesIO:
        return io.BytesIO(stream[members[name].offset_data : members[name].offset_data + members[name].size])

    member = open_member("storages")
    for _ in range(load_pickle(member, {})):
        key, _device, dtype = load_pickle(member, _GLOBALS)
        storages.allocate_once(key, dtype, *_read_integers(member, "q")).read_from(member)
    for key, root_key, offset, count in load_pickle(member, {}):
        require(_is_count(key) and _is_count(root_key), "invalid storage view")
        storages[key] = storages[root_key].get_view(offset, count)

    tensors: dict[int, Tensor] = {}
    member = open_member("tensors")
    for _ in range(load_pickle(member, {})):
        key, storage_key, _tensor_type = load_pickle(member, _GLOBALS)
        dimension_count, _padding = _read_integers(member, "ii")
        require(_is_count(key) and _is_count(storage_key) and 0 <= dimension_count <= 64, "invalid tensor record")
        shape, strides = (_read_integers(member, f"{dimension_count}q") for _ in range(2))
        (offset,) = _read_integers(member, "q")
        tensors[key] = _build_tensor(storages[storage_key], offset, shape, strides)
    return load_pickle(open_member("pickle"), _GLOBALS, lambda key: tensors[int(key)])


def _read_zip(path: Path) -> Any:
    """The pickle is `NAME/data.pkl`, and each storage is `NAME/data/KEY`."""
    max_bytes = _MAX_COMPRESSION_RATIO * path.stat().st_size
    storages = _StorageTable(max_bytes)

    def load_storage(identifier: Any) -> _Storage:
        _kind, dtype, key, _device, count = identifier
        return storages.allocate_once(key, dtype, count)

    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        root = names[0].partition("/")[0]
        require(
            f"{root}/byteorder" not in names or archive.open(f"{root}/byteorder").read(6) == b"little", "big-endian"
        )
        with archive.open(f"{root}/data.pkl") as member:
            content = load_pickle(io.BytesIO(member.read(max_bytes)), _GLOBALS, load_storage)
        for key, storage in storages.items():
            with archive.open(f"{root}/data/{key}") as member:
                storage.read_from(member)
    return content


def _read_integers(stream: Any, layout: str) -> tuple[int, ...]:
    return struct.unpack(f"<{layout}", stream.read(struct.calcsize(f"<{layout}")))
