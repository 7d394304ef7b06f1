"""Saving a training run, and resuming it."""

import hashlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..embedding.trained_model import TrainedModel
from ..errors import UserError
from ..model.checkpoint import read_model_metadata
from ..torchreid_adapter.checkpoint_directory import CheckpointDirectory, Position
from ..torchreid_adapter.loading import load_training_state
from ..utils.files import PathLike, write_text
from ..utils.log import logger
from ..utils.serialization import StateDict, get_state_dict, read_checkpoint
from .optimizer import Schedule, enable_fused_kernel
from .step import TrainingStep

_HYPERPARAMETERS = "momentum", "dampening", "nesterov", "betas", "alpha", "eps", "amsgrad"
_CONFIG_HEADER = "# Written by tlreid; the content's checksum is {}\n"


@dataclass
class Checkpointer:
    """`recipe` holds, as plain data, the settings that must be equal for one run to continue another."""

    network: nn.Module
    step: TrainingStep
    schedule: Schedule
    recipe: dict[str, Any]
    checkpoints: CheckpointDirectory
    position: Position = field(default_factory=Position)
    history: list[dict[str, float]] = field(default_factory=list)
    _final_digest: str | None = None  # of the weights in model.pth, if this run wrote them

    @property
    def final_path(self) -> Path:
        return self.checkpoints.directory.parent / "model.pth"

    def restore(self, resume: PathLike, start: Position, max_epoch: int) -> None:
        """Start from `resume`, else from `start`, else from the newest checkpoint. Never overwrite a checkpoint."""
        newest = self.checkpoints.find_newest()
        if newest is None and self.final_path.exists():
            raise UserError(f"{self.final_path} would be overwritten; choose another data.save_dir")
        if resume:
            start = self._load_checkpoint(resume, require_same_recipe=False)
        elif newest and start == Position():
            start = self._load_checkpoint(self.checkpoints.get_path(newest), require_same_recipe=True)
        if start.epoch < max_epoch:
            self.checkpoints.check_no_overwrite(start)
        self.position = start
        self.schedule.advance_to(start.epoch)
        enable_fused_kernel(self.step.optimizer)

    def _load_checkpoint(self, path: PathLike, require_same_recipe: bool) -> Position:
        checkpoint, optimizer = read_checkpoint(path), self.step.optimizer
        metadata = read_model_metadata(checkpoint, path).run
        changed = [name for name, value in self.recipe.items() if metadata.get("recipe", {}).get(name) != value]
        stored_groups = checkpoint.get("optimizer", {}).get("param_groups", [])
        for group, stored_group in zip(optimizer.param_groups, stored_groups, strict=False):
            changed += [name for name in _HYPERPARAMETERS if group.get(name) != stored_group.get(name)]
        if changed and require_same_recipe:
            raise UserError(f"{path} is from a run with another {changed[0]}; choose another data.save_dir")
        configured_groups = [dict(group) for group in optimizer.param_groups]
        load_training_state(checkpoint, path, self.network, optimizer)
        for group, configured in zip(optimizer.param_groups, configured_groups, strict=True):
            group.update(configured)  # the schedule is replayed, since its length may have changed
        if metadata.get("scaler"):
            self.step.scaler.load_state_dict(metadata["scaler"])
        if metadata.get("criterion") and "loss" not in changed:
            self.step.criterion.load_state_dict(metadata["criterion"])  # type: ignore[attr-defined]
        self.history = metadata.get("history", [])
        final_digest = self._read_final_digest()
        if final_digest in (metadata.get("final_digest"), _compute_digest(get_state_dict(checkpoint))):
            self._final_digest = final_digest
        logger.info(f"Resuming {path}")
        return Position(checkpoint["epoch"], 0 if {"training set", "batching"} & set(changed) else metadata["step"])

    def _read_final_digest(self) -> str | None:
        try:
            return _compute_digest(get_state_dict(read_checkpoint(self.final_path)))
        except UserError:  # absent, or not a checkpoint
            return None

    def save(self, model: TrainedModel) -> None:
        """Save in torchreid's layout, with our additions under one key."""
        criterion, scheduler = self.step.criterion, self.schedule.scheduler
        run = {
            "step": self.position.step,
            "recipe": self.recipe,
            "history": self.history,
            "scaler": self.step.scaler.state_dict(),
            "criterion": criterion.state_dict() if isinstance(criterion, nn.Module) else {},
            "final_digest": self._final_digest,
        }
        checkpoint = {
            **replace(model.metadata, run=run).serialize(),
            "state_dict": model.get_weights(),
            "epoch": self.position.epoch,
            "optimizer": self.step.optimizer.state_dict(),
        }
        self.checkpoints.save(self.position, checkpoint | ({"scheduler": scheduler.state_dict()} if scheduler else {}))

    def save_final_model(self, model: TrainedModel) -> None:
        """Write the newest weights alone. A file that has them already is kept, since it may be calibrated."""
        path, stored_digest = self.final_path, self._read_final_digest()
        if self.position != self.checkpoints.find_newest() or stored_digest == _compute_digest(model.get_weights()):
            return
        if path.exists() and (stored_digest is None or stored_digest != self._final_digest):
            logger.info(f"{path} is not this run's and is kept.")
            path = path.with_stem(f"model-epoch{self.position.epoch}")
            if path.exists():
                return
        model.save(path)
        logger.info(f"Saved {path}")


def _compute_digest(state: StateDict) -> str:
    digest = hashlib.sha256()
    for _, tensor in sorted(state.items()):
        digest.update(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def save_config(directory: Path, text: str, input_paths: tuple[Path, ...]) -> None:
    """Write config.yaml. If the user wrote, edited or passed that file, write config-2.yaml instead, and so on."""

    def add_header(body: str) -> str:
        return _CONFIG_HEADER.format(hashlib.sha256(body.encode(errors="replace")).hexdigest()[:8]) + body

    path, number = directory / "config.yaml", 1
    while path.exists():
        content = path.read_bytes().decode(errors="replace")
        if content == add_header(text):
            return
        if content == add_header(content.partition("\n")[2]) and path.resolve() not in input_paths:
            break
        path = directory / f"config-{(number := number + 1)}.yaml"
    write_text(path, add_header(text))
