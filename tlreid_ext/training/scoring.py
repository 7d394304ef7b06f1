"""Evaluation with the options and the log format of torchreid's engines."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..data.records import Splits
from ..embedding.embedder import Embedder
from ..evaluation.scoring import Evaluation, evaluate_model
from ..evaluation.settings import EvaluationSettings, resolve_method_name
from ..utils.distributed import get_rank
from ..utils.files import PathLike, write_json
from ..utils.log import logger
from ..utils.outputs import REPORT_PAGE, SCORES, check_output


def apply_test_options(
    settings: EvaluationSettings,
    rerank: bool | str | None = None,
    ranks: Sequence[int] | None = None,
    use_metric_cuhk03: bool | None = None,
    dist_metric: str = "euclidean",  # features are always normalized, and then both metrics rank alike
    normalize_feature: bool = True,
    visrank: bool = False,
    visrank_topk: int = 10,
) -> EvaluationSettings:
    """Return `settings` with those of torchreid's test options that are given."""
    overrides: dict[str, Any] = {
        "rerank": None if rerank is None else resolve_method_name(rerank),
        "ranks": tuple(ranks) if ranks else None,
        "cuhk03": use_metric_cuhk03,
    }
    return replace(settings, **{name: value for name, value in overrides.items() if value is not None})


def check_score_outputs(save_dir: Path, visrank: bool) -> None:
    """Raise `UserError` if `score_targets` would have to overwrite a file of another kind."""
    check_output(save_dir / "scores.json", SCORES)
    if visrank:
        check_output(save_dir / "visrank.html", REPORT_PAGE)


def score_targets(
    embedder: Embedder, targets: Sequence[Splits], settings: EvaluationSettings, save_dir: PathLike, visrank_topk: int
) -> list[Evaluation]:
    """Log the scores, write scores.json if `save_dir` is given, and write visrank.html unless `visrank_topk` is 0."""
    if save_dir:
        check_score_outputs(Path(save_dir), bool(visrank_topk))
    logger.info(embedder.format_settings())
    evaluations = [evaluate_model(embedder, target, settings) for target in targets]
    for evaluation in evaluations:
        logger.info(evaluation.format_table())
        logger.info(_format_torchreid_results(evaluation))
    if save_dir and get_rank() == 0:
        content = {
            "results": {evaluation.splits.name: evaluation.as_dict(slice(None)) for evaluation in evaluations},
            "notes": {evaluation.splits.name: evaluation.notes for evaluation in evaluations},
        }
        write_json(Path(save_dir) / "scores.json", content)
    if visrank_topk and get_rank() == 0:
        from ..report.evaluation import write_report

        write_report(Path(save_dir) / "visrank.html", evaluations, [embedder.model], visrank_topk)
    return evaluations


def _format_torchreid_results(evaluation: Evaluation) -> str:
    """Return the lines that torchreid's tools/parse_test_res.py reads, for the requested method; for "all", plain."""
    method = evaluation.settings.rerank if evaluation.settings.rerank in evaluation.scores else "none"
    scores = evaluation.scores[method]
    ranks = (f"Rank-{rank:<3}: {scores.cmc[rank - 1]:.1%}" for rank in evaluation.settings.ranks)
    return "\n".join([f"** Results (re-ranking: {method}) **", f"mAP: {scores.mAP:.1%}", *ranks])
