"""The rounds of `tlreid adapt`, with their schedule and their resumption. docs/adaptation.md describes the method."""

import hashlib
import math
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...data.records import Record
from ...embedding.onnx_network import OnnxNetwork
from ...embedding.trained_model import TrainedModel
from ...errors import UserError
from ...model.training_record import extend_training_record
from ...ranking.clustering import JACCARD_THRESHOLD, Clusters
from ...utils.device import Device, format_device, preserve_random_state, resolve_device, resolve_dtype
from ...utils.distributed import lock_directory_on_rank_zero, run_on_rank_zero
from ...utils.files import check_version, read_json, write_json
from ...utils.log import logger
from ...utils.outputs import OutputKind, check_output, read_json_with_key
from ...utils.serialization import is_finite_state, read_checkpoint, write_checkpoint
from ..sampler import Indices
from .proxies import Proxies
from .selection import hold_out_clusters, list_validation_rows, score_agreement, select_images
from .trainer import AdaptationTrainer

FORMAT_VERSION = 1
MIN_IMAGES, MIN_CLUSTERS = 64, 8
_MIN_CLUSTER_SIZE = 3
_MAX_IMAGES = {"cpu": 30_000, "cuda": 100_000}
_MIN_ROUND_COUNT = 6  # that a time budget must allow, if embedding takes up half of it
_MIN_BUDGET_IMAGES = 512
_STEPS_PER_IMAGE, _MIN_STEPS, _MAX_STEPS = 0.4, 150, 12_000
_IMAGES_PER_ROUND_STEP, _MIN_ROUND_STEPS = 130, 30
_ROUND_GROWTH = 0.1  # clusters change less as training proceeds, so each round is this much longer than the last
_CLOCK_INTERVAL = 5  # steps between readings of the clock, on which all ranks must agree
# Training reinforces a false merge, and it repairs a false split, so rounds after the first merge less. That does not
# hold without camera ids: clusters then split by camera, and training would push the parts further apart.
_LATER_JACCARD_THRESHOLD = 0.36
_COLLAPSE_RATIO = 0.25  # of the first round's number of clusters
_RECORD = OutputKind("the record of an adaptation", lambda path: "rounds" in read_json_with_key(path, "recipe"))


@dataclass(frozen=True)
class AdaptationOptions:
    """The options of `tlreid adapt`."""

    max_minutes: float | None = None
    step_count: int | None = None
    seed: int = 1
    device: Device = None
    precision: str = "auto"


@dataclass
class _State:
    """What resumes a run, besides the weights and the optimizer. Its field names are stored."""

    image_count: int
    rounds: list[dict[str, float]] = field(default_factory=list)
    step: int = 0
    progress: float = 0.0
    seconds: float = 0.0
    first_labels: list[int] = field(default_factory=list)
    held_out: list[int] = field(default_factory=list)


def adapt_model(model: TrainedModel, records: Sequence[Record], directory: Path, options: AdaptationOptions) -> None:
    """Write `directory`/model.pth: `model` fine-tuned on `records`, or unchanged if that did not improve it."""
    if isinstance(model.source, OnnxNetwork):
        raise UserError("an ONNX model cannot be trained; give --weights the checkpoint that it was exported from")
    if len(records) < MIN_IMAGES:
        raise UserError(f"too little data: adapting takes at least {MIN_IMAGES} images, and there are {len(records)}")
    with lock_directory_on_rank_zero(directory), preserve_random_state():
        _Run(replace(model, calibration=None), records, directory, options).complete()


class _Run:
    def __init__(
        self, model: TrainedModel, records: Sequence[Record], directory: Path, options: AdaptationOptions
    ) -> None:
        self.start_time = time.monotonic()
        self.model, self.records, self.options = model, records, options
        self.model_path, self.record_path = directory / "model.pth", directory / "adaptation.json"
        self.state_path = directory / "adaptation-state.pth"
        labels = "\n".join(f"{r.path.name} {r.camera} {r.track} {r.frame}" for r in records)
        self.recipe = {
            "model": model.fingerprint,
            "image list": hashlib.sha256(labels.encode(errors="surrogateescape")).hexdigest()[:16],
            "--steps": options.step_count,
            "--seed": options.seed,
        }
        self.budget = 60 * (options.max_minutes or math.inf)

    def complete(self) -> None:
        check_output(self.record_path, _RECORD)
        stored = read_checkpoint(self.state_path) if self.state_path.exists() else None
        if stored or self.record_path.exists():
            self._check_recipe(stored or read_json(self.record_path))
        if not stored and self.model_path.exists():
            if not self.record_path.exists():
                raise UserError(f"{self.model_path} would be overwritten; choose another --out")
            logger.info(f"This run is complete; its model is {self.model_path}")
            return
        device = resolve_device(self.options.device)
        self.trainer = AdaptationTrainer(self.model, device, resolve_dtype(self.options.precision, device))
        logger.info(
            format_device(device, self.trainer.dtype) + ", input: {} x {}".format(*self.model.preprocessing.size)
        )
        self.initial_weights = {key: value.clone() for key, value in self.model.get_weights().items()}
        self._prepare_state(stored)
        problem = self._train_rounds()
        if problem:
            logger.warning(f"{problem}, so {self.model_path} has the original weights.")
            self.trainer.network.load_state_dict(self.initial_weights)
        else:
            record = self.model.training_record
            extend_training_record(self.trainer.network, [r.path for r in self.records], record.split if record else {})
        run_on_rank_zero(lambda: self._save_result(problem))

    def _check_recipe(self, stored: dict[str, Any]) -> None:
        check_version(self.model_path.parent, stored.get("version", FORMAT_VERSION), FORMAT_VERSION)
        if changed := [name for name, value in self.recipe.items() if stored.get("recipe", {}).get(name) != value]:
            raise UserError(f"{self.model_path.parent} holds a run with another {changed[0]}; choose another --out")

    def _prepare_state(self, stored: dict[str, Any] | None) -> None:
        """Restore or create the state, and decode the images that it selects."""
        self.state = _State(**stored["state"]) if stored else _State(self._measure_max_images())
        if stored:
            self.trainer.network.load_state_dict(stored["state_dict"])
            self.trainer.optimizer.load_state_dict(stored["optimizer"])
            self.start_time -= self.state.seconds
            logger.info(f"Resuming after round {len(self.state.rounds)}")
        rows = select_images(self.records, self.state.image_count)
        if len(rows) < len(self.records):
            logger.info(f"Using {len(rows):,} of the {len(self.records):,} images, so that the rounds stay short.")
        self.records = [self.records[row] for row in rows.tolist()]
        self.cameras = np.unique([record.camera for record in self.records], return_inverse=True)[1]
        self.trainer.decode_images([record.path for record in self.records])

    def _measure_max_images(self) -> int:
        """Return how many images the device, and the time budget, allow a round to embed."""
        limit = _MAX_IMAGES.get(self.trainer.device.type, _MAX_IMAGES["cpu"])
        if self.budget == math.inf or len(self.records) <= _MIN_BUDGET_IMAGES:
            return limit
        rows = np.arange(4 * MIN_IMAGES)
        self.trainer.decode_images([self.records[row].path for row in rows.tolist()])
        embed, durations = self.trainer.create_embedding_function(), []
        for part in np.split(rows, 2):  # the first call is slower
            start_time = time.monotonic()
            embed(part).cpu()
            durations.append((time.monotonic() - start_time) / len(part))
        affordable = self.budget / (2 * _MIN_ROUND_COUNT * min(durations))
        return run_on_rank_zero(lambda: int(np.clip(affordable, _MIN_BUDGET_IMAGES, limit)))

    def _train_rounds(self) -> str:
        """Return why the trained weights must not be used, or "" if they are better than the initial ones."""
        state, image_count = self.state, len(self.records)
        total_steps = self.options.step_count or int(np.clip(_STEPS_PER_IMAGE * image_count, _MIN_STEPS, _MAX_STEPS))
        while True:
            start_time = time.monotonic()
            features = self.trainer.create_embedding_function()(np.arange(image_count))
            if not features.isfinite().all():
                return "Training collapsed to NaN features"
            clusters = self._find_clusters(features)
            if state.progress >= 1:
                return self._compare_models(features, clusters.labels)
            proxies = self._create_proxies(clusters.labels)
            if state.rounds and proxies.cluster_count < max(2, _COLLAPSE_RATIO * state.rounds[0]["trained_clusters"]):
                return f"Training collapsed to {proxies.cluster_count} clusters"
            # The last embedding and the comparison must fit in the budget too.
            reserve = (time.monotonic() - start_time) * (1.1 + min(1, 2000 / image_count))
            round_steps = max(_MIN_ROUND_STEPS, image_count // _IMAGES_PER_ROUND_STEP + int(_ROUND_GROWTH * state.step))
            loss = self._train_round(
                proxies, features, min(round_steps, total_steps - state.step), total_steps, reserve
            )
            if not math.isfinite(loss) or not is_finite_state(self.trainer.network.state_dict()):
                return "Training collapsed to a NaN loss"
            counts = {"clusters": clusters.count, "unassigned": clusters.unassigned_count}
            state.rounds.append(counts | {"trained_clusters": proxies.cluster_count, "step": state.step, "loss": loss})
            state.seconds = time.monotonic() - self.start_time
            run_on_rank_zero(self._save_state)
            logger.info(
                f"round {len(state.rounds)}: {clusters.count:,} clusters, {clusters.unassigned_count:,} unassigned "
                f"images, loss {loss:.2f}; step {state.step:,}, {state.progress:.0%} done"
            )

    def _find_clusters(self, features: Tensor) -> Clusters:
        threshold = _LATER_JACCARD_THRESHOLD if self.state.rounds and self.cameras.any() else JACCARD_THRESHOLD
        return run_on_rank_zero(
            lambda: Clusters.from_records(features, self.records, features.device, jaccard_threshold=threshold)
        )

    def _create_proxies(self, labels: Indices) -> Proxies:
        """Select the images to train on. The first round also holds some clusters out."""
        state = self.state
        large_clusters = np.flatnonzero(np.bincount(labels + 1)[1:] >= _MIN_CLUSTER_SIZE)
        if not state.rounds:
            if len(large_clusters) < MIN_CLUSTERS:
                raise UserError(
                    f"too little data: adapting takes at least {MIN_CLUSTERS} people with {_MIN_CLUSTER_SIZE} images "
                    f"each, and clustering found {len(large_clusters)}; add more people, or use a stronger model"
                )
            state.first_labels = labels.tolist()
            state.held_out = hold_out_clusters(
                labels, large_clusters, np.random.default_rng(self.options.seed)
            ).tolist()
        rows = np.setdiff1d(np.flatnonzero(np.isin(labels, large_clusters)), state.held_out)
        return Proxies.from_clusters(rows, labels, self.cameras)

    def _train_round(
        self, proxies: Proxies, features: Tensor, step_count: int, total_steps: int, reserve: float
    ) -> float:
        """Advance the state, whose progress is the larger of the shares of the steps and of the time that are used."""
        state = self.state

        def get_progress(step: int) -> float:
            if self.budget < math.inf and step % _CLOCK_INTERVAL == 0 and state.step + step > 0:
                used = (time.monotonic() - self.start_time) / max(self.budget - reserve, 1e-3)
                state.progress = max(state.progress, run_on_rank_zero(lambda: used))
            state.progress = min(1, max(state.progress, (state.step + step) / total_steps))
            return state.progress

        seed = self.options.seed, len(state.rounds)
        taken_count, loss = self.trainer.train_round(proxies, features, step_count, seed, get_progress)
        get_progress(taken_count)
        state.step += taken_count
        return loss

    def _compare_models(self, features: Tensor, labels: Indices) -> str:
        state, network = self.state, self.trainer.network
        rows = list_validation_rows(np.array(state.held_out), len(labels))
        weights = {key: value.clone() for key, value in network.state_dict().items()}
        network.load_state_dict(self.initial_weights)
        initial_features = self.trainer.create_embedding_function()(rows)
        network.load_state_dict(weights)
        arguments = len(state.held_out), [np.array(state.first_labels)[rows], labels[rows]], self.cameras[rows]
        views = initial_features, features[torch.from_numpy(rows).to(features.device)]
        before, after = run_on_rank_zero(lambda: [score_agreement(view, *arguments) for view in views])
        logger.info(f"mAP on held-out clusters, which are model-labelled: {before:.1%} before, {after:.1%} after")
        return "" if after > before else "Adapting did not improve the model"

    def _save_state(self) -> None:
        content = {"version": FORMAT_VERSION, "recipe": self.recipe, "state": asdict(self.state)}
        content |= {"state_dict": self.model.get_weights(), "optimizer": self.trainer.optimizer.state_dict()}
        write_checkpoint(self.state_path, content)

    def _save_result(self, problem: str) -> None:
        record = {
            "version": FORMAT_VERSION,
            "recipe": self.recipe,
            "is_adapted": not problem,
            "rounds": self.state.rounds,
        }
        write_json(self.record_path, record)
        self.model.save(self.model_path)
        self.state_path.unlink(missing_ok=True)
        logger.info(f"Saved {self.model_path}")
