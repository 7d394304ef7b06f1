"""Each protocol against a slow reference loop."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from evaluation_support import (
    compute_distances,
    generate_arrays,
    normalize,
    pool_slowly,
    run_with_json,
    save_arrays,
    score_arrays,
    score_slowly,
)
from support import DEVICES, run_failing_cli

from tlreid_ext import Embedder, UserError, evaluate, rerank
from tlreid_ext.data.file_names import parse_file_name
from tlreid_ext.data.images import list_images
from tlreid_ext.data.records import Record, Splits
from tlreid_ext.evaluation.feature_scoring import evaluate_feature_files
from tlreid_ext.evaluation.protocols import PROTOCOLS, apply_protocol
from tlreid_ext.evaluation.settings import EvaluationSettings
from tlreid_ext.ranking.methods import METHODS
from tlreid_ext.ranking.pooling import pool_features


def select_rows(protocol, query, gallery):
    if protocol == "multi-query":
        return pool_slowly(query, ["identities", "cameras"]), gallery
    if protocol == "tracklet":
        return pool_slowly(query, ["cameras", "tracks"]), pool_slowly(gallery, ["cameras", "tracks"])
    return query, gallery


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_protocol_equals_the_reference_loop_for_every_method(protocol, tmp_path):
    sides = generate_arrays()
    content = score_arrays(tmp_path, sides, "--protocol", protocol, "--rerank", "all")
    query, gallery = select_rows(protocol, *sides)
    results, exclusions = content["results"]["features"], ["cameras"] + ["clothes"] * (protocol == "clothes-changing")
    assert list(results) == list(METHODS)
    assert [row["identity"] for row in content["queries"]["features"]] == query["identities"].astype(str).tolist()
    options = {"query_cams": query["cameras"], "gallery_cams": gallery["cameras"]}
    options |= {"query_masked": query["masked_features"], "gallery_masked": gallery["masked_features"]}
    for method, result in results.items():
        distances = compute_distances(query, gallery)
        if method != "none":
            distances = np.asarray(rerank(query["features"], gallery["features"], method, **options))
        aps, first_matches = score_slowly(distances, query, gallery, exclusions)
        assert result["ap"] == pytest.approx(aps, abs=1e-3)
        assert result["first_match"] == first_matches
        assert result["mAP"] == pytest.approx(np.mean([ap for ap in aps if ap]), abs=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_ignored_mask_and_pair_rates_follow_the_clothes_rule(device, tmp_path):
    query, gallery = sides = generate_arrays()
    settings = EvaluationSettings(protocol="clothes-changing")
    result = evaluate_feature_files(*save_arrays(tmp_path, sides), settings, torch.device(device))
    same = {name: query[name][:, None] == gallery[name] for name in ("identities", "cameras", "clothes")}
    is_ignored = same["identities"] & (same["cameras"] | same["clothes"])
    for rows in (slice(5, 20), [7, 3]):
        np.testing.assert_array_equal(result.get_ignored_mask(rows).cpu(), is_ignored[rows])
    distances = compute_distances(query, gallery)
    threshold = np.quantile(distances[~same["identities"]], 0.1)
    expected = (distances[same["identities"] & ~is_ignored] < threshold).mean()
    assert result.compute_tpr_at_fpr()[0.1] == pytest.approx(expected, abs=0.005)


def test_evaluate_ignores_same_clothes_only_within_an_identity():
    case = [[0.1, 0.2, 0.3]], ["ann"], ["ann", "bo", "ann"]
    assert evaluate(*case, query_clothes=["red"], gallery_clothes=["red", "red", "blue"]).mAP == 0.5
    with pytest.raises(UserError, match="in other clothes"):
        evaluate(*case, query_clothes=[1], gallery_clothes=[1, 1, 1])
    with pytest.raises(UserError, match="give both query_clothes and gallery_clothes"):
        evaluate(*case, query_clothes=[1])


def test_pool_features_equals_the_reference_loop():
    arrays = generate_arrays(gallery_size=5000)[1]
    pooled, rows = pool_features(torch.from_numpy(arrays["features"]), arrays["cameras"], arrays["tracks"].astype(str))
    expected = pool_slowly(arrays, ["cameras", "tracks"])
    np.testing.assert_allclose(pooled, normalize(expected["features"]), atol=1e-5)
    np.testing.assert_array_equal(arrays["paths"][rows], expected["paths"])
    with pytest.raises(UserError, match=r"labels\[0\] is None, NaN or blank in row 1"):
        pool_features([[1], [2]], ["a", None])


def test_multi_query_pools_gt_bbox_under_either_name_of_the_data_set(dataset, weights, tmp_path):
    images = shutil.copytree(dataset.images, tmp_path / "market1501" / dataset.images.name)
    arguments = "--weights", weights, "--precision", "fp32", "--protocol", "multi-query", "--root"
    assert "nothing to pool" in run_failing_cli("test", *arguments, tmp_path)
    shutil.copytree(images / "bounding_box_test", images / "gt_bbox")
    shutil.copy(list_images(dataset.train)[0], images / "gt_bbox")  # it has training identities too

    paths = list_images(dataset.gallery)
    identities, cameras = np.array([parse_file_name(path)[1:3] for path in paths]).T
    gallery = {
        "features": Embedder.load(weights, precision="fp32")(paths),
        "identities": identities,
        "cameras": cameras,
    }
    query = pool_slowly(gallery, ["identities", "cameras"])
    expected, _ = score_slowly(compute_distances(query, gallery), query, gallery)
    for root in (tmp_path, images):
        (results,) = run_with_json(tmp_path, *arguments, root)["results"].values()
        assert results["none"]["ap"] == pytest.approx(expected)


def test_sampled_queries_become_whole_tracks():
    frames = [Record(Path(f"{c}{n}.jpg"), "ann", c, "1", n) for c in "ab" for n in range(3)]
    splits = Splits("tracks", [], frames[::3], frames[1:3] + frames[4:], has_sampled_queries=True)
    protocol = apply_protocol(splits, "tracklet")
    assert protocol.images.query == frames
    assert protocol.rows.query == protocol.rows.gallery == [frames[1], frames[4]]
    assert protocol.row_indices.tolist() == np.repeat(range(4), 3).tolist()


def test_pooled_query_without_cameras_ignores_the_copies_of_all_its_images(tmp_path):
    query = {"features": [[1, 0, 0], [0, 1, 0]], "identities": [1, 1]}
    gallery = {"features": [[1, 0, 0], [0, 1, 0], [1, 1, 9], [0, 0, 1]], "identities": [1, 1, 2, 1]}
    content = score_arrays(tmp_path, [query, gallery], "--protocol", "multi-query")
    assert content["results"]["features"]["none"]["ap"] == [0.5]


def test_prcc_changes_clothes_with_camera_c_alone():
    query = [Record(Path(camera), "1", camera, clothes=clothes) for camera, clothes in ("B1", "C2")]
    splits = Splits("prcc", [], query, [Record(Path("A"), "1", "A", clothes="1")], layout="PRCC")
    assert apply_protocol(splits, "clothes-changing").rows.query == query[1:]


@pytest.mark.parametrize(
    ("protocol", "names"),
    [
        ("tracklet", lambda a, n: f"{a['identities'][n]:04}C{a['cameras'][n]}T{a['tracks'][n] % 10:04}F{n:03}.jpg"),
        ("clothes-changing", lambda a, n: f"{a['identities'][n]:03}_{a['clothes'][n]}_c{a['cameras'][n]}_{n}.png"),
    ],
    ids=["MARS", "LTCC"],
)
def test_benchmark_names_give_tracks_and_clothes(protocol, names, tmp_path):
    sides = generate_arrays()
    named = [{"features": a["features"], "paths": [names(a, n) for n in range(len(a["paths"]))]} for a in sides]
    actual, expected = (score_arrays(tmp_path, files, "--protocol", protocol)["results"] for files in (named, sides))
    assert actual == expected


@pytest.mark.parametrize(("protocol", "label"), [("tracklet", "track"), ("clothes-changing", "clothes")])
def test_missing_labels_raise_error(protocol, label, dataset, weights):
    error = run_failing_cli("test", "--weights", weights, "--root", dataset.root, "--protocol", protocol)
    assert f"needs {label} labels" in error
