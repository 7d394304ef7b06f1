"""A mock CUDA runtime: CPU tensors whose storage carries a device index, under CUDA's rules for mixing devices.

    with mock_cuda(device_count=2) as gpu:
        main(["train", ...])    # raises on mixed devices, on .numpy() and on CPU generators
    gpu.used_devices            # the indices of the devices that ran an operation

It detects misplaced tensors and host synchronization. It does not run CUDA's kernels, autocast rules or backward pass,
nor NCCL or Triton.
"""

import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

CROSS_DEVICE_OPS = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "backward", "__deepcopy__"}
INDEXING_OPS = {"__getitem__", "__setitem__", "index_put_"}
SYNC_OPS = {
    *("item", "tolist", "__bool__", "__float__", "__int__", "__index__"),
    *("nonzero", "unique", "unique_consecutive", "bincount", "masked_select", "equal"),
}


def get_device_index(tensor):
    """Return the index of the mock device that holds `tensor`, or None for the CPU."""
    storage = tensor.untyped_storage() if tensor.layout == torch.strided else tensor
    return getattr(storage, "mock_device_index", None)


def list_tensors(value):
    """Return the tensors in nested lists and tuples."""
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in list_tensors(item)]
    return [value] if isinstance(value, Tensor) else []


class MockCudaMode(TorchFunctionMode):
    """`max_batch_size` makes any convolution over a larger batch raise `torch.OutOfMemoryError`."""

    def __init__(self, device_count, max_batch_size):
        self.device_count, self.max_batch_size = device_count, max_batch_size
        self.current_index, self.used_devices, self.sync_debug_mode = 0, set(), "default"

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__" and isinstance(args[0], Tensor) and (index := get_device_index(args[0])) is not None:
            properties = {"device": torch.device("cuda", index), "is_cuda": True, "is_cpu": False}
            if func.__self__.__name__ in properties:
                return properties[func.__self__.__name__]
        if name == "_parse_to":
            return func(*args, **kwargs)
        if name in ("to", "cuda", "cpu"):
            result, index = self._transfer(name, args, kwargs)
        else:
            index = self._check_operation(name, args, kwargs)
            result = func(*args, **kwargs)
        if index is not None and name not in ("copy_", "__setitem__"):
            self.used_devices.add(index)
            for tensor in list_tensors(result):
                (tensor.untyped_storage() if tensor.layout == torch.strided else tensor).mock_device_index = index
        return result

    def resolve_index(self, device):
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if device.type != "cuda":
            return None
        if (device.index or 0) >= self.device_count:
            raise RuntimeError("CUDA error: invalid device ordinal")
        return self.current_index if device.index is None else device.index

    def _record_sync(self, name):
        if self.sync_debug_mode == "error":
            raise RuntimeError(f"{name}: called a synchronizing CUDA operation")

    def _transfer(self, name, args, kwargs):
        tensor, source_index = args[0], get_device_index(args[0])
        dtype, non_blocking, memory_format = None, kwargs.get("non_blocking", False), None
        if name != "to":
            device = args[1] if args[1:] and args[1] is not None else name
        elif args[1:] and isinstance(args[1], Tensor):
            other_index, dtype = get_device_index(args[1]), args[1].dtype
            device = "cpu" if other_index is None else other_index
        else:
            options = {key: value for key, value in kwargs.items() if key != "copy"}
            device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args[1:], **options)
        index = source_index if device is None else self.resolve_index(device)
        if index != source_index and None in (index, source_index) and not non_blocking:
            self._record_sync(name)
        copy = index != source_index or kwargs.get("copy", False)
        return tensor.to(dtype or tensor.dtype, copy=copy, memory_format=memory_format or torch.preserve_format), index

    def _check_operation(self, name, args, kwargs):
        """Raise where CUDA would. Return the index of the device that the result is on."""
        tensors = list_tensors([args, *kwargs.values()])
        index = next((index for index in map(get_device_index, tensors) if index is not None), None)
        if kwargs.get("device") is not None:
            index = self.resolve_index(kwargs["device"])
            kwargs["device"] = kwargs["device"] if index is None else "cpu"
        elif index is not None and name not in CROSS_DEVICE_OPS:
            if name in INDEXING_OPS:  # a CUDA tensor accepts CPU indices, and a slice accepts values from any device
                indices = list_tensors(args[1])
                if any(tensor.dtype == torch.bool for tensor in indices) and name == "__getitem__":
                    self._record_sync(name)
                tensors = [args[0], *list_tensors(args[2:3])] if indices else []
            if any(get_device_index(tensor) != index and tensor.ndim for tensor in tensors):
                raise RuntimeError(f"{name}: expected all tensors to be on cuda:{index}")
        if index is None:
            return None
        if name in SYNC_OPS or name in ("tensor", "new_tensor"):
            self._record_sync(name)
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError(f"can't convert cuda:{index} device type tensor to numpy")
        if kwargs.get("generator") is not None:
            raise RuntimeError(f"{name}: expected a 'cuda' generator, but found 'cpu'")
        if name == "conv2d" and self.max_batch_size and len(args[0]) > self.max_batch_size:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return index


def run_replicas(data_parallel, inputs):
    """`DataParallel.forward` with torch's own `replicate`, in which `Tensor.to` replaces the CUDA broadcast."""
    device_ids, module = data_parallel.device_ids, sys.modules["torch.nn.parallel.replicate"]

    def broadcast(tensors, devices, detach=False):  # as on CUDA, the first replica shares the module's buffers
        return [
            [tensor.to(torch.device("cuda", device), copy=bool(position) or not detach) for tensor in tensors]
            for position, device in enumerate(devices)
        ]

    with mock.patch.object(module, "_broadcast_coalesced_reshape", broadcast):
        replicas = module.replicate(data_parallel.module, device_ids)
    chunks = zip(replicas, inputs.chunk(len(device_ids)), device_ids, strict=False)
    outputs = [replica(chunk.cuda(device)) for replica, chunk, device in reversed(list(chunks))][::-1]
    return tree_map(lambda *parts: torch.cat([part.cuda(device_ids[0]) for part in parts]), *outputs)


@contextmanager
def mock_cuda(device_count=1, capability=(8, 0), free_memory=16 << 30, max_batch_size=None):
    mode, autocast = MockCudaMode(device_count, max_batch_size), torch.autocast
    properties = SimpleNamespace(name="Mock GPU", total_memory=free_memory, multi_processor_count=1)
    constants = {
        "is_available": True,
        "device_count": device_count,
        "get_arch_list": ["sm_75", "sm_80", "sm_90"],
        "get_device_capability": capability,
        "get_device_properties": properties,
        "is_current_stream_capturing": False,
        "mem_get_info": (free_memory, free_memory),
        **dict.fromkeys(("memory_allocated", "memory_reserved", "max_memory_allocated"), 0),
        **dict.fromkeys(("_lazy_init", "synchronize", "empty_cache", "reset_peak_memory_stats"), None),
    }
    replacements = {
        **{f"torch.cuda.{name}": lambda *_, value=value, **__: value for name, value in constants.items()},
        "torch.cuda.current_device": lambda: mode.current_index,
        "torch.cuda.set_device": lambda device: setattr(mode, "current_index", mode.resolve_index(device)),
        "torch.cuda.set_sync_debug_mode": lambda value: setattr(mode, "sync_debug_mode", value),
        "torch.accelerator.current_accelerator": lambda *_, **__: None,
        "torch.accelerator.is_available": lambda: False,
        "torch.Tensor.pin_memory": lambda tensor: tensor,  # called on other threads, where the mode is not active
        "torch.autocast": lambda _, *args, **kwargs: autocast("cpu", *args, **kwargs),
    }
    with ExitStack() as stack:
        for target, replacement in replacements.items():
            stack.enter_context(mock.patch(target, replacement))
        stack.enter_context(mock.patch.object(nn.DataParallel, "forward", run_replicas))
        yield stack.enter_context(mode)


@contextmanager
def forbid_host_syncs():
    """Raise `RuntimeError` when the host waits for the device, on the mock and on a real GPU alike."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
