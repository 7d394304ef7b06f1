"""The forms in which Python callers pass images."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor

from ..data.images import convert_to_rgb, read_image
from ..data.reader import read_images
from ..errors import UserError, get_first_line


def iterate_images(images: Any) -> Iterable[Any]:
    """Convert one image, a directory, a CSV list or a batch to an iterable of images. An iterator is not consumed."""
    if isinstance(images, str | os.PathLike):
        return read_images(images, log_summary=False).paths
    if isinstance(images, np.ndarray | Tensor) and images.ndim in (2, 3):
        return [images]
    return [images] if isinstance(images, Image.Image) or not hasattr(images, "__iter__") else images


def collect_images(images: Any) -> list[Any]:
    return list(iterate_images(images))


def _move_channels_last(pixels: np.ndarray, *, is_tensor: bool) -> np.ndarray:
    """Convert (C, H, W) to (H, W, C). If both readings fit, a tensor is channels-first and an array is refused."""
    if pixels.shape[2] in (1, 3, 4):
        if pixels.shape[0] != 3:
            return pixels
        if not is_tensor:
            raise UserError(
                f"an array of shape {pixels.shape} could be (3, H, W) or (H, W, C); "
                "pass a PIL image, or a channels-first tensor"
            )
    return pixels.transpose(1, 2, 0)


def convert_to_image(image: Any, bgr: bool = False) -> Image.Image:
    """Convert a path, a PIL image, or pixels (H, W, 3) or (3, H, W) as bytes or floats in [0, 1], to RGB.

    `bgr` is the channel order of arrays and tensors. Files and PIL images record their own.
    """
    if isinstance(image, str | os.PathLike):
        return read_image(image)
    if isinstance(image, Image.Image):
        return convert_to_rgb(ImageOps.exif_transpose(image))
    return _convert_pixels(_convert_to_array(image), bgr)


def _convert_pixels(pixels: np.ndarray, bgr: bool) -> Image.Image:
    max_value = 1 if pixels.dtype.kind == "f" else 255
    if pixels.dtype != np.uint8:
        if not (pixels.min() >= -1e-3 and pixels.max() <= max_value + 1e-3):
            raise UserError(
                f"{pixels.dtype} pixels must lie in [0, {max_value}]; the embedder does the normalizing itself"
            )
        pixels = (pixels * (255 / max_value)).round().clip(0, 255).astype(np.uint8)
    if bgr and pixels.ndim == 3:
        pixels = pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]
    return convert_to_rgb(Image.fromarray(pixels))


def _convert_to_array(image: Any) -> np.ndarray:
    """Return an array or a tensor with shape (H, W), (H, W, 3) or (H, W, 4), as a view where possible."""
    if is_tensor := isinstance(image, Tensor):
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
    if not isinstance(image, np.ndarray):
        raise UserError(f"cannot embed a {type(image).__name__}; give paths, PIL images, arrays or tensors")
    if image.ndim == 3:
        image = _move_channels_last(image, is_tensor=is_tensor)
    if image.ndim == 3 and image.shape[2] == 1:
        image = image[..., 0]
    if image.size == 0 or image.ndim < 2 or image.shape[2:] not in ((), (3,), (4,)):
        raise UserError(f"an image must have shape (H, W, 3), (3, H, W) or (H, W), got {image.shape}")
    return image


def crop_boxes(frame: Any, boxes_xyxy: Any, bgr: bool = False) -> list[Image.Image]:
    """Return the RGB crop of each box (left, top, right, bottom), clipped to `frame` and rounded to whole pixels."""
    boxes = _convert_boxes(boxes_xyxy)
    is_pixels = isinstance(frame, np.ndarray | Tensor)
    pixels = _convert_to_array(frame) if is_pixels else np.asarray(convert_to_image(frame))
    height, width = pixels.shape[:2]
    clipped = boxes.clip(0, [width, height, width, height])
    if len(invalid := np.flatnonzero(~(clipped[:, 2:] > clipped[:, :2]).all(axis=1))):
        raise UserError(
            f"box {invalid[0]}, {boxes[invalid[0]].round(1).tolist()}, has no area inside the frame of width {width} "
            f"and height {height}; give (left, top, right, bottom) in pixels"
        )
    starts = np.minimum(clipped[:, :2].round().astype(int), [width - 1, height - 1])
    ends = np.maximum(clipped[:, 2:].round().astype(int), starts + 1)
    return [
        _convert_pixels(pixels[top:bottom, left:right], bgr and is_pixels)
        for (left, top), (right, bottom) in zip(starts, ends, strict=True)
    ]


def _convert_boxes(boxes_xyxy: Any) -> np.ndarray:
    """Return the boxes as floats of shape (n, 4). One box may have shape (4,)."""
    if isinstance(boxes_xyxy, Tensor):
        boxes_xyxy = boxes_xyxy.cpu().double().numpy(force=True)
    try:
        boxes = np.asarray(boxes_xyxy, np.float64)
    except (TypeError, ValueError) as error:
        raise UserError(f"boxes_xyxy must be numbers of shape (n, 4): {get_first_line(error)}") from error
    if boxes.size and (boxes.ndim > 2 or boxes.shape[-1:] != (4,)):
        raise UserError(f"boxes_xyxy must have shape (n, 4), got {boxes.shape}; pass only left, top, right and bottom")
    boxes = boxes.reshape(-1, 4)
    if 0 < boxes.max(initial=0) <= 1:
        raise UserError("boxes_xyxy lies within [0, 1], so it looks normalized; multiply it by the frame's size")
    return boxes
