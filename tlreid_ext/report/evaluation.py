"""The HTML page of an evaluation."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from ..embedding.trained_model import TrainedModel
from ..evaluation.comparison import Comparison
from ..evaluation.diagnostics import Diagnostics, compute_diagnostics
from ..evaluation.scoring import Evaluation
from ..evaluation.sensitivity import Sweep
from ..utils.outputs import REPORT_PAGE
from .activations import build_activation_section, has_feature_maps
from .blocks import Notes, Page, Section, Table, format_method
from .comparison import build_comparison_section, build_sweep_section
from .diagnostics import build_diagnostic_section, build_label_sections
from .image_grid import sample_evenly
from .masks import build_mask_section
from .page import write_page
from .paths import strip_directories, strip_directories_in_text
from .plots import Axis, Chart
from .provenance import Provenance
from .queries import MAX_LIST_LENGTH, build_query_sections, find_worst_rows
from .records import RecordPresenter

# For the whole page. A tile takes about 2 kB, which keeps the page of Market-1501 under 6 MB.
_MAX_QUERY_TILES, _MAX_LABEL_TILES = 1550, 360
_CMC_LENGTH = 20
_ACTIVATION_MAPS = 6  # of the worst queries, and again of a sample


def write_report(
    path: Path,
    results: Sequence[Evaluation],
    models: Sequence[TrainedModel] = (),
    top_k: int = 10,
    title: str = "Re-identification report",
    *,
    provenance: Provenance | None = None,
    diagnostics: Sequence[Diagnostics] | None = None,
    comparisons: Sequence[Comparison] = (),
    sweeps: Sequence[Sweep] = (),
) -> None:
    """Write the page of one evaluation for each data set.

    Args:
        path: The HTML file.
        results: The evaluations.
        models: The evaluated model, then any other whose activation maps are shown. Empty for feature files.
        top_k: The length of the rank lists, of which up to `MAX_LIST_LENGTH` entries are shown.
        title: The page's heading.
        provenance: The command, the checkpoints and any settings beyond those of `results` and `models`.
        diagnostics: Those of each result, if they are already computed.
        comparisons: The comparison of each result with a second checkpoint, or none.
        sweeps: The sweep of k1, k2 and lambda for each result, or none.
    """
    top_k, sections = min(top_k, MAX_LIST_LENGTH), []
    for index, result in enumerate(results):
        name = strip_directories(result.splits.name)
        for section in _build_sections(
            result,
            diagnostics[index] if diagnostics else compute_diagnostics(result),
            comparisons[index] if comparisons else None,
            sweeps[index] if sweeps else None,
            models=models,
            top_k=top_k,
            result_count=len(results),
        ):
            section.group = name if len(results) > 1 else ""
            section.figures = {f"{name}-{suffix}": draw for suffix, draw in section.figures.items()}
            sections.append(section)
    provenance = provenance or Provenance()
    settings = {
        name: value for name, value in asdict(results[0].settings).items() if value != "" and value is not False
    }
    facts = provenance.list_facts(models, settings)
    page = Page(title, " ".join(map(_format_summary, results)), facts, provenance.format_command(), sections)
    write_page(path, REPORT_PAGE, page)


def _format_summary(result: Evaluation) -> str:
    scores = {method: 100 * values["mAP"] for method, values in result.as_dict().items()}
    best = max(scores, key=scores.__getitem__)
    summary = f"{strip_directories(result.splits.name)}: {result.format_heading()}. mAP is {scores['none']:.1f}"
    if best != "none":
        return f"{summary}, and {scores[best]:.1f} with {best}."
    return summary + (", and re-ranking does not raise it." if len(scores) > 1 else ".")


def _build_sections(
    result: Evaluation,
    diagnostics: Diagnostics,
    comparison: Comparison | None,
    sweep: Sweep | None,
    *,
    models: Sequence[TrainedModel],
    top_k: int,
    result_count: int,
) -> Iterator[Section]:
    presenter = RecordPresenter(result)
    yield _build_score_section(result)
    yield from build_diagnostic_section(diagnostics, models[0].calibration if models else None)
    if comparison:
        yield build_comparison_section(comparison, presenter, top_k)
    if sweep:
        yield build_sweep_section(sweep)
    yield from build_query_sections(result, presenter, top_k, _MAX_QUERY_TILES // result_count)
    yield from build_label_sections(result, diagnostics, presenter, _MAX_LABEL_TILES // result_count)
    if result.masks:
        yield build_mask_section(result.masks, list(dict.fromkeys(r.path for r in result.splits.test)), presenter)
    if result.has_images and (models := [model for model in models if has_feature_maps(model)]):
        rows = find_worst_rows(result)
        worst, others = rows[:_ACTIVATION_MAPS], sample_evenly(sorted(rows[_ACTIVATION_MAPS:]), _ACTIVATION_MAPS)
        groups = {"worst queries": worst, "other queries": others}
        paths = {title: [result.splits.query[row].path for row in rows] for title, rows in groups.items() if rows}
        yield build_activation_section(models, paths, presenter)


def _build_score_section(result: Evaluation) -> Section:
    scores, (header, *rows) = result.as_dict(), result.format_rows()
    table = Table("mAP, CMC and mINP (%)", header, [[format_method(method), *cells] for method, *cells in rows])
    if len(rows) > 1:
        best = max(values["mAP"] for values in scores.values())
        table.row_tags = {row: "best" for row, values in enumerate(scores.values()) if values["mAP"] == best}
        for column, name in enumerate(header):
            if name.startswith(("mAP", "Rank", "mINP", "swapped")):
                values = [float(row[column].split()[0]) for row in rows]  # a cell may be "mean ± deviation"
                table.bold_cells |= {(row, column) for row, value in enumerate(values) if value == max(values)}
    lines = {
        format_method(method): (range(1, _CMC_LENGTH + 1), [100 * value for value in values["cmc"][:_CMC_LENGTH]])
        for method, values in scores.items()
    }
    y_axis = Axis.from_range("queries matched (%)", min(y[0] for _, y in lines.values()), 100)
    chart = Chart("CMC curve", Axis("rank", [1, 5, 10, 15, _CMC_LENGTH]), y_axis, lines)
    paths = [record.path for record in result.splits.train + result.splits.test]
    notes = [strip_directories_in_text(note, paths) for note in result.notes]
    if result.other_splits:
        notes.append("The scores and the curve are means over the splits. The other sections show the first split.")
    text = "Plain is the ranking by feature distance, without re-ranking. The best row is that with the highest mAP."
    return Section("Scores", text * (len(rows) > 1), [table, chart, Notes(notes)], figures={"cmc": chart.draw_image})
