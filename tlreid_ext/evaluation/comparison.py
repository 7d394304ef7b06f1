"""The paired comparison of two models on the same queries."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..data.records import Record
from ..errors import UserError
from .bootstrap import compute_paired_difference
from .scoring import Evaluation
from .summary import format_text_table


@dataclass(frozen=True)
class Difference:
    """One metric of the first model minus that of the second, with its 95% interval if there are two identities."""

    first: float
    second: float
    interval: tuple[float, float] | None
    better_count: int  # of the queries on which the first model is better
    worse_count: int

    def as_dict(self) -> dict[str, Any]:
        return {
            "first": self.first,
            "second": self.second,
            "difference": self.first - self.second,
            "interval": self.interval,
            "better_queries": self.better_count,
            "worse_queries": self.worse_count,
        }


@dataclass(frozen=True)
class Comparison:
    """The differences between two evaluations of one data set."""

    names: tuple[str, str]
    first: Evaluation
    second: Evaluation
    query_order: np.ndarray  # the row in `second` of each query of `first`
    differences: dict[str, dict[str, Difference]]  # by method, then by "mAP" or "rank1"

    def format_heading(self) -> str:
        return "A is {} and B is {}; the 95% interval of A - B resamples identities".format(*self.names)

    def format_rows(self) -> list[list[str]]:
        """Return a header row, and a row in percent for each method and metric."""
        rows = [["method", "metric", "A", "B", "A - B", "interval", "A better", "B better"]]
        for method, differences in self.differences.items():
            for metric, value in differences.items():
                scores = f"{100 * value.first:.1f}", f"{100 * value.second:.1f}"
                interval = "[{:+.1f}, {:+.1f}]".format(*np.multiply(100, value.interval)) if value.interval else "-"
                counts = f"{value.better_count:,}", f"{value.worse_count:,}"
                difference = f"{100 * (value.first - value.second):+.1f}"
                rows.append([method, metric.replace("rank", "Rank-"), *scores, difference, interval, *counts])
        return rows

    def format_table(self) -> str:
        notes = [f"B: {note}" for note in self.second.notes if note not in self.first.notes]
        return "\n".join(
            [f"{self.first.splits.name}: {self.format_heading()}", format_text_table(self.format_rows()), *notes]
        )

    def as_dict(self) -> dict[str, Any]:
        """Return the differences, and the results of the second model with its queries in the order of the first's."""
        return {
            "first": self.names[0],
            "second": self.names[1],
            "differences": {
                method: {metric: value.as_dict() for metric, value in differences.items()}
                for method, differences in self.differences.items()
            },
            "second_results": self.second.as_dict(query_rows=self.query_order),
            "second_notes": self.second.notes,
        }


def compare_evaluations(first: Evaluation, second: Evaluation, names: tuple[str, str]) -> Comparison:
    """Compare the methods that both evaluations have. Raise `UserError` unless they scored the same queries."""
    pairs = list(zip(first.all_splits, second.all_splits, strict=True))
    orders = [_match_queries(*pair, names) for pair in pairs]
    people = [person for split in first.all_splits for person in _identify_people(split)]

    def compare_values(method: str, metric: str) -> Difference:
        first_values = np.concatenate([_get_query_values(split, method, metric) for split, _ in pairs])
        second_values = np.concatenate(
            [_get_query_values(split, method, metric)[order] for (_, split), order in zip(pairs, orders, strict=True)]
        )
        is_scored = ~np.isnan(first_values)
        if (is_scored == np.isnan(second_values)).any():
            raise UserError(f"{names[0]} and {names[1]} have true matches for different queries; correct their labels")
        has_interval = len(set(np.asarray(people)[is_scored])) > 1
        return Difference(
            float(np.nanmean(first_values)),
            float(np.nanmean(second_values)),
            compute_paired_difference(first_values, second_values, people)[1:] if has_interval else None,
            int((first_values > second_values).sum()),
            int((first_values < second_values).sum()),
        )

    metrics = ["mAP"] if first.settings.cuhk03 else ["mAP", "rank1"]  # CUHK03's Rank-1 is not a mean of first matches
    methods = [method for method in first.scores if method in second.scores]
    differences = {method: {metric: compare_values(method, metric) for metric in metrics} for method in methods}
    return Comparison(names, first, second, orders[0], differences)


def _get_query_values(evaluation: Evaluation, method: str, metric: str) -> np.ndarray:
    scores = evaluation.scores[method]
    return scores.ap if metric == "mAP" else np.where(scores.first_match > 0, scores.first_match == 1, np.nan)


def _identify_people(evaluation: Evaluation) -> list[str]:
    """Return a name for each query's person. It is the person's first path, as each split numbers identities anew."""
    records = sorted(evaluation.splits.test, key=lambda record: str(record.path), reverse=True)
    first_paths = {record.identity: str(record.path) for record in records}
    return [first_paths[record.identity] for record in evaluation.splits.query]


def _match_queries(first: Evaluation, second: Evaluation, names: Sequence[str]) -> np.ndarray:
    """Return the row in `second` of each query of `first`. Frameworks list the same images in different orders."""
    key_functions: list[Callable[[Record], Hashable]]
    if first.has_paths and second.has_paths and first.settings.protocol in ("standard", "clothes-changing"):
        key_functions = [
            lambda record: (record.identity, record.camera, record.path.name),
            lambda record: record.path.parts[-2:],
            lambda record: record.path.name,
        ]
    else:
        key_functions = [
            lambda record: (record.identity, record.camera, record.track),
            lambda record: (record.identity, record.camera),
            lambda record: record.identity,
        ]
    first_size, second_size = len(first.splits.gallery), len(second.splits.gallery)
    if first_size != second_size:
        raise UserError(
            f"{names[0]} has {first_size:,} gallery entries and {names[1]} has {second_size:,}; a paired comparison "
            "needs the same gallery"
        )
    for get_key in key_functions:
        first_keys, second_keys = ([*map(get_key, side.splits.query)] for side in (first, second))
        rows = {key: row for row, key in enumerate(second_keys)}
        if first_keys == second_keys:
            return np.arange(len(first_keys))
        if len(rows) == len(second_keys) == len(first_keys) and rows.keys() == set(first_keys):
            return np.array([rows[key] for key in first_keys])
    raise UserError(
        f"{names[0]} and {names[1]} do not list the same queries; a paired comparison needs equal paths, or equal "
        "labels in the same order"
    )
