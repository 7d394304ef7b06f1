"""Replacements for torchreid's weight loaders, which are safe and reject a partial match."""

from pathlib import Path, PurePosixPath
from types import FunctionType, SimpleNamespace
from typing import Any
from urllib.parse import urlparse

import torch
from torch import nn

from ..errors import UserError
from ..model.checkpoint import read_model_metadata
from ..model.network import TLTransNet
from ..model.training_record import set_training_record
from ..utils.log import logger
from ..utils.serialization import get_state_dict, load_state_strictly, read_checkpoint, unwrap_model
from ..utils.weights import resolve_checkpoint


def load_pretrained_weights(model: nn.Module, weight_path: str) -> None:
    """Load every tensor, except a classifier that was made for other identities."""
    checkpoint = read_checkpoint(resolve_checkpoint(weight_path))
    has_classifier = load_state_strictly(model, get_state_dict(checkpoint), weight_path, allow_classifier_mismatch=True)
    set_training_record(unwrap_model(model), read_model_metadata(checkpoint, weight_path).training_record)
    remark = "" if has_classifier else "; its classifier is for other identities, so the classifier is new"
    logger.info(f"Loaded {weight_path}{remark}")


def load_training_state(checkpoint: dict[str, Any], source: object, model: nn.Module, optimizer: Any) -> None:
    if "epoch" not in checkpoint or (optimizer is not None and "optimizer" not in checkpoint):
        raise UserError(f"{source} holds weights alone and cannot be resumed; use model.load_weights to start from it")
    load_state_strictly(model, get_state_dict(checkpoint), source)
    set_training_record(unwrap_model(model), read_model_metadata(checkpoint, source).training_record)
    try:
        if optimizer is not None:
            optimizer.load_state_dict(checkpoint["optimizer"])
    except ValueError as error:
        raise UserError(
            f"{source} was trained with other optimizer settings; restore them, or use model.load_weights"
        ) from error


def resume_from_checkpoint(fpath: str, model: nn.Module, optimizer: Any = None, scheduler: Any = None) -> int:
    checkpoint = read_checkpoint(fpath)
    configured_groups = [dict(group) for group in optimizer.param_groups] if optimizer else []
    load_training_state(checkpoint, fpath, model, optimizer)
    for group, configured in zip(optimizer.param_groups if optimizer else [], configured_groups, strict=True):
        # The stored state would override the configured hyperparameters. Only the scheduled rate must be restored.
        stored_rate, rate = group.get("initial_lr"), configured.get("initial_lr")
        if stored_rate and rate and stored_rate != rate:
            raise UserError(
                f"{fpath} was trained at a learning rate of {stored_rate}, not {rate}; restore train.lr, "
                "or use model.load_weights"
            )
        group.update({key: value for key, value in configured.items() if key != "lr"})
    if scheduler is not None and checkpoint.get("scheduler"):
        scheduler.load_state_dict(checkpoint["scheduler"])
    logger.info(f"Resuming {fpath} after epoch {checkpoint['epoch']}")
    return checkpoint["epoch"]


def check_isfile(fpath: str) -> bool:
    if not resolve_checkpoint(fpath).is_file():
        raise UserError(f"no weights file at {fpath}")
    return True


def load_url(url: str, map_location: object = None) -> dict[str, Any]:
    """Replace `model_zoo.load_url` for every checkpoint format, with the same cache. The tensors stay on the CPU."""
    path = Path(torch.hub.get_dir(), "checkpoints", PurePosixPath(urlparse(url).path).name)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(url, str(path))
    return read_checkpoint(path)


def read_with_safe_loader(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Run `original` with globals in which `torch.load` is our reader, so that no other function is affected."""
    patched_globals = original.__globals__ | {"torch": SimpleNamespace(load=read_checkpoint)}
    return FunctionType(original.__code__, patched_globals, argdefs=original.__defaults__)(*args, **kwargs)


def load_strictly_into_tl_transnet(original: Any, model: nn.Module, weight_path: str) -> None:
    """Other models keep torchreid's loader, since a project may rely on partial loading into them."""
    (load_pretrained_weights if isinstance(unwrap_model(model), TLTransNet) else original)(model, weight_path)
