import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from support import DEVICES, compute_squared_distances, generate_clustered_features

from tlreid_ext import UserError, evaluate, rerank
from tlreid_ext.ranking.calibration import PairCounts
from tlreid_ext.torchreid_adapter.imports import torchreid

stock_evaluate_rank = torchreid.metrics.evaluate_rank


@pytest.mark.parametrize("device", DEVICES)
@given(
    st.integers(1, 40),
    st.integers(60, 300),
    st.sampled_from([5, 20, 200]),
    st.sampled_from([0.3, 1, 9]),
    st.integers(0, 999),
)
def test_scores_equal_torchreids(device, queries, gallery_size, people, noise, seed):
    query, gallery, labels = generate_clustered_features(
        queries, gallery_size, identity_count=people, noise=noise, seed=seed
    )
    matches = (labels[0][:, None] == labels[1]) & (labels[2][:, None] != labels[3])
    assume(matches.any())
    distances = compute_squared_distances(query, gallery)
    cmc, mean_ap = stock_evaluate_rank(distances, *labels, max_rank=20)
    for source in (
        torch.from_numpy(distances).to(device),
        rerank(query, gallery, "none", memory_mb=0.02, device=device),
    ):
        scores = evaluate(source, *labels, max_rank=20)
        assert scores.mAP == pytest.approx(mean_ap, abs=1e-4)
        np.testing.assert_allclose(scores.cmc, cmc, atol=1e-6)
        assert scores.skipped_queries == (~matches.any(1)).sum()


def test_scores_match_the_worked_example():
    case = [[0.1, 0.2, 0.3, 0.4]], ["ann"], ["ann", "bo", "ann", "bo"]
    scores = evaluate(*case)
    assert (scores.mAP, scores.mINP) == pytest.approx((5 / 6, 2 / 3))
    assert evaluate(*case, ap_rule="trapezoid").mAP == pytest.approx(19 / 24)
    assert scores.cmc[19] == 1  # beyond the gallery's size


@pytest.mark.parametrize("gallery_ids", [[1, 2, 2], [2, 1, 2], [2, 2, 1]])
@pytest.mark.parametrize("distance", [0.5, np.inf])
def test_ties_never_favor_the_true_match(gallery_ids, distance):
    for cuhk03 in (False, True):
        scores = evaluate(np.full((1, 3), distance), [1], gallery_ids, cuhk03=cuhk03)
        assert (scores.mAP, scores.cmc[0]) == pytest.approx((1 / 3, 0))


def test_float64_distances_keep_their_order():
    assert evaluate(1e9 + np.array([[0.1, 0.2]]), np.int32([1]), np.int64([1, 2])).mAP == 1


def test_cuhk03_protocol_agrees_with_torchreids_sampling():
    query, gallery, labels = generate_clustered_features(150, 300, identity_count=30, noise=1.5)
    distances = compute_squared_distances(query, gallery)
    np.random.seed(0)
    cmc, mean_ap = stock_evaluate_rank(distances, *labels, max_rank=10, use_metric_cuhk03=True, use_cython=False)
    scores = evaluate(distances, *labels, max_rank=10, cuhk03=True)
    np.testing.assert_allclose(scores.cmc, cmc, atol=0.03)
    assert scores.mAP == pytest.approx(mean_ap)
    assert abs(scores.cmc - evaluate(distances, *labels, max_rank=10).cmc).max() > 0.06


def test_single_camera_and_skipped_queries_are_reported():
    scores = evaluate([[0.1, 0.2], [0.1, 0.2]], [1, 9], [1, 2], [0, 0], [0, 0])
    assert (scores.mAP, scores.skipped_queries) == (1, 1)
    assert ["1 of 2 queries" in scores.notes()[0], "same-camera rule" in scores.notes()[1]] == [True, True]


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (([[0.1, np.nan]], [1], [1, 2]), "NaN"),
        (([[0.1, 0.2]], [3], [1, 2]), "nothing to score"),
        (([[0.1, 0.2]], [1], [1, 2, 3]), r"gallery_ids must have shape \(2,\)"),
        (([[0.1, 0.2]], ["1"], [1, 2]), "both be numbers"),
        (([[0.1, 0.2]], [1], [1, 2], [0]), "give both"),
    ],
)
def test_invalid_input_raises_error(case, message):
    with pytest.raises(UserError, match=message):
        evaluate(*case)


def test_threshold_keeps_its_rate_on_other_identities():
    (query, gallery, labels), other = (
        generate_clustered_features(300, 900, identity_count=100, seed=seed) for seed in (0, 1)
    )
    counts = PairCounts(query, gallery, *labels)
    calibration = counts.calibrate(0.01)
    accepted, same = (
        compute_squared_distances(query, gallery) <= calibration.get_threshold(),
        labels[0][:, None] == labels[1],
    )
    assert accepted[~same].mean() == pytest.approx(0.01, rel=0.01)
    assert accepted[same & (labels[2][:, None] != labels[3])].mean() == pytest.approx(
        counts.compute_tpr_at_fpr()[0.01], abs=1e-3
    )
    assert 0.005 < PairCounts(*other[:2], *other[2]).get_rates_at(calibration.get_threshold())[1] < 0.02
    assert calibration.get_threshold(gallery_size=100) == pytest.approx(counts.get_distance_at(1e-4), abs=0.01)
    with pytest.raises(UserError, match="needs 10,000,000 pairs"):
        counts.calibrate(1e-6)
