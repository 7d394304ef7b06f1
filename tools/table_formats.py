"""Tables of scores over several seeds, as Markdown, CSV and LaTeX."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

CSV_HEADER = "table", "model", "method", "seeds", "rank1_mean", "rank1_std", "mAP_mean", "mAP_std"


@dataclass(frozen=True)
class ScoreRow:
    name: str
    scores: Mapping[str, Sequence[Sequence[float]]]  # for each method, the Rank-1 and the mAP of each seed, from 0 to 1
    remarks: Sequence[str]


@dataclass(frozen=True)
class ScoreTable:
    number: int
    title: str
    methods: Sequence[str]
    remark_headings: Sequence[str]
    rows: Sequence[ScoreRow]

    def list_cells(self) -> list[list[str]]:
        """Return the header and the rows as text."""
        rows = [
            [row.name, *(_format_scores(row.scores.get(method, ())) for method in self.methods), *row.remarks]
            for row in self.rows
        ]
        return [["model", *self.methods, *self.remark_headings], *rows]


def _summarize_seeds(scores: Sequence[Sequence[float]]) -> list[tuple[float, float | None]]:
    """Return the mean and the sample standard deviation of each metric, in percent. One seed has no deviation."""
    return [(values.mean(), values.std(ddof=1) if len(values) > 1 else None) for values in 100 * np.array(scores).T]


def _format_scores(scores: Sequence[Sequence[float]]) -> str:
    parts = (f"{mean:.1f}" + ("" if std is None else f" ± {std:.1f}") for mean, std in _summarize_seeds(scores))
    return " / ".join(parts) or "-"


def format_markdown(caption: str, tables: Sequence[ScoreTable]) -> str:
    lines = [caption]
    for table in tables:
        header, *rows = (f"| {' | '.join(cells)} |" for cells in table.list_cells())
        lines += [f"\nTable {table.number}: {table.title}\n", header, "|---" * (header.count("|") - 1) + "|", *rows]
    return "\n".join(lines) + "\n"


def format_csv(tables: Sequence[ScoreTable]) -> str:
    writer = csv.writer(buffer := io.StringIO(), lineterminator="\n")
    writer.writerow(CSV_HEADER)
    for table in tables:
        for row in table.rows:
            for method, scores in row.scores.items():
                values = (
                    "" if value is None else f"{value:.2f}" for pair in _summarize_seeds(scores) for value in pair
                )
                writer.writerow([table.number, row.name, method, len(scores), *values])
    return buffer.getvalue()


def _escape_latex(text: str) -> str:
    special = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
    return re.sub(r"[\\~^±&%$#_{}]", lambda match: special.get(match[0], "\\" + match[0]), text)


def format_latex(caption: str, tables: Sequence[ScoreTable]) -> str:
    """Return a float for each table. It requires the packages booktabs and graphicx."""
    lines = ["% Written by tlreid_ext's reproduce.py. It requires booktabs and graphicx."]
    for table in tables:
        header, *rows = (" & ".join(map(_escape_latex, cells)) + r" \\" for cells in table.list_cells())
        columns = "l" + "c" * (len(table.methods) + len(table.remark_headings))
        lines += [
            r"\begin{table*}",
            rf"\caption{{{_escape_latex(f'{table.title.capitalize()}. {caption}')}}}",
            rf"\resizebox{{\linewidth}}{{!}}{{\begin{{tabular}}{{{columns}}}",
            *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
            r"\end{tabular}}",
            r"\end{table*}",
        ]
    return "\n".join(lines) + "\n"
