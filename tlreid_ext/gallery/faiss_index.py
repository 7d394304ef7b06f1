"""FAISS, for galleries too large to scan in float32."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import require_extra

with require_extra("faiss", "a gallery of over 100,000 images"):
    import faiss

TRAINING_SIZE = 4096
# A score is a 16-bit sum of one byte per subquantizer. With more, FAISS 1.9 overflows on the nearest matches.
_MAX_SUBQUANTIZERS = 256
_CODE_BITS = 4


def train_codebook(features: np.ndarray) -> bytes:
    """Return the float32 centroids of a product quantizer for a sample of `features` (N, D)."""
    index = _create_index(features.shape[1])
    index.pq.cp.min_points_per_centroid = 1
    index.train(np.resize(features, (max(len(features), 1 << _CODE_BITS), features.shape[1])))
    return faiss.vector_to_array(index.pq.centroids).astype("<f4").tobytes()


def compute_codes(codebook: bytes, features: np.ndarray) -> NDArray[np.uint8]:
    return _load_index(codebook).sa_encode(features)


class CandidateIndex:
    """Scans 4-bit product-quantized codes. Unlike IVF or graph indices, it does not assume clustered features."""

    def __init__(self, codebook: bytes, blocks: Iterable[tuple[NDArray[np.int64], NDArray[np.uint8]]]) -> None:
        """`blocks` yields image ids with their codes."""
        index, id_blocks = _load_index(codebook), []
        for ids, codes in blocks:
            index.add_sa_codes(codes)
            id_blocks.append(ids)
        self.ids = np.concatenate(id_blocks)
        self._index = faiss.IndexPQFastScan(index)

    def find_candidates(self, query: np.ndarray, count: int) -> NDArray[np.int64]:
        """Return the ids of `count` approximate nearest neighbors of `query`, shape (D,), nearest first."""
        indices = self._index.search(query[None], min(count, len(self.ids)))[1][0]
        return self.ids[indices[indices >= 0]]


def _create_index(width: int) -> Any:
    max_count = min(max(width // 2, 1), _MAX_SUBQUANTIZERS)
    subquantizer_count = max(count for count in range(1, max_count + 1) if width % count == 0)
    return faiss.IndexPQ(width, subquantizer_count, _CODE_BITS, faiss.METRIC_INNER_PRODUCT)


def _load_index(codebook: bytes) -> Any:
    centroids = np.frombuffer(codebook, "<f4")
    index = _create_index(len(centroids) >> _CODE_BITS)
    faiss.copy_array_to_vector(centroids, index.pq.centroids)
    index.is_trained = True
    return index
