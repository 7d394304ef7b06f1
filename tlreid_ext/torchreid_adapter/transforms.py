"""torchreid's transform pipelines: reading their settings, and building them with our additions."""

from collections.abc import Callable
from typing import Any

from torchvision import transforms as T

from ..errors import UserError, make_unknown_name_error
from ..model.preprocessing import Preprocessing

_TRANSFORM_NAMES = {
    "RandomHorizontalFlip": "random_flip",
    "Random2DTranslation": "random_crop",
    "RandomPatch": "random_patch",
    "ColorJitter": "color_jitter",
    "RandomCrop": "pad_crop",
    "RandomErasing": "random_erase",
}


def get_preprocessing(transform: Any) -> Preprocessing:
    """Return the size and normalization of a torchvision `Compose`."""
    if not isinstance(transform, T.Compose):
        return Preprocessing()
    steps: dict[type, Any] = {type(step): step for step in transform.transforms}
    size = getattr(steps.get(T.Resize), "size", None)
    size = tuple(size) if isinstance(size, list | tuple) and len(size) == 2 else Preprocessing().size
    if T.Normalize in steps:
        return Preprocessing(size, steps[T.Normalize].mean, steps[T.Normalize].std)
    return Preprocessing(size, mean=(0, 0, 0), std=(1, 1, 1))


def get_augmentation_names(transform: Any) -> list[str]:
    """Return the config names of the augmentations in `transform`. Raise `UserError` for one that has none."""
    class_names = [type(step).__name__ for step in getattr(transform, "transforms", [transform])]
    class_names = [name for name in class_names if name not in ("Resize", "ToTensor", "Normalize")]
    if unsupported := [name for name in class_names if name not in _TRANSFORM_NAMES]:
        raise UserError(
            f"TwoFoldEngine augments whole batches and cannot apply {unsupported[0]}; pass transforms=[...] by name, "
            "or call engine.forward_backward(batch) in your own loop"
        )
    return [_TRANSFORM_NAMES[name] for name in class_names]


def build_transforms(
    original: Callable[..., Any], height: int, width: int, transforms: Any = "random_flip", *args: Any, **kwargs: Any
) -> Any:
    """Reject unknown names, which torchreid ignores, and add `pad_crop`."""
    names = [name.lower() for name in ([transforms] if isinstance(transforms, str) else transforms or [])]
    names = [name for name in names if name not in original.__code__.co_consts]  # a fork may have added some
    for name in set(names) - set(_TRANSFORM_NAMES.values()):
        raise make_unknown_name_error("transform", name, _TRANSFORM_NAMES.values())
    train, test = original(height, width, transforms, *args, **kwargs)
    if "pad_crop" in names:
        train.transforms.insert(1, T.RandomCrop((height, width), padding=max(1, round(height / 24))))
    return train, test
