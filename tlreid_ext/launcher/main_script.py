"""Hooks for torchreid's scripts/main.py and its forks. They add what the config requests, and log each change."""

import ast
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..config import Config, iterate_leaves, load_default_config
from ..errors import UserError, get_first_line
from ..model.backbone import ARCHITECTURES
from ..model.losses import LOSSES
from ..torchreid_adapter.datasets import get_registered_datasets, is_builtin_dataset, register_splits
from ..torchreid_adapter.engine_patches import STOCK_ENGINES
from ..torchreid_adapter.imports import torchreid
from ..torchreid_adapter.models import build_stock_model
from ..torchreid_adapter.sources import SourceSettings, find_dataset_path, is_dataset_path, load_source
from ..training import from_config
from ..training.data import TrainingData
from ..training.optimizer import build_optimizer
from ..utils.device import find_gpu_problem, format_device
from ..utils.distributed import use_process_group
from ..utils.log import logger
from .script_config import SCORING_KEYS, TRAINING_KEYS, ScriptConfig

_MAIN_SCRIPT_NAMES = {"main", "build_engine", "build_datamanager", "check_cfg", "get_default_config"}


def is_main_script(tree: ast.Module) -> bool:
    """Return whether the script defines or imports the functions of torchreid's main.py."""
    imports = (alias for node in tree.body if isinstance(node, ast.ImportFrom) for alias in node.names)
    functions = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
    return functions | {alias.asname or alias.name for alias in imports} >= _MAIN_SCRIPT_NAMES


class MainScriptHooks:
    """Each public method but `install` wraps the function of the same name, which it receives as `original`."""

    def __init__(self, tree: ast.Module, namespace: dict[str, Any], exit_stack: ExitStack) -> None:
        self._namespace, self._exit_stack = namespace, exit_stack
        self._script_constants = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
        self._script_defaults: dict[str, Any] = {}
        self._config: Any = None  # our view of the script's config, from `check_cfg` on
        self._splits: dict[str, Any] = {}  # of the data sets that we read for the script
        self._deferred_resume: Callable[[], int] | None = None
        self._is_model_built = False

    def install(self) -> None:
        for name in ("get_default_config", "check_cfg", "build_datamanager", "resume_from_checkpoint", "build_engine"):
            if name in self._namespace:
                self._namespace[name] = partial(getattr(self, name), self._namespace[name])
        for module, name in ((torchreid.models, "build_model"), (torchreid.optim, "build_optimizer")):
            original = getattr(module, name)
            setattr(module, name, partial(getattr(self, name), original))
            if self._namespace.get(name) is original:
                self._namespace[name] = getattr(module, name)

    def get_default_config(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Config:
        defaults = original(*args, **kwargs)
        self._script_defaults = dict(iterate_leaves(defaults))
        return ScriptConfig.from_defaults(defaults)

    def check_cfg(self, original: Callable[..., Any], script_config: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(script_config, ScriptConfig):  # the script built it before the hooks were installed
            return original(script_config, *args, **kwargs)
        config = self._config = script_config.get_plugin_config()
        config.defrost()
        before = dict(iterate_leaves(config))
        root = Path(config.data.root).expanduser()
        if all(map(is_builtin_dataset, [*config.data.sources, *config.data.targets])) and is_dataset_path(root, 6):
            config.data.sources, config.data.targets = [str(root.absolute())], []
        config.data.targets = config.data.targets or list(config.data.sources)
        from_config.resolve_config(config)
        changes = {key: value for key, value in iterate_leaves(config) if value != before[key]}
        for key, value in changes.items():
            script_config.set_value(key, value)
        self._changes = {key: value for key, value in changes.items() if value != self._script_defaults.get(key)}
        if self._uses_our_loss() or self._list_changed_keys(TRAINING_KEYS):
            self._exit_stack.enter_context(use_process_group())
        try:
            return original(script_config, *args, **kwargs)
        except AssertionError as error:
            raise UserError(f"the script's check_cfg rejects the config: {get_first_line(error)}") from error

    def build_datamanager(self, original: Callable[..., Any], script_config: Any, *args: Any, **kwargs: Any) -> Any:
        """Register directories, lists and validation splits as data sets, so that the script's own function runs."""
        if self._config is None:
            return original(script_config, *args, **kwargs)
        if problem := find_gpu_problem():
            logger.warning(f"{problem}")
        for key, value in self._changes.items():
            logger.info(f"tlreid set {key} to {value}")
        data, settings = self._config.data, SourceSettings.from_config(self._config)
        names = list(dict.fromkeys([*data.sources, *data.targets])) if data.type == "image" else []
        with ExitStack() as registrations:
            for name in names:
                is_path = name not in get_registered_datasets() and find_dataset_path(name, settings.root)
                if is_path or data.validation:
                    self._splits[name] = load_source(name, settings)
                    registrations.enter_context(register_splits(name, self._splits[name]))
            return original(script_config, *args, **kwargs)

    def build_model(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> nn.Module:
        options = signature(original).bind(*args, **kwargs).arguments
        options |= options.pop("kwargs", {})
        name, config = options["name"], self._config
        is_main_model = config is not None and name == config.model.name and not self._is_model_built
        if is_main_model:
            self._is_model_built = True
            options["pretrained"] = options.get("pretrained", True) and from_config.needs_download(config)
        if name not in ARCHITECTURES and options.get("loss") in LOSSES and self._uses_our_loss():
            model = build_stock_model(name, options["num_classes"], "triplet", options.get("pretrained", True))
        else:
            model = original(**options)
            model.name = getattr(model, "name", name)
        if is_main_model:
            from_config.configure_model(model, config)
        return model

    def build_optimizer(
        self, original: Callable[..., Any], model: Any, optim: str = "adam", *args: Any, **kwargs: Any
    ) -> Any:
        return (build_optimizer if optim == "adamw" else original)(model, optim, *args, **kwargs)

    def resume_from_checkpoint(self, original: Callable[..., int], fpath: str, *args: Any, **kwargs: Any) -> int:
        """Our engine resumes by itself, to the step. So this waits until `build_engine` has chosen the engine."""
        if self._config and fpath == self._config.model.resume and self._list_requests():
            self._deferred_resume = partial(original, fpath, *args, **kwargs)
            return 0
        return original(fpath, *args, **kwargs)

    def build_engine(self, original: Callable[..., Any], script_config: Any, *args: Any, **kwargs: Any) -> Any:
        if self._config is None:
            return original(script_config, *args, **kwargs)
        if self._config.model.backbone_weights and not self._is_model_built:
            raise UserError("the script builds its model itself and would ignore model.backbone_weights")
        engine = None if self._uses_our_loss() else original(script_config, *args, **kwargs)
        requests = self._list_requests()
        if engine is None or (requests and type(engine) in STOCK_ENGINES):
            logger.info(f"The engine is TwoFoldEngine, for {', '.join(requests)}")
            return self._build_our_engine(self._config, *args, **kwargs)
        if keys := self._list_changed_keys(TRAINING_KEYS):
            raise UserError(f"the script's {type(engine).__name__} would ignore {', '.join(keys)}; leave it unset")
        logger.info(f"The engine is {type(engine).__name__}")
        logger.info(format_device("cuda" if getattr(engine, "use_gpu", False) else "cpu", torch.float32))
        if self._deferred_resume:
            script_config.set_value("train.start_epoch", self._deferred_resume())
        engine.split_settings = self._config.get_split_settings()
        if "train.keep_checkpoints" not in self._script_defaults:
            engine.keep_checkpoints = self._config.train.keep_checkpoints
        if keys := self._list_scoring_requests():
            logger.info(f"tlreid scores its model, for {', '.join(keys)}")
            scoring_config = self._config.clone()
            scoring_config.loss.name = "softmax"
            scoring_config.test.allow_training_identities |= not self._config.test.evaluate
            scorer = self._build_our_engine(scoring_config, *args, **kwargs)
            engine.test = lambda **options: scorer.test(**options | {"rerank": None})
        return engine

    def _build_our_engine(self, config: Config, *args: Any, **kwargs: Any) -> Any:
        parts = [*args, *kwargs.values()]
        models = [part for part in parts if isinstance(part, nn.Module)]
        if len(models) != 1 or len(parts) != 4:
            raise UserError(
                "TwoFoldEngine takes a data manager, one model, an optimizer and a scheduler, but the script's "
                f"build_engine has other arguments; leave {', '.join(self._list_requests())} unset"
            )
        manager, model, optimizer, scheduler = parts
        data = TrainingData.from_manager(manager)
        if self._splits:
            targets = {target.name: target for target in data.targets} | self._splits
            data = replace(data, targets=[targets[name] for name in manager.targets])
            if set(manager.sources) <= self._splits.keys():
                data = replace(data, sources=[self._splits[name] for name in manager.sources])
        device = None if config.get("use_gpu", True) else "cpu"
        return from_config.build_engine(config, data, model, optimizer, scheduler, device)

    def _uses_our_loss(self) -> bool:
        """A script that mentions the loss's name has its own loss of that name."""
        name = self._config.loss.name if self._config else None
        return name in LOSSES and name not in self._script_constants

    def _list_changed_keys(self, keys: tuple[str, ...]) -> list[str]:
        defaults = load_default_config()
        return [key for key in keys if self._config.get_value(key) != defaults.get_value(key)]

    def _list_scoring_requests(self) -> list[str]:
        return ["test.rerank"] * isinstance(self._config.test.rerank, str) + self._list_changed_keys(SCORING_KEYS)

    def _list_requests(self) -> list[str]:
        """Return the keys whose values a stock engine cannot obey."""
        return [
            *["loss.name"] * self._uses_our_loss(),
            *["data.sources"] * bool(self._splits),
            *self._list_changed_keys(TRAINING_KEYS),
            *self._list_scoring_requests(),
        ]
