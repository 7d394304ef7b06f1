"""The rank lists of an evaluation: the worst queries, those that re-ranking changes most, and a sample."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, zip_longest

import numpy as np

from ..errors import format_truncated_list
from ..evaluation.scoring import Evaluation
from .blocks import Card, CardList, Fact, Legend, Section, Strip, Table, format_count, format_method
from .image_grid import sample_evenly
from .rank_lists import draw_rank_lists
from .records import RecordPresenter

MAX_LIST_LENGTH = 100
MATCH_LEGEND = Legend({"✓": "the query's identity", "✗": "another identity", "#1 0.312": "the rank and the distance"})
_TRUE_MATCH_TILES = 6
_LISTED_RANKS = 8
_MAX_QUERIES, _MIN_QUERIES = 50, 5
_FIGURE_QUERIES = 5
_MAX_UNSCORED_QUERIES = 3


@dataclass(frozen=True)
class RankList:
    """One query under one method. Images that the protocol ignores have no rank."""

    nearest: list[tuple[int, float]]  # gallery index and distance
    true_ranks: dict[int, int]  # the rank, from 1, by gallery index, in ascending order of rank
    ap: float

    def format_summary(self) -> str:
        if not self.true_ranks:
            return "no true match in the gallery"
        ranks = format_truncated_list(list(self.true_ranks.values()), _LISTED_RANKS)
        subject = "true match at rank" if len(self.true_ranks) == 1 else "true matches at ranks"
        return f"AP {100 * self.ap:.1f}, {subject} {ranks}"


def compute_rank_lists(evaluation: Evaluation, method: str, rows: Iterable[int], top_k: int) -> dict[int, RankList]:
    """Return the rank list of each of the queries `rows`, with ties ordered against the true match, as in scoring."""
    rows, rank_lists = sorted(set(rows)), {}
    matrix = evaluation.create_ranking(method).compute_rows(rows)
    gallery_ids = evaluation.ground_truth.gallery_ids
    for row, distances in zip(rows, matrix.cpu().numpy(), strict=True):
        is_true = (gallery_ids == evaluation.ground_truth.query_ids[row]).cpu().numpy()
        order = np.lexsort((is_true, distances))
        order = order[~evaluation.get_ignored_mask([row])[0].cpu().numpy()[order]]
        rank_lists[row] = RankList(
            [(index, float(distances[index])) for index in order[:top_k].tolist()],
            {int(order[position]): int(position) + 1 for position in np.flatnonzero(is_true[order])},
            float(evaluation.scores[method].ap[row]),
        )
    return rank_lists


def build_rank_strip(
    evaluation: Evaluation, presenter: RecordPresenter, rank_list: RankList, title: str, method: str = ""
) -> Strip:
    gallery = evaluation.splits.gallery
    tiles = [
        presenter.build_tile(gallery[index], f"#{rank}", f"{distance:.3f}", index in rank_list.true_ranks)
        for rank, (index, distance) in enumerate(rank_list.nearest, 1)
    ]
    return Strip(tiles, title, rank_list.format_summary(), method)


def find_worst_rows(evaluation: Evaluation) -> list[int]:
    """Return all queries in ascending order of their mean AP over the methods, and those without a score last."""
    return np.argsort(np.mean([scores.ap for scores in evaluation.scores.values()], axis=0), kind="stable").tolist()


def find_largest(values: np.ndarray, count: int) -> list[int]:
    """Return the indices of up to `count` positive values, largest first."""
    return [row for row in np.argsort(-values, kind="stable")[:count].tolist() if values[row] > 0]


def _select_changed_rows(gains: Sequence[np.ndarray], count: int) -> list[int]:
    """Take the largest of `gains` (Q,) from each method in turn, so that every method is represented."""
    rows = chain.from_iterable(zip_longest(*(find_largest(gain, count) for gain in gains)))
    return [row for row in dict.fromkeys(rows) if row is not None][:count]


def _select_rows(evaluation: Evaluation, query_count: int, methods: Sequence[str]) -> dict[str, list[int]]:
    """Return about `query_count` queries, by the name of their section's figure."""
    plain = evaluation.scores["none"].ap
    gains = [evaluation.scores[method].ap - plain for method in methods if method != "none"]
    scored, unscored = (np.flatnonzero(mask).tolist() for mask in (~np.isnan(plain), np.isnan(plain)))
    count = max(1, query_count // 5)
    worst = find_worst_rows(evaluation)[: min(len(scored), count * (2 if gains else 4))]
    return {
        "worst-rank-lists": [row for row in worst if min(s.ap[row] for s in evaluation.scores.values()) < 1],
        "unscored-rank-lists": sample_evenly(unscored, min(count, _MAX_UNSCORED_QUERIES)),
        "gained-most": _select_changed_rows(gains, count),
        "lost-most": _select_changed_rows([-gain for gain in gains], count),
        "rank-lists": sample_evenly(scored, count),
    }


_SECTION_TEXTS = {
    "worst-rank-lists": (
        "Worst queries",
        "The lowest AP comes first, averaged over the methods. If the wrong matches look like the query and its true "
        "matches do not, suspect the label.",
    ),
    "unscored-rank-lists": (
        "Unscored queries",
        "Some of the queries that have no true match under the protocol, and so do not count in the scores.",
    ),
    "gained-most": ("Largest gains", "The queries whose AP re-ranking raises most, taken from each method in turn."),
    "lost-most": ("Largest losses", "The queries whose AP re-ranking lowers most, taken from each method in turn."),
    "rank-lists": ("Sample", "Evenly spaced queries, whatever their score, and a table of all queries."),
}


def build_query_sections(
    evaluation: Evaluation, presenter: RecordPresenter, top_k: int, max_tiles: int
) -> Iterator[Section]:
    """Yield the sections of rank lists, which have about `max_tiles` images in all, and every method."""
    scores = evaluation.scores
    by_score = sorted(scores.keys() - {"none"}, key=lambda method: (-scores[method].mAP, method))
    is_shown = {method: method in ("none", *by_score[:1]) for method in scores}
    tiles_per_query = 1 + len(scores) * top_k + _TRUE_MATCH_TILES
    query_count = min(_MAX_QUERIES, max(_MIN_QUERIES, max_tiles // tiles_per_query))
    rows_by_name = _select_rows(evaluation, query_count, by_score)
    all_rows = set(chain.from_iterable(rows_by_name.values()))
    rank_lists = {method: compute_rank_lists(evaluation, method, all_rows, top_k) for method in scores}

    def build_card(row: int, name: str) -> Card:
        card = _build_card(evaluation, presenter, row, {method: rank_lists[method][row] for method in scores})
        if name in ("gained-most", "lost-most"):
            gains = {method: scores[method].ap[row] - scores["none"].ap[row] for method in by_score}
            method = (max if name == "gained-most" else min)(gains, key=gains.__getitem__)
            card.text = f"{method} changes AP by {100 * gains[method]:+.1f}"
            card.featured_method = method
        return card

    for name, rows in rows_by_name.items():
        if not rows:
            continue
        cards = [build_card(row, name) for row in rows]
        section = Section(*_SECTION_TEXTS[name])
        section.blocks = [MATCH_LEGEND, CardList(cards, 3 if name == "worst-rank-lists" else 1, is_shown)]
        if name == "rank-lists":
            section.blocks.append(_build_query_table(evaluation, presenter))
        if evaluation.has_images:
            figure_methods = [method for method in scores if is_shown[method]]
            section.figures = {name: partial(draw_rank_lists, cards[:_FIGURE_QUERIES], figure_methods)}
        yield section


def _build_card(evaluation: Evaluation, presenter: RecordPresenter, row: int, lists: Mapping[str, RankList]) -> Card:
    query, gallery = evaluation.splits.query[row], evaluation.splits.gallery
    strips = [
        build_rank_strip(evaluation, presenter, rank_list, format_method(method), method)
        for method, rank_list in lists.items()
    ]
    sort_values = {}
    if true_matches := list(lists["none"].true_ranks):
        tiles = []
        for index in sample_evenly(true_matches, _TRUE_MATCH_TILES):
            ranks = [Fact(format_method(m), f"#{lists[m].true_ranks[index]}", m) for m in lists]
            tiles.append(presenter.build_tile(gallery[index], is_match=True, facts=ranks))
        count = f"{len(tiles)} of {len(true_matches):,}, from the nearest to the farthest"
        text = count if len(tiles) < len(true_matches) else format_count(len(tiles), "image")
        strips.append(Strip(tiles, "true matches", text))
        sort_values = {f"AP of {format_method(method)}": rank_list.ap for method, rank_list in lists.items()}
    subject = presenter.build_tile(query, "query")
    return Card(subject.path, "", subject, strips, sort_values)


def _build_query_table(evaluation: Evaluation, presenter: RecordPresenter) -> Table:
    first_matches, rows = evaluation.scores["none"].first_match, []
    for row in find_worst_rows(evaluation):
        query = evaluation.splits.query[row]
        values = [str(first_matches[row]), *(f"{100 * s.ap[row]:.1f}" for s in evaluation.scores.values())]
        values = values if first_matches[row] else ["-"] * len(values)
        rows.append([presenter.format_path(query.path), query.identity, query.camera, *values])
    columns = ["plain rank of first match", *(f"{format_method(method)} AP" for method in evaluation.scores)]
    return Table("All queries, worst first", ["file", "identity", "camera", *columns], rows, 3, is_collapsed=True)
