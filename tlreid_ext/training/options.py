"""The settings of a training run."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..evaluation.settings import EvaluationSettings
from ..utils.files import PathLike


@dataclass(frozen=True)
class TrainingOptions:
    """The keyword arguments of `TwoFoldEngine`. Those not described here are the config keys of the same name.

    Attributes:
        masks: A mask directory, for a foreground head, `remove_background`, `swap_background` and BAR.
        seed: Seeds the batches, augmentation and dropout. The default is the seed that the caller gave torch.
        resume: A checkpoint to continue from. Without it, a run continues from its own newest checkpoint.
        evaluation: Settings for scoring, beyond those that `run` takes.
        flip: `test.flip`. By default it is true for our models and false for others.
        origin: Identifies the initial weights, so that a run from other weights is not resumed by mistake.
        split: The config keys that selected the training split, which checkpoints record for `tlreid test`.
        config_text: Saved with the run as config.yaml.
        config_paths: The resolved paths of the config files that were read, which are never overwritten.
    """

    warmup_epochs: float = 0
    masks: PathLike = ""
    remove_background: float = 0
    swap_background: float = 0
    frozen_stages: int = 0
    drop_path: float = 0
    precision: str = "auto"
    compile: bool | str = "auto"
    grad_checkpointing: bool = False
    keep_checkpoints: int = 3
    seed: int | None = None
    resume: PathLike = ""
    evaluation: EvaluationSettings | None = None
    flip: bool | None = None
    test_precision: str = "auto"
    test_after_training: bool = True
    origin: str = ""
    split: dict[str, Any] = field(default_factory=dict)
    config_text: str = ""
    config_paths: tuple[Path, ...] = ()


@dataclass(frozen=True)
class RunOptions:
    """The training arguments of torchreid's `Engine.run`."""

    save_dir: Path
    max_epoch: int
    start_epoch: int
    print_freq: int
    fixbase_epoch: int
    open_layers: list[str] | str | None
    start_eval: int
    eval_freq: int
