import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import DEVICES, compute_squared_distances, generate_clustered_features

from tlreid_ext import UserError, re_ranking, rerank
from tlreid_ext.ranking.knn import subspace
from tlreid_ext.ranking.methods import METHODS
from tlreid_ext.torchreid_adapter.imports import torchreid

stock_re_ranking = torchreid.utils.re_ranking
problems = st.builds(
    generate_clustered_features, st.integers(1, 30), st.integers(1, 150), st.integers(8, 64), seed=st.integers(0, 999)
)
sizes = st.tuples(st.integers(1, 25), st.integers(1, 12))
budgets = st.sampled_from([None, None, 0.2, 0.6])


def compute_distance_matrices(query, gallery):
    return (
        compute_squared_distances(query, gallery),
        compute_squared_distances(query, query),
        compute_squared_distances(gallery, gallery),
    )


def build_rerank_options(query, gallery, labels, **options):
    masked = {"query_masked": query[:, ::-1], "gallery_masked": gallery[:, ::-1]}
    return {**masked, "query_cams": labels[2], "gallery_cams": labels[3], **options}


@pytest.mark.parametrize("device", DEVICES)
@given(problems, sizes, st.floats(0, 1), budgets)
def test_k_reciprocal_equals_torchreid(device, problem, k, weight, memory):
    query, gallery, _ = problem
    actual = rerank(query, gallery, k1=k[0], k2=k[1], jaccard_weight=weight, memory_mb=memory, device=device)
    np.testing.assert_allclose(
        actual, stock_re_ranking(*compute_distance_matrices(query, gallery), *k, 1 - weight), atol=2e-5
    )


@pytest.mark.parametrize("device", DEVICES)
def test_large_k_equals_torchreid_when_the_index_exceeds_the_budget(device):
    query, gallery, _ = generate_clustered_features(6, 300)
    actual = rerank(query, gallery, k1=24, k2=70, memory_mb=2, device=device)
    np.testing.assert_allclose(actual, stock_re_ranking(*compute_distance_matrices(query, gallery), 24, 70), atol=2e-5)


@given(problems, sizes, st.floats(0, 1))
def test_drop_in_equals_torchreid_on_asymmetric_matrices(problem, k, weight):
    rng = np.random.default_rng(0)
    given_matrices = [
        matrix * rng.uniform(0.9, 1.1, matrix.shape) for matrix in compute_distance_matrices(*problem[:2])
    ]
    before = [matrix.copy() for matrix in given_matrices]
    np.testing.assert_allclose(
        re_ranking(*given_matrices, *k, weight), stock_re_ranking(*given_matrices, *k, weight), atol=2e-5
    )
    assert all(map(np.array_equal, before, given_matrices))


@given(problems)
def test_bar_takes_neighbors_from_fused_features_and_distances_from_the_original(problem):
    query, gallery, _ = problem
    masked = generate_clustered_features(len(query), len(gallery), seed=1000)[:2]
    fused = [np.hstack(views) for views in zip((query, gallery), masked, strict=True)]
    jaccard, original = (
        stock_re_ranking(*compute_distance_matrices(*fused), lambda_value=0),
        stock_re_ranking(*compute_distance_matrices(query, gallery), lambda_value=1),
    )
    views = {"query_masked": 5 * masked[0], "gallery_masked": masked[1]}
    np.testing.assert_allclose(rerank(query, gallery, "bar", **views), 0.7 * jaccard + 0.3 * original, atol=2e-5)
    np.testing.assert_allclose(
        rerank(query, gallery, "bar", fused_original=True, **views),
        stock_re_ranking(*compute_distance_matrices(*fused)),
        atol=2e-5,
    )


def compute_ca_jaccard_by_loop(query, gallery, cameras):
    points = np.vstack([query, gallery])
    distance = compute_squared_distances(points, points) ** 2
    distance /= distance.max(1, keepdims=True)

    def nearest(i, same, k):
        return [j for j in distance[i].argsort() if (cameras[j] == cameras[i]) == same][:k]

    own = np.zeros_like(distance)
    for i in range(len(points)):
        members = [j for same, k in ((True, 6), (False, 21)) for j in nearest(i, same, k) if i in nearest(j, same, k)]
        own[i, members] = np.exp(-distance[i, members]) / np.exp(-distance[i, members]).sum()
    mean = np.stack([own[nearest(i, True, 2) + nearest(i, False, 4)].mean(0) for i in range(len(points))])
    shared = np.minimum(mean[: len(query), None], mean[None, len(query) :]).sum(2)
    return 0.7 * (1 - shared / (2 - shared)) + 0.3 * distance[: len(query), len(query) :]


@pytest.mark.parametrize(("gallery_size", "cameras", "memory"), [(4, 2, None), (70, 3, 0.02), (70, 40, None)])
def test_ca_jaccard_matches_a_loop(gallery_size, cameras, memory):
    query, gallery, labels = generate_clustered_features(9, gallery_size, cameras=cameras)
    actual = rerank(query, gallery, "ca-jaccard", query_cams=labels[2], gallery_cams=labels[3], memory_mb=memory)
    np.testing.assert_allclose(
        actual, compute_ca_jaccard_by_loop(query, gallery, np.concatenate(labels[2:])), atol=2e-5
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("rank", "has_outlier", "width"), [(0, 0, 32), (384, 0, 416), (384, 0.01, 1024), (600, 0, 1024)]
)
def test_unused_dimensions_are_dropped_only_if_no_product_changes(rank, has_outlier, width, device):
    torch.manual_seed(0)
    points = 1 + torch.randn(4096, rank) @ torch.randn(rank, 1024) / 20
    points[1] += has_outlier * torch.randn(1024)  # one that the sample misses
    points = torch.nn.functional.normalize(points).to(device)
    narrow = subspace.reduce_dimensions(points)
    assert narrow.shape == (4096, width)
    before, after = (side[:300].double() @ side.double().T for side in (points, narrow))
    torch.testing.assert_close(after, before, rtol=0, atol=3e-6)


@pytest.mark.parametrize("method", ["k-reciprocal", "bar", "bar-plus"])
def test_dropping_unused_dimensions_changes_no_distance(method, monkeypatch):
    query, gallery, labels = generate_clustered_features(30, 1100, identity_count=60)
    spread = np.random.default_rng(0).normal(size=(24, 256))
    query, gallery = query @ spread, gallery @ spread
    options = build_rerank_options(query, gallery, labels)
    wide = np.asarray(rerank(query, gallery, method, **options))
    monkeypatch.setattr(subspace, "_MIN_WIDTH", 256)
    narrow = np.asarray(rerank(query, gallery, method, **options))
    assert 0 < np.abs(narrow - wide).max() < 1e-4


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("shape", [(1, 1), (1, 3), (20, 90)])
def test_top_equals_a_stable_sort_with_duplicates(method, shape):
    query, gallery, labels = generate_clustered_features(*shape)
    gallery[::2] = gallery[0]
    rankings = [
        rerank(query, gallery, method, **build_rerank_options(query, gallery, labels, memory_mb=0.01)) for _ in range(2)
    ]
    dense, (distances, indices) = np.asarray(rankings[0]), rankings[1].top(20)
    assert np.isfinite(dense).all()
    np.testing.assert_array_equal(indices, dense.argsort(1, kind="stable")[:, :20])
    np.testing.assert_array_equal(distances, np.sort(dense, 1)[:, :20])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("value", [0, 1])
def test_constant_features_give_finite_distances(method, value):
    query, gallery, labels = generate_clustered_features(5, 40)
    query[:], gallery[:] = value, value
    assert np.isfinite(rerank(query, gallery, method, **build_rerank_options(query, gallery, labels))).all()


def test_scale_and_type_of_features_do_not_matter():
    query, gallery, _ = generate_clustered_features(10, 60)
    expected, scales = np.asarray(rerank(query, gallery)), np.logspace(-30, 30, 60)[:, None]
    for form in (
        gallery * scales,
        (gallery * scales).astype(np.float32),
        torch.tensor(gallery, requires_grad=True),
        gallery.tolist(),
        np.asfortranarray(gallery),
    ):
        np.testing.assert_allclose(rerank(query, form), expected, atol=1e-5)
    half = gallery.astype(np.float16)
    np.testing.assert_allclose(rerank(query, half), rerank(query, half.astype(np.float32)), atol=1e-6)
    with torch.autocast("cpu"):
        np.testing.assert_allclose(rerank(query, gallery), expected, atol=1e-6)


def test_zero_jaccard_weight_keeps_the_plain_order():
    query, gallery, _ = generate_clustered_features(10, 60)
    np.testing.assert_array_equal(
        rerank(query, gallery, jaccard_weight=0).top(60)[1], rerank(query, gallery, "none").top(60)[1]
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": np.full((5, 24), np.nan)}, "query holds NaN"),
        ({"query": np.ones((5, 7))}, "widths differ"),
        ({"query": np.ones(24)}, "must be a matrix"),
        ({"gallery": np.ones((0, 24))}, "at least one row"),
        ({"method": "kreciprocal"}, "did you mean 'k-reciprocal'"),
        ({"method": "bar"}, "query_masked"),
        ({"method": "bar", "query_masked": np.ones((4, 3)), "gallery_masked": np.ones((9, 3))}, "rows"),
        ({"method": "ca-jaccard"}, "needs query_cams"),
        ({"method": "ca-jaccard", "query_cams": [1], "gallery_cams": [1] * 9}, "shape"),
        ({"k1": 10**6}, "from 1 to 500"),
        ({"neighbor_search": "aproximate"}, "did you mean 'approximate'"),
        ({"k2": 0}, "from 1 to 500"),
        ({"jaccard_weight": 2}, "between 0 and 1"),
        ({"device": "quantum"}, "cannot use device"),
    ],
)
def test_invalid_input_raises_error(change, message):
    query, gallery, _ = generate_clustered_features(5, 9)
    with pytest.raises(UserError, match=message):
        rerank(**{"query": query, "gallery": gallery, **change})


def test_dense_limit_does_not_apply_to_blocks():
    points = np.ones((70_000, 2), np.float32)
    ranking = rerank(points, points, "none")
    with pytest.raises(UserError, match="over the limit"):
        np.asarray(ranking)
    assert next(ranking.blocks())[1].shape[1] == 70_000


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_n_by_n_array_is_allocated():
    """12,000 points would need 576 MB for one; and the re-ranker loads none of the heavy libraries."""
    program = """
import re, sys, numpy as np, tlreid_ext
assert "torch" not in sys.modules
points, ids = np.random.default_rng(0).normal(size=(12000, 16)), np.arange(12000) % 500
tlreid_ext.evaluate(tlreid_ext.rerank(points[:9], points[:99]), ids[:9], ids[:99])
peak = lambda: int(re.findall("VmHWM:(.*)kB", open("/proc/self/status").read())[0])
before = peak()
tlreid_ext.evaluate(tlreid_ext.rerank(points[:6000], points[6000:], memory_mb=16, device="cpu"), ids[:6000], ids[6000:])
assert peak() - before < 130_000, peak() - before
assert not {"torchreid", "timm", "mmseg"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
