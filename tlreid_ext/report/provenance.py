"""What made a page, without the directories of the machine."""

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from .. import __version__
from ..embedding.trained_model import TrainedModel
from ..utils.files import PathLike, compute_sha256
from .paths import strip_directories

_DIGEST_LENGTH = 16


@dataclass(frozen=True)
class Provenance:
    """The run behind a page. Pass every path as it is: the page keeps only its last component.

    Attributes:
        command: The arguments that follow `tlreid` on the command line.
        checkpoints: The checkpoints or feature files, as paths or as published names. A file's SHA-256 is shown.
        settings: Values by name, such as the precision, which are shown after those that the page knows itself.
        date: When the run ended. It is shown in UTC.
    """

    command: Sequence[str] = ()
    checkpoints: Sequence[PathLike] = ()
    settings: Mapping[str, object] = field(default_factory=dict)
    date: datetime = field(default_factory=lambda: datetime.now(UTC))

    def format_command(self) -> str:
        """Return the command line for a POSIX shell, or "" if it is unknown."""
        words = ["tlreid"]
        for argument in map(str, self.command):
            option, equals, value = argument.partition("=") if argument.startswith("--") else ("", "", argument)
            words.append(option + equals + _format_value(value, option or words[-1]))
        return shlex.join(words) if self.command else ""

    def list_facts(
        self, models: Sequence[TrainedModel] = (), settings: Mapping[str, object] | None = None
    ) -> list[tuple[str, str]]:
        """Return the labels and values that describe the run, with the page's own `models` and `settings`."""
        facts = [_describe_file(os.fspath(checkpoint)) for checkpoint in self.checkpoints]
        facts += [("Model", _describe_model(model)) for model in models]
        if settings := {**(settings or {}), **self.settings}:
            pairs = (f"{name}={_format_value(value, name)}" for name, value in settings.items() if value != "")
            facts.append(("Settings", ", ".join(pairs)))
        return [*facts, ("Date", f"{self.date.astimezone(UTC):%Y-%m-%d %H:%M} UTC, by tlreid_ext {__version__}")]


def format_model_name(model: TrainedModel) -> str:
    return strip_directories(model.name or "unnamed model")


def _describe_file(name: str) -> tuple[str, str]:
    digest = f", SHA-256 {compute_sha256(Path(name))[:_DIGEST_LENGTH]}" if os.path.isfile(name) else ""
    return "Features" if name.endswith(".npz") else "Checkpoint", strip_directories(name) + digest


def _describe_model(model: TrainedModel) -> str:
    height, width = model.preprocessing.size
    parts = format_model_name(model), f"{height} x {width}", "flip averaging" * model.flip
    return ", ".join([*filter(None, parts), f"fingerprint {model.fingerprint[:_DIGEST_LENGTH]}"])


def _format_value(value: object, name: str = "") -> str:
    """Return a setting or an argument as text. `name` is its key or option."""
    if name.replace("-", "_").endswith("path_pattern") and not os.path.isabs(str(value)):
        return str(value)
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_format_value, value))}]"
    return "default" if value is None else strip_directories(str(value))
