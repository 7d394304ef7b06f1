"""Batched inference from images to features."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import batched, chain
from operator import length_hint
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..data.images import Pixels, UnreadableImageError, read_image, read_skipping_errors, resize_image
from ..errors import UserError, format_truncated_list
from ..utils.device import Device, get_max_batch_pixels, resolve_device
from ..utils.distributed import gather_results, get_local_shard
from ..utils.files import PathLike, get_cache_directory
from ..utils.inference import PickledByValue
from ..utils.progress import prefetch_map, track_progress
from .backend import MIN_EXPORT_IMAGES, Backend, resolve_inference_dtype
from .cache import FeatureCache
from .inputs import convert_to_image, crop_boxes, iterate_images
from .pipeline import EmbeddingPipeline as EmbeddingPipeline
from .trained_model import TrainedModel

if TYPE_CHECKING:
    from ..masks.store import MaskStore

Features = NDArray[np.float32]
type _Input = tuple[bytes, Pixels]  # a digest of the resized pixels (empty without a cache), and those pixels

_CACHE_WRITE_ROWS = 1024
_DECODE_CHUNK_SIZE = 32


@dataclass
class EmbeddingResult:
    """The readable images, with their features (N, D) and, given masks, the features of the masked images."""

    paths: list[Path]
    features: Features
    masked: Features | None
    empty_masks: int
    skipped: list[UnreadableImageError]


class _FeatureBuffer:
    """A matrix whose rows are set once each, in any order. It doubles when `expected_count` is exceeded."""

    def __init__(self, expected_count: int) -> None:
        self.rows: Features = np.empty((0, 0), np.float32)
        self.row_count, self._expected_count = 0, expected_count

    def set_row(self, index: int, features: Features) -> None:
        if index >= len(self.rows):
            previous = self.rows.reshape(-1, len(features))
            capacity = self._expected_count if index < self._expected_count else 2 * index + 1
            self.rows = np.empty((capacity, len(features)), np.float32)
            self.rows[: len(previous)] = previous
        self.rows[index] = features
        self.row_count += 1


class Embedder(PickledByValue):
    """Computes L2-normalized features of images. `Embedder.load` creates one from a weights file.

    On a CPU in float32, it switches from torch to ONNX Runtime when that pays off. The features agree to rounding.

    Args:
        model: The network and its preprocessing.
        device: A torch device. The default is a GPU if one is available.
        precision: "fp32", "bf16", "fp16", "int8", or "auto" for the fastest float type for the model and the device.
            ONNX models and int8 always run on the CPU.
        cache: Whether to cache features on disk, keyed by the model's fingerprint and the resized pixels.

    Example:
        >>> from tlreid_ext import Embedder
        >>> embedder = Embedder.load("model.pth")
        >>> query, other = embedder(["query.jpg", "other.jpg"])
        >>> cosine_similarity = float(query @ other)
    """

    def __init__(
        self, model: TrainedModel, *, device: Device = None, precision: str = "auto", cache: bool = False
    ) -> None:
        self.model, self.device, self.cache = model, resolve_device(device), cache
        self.dtype = resolve_inference_dtype(precision, self.device, model)
        height, width = model.preprocessing.size
        pixel_count = get_max_batch_pixels(self.device, self.dtype)
        self.batch_size = max(1, pixel_count // (height * width * (1 + model.flip)))
        self._backend = Backend(model, self.device, self.dtype)

    @classmethod
    def load(
        cls,
        weights: PathLike,
        model: str | None = None,
        flip: bool | None = None,
        input_size: tuple[int, int] | None = None,
        **options: Any,
    ) -> Self:
        """Create an embedder from a checkpoint or an ONNX file.

        Args:
            weights: A path, `hf://OWNER/REPO/FILE`, or a published model's name such as "osnet_ain_x1_0_msmt17".
            model: The architecture's name, if the checkpoint does not record it and several fit its tensors.
            flip: Whether to average the features of each image and its mirror image. Defaults to the checkpoint's.
            input_size: The (height, width) of training, if the checkpoint does not record it.
            **options: `device`, `precision` and `cache`, as for the constructor.

        Raises:
            UserError: If the file is not a Re-ID model, cannot be downloaded, or contradicts `model` or `input_size`.
        """
        return cls(TrainedModel.load(weights, model, flip, input_size), **options)

    def format_settings(self) -> str:
        """Return a line with the device, the precision and the input size."""
        return self._backend.format_device() + ", input: {} x {}".format(*self.model.preprocessing.size)

    def optimize(self) -> bool:
        """Switch to ONNX Runtime now if it applies to this model, device and precision, whatever the workload.

        The graph is exported once and cached, so that later processes start without importing timm or torchreid.

        Returns:
            Whether ONNX Runtime computes the features.
        """
        self._backend.prepare(MIN_EXPORT_IMAGES)
        return self._backend.uses_onnx_runtime

    def __call__(self, images: Any, *, bgr: bool = False) -> Features:
        """Embed images.

        Args:
            images: A directory, a CSV list, or one or many paths, PIL images, arrays or tensors. Pixels have shape
                (H, W, 3) or (3, H, W), as bytes or as floats in [0, 1].
            bgr: Whether arrays and tensors are in OpenCV's BGR order. Files and PIL images are unaffected.

        Returns:
            Float32 features of unit length, shape (N, D), in input order. N may be 0.

        Raises:
            UserError: If an image is unreadable, or has an unsupported shape or range.
        """
        images = iterate_images(images)

        def prepare_input(image: Any) -> _Input:
            return self._prepare_input(convert_to_image(image, bgr))

        inputs: Iterable[_Input]
        is_long_list = isinstance(images, list | tuple) and len(images) > _DECODE_CHUNK_SIZE  # type: ignore[arg-type]
        if is_long_list and not any(isinstance(image, Image.Image) for image in images):
            chunks = batched(images, _DECODE_CHUNK_SIZE)
            inputs = chain.from_iterable(prefetch_map(lambda chunk: [*map(prepare_input, chunk)], chunks))
        else:  # an iterator may reuse its buffer or file for the next item, and PIL's lazy loading is not thread-safe
            inputs = map(prepare_input, images)
        features = self._embed_inputs(inputs, length_hint(images))
        return features if len(features) else np.empty((0, self.feature_dim), np.float32)

    def embed_boxes(self, frame: Any, boxes_xyxy: Any, *, bgr: bool = False) -> Features:
        """Embed the detections in one frame.

        Args:
            frame: A path, a PIL image, an array or a tensor.
            boxes_xyxy: Left, top, right and bottom in pixels, shape (n, 4). Each box is clipped to the frame.
            bgr: Whether an array or a tensor is in OpenCV's BGR order.

        Returns:
            Float32 features of unit length, shape (n, D), in the order of the boxes. n may be 0.

        Raises:
            UserError: If a box has no area inside the frame. The message gives its index.

        Example:
            >>> import cv2, tlreid_ext
            >>> embedder = tlreid_ext.Embedder.load("model.pth")
            >>> embedder.embed_boxes(cv2.imread("query.jpg"), [[-5, 0, 40, 90], [10, 20, 60, 120]], bgr=True).shape
            (2, 512)
        """
        return self(crop_boxes(frame, boxes_xyxy, bgr))

    @cached_property
    def feature_dim(self) -> int:
        """The length D of a feature vector."""
        return self._embed_batch(np.zeros((1, *self.model.preprocessing.size, 3), np.uint8)).shape[1]

    def embed_files(
        self,
        paths: Sequence[Path],
        masks: "MaskStore | None" = None,
        *,
        skip_unreadable: bool = False,
        read: Callable[[Path], Image.Image] = read_image,
    ) -> EmbeddingResult:
        """Embed files and, given `masks`, their masked versions. Under torchrun, the files are sharded across ranks."""
        shards = gather_results(lambda: self._embed_shard(get_local_shard(paths), masks, read))
        skipped = [error for shard in shards for error in shard.skipped]
        shards = [shard for shard in shards if shard.paths]
        if skipped and not skip_unreadable:
            raise UnreadableImageError(f"{len(skipped):,} unreadable image(s): {format_truncated_list(skipped)}")
        if not shards:
            return EmbeddingResult([], np.empty((0, 0), np.float32), None, 0, skipped)
        if len(shards) == 1:
            shards[0].skipped = skipped
            return shards[0]
        return EmbeddingResult(
            [path for shard in shards for path in shard.paths],
            np.concatenate([shard.features for shard in shards]),
            np.concatenate([shard.masked for shard in shards if shard.masked is not None]) if masks else None,
            sum(shard.empty_masks for shard in shards),
            skipped,
        )

    def _embed_shard(
        self, paths: Sequence[Path], masks: "MaskStore | None", read: Callable[[Path], Image.Image]
    ) -> EmbeddingResult:
        readable_paths: list[Path] = []
        empty: list[Path] = []
        skipped: list[UnreadableImageError] = []

        def read_views(path: Path) -> list[_Input]:
            image = read(path)
            if masks is None:
                return [self._prepare_input(image)]
            from ..masks.store import is_empty, remove_background  # imports SciPy, which a plain search does without

            mask = masks.read(path, image.size)
            if is_empty(mask):
                empty.append(path)
            return [self._prepare_input(image), self._prepare_input(remove_background(image, mask))]

        def iterate_inputs() -> Iterator[_Input]:
            for path, views in read_skipping_errors(read_views, paths, skipped):
                readable_paths.append(path)
                yield from views

        view_count = 2 if masks else 1
        rows = self._embed_inputs(iterate_inputs(), view_count * len(paths))
        return EmbeddingResult(readable_paths, rows[::view_count], rows[1::2] if masks else None, len(empty), skipped)

    def _prepare_input(self, image: Image.Image) -> _Input:
        pixels = resize_image(image, self.model.preprocessing.size)
        return hashlib.sha256(pixels.data).digest() if self.cache else b"", pixels

    def _embed_inputs(self, inputs: Iterable[_Input], expected_count: int) -> Features:
        """Return the features of `inputs` in order, batching the cache misses. `expected_count` is 0 if unknown."""
        output = _FeatureBuffer(expected_count)
        pending: list[tuple[int, bytes, Pixels]] = []
        unsaved: list[tuple[bytes, Features]] = []

        is_first_batch = True

        def flush_pending(min_write_rows: int) -> None:
            nonlocal is_first_batch
            if pending:
                # The images that are still to come will miss the cache about as often as the earlier ones.
                first_row, last_row = pending[0][0], pending[-1][0]
                miss_rate = len(pending) / (last_row + 1 - first_row) if len(pending) == self.batch_size else 0
                if is_first_batch:
                    self._backend.record_call()
                self._backend.prepare(len(pending) + int(miss_rate * max(0, expected_count - last_row - 1)))
                is_first_batch = False
                rows, keys, pixels = zip(*pending, strict=True)
                pending.clear()
                for row, key, features in zip(rows, keys, self._embed_batch(np.stack(pixels)), strict=True):
                    output.set_row(row, features)
                    if cache:
                        unsaved.append((key, features))
            if cache and len(unsaved) >= min_write_rows:
                cache.put(unsaved)
                unsaved.clear()

        with closing(FeatureCache(get_cache_directory())) if self.cache else nullcontext() as cache:
            settings = f"{self.model.fingerprint} {self.dtype} {self.device.type}" if cache else ""
            key_prefix = hashlib.sha256(settings.encode()).digest()
            for row, (digest, pixels) in enumerate(track_progress(inputs, "embedding", total=expected_count or None)):
                if cache and (cached := cache.get(key_prefix + digest)) is not None:
                    output.set_row(row, cached)
                else:
                    pending.append((row, key_prefix + digest, pixels))
                if len(pending) == self.batch_size:
                    flush_pending(_CACHE_WRITE_ROWS)
            flush_pending(1)
        return output.rows[: output.row_count]

    def _embed_batch(self, pixels: Pixels) -> Features:
        features = self._backend(pixels)
        if not np.isfinite(features).all():
            raise UserError(f"the model gives NaN features in {self.dtype}; try the precision fp32")
        return features
