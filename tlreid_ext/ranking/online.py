"""Re-ranking one query at a time against a gallery whose neighbor graph is stored."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from .k_reciprocal import JACCARD_WEIGHT, K1, K2, build_graph, find_reciprocal_sets
from .knn.encoding import average_encodings, expand_sets, weight_sets
from .knn.jaccard import blend_distances
from .knn.settings import SearchSettings
from .knn.spaces import Space
from .knn.sparse import CSRMatrix

_MAX_ENTRIES = 1 << 22
# The keys of the stored format, in the order of the fields of `GalleryGraph` and `CSRMatrix`.
_STORED_SIMILARITY, _STORED_MATRICES = "doorstep", ("cores", "own", "holders")
_STORED_PARTS = "starts", "columns", "values"


@dataclass
class GalleryGraph:
    """The state of k-reciprocal re-ranking for a gallery. A query is encoded against it, and does not change it."""

    kth_similarity: Tensor  # (G,), of each gallery image to its k1-th nearest neighbor
    half_k_reciprocal_sets: CSRMatrix
    unaveraged_encodings: CSRMatrix
    inverted_index: CSRMatrix

    @classmethod
    def from_space(cls, space: Space) -> Self:
        graph = build_graph(space, K1, K2, SearchSettings.from_options(space.device))
        # With at most k1 images, any query is among the k1 nearest; cosines span a range of 2.
        kth_similarity = graph.neighbors[0].similarity[:, -1] - (0 if space.size > K1 else 2)
        inverted_index = graph.encodings.transpose(space.size)
        half_k_sets = find_reciprocal_sets(graph.neighbors, K1, graph.max_sparse_entries, half_k=True)
        return cls(kth_similarity, half_k_sets, graph.unaveraged_encodings, inverted_index)

    def compute_distances(self, similarity: Tensor, original_similarity: Tensor, space: Space) -> Tensor:
        """Return eq. 17 (G,), from a query's similarities (G,) in the graph's space and in the original features."""
        nearest = similarity.topk(min(K1, len(similarity))).indices[None]
        encodings = self.unaveraged_encodings.select_rows(nearest[0, : K2 - 1])
        reciprocal_set = CSRMatrix.from_padded(nearest, similarity[nearest] >= self.kth_similarity[nearest])
        if len(reciprocal_set.columns):
            expanded_set = expand_sets(reciprocal_set, self.half_k_reciprocal_sets, _MAX_ENTRIES)
            distances = space.convert_to_distance(similarity[expanded_set.columns], similarity.amin())
            encodings = CSRMatrix.stack([weight_sets(expanded_set, distances), encodings])
        all_rows = CSRMatrix.from_padded(torch.arange(len(encodings))[None])
        encoding = average_encodings(encodings, all_rows, len(similarity), _MAX_ENTRIES)
        distances = space.convert_to_distance(original_similarity.clone(), original_similarity.amin())
        return blend_distances(distances[None], encoding, self.inverted_index, JACCARD_WEIGHT, _MAX_ENTRIES)[0]

    def to_arrays(self) -> dict[str, np.ndarray]:
        tensors = {_STORED_SIMILARITY: self.kth_similarity}
        matrices = self.half_k_reciprocal_sets, self.unaveraged_encodings, self.inverted_index
        for name, matrix in zip(_STORED_MATRICES, matrices, strict=True):
            parts = matrix.offsets, matrix.columns, matrix.values
            tensors |= {f"{name}_{key}": part for key, part in zip(_STORED_PARTS, parts, strict=True)}
        return {key: tensor.cpu().numpy() for key, tensor in tensors.items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        tensors = {key: torch.from_numpy(array) for key, array in arrays.items()}
        matrices = (CSRMatrix(*(tensors[f"{name}_{key}"] for key in _STORED_PARTS)) for name in _STORED_MATRICES)
        return cls(tensors[_STORED_SIMILARITY], *matrices)
