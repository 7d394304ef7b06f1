"""Device selection, precision and memory."""

import ctypes
import os
import platform
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from ..errors import UserError, get_first_line, make_unknown_name_error

Device = str | torch.device | None
_PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_INSTALL_HINT = "install the build of torch for this GPU and driver (https://pytorch.org/get-started)"
# Swin-B, the largest of our models, peaks at about 170 values for each input pixel during inference.
_ACTIVATIONS_PER_PIXEL = 256
# Without VNNI, x86 adds pairs of uint8 x int8 products in 16 bits, which overflows unless the weights fit 7 bits.
PORTABLE_WEIGHT_BITS = 7


def find_gpu_problem(index: int = 0) -> str | None:
    """Return why torch cannot use this machine's GPU, with the remedy; None if it can, or if there is no GPU."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        is_available = torch.cuda.is_available()
    if is_available:
        # ROCm names its architectures gfx*, and so has no entry here.
        built_for = [int(name[3:].rstrip("af")) for name in torch.cuda.get_arch_list() if name.startswith("sm_")]
        major, minor = torch.cuda.get_device_capability(index)
        if 10 * major + minor >= min(built_for, default=0):
            return None
        return (
            f"GPU {index} has compute capability {major}.{minor}, and torch {torch.__version__} requires "
            f"{min(built_for) / 10}; {_INSTALL_HINT}"
        )
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    if caught or torch.cuda.device_count():  # the count comes from NVML, which works with any driver
        cause = (
            str(caught[0].message).splitlines()[0]
            if caught
            else f"the driver does not support CUDA {torch.version.cuda}"
        )
        return f"torch cannot use the GPU ({cause}); update the NVIDIA driver, or {_INSTALL_HINT}"
    if torch.version.cuda is None and shutil.which("nvidia-smi"):
        return f"torch {torch.__version__} was built without CUDA and cannot use the GPU; {_INSTALL_HINT}"
    return None


def resolve_device(device: Device = None) -> torch.device:
    """Return `device` if it is usable. The default is this process's GPU, or the CPU if it has no usable GPU."""
    if device is None or device == "cuda":
        index = int(os.environ.get("LOCAL_RANK", 0))
        if device is None and not (torch.cuda.is_available() and find_gpu_problem() is None):
            return torch.device("cpu")
        device = f"cuda:{index}" if index else "cuda"
    try:
        resolved = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"cannot use device {str(device)!r}: {find_gpu_problem() or get_first_line(error)}") from error
    if resolved.type == "cuda" and (problem := find_gpu_problem(resolved.index)):
        raise UserError(f"cannot use device {str(device)!r}: {problem}")
    return resolved


def resolve_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Return the dtype of `precision`; for "auto", the fastest that `device` supports natively."""
    if precision in _PRECISIONS:
        return _PRECISIONS[precision]
    if precision == "int8":
        raise UserError("the precision int8 is for embedding only; use auto, fp32, bf16 or fp16 here")
    if precision != "auto":
        raise make_unknown_name_error("precision", precision, ["auto", *_PRECISIONS])
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    is_native = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16")
    return torch.bfloat16 if is_native else torch.float32


def get_int8_weight_bits() -> int:
    """Return how many bits the weights of an int8 product may have on this CPU."""
    capabilities = torch.cpu.get_capabilities()
    return 8 if capabilities.get("avx512_vnni") or capabilities.get("avx_vnni") else PORTABLE_WEIGHT_BITS


def get_precision_name(dtype: torch.dtype) -> str:
    return next(name for name, value in (_PRECISIONS | {"int8": torch.int8}).items() if value == dtype)


def format_device(device: object, dtype: torch.dtype) -> str:
    return f"Device: {device}, precision: {get_precision_name(dtype)}"


def create_autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    is_mixed = dtype != torch.float32
    return torch.autocast(device.type, dtype if is_mixed else None, enabled=is_mixed)


def get_free_memory(device: torch.device) -> int:
    """Return the bytes that torch can still allocate on the GPU `device`, including those in its own cache."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def get_max_batch_pixels(device: torch.device, dtype: torch.dtype) -> int:
    """Return how many input pixels an inference batch may have: on a GPU, as many as fit half of its free memory."""
    if device.type != "cuda":
        return 1 << 20
    return min(1 << 24, get_free_memory(device) // (2 * _ACTIVATIONS_PER_PIXEL * max(2, dtype.itemsize)))


def is_out_of_memory(error: BaseException) -> bool:
    messages = "out of memory", "can't allocate memory", "ALLOC_FAILED"
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(message in str(error) for message in messages)
    )


class BatchSplitter:
    """Runs a function on a batch, in chunks that are halved whenever the device runs out of memory."""

    def __init__(self) -> None:
        self._max_chunk_size: int | None = None

    def __call__(self, function: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
        while True:
            chunk_size = min(len(batch), self._max_chunk_size or len(batch))
            try:
                outputs = [function(chunk) for chunk in batch.split(chunk_size)]
                return outputs[0] if len(outputs) == 1 else torch.cat(outputs)
            except (RuntimeError, MemoryError) as error:
                if chunk_size == 1 or not is_out_of_memory(error):
                    raise
            self._max_chunk_size = chunk_size // 2


def seed_generators(seed: int) -> None:
    """Seed the CPU's generator and those of the GPUs in use, each differently, without initializing CUDA."""
    for offset, generator in enumerate([torch.default_generator, *torch.cuda.default_generators]):
        generator.manual_seed(seed + offset)


@contextmanager
def preserve_random_state() -> Iterator[None]:
    """Restore on exit the generators that `seed_generators` changes."""
    states = [
        (generator, generator.get_state()) for generator in (torch.default_generator, *torch.cuda.default_generators)
    ]
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)


@cache
def reuse_freed_memory() -> None:
    """Have glibc keep up to 2 GB of freed memory for the next batch.

    By default it returns each large activation to the kernel and faults it in again, page by page.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 1 << 28)
        libc.mallopt(trim_threshold, (1 << 31) - 1)
