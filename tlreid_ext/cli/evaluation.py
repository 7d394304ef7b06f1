"""The command `test`."""

import re
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from .. import __version__
from ..config import Config
from ..data.file_names import count_common_directories
from ..embedding.embedder import Embedder
from ..embedding.trained_model import TrainedModel
from ..errors import UserError
from ..evaluation.comparison import Comparison, compare_evaluations
from ..evaluation.diagnostics import Diagnostics, compute_diagnostics
from ..evaluation.feature_scoring import evaluate_feature_files
from ..evaluation.repeated_splits import select_other_splits
from ..evaluation.scoring import Evaluation, evaluate_model
from ..evaluation.sensitivity import Sweep, run_sweep
from ..evaluation.settings import EvaluationSettings
from ..ranking.sweep import SweepGrid
from ..utils.device import resolve_device
from ..utils.distributed import get_rank
from ..utils.files import write_json
from ..utils.log import logger
from .options import build_config, load_configured_embedder

_MODEL_OPTIONS = (
    "weights",
    "model",
    "input_size",
    "flip",
    "sources",
    "targets",
    "masks",
    "stress",
    "compare",
    "beside",
)


@dataclass
class _Results:
    """Everything that the command computes. Each list has an item for each data set, or none."""

    evaluations: list[Evaluation] = field(default_factory=list)
    pair_rates: list[dict[float, float]] = field(default_factory=list)
    diagnostics: list[Diagnostics] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    sweeps: list[Sweep] = field(default_factory=list)


def format_tpr_at_fpr(rates: dict[float, float]) -> str:
    return "TPR at FPR: " + ", ".join(f"{tpr:.1%} at {100 * fpr:g}%" for fpr, tpr in rates.items())


def score_model(options: Namespace) -> None:
    _check_options(options)
    grid = _create_grid(options)
    config = build_config(Namespace(**vars(options) | {"root": None}) if options.features else options)
    config.test.rerank = options.rerank or config.test.rerank
    settings = EvaluationSettings.from_config(
        config, stress=options.stress, protocol=options.protocol, has_masked_features=bool(options.features)
    )
    embedders = [] if options.features else _load_embedders(options, config)
    models = [embedder.model for embedder in embedders]
    models += [TrainedModel.load(options.beside, options.beside_model)] if options.beside else []
    runs = (
        _evaluate_models(embedders, config, settings, bool(options.html))
        if embedders
        else _evaluate_features(options, config, settings)
    )
    results = _Results()
    for evaluation, *others in runs:
        if get_rank() > 0:
            continue
        results.evaluations.append(evaluation)
        logger.info(evaluation.format_table())
        results.pair_rates.append(rates := evaluation.compute_tpr_at_fpr())
        if rates:
            logger.info(f"Plain pairs, {format_tpr_at_fpr(rates)}")
        if options.json or options.html:
            results.diagnostics.append(compute_diagnostics(evaluation))
        for other in others:
            results.comparisons.append(compare_evaluations(evaluation, other, _get_compared_names(options)))
            logger.info(results.comparisons[-1].format_table())
        if grid:
            results.sweeps.append(run_sweep(evaluation, grid))
            logger.info(results.sweeps[-1].format_table())
    if options.json and get_rank() == 0:
        write_json(options.json, _serialize_results(results, embedders))
    if options.html and get_rank() == 0:
        _write_page(options, config, results, embedders, models)


def _write_page(
    options: Namespace, config: Config, results: _Results, embedders: Sequence[Embedder], models: Sequence[TrainedModel]
) -> None:
    from ..report.evaluation import write_report
    from ..report.provenance import Provenance

    files = [
        options.weights,
        options.compare,
        options.beside,
        *(options.features or ()),
        *(options.compare_features or ()),
    ]
    settings = {"precision": str(embedders[0].dtype), **config.get_split_settings()} if embedders else {}
    write_report(
        options.html,
        results.evaluations,
        models,
        config.test.visrank_topk,
        provenance=Provenance(options.command_line, [*filter(None, files)], settings),
        diagnostics=results.diagnostics,
        comparisons=results.comparisons,
        sweeps=results.sweeps,
    )
    logger.info(f"Wrote {options.html}")


def _check_options(options: Namespace) -> None:
    if options.compare_features and not options.features:
        raise UserError("--compare-features needs --features; to compare two checkpoints, use --compare")
    if (options.compare_model or options.compare_input_size) and not options.compare:
        raise UserError("--compare-model and --compare-input-size describe the checkpoint of --compare; give that too")
    if options.features and (name := next((name for name in _MODEL_OPTIONS if getattr(options, name)), None)):
        remedy = "use --compare-features" if name == "compare" else "leave it out"
        raise UserError(
            f"--{name.replace('_', '-')} does not apply to --features, which are computed already; {remedy}"
        )


def _create_grid(options: Namespace) -> SweepGrid | None:
    values = {"k1": options.sweep_k1, "k2": options.sweep_k2, "jaccard_weight": options.sweep_lambda}
    overrides = {name: value for name, value in values.items() if value}
    return SweepGrid(**overrides) if options.sweep or overrides else None


def _load_embedders(options: Namespace, config: Config) -> list[Embedder]:
    """Return the embedder of --weights, which selects the data set's split, and any of --compare."""
    options.weights = options.weights or config.model.load_weights
    if not options.weights:
        raise UserError("give --weights: without them the model was never trained for Re-ID")
    embedders = [load_configured_embedder(options, config)]
    if options.compare:
        overrides = {
            "weights": options.compare,
            "model": options.compare_model or options.model,
            "input_size": options.compare_input_size or options.input_size,
        }
        try:
            embedders.append(load_configured_embedder(Namespace(**vars(options) | overrides), config.clone()))
        except UserError as error:
            message = re.sub("--(model|input-size)", r"--compare-\1", str(error))
            inherits = (options.model and not options.compare_model) or (
                options.input_size and not options.compare_input_size
            )
            hint = (
                " (--compare-model and --compare-input-size default to the first model's options)" if inherits else ""
            )
            raise UserError(f"--compare: {message}{hint}") from error
    return embedders


def _evaluate_models(
    embedders: Sequence[Embedder], config: Config, settings: EvaluationSettings, keep_rankings: bool
) -> Iterator[list[Evaluation]]:
    """Yield the evaluation of each embedder, for each data set."""
    from ..torchreid_adapter.sources import load_other_splits, load_targets

    records = [embedder.model.training_record for embedder in embedders]
    for splits in load_targets(config, tracklets=settings.protocol == "tracklet"):
        other_splits = select_other_splits(
            splits, load_other_splits(splits, config), records, is_source=splits.name in config.data.sources
        )
        yield [
            evaluate_model(embedder, splits, settings, other_splits, keep_rankings=keep_rankings)
            for embedder in embedders
        ]


def _evaluate_features(options: Namespace, config: Config, settings: EvaluationSettings) -> Iterator[list[Evaluation]]:
    device, pattern = resolve_device(options.device), config.data.path_pattern
    pairs = filter(None, (options.features, options.compare_features))
    yield [
        evaluate_feature_files(
            query, gallery, settings, device, pattern, options.root, keep_rankings=bool(options.html)
        )
        for query, gallery in pairs
    ]


def _get_compared_names(options: Namespace) -> tuple[str, str]:
    """Return the paths of the two checkpoints or query files, without the directories that they share."""
    paths = (
        (options.features[0], options.compare_features[0]) if options.features else (options.weights, options.compare)
    )
    first, second = (Path(path).absolute() for path in paths)
    depth = count_common_directories([first, second])
    return "/".join(first.parts[depth:][-3:]), "/".join(second.parts[depth:][-3:])


def _serialize_results(results: _Results, embedders: Sequence[Embedder]) -> dict[str, Any]:
    evaluations = results.evaluations
    sections: dict[str, list[Any]] = {
        "results": [evaluation.as_dict(query_rows=slice(None)) for evaluation in evaluations],
        "tpr_at_fpr": results.pair_rates,
        "notes": [evaluation.notes for evaluation in evaluations],
        "queries": [evaluation.list_queries() for evaluation in evaluations],
        "diagnostics": [diagnostics.as_dict() for diagnostics in results.diagnostics],
        "comparison": [comparison.as_dict() for comparison in results.comparisons],
        "sweep": [sweep.as_list() for sweep in results.sweeps],
    }
    names = [evaluation.splits.name for evaluation in evaluations]
    content: dict[str, Any] = {key: dict(zip(names, items, strict=True)) for key, items in sections.items() if items}
    content["model"] = {}
    for key, embedder in zip(("model", "compared_model"), embedders, strict=False):
        model = embedder.model
        content[key] = {**model.get_metadata(), "fingerprint": model.fingerprint, "precision": str(embedder.dtype)}
    return content | {"settings": asdict(evaluations[0].settings), "tlreid_ext": __version__}
