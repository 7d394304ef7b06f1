"""Optimizers, and the learning rate of each step."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR

from ..errors import UserError, make_unknown_name_error
from ..torchreid_adapter.imports import import_torchreid_module, torchreid
from ..utils.serialization import unwrap_model


def build_optimizer(model: nn.Module, optim: str = "adam", *args: Any, **options: Any) -> torch.optim.Optimizer:
    """Call torchreid's `build_optimizer`, adding "adamw", which does not decay norms, biases or position biases."""
    network, stock = unwrap_model(model), import_torchreid_module("optim.optimizer")
    if optim not in ["adamw", *stock.AVAI_OPTIMS]:
        raise make_unknown_name_error("optimizer", optim, ["adamw", *stock.AVAI_OPTIMS])
    if options.get("staged_lr"):
        check_layers(network, options.get("new_layers") or [])
    try:
        optimizer = stock.build_optimizer(model, "adam" if optim == "adamw" else optim, *args, **options)
    except ValueError as error:
        raise UserError(f"cannot build the {optim} optimizer: {error}") from error
    if optim != "adamw":
        return optimizer
    decayed = {p for name, p in network.named_parameters() if p.ndim > 1 and "position_bias" not in name}
    groups = [
        {
            "params": [parameter for parameter in group["params"] if (parameter in decayed) == is_decayed],
            "lr": group["lr"],
            "weight_decay": group["weight_decay"] * is_decayed,
        }
        for group in optimizer.param_groups
        for is_decayed in (True, False)
    ]
    return torch.optim.AdamW(groups, betas=optimizer.defaults["betas"])


def build_scheduler(optimizer: torch.optim.Optimizer, name: str, stepsize: Any, gamma: float, max_epoch: int) -> Any:
    if name not in (known_names := import_torchreid_module("optim.lr_scheduler").AVAI_SCH):
        raise make_unknown_name_error("scheduler", name, known_names)
    return torchreid.optim.build_lr_scheduler(optimizer, name, stepsize, gamma, max(1, max_epoch))


def check_layers(network: nn.Module, names: list[str] | str) -> None:
    children = [name for name, _ in network.named_children()]
    for name in [names] if isinstance(names, str) else names:
        if name not in children:
            raise make_unknown_name_error("layer", name, children)


def add_parameters(optimizer: torch.optim.Optimizer, module: nn.Module) -> None:
    """Append the parameters of `module` that `optimizer` lacks to its last group, which holds the new layers."""
    known = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    optimizer.param_groups[-1]["params"] += [parameter for parameter in module.parameters() if parameter not in known]


def enable_fused_kernel(optimizer: torch.optim.Optimizer) -> None:
    """Have Adam and AdamW update all parameters in one kernel, unless the caller has chosen an implementation.

    SGD is left out because its fused kernel fails when a parameter is unfrozen after the first step.
    """
    if type(optimizer) in (torch.optim.Adam, torch.optim.AdamW):
        for group in optimizer.param_groups:
            if group.get("foreach") is None and group.get("fused") is None:
                group["fused"] = True
    optimizer.load_state_dict(optimizer.state_dict())  # moves the state to the device that the kernel requires


@dataclass
class Schedule:
    """An epoch-wise scheduler with a step-wise linear warm-up. A cosine schedule is also evaluated at each step.

    The rate depends only on the epoch and the step, so that a resumed run has the rates of an uninterrupted one.
    """

    optimizer: torch.optim.Optimizer
    scheduler: Any
    warmup_epochs: float
    steps_per_epoch: int

    def get_recipe(self) -> dict[str, Any]:
        """Return the settings that a resumed run must share. It may extend the number of epochs."""
        groups = self.optimizer.param_groups
        class_names = [type(self.optimizer).__name__, type(self.scheduler).__name__]
        rate_decay = [repr(getattr(self.scheduler, name, None)) for name in ("step_size", "milestones", "gamma")]
        weight_decays = [group.get("weight_decay") for group in groups]
        return {
            "learning rate": [group.get("initial_lr", group["lr"]) for group in groups],
            "optimiser or schedule": [*class_names, *rate_decay, self.warmup_epochs, *weight_decays],
        }

    def advance_to(self, epoch: int) -> None:
        with warnings.catch_warnings():  # when resuming, the scheduler steps before the optimizer has
            warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")
            while self.scheduler is not None and self.scheduler.last_epoch < epoch:
                self.scheduler.step()

    @contextmanager
    def apply_step_rates(self, epoch: int, step: int) -> Iterator[None]:
        """Set the optimizer's learning rates to those of `step` in `epoch`, and restore them on exit."""
        groups, elapsed_epochs = self.optimizer.param_groups, epoch + step / self.steps_per_epoch
        epoch_rates = [group["lr"] for group in groups]
        for group in groups:
            if isinstance(self.scheduler, CosineAnnealingLR):
                decay = (1 + math.cos(math.pi * elapsed_epochs / self.scheduler.T_max)) / 2
                group["lr"] = self.scheduler.eta_min + (group["initial_lr"] - self.scheduler.eta_min) * decay
            if self.warmup_epochs:
                group["lr"] *= min(1.0, (elapsed_epochs + 1 / self.steps_per_epoch) / self.warmup_epochs)
        try:
            yield
        finally:
            for group, rate in zip(groups, epoch_rates, strict=True):
                group["lr"] = rate
