"""Every change that the plugin makes to torchreid. docs/torchreid.md shows this list."""

from collections.abc import Callable
from functools import partial, wraps
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import Any, Literal

from ..data.images import read_image
from ..model.backbone import ARCHITECTURES
from ..model.network import TLTransNet
from ..ranking.dropin import evaluate_rank, re_ranking
from ..utils.serialization import read_checkpoint
from . import dataset_patches, engine_patches, loading, transforms, workers
from .imports import import_torchreid_module, replace_everywhere
from .models import get_model_factory

type Scope = Literal["register", "run"]


class Patch:
    """A fault of torchreid, its fix, and the functions that apply the fix.

    `scope` is "register" for a patch that `register()` applies, and "run" for one that only `tlreid run` does.
    """

    def __init__(self, scope: Scope, fault: str, fix: str, *steps: Callable[[], object]) -> None:
        self.scope, self.fault, self.fix, self.steps = scope, fault, fix, steps


def _replace(replacement: Any, *targets: str, wrap: bool = False) -> Callable[[], None]:
    """Return a function that sets each of torchreid's `targets`, given as "module:Class.name" or "module:name".

    With `wrap`, `replacement` receives the original function as its first argument.
    """

    def create_wrapper(original: Any) -> Any:
        return wraps(original)(lambda *args, **kwargs: replacement(original, *args, **kwargs))

    def apply() -> None:
        for target in targets:
            module_name, _, attribute_path = target.partition(":")
            class_name, _, name = attribute_path.rpartition(".")
            owner = resolve_name(f"torchreid.{module_name}:{class_name}")
            original = getattr(owner, name)
            value = create_wrapper(original) if wrap else replacement
            if class_name:
                setattr(owner, name, value)
            else:
                replace_everywhere(original, value)

    return apply


_wrap = partial(_replace, wrap=True)


def _reduce_dataset(dataset: Any, protocol: int) -> tuple[Any, ...]:
    """Pickle a data set so that the process that unpickles it applies the patches first."""
    reduced: Any = object.__reduce_ex__(dataset, protocol)
    constructor, arguments, *state = reduced
    return _restore_dataset, (constructor, arguments), *state


def _restore_dataset(constructor: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    register()
    return constructor(*arguments)


PATCHES = (
    Patch(
        "register",
        "It has no TL-TransNet",
        "The `tl_transnet*` models are in its factory",
        lambda: get_model_factory().update({name: partial(TLTransNet, name) for name in ARCHITECTURES}),
    ),
    Patch(
        "register",
        "Its engines would train triplet loss in place of ours",
        "An error. Our models also learn the engine's normalization",
        _wrap(engine_patches.register_engine_model, "engine:Engine.register_model"),
    ),
    Patch(
        "register",
        "`FeatureExtractor` ignores a mistyped path",
        "An error, for our models. They also learn its normalization",
        _wrap(engine_patches.init_feature_extractor, "utils:FeatureExtractor.__init__"),
    ),
    Patch(
        "register",
        "Its checkpoints do not load on current torch, and a partial match passes for loaded weights",
        "They load without unsafe unpickling. A partial match is an error for our models",
        _replace(read_checkpoint, "utils:load_checkpoint"),
        _replace(loading.resume_from_checkpoint, "utils:resume_from_checkpoint"),
        _replace(SimpleNamespace(load_url=loading.load_url), "models.resnet:model_zoo"),
        _wrap(loading.load_strictly_into_tl_transnet, "utils:load_pretrained_weights"),
        _wrap(loading.read_with_safe_loader, "models.osnet:init_pretrained_weights"),
        _wrap(loading.read_with_safe_loader, "models.osnet_ain:init_pretrained_weights"),
    ),
    Patch(
        "register",
        "A missing data set starts a plain HTTP download",
        "An error that names the remedy",
        _replace(dataset_patches.refuse_download, "data:Dataset.download_dataset"),
    ),
    Patch(
        "register",
        "Splits are drawn without a seed, and a damaged or moved data set ends in a traceback",
        "Splits have a fixed seed, and the error names the cause",
        _wrap(dataset_patches.init_dataset, "data.datasets:init_image_dataset", "data.datasets:init_video_dataset"),
    ),
    Patch(
        "register",
        "The splits of iLIDS depend on the file system's order",
        "Files are sorted",
        lambda: vars(import_torchreid_module("data.datasets.image.ilids")).update(glob=dataset_patches.SORTED_GLOB),
    ),
    Patch(
        "register",
        "Market and Duke labels are parsed from the whole path, `_c12` is camera 1, and `.png` is skipped",
        "Labels are parsed correctly",
        _replace(
            dataset_patches.list_market_directory,
            "data.datasets.image:Market1501.process_dir",
            "data.datasets.image:DukeMTMCreID.process_dir",
        ),
    ),
    Patch(
        "register",
        "A truncated JPEG hangs, and EXIF rotation is ignored",
        "An error, and images are upright",
        _replace(read_image, "utils:read_image"),
    ),
    Patch(
        "register",
        "Unknown transforms are ignored",
        "An error. `pad_crop` is added",
        _wrap(transforms.build_transforms, "data.transforms:build_transforms"),
    ),
    Patch(
        "register",
        "Workers that start by forkserver or spawn inherit no patch",
        "They apply the patches when they receive the data set",
        _replace(_reduce_dataset, "data:Dataset.__reduce_ex__"),
    ),
    Patch(
        "register",
        "With workers, a script without a `__main__` guard runs again in each",
        "Workers start by fork on Linux. Elsewhere, an error names the guard",
        _wrap(workers.init_data_manager, "data:ImageDataManager.__init__", "data:VideoDataManager.__init__"),
    ),
    Patch(
        "run",
        "A mistyped path or a partial match passes for loaded weights",
        "An error, for all models",
        _replace(loading.load_pretrained_weights, "utils:load_pretrained_weights"),
        _replace(loading.check_isfile, "utils:check_isfile"),
    ),
    Patch(
        "run",
        "A run can overwrite checkpoints, and test images in the training set go unreported",
        "Nothing is overwritten. The leak is printed, and recorded in `scores.json`",
        _wrap(engine_patches.run_engine, "engine:Engine.run"),
    ),
    Patch(
        "run",
        "It saves only after evaluating, resuming replays the first epoch's batches, and zero steps pass for an epoch",
        "It saves every epoch, each epoch has its own seed, and zero steps are an error",
        _wrap(engine_patches.train_epoch, "engine:Engine.train"),
    ),
    Patch(
        "run",
        "Saving is not atomic, fails without a scheduler, and omits the input size",
        "Saving is atomic and records the input size. NaN weights are an error",
        _replace(engine_patches.save_model, "engine:Engine.save_model"),
    ),
    Patch(
        "run",
        "NaN weights are scored. Re-ranking takes unnormalized features, and is skipped after training",
        "NaN weights are an error. Re-ranking is normalized, run, and printed beside the plain score",
        _wrap(engine_patches.evaluate_dataset, "engine:Engine._evaluate"),
    ),
    Patch("run", "Re-ranking is slow", "Ours replaces it", _replace(re_ranking, "utils:re_ranking")),
    Patch(
        "run",
        "Scoring is slow, and drops queries without a match uncounted",
        "Ours replaces it, and prints their count",
        _replace(evaluate_rank, "metrics:evaluate_rank"),
    ),
)
_applied_scopes: set[Scope] = set()


def apply_patches(scope: Scope) -> None:
    """Apply the patches of `scope`, once for each process."""
    if scope not in _applied_scopes:
        _applied_scopes.add(scope)
        for step in (step for patch in PATCHES if patch.scope == scope for step in patch.steps):
            step()


def register() -> None:
    """Add the `tl_transnet*` models to torchreid, and fix its faults in reading data and weights. Idempotent.

    Example:
        >>> import tlreid_ext, torchreid
        >>> tlreid_ext.register()
        >>> model = torchreid.models.build_model("tl_transnet_lite", 751, loss="circle_instance", pretrained=False)
    """
    apply_patches("register")
