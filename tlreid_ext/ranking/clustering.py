"""Grouping unlabeled images into identities. docs/adaptation.md describes the method."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array
from torch import Tensor

from ..data.records import Record
from ..errors import UserError
from ..utils.device import Device
from .bar_plus import AdaptedFeatures, Links, adapt_features, compute_link_weights, get_list_length
from .camera_alignment import project_onto_span
from .inputs import Array
from .jaccard_graph import convert_to_scipy, encode_neighborhoods, map_distances, read_cameras, read_features
from .knn.encoding import truncate_encodings
from .knn.local_search import update_neighbors
from .knn.neighbors import MAX_EXACT_POINTS
from .knn.scan import split_into_blocks
from .knn.settings import SearchSettings
from .knn.spaces import FeatureSpace
from .knn.sparse import CSRMatrix
from .labels import encode_column
from .linkage import Labels, create_membership, merge_clusters
from .smoothing import BLOCK_ROWS, normalize_in_place

UNASSIGNED = -1
MAX_PEOPLE_IN_FRAME = 2000
_SEGMENTS_PER_TRACK = 4  # a longer track is averaged into this many parts, so that it does not fill the neighbor lists
_TRACK_THRESHOLD, _PAIR_THRESHOLD = 0.6, 0.35
_MAX_K1 = 36
_MAX_ENCODING_LENGTH = 64
_MAX_FLOOR = 0.35  # among few people the end of a list is the same person, and says nothing about chance
JACCARD_THRESHOLD, _MIN_JACCARD_SIMILARITY = 0.18, 0.1


@dataclass
class Clusters:
    """The identities of N images."""

    labels: Labels  # (N,), numbered from 0 in the order of their first images, or UNASSIGNED
    typicalities: NDArray[np.float32]  # (N,), the share of an image's links that stay inside its cluster

    @property
    def count(self) -> int:
        return int(self.labels.max(initial=UNASSIGNED)) + 1

    @property
    def unassigned_count(self) -> int:
        return int((self.labels == UNASSIGNED).sum())

    def compute_confidences(self) -> NDArray[np.float64]:
        """Return the mean typicality of each cluster."""
        return np.bincount(self.labels + 1, self.typicalities)[1:] / np.bincount(self.labels + 1)[1:]

    @classmethod
    def from_records(
        cls,
        features: Array,
        records: Sequence[Record],
        device: Device = None,
        neighbor_search: str = "exact",
        jaccard_threshold: float = JACCARD_THRESHOLD,
    ) -> Self:
        """Cluster with whichever cameras, tracks and frames `records` have. A higher threshold merges less."""
        # Blank labels are not accepted, and a track that is literally named -1 is MOT's mark for none.
        cameras = [f"camera {record.camera}" for record in records]
        tracks = [record.track or "-1" for record in records]
        frames = [-1 if record.frame is None else record.frame for record in records]
        return cls(*_find_clusters(features, cameras, tracks, frames, device, None, neighbor_search, jaccard_threshold))


def cluster_features(
    features: Array,
    camera_ids: Array = None,
    track_ids: Array = None,
    frame_indices: Array = None,
    *,
    device: Device = None,
    memory_mb: float | None = None,
    neighbor_search: str = "exact",
) -> Labels:
    """Group images by person. The neighborhood sizes and the thresholds follow from the data.

    Args:
        features: Shape (N, D). They are L2-normalized first.
        camera_ids: Shape (N,), as numbers or text.
        track_ids: Shape (N,), numbered within each camera; -1 means no track. A track is never split.
        frame_indices: Shape (N,); -1 means unknown. Two tracks in one frame of a camera are never joined.
        device: As in `rerank`.
        memory_mb: As in `rerank`.
        neighbor_search: As in `rerank`.

    Returns:
        The cluster of each image, shape (N,), numbered from 0. An image that matches no other is -1.

    Raises:
        UserError: If a shape is invalid, a feature is not finite, a label is blank, or a frame has over 2,000 people.

    Example:
        >>> import numpy as np, tlreid_ext
        >>> rng = np.random.default_rng(0)
        >>> features = rng.normal(size=(20, 64))[np.arange(200) % 20] + rng.normal(0, 0.3, (200, 64))
        >>> tlreid_ext.cluster_features(features)[18:22].tolist()
        [18, 19, 0, 1]
    """
    return _find_clusters(features, camera_ids, track_ids, frame_indices, device, memory_mb, neighbor_search)[0]


def _find_clusters(
    features: Array,
    camera_ids: Array,
    track_ids: Array,
    frame_indices: Array,
    device: Device,
    memory_mb: float | None,
    neighbor_search: str,
    jaccard_threshold: float = JACCARD_THRESHOLD,
) -> tuple[Labels, NDArray[np.float32]]:
    """Return the fields of `Clusters`."""
    features = read_features(features, device)
    search = SearchSettings.from_options(features.device, memory_mb, neighbor_search)
    cameras, (image_count, width) = read_cameras(camera_ids, features), features.shape
    camera_codes = np.zeros(image_count, np.int64) if cameras is None else cameras.cpu().numpy()
    tracks = _number_within_cameras("track_ids", track_ids, camera_codes)
    frames = _number_within_cameras("frame_indices", frame_indices, camera_codes)
    segments = _split_tracks(tracks)
    first_images = np.unique(segments, return_index=True)[1]
    if len(first_images) < image_count:
        features = _average_rows(features, segments)
    else:
        segments = first_images = np.arange(image_count)
    cameras = None if cameras is None else cameras[torch.from_numpy(first_images).to(cameras.device)]
    adapted = adapt_features(project_onto_span(features), cameras, search, width)
    del features

    # A node of the graph is a whole track where tracks are the rule, and otherwise a segment.
    if (track_count := int(tracks.max()) + 1) <= image_count / 2:
        nodes, initial_labels = tracks, np.arange(track_count)
        similarity = _link_by_excess(_average_rows(adapted.features, tracks[first_images]), search)
        threshold, max_size = _TRACK_THRESHOLD, get_list_length(track_count)
    else:
        nodes, initial_labels = segments, tracks[first_images]
        similarity, threshold, max_size = _link_images(adapted, search, jaccard_threshold)
    del adapted
    node_labels = merge_clusters(similarity, _find_conflicts(nodes, frames), initial_labels, threshold, max_size)
    return _renumber_clusters(node_labels[nodes]), _compute_typicalities(similarity, node_labels)[nodes]


def _number_within_cameras(name: str, values: Array, camera_codes: Labels) -> Labels:
    """Return a code from 0 for each pair of a camera and a value. Each -1, or all without `values`, gets its own."""
    rows = np.arange(len(camera_codes))
    if values is None:
        return rows
    codes = encode_column(name, values, len(rows))
    is_unknown = np.isin(np.asarray(values.cpu() if isinstance(values, Tensor) else values).astype(str), ("-1", "-1.0"))
    return np.unique(np.where(is_unknown, -1 - rows[::-1], codes * len(rows) + camera_codes), return_inverse=True)[1]


def _split_tracks(tracks: Labels) -> Labels:
    """Return a code from 0 for each run of consecutive images that is averaged."""
    order, lengths = np.argsort(tracks, kind="stable"), np.bincount(tracks)
    positions = np.empty_like(tracks)
    positions[order] = np.arange(len(tracks)) - (lengths.cumsum() - lengths)[tracks[order]]
    parts = positions * _SEGMENTS_PER_TRACK // lengths[tracks]
    return np.unique(tracks * _SEGMENTS_PER_TRACK + parts, return_inverse=True)[1]


def _average_rows(features: Tensor, groups: Labels) -> Tensor:
    sums = features.new_zeros(int(groups.max()) + 1, features.shape[1])
    return normalize_in_place(sums.index_add_(0, torch.from_numpy(groups).to(features.device), features))


def _link_images(
    adapted: AdaptedFeatures, search: SearchSettings, jaccard_threshold: float
) -> tuple[csr_array, float, int]:
    """Return the similarity graph, with the threshold and the `max_size` for `merge_clusters`.

    Jaccard similarity depends on ranks alone, so it suits groups of any tightness, but it needs groups to exist.
    """
    # Large groups are underestimated, the more so in a large set, where look-alikes break up the lists.
    group_size = adapted.images_per_person + min(len(adapted.features) / 3000, 4)
    k1 = min(max(round(2.5 * group_size - 7), 4), _MAX_K1)
    has_large_groups = adapted.neighbors.similarity[:, -1].median() > _MAX_FLOOR  # they are longer than the lists
    if len(adapted.features) < 2 or (adapted.strength < 0.5 and not has_large_groups):
        return _link_by_excess(adapted.features, search), _PAIR_THRESHOLD, k1
    space = FeatureSpace([adapted.features])
    neighbors = update_neighbors(space, k1, adapted.neighbors, search)
    encodings = encode_neighborhoods(space, [neighbors], k1, round(0.3 * k1), search)
    if search.is_approximate and space.size > MAX_EXACT_POINTS:
        # Missed neighbors lengthen the encodings, and the time of the distances grows with the square of that length.
        blocks = split_into_blocks(space.size, BLOCK_ROWS)
        encodings = CSRMatrix.stack(
            search.map_blocks(lambda rows: truncate_encodings(encodings[rows], _MAX_ENCODING_LENGTH), blocks)
        )
    match_similarity = 0.9 * float(adapted.neighbors.similarity[:, 1:4].median().clamp(min=0.1))

    def convert_to_links(rows: slice, block: CSRMatrix) -> CSRMatrix:
        block = block.select_entries(block.values < 1 - _MIN_JACCARD_SIMILARITY)
        # The lists of a small group overflow into other groups, which ranks cannot show but similarities do.
        gates = (space.compute_pairs(block, rows.start) / match_similarity).clamp_(0, 1).square_()
        block.values = (1 - block.values) * gates
        return block

    upper = csr_array(convert_to_scipy(map_distances(convert_to_links, encodings, search, upper_triangle=True)))
    return upper.maximum(upper.T), jaccard_threshold, k1


def _link_by_excess(features: Tensor, search: SearchSettings) -> csr_array:
    """Return the graph of how far each neighbor's similarity exceeds chance, from 0 to 1."""
    links = Links.find(features, None, search)
    index, floors = links.neighbors.index.clamp(min=0), links.floors.clamp(max=_MAX_FLOOR)
    excess = compute_link_weights(links.neighbors.similarity, floors[:, None], floors[index]).sqrt_()
    offsets = np.arange(len(index) + 1) * index.shape[1]
    graph = csr_array((excess.flatten().cpu().numpy(), index.flatten().cpu().numpy(), offsets), (len(index),) * 2)
    return graph.maximum(graph.T)


def _find_conflicts(nodes: Labels, frames: Labels) -> csr_array:
    """Return the matrix that is nonzero for nodes that appear in one frame."""
    appearances = csr_array(create_membership(frames).T @ create_membership(nodes))
    if (person_count := np.diff(appearances.indptr).max()) > MAX_PEOPLE_IN_FRAME:
        raise UserError(
            f"one frame has {person_count:,} people, over the limit of {MAX_PEOPLE_IN_FRAME:,}; "
            "correct the frame indices, or leave them out"
        )
    return csr_array(appearances.T @ appearances)


def _renumber_clusters(labels: Labels) -> Labels:
    _, first_images, inverse, sizes = np.unique(labels, return_index=True, return_inverse=True, return_counts=True)
    numbers, order = np.full(len(sizes), UNASSIGNED), first_images.argsort()
    order = order[sizes[order] > 1]
    numbers[order] = np.arange(len(order))
    return numbers[inverse]


def _compute_typicalities(similarity: csr_array, labels: Labels) -> NDArray[np.float32]:
    rows = np.repeat(np.arange(len(labels)), np.diff(similarity.indptr))
    inside = np.bincount(rows, similarity.data * (labels[rows] == labels[similarity.indices]), len(labels))
    return (inside / np.bincount(rows, similarity.data, len(labels)).clip(1e-9)).astype(np.float32)
