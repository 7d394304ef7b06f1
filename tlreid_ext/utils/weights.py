"""Resolving a weights argument, which is a path, a Hugging Face URL or a published model's name, to a local file."""

import os
import re
from difflib import get_close_matches
from pathlib import Path

from ..errors import UserError, get_first_line
from .files import PathLike

_OSNET_REPOSITORY = "hf://kaiyangzhou/osnet"
_COMBINEALL_RECIPE = "combineall_256x128_amsgrad_ep150_stp60_lr0.0015_b64_fb10_softmax_labelsmooth_flip_jitter"
_AIN_RECIPE = "256x128_amsgrad_ep50_lr0.0015_coslr_b64_fb10_softmax_labsmth_flip_jitter"
PUBLISHED_MODELS = {
    "osnet_ain_x1_0_msmt17": f"{_OSNET_REPOSITORY}/osnet_ain_x1_0_msmt17_{_AIN_RECIPE}.pth",
    "osnet_x1_0_msmt17": f"{_OSNET_REPOSITORY}/osnet_x1_0_msmt17_{_COMBINEALL_RECIPE}.pth",
    "osnet_x0_25_msmt17": f"{_OSNET_REPOSITORY}/osnet_x0_25_msmt17_{_COMBINEALL_RECIPE}.pth",
}
# `Path` collapses the two slashes of the scheme to one.
_HUB_URL = re.compile(r"hf:/+(?P<repository>[^/]+/[^/@]+)(@(?P<revision>[^/]+))?/(?P<file_name>.+)")
_ONNX_FIRST_BYTE = b"\x08"  # the protobuf tag of `ModelProto.ir_version`


def is_remote(weights: PathLike) -> bool:
    """Return True for a Hugging Face URL, and for a published model's name unless a local file has that name."""
    text = Path(weights).as_posix()
    return (text.startswith("hf:/") or text in PUBLISHED_MODELS) and not os.path.isfile(weights)


def resolve_weights(weights: PathLike) -> Path:
    """Return the local path of `weights`, after downloading the file if it is remote.

    Args:
        weights: A path, `hf://OWNER/REPO[@REVISION]/FILE`, or a name in `PUBLISHED_MODELS`.

    Raises:
        UserError: If the file does not exist or cannot be downloaded.
    """
    text = Path(weights).as_posix()
    if is_remote(weights):
        return _download_from_hub(PUBLISHED_MODELS.get(text, text), is_immutable=text in PUBLISHED_MODELS)
    path = Path(weights).expanduser()
    if not os.path.exists(path):
        names = [] if path.suffix else get_close_matches(text, PUBLISHED_MODELS, n=1)
        hint = f"; did you mean the published model {names[0]!r}?" if names else ""
        if re.match("https?:/", text):
            hint = "; download the file first, or give hf://OWNER/REPO/FILE"
        raise UserError(f"no weights file at {path}{hint}")
    return path


def resolve_checkpoint(weights: PathLike) -> Path:
    """Call `resolve_weights` for training, which cannot start from an ONNX file."""
    path = resolve_weights(weights)
    if is_onnx_file(path):
        raise UserError(f"{weights} is an ONNX file, which cannot be trained; give the checkpoint that it came from")
    return path


def is_onnx_file(path: Path) -> bool:
    """Return True if `path` starts as an ONNX model does. A safetensors file may start with any byte."""
    if not path.is_file() or path.suffix == ".safetensors":
        return False
    with path.open("rb") as file:
        return file.read(1) == _ONNX_FIRST_BYTE


def _download_from_hub(url: str, *, is_immutable: bool) -> Path:
    """Return the file in huggingface_hub's cache. With `is_immutable`, a cached file is used without any request."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    url = re.sub("^hf:/+", "hf://", url)
    if not (match := _HUB_URL.fullmatch(url)):
        raise UserError(f"{url} does not name a file; give hf://OWNER/REPO/FILE")
    location = match["repository"], match["file_name"]
    if is_immutable and isinstance(cached := try_to_load_from_cache(*location), str):
        return Path(cached)
    try:
        return Path(hf_hub_download(*location, revision=match["revision"]))
    except Exception as error:  # the hub client raises the errors of whichever HTTP library it uses
        raise UserError(
            f"cannot download {url} ({get_first_line(error)}); check the name and the connection, or give a local file"
        ) from error
