"""Matrix products, which dominate the time of re-ranking and embedding."""

import threading
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_MIN_PACKED_ROWS = 64  # below this, packing costs more than it saves
# torch has no public call for a packed oneDNN product. These releases have the private operators that are used
# here; any other release uses `F.linear`.
_FIRST_PACKING_RELEASE, _LAST_PACKING_RELEASE = (2, 11), (2, 16)

# AVX2 adds two products of an unsigned and a signed byte in 16 bits, with saturation: 2 * (2 * 90) * 90 < 2^15.
MAX_INT8_CODE = 90


@cache
def get_packable_dtypes() -> tuple[torch.dtype, ...]:
    """Return the dtypes that are multiplied by oneDNN on this CPU."""
    release = tuple(map(int, torch.__version__.split(".")[:2]))
    if not (_FIRST_PACKING_RELEASE <= release <= _LAST_PACKING_RELEASE and torch.backends.mkldnn.is_available()):
        return ()
    return (torch.float32, torch.bfloat16) if torch.ops.mkldnn._is_mkldnn_bf16_supported() else (torch.float32,)


def get_int8_speedup(device: torch.device) -> float:
    """Return about how many times as fast as a float32 product `PackedInt8Linear` is; 1 where it cannot be used."""
    if device.type != "cpu" or not get_packable_dtypes():
        return 1
    return {"AVX2": 2, "AVX512": 4 if _has_vnni() else 1}.get(torch.backends.cpu.get_cpu_capability(), 1)


def _has_vnni() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx512_vnni"))


def _is_precision_reduced(device: torch.device) -> bool:
    """Return whether float32 products on `device` round their operands to TF32 or bfloat16."""
    if device.type == "cuda":
        return torch.backends.cuda.matmul.fp32_precision == "tf32"
    return torch.backends.mkldnn.matmul.fp32_precision == "bf16"  # type: ignore[attr-defined]


class PackedLinear:
    """Multiplies `rows` (..., D) by fixed `columns` (C, D) and adds `bias`, giving (..., C) in the dtype of `columns`.

    On a CPU it calls oneDNN, with the columns packed once. For float32, `@` would call MKL, which runs at half the
    speed on AMD processors. With `exact`, a float32 product keeps its precision even if the caller has enabled TF32.
    """

    def __init__(self, columns: Tensor, bias: Tensor | None = None, exact: bool = True) -> None:
        self._columns, self._bias, self._exact = columns, bias, exact
        self._packed: Tensor | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """The packed columns are opaque and specific to one CPU, so a copy packs its own."""
        return PackedLinear, (self._columns, self._bias, self._exact)

    def _get_packed_columns(self) -> Tensor:
        with self._lock:
            if self._packed is None:
                self._packed = torch.ops.mkldnn._reorder_linear_weight(self._columns.contiguous(), 256)
            return self._packed

    def __call__(self, rows: Tensor) -> Tensor:
        rows, is_large_batch = rows.to(self._columns.dtype), rows.numel() >= _MIN_PACKED_ROWS * rows.shape[-1]
        with torch.autocast(rows.device.type, enabled=False):
            if self._exact and rows.dtype == torch.float32 and _is_precision_reduced(rows.device):
                # The setting is global and the caller's, so it is bypassed and not changed.
                bias = None if self._bias is None else self._bias.double()
                return F.linear(rows.double(), self._columns.double(), bias).float()
            if is_large_batch and rows.is_cpu and rows.dtype in get_packable_dtypes():
                packed = self._get_packed_columns()
                return torch.ops.mkldnn._linear_pointwise(rows.contiguous(), packed, self._bias, "none", [], "")
            return F.linear(rows, self._columns, self._bias)


class PackedInt8Linear:
    """Multiplies int8 `rows` (R, D) by int8 `columns` (C, D) and by their `scales` (C,), giving float32 (R, C).

    The integer sums are exact if no magnitude exceeds `MAX_INT8_CODE`.
    """

    def __init__(self, columns: Tensor, scales: Tensor) -> None:
        self._packed = torch.ops.onednn.qlinear_prepack(columns.contiguous(), None)
        self._scales, self._zero_points = scales.contiguous(), torch.zeros(len(scales), dtype=torch.int64)

    def __call__(self, rows: Tensor) -> Tensor:
        unsigned = rows.view(torch.uint8) + MAX_INT8_CODE
        weights = self._packed, self._scales, self._zero_points
        return torch.ops.onednn.qlinear_pointwise(
            unsigned, 1.0, MAX_INT8_CODE, *weights, None, 1.0, 0, torch.float32, "none", [], ""
        )


def compute_dot_products(rows: Tensor, columns: Tensor) -> Tensor:
    return PackedLinear(columns)(rows)
