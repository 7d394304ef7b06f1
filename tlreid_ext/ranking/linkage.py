"""Average-linkage clustering of a sparse similarity graph, with pairs that must not be linked."""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, sparray

type Labels = NDArray[np.int64]


def create_membership(labels: Labels) -> csr_array:
    """Return the matrix (N, clusters) with a 1 for the cluster of each point, for `labels` from 0."""
    return csr_array((np.ones(len(labels), np.float32), labels, np.arange(len(labels) + 1)))


def compute_linkage(sums: csr_array, sizes: NDArray[np.float32], max_size: float) -> csr_array:
    """Divide the summed similarities of each pair of clusters by the number of pairs that could have an edge.

    A point has edges to about `max_size` others at most, so that large groups would otherwise never join.
    """
    first, second = np.repeat(sizes, np.diff(sums.indptr)), sizes[sums.indices]
    pair_counts = np.minimum(first, second) * np.minimum(np.maximum(first, second), max_size)
    return csr_array((sums.data / pair_counts, sums.indices, sums.indptr), shape=sums.shape)


def merge_clusters(
    similarity: sparray, conflicts: sparray, labels: Labels, threshold: float, max_size: float
) -> Labels:
    """Return the cluster of each point, from 0.

    Each round merges all pairs of clusters that are each other's best link, if that link exceeds `threshold`.

    Args:
        similarity: Symmetric, shape (N, N).
        conflicts: Symmetric, and nonzero for the pairs that must stay apart.
        labels: The initial cluster of each point, from 0.
    """
    sums, merged, labels = similarity, labels, np.arange(len(labels))
    sizes, rng = np.ones(len(labels), np.float32), np.random.default_rng(0)
    while True:
        membership = create_membership(merged)
        sums, conflicts = (csr_array(membership.T @ matrix @ membership) for matrix in (sums, conflicts))
        labels, sizes = merged[labels], membership.T @ sizes
        links = compute_linkage(sums, sizes, max_size)
        links.data[links.data <= threshold] = 0
        links = (links - links.multiply(conflicts > 0)).tocoo()
        keep = (links.row < links.col) & (links.data > 0)
        if not keep.any():
            return labels
        rows, columns, values = links.row[keep], links.col[keep], links.data[keep]
        # Random ranks among ties let a group of duplicates halve in each round, and not lose one point.
        ranks = np.empty(len(values), np.int64)
        ranks[np.lexsort((rng.random(len(values)), values.round(3)))] = np.arange(len(values))
        best = np.full(len(sizes), -1)
        np.maximum.at(best, rows, ranks)
        np.maximum.at(best, columns, ranks)
        is_mutual = (best[rows] == ranks) & (best[columns] == ranks)
        parents = np.arange(len(sizes))
        parents[columns[is_mutual]] = rows[is_mutual]
        merged = np.unique(parents, return_inverse=True)[1]
