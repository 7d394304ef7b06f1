"""Training metrics: the history that checkpoints store, the summary of each epoch, and TensorBoard's log."""

import math
import os
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from ..errors import UserError
from ..utils.log import logger
from .criterion import Losses


class TensorBoardLog:
    """Appends scalars to an event file. Unlike `SummaryWriter`'s thread, it can survive a full disk."""

    def __init__(self, directory: Path) -> None:
        self._path: Path | None = directory / f"events.out.tfevents.{int(time.time())}.{os.getpid()}"

    def add_scalar(self, tag: str, value: float, step: int) -> None:
        if self._path is None:
            return
        summary = Summary(value=[Summary.Value(tag=tag, simple_value=value)])
        try:
            with self._path.open("ab") as file:
                RecordWriter(file).write(Event(wall_time=time.time(), step=step, summary=summary).SerializeToString())
        except OSError as error:
            logger.warning(
                f"Cannot write {self._path} ({error.strerror}); training continues without TensorBoard's log."
            )
            self._path = None


class MetricLogger:
    """Sums the losses on the device and reads them only in `flush`, so that a step never waits for the device.

    Attributes:
        history: For each flush, the fractional "epoch", its "steps" and "seconds", and the mean of each loss.
    """

    def __init__(self, history: list[dict[str, float]], writer: Any) -> None:
        self.history, self._writer = history, writer
        self._sums: dict[str, Any] = defaultdict(float)
        self._first_entry, self._step_count, self._start_time = len(history), 0, time.perf_counter()

    def add(self, losses: Losses) -> None:
        for name, loss in losses.items():
            self._sums[name] += loss
        self._step_count += 1

    def flush(self, epoch: float, step: int, learning_rate: float) -> dict[str, float]:
        """Return the mean losses since the last flush. Raise `UserError` if one is not finite."""
        means = {name: float(total) / self._step_count for name, total in self._sums.items()}
        if not all(map(math.isfinite, means.values())):
            raise UserError(f"the loss is NaN in epoch {math.ceil(epoch)}; lower train.lr or set train.precision fp32")
        now = time.perf_counter()
        self.history.append({**means, "epoch": epoch, "steps": self._step_count, "seconds": now - self._start_time})
        self._sums.clear()
        self._step_count, self._start_time = 0, now
        for name, value in {**means, "lr": learning_rate}.items() if self._writer else ():
            self._writer.add_scalar(f"Train/{name}", value, step)
        return means

    def format_summary(self, batch_size: int) -> str:
        """Return the mean losses and the throughput since this logger was created."""
        entries = self.history[self._first_entry :]
        step_count, seconds = (sum(entry[key] for entry in entries) for key in ("steps", "seconds"))
        losses = "  ".join(
            f"{name} {sum(entry.get(name, 0) * entry['steps'] for entry in entries) / step_count:.3f}"
            for name in entries[0]
            if name not in ("epoch", "steps", "seconds")
        )
        return f"{losses}  {step_count * batch_size / seconds:.0f} images/s"
