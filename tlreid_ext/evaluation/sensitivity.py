"""How the scores of an evaluation depend on k1, k2 and lambda."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..ranking.metrics import Scorer
from ..ranking.sweep import SHARED_SEARCH_METHODS, SweepGrid, sweep_reranking
from .scoring import Evaluation
from .summary import format_text_table

SWEEP_NOTE = (
    "Settings chosen on the test split inflate its score; choose them on held-out identities (data.validation)."
)


class SweepPoint(NamedTuple):
    method: str
    k1: int
    k2: int
    jaccard_weight: float
    mAP: float
    rank1: float
    mINP: float


@dataclass(frozen=True)
class Sweep:
    """The scores of each method at each setting of `grid`, averaged over the data set's splits."""

    name: str
    grid: SweepGrid
    points: list[SweepPoint]

    def find_best_points(self) -> list[SweepPoint]:
        """Return the point with the highest mAP of each method."""
        methods = dict.fromkeys(point.method for point in self.points)
        return [max((p for p in self.points if p.method == method), key=lambda p: p.mAP) for method in methods]

    def format_heading(self) -> str:
        return "mAP / Rank-1 for each k1, k2 and lambda (test.jaccard_weight); * marks a method's best mAP"

    def format_rows(self) -> list[list[str]]:
        """Return a header row, and a row for each method, k1 and k2 that has a cell for each lambda."""
        best_points = self.find_best_points()
        rows: dict[tuple[str, int, int], list[str]] = {}
        for point in self.points:
            row = rows.setdefault(point[:3], [point.method, str(point.k1), str(point.k2)])
            row.append("* " * (point in best_points) + f"{100 * point.mAP:.1f} / {100 * point.rank1:.1f}")
        return [["method", "k1", "k2", *(f"lambda {weight:g}" for weight in self.grid.jaccard_weight)], *rows.values()]

    def format_table(self) -> str:
        return "\n".join([f"{self.name}: {self.format_heading()}", format_text_table(self.format_rows()), SWEEP_NOTE])

    def as_list(self) -> list[dict[str, Any]]:
        return [point._asdict() for point in self.points]


def run_sweep(evaluation: Evaluation, grid: SweepGrid) -> Sweep:
    """Sweep the requested method. That is k-reciprocal for "none", and those that share one search for "all"."""
    requested = evaluation.settings.rerank
    methods = [method for method in evaluation.scores if method in SHARED_SEARCH_METHODS]
    if requested != "all":
        methods = ["k-reciprocal" if requested == "none" else requested]
    points = []
    for method in methods:
        runs = []
        for split in evaluation.all_splits:
            create_scorer = partial(Scorer, split.ground_truth, **split.settings.get_scorer_options())
            runs.append(sweep_reranking(method, grid, create_scorer, split.get_rerank_arguments()))
        for setting in grid.list_settings():
            metrics = np.mean([(run[setting].mAP, run[setting].cmc[0], run[setting].mINP) for run in runs], axis=0)
            points.append(SweepPoint(method, *setting, *metrics.tolist()))
    return Sweep(evaluation.splits.name, grid, points)
