"""Reading a gallery of format 1, whose generation directory holds JSON and NumPy files."""

import filecmp
import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ..data.file_names import parse_cameras
from ..model.checkpoint import read_model_metadata
from ..ranking.calibration import Calibration
from ..utils.files import read_json
from ..utils.serialization import read_checkpoint
from .database import Transaction
from .records import ImageRecord, decode_path


def import_gallery(directory: Path, manifest: dict[str, Any], transaction: Transaction) -> None:
    """Insert the images and the settings of the gallery in the absolute `directory` into an empty database."""
    generation, state = directory / manifest["generation"], transaction.state
    stored = read_json(generation / "pictures.json")
    names = [decode_path(name) for name in stored["names"]]
    sample_names = dict(zip(stored["sources"], names, strict=True))
    roots = [_locate_root(root, directory, sample_names.get(index, "")) for index, root in enumerate(manifest["roots"])]
    paths = [roots[source] / name for source, name in zip(stored["sources"], names, strict=True)]

    state.has_masks, state.precision = manifest["masks"], manifest.get("precision", "auto")
    views = [np.load(generation / f"{view}.npy", mmap_mode="r") for view in state.views]
    state.width = views[0].shape[1]
    model_path = generation / "model.pth"
    if calibration := read_model_metadata(read_checkpoint(model_path), model_path).calibration:
        state.model_calibration = Calibration(**calibration)
    resolve_directory = cache(os.path.realpath)
    for path, source, camera, digest, *vectors in zip(
        paths, stored["sources"], parse_cameras(paths), stored["digests"], *views, strict=True
    ):
        record = ImageRecord(
            camera=camera,
            path=str(path),
            real_path=os.path.join(resolve_directory(os.path.dirname(path)), path.name),
            root=str(roots[source]),
            origin=str(directory),
            digest=digest,
            file_digest="" if state.has_masks else digest,
            cache_tags=None,
        )
        transaction.insert_image(record, vectors)


def _locate_root(root: dict[str, str], directory: Path, sample_name: str) -> Path:
    """Return the root's absolute path, or its relative one if the images were moved or copied with the gallery."""
    absolute = Path(decode_path(root["absolute"]))
    relative = Path(os.path.abspath(directory / decode_path(root["relative"])))
    if not os.path.exists(absolute):
        return relative if os.path.exists(relative) else absolute
    with suppress(OSError):
        is_copy = filecmp.cmp(relative / sample_name, absolute / sample_name, shallow=False)
        if is_copy and not relative.samefile(absolute):
            return relative
    return absolute
