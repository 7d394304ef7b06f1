import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.cluster import DBSCAN
from support import DEVICES, generate_clustered_features

from tlreid_ext import UserError, build_jaccard_graph, compute_jaccard_distance
from tlreid_ext.ranking.jaccard_graph import convert_to_scipy, map_distances
from tlreid_ext.ranking.knn.encoding import weight_sets
from tlreid_ext.ranking.knn.settings import SearchSettings
from tlreid_ext.ranking.knn.sparse import CSRMatrix


def compute_with_loops(features, k1, k2):
    """SpCL's distance, from its definition."""
    similarity = features.astype(np.float64) @ features.T.astype(np.float64)
    lists = np.argsort(-similarity, axis=1)[:, :k1]

    def find_reciprocal(row, length):
        return {column for column in lists[row, :length] if row in lists[column, :length]}

    encodings = np.zeros_like(similarity)
    for row in range(len(features)):
        members = expanded = find_reciprocal(row, k1)
        for half_set in (find_reciprocal(member, round(k1 / 2) + 1) for member in members):
            expanded = expanded | half_set if 3 * len(half_set & members) > 2 * len(half_set) else expanded
        weights = np.exp(2 * similarity[row, list(expanded)] - 2)
        encodings[row, list(expanded)] = weights / weights.sum()
    encodings = encodings[lists[:, :k2]].mean(1)
    overlap = np.minimum(encodings[:, None], encodings).sum(2)
    return (1 - overlap / (2 - overlap)).clip(0)


@given(st.integers(1, 80), st.integers(1, 30), st.integers(1, 8), st.integers(0, 999))
def test_dense_and_sparse_distances_equal_the_loops(count, k1, k2, seed):
    features = generate_clustered_features(0, count, seed=seed)[1]
    expected = compute_with_loops(features, k1, k2)
    actual = compute_jaccard_distance(torch.from_numpy(features), k1, k2, print_flag=False)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    graph, dense = build_jaccard_graph(features, k1=k1, k2=k2, memory_mb=0.1).tocoo(), np.ones_like(actual)
    dense[graph.row, graph.col] = graph.data
    np.testing.assert_allclose(dense, expected, atol=1e-5)


@given(st.integers(1, 60), st.integers(0, 999))
def test_upper_triangle_equals_that_of_all_distances(count, seed):
    generator = torch.Generator().manual_seed(seed)
    sets = CSRMatrix.from_padded(torch.rand(count, count, generator=generator).argsort(1)[:, :5])
    encodings = weight_sets(sets, torch.rand(len(sets.columns), generator=generator))
    search = SearchSettings.from_options(torch.device("cpu"), memory_mb=0.02)
    full, upper = (
        convert_to_scipy(map_distances(lambda _, block: block, encodings, search, upper_triangle=flag)).toarray()
        for flag in (False, True)
    )
    np.testing.assert_array_equal(upper, np.triu(full))


@pytest.mark.parametrize("device", DEVICES)
def test_scikit_learn_clusters_the_graph_as_the_dense_matrix(device):
    _, features, labels = generate_clustered_features(0, 300, noise=0.7)
    clusterer = DBSCAN(0.5, metric="precomputed")
    expected = clusterer.fit_predict(compute_jaccard_distance(features, use_float16=True).astype(np.float32))
    with warnings.catch_warnings(action="error"):  # scikit-learn warns about unsorted rows
        actual = clusterer.fit_predict(build_jaccard_graph(features, max_distance=0.5, device=device))
    assert actual.tolist() == expected.tolist()
    assert actual.max() >= 9
    graph = build_jaccard_graph(features, [f"camera {code}" for code in labels[3]], device=device)
    assert abs(graph - graph.T).max() == 0
    assert (graph != build_jaccard_graph(features)).nnz > 0


def test_oversized_dense_matrix_is_refused_with_the_remedy():
    with pytest.raises(UserError, match="use build_jaccard_graph"):
        compute_jaccard_distance(np.ones((70_000, 1), np.float32))
