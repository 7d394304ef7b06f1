"""The HTML page of a search."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from ..embedding.trained_model import TrainedModel
from ..gallery.result import Match, SearchResult
from ..utils.outputs import SEARCH_PAGE
from .blocks import (
    Card,
    CardList,
    Legend,
    Notes,
    Page,
    Section,
    Strip,
    Tile,
    format_count,
    format_method,
    list_label_facts,
)
from .page import write_page
from .paths import PathFormatter, find_data_directories, get_name
from .provenance import Provenance
from .rank_lists import draw_rank_lists

_MAX_TILES = 2500
_MAX_MATCHES = 100


def write_search_page(
    path: Path,
    queries: Sequence[Path],
    results: Mapping[str, Sequence[SearchResult]],
    *,
    gallery: Path | None = None,
    gallery_size: int | None = None,
    model: TrainedModel | None = None,
    query_cameras: Sequence[str | None] = (),
    provenance: Provenance | None = None,
) -> None:
    """Write the page of a search.

    Args:
        path: The HTML file.
        queries: The query images.
        results: One result per query for each re-ranking method, including "none".
        gallery: The gallery's directory, whose name is shown.
        gallery_size: Its image count.
        model: The gallery's model.
        query_cameras: The camera of each query, if known.
        provenance: The command, and any further settings.
    """
    matches = [match for lists in results.values() for result in lists for match in result.nearest]
    files = {match.path for match in matches if match.path}
    # If every match is in one directory, its name may be the only thing that tells them from other gallery images.
    formatter = PathFormatter(find_data_directories(files), names_root=len({file.parent for file in files}) == 1)
    query_formatter = PathFormatter(find_data_directories(queries))
    final_results = list(results.values())[-1]
    list_length = max((len(result.nearest) for result in final_results), default=0)
    query_count = min(len(queries), _MAX_TILES // (len(results) * min(list_length, _MAX_MATCHES) + 1))

    def build_card(index: int) -> Card:
        name, nearest = query_formatter.format_path(queries[index]), final_results[index].nearest
        facts = list_label_facts(None, query_cameras[index] if query_cameras else None)
        strips = [_build_strip(method, lists[index], formatter) for method, lists in results.items()]
        sort_values = {"distance of the first match": nearest[0].distance if nearest else float("inf")}
        identity = final_results[index].identity
        text = f"identified as {identity}" if identity else ""
        return Card(name, text, Tile(queries[index], name, "query", facts=facts), strips, sort_values)

    text = "Each match has its rank and its distance. A smaller distance is a likelier match."
    if query_count < len(queries):
        text += f" These are the first {query_count:,} of {len(queries):,} queries; --json has them all."
    if list_length > _MAX_MATCHES:
        text += f" Each list shows the first {_MAX_MATCHES} of {list_length:,} matches; --json has them all."
    has_decisions = any(match.same_person is not None for match in matches)
    legend = [Legend({"✓": "the same person: within the threshold", "✗": "beyond the threshold"})] * has_decisions
    notes = Notes(list(dict.fromkeys(result.note for result in final_results if result.note)))
    cards = CardList([*map(build_card, range(query_count))], 20, dict.fromkeys(results, True))
    figures = {"matches": partial(draw_rank_lists, cards.cards, results)} if cards.cards else {}

    summary = format_count(len(queries), "query", "queries")
    summary += "" if gallery_size is None else f" in a gallery of {format_count(gallery_size, 'image')}"
    if has_decisions:
        summary += f"; {sum(result.no_match for result in final_results):,} without a match"
    provenance = provenance or Provenance()
    facts = [("Gallery", get_name(gallery))] if gallery else []
    facts += provenance.list_facts([model] if model else [], {"rerank": list(results)[-1], "top_k": list_length})
    section = Section("Matches", text, [notes, *legend, cards], figures=figures)
    page = Page("Search results", summary + ".", facts, provenance.format_command(), [section], shows_directories=True)
    write_page(path, SEARCH_PAGE, page)


def _build_strip(method: str, result: SearchResult, formatter: PathFormatter) -> Strip:
    def build_tile(rank: int, match: Match) -> Tile:
        return Tile(
            None if match.changed else match.path,  # the file no longer shows who was matched
            formatter.format_path(match.path) if match.path else "",
            f"#{rank}",
            f"{match.distance:.3f}",
            list_label_facts(match.identity, match.camera),
            match.same_person,
            "changed since indexing" if match.changed else "" if match.path else "added without a file",
        )

    tiles = [build_tile(rank, match) for rank, match in enumerate(result.nearest[:_MAX_MATCHES], 1)]
    return Strip(tiles, format_method(method), "no match" * result.no_match, method)
