"""Identity, camera and clothes labels of any type, converted to integer codes without loss."""

import unicodedata
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import UserError
from .inputs import Array

JUNK_CODE = -1
_Label = int | float | str


def encode_identities(query: Array, gallery: Array, shape: tuple[int, int]) -> Tensor:
    """Return codes (Q + G,) from 0, queries first. The identity -1 gets `JUNK_CODE`."""
    labels, indices = _read_labels("ids", query, gallery, shape)
    codes = _encode_labels("ids", labels, indices)
    is_junk = torch.tensor([label in (-1, "-1") for label in labels])
    return codes.masked_fill_(is_junk[indices], JUNK_CODE)


def encode_cameras(query: Array, gallery: Array, shape: tuple[int, int]) -> Tensor | None:
    """Return codes (Q + G,) from 0, queries first, or None if there are no camera ids or only one."""
    if all(side is None or _is_unlabeled(side) for side in (query, gallery)):
        return None
    labels, indices = _read_labels("cams", query, gallery, shape)
    return _encode_labels("cams", labels, indices) if len(set(labels)) > 1 else None


def _is_unlabeled(column: Array) -> bool:
    """Return whether `column` has rows, and all are None, NaN or blank. It stops at the first label."""
    is_column = hasattr(column, "__len__") and getattr(column, "ndim", 1) == 1 and len(column) > 0
    return is_column and all(_convert_label(value) is None for value in column)


def encode_clothes(query: Array, gallery: Array, shape: tuple[int, int]) -> Tensor | None:
    """Return codes (Q + G,) from 0, queries first, or None if there are no clothes ids."""
    if query is None and gallery is None:
        return None
    return _encode_labels("clothes", *_read_labels("clothes", query, gallery, shape))


def encode_column(name: str, values: Array, row_count: int) -> np.ndarray:
    """Return a code for each of `values` (N,). Equal labels have equal codes."""
    labels, indices = read_column(name, values, row_count)
    codes: dict[_Label, int] = {}
    return np.array([codes.setdefault(label, len(codes)) for label in labels])[indices]


def read_column(name: str, column: Array, row_count: int) -> tuple[list[_Label], np.ndarray]:
    """Return Python values, which compare exactly across types, and each row's index (N,) into them."""
    # NumPy would convert a list of large integers to float64, and a NaN among strings to "nan".
    dtype = object if isinstance(column, list | tuple) else None
    values = np.asarray(column.cpu() if isinstance(column, Tensor) else column, dtype)
    if values.shape != (row_count,):
        raise UserError(f"{name} must have shape ({row_count},), got {values.shape}")
    if values.dtype.kind == "f" and (too_large := np.abs(values) > 2 / np.finfo(values.dtype).eps).any():
        raise UserError(
            f"{name} is {values.dtype}, which cannot hold row {too_large.argmax()} exactly; use integers or text"
        )
    indices = np.arange(row_count)
    if values.dtype != object:
        values, indices = np.unique(values, return_inverse=True)
    labels: list[Any] = [*map(_convert_label, values.tolist())]
    if None in labels:
        row = np.array([label is None for label in labels])[indices].argmax()
        raise UserError(f"{name} is None, NaN or blank in row {row}; label that image or remove it")
    return labels, indices


def _read_labels(kind: str, query: Array, gallery: Array, shape: tuple[int, int]) -> tuple[list[_Label], Tensor]:
    """Apply `read_column` to both sides, and return the labels with each row's index (Q + G,) into them."""
    if query is None or gallery is None:
        raise UserError(f"give both query_{kind} and gallery_{kind}")
    query_labels, query_indices = read_column(f"query_{kind}", query, shape[0])
    gallery_labels, gallery_indices = read_column(f"gallery_{kind}", gallery, shape[1])
    indices = np.concatenate([query_indices, gallery_indices + len(query_labels)])
    return query_labels + gallery_labels, torch.from_numpy(indices)


def _convert_label(value: Any) -> _Label | None:
    """Return a number or NFC text, or None for None, NaN, pandas' NA and blank text."""
    if type(value) is int:
        return value
    if isinstance(value, np.generic | np.ndarray | Tensor):
        value = value.item()
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, Real):
        return None if value != value else value  # type: ignore[return-value]
    text = value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)
    return unicodedata.normalize("NFC", text) if text.strip() else None


def _encode_labels(kind: str, labels: list[_Label], indices: Tensor) -> Tensor:
    distinct: set[Any] = set(labels)
    if len({isinstance(label, str) for label in distinct}) > 1:
        raise UserError(f"query_{kind} and gallery_{kind} must both be numbers or both be text")
    codes = {label: code for code, label in enumerate(sorted(distinct))}
    return torch.tensor([codes[label] for label in labels])[indices]
