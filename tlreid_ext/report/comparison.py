"""The sections on a second model, and on a sweep of the re-ranking settings."""

from collections.abc import Sequence

from ..evaluation.comparison import Comparison
from ..evaluation.sensitivity import SWEEP_NOTE, Sweep
from .blocks import Block, Card, CardList, Notes, Section, Table, format_method
from .paths import get_name, strip_directories_in_text
from .queries import MATCH_LEGEND, build_rank_strip, compute_rank_lists, find_largest
from .records import RecordPresenter

_QUERIES_PER_MODEL = 4


def build_comparison_section(comparison: Comparison, presenter: RecordPresenter, top_k: int) -> Section:
    header, *rows = comparison.format_rows()
    rows = [[format_method(method), *cells] for method, *cells in rows]
    blocks: list[Block] = [Table("Paired differences (%)", header, rows, text_column_count=2)]
    first, second = comparison.first, comparison.second
    paths = [record.path for record in second.splits.train + second.splits.test]
    blocks.append(Notes([f"B: {strip_directories_in_text(n, paths)}" for n in second.notes if n not in first.notes]))
    gains = first.scores["none"].ap - second.scores["none"].ap[comparison.query_order]
    if query_rows := find_largest(gains, _QUERIES_PER_MODEL) + find_largest(-gains, _QUERIES_PER_MODEL):
        query_rows.sort(key=lambda row: -abs(gains[row]))
        blocks += [MATCH_LEGEND, CardList(_build_cards(comparison, presenter, query_rows, top_k), 1)]
    text = (
        "A is {}, which the rest of this page describes, and B is {}. ".format(*map(get_name, comparison.names))
        + "The 95% interval of the difference resamples identities. If it contains 0, the difference may be chance."
        + " The lists show the queries on which the two differ most." * bool(query_rows)
    )
    return Section("Comparison", text, blocks)


def _build_cards(comparison: Comparison, presenter: RecordPresenter, rows: Sequence[int], top_k: int) -> list[Card]:
    first, second, second_presenter = comparison.first, comparison.second, RecordPresenter(comparison.second)
    second_rows = comparison.query_order[rows].tolist()
    first_lists = compute_rank_lists(first, "none", rows, top_k)
    second_lists = compute_rank_lists(second, "none", second_rows, top_k)
    cards = []
    for row, second_row in zip(rows, second_rows, strict=True):
        strips = [
            build_rank_strip(first, presenter, first_lists[row], "A, plain"),
            build_rank_strip(second, second_presenter, second_lists[second_row], "B, plain"),
        ]
        gain = 100 * (first_lists[row].ap - second_lists[second_row].ap)
        subject = presenter.build_tile(first.splits.query[row], "query")
        text = f"{'A' if gain > 0 else 'B'} is better by {abs(gain):.1f} AP"
        cards.append(Card(subject.path, text, subject, strips, {"AP of A minus AP of B": gain}))
    return cards


def build_sweep_section(sweep: Sweep) -> Section:
    """Return a shaded table of mAP for each method, with a row for each k1 and k2 and a column for each lambda."""
    tables: list[Block] = []
    weights = list(sweep.grid.jaccard_weight)
    for best in sweep.find_best_points():
        points = [point for point in sweep.points if point.method == best.method]
        settings = list(dict.fromkeys((point.k1, point.k2) for point in points))
        rows, shades = [[str(k1), str(k2), *"-" * len(weights)] for k1, k2 in settings], {}
        spread = max(best.mAP - min(point.mAP for point in points), 0.02)
        cells = {p: (settings.index((p.k1, p.k2)), 2 + weights.index(p.jaccard_weight)) for p in points}
        for point, (row, column) in cells.items():
            rows[row][column], shades[row, column] = f"{100 * point.mAP:.1f}", (best.mAP - point.mAP) / spread
        title = f"{best.method}: {100 * best.mAP:.1f} at k1 {best.k1}, k2 {best.k2}, lambda {best.jaccard_weight:g}"
        header = ["k1", "k2", *(f"λ {weight:g}" for weight in weights)]
        tables.append(Table(title, header, rows, bold_cells={cells[best]}, cell_shades=shades))
    text = (
        f"mAP for each k1, k2 and λ (test.jaccard_weight). The best is bold, and stronger color is worse. {SWEEP_NOTE}"
    )
    return Section("Sweep", text, tables)
