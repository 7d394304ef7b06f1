"""A training set decoded once."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from ..data.images import Pixels, read_all_images, read_image, read_image_size, resize_image
from ..errors import UserError
from ..utils.progress import track_progress
from .store import MaskStore, is_empty


def decode_dataset(
    paths: Sequence[Path],
    size: tuple[int, int],
    masks: MaskStore | None = None,
    *,
    fill_empty: bool = True,
    enlarge: bool = True,
) -> Pixels:
    """Return all images as (N, H, W, 3), or with their masks as (N, H, W, 4).

    The array is memory-mapped from an unlinked temporary file, so it need not fit in memory or be cleaned up.
    With `fill_empty`, an empty mask covers the image. Without `enlarge`, `size` is capped at the largest image size.
    """
    if not enlarge:
        height, width = np.max(list(read_all_images(paths, read_image_size)), axis=0).tolist()
        size = min(height, size[0]), min(width, size[1])

    def read_sample(path: Path) -> Pixels:
        image = read_image(path)
        if masks is None:
            return resize_image(image, size)
        mask = masks.read(path, image.size)
        mask = mask | (fill_empty and is_empty(mask))
        return np.dstack([resize_image(image, size), resize_image(Image.fromarray(mask * np.uint8(255)), size)])

    try:
        with tempfile.TemporaryFile() as file:
            for pixels in track_progress(read_all_images(paths, read_sample), "decoding", total=len(paths)):
                file.write(pixels.tobytes())
            file.flush()
            return np.memmap(file, np.uint8, "r", shape=(len(paths), *size, 3 if masks is None else 4))
    except OSError as error:
        raise UserError(
            f"cannot keep the decoded images in {tempfile.gettempdir()}: {error.strerror}; set TMPDIR"
        ) from error
