import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import adjusted_rand_score
from support import DEVICES

from tlreid_ext import UserError, cluster_features


def generate_people(person_count, images_each, noise=0.6, width=64):
    rng, identities = np.random.default_rng(0), np.repeat(np.arange(person_count), images_each)
    return rng.normal(size=(person_count, width))[identities] + rng.normal(
        0, noise, (len(identities), width)
    ), identities


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("person_count", "images_each"), [(3, 20), (60, 2), (60, 4), (30, 15), (5, 150), (20, None)])
def test_groups_of_any_size_are_found_without_tuning(person_count, images_each, device):
    features, identities = generate_people(person_count, images_each or np.arange(person_count) + 6, noise=0.4)
    assert adjusted_rand_score(identities, cluster_features(features, device=device)) > 0.93


def test_people_who_appear_once_are_unassigned():
    assert (cluster_features(generate_people(100, 1, width=256)[0]) == -1).all()


def test_cameras_undo_their_offsets():
    features, identities = generate_people(30, 12)
    cameras = np.arange(len(features)) % 3
    features += 3 * np.random.default_rng(1).normal(size=(3, 64))[cameras]
    assert adjusted_rand_score(identities, cluster_features(features, cameras)) > 0.93


@pytest.mark.parametrize("device", DEVICES)
def test_tracks_are_numbered_within_each_camera_and_joined_across_them(device):
    features, identities = generate_people(20, 60)
    cameras = np.arange(len(features)) % 2
    tracks = np.where(cameras, identities, 19 - identities)
    assert adjusted_rand_score(identities, cluster_features(features, cameras, tracks, device=device)) == 1


def test_twins_in_one_frame_are_two_people():
    features, identities = generate_people(10, 16)
    tracks, frames = np.arange(160) // 8, np.arange(160)
    assert cluster_features(features, None, tracks, frames)[[0, 8]].tolist() == [0, 0]
    frames[8] = 0
    labels = cluster_features(features, None, tracks, frames)
    assert labels[0] != labels[8]
    assert adjusted_rand_score(identities[16:], labels[16:]) == 1


@given(st.integers(1, 90), st.integers(1, 60), st.integers(0, 999))
def test_constraints_hold_for_any_labels(count, track_count, seed):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(3, 16))[rng.integers(3, size=count)] + rng.normal(0, 0.2, (count, 16))
    cameras, tracks, frames = (rng.integers(-1, limit, count) for limit in (1, track_count, 30))
    labels = cluster_features(features, cameras, tracks, frames)
    same_camera, same_cluster = cameras[:, None] == cameras, (labels[:, None] == labels) & (labels >= 0)
    is_other = ~np.eye(count, dtype=bool)
    same_track = same_camera & (tracks[:, None] == tracks) & (tracks >= 0) & is_other
    same_frame = same_camera & (frames[:, None] == frames) & (frames >= 0) & is_other
    assert same_cluster[same_track].all()
    assert not same_cluster[same_frame & ~same_track].any()
    assert set(labels) - {-1} == set(range(labels.max() + 1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"camera_ids": [1, 2]}, "camera_ids must have shape"),
        ({"track_ids": [None] * 2100}, "track_ids is None"),
        ({"frame_indices": [0] * 2100}, "one frame has 2,100 people"),
    ],
)
def test_invalid_labels_are_named(options, message):
    with pytest.raises(UserError, match=message):
        cluster_features(generate_people(300, 7, width=4)[0], **options)
