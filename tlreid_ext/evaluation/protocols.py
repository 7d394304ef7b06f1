"""The evaluation protocols: which images are embedded, and which are pooled into one row of the ranking."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..data.benchmark_layouts import find_multi_query_images
from ..data.records import Record, Splits
from ..embedding.embedder import EmbeddingResult
from ..errors import UserError, format_truncated_list
from ..ranking.pooling import pool_features

PROTOCOLS = ("standard", "multi-query", "tracklet", "clothes-changing")
type _Group = list[Record]


@dataclass(frozen=True)
class ProtocolRows:
    """The rows that a protocol ranks, and the images behind them."""

    rows: Splits  # a record for each row; that of a pooled row is its middle image
    images: Splits  # a record for each image, in the order of the rows
    row_indices: np.ndarray | None = None  # the index in `rows.test` of each of `images.test`, if rows are pooled

    def pool_embeddings(self, embedded: EmbeddingResult) -> EmbeddingResult:
        """Return the features of `rows.test`, given those of `images.test`."""
        if self.row_indices is None:
            return embedded
        return replace(
            embedded,
            paths=[record.path for record in self.rows.test],
            features=pool_features(embedded.features, self.row_indices)[0],
            masked=None if embedded.masked is None else pool_features(embedded.masked, self.row_indices)[0],
        )

    def pool_duplicate_groups(self, groups: list[int]) -> list[int]:
        """Return a near-duplicate group for each row, given one for each image. Groups that share a row merge."""
        if self.row_indices is None:
            return groups
        return merge_groups(self.row_indices, groups)


def merge_groups(rows: Sequence[int] | np.ndarray, groups: Sequence[int]) -> list[int]:
    """Return a component id for each row, where `rows[i]` is in `groups[i]` and a shared group connects two rows."""
    from scipy.sparse import coo_array  # slow to import, and needed only without camera ids
    from scipy.sparse.csgraph import connected_components

    row_count = int(np.max(rows)) + 1
    node_count = row_count + max(groups) + 1
    edges = coo_array((np.ones(len(groups)), (rows, np.add(groups, row_count))), (node_count, node_count))
    return connected_components(edges, directed=False)[1][:row_count].tolist()


def apply_protocol(splits: Splits, protocol: str, *, search_directories: bool = True) -> ProtocolRows:
    """Return the rows of `protocol`, or raise `UserError` if `splits` lacks the labels that it needs.

    With `search_directories`, the multi-query protocol takes its images from a `gt_bbox` directory if there is one.
    """
    if protocol == "multi-query":
        return _pool_queries(splits, search_directories)
    if protocol == "tracklet":
        return _pool_tracks(splits)
    if protocol == "clothes-changing":
        splits = _select_clothes_changes(splits)
    return ProtocolRows(splits, splits)


def _group_records(records: Sequence[Record], get_key: Callable[[Record], Hashable]) -> dict[Hashable, _Group]:
    groups = defaultdict(list)
    for record in records:
        groups[get_key(record)].append(record)
    return groups


def _group_queries(splits: Splits, get_key: Callable[[Record], Hashable], *, complete: bool) -> list[_Group]:
    """Group the queries by key. With `complete`, each group also takes the gallery images that have its key."""
    groups = _group_records(splits.query, get_key)
    for record in splits.gallery if complete else ():
        if get_key(record) in groups:
            groups[get_key(record)].append(record)
    return list(groups.values())


def _create_pooled_rows(splits: Splits, query: list[_Group], gallery: list[_Group], note: str) -> ProtocolRows:
    def get_middle_image(group: _Group) -> Record:
        return sorted(group, key=lambda record: record.frame or 0)[len(group) // 2]

    splits = replace(splits, notes=[*splits.notes, note])
    rows = replace(splits, query=[*map(get_middle_image, query)], gallery=[*map(get_middle_image, gallery)])
    images = replace(
        splits, query=[r for group in query for r in group], gallery=[r for group in gallery for r in group]
    )
    sizes = [len(group) for group in query + gallery]
    return ProtocolRows(rows, images, np.repeat(np.arange(len(sizes)), sizes))


def _pool_queries(splits: Splits, search_directories: bool) -> ProtocolRows:
    # Sampled queries are single images. The others from their camera can join them, as they are never true matches.
    complete = splits.has_sampled_queries and splits.has_cameras
    groups = _group_queries(splits, lambda record: (record.identity, record.camera), complete=complete)
    extra_images: dict[Path, list[Path]] = find_multi_query_images(splits.query) if search_directories else {}
    groups = [
        [group[0]._replace(path=path) for path in extra_images.get(group[0].path, ())] or group for group in groups
    ]
    image_count = sum(map(len, groups))
    if image_count == len(groups):
        raise UserError(
            f"{splits.name} has one query image for each identity and camera, so the multi-query protocol has nothing "
            "to pool; give several, or for Market-1501 the images of gt_bbox"
        )
    key, source = "identity" + " and camera" * splits.has_cameras, " from gt_bbox" * bool(extra_images)
    note = f"Multi-query protocol: each query is the mean of the images of one {key} ({image_count:,} images{source})."
    return _create_pooled_rows(splits, groups, [[record] for record in splits.gallery], note)


def _pool_tracks(splits: Splits) -> ProtocolRows:
    _check_labels(splits.name, splits.test, "track", "tracklet")

    def get_key(record: Record) -> Hashable:
        return record.identity, record.camera, record.track

    # A sampled query is one frame of a track. As in MARS, that track is in the gallery too, where it is ignored.
    is_sampled = splits.has_sampled_queries
    query = _group_queries(splits, get_key, complete=is_sampled)
    gallery = list(_group_records(splits.gallery + splits.query * is_sampled, get_key).values())
    image_count = len({record.path for record in splits.test})
    note = f"Tracklet protocol: each query and gallery entry is the mean of one track ({image_count:,} images)."
    return _create_pooled_rows(splits, query, gallery, note)


def _select_clothes_changes(splits: Splits) -> Splits:
    identities = {record.identity for record in splits.query} & {record.identity for record in splits.gallery}
    _check_labels(splits.name, [r for r in splits.test if r.identity in identities], "clothes", "clothes-changing")
    # PRCC's camera B is the query set of another setting, and must not take part in re-ranking.
    query = [record for record in splits.query if splits.layout != "PRCC" or record.camera == "C"]
    note = "Clothes-changing protocol: images of a query's identity in the same clothes are left out."
    return replace(splits, query=query, notes=[*splits.notes, note])


def _check_labels(name: str, records: Sequence[Record], field: str, protocol: str) -> None:
    if unlabeled := [record.path.name for record in records if not getattr(record, field)]:
        examples = format_truncated_list(unlabeled, 2)
        raise UserError(
            f"the {protocol} protocol needs {field} labels, which {name} lacks for {examples}; "
            f"add a {field} column to a CSV list, {{{field}}} to --path-pattern, or a {field} array to a feature file"
        )
