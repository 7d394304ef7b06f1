"""The checkpoints of one training run, named as torchreid names them."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import UserError
from ..utils.serialization import is_finite_state, write_checkpoint

_FILE_NAME = re.compile(r"model\.pth\.tar-(\d+)(?:-step(\d+))?")


class Position(NamedTuple):
    """The number of completed epochs, and of completed steps in the next epoch."""

    epoch: int = 0
    step: int = 0


@dataclass
class CheckpointDirectory:
    """Keeps the newest `keep_count` checkpoints, or all if it is 0, and those of every `eval_freq`-th epoch."""

    directory: Path
    keep_count: int = 3
    eval_freq: int = 0
    _written: list[Position] = field(default_factory=list)

    def get_path(self, position: Position) -> Path:
        return self.directory / (f"model.pth.tar-{position.epoch}" + (f"-step{position.step}" if position.step else ""))

    def find_newest(self) -> Position | None:
        matches = (_FILE_NAME.fullmatch(path.name) for path in self.directory.glob("model.pth.tar-*"))
        return max((Position(int(match[1]), int(match[2] or 0)) for match in matches if match), default=None)

    def check_no_overwrite(self, start: Position) -> None:
        """Raise `UserError` if training from `start` would overwrite a checkpoint."""
        newest = self.find_newest()
        if newest is not None and newest > start:
            raise UserError(
                f"{self.get_path(newest)} would be overwritten; resume from it, or choose another data.save_dir"
            )

    def save(self, position: Position, checkpoint: dict[str, Any]) -> None:
        """Write a checkpoint, and then delete the surplus ones that this process wrote."""
        if not is_finite_state(checkpoint["state_dict"]):
            raise UserError("the weights are NaN and were not saved; lower train.lr or set train.precision fp32")
        write_checkpoint(self.get_path(position), checkpoint)
        if position not in self._written:
            self._written.append(position)
        for old in self._written[: -self.keep_count] if self.keep_count else []:
            if old.step or self.eval_freq <= 0 or old.epoch % self.eval_freq:
                self.get_path(old).unlink(missing_ok=True)
