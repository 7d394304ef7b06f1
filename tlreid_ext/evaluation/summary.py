"""Scores as JSON values and as tables, averaged over the splits of a data set."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..ranking.metrics import Scores


def summarize_scores(
    scores: Sequence[Scores], swapped_scores: Sequence[Scores], split_indices: Sequence[int], ranks: tuple[int, ...]
) -> dict[str, Any]:
    """Return `Scores.as_dict` of one run or, for several, the means with the keys "std" and "splits".

    Args:
        scores: The scores of each run.
        swapped_scores: Those of the stress test, or none.
        split_indices: The split of each run. Runs of one split, as from either camera of VIPeR, are averaged first.
        ranks: The CMC ranks to report.
    """
    runs: list[dict[str, Any]] = [run.as_dict(ranks) for run in scores]
    for run, swapped in zip(runs, swapped_scores, strict=False):
        run |= {"swapped_mAP": swapped.mAP, "swapped_mAP_drop": run["mAP"] - swapped.mAP}
    if len(runs) == 1:
        return runs[0]
    metrics = [name for name, value in runs[0].items() if isinstance(value, float)]
    splits = [
        _average_values([run for run, index in zip(runs, split_indices, strict=True) if index == split], metrics)
        for split in dict.fromkeys(split_indices)
    ]
    deviations = {name: float(np.std([split[name] for split in splits], ddof=1)) for name in metrics}
    return runs[0] | _average_values(runs, [*metrics, "cmc"]) | {"std": deviations, "splits": splits}


def _average_values(runs: Sequence[Mapping[str, Any]], names: Sequence[str]) -> dict[str, Any]:
    return {name: np.mean([run[name] for run in runs], axis=0).tolist() for name in names}


def list_query_scores(scores: Scores, rows: slice | np.ndarray) -> dict[str, list[Any]]:
    """Return the AP and the rank of the first true match of the queries `rows`, with None for skipped ones."""
    return {
        "ap": [None if np.isnan(ap) else ap for ap in scores.ap[rows].tolist()],
        "first_match": [rank or None for rank in scores.first_match[rows].tolist()],
    }


def format_score_rows(results: Mapping[str, Mapping[str, Any]], ranks: Sequence[int]) -> list[list[str]]:
    """Return a header row, and a row in percent for each method's result of `summarize_scores`."""
    headings = {"mAP": "mAP", **{f"rank{rank}": f"Rank-{rank}" for rank in ranks}, "mINP": "mINP"}
    headings["skipped_queries"] = "skipped"
    if any("swapped_mAP" in result for result in results.values()):
        headings |= {"swapped_mAP": "swapped", "swapped_mAP_drop": "drop"}

    def format_cell(result: Mapping[str, Any], name: str) -> str:
        if name == "skipped_queries":
            return f"{result[name]:,}"
        return f"{100 * result[name]:.1f}" + (f" ± {100 * result['std'][name]:.1f}" if "std" in result else "")

    rows = [[method, *(format_cell(result, name) for name in headings)] for method, result in results.items()]
    return [["method", *headings.values()], *rows]


def format_text_table(rows: Sequence[Sequence[str]]) -> str:
    """Return `rows` as lines, with the first column aligned left and the others right."""
    first_width, *widths = (max(map(len, column)) + 2 for column in zip(*rows, strict=True))
    return "\n".join(
        first.ljust(max(first_width, 14))
        + "".join(cell.rjust(max(width, 9)) for cell, width in zip(cells, widths, strict=True))
        for first, *cells in rows
    )
