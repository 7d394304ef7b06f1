"""k-reciprocal re-ranking (Zhong et al., CVPR 2017), the core of every method. Equation numbers are TL-TransNet's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from .knn.encoding import DistanceScale, average_encodings, encode_sets, expand_sets, find_reciprocal_neighbors
from .knn.jaccard import InvertedIndex, blend_distances
from .knn.memory import get_max_sparse_entries
from .knn.neighbors import find_neighbors
from .knn.queries import FARTHEST, NeighborQuery, Neighbors
from .knn.scan import split_into_blocks
from .knn.settings import SearchSettings
from .knn.spaces import Space
from .knn.sparse import CSRMatrix
from .result import Ranking

K1, K2, JACCARD_WEIGHT = 20, 6, 0.7  # Zhong et al.'s defaults


@dataclass
class Graph:
    """The k-reciprocal encodings of the N points of `space`, and the intermediate results that others reuse."""

    space: Space
    scale: DistanceScale
    neighbors: list[Neighbors]  # among all points, or within the same camera and within the others
    unaveraged_encodings: CSRMatrix
    k2_nearest: CSRMatrix  # the points whose unaveraged encodings each point averages
    max_sparse_entries: int

    @cached_property
    def encodings(self) -> CSRMatrix:
        return self.compute_encodings(slice(None))

    def compute_encodings(self, points: slice) -> CSRMatrix:
        nearest = self.k2_nearest[points]
        return average_encodings(self.unaveraged_encodings, nearest, self.space.size, self.max_sparse_entries)


def get_list_sizes(k1: int, k2: int, has_cameras: bool) -> dict[str, tuple[int, int]]:
    """Return k1 and k2 for each kind of neighbor list.

    CA-Jaccard ranks an image's own camera separately, with k1 / 4 and k2 / 3. The defaults give its published k1 of 5
    and 20, and k2 of 2 and 4.
    """
    if not has_cameras:
        return {"all": (k1, k2)}
    same_camera_k2 = math.ceil(k2 / 3)
    return {"same camera": (max(1, round(k1 / 4)), same_camera_k2), "other cameras": (k1, k2 - same_camera_k2)}


def find_reciprocal_sets(
    neighbors: Sequence[Neighbors], k1: int, max_entries: int, *, half_k: bool = False
) -> CSRMatrix:
    """Return the k-reciprocal or the k/2-reciprocal sets, from the lists that `get_list_sizes` describes."""
    sizes = [round(size / 2) if half_k else size for size, _ in get_list_sizes(k1, 1, len(neighbors) > 1).values()]
    nearest = (result.index[:, : size + 1] for result, size in zip(neighbors, sizes, strict=True))
    return CSRMatrix.from_padded(torch.cat([find_reciprocal_neighbors(x, 8 * max_entries) for x in nearest], 1))


def select_k2_nearest(neighbors: Sequence[Neighbors], k2: int) -> CSRMatrix:
    """Return the points whose encodings each point averages, from the same lists."""
    sizes = [list_k2 for _, list_k2 in get_list_sizes(1, k2, len(neighbors) > 1).values()]
    nearest = [result.index[:, :size] for result, size in zip(neighbors, sizes, strict=True)]
    return CSRMatrix.from_padded(torch.cat(nearest, dim=1))


def build_graph(
    space: Space,
    k1: int,
    k2: int,
    search: SearchSettings,
    cameras: Tensor | None = None,
    *,
    expand: bool = True,
    temperature: float | None = None,
    previous: Sequence[Neighbors] = (),
) -> Graph:
    """Compute Zhong et al.'s encodings or, with `cameras` (N,), those of CA-Jaccard (Chen et al., CVPR 2024).

    A `temperature` scales the distances in place of each point's farthest point, which is then not searched for.
    `previous` is passed to `find_neighbors`.
    """
    sizes = get_list_sizes(k1, k2, cameras is not None)
    # Eq. 13: the nearest neighbors, starting with the point itself.
    queries = [NeighborQuery(max(list_k1 + 1, list_k2), among) for among, (list_k1, list_k2) in sizes.items()]
    all_queries = [*queries, FARTHEST] if temperature is None else queries
    neighbors = find_neighbors(space, all_queries, cameras, search=search, previous=previous)
    scale = neighbors.pop().similarity[:, 0] if temperature is None else temperature
    max_entries = get_max_sparse_entries(search.max_entries, space.device)
    # Eq. 14 and 16: the k-reciprocal sets, expanded by the k/2-reciprocal sets of their members.
    sets = find_reciprocal_sets(neighbors, k1, max_entries)
    half_k_sets = find_reciprocal_sets(neighbors, k1, max_entries, half_k=True) if expand else None

    def encode_block(points: slice) -> CSRMatrix:
        block = sets[points] if half_k_sets is None else expand_sets(sets[points], half_k_sets, max_entries)
        return encode_sets(block, points, space, neighbors, scale)

    # Each set becomes a vector of Gaussian weights, which is later averaged over the point's k2 nearest neighbors.
    block_size = max_entries // sum(2 * query.k for query in queries)
    blocks = search.ranks.get_shard(split_into_blocks(space.size, block_size))
    unaveraged = CSRMatrix.stack([sets[:0], *search.map_blocks(encode_block, blocks)]).concatenate_ranks(search.ranks)
    return Graph(space, scale, neighbors, unaveraged, select_k2_nearest(neighbors, k2), max_entries)


def create_blended_ranking(
    graph: Graph,
    original: Space,
    query_count: int,
    jaccard_weight: float,
    search: SearchSettings,
) -> Ranking:
    """Return eq. 17 for the Jaccard distance in `graph` and the distance in `original`. Queries come first in both.

    That distance is scaled as torchreid's is or, if `graph` has a temperature, is the squared Euclidean distance.
    """
    max_entries = search.max_entries
    queries, gallery = slice(0, query_count), slice(query_count, original.size)
    # Only the points in some query's encoding can add to a Jaccard similarity.
    is_needed = torch.zeros(original.size, dtype=torch.bool, device=original.device)
    is_needed[graph.unaveraged_encodings.select_rows(graph.k2_nearest[queries].columns.unique()).columns] = True
    inverted_index = InvertedIndex(graph.unaveraged_encodings, graph.k2_nearest[gallery], is_needed, max_entries)
    compare_with_gallery, compare_with_queries = original.bind_columns(gallery), original.bind_columns(queries)

    def compute_block(rows: slice) -> Tensor:
        similarity = compare_with_gallery(rows)
        if not isinstance(graph.scale, Tensor):
            distances = similarity.mul_(-2).add_(2).clamp_(min=0)
        elif graph.space is original and not search.is_approximate:
            distances = original.convert_to_distance(similarity, graph.scale[rows, None])
        else:
            min_similarity = torch.minimum(similarity.amin(1), compare_with_queries(rows).amin(1))
            distances = original.convert_to_distance(similarity, min_similarity[:, None])
        return blend_distances(distances, graph.compute_encodings(rows), inverted_index, jaccard_weight, max_entries)

    shape = query_count, original.size - query_count
    return Ranking(shape, compute_block, original.device, max_entries * shape[1] // original.size, search.ranks)
