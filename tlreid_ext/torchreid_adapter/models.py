"""The models in torchreid's factory: its own, and those that users register.

torchreid and timm take seconds to import, so only the functions that need them do so.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import UserError, get_first_line, make_unknown_name_error
from ..model.preprocessing import Preprocessing

_INPUT_SIZES = {"hacnn": (160, 64)}  # of the models whose default is not torchreid's 256 x 128
_user_model_names: set[str] = set()


def get_model_factory() -> dict[str, Callable[..., Any]]:
    """Return torchreid's table of models, for which it has no public accessor."""
    from .imports import torchreid

    return vars(torchreid.models)["__model_factory"]


def get_user_model_names() -> list[str]:
    """Return the names that `register_model` has added."""
    return [name for name in sorted(_user_model_names) if name in get_model_factory()]


def _get_architectures() -> dict[str, Any]:
    from ..model.backbone import ARCHITECTURES

    return ARCHITECTURES


def register_model(name: str, factory: Callable[..., nn.Module], input_size: tuple[int, int] = (256, 128)) -> None:
    """Make a model available by `name` in configs, commands, `Embedder.load` and torchreid's `build_model`.

    The model follows torchreid's contract. It maps images (B, 3, H, W) to features (B, D) in evaluation mode, and to
    `(logits, features)` in training mode. The names of the layers that depend on `num_classes` start with `classifier`.

    Args:
        name: The model's name, which its checkpoints record.
        factory: Returns the model. It receives `num_classes`, and those of the keyword arguments `loss` ("softmax" or
            "triplet"), `pretrained` and `use_gpu` that it declares.
        input_size: The default input height and width.

    Raises:
        UserError: If `name` belongs to a built-in model, or `factory` is not callable.

    Example:
        >>> import tlreid_ext, torchreid
        >>> def create_model(num_classes, loss):
        ...     return torchreid.models.build_model("resnet18", num_classes, loss, pretrained=False)
        >>> tlreid_ext.register_model("small_resnet", create_model, input_size=(128, 64))
    """
    if name in {*get_model_factory(), *_get_architectures()} - _user_model_names:
        raise UserError(f"the model name {name!r} is built in; register the model under another name")
    if not callable(factory) or isinstance(factory, nn.Module):
        raise UserError(f"factory must be a function or class that returns a model, got a {type(factory).__name__}")
    _INPUT_SIZES[name] = Preprocessing(input_size).size
    get_model_factory()[name] = partial(_call_factory, factory)
    _user_model_names.add(name)


def _call_factory(factory: Callable[..., nn.Module], num_classes: int, **options: Any) -> nn.Module:
    parameters = inspect.signature(factory).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        options = {name: value for name, value in options.items() if name in parameters}
    is_positional = any(parameter.kind <= parameter.POSITIONAL_OR_KEYWORD for parameter in parameters.values())
    if is_positional and "num_classes" not in parameters:
        return factory(num_classes, **options)
    return factory(num_classes=num_classes, **options)


def get_input_size(name: str) -> tuple[int, int]:
    """Return the default input height and width of any model."""
    architecture = _get_architectures().get(name)
    return architecture.size if architecture else get_stock_input_size(name)


def get_stock_input_size(name: str) -> tuple[int, int]:
    """Return the default input height and width of a model that is not a TL-TransNet."""
    return _INPUT_SIZES.get(name, Preprocessing().size)


def build_stock_model(name: str, class_count: int, loss: str = "softmax", pretrained: bool = False) -> Any:
    """Build a model of the factory. For any `loss` but "softmax", it returns `(logits, features)` in training."""
    if name not in get_model_factory():
        raise make_unknown_name_error("model", name, {**get_model_factory(), **_get_architectures()})
    loss = "softmax" if loss == "softmax" else "triplet"
    try:
        model = get_model_factory()[name](num_classes=class_count, loss=loss, pretrained=pretrained, use_gpu=False)
    except Exception as error:  # each model downloads in its own way
        if not pretrained or name in _user_model_names:
            raise
        raise UserError(
            f"cannot get ImageNet weights for {name} ({get_first_line(error)}); "
            "set model.backbone_weights to a local file"
        ) from error
    if name == "hacnn":
        model.transform_theta = _create_region_transform
    model.name = name
    return model


def _create_region_transform(translation: Tensor, region_index: int) -> Tensor:
    """Return HA-CNN's affine matrices (B, 2, 3) on the device of `translation` (B, 2). torchreid's start on the CPU."""
    identity = torch.eye(2, 3, device=translation.device)
    return F.pad(translation.float()[:, :, None], (2, 0)) + torch.stack([identity[0], identity[1] / 4])


def check_input_size(network: nn.Module, name: str, size: tuple[int, int]) -> None:
    """Raise `UserError` if `network` cannot process images of `size`."""
    if name in _get_architectures() or size == get_input_size(name):
        return
    was_training = network.training
    try:
        with torch.no_grad():
            network.eval()(next(network.parameters()).new_zeros(2, 3, *size))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise UserError(
            "{} cannot take an input of {} x {}".format(name, *size)
            + " ({}); its own size is {} x {}".format(get_first_line(error), *get_input_size(name))
        ) from error
    finally:
        network.train(was_training)
