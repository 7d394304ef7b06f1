"""From a mask image, as any tool writes it, to its foreground: every pixel that is not background."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Mask = NDArray[np.bool_]

_MAX_LABELS = 64  # a parser has fewer classes, and a crop fewer instances
_SOFT_SCALES = (100, 255, 1023, 4095)  # percent, and 8, 10 or 12 bits in a wider type
_JPEG_NOISE = 8  # in a region of one color, away from its edges
_JPEG_COLOR_DISTANCE = 40  # above JPEG's ringing, and below the darkest color of the Pascal VOC palette


def extract_foreground(image: Image.Image) -> Mask | None:
    """Return the foreground (H, W) of a binary, soft, label, instance, palette, color or cut-out mask.

    Returns None for a color image without a uniform background, which is a photograph and not a mask.
    """
    is_lossy = image.format in ("JPEG", "MPO", "WEBP", "AVIF")
    if image.mode == "P":
        indices, image = np.asarray(image), image.convert("RGBA")
        colors = np.asarray(image)
        is_black = ~colors[..., :3].any(2)
        is_gray = not np.ptp(colors[..., :3], axis=2).any()
        if np.ptp(colors[..., 3]) == 0 and (is_black.all() or not (is_black.any() or is_gray)) and 0 in indices:
            return indices != 0  # the palette does not show which class is the background
    elif image.mode in ("CMYK", "YCbCr", "1"):
        image = image.convert("L" if image.mode == "1" else "RGB")
    values = np.asarray(image)
    if "A" in image.getbands():
        if np.ptp(values[..., -1]):
            return _threshold_gray(values[..., -1])
        values = values[..., :-1]
    if values.ndim == 3:
        if np.ptp(values, axis=2).max() > (_JPEG_NOISE if is_lossy else 0):
            return _threshold_color(values, is_lossy)
        values = values[..., 0]
    if is_lossy and len(np.unique(values)) > 2:
        return _threshold_lossy_gray(values)
    return _threshold_gray(values)


def _threshold_gray(values: np.ndarray) -> Mask:
    if values.dtype.kind == "f":
        values = np.nan_to_num(values)
        if (values != values.round()).any():  # logits, probabilities, or probabilities times 255
            return values > (0 if values.min() < -0.5 else 0.5 if values.max() < 1.5 else 127.5)
    levels = np.unique(values)
    if levels[0] < 0 and np.sum(values == 0) > np.sum(values < 0):  # negative labels mean "ignore", not background
        values, levels = values.clip(min=0), levels[levels >= 0]
    low, high = float(levels[0]), float(levels[-1])
    scale = 255 if values.dtype == np.uint8 or high <= 255 else 65535
    scale = next((full for full in _SOFT_SCALES if 0.95 * full <= high <= full and (full > 100 or high == 100)), scale)
    if len(levels) == 1:
        return np.full(values.shape, high == 1 or high > scale / 2)
    if len(levels) == 2 or _is_label_map(values, levels, scale):
        return values > low
    return values > scale / 2


def _is_label_map(values: np.ndarray, levels: np.ndarray, scale: int) -> bool:
    """Labels form constant regions with steps between them; probabilities change gradually or are noisy."""
    if len(levels) > _MAX_LABELS or (levels[0] > 1 and levels[-1] > _MAX_LABELS):
        return False
    if len(levels) <= 4:
        return True
    first = np.concatenate([values[1:].ravel(), values[:, 1:].ravel()])  # each pair of adjacent pixels
    second = np.concatenate([values[:-1].ravel(), values[:, :-1].ravel()])
    lower, upper = np.minimum(first, second), np.maximum(first, second)
    beside_background = upper[(lower == levels[0]) & (upper > lower)]
    if np.mean(beside_background == levels[1]) > 0.9:  # a ramp
        return False
    if levels[-1] < _MAX_LABELS:  # too dark for a soft mask of anything, so only noise is ruled out
        region = lower == levels[0]
    else:  # the pixels that differ between the label and the probability interpretation
        region = ((lower > levels[0]) & (lower <= scale / 2)) | ((upper > levels[0]) & (upper <= scale / 2))
    return not region.any() or bool(np.mean(lower[region] == upper[region]) > 0.6)


def _threshold_lossy_gray(values: np.ndarray) -> Mask:
    """Threshold at half the level of the darkest foreground region. Compression noise forms no regions."""
    from scipy import ndimage  # slow to import, and needed for lossy masks only

    smooth = ndimage.median_filter(values, 5)
    if smooth.max() < _MAX_LABELS:  # class indices, where the noise is as large as the smallest labels
        return ndimage.binary_opening(np.pad(smooth > 0, 2, "edge"), np.ones((5, 5)))[2:-2, 2:-2]
    is_flat = ndimage.morphological_gradient(smooth, 7) <= _JPEG_NOISE // 2
    plateaus = np.sort(smooth[is_flat & (smooth > _JPEG_NOISE)])
    min_area = values.size // 100
    has_black_background = np.count_nonzero(smooth <= _JPEG_NOISE) > min_area
    darkest = plateaus[min_area] if has_black_background and len(plateaus) > min_area else 255
    return (values if darkest > 127 else smooth) > darkest / 2


def _threshold_color(colors: np.ndarray, is_lossy: bool) -> Mask | None:
    """Threshold the distance to the background color: black if the border has it, else its most frequent color."""
    border = np.concatenate([colors[0], colors[-1], colors[:, 0], colors[:, -1]]).astype(np.int16)
    border_colors, counts = np.unique(border, axis=0, return_counts=True)
    has_black_border = np.mean(border.max(1) <= (_JPEG_NOISE if is_lossy else 0)) >= 0.1
    background = np.zeros(3, np.int16) if has_black_border else border_colors[counts.argmax()]
    distance = np.abs(colors - background).max(2)
    color_count = len(np.unique(colors @ np.array([1 << 16, 1 << 8, 1])))
    if color_count > _MAX_LABELS and not has_black_border and np.mean(distance <= 2) < 0.15:
        return None
    if is_lossy and color_count > _MAX_LABELS:
        from scipy import ndimage

        return ndimage.median_filter(distance, 3) > _JPEG_COLOR_DISTANCE
    return distance > 0
