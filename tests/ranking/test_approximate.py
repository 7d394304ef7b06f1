import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import adjusted_rand_score

from tlreid_ext import UserError, cluster_features, evaluate, rerank
from tlreid_ext.ranking import clustering
from tlreid_ext.ranking.knn import approximate, faiss_index, neighbors
from tlreid_ext.ranking.knn.encoding import truncate_encodings
from tlreid_ext.ranking.knn.neighbors import find_neighbors
from tlreid_ext.ranking.knn.queries import FARTHEST, NeighborQuery
from tlreid_ext.ranking.knn.settings import SearchSettings
from tlreid_ext.ranking.knn.spaces import FeatureSpace
from tlreid_ext.ranking.knn.sparse import CSRMatrix

EXACT, APPROXIMATE = SearchSettings(1 << 23), SearchSettings(1 << 23, is_approximate=True)


@pytest.fixture(autouse=True)
def lower_size_limits(monkeypatch):
    """Make a few thousand points take the paths of a million, scanning a tenth of the codes at most."""
    monkeypatch.setattr(neighbors, "MAX_EXACT_POINTS", 100)
    monkeypatch.setattr(faiss_index, "_MIN_INDEXED_POINTS", 200)
    monkeypatch.setattr(approximate, "_MIN_SCANNED_CODES", 300)
    monkeypatch.setattr(approximate, "_MAX_SCANNED_DIMENSIONS", 300 * 64)


def generate_hard_features(size=3000, camera_weights=(1, 1, 1), seed=0):
    """Return features like a weak model's: overlapping identities, a camera bias, a common mean, and distractors."""
    generator = torch.Generator().manual_seed(seed)
    identities = torch.randint(size // 30, (size,), generator=generator)
    identities[size // 2 :] = size + torch.arange(size - size // 2)
    cameras = torch.tensor(camera_weights).float().multinomial(size, replacement=True, generator=generator)
    centers, biases, noise = (torch.randn(count, 96, generator=generator) for count in (2 * size, 9, size))
    features = (centers[identities] + 0.4 * biases[cameras] + noise) / torch.arange(6, 102) ** 0.5 + 0.2
    return F.normalize(features), identities, cameras


def compute_recall(actual, expected):
    is_expected = (expected.index >= 0) & (expected.index != torch.arange(len(expected.index))[:, None])
    return float((expected.index[:, :, None] == actual.index.cpu()[:, None]).any(2)[is_expected].float().mean())


@pytest.mark.parametrize("camera_weights", [(1, 1, 1), (90, 9, 1)])
def test_every_kind_of_query_reports_its_true_recall(camera_weights, capsys):
    features, _, cameras = generate_hard_features(camera_weights=camera_weights)
    queries = [NeighborQuery(11), NeighborQuery(6, "same camera"), NeighborQuery(9, "other cameras"), FARTHEST]
    space = FeatureSpace([features])
    expected, actual = (find_neighbors(space, queries, cameras, search=search) for search in (EXACT, APPROXIMATE))
    output = capsys.readouterr().out
    for query, lists, exact_lists in zip(queries[:3], actual, expected, strict=False):
        assert lists.recall == pytest.approx(compute_recall(lists, exact_lists), abs=0.02)
        assert lists.recall > 0.8
        assert f"{lists.recall:.1%} (k={query.k}, {query.among})" in output
        torch.testing.assert_close(lists.similarity, (features @ features.T).gather(1, lists.index))
        assert (lists.index.sort(dim=1).values.diff(dim=1) > 0).all()
        assert query.among == "all" or query.match_cameras(cameras[:, None], cameras[lists.index]).all()
    assert actual[0].index[:, 0].tolist() == list(range(len(features)))
    assert ((1 - actual[3].similarity) / (1 - expected[3].similarity)).mean() > 0.98


def test_low_recall_is_measured_and_is_a_warning(capsys):
    space = FeatureSpace([F.normalize(torch.randn(3000, 64, generator=torch.Generator().manual_seed(0)))])
    (expected,), (actual,) = (find_neighbors(space, [NeighborQuery(4)], search=x) for x in (EXACT, APPROXIMATE))
    assert actual.recall == pytest.approx(compute_recall(actual, expected), abs=0.04)
    assert actual.recall < 0.9
    assert "Warning: Approximate neighbors of 3,000 images" in capsys.readouterr().out


@pytest.mark.parametrize("is_related", [True, False])
def test_previous_lists_replace_the_index_only_if_they_are_useful(is_related, monkeypatch):
    features, queries = generate_hard_features()[0], [NeighborQuery(16)]
    previous = find_neighbors(FeatureSpace([features]), queries, search=EXACT)
    smoothed = F.normalize(features + 0.3 * features[previous[0].index[:, 1:5]].sum(1))
    space = FeatureSpace([smoothed if is_related else smoothed.flip(0)])
    if is_related:
        monkeypatch.delattr(approximate, "CandidateFinder")
    (actual,) = find_neighbors(space, queries, search=APPROXIMATE, previous=previous)
    assert compute_recall(actual, *find_neighbors(space, queries, search=EXACT)) > 0.9


@pytest.mark.parametrize(
    ("method", "device"), [("k-reciprocal", "cpu"), pytest.param("ca-jaccard", "cuda", marks=pytest.mark.gpu)]
)
def test_approximate_reranking_keeps_the_map(method, device, monkeypatch):
    monkeypatch.setattr(approximate, "_MAX_SCANNED_DIMENSIONS", 800 * 64)
    features, identities, cameras = generate_hard_features()
    options = {"query_cams": cameras[:100], "gallery_cams": cameras[100:]}
    exact, actual = (
        evaluate(
            rerank(features[:100], features[100:], method, neighbor_search=search, device=device, **options),
            *identities.split([100, 2900]),
            **options,
        ).mAP
        for search in ("exact", "approximate")
    )
    assert 0.5 < exact < 0.99
    assert actual == pytest.approx(exact, abs=0.003)


@pytest.mark.parametrize(("width", "distinct_count"), [(1, 2), (3, 1), (600, 7)])
def test_duplicates_and_any_width_give_finite_distances(width, distinct_count):
    features = np.random.default_rng(0).normal(size=(distinct_count, width))[np.arange(400) % distinct_count]
    assert np.isfinite(rerank(features[:5], features[5:], neighbor_search="approximate")).all()


def test_small_input_is_searched_exactly(capsys):
    features = generate_hard_features(90)[0]
    actual = rerank(features[:9], features[9:], neighbor_search="approximate")
    np.testing.assert_array_equal(actual, rerank(features[:9], features[9:]))
    assert "recall 100%" in capsys.readouterr().out


def test_missing_faiss_raises_error_with_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "faiss", None)
    for module in (approximate, faiss_index):
        monkeypatch.delitem(sys.modules, module.__name__)
    with pytest.raises(UserError, match=r"pip install .*\[faiss\]"):
        rerank([[1, 0]], [[0, 1]], neighbor_search="approximate")


def test_truncated_encodings_keep_the_greatest_weights_and_their_ties():
    values = torch.tensor([5, 9, 1, 7, 3, 4, 2, 4, 4], dtype=torch.int32)
    actual = truncate_encodings(CSRMatrix(torch.tensor([0, 4, 4, 5, 9, 9]), torch.arange(9).int(), values), 2)
    assert actual.get_row_lengths().tolist() == [2, 0, 1, 3, 0]
    assert actual.columns.tolist() == [1, 3, 4, 5, 7, 8]
    assert actual.values.tolist() == [9, 7, 3, 4, 4, 4]


@pytest.mark.parametrize("group_size", [25, 150])
def test_approximate_clustering_finds_groups_of_either_side_of_the_encoding_length(group_size, monkeypatch):
    monkeypatch.setattr(clustering, "MAX_EXACT_POINTS", 100)
    rng, identities = np.random.default_rng(0), np.arange(3000) // group_size
    features = rng.normal(size=(120, 64))[identities] + rng.normal(0, 0.8, (3000, 64))
    assert adjusted_rand_score(identities, cluster_features(features, neighbor_search="approximate")) > 0.95
