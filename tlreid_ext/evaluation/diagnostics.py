"""Where a model fails, by its plain distances: for each pair of cameras, for pairs of images, and in the labels."""

from collections import defaultdict
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..ranking.ground_truth import GroundTruth
from ..ranking.metrics import Scorer
from .label_errors import LabelErrors, find_label_errors
from .scoring import Evaluation

MAX_CAMERAS = 200
_MAX_DISTANCE = 4.0  # the squared Euclidean distance of opposite unit vectors
_BIN_COUNT = 1 << 16
_HISTOGRAM_BINS = 64
_FALSE_MATCH_RATES = (1e-3, 1e-2, 1e-1)  # the threshold is at the first that there are enough pairs to measure
_MIN_FALSE_MATCHES = 10


@dataclass(frozen=True)
class CameraPairScore:
    """The scores of one camera's queries in a gallery of another camera's images."""

    query_camera: str
    gallery_camera: str
    mAP: float
    rank1: float
    queries: int  # those that have a true match in that gallery


@dataclass(frozen=True)
class PairDistances:
    """Counts of the true and the false query-gallery pairs in `_BIN_COUNT` equal bins of the distance."""

    true_counts: np.ndarray
    false_counts: np.ndarray

    @property
    def threshold(self) -> float:
        """The largest distance that accepts at most 0.1% of the false pairs or, with few pairs, 1% or 10%."""
        cumulative = self.false_counts.cumsum()
        measurable = (rate for rate in _FALSE_MATCH_RATES if rate * cumulative[-1] >= _MIN_FALSE_MATCHES)
        max_false_matches = next(measurable, _FALSE_MATCH_RATES[-1]) * cumulative[-1]
        return float(np.searchsorted(cumulative, max_false_matches, "right")) * _MAX_DISTANCE / _BIN_COUNT

    def get_rates_at(self, distance: float) -> tuple[float, float]:
        """Return the fractions of the true and of the false pairs that are nearer than `distance`."""
        end = max(0, round(distance * _BIN_COUNT / _MAX_DISTANCE))
        true_rate, false_rate = (float(c[:end].sum() / c.sum()) for c in (self.true_counts, self.false_counts))
        return true_rate, false_rate

    def compute_histogram(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the edges (B + 1,) of coarse bins that span the distances, and the true and false counts (B,)."""
        first, last = np.flatnonzero(self.true_counts + self.false_counts)[[0, -1]]
        bin_count = int(np.clip(2 * self.true_counts.sum() ** 0.5, 12, _HISTOGRAM_BINS))
        starts = np.arange(first, last + 1, step := (last - first) // bin_count + 1)
        edges = np.append(starts, starts[-1] + step) * _MAX_DISTANCE / _BIN_COUNT
        return edges, np.add.reduceat(self.true_counts, starts), np.add.reduceat(self.false_counts, starts)

    def as_dict(self) -> dict[str, Any]:
        histogram = zip(("bin_edges", "true_pairs", "false_pairs"), self.compute_histogram(), strict=True)
        true_rate, false_rate = self.get_rates_at(self.threshold)
        summary = {"threshold": self.threshold, "true_match_rate": true_rate, "false_match_rate": false_rate}
        return summary | {name: values.tolist() for name, values in histogram}


@dataclass(frozen=True)
class Diagnostics:
    camera_pairs: list[CameraPairScore]  # empty without camera ids, or with over `MAX_CAMERAS`
    distances: PairDistances | None  # None if there is no false pair
    label_errors: LabelErrors

    def as_dict(self) -> dict[str, Any]:
        return {
            "camera_pairs": [*map(asdict, self.camera_pairs)],
            "distances": self.distances and self.distances.as_dict(),
            "label_errors": self.label_errors.as_dict(),
        }


class _CameraScorer:
    """Scores the queries against the gallery images `columns`, which are those of one camera."""

    def __init__(self, evaluation: Evaluation, labels: dict[str, Any], columns: list[int]) -> None:
        self._queries, self._camera = evaluation.splits.query, evaluation.splits.gallery[columns[0]].camera
        labels = {
            name: [values[column] for column in columns] if name.startswith("gallery") else values
            for name, values in labels.items()
        }
        truth = GroundTruth((len(self._queries), len(columns)), evaluation.device, **labels)
        self._scorer = Scorer(truth, ap_rule=evaluation.settings.ap_rule)
        self._columns = torch.tensor(columns, device=evaluation.device)
        self.has_true_matches = len(truth.find_true_matches(slice(None))[0]) > 0

    def add_block(self, rows: slice, distances: Tensor) -> None:
        self._scorer.add_block(rows, distances.index_select(1, self._columns))

    def compute_pair_scores(self) -> list[CameraPairScore]:
        scores, rows_by_camera = self._scorer.compute_scores(), defaultdict(list)
        for row in np.flatnonzero(scores.first_match):
            rows_by_camera[self._queries[row].camera].append(row)
        return [
            CameraPairScore(
                camera, self._camera, float(scores.ap[r].mean()), float((scores.first_match[r] == 1).mean()), len(r)
            )
            for camera, r in rows_by_camera.items()
        ]


def _create_camera_scorers(evaluation: Evaluation) -> list[_CameraScorer]:
    columns_by_camera, labels = defaultdict(list), evaluation.get_labels()
    for column, record in enumerate(evaluation.splits.gallery):
        columns_by_camera[record.camera].append(column)
    if not evaluation.splits.has_cameras or len(columns_by_camera) > MAX_CAMERAS:
        return []
    scorers = (_CameraScorer(evaluation, labels, columns) for columns in columns_by_camera.values())
    return [scorer for scorer in scorers if scorer.has_true_matches]


def _count_pairs(evaluation: Evaluation, rows: slice, distances: Tensor) -> Tensor:
    """Return the bin counts (2, `_BIN_COUNT`) of the true and the false pairs of a block, overwriting `distances`."""
    bins = distances.mul_(_BIN_COUNT / _MAX_DISTANCE).int().clamp_(max=_BIN_COUNT - 1)
    true_counts = bins[evaluation.ground_truth.find_true_matches(rows)].bincount(minlength=_BIN_COUNT)
    counts = bins.masked_fill_(evaluation.get_ignored_mask(rows), _BIN_COUNT).flatten().bincount(minlength=_BIN_COUNT)
    return torch.stack([true_counts, counts[:_BIN_COUNT] - true_counts])


def compute_diagnostics(evaluation: Evaluation) -> Diagnostics:
    """Return the diagnostics of the features before re-ranking, under the protocol of `evaluation`."""
    camera_scorers = _create_camera_scorers(evaluation)
    counts = torch.zeros(2, _BIN_COUNT, dtype=torch.int64, device=evaluation.device)
    for rows, distances in evaluation.create_ranking("none").blocks():
        for scorer in camera_scorers:
            scorer.add_block(rows, distances)
        counts += _count_pairs(evaluation, rows, distances)
    camera_pairs = [pair for scorer in camera_scorers for pair in scorer.compute_pair_scores()]
    return Diagnostics(
        sorted(camera_pairs, key=lambda pair: (pair.query_camera, pair.gallery_camera)),
        PairDistances(*counts.cpu().numpy()) if counts[1].any() else None,
        find_label_errors(evaluation.splits.test, evaluation.embedded.features, evaluation.device),
    )
