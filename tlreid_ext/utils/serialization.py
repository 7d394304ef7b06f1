"""Reading weight files without running their code, and loading them without leaving any tensor out."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from ..errors import UserError, format_truncated_list, get_first_line
from .files import PathLike, atomic_write
from .safe_pickle import ForbiddenGlobalError
from .torch_formats import read_torch_file

StateDict = dict[str, Tensor]
_STATE_DICT_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "net")


def read_checkpoint(path: PathLike) -> dict[str, Any]:
    """Return the dictionary in a checkpoint, on the CPU. Only tensors and plain data are unpickled."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise UserError(f"{path} is a directory, not a weights file" if path.is_dir() else f"no weights file at {path}")
    with path.open("rb") as file:
        if file.read(512).lstrip().lower().startswith((b"<!doctype", b"<html")):
            raise UserError(f"{path} is a web page, not a weights file; download it again")
    try:
        content = load_file(path) if path.suffix == ".safetensors" else read_torch_file(path)
    except ForbiddenGlobalError as error:
        raise UserError(
            f"{path} is damaged or holds more than tensors and plain data ({error}), so it was not loaded; "
            "if you trust it, save its state_dict alone"
        ) from error
    except MemoryError:
        raise
    except Exception as error:  # damage surfaces as any error of pickletools, zipfile, tarfile, struct or torch
        raise UserError(
            f"{path} is damaged, cut short or not a weights file ({get_first_line(error)}); download or copy it again"
        ) from error
    if not isinstance(content, Mapping):
        raise UserError(f"{path} holds a {type(content).__name__}, not a dictionary of weights")
    return dict(content)


def write_checkpoint(path: Path, checkpoint: Mapping[str, Any]) -> None:
    with atomic_write(path) as file:
        torch.save(dict(checkpoint), file)


def get_state_dict(checkpoint: Mapping[str, Any]) -> StateDict:
    """Return the weights in a checkpoint, without the key prefixes of `DataParallel` and `torch.compile`."""
    candidates = (checkpoint.get(key) for key in _STATE_DICT_KEYS)
    state = next((candidate for candidate in candidates if isinstance(candidate, Mapping)), checkpoint)
    return {_strip_wrapper_prefixes(str(key)): value for key, value in state.items() if isinstance(value, Tensor)}


def _strip_wrapper_prefixes(key: str) -> str:
    return key.replace("_orig_mod.", "").removeprefix("module.")


def unwrap_model(model: nn.Module) -> Any:
    return model.module if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) else model


def is_classifier(key: str) -> bool:
    """Return True if `key` names a tensor whose shape depends on the number of identities, in torchreid's models."""
    return key.startswith("classifier")


def is_finite_state(state: Mapping[str, Tensor]) -> bool:
    return all(tensor.sum().isfinite() for tensor in state.values() if tensor.is_floating_point())


def load_state_strictly(
    model: nn.Module, state: StateDict, source: object, *, allow_classifier_mismatch: bool = False
) -> bool:
    """Load every tensor or raise `UserError`. Return whether the classifier was loaded.

    With `allow_classifier_mismatch`, a classifier that is absent or has other identities keeps its weights.
    """
    model_state = unwrap_model(model).state_dict()
    expected = {_strip_wrapper_prefixes(key): value for key, value in model_state.items()}
    # Checkpoints from before torch 0.4.1 have no batch counters, which do not affect the output.
    state = {key: value for key, value in expected.items() if key.endswith("num_batches_tracked")} | state
    matching = {key for key in expected.keys() & state.keys() if expected[key].shape == state[key].shape}
    mismatched = [key for key in expected | state if key not in matching]
    replace_classifier = allow_classifier_mismatch and bool(mismatched) and all(map(is_classifier, mismatched))
    if mismatched and not replace_classifier:
        raise UserError(
            f"{source} does not fit this {type(unwrap_model(model)).__name__}: {len(mismatched):,} tensors are "
            f"missing, extra or of another shape ({format_truncated_list(mismatched, 2)}); check the model's name"
        )
    if not is_finite_state(state):
        raise UserError(f"{source} holds NaN or infinite weights; its training diverged")
    tensors = (expected[key] if key in mismatched else state[key] for key in expected)
    unwrap_model(model).load_state_dict(dict(zip(model_state, tensors, strict=True)))
    return not replace_classifier
