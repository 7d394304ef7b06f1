"""Jaccard distances within one set of features, as unsupervised Re-ID defines them for clustering."""

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..errors import UserError
from ..utils.device import Device, resolve_device
from ..utils.log import logger
from .inputs import Array, check_settings, convert_to_matrix, stack_normalized
from .k_reciprocal import K1, K2, find_reciprocal_sets, get_list_sizes, select_k2_nearest
from .knn.encoding import FIXED_POINT_ONE, average_encodings, expand_sets, weight_sets
from .knn.memory import get_max_sparse_entries
from .knn.neighbors import find_neighbors
from .knn.queries import NeighborQuery, Neighbors
from .knn.scan import split_into_blocks
from .knn.settings import SearchSettings
from .knn.spaces import FeatureSpace
from .knn.sparse import CSRMatrix
from .knn.subspace import reduce_dimensions
from .labels import encode_column
from .result import check_dense

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix


def read_features(features: Array, device: Device) -> Tensor:
    """Return a new tensor of unit features (N, D) on `device`, which is by default as in `rerank`."""
    features = convert_to_matrix("features", features)
    return stack_normalized(
        resolve_device(features.device if device is None and features.is_cuda else device), features=features
    )


def read_cameras(camera_ids: Array, features: Tensor) -> Tensor | None:
    """Return codes (N,) from 0 on the device of `features`, or None if there are fewer than two cameras."""
    if camera_ids is None:
        return None
    codes = encode_column("camera_ids", camera_ids, len(features))
    return torch.from_numpy(codes).to(features.device) if codes.any() else None


def _search_and_encode(features: Tensor, cameras: Tensor | None, k1: int, k2: int, search: SearchSettings) -> CSRMatrix:
    """With `cameras`, the lists are those of CA-Jaccard."""
    space, sizes = FeatureSpace([features]), get_list_sizes(k1, min(k2, k1), cameras is not None)
    queries = [NeighborQuery(size + (among == "same camera"), among) for among, (size, _) in sizes.items()]
    return encode_neighborhoods(space, find_neighbors(space, queries, cameras, search=search), k1, k2, search)


def encode_neighborhoods(
    space: FeatureSpace, neighbors: Sequence[Neighbors], k1: int, k2: int, search: SearchSettings
) -> CSRMatrix:
    """Return the encodings of SpCL (Ge et al., NeurIPS 2020), from the lists that `get_list_sizes` describes.

    They differ from Zhong et al.'s in two ways. A list of `k1` includes the point itself, and the weights are the
    softmax of the negative squared distances, without scaling.
    """
    max_entries = get_max_sparse_entries(search.max_entries, space.device)
    sets = find_reciprocal_sets(neighbors, k1, max_entries)
    half_k_sets = find_reciprocal_sets(neighbors, k1, max_entries, half_k=True)

    def encode_block(points: slice) -> CSRMatrix:
        block = expand_sets(sets[points], half_k_sets, max_entries)
        return weight_sets(block, 2 - 2 * space.compute_pairs(block, points.start), max_distance=4)

    unaveraged = CSRMatrix.stack(
        search.map_blocks(encode_block, split_into_blocks(space.size, max_entries // (2 * k1)))
    )
    nearest = select_k2_nearest(neighbors, min(k2, k1))
    return average_encodings(unaveraged, nearest, space.size, max_entries, search.max_workers)


def map_distances[T](
    function: Callable[[slice, CSRMatrix], T],
    encodings: CSRMatrix,
    search: SearchSettings,
    *,
    upper_triangle: bool = False,
) -> list[T]:
    """Apply `function`, concurrently, to each block of rows and its Jaccard distances.

    Those are given for the pairs whose encodings overlap. The others' distance is 1. With `upper_triangle`, a row has
    only the columns from its own index on, which halves the work.
    """
    size, (inverted_index, order) = len(encodings), encodings.transpose_with_order(len(encodings))
    if upper_triangle:  # the rows of `inverted_index` ascend, so the later points follow a point's own entry
        positions = torch.empty_like(order)
        positions[order] = torch.arange(len(order), dtype=order.dtype, device=order.device)
        starts = CSRMatrix(encodings.offsets, encodings.columns, positions)
    del order

    def process_block(rows: slice) -> T:
        block = encodings[rows]
        first = starts[rows].values if upper_triangle else None
        own_entries, other_entries = inverted_index.gather_entries(block.columns, first)
        cells = (block.get_row_indices() * size).int().index_select(0, own_entries)
        cells += inverted_index.columns.index_select(0, other_entries)
        minima = block.values.index_select(0, own_entries)
        minima.clamp_(max=inverted_index.values.index_select(0, other_entries))
        distances = CSRMatrix.from_sums(cells, minima, (len(block), size))
        overlap = distances.values.float() / FIXED_POINT_ONE
        distances.values = (1 - overlap / (2 - overlap)).clamp_(min=0)
        distances.values.masked_fill_(distances.get_row_indices() + rows.start == distances.columns, 0)
        return function(rows, distances)

    max_entries = get_max_sparse_entries(search.max_entries, encodings.columns.device)
    return search.map_blocks(process_block, [*encodings.split_product(inverted_index, size, max_entries)], "distances")


def convert_to_scipy(blocks: Sequence[CSRMatrix]) -> "csr_matrix":
    from scipy.sparse import csr_matrix  # importing SciPy is slow, and re-ranking does not need it

    matrix = CSRMatrix.stack(blocks)
    parts = (part.cpu().numpy() for part in (matrix.values, matrix.columns, matrix.offsets))
    return csr_matrix(tuple(parts), shape=(len(matrix), len(matrix)))


def build_jaccard_graph(
    features: Array,
    camera_ids: Array = None,
    *,
    k1: int = K1,
    k2: int = K2,
    max_distance: float = 1.0,
    device: Device = None,
    memory_mb: float | None = None,
    neighbor_search: str = "exact",
) -> "csr_matrix":
    """Return the distances of `compute_jaccard_distance` as a sparse matrix, in memory that is linear in N.

    Args:
        features: Shape (N, D). They are L2-normalized first.
        camera_ids: Shape (N,), as numbers or text. With them, the lists are those of CA-Jaccard.
        k1: The size of the reciprocal neighborhoods.
        k2: The number of neighbors whose encodings are averaged.
        max_distance: Larger distances are left out. Setting it to DBSCAN's `eps` saves memory and changes nothing.
        device: As in `rerank`.
        memory_mb: As in `rerank`.
        neighbor_search: As in `rerank`.

    Returns:
        A symmetric float32 matrix (N, N) for scikit-learn's `metric="precomputed"`. Each row is sorted by distance,
        and zeros are stored. A pair without an entry has a distance of 1, or one above `max_distance`.

    Raises:
        UserError: If a shape or setting is invalid, or a feature is not finite.

    Example:
        >>> import numpy as np, tlreid_ext
        >>> from sklearn.cluster import DBSCAN
        >>> features = np.eye(8)[np.arange(60) % 3] + np.random.default_rng(0).normal(0, 0.1, (60, 8))
        >>> DBSCAN(0.6, metric="precomputed").fit_predict(tlreid_ext.build_jaccard_graph(features))[:4].tolist()
        [0, 1, 2, 0]
    """
    check_settings(k1, k2, max_distance, "max_distance")
    features = reduce_dimensions(read_features(features, device))
    search = SearchSettings.from_options(features.device, memory_mb, neighbor_search)
    encodings = _search_and_encode(features, read_cameras(camera_ids, features), k1, k2, search)

    def sort_block(_: slice, block: CSRMatrix) -> CSRMatrix:
        block = block.select_entries(block.values <= max_distance)
        # The bits of a float that is not negative sort as it does.
        order = (block.get_row_indices() << 32 | block.values.view(torch.int32)).argsort(stable=True)
        return CSRMatrix(block.offsets, block.columns[order], block.values[order])

    return convert_to_scipy(map_distances(sort_block, encodings, search))


def compute_jaccard_distance(
    target_features: Array,
    k1: int = K1,
    k2: int = K2,
    print_flag: bool = True,
    search_option: int = 0,
    use_float16: bool = False,
) -> NDArray[np.floating]:
    """Replace the function of this name in SpCL, Cluster-Contrast and their descendants. It needs no FAISS.

    Args:
        target_features: Unit features (N, D).
        k1: The size of the reciprocal neighborhoods, including the image itself.
        k2: The number of neighbors whose encodings are averaged.
        print_flag: Whether to log the time taken.
        search_option: 0 to 2 use a GPU if one is usable, and 3 or more use the CPU.
        use_float16: Whether to return float16. The sums are exact either way.

    Returns:
        The dense distances (N, N). `build_jaccard_graph` returns the same in far less memory.

    Raises:
        UserError: If a shape or setting is invalid, a feature is not finite, or N is over 65,536.

    Example:
        >>> import torch, tlreid_ext
        >>> features = torch.nn.functional.normalize(torch.randn(50, 8))
        >>> tlreid_ext.compute_jaccard_distance(features, print_flag=False).shape
        (50, 50)
    """
    start_time = time.perf_counter()
    check_settings(k1, k2, 1)
    size = len(target_features := convert_to_matrix("target_features", target_features))
    try:
        check_dense(size, size)
    except UserError as error:
        raise UserError(f"{str(error).partition(';')[0]}; use build_jaccard_graph, which is sparse") from error
    features = reduce_dimensions(read_features(target_features, "cpu" if search_option >= 3 else None))
    search = SearchSettings.from_options(features.device)
    result = np.empty((size, size), np.float16 if use_float16 else np.float32)

    def write_block(rows: slice, block: CSRMatrix) -> None:
        target = torch.from_numpy(result[rows]).fill_(1)
        target.view(-1)[block.get_flat_indices(size).cpu()] = block.values.to("cpu", target.dtype)

    map_distances(write_block, _search_and_encode(features, None, k1, k2, search), search)
    if print_flag:
        logger.info(f"Computed the Jaccard distances of {size:,} images in {time.perf_counter() - start_time:.1f} s.")
    return result
