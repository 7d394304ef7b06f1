"""Person segmentation with DeepLabV3+."""

import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ..data.images import Pixels
from ..errors import UserError, make_unknown_name_error
from ..model.checkpoint import read_segmenter_size
from ..utils.device import BatchSplitter, Device, preserve_random_state, resolve_device, resolve_dtype
from ..utils.download import download_once
from ..utils.files import PathLike, compute_sha256, get_cache_directory
from ..utils.inference import InferenceModel, PickledByValue
from ..utils.log import logger
from ..utils.serialization import get_state_dict, load_state_strictly, read_checkpoint
from . import deeplab
from .store import Mask

# OpenMMLab's host, and the mirror of the maintained fork. Both are verified by the same hash.
OFFICIAL_URLS = (
    "https://download.openmmlab.com/mmsegmentation/v0.5/deeplabv3plus",
    "https://mmassets.onedl.ai/mmsegmentation/v0.5/deeplabv3plus",
)
# Name: depth, and the end of the file name. Its last eight digits begin the file's SHA-256.
OFFICIAL = {"voc-r50": (50, "20200613_161759-e1b43aa9"), "voc-r101": (101, "20200613_205333-faf03387")}
VOC_CLASSES, VOC_PERSON = 21, 15
# At half this height a VOC-trained network misses one Market-1501 pedestrian in five.
DEFAULT_HEIGHT = 256
MAX_HEIGHT = 2048
# Exporting the compact model costs about what ONNX Runtime saves on this many images.
MIN_EXPORT_IMAGES = 2000


def get_official_files(name: str) -> tuple[Path, Path]:
    """Return the config and checkpoint paths of an official Pascal VOC model, downloading it on first use."""
    depth, suffix = OFFICIAL[name]
    run_name = f"deeplabv3plus_r{depth}-d8_512x512_40k_voc12aug"
    checkpoint = get_cache_directory() / "segmenters" / f"{run_name}_{suffix}.pth"
    urls = [f"{base_url}/{run_name}/{checkpoint.name}" for base_url in OFFICIAL_URLS]
    download_once(urls, checkpoint, lambda path: compute_sha256(path)[:8] == suffix[-8:])
    return deeplab.get_shipped_config_path(f"deeplabv3plus_r{depth}-d8_4xb4-40k_voc12aug-512x512.py"), checkpoint


class Segmenter(PickledByValue):
    """An official model by name, a file from `fit-segmenter`, or an mmsegmentation checkpoint with its `config`."""

    @preserve_random_state()  # building the network draws initial weights
    def __init__(
        self,
        source: PathLike = "voc-r50",
        config: PathLike | None = None,
        *,
        height: int | None = None,
        person_class: int | None = None,
        precision: str = "auto",
        device: Device = None,
    ) -> None:
        if height is not None and not 32 <= height <= MAX_HEIGHT:
            raise UserError(f"the height must be between 32 and {MAX_HEIGHT}, got {height}")
        self.device = resolve_device(device)
        self.dtype = resolve_dtype(precision, self.device)
        is_official = source in OFFICIAL
        if is_official:
            config, source = get_official_files(str(source))
        elif not Path(source).suffix and not Path(source).exists():
            raise make_unknown_name_error("segmenter", str(source), OFFICIAL)
        checkpoint = read_checkpoint(source)
        self.fixed_size = read_segmenter_size(checkpoint, source)
        if self.fixed_size:
            network = deeplab.build_compact_model()
        elif config is None:
            raise UserError(
                f"{source} was not made by `tlreid fit-segmenter`; give its mmsegmentation config with --config"
            )
        else:
            network = deeplab.build_from_config(Path(config))
        load_state_strictly(network.segmentor, get_state_dict(checkpoint), source)
        network.segmentor.auxiliary_head = None  # used only in training
        self.height = self.fixed_size[0] if self.fixed_size else height or DEFAULT_HEIGHT
        self._align_corners = network.segmentor.decode_head.align_corners
        self.person = _resolve_person_class(network.segmentor.decode_head.num_classes, person_class)
        example = torch.linspace(0, 255, 3 * 64 * 32, device=self.device).view(1, 3, 64, 32)
        self._network = InferenceModel(network, example, self.dtype)
        self.description: dict[str, Any] = {
            "checkpoint": Path(source).name,
            "sha256": compute_sha256(Path(source).expanduser()),
            "config": config and Path(config).name,
            "height": self.height,
            "person_class": self.person,
        }
        if not is_official and self.fixed_size is None:  # the other two have fixed configs
            self.description["config_sha256"] = network.config_digest
        self._splitter = BatchSplitter()
        self._graph: Callable[[torch.Tensor], torch.Tensor] | None = None

    @property
    def identity(self) -> str:
        """A digest of the settings that determine the masks."""
        settings = {key: value for key, value in self.description.items() if key != "checkpoint"}
        return hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:16]

    def get_input_size(self, height: int, width: int) -> tuple[int, int]:
        """Return the network's input size for an image. Widths are rounded so that similar crops share batches."""
        return self.fixed_size or (self.height, 16 * max(2, round(self.height * min(width / height, 4) / 16)))

    def prepare(self, image_count: int) -> None:
        """Switch a compact model in float32 on a CPU to ONNX Runtime, if that pays off for `image_count` images."""
        is_slower_in_torch = self.device.type == "cpu" and self.dtype == torch.float32
        if self.fixed_size and is_slower_in_torch and image_count >= MIN_EXPORT_IMAGES and not self._graph:
            from .onnx_deeplab import OnnxDeepLab

            try:
                self._graph = OnnxDeepLab(self._network.network, self.fixed_size)
            except UserError as error:
                logger.debug(f"Continuing with torch: {error}")

    def __call__(self, images: Sequence[Pixels], sizes: Sequence[tuple[int, int]]) -> list[Mask]:
        """Return a mask for each of the equally sized images (H, W, 3), resized to its entry in `sizes`."""
        margins = self._splitter(self._compute_margins, torch.from_numpy(np.stack(images)))
        if set(sizes) == {margins.shape[-2:]}:
            return list(margins.numpy()[:, 0] > 0)
        return [
            (margin if margin.shape[-2:] == size else F.interpolate(margin, size, mode="bilinear")).numpy()[0, 0] > 0
            for margin, size in zip(margins.split(1), sizes, strict=True)
        ]

    def _compute_margins(self, images: torch.Tensor) -> torch.Tensor:
        """Return the person logit minus the largest other logit (B, 1, H, W) of images (B, H, W, 3), on the CPU."""
        batch = images.to(self.device).permute(0, 3, 1, 2)
        logits = (self._graph or self._network)(batch.float()).float().contiguous()
        if logits.shape[1] == 2:  # the difference commutes with the resizing, and halves it
            logits = (logits[:, self.person] - logits[:, 1 - self.person])[:, None]
        logits = F.interpolate(logits, batch.shape[-2:], mode="bilinear", align_corners=self._align_corners)
        if logits.shape[1] == 1:
            return logits.cpu()
        person_logits = logits[:, self.person, None].clone()
        logits[:, self.person] = -torch.inf
        return (person_logits - logits.amax(1, keepdim=True)).cpu()


def _resolve_person_class(class_count: int, person_class: int | None) -> int:
    if class_count == 1:  # `DeepLab` puts the background before it
        return 1
    person = {2: 1, VOC_CLASSES: VOC_PERSON}.get(class_count) if person_class is None else person_class
    if person is None or not 0 <= person < class_count:
        raise UserError(f"the segmenter has {class_count} classes; say which is the person with --person-class")
    return person
