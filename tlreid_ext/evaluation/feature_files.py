"""Reading the `.npz` files of `test --features`, as any framework's user may have saved them."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.lib.npyio import NpzFile

from ..embedding.feature_file import FORMAT_VERSION
from ..errors import UserError, format_truncated_list, get_first_line
from ..utils.files import check_version

# Each array's documented name, followed by the names that other frameworks use.
_ARRAY_NAMES = {
    "features": ("features", "feats"),
    "masked_features": ("masked_features",),
    "paths": ("paths", "img_paths"),
    "identity": ("identities", "pids", "ids"),
    "camera": ("cameras", "camids", "cams"),
    "track": ("tracks", "track", "track_ids"),
    "clothes": ("clothes", "clothes_ids"),
}
LABEL_FIELDS = ("identity", "camera", "track", "clothes")


@dataclass(frozen=True)
class FeatureFile:
    """The validated contents of a feature file, with N rows."""

    source: Path
    features: np.ndarray  # (N, D)
    masked: np.ndarray | None
    paths: list[Path] | None
    labels: dict[str, np.ndarray]  # the arrays (N,) that are present, by their name in LABEL_FIELDS
    fingerprint: str  # of the model, in the files of `tlreid embed`
    notes: list[str]


class _PickledArrayError(UserError):
    """The array has the dtype `object`, so loading it could run code."""


def read_feature_file(source: Path) -> FeatureFile:
    """Read the arrays that scoring uses. Any other array is left unread, and nothing is unpickled."""
    if not source.is_file():
        raise UserError(f"no feature file at {source}")
    if not zipfile.is_zipfile(source):
        raise UserError(
            f"{source} is not an .npz file, or is truncated; write it with "
            "np.savez(path, features=..., identities=..., cameras=...)"
        )
    with _convert_read_errors(source), source.open("rb") as file, NpzFile(file, allow_pickle=False) as archive:
        keys = {name: key for name, aliases in _ARRAY_NAMES.items() for key in reversed(aliases) if key in archive}
        if "features" not in keys:
            raise UserError(
                f"{source} has no array named features (it has {format_truncated_list(archive.files, 6) or 'none'}); "
                "write it with np.savez(path, features=..., identities=..., cameras=...)"
            )
        fingerprint = ""
        if "fingerprint" in archive and "version" in archive:
            check_version(source, _read_array(source, archive, "version").item(), FORMAT_VERSION)
            fingerprint = str(_read_array(source, archive, "fingerprint"))
        features = _read_matrix(source, archive, keys["features"])
        row_count, masked, paths, notes = len(features), None, None, []
        if "masked_features" in keys:
            masked = _read_matrix(source, archive, "masked_features")
            if len(masked) != row_count:
                raise UserError(f"{source} has {len(masked):,} rows of masked_features and {row_count:,} of features")
        columns = {name: _read_column(source, archive, keys[name], row_count) for name in LABEL_FIELDS if name in keys}
        labels = {name: column for name, column in columns.items() if column.dtype.kind != "U" or any(column)}
        try:
            if "paths" in keys:
                texts = _read_column(source, archive, keys["paths"], row_count).tolist()
                paths = [Path(str(text).replace("\\", "/")) for text in texts]
        except _PickledArrayError:
            if not {"identity", "camera"} <= labels.keys():
                raise
            notes.append(f"The paths in {source.name} are pickled objects and were not read.")
    return FeatureFile(source, features, masked, paths, labels, fingerprint, notes)


@contextmanager
def _convert_read_errors(source: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (ValueError, EOFError, NotImplementedError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{source} is damaged ({get_first_line(error)}); save it again") from error


def _read_array(source: Path, archive: NpzFile, key: str) -> np.ndarray:
    try:
        return np.asarray(archive[key])
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        conversion = "np.stack(values)" if "feat" in key else "np.array([str(value) for value in values])"
        raise _PickledArrayError(
            f"{key} in {source} holds pickled Python objects, which are unsafe to load; save it as {conversion}"
        ) from None


def _read_matrix(source: Path, archive: NpzFile, key: str) -> np.ndarray:
    values = _read_array(source, archive, key)
    if values.dtype.kind not in "fiub":
        raise UserError(f"{key} in {source} has the dtype {values.dtype}; save it as float32")
    if values.ndim < 2 or values.size == 0 or max(values.shape[1:]) != values[0].size:  # (N, D, 1, 1) is accepted
        raise UserError(f"{key} in {source} must have shape (images, dimensions), got {values.shape}")
    values = values.reshape(len(values), -1).astype(np.float64 if values.itemsize > 4 else np.float32, copy=False)
    if not (is_finite := np.isfinite(values).all(1)).all():
        raise UserError(f"{key} in {source} holds NaN or infinite values, first in row {is_finite.argmin()}")
    return values


def _read_column(source: Path, archive: NpzFile, key: str, row_count: int) -> np.ndarray:
    values = _read_array(source, archive, key)
    if values.size != row_count or max(values.shape, default=1) != row_count:  # MATLAB's (1, N) is accepted
        raise UserError(f"{key} in {source} has shape {values.shape}; expected ({row_count},), as features has")
    values = values.ravel()
    return np.strings.decode(values, "utf-8", "surrogateescape") if values.dtype.kind == "S" else values
