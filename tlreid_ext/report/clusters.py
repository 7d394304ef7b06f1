"""The HTML page of a clustering, on which the least reliable assignments come first."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..data.records import Record
from ..utils.outputs import CLUSTER_PAGE
from .blocks import Card, CardList, Page, Section, Strip, Table, Tile, format_count, list_label_facts
from .image_grid import sample_evenly
from .page import write_page
from .paths import PathFormatter, find_data_directories
from .provenance import Provenance

_GENERATOR = "tlreid cluster"

_MAX_CLUSTER_TILES, _MAX_UNASSIGNED_TILES = 2000, 200
_MIN_TILES_PER_CLUSTER, _MAX_TILES_PER_CLUSTER = 6, 31


def write_cluster_page(
    path: Path,
    records: Sequence[Record],
    labels: NDArray[np.integer],
    confidences: NDArray[np.floating],
    typicalities: NDArray[np.floating],
    root: Path,
    provenance: Provenance | None = None,
) -> None:
    """Write the page of a clustering.

    Args:
        path: The HTML file.
        records: The N images. The `identity` of each is the name of its cluster.
        labels: The index of each image's cluster, or -1 if it is unassigned, shape (N,).
        confidences: The confidence of each cluster, from 0 to 1, shape (C,).
        typicalities: How well each image fits its cluster, shape (N,). Higher is more typical.
        root: The directory or the CSV list of the images. Paths are shown relative to it.
        provenance: The command, the checkpoint and the settings.
    """
    formatter = PathFormatter(find_data_directories((record.path for record in records), root))

    def build_tile(row: int, heading: str = "") -> Tile:
        record, value = records[row], f"{typicalities[row]:.2f}" if labels[row] >= 0 else ""
        facts = list_label_facts(None, record.camera)
        return Tile(record.path, formatter.format_path(record.path), heading, value, facts)

    sizes = np.bincount(labels + 1, minlength=len(confidences) + 1)
    unassigned, *members = np.split(np.lexsort((typicalities, labels)), sizes.cumsum()[:-1])
    order = [cluster for cluster in np.argsort(confidences, kind="stable") if len(members[cluster])]
    tile_count = int(np.clip(_MAX_CLUSTER_TILES // max(1, len(order)), _MIN_TILES_PER_CLUSTER, _MAX_TILES_PER_CLUSTER))
    cards: list[Card] = []
    table_rows, shown_count = [], 0
    for cluster in order:
        rows, confidence = members[cluster], float(confidences[cluster])
        name, camera_count = records[rows[0]].identity, len({records[row].camera for row in rows} - {""})
        table_rows.append([name, f"{confidence:.2f}", f"{len(rows):,}", f"{camera_count:,}"])
        tile_rows = rows[:-1][: tile_count - 1]
        if shown_count + len(tile_rows) < _MAX_CLUSTER_TILES and len(cards) == len(table_rows) - 1:
            shown_count += len(tile_rows) + 1
            text = f"confidence {confidence:.2f}, {format_count(len(rows), 'image')}"
            text += f", {format_count(camera_count, 'camera')}" * bool(camera_count)
            omitted_count = len(rows) - len(tile_rows) - 1
            strip = Strip([*map(build_tile, tile_rows)], "least typical first", _format_omitted(omitted_count))
            sort_values = {"confidence": confidence, "image count": len(rows), "camera count": camera_count}
            cards.append(Card(name, text, build_tile(rows[-1], "typical"), [strip] * (len(rows) > 1), sort_values))

    assigned_count, sections = len(records) - len(unassigned), []
    if cards:
        text = (
            "The lowest confidence comes first. Each cluster shows its most typical image beside its least typical "
            "ones, which are the likeliest to be another person. The number under an image is its typicality."
        )
        if shown_count < assigned_count:
            text += " The page shows " + f"{len(cards):,} of {len(order):,} clusters and " * (len(cards) < len(order))
            text += f"{shown_count:,} of {assigned_count:,} assigned images; the CSV list has them all."
        table = Table("All clusters", ["cluster", "confidence", "images", "cameras"], table_rows, is_collapsed=True)
        sections.append(Section("Clusters", text, [table] * (len(cards) < len(order)) + [CardList(cards, 50)]))
    if len(unassigned):
        tiles = [*map(build_tile, sample_evenly(sorted(unassigned), _MAX_UNASSIGNED_TILES))]
        text = f"No cluster was found for {format_count(len(unassigned), 'image')}."
        if len(tiles) < len(unassigned):
            text += f" The page shows an even sample of {len(tiles):,}."
        sections.append(Section("Unassigned images", text, [Strip(tiles)]))
    summary = (
        f"{format_count(len(records), 'image')}: {assigned_count:,} in {format_count(len(order), 'cluster')}, "
        f"and {len(unassigned):,} unassigned."
    )
    provenance = provenance or Provenance()
    page = Page(
        "Identity clusters", summary, provenance.list_facts(), provenance.format_command(), sections, _GENERATOR
    )
    page.shows_directories = True
    write_page(path, CLUSTER_PAGE, page)


def _format_omitted(image_count: int) -> str:
    return f"{format_count(image_count, 'more typical image')} not shown" if image_count else ""
