import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import DEVICES, generate_clustered_features

from tlreid_ext import evaluate, rerank
from tlreid_ext.ranking import bar_plus
from tlreid_ext.ranking.camera_alignment import CameraGroups, center_cameras, regress_cameras, whiten_cameras
from tlreid_ext.ranking.knn import local_search
from tlreid_ext.ranking.knn.settings import SearchSettings
from tlreid_ext.ranking.online_bar_plus import OnlineBarPlus

PEERS = "none", "k-reciprocal", "ca-jaccard", "gcr", "fast-gcr"


def generate_biased_features(gallery_each, queries_each=2, identity_count=120, noise=1.0, distortion=0.0, width=64):
    """Return features in which each of four cameras adds an offset and applies a linear distortion."""
    rng = np.random.default_rng(0)
    ids = np.concatenate([np.repeat(np.arange(identity_count), count) for count in (queries_each, gallery_each)])
    cameras, cut = rng.integers(4, size=len(ids)), identity_count * queries_each
    points = rng.normal(size=(identity_count, width))[ids] + noise * rng.normal(size=(len(ids), width))
    for camera, matrix in enumerate(rng.normal(size=(4, width, width)) / width**0.5):
        points[cameras == camera] += distortion * points[cameras == camera] @ matrix + rng.normal(size=width)
    return points[:cut], points[cut:], (ids[:cut], ids[cut:], cameras[:cut], cameras[cut:])


def compute_map(problem, method, **options):
    query, gallery, labels = problem
    options = {"query_cams": labels[2], "gallery_cams": labels[3]} | options
    return evaluate(rerank(query, gallery, method, **options), *labels).mAP


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("gallery_each", "queries_each", "identity_count"),
    [(1, 1, 120), (1, 2, 120), (2, 2, 120), (15, 2, 60), (1, 20, 20)],
)
def test_bar_plus_is_not_below_any_peer(device, gallery_each, queries_each, identity_count):
    """From one pair of images for each person to a watch list."""
    problem = generate_biased_features(gallery_each, queries_each, identity_count, noise=1.2)
    best = max(compute_map(problem, method) for method in PEERS)
    assert compute_map(problem, "bar-plus", device=device) > best - 0.005


def test_camera_offset_is_removed_from_a_set_of_twenty_pairs():
    rng, ids = np.random.default_rng(0), np.tile(np.arange(20), 2)
    features = rng.normal(size=(20, 64))[ids] + rng.normal(size=(40, 64))
    cameras = torch.from_numpy((ids + (np.arange(40) < 20)) % 2)
    features = F.normalize(torch.from_numpy(features + 0.6 * rng.normal(size=(2, 64))[cameras]).float())
    before = (features[cameras == 0].mean(0) - features[cameras == 1].mean(0)).norm()
    center_cameras(features, cameras)
    assert (features[cameras == 0].mean(0) - features[cameras == 1].mean(0)).norm() < 0.2 * before


def test_mean_of_a_camera_that_saw_two_people_is_mostly_kept():
    rng = np.random.default_rng(0)
    ids, cameras = np.r_[np.arange(300) % 20, np.arange(30) % 2], torch.tensor([0] * 300 + [1] * 30)
    features = F.normalize(torch.from_numpy(rng.normal(size=(20, 64))[ids] + rng.normal(0, 0.5, (330, 64))).float())
    own_mean = features[300:].mean(0)
    assert center_cameras(features, cameras)[1].norm() < 0.5 * own_mean.norm()


@pytest.mark.parametrize(("identity_count", "is_suppressed"), [(200, True), (2, False)])
def test_dominant_direction_is_suppressed_only_among_many_people(identity_count, is_suppressed):
    """The first coordinate tells two unlabeled cameras apart, or the only two people."""
    rng, ids = np.random.default_rng(0), np.arange(400) % identity_count
    features = rng.normal(size=(200, 64))[ids] * is_suppressed + 0.3 * rng.normal(size=(400, 64))
    features[:, 0] = 3 * (-1) ** np.arange(400)
    features = F.normalize(torch.from_numpy(features).float())
    whiten_cameras(features, CameraGroups.from_cameras(torch.zeros(400, dtype=int)), 64, 1)
    assert (features[:, 0].var() < features[:, 1:].var(0).mean()) == is_suppressed


@pytest.mark.parametrize("device", DEVICES)
def test_searching_within_two_links_keeps_the_map(device, monkeypatch):
    problem = generate_biased_features(12, identity_count=80, noise=1.3)
    expected = compute_map(problem, "bar-plus")
    monkeypatch.setattr(local_search, "MAX_EXHAUSTIVE_POINTS", 0)
    monkeypatch.setattr(local_search, "find_neighbors", None)
    assert compute_map(problem, "bar-plus", device=device) == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize("device", DEVICES)
def test_encoding_of_a_person_with_few_images_discounts_other_people(device):
    generator = torch.Generator().manual_seed(0)
    image_counts = torch.tensor([3, 10] * 40)
    ids = torch.arange(80).repeat_interleave(image_counts)
    features = torch.randn(80, 64, generator=generator)[ids] + 0.5 * torch.randn(len(ids), 64, generator=generator)
    search = SearchSettings.from_options(torch.device(device))
    adapted = bar_plus.adapt_features(F.normalize(features).to(device), None, search, 64)
    encodings = adapted.build_graph(search).unaveraged_encodings
    rows, columns, weights = (part.cpu() for part in (encodings.get_row_indices(), encodings.columns, encodings.values))
    has_few_images, is_other_person = image_counts[ids[rows]] == 3, ids[rows] != ids[columns]
    member_share = is_other_person[has_few_images].float().mean()
    weight_share = weights[has_few_images & is_other_person].sum() / weights[has_few_images].sum()
    assert 0 < weight_share < 0.7 * member_share


def test_regression_undoes_the_cameras_distortions(monkeypatch):
    problem = generate_biased_features(22, identity_count=60, noise=0.8, distortion=1.3)
    actual = compute_map(problem, "bar-plus")
    monkeypatch.setattr(bar_plus, "_REGRESSION_GAIN", 0)
    assert actual > compute_map(problem, "bar-plus") + 0.02


def test_regression_equals_refitting_without_each_image():
    generator = torch.Generator().manual_seed(0)
    features, targets = torch.nn.functional.normalize(torch.randn(2, 20, 6, generator=generator), dim=2)
    weights, actual = torch.rand(20, generator=generator), features.clone()
    regress_cameras(actual, CameraGroups.from_cameras(torch.zeros(20, dtype=int)), targets.__getitem__, weights, 2.0)
    for row in range(20):
        weighted = features.T * weights.index_fill(0, torch.tensor(row), 0)
        matrix = torch.linalg.solve(weighted @ features + (1 + 20 / 512) * torch.eye(6), weighted @ targets)
        expected = features[row] + 2 * features[row] @ matrix
        torch.testing.assert_close(actual[row], expected / expected.norm())


@pytest.mark.parametrize("camera_count", [1, 3, 300])
def test_bar_plus_helps_with_one_or_many_cameras(camera_count):
    problem = generate_clustered_features(100, 600, identity_count=50, cameras=camera_count)
    assert compute_map(problem, "bar-plus") > compute_map(problem, "none") + 0.05


def test_one_dominant_camera_label_does_no_harm():
    problem = generate_clustered_features(100, 600, 48, identity_count=50, noise=1.2)
    cameras = (np.arange(700) % 20 == 0).astype(int)
    actual = compute_map(problem, "bar-plus", query_cams=cameras[:100], gallery_cams=cameras[100:])
    assert actual > compute_map(problem, "bar-plus", query_cams=None, gallery_cams=None) - 0.02
    assert actual > compute_map(problem, "none") + 0.05


def test_duplicated_images_are_not_mistaken_for_pairs():
    query, gallery, labels = generate_clustered_features(100, 500, 48, identity_count=50, noise=1.1)
    query, gallery, *labels = (np.repeat(values, 2, axis=0) for values in (query, gallery, *labels))
    problem = query, gallery, labels
    assert compute_map(problem, "bar-plus") > compute_map(problem, "none") + 0.05


@pytest.mark.parametrize("device", DEVICES)
def test_masked_view_is_weighted_by_its_quality(device):
    problem, better, unrelated = (
        generate_clustered_features(100, 600, 48, identity_count=50, noise=noise, seed=seed)
        for noise, seed in ((1.3, 0), (0.6, 0), (0.6, 1))
    )
    views = [{"query_masked": view[0], "gallery_masked": view[1], "device": device} for view in (better, unrelated)]
    assert compute_map(problem, "bar-plus", **views[0]) >= compute_map(problem, "bar", **views[0])
    assert compute_map(problem, "bar-plus", **views[1]) > compute_map(problem, "bar-plus") - 0.01


@given(st.integers(1, 12), st.integers(1, 60), st.integers(1, 70), st.sampled_from([0.0, 1.0]), st.integers(0, 999))
def test_any_small_input_gives_finite_distances(query_count, gallery_count, width, noise, seed):
    query, gallery, labels = generate_clustered_features(query_count, gallery_count, width, 3, noise=noise, seed=seed)
    options = {"query_cams": labels[2], "gallery_cams": labels[3], "query_masked": query, "gallery_masked": gallery}
    assert np.isfinite(rerank(query, gallery, "bar-plus", **options)).all()
    online = OnlineBarPlus.fit(torch.from_numpy(gallery), [*map(str, labels[3])])
    assert online.compute_distances(torch.from_numpy(query), None).isfinite().all()


@pytest.mark.parametrize("width", [64, 1100])
def test_one_query_at_a_time_is_close_to_the_batch(width):
    problem = query, gallery, labels = generate_biased_features(
        12, 1, 30, noise=(width / 64) ** 0.25 * 1.2, width=width
    )
    query, gallery = torch.tensor(query).float(), torch.tensor(gallery).float()
    online = OnlineBarPlus.deserialize(OnlineBarPlus.fit(gallery, [*map(str, labels[3])]).serialize())
    expected = compute_map(problem, "bar-plus")
    assert expected > compute_map(problem, "none") + 0.2
    for names in (labels[2].astype(str), ["new"] * len(query)):
        distances = [online.compute_distances(row[None], [name]) for row, name in zip(query, names, strict=True)]
        assert evaluate(torch.stack(distances), *labels).mAP > expected - 0.04
