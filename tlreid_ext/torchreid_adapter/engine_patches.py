"""Replacements for methods of torchreid's engines and `FeatureExtractor`. `original` is the method that is wrapped."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from inspect import signature
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from ..errors import UserError
from ..model.backbone import ARCHITECTURES
from ..model.checkpoint import ModelMetadata
from ..model.losses import LOSSES
from ..model.network import TLTransNet
from ..model.training_record import extend_training_record
from ..ranking.dropin import re_ranking
from ..ranking.metrics import evaluate
from ..utils.files import lock_directory, write_json
from ..utils.log import logger
from ..utils.outputs import SCORES, check_output
from ..utils.serialization import is_finite_state, unwrap_model, write_checkpoint
from .checkpoint_directory import CheckpointDirectory, Position
from .imports import import_torchreid_module, torchreid
from .transforms import get_preprocessing

type Method = Callable[..., Any]

STOCK_ENGINES = tuple(
    getattr(torchreid.engine, f"{data}{loss}Engine") for data in ("Image", "Video") for loss in ("Softmax", "Triplet")
)


@dataclass
class _TrainingRun:
    """What `run_engine` stores on an engine, as `tlreid_run`, for the other patches."""

    save_dir: Path
    rerank: bool
    seed: int
    checkpoints: dict[str, CheckpointDirectory]
    results: dict[str, Any] = field(default_factory=dict)
    notes: dict[str, list[str]] = field(default_factory=dict)


def register_engine_model(
    original: Method, engine: Any, name: str = "model", model: Any = None, optim: Any = None, sched: Any = None
) -> None:
    network = unwrap_model(model)
    if isinstance(network, TLTransNet):
        if network.loss in LOSSES and type(engine) in STOCK_ENGINES:
            raise UserError(
                f"{type(engine).__name__} would not train the {network.loss} loss; "
                "use tlreid_ext.TwoFoldEngine, or start the script with `tlreid run`"
            )
        network.input.fed = get_preprocessing(getattr(engine.datamanager, "transform_te", None))
    original(engine, name, model, optim, sched)


def init_feature_extractor(
    original: Method, extractor: Any, model_name: str = "", model_path: str = "", *args: Any, **kwargs: Any
) -> None:
    if model_path and model_name in ARCHITECTURES and not os.path.isfile(model_path):
        raise UserError(f"no weights file at {model_path}")
    original(extractor, model_name, model_path, *args, **kwargs)
    if isinstance(extractor.model, TLTransNet):
        extractor.model.input.fed = get_preprocessing(extractor.preprocess)


def run_engine(original: Method, engine: Any, *args: Any, **kwargs: Any) -> None:
    options = signature(original).bind(engine, *args, **kwargs).arguments
    del options["self"]
    start_epoch = options.get("start_epoch", 0)
    # torchreid would save a finished run again, over an old checkpoint.
    if options.get("test_only") or 0 < options.get("max_epoch", 0) <= start_epoch:
        original(engine, **options | {"test_only": True})
        return
    if len(engine.train_loader) == 0:
        raise UserError("train.batch_size is larger than the training set; lower it")
    save_dir, keep_count = Path(options.get("save_dir", "log")), getattr(engine, "keep_checkpoints", 3)
    checkpoints = {
        name: CheckpointDirectory(save_dir / name, keep_count, options.get("eval_freq", -1))
        for name in engine.get_model_names()
    }
    run = engine.tlreid_run = _TrainingRun(save_dir, options.get("rerank", False), torch.initial_seed(), checkpoints)
    run.notes = _find_leaks(engine)
    if getattr(engine.datamanager, "data_type", None) == "image":
        paths = [Path(item[0]) for item in getattr(engine.train_loader.dataset, "train", [])]
        paths = [path for path in paths if path.is_file()]  # a script's data set may use other keys than paths
        for name in checkpoints:
            extend_training_record(unwrap_model(engine._models[name]), paths, getattr(engine, "split_settings", {}))
    with lock_directory(save_dir):
        for directory in checkpoints.values():
            directory.check_no_overwrite(Position(start_epoch))
        original(engine, **options)
        if run.results:
            try:
                check_output(save_dir / "scores.json", SCORES)
                write_json(save_dir / "scores.json", {"results": run.results, "notes": run.notes})
            except UserError as error:  # the script may write a file of that name itself
                logger.warning(f"The scores were not saved: {error}")


def _find_leaks(engine: Any) -> dict[str, list[str]]:
    """Return, for each target, a note if the training set contains its test images, as with `combineall`."""
    training_paths = {str(item[0]) for item in getattr(engine.train_loader.dataset, "train", [])}
    notes = {}
    for name, splits in getattr(engine.datamanager, "test_dataset", {}).items():
        leaked = training_paths & {str(item[0]) for items in splits.values() for item in items}
        notes[name] = [f"Leak: {len(leaked):,} test images of {name} are in the training set."] if leaked else []
        for note in notes[name]:
            logger.info(note)
    return notes


def train_epoch(original: Method, engine: Any, *args: Any, **kwargs: Any) -> None:
    if not hasattr(engine, "tlreid_run"):  # the script has its own loop
        original(engine, *args, **kwargs)
        return
    # Without a seed for each epoch, a resumed run would replay the first epoch's batches.
    torchreid.utils.set_random_seed((engine.tlreid_run.seed + 7919 * engine.epoch) % 2**32)
    original(engine, *args, **kwargs)
    if getattr(engine, "batch_idx", None) is None:
        raise UserError("the sampler returned no batch; lower train.batch_size, or raise sampler.num_instances")
    engine.save_model(engine.epoch, None, engine.tlreid_run.save_dir)


def save_model(engine: Any, epoch: int, rank1: float | None, save_dir: str, is_best: bool = False) -> None:
    run = getattr(engine, "tlreid_run", None)
    for name in engine.get_model_names():
        model = engine._models[name]
        parts = {"state_dict": model, "optimizer": engine._optims[name], "scheduler": engine._scheds[name]}
        checkpoint = {key: part.state_dict() for key, part in parts.items() if part is not None} | {"epoch": epoch + 1}
        checkpoint |= {} if rank1 is None else {"rank1": float(rank1)}
        preprocessing = get_preprocessing(getattr(engine.datamanager, "transform_te", None))
        checkpoint |= ModelMetadata.from_network(unwrap_model(model), preprocessing).serialize()
        directory = run.checkpoints[name] if run else CheckpointDirectory(Path(save_dir) / name)
        directory.save(Position(epoch + 1), checkpoint)
        if is_best:
            write_checkpoint(directory.directory / "model-best.pth.tar", checkpoint)


def evaluate_dataset(original: Method, engine: Any, *args: Any, **options: Any) -> Any:
    if not all(is_finite_state(model.state_dict()) for model in engine._models.values()):
        raise UserError("the weights are NaN, so there is nothing to score")
    run, name = getattr(engine, "tlreid_run", None), options.get("dataset_name")
    rerank = options.get("rerank") or (run and run.rerank and engine.epoch + 1 == engine.max_epoch)
    results = {}

    def score_and_rerank(distances: Any, *other_distances: Any) -> Any:
        splits = engine.datamanager.test_dataset[name]
        labels = [[item[column] for item in splits[split]] for column in (1, 2) for split in ("query", "gallery")]
        plain = evaluate(distances, *labels, cuhk03=options.get("use_metric_cuhk03", False))
        logger.info(f"Before re-ranking, mAP {plain.mAP:.1%} and Rank-1 {plain.cmc[0]:.1%}")
        results["none"] = {"mAP": plain.mAP, "rank1": float(plain.cmc[0])}
        return re_ranking(distances, *other_distances)

    # Re-ranking unnormalized features, as torchreid does by default, can halve the score.
    overrides = {"rerank": True, "normalize_feature": True} if rerank else {}
    with mock.patch.object(import_torchreid_module("engine.engine"), "re_ranking", score_and_rerank):
        rank1, mean_ap = original(engine, *args, **options | overrides)
    if run:
        results["k-reciprocal" if rerank else "none"] = {"mAP": float(mean_ap), "rank1": float(rank1)}
        run.results[name] = results
    return rank1, mean_ap
