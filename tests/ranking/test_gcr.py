import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import DEVICES, generate_clustered_features

from tlreid_ext import UserError, rerank


def compute_dense_gcr(query, gallery, cameras, ridge=0.06, k1=15, k2=3):
    """GCR in float64, with dense matrices and a loop over the images."""
    features = np.concatenate([query, gallery]).astype(np.float64)
    original, is_gallery = features.copy(), np.arange(len(features)) >= len(query)
    for camera in np.unique(cameras):
        reference = original[is_gallery & (cameras == camera)]
        reference = reference if len(reference) > 1 else original[is_gallery]
        inverse = np.linalg.inv(reference.T @ reference + len(reference) * ridge * np.eye(features.shape[1]))
        features[cameras == camera] = (original[cameras == camera] - reference.mean(0)) @ inverse
    for _ in range(3):
        features /= np.linalg.norm(features, axis=1, keepdims=True)
        similarity, total = features @ features.T, 0
        for share, count, is_cross_camera in ((0.7, k1, False), (0.3, k2, True)):
            weights = np.zeros_like(similarity)
            for row, scores in enumerate(similarity):
                allowed = [
                    j for j in np.argsort(-scores) if j == row or not is_cross_camera or cameras[j] != cameras[row]
                ]
                weights[row, allowed[:count]] = np.exp(scores[allowed[:count]] / 0.2)
            total = total + share * weights / np.sqrt(np.outer(weights.sum(1), weights.sum(0)))
        features = total @ features
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    return 2 - 2 * features[: len(query)] @ features[len(query) :].T


@given(st.integers(1, 15), st.integers(4, 60), st.integers(16, 100), st.integers(1, 8), st.integers(0, 999))
def test_gcr_equals_the_dense_loop(query_count, gallery_count, width, camera_count, seed):
    query, gallery, labels = generate_clustered_features(query_count, gallery_count, width, 12, camera_count, seed=seed)
    actual = rerank(query, gallery, "gcr", query_cams=labels[2], gallery_cams=labels[3])
    np.testing.assert_allclose(actual, compute_dense_gcr(query, gallery, np.concatenate(labels[2:])), atol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_gcr_takes_its_settings_and_runs_without_cameras(device):
    query, gallery, labels = generate_clustered_features(20, 150)
    settings, cameras = {"ridge": 0.02, "k1": 8, "k2": 2}, np.concatenate(labels[2:])
    actual = rerank(query, gallery, "gcr", query_cams=labels[2], gallery_cams=labels[3], device=device, **settings)
    np.testing.assert_allclose(actual, compute_dense_gcr(query, gallery, cameras, **settings), atol=1e-4)
    expected = compute_dense_gcr(query, gallery, 0 * cameras)
    np.testing.assert_allclose(rerank(query, gallery, "gcr", device=device), expected, atol=1e-4)


def test_invalid_ridge_is_rejected():
    with pytest.raises(UserError, match="ridge must be"):
        rerank([[1, 0]], [[0, 1]], "gcr", ridge=0)


def compute_dense_fast_gcr(query, gallery, deviation_count=2):
    """Fast-GCR in float64, with dense matrices."""
    features = np.concatenate([query, gallery]).astype(np.float64)
    for _ in range(2):
        features /= np.linalg.norm(features, axis=1, keepdims=True)
        similarity = features @ features.T
        thresholds = similarity.mean(1) + deviation_count * similarity.std(1, ddof=1)
        weights = np.exp(similarity / 0.2) * ((similarity >= thresholds[:, None]) | np.eye(len(features), dtype=bool))
        features = weights / np.sqrt(weights.sum(0)) @ features
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    return 2 - 2 * features[: len(query)] @ features[len(query) :].T


@pytest.mark.parametrize(
    ("gallery_count", "width", "settings"), [(1, 8, {}), (20, 64, {}), (150, 16, {"deviation_count": 1.5})]
)
@pytest.mark.parametrize("device", DEVICES)
def test_fast_gcr_equals_the_dense_version(device, gallery_count, width, settings):
    query, gallery, _ = generate_clustered_features(10, gallery_count, width)
    actual = rerank(query, gallery, "fast-gcr", device=device, **settings)
    np.testing.assert_allclose(actual, compute_dense_fast_gcr(query, gallery, **settings), atol=1e-4)


def test_fast_gcr_rejects_a_negative_deviation_count():
    with pytest.raises(UserError, match="deviation_count must be above 0"):
        rerank([[1, 0]], [[0, 1]], "fast-gcr", deviation_count=-1)
