"""The sections on camera pairs, pair distances and likely label errors."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from ..evaluation.diagnostics import CameraPairScore, Diagnostics, PairDistances
from ..evaluation.label_errors import SimilarIdentities, SuspectImage
from ..evaluation.scoring import Evaluation
from ..ranking.calibration import Calibration
from .blocks import Block, Card, CardList, Notes, Section, Strip, Table, format_count, get_natural_key
from .image_grid import sample_evenly
from .plots import Axis, Chart
from .records import RecordPresenter

_MAX_MATRIX_CAMERAS = 16
_TILES_PER_CARD = 9
_IDENTITY_TILES = 4


def build_diagnostic_section(diagnostics: Diagnostics, calibration: Calibration | None) -> Iterator[Section]:
    """Yield the section on cameras and distances, if there is either."""
    blocks: list[Block] = []
    notes = []
    if pairs := diagnostics.camera_pairs:
        blocks.append(_build_camera_table(pairs))
        worst = min(pairs, key=lambda pair: pair.mAP)
        notes.append(
            f"Each camera pair is scored with a gallery of one camera. The hardest is from {worst.query_camera} to "
            f"{worst.gallery_camera}: {100 * worst.mAP:.1f} mAP over {format_count(worst.queries, 'query', 'queries')}."
        )
    if distances := diagnostics.distances:
        thresholds = {"threshold": distances.threshold}
        thresholds |= {"calibrated threshold": calibration.get_threshold()} if calibration else {}
        blocks.append(_build_distance_chart(distances, thresholds))
        for name, threshold in thresholds.items():
            true_rate, false_rate = distances.get_rates_at(threshold)
            notes.append(
                f"The {name} of {threshold:.3f} accepts {true_rate:.1%} of {distances.true_counts.sum():,} true pairs "
                f"and {false_rate:.2%} of {distances.false_counts.sum():,} false pairs."
            )
    if blocks:
        title = "Cameras and distances" if pairs else "Distances"
        yield Section(title, "These describe the features before re-ranking.", [*blocks, Notes(notes)])


def _build_camera_table(pairs: Sequence[CameraPairScore]) -> Table:
    query_cameras = sorted({pair.query_camera for pair in pairs}, key=get_natural_key)
    gallery_cameras = sorted({pair.gallery_camera for pair in pairs}, key=get_natural_key)
    if len(gallery_cameras) > _MAX_MATRIX_CAMERAS:
        rows = [
            [p.query_camera, p.gallery_camera, f"{100 * p.mAP:.1f}", f"{100 * p.rank1:.1f}", f"{p.queries:,}"]
            for p in sorted(pairs, key=lambda pair: pair.mAP)
        ]
        header = ["query camera", "gallery camera", "mAP", "Rank-1", "queries"]
        return Table("mAP by camera pair, worst first", header, rows, 2, is_collapsed=True)
    rows, shades = [[camera, *"-" * len(gallery_cameras)] for camera in query_cameras], {}
    low, high = min(pair.mAP for pair in pairs), max(pair.mAP for pair in pairs)
    for pair in pairs:
        row, column = query_cameras.index(pair.query_camera), 1 + gallery_cameras.index(pair.gallery_camera)
        rows[row][column] = f"{100 * pair.mAP:.1f}"
        shades[row, column] = (high - pair.mAP) / max(high - low, 0.1)
    header = ["query camera", *(f"to {camera}" for camera in gallery_cameras)]
    return Table("mAP by camera pair; stronger color is worse", header, rows, cell_shades=shades)


def _build_distance_chart(distances: PairDistances, thresholds: dict[str, float]) -> Chart:
    edges, *histograms = distances.compute_histogram()
    lines = {
        label: (np.repeat(edges, 2).tolist(), [0, *np.repeat(100 * counts / counts.sum(), 2).tolist(), 0])
        for label, counts in zip(("true pairs", "false pairs"), histograms, strict=True)
    }
    limits = [*edges, *thresholds.values()]
    return Chart(
        "Distances of query-gallery pairs",
        Axis.from_range("distance", min(limits), max(limits)),
        Axis.from_range("% of the pairs of each kind", 0, max(max(y) for _, y in lines.values())),
        lines,
        is_filled=True,
        markers={f"{name} {value:.3f}": value for name, value in thresholds.items()},
    )


def build_label_sections(
    evaluation: Evaluation, diagnostics: Diagnostics, presenter: RecordPresenter, max_tiles: int
) -> Iterator[Section]:
    """Yield the sections on likely label errors, which have about `max_tiles` images in all."""
    images, identities = diagnostics.label_errors.images, diagnostics.label_errors.identities
    card_count = max(4, max_tiles // _TILES_PER_CARD)
    text = (
        "Images whose nearest neighbors agree on another identity, most likely first. The model may be the one that "
        "is wrong, so look before you relabel."
    )
    blocks: list[Block] = []
    if images:
        cards = [_build_suspect_card(suspect, presenter) for suspect in images[: card_count * 3 // 4]]
        rows = [
            [
                presenter.format_path(s.record.path),
                s.record.identity,
                s.suggested_identity,
                f"{s.votes} of {s.neighbor_count}",
                f"{s.score:.3f}",
            ]
            for s in images
        ]
        table = Table(
            "All suspect images", ["file", "labeled", "looks like", "neighbors", "score"], rows, 3, is_collapsed=True
        )
        blocks = [CardList(cards, is_compact=True), *[table] * (len(cards) < len(images))]
    yield Section("Likely label errors", text if images else "No image's neighbors agree on another identity.", blocks)
    if identities:
        cards = _build_identity_cards(evaluation, identities[: card_count // 4], presenter)
        rows = [[*pair.identities, f"{pair.distance:.3f}", f"{pair.ratio:.2f}"] for pair in identities]
        table = Table(
            "All similar identities", ["identity", "looks like", "mean distance", "ratio"], rows, 2, is_collapsed=True
        )
        text = (
            "Identities that may be one person. The ratio compares the mean distance between their images with that "
            "within one identity, so it is near 1 or below for one person."
        )
        blocks = [CardList(cards, 2, is_compact=True), *[table] * (len(cards) < len(identities))]
        yield Section("Similar identities", text, blocks)


def _build_suspect_card(suspect: SuspectImage, presenter: RecordPresenter) -> Card:
    votes = f"{suspect.votes} of its {suspect.neighbor_count} nearest images"
    strips = [
        Strip(
            [*map(presenter.build_tile, suspect.suggested_examples)], f"looks like {suspect.suggested_identity}", votes
        ),
        Strip(
            [*map(presenter.build_tile, suspect.labeled_examples)], f"labeled {suspect.record.identity}", "the nearest"
        ),
    ]
    subject = presenter.build_tile(suspect.record, "suspect")
    sort_values = {"score": suspect.score, "agreement": suspect.votes / suspect.neighbor_count}
    return Card(subject.path, f"score {suspect.score:.3f}", subject, strips, sort_values)


def _build_identity_cards(
    evaluation: Evaluation, pairs: Sequence[SimilarIdentities], presenter: RecordPresenter
) -> list[Card]:
    records_by_identity = defaultdict(list)
    for record in dict.fromkeys(evaluation.splits.test):
        records_by_identity[record.identity].append(record)

    def build_strip(identity: str) -> Strip:
        records = records_by_identity[identity]
        tiles = [*map(presenter.build_tile, sample_evenly(records, _IDENTITY_TILES))]
        return Strip(tiles, f"identity {identity}", format_count(len(records), "image"))

    return [
        Card(" and ".join(pair.identities), f"ratio {pair.ratio:.2f}", None, [*map(build_strip, pair.identities)])
        for pair in pairs
    ]
