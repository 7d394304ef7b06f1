"""Paired comparisons, sweeps, and means over the splits of a small benchmark."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from evaluation_support import generate_arrays, run_with_json, save_arrays, score_arrays
from PIL import Image
from support import DEVICES, STOCK_MODEL, run_cli, run_failing_cli

from tlreid_ext import evaluate, rerank
from tlreid_ext.data.images import list_images
from tlreid_ext.embedding.trained_model import TrainedModel
from tlreid_ext.evaluation.bootstrap import compute_paired_difference
from tlreid_ext.evaluation.feature_scoring import evaluate_feature_files
from tlreid_ext.evaluation.sensitivity import run_sweep
from tlreid_ext.evaluation.settings import EvaluationSettings
from tlreid_ext.model.training_record import extend_training_record
from tlreid_ext.ranking import k_reciprocal
from tlreid_ext.ranking.sweep import SweepGrid


def test_feature_comparison_pairs_queries_by_path(tmp_path):
    first, second = generate_arrays(noise=1.0), generate_arrays(seed=1, noise=2.0)
    expected = [score_arrays(tmp_path, sides)["results"]["features"]["none"] for sides in (first, second)]
    reordered = [{name: values[::-1] for name, values in arrays.items()} for arrays in second]
    content = score_arrays(tmp_path, first, "--compare-features", *save_arrays(tmp_path, reordered, "other-"))
    comparison = content["comparison"]["features"]
    assert (comparison["first"], comparison["second"]) == ("query.npz", "other-query.npz")
    assert comparison["second_results"]["none"]["ap"] == pytest.approx(expected[1]["ap"])
    aps, differences = [np.array(result["ap"]) for result in expected], comparison["differences"]["none"]
    mean, low, high = compute_paired_difference(*aps, first[0]["identities"])
    assert differences["mAP"]["difference"] == pytest.approx(mean)
    assert differences["mAP"]["interval"] == pytest.approx([low, high])
    assert 0 < low < mean < high
    assert differences["mAP"]["better_queries"] == (aps[0] > aps[1]).sum()
    assert differences["rank1"]["difference"] == pytest.approx(expected[0]["rank1"] - expected[1]["rank1"])


@pytest.mark.parametrize(("side", "message"), [(0, "do not list the same queries"), (1, "needs the same gallery")])
def test_comparison_of_other_images_raises_error(side, message, tmp_path):
    sides = generate_arrays()
    files = save_arrays(tmp_path, sides)
    sides[side] = {name: values[1:] for name, values in sides[side].items()}
    other_files = save_arrays(tmp_path, sides, "other-")
    assert message in run_failing_cli("test", "--features", *files, "--compare-features", *other_files)


def test_checkpoint_comparison_equals_separate_runs(dataset, weights, tmp_path):
    model, other_weights = TrainedModel.load(weights), tmp_path / "other.pth"
    next(model.network.parameters()).data.neg_()
    model.save(other_weights)
    options = "--root", dataset.root, "--precision", "fp32"
    content = run_with_json(tmp_path, "--weights", weights, "--compare", other_weights, *options)
    second = run_with_json(tmp_path, "--weights", other_weights, *options)
    comparison = content["comparison"]["market1501"]
    assert comparison["second_results"] != content["results"]["market1501"]
    assert comparison["second_results"] == second["results"]["market1501"]
    assert content["compared_model"] == second["model"]
    scores = [run["results"]["market1501"]["none"]["mAP"] for run in (content, second)]
    assert comparison["differences"]["none"]["mAP"]["difference"] == pytest.approx(scores[0] - scores[1])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["k-reciprocal", "ca-jaccard", "bar", "bar-plus"])
def test_sweep_equals_separate_runs_and_searches_once(method, device, tmp_path, monkeypatch):
    settings = EvaluationSettings(method, protocol="clothes-changing", has_masked_features=True)
    result = evaluate_feature_files(*save_arrays(tmp_path, generate_arrays()), settings, torch.device(device))
    searches, find_neighbors = [], k_reciprocal.find_neighbors
    monkeypatch.setattr(k_reciprocal, "find_neighbors", lambda *a, **k: searches.append(1) or find_neighbors(*a, **k))
    is_shared = method != "bar-plus"
    points = run_sweep(result, SweepGrid((3, 14), (1, 5) if is_shared else (2,), (0.4,))).points
    assert len(searches) == 1 or not is_shared
    for point in points:
        options = result.get_rerank_arguments() | {"k1": point.k1, "k2": point.k2, "jaccard_weight": 0.4}
        expected = evaluate(rerank(method=method, **options), **result.get_labels())
        assert (point.mAP, point.rank1) == pytest.approx((expected.mAP, expected.cmc[0]), abs=1e-4)


def test_sweep_command_includes_the_default_setting(tmp_path):
    arguments = "--features", *save_arrays(tmp_path, generate_arrays()), "--rerank", "bar"
    content = run_with_json(tmp_path, *arguments, "--sweep-k1", "5,20")
    points = {(p["k1"], p["k2"], p["jaccard_weight"]): p["mAP"] for p in content["sweep"]["features"]}
    assert len(points) == len(set(points.values())) == 18
    assert points[20, 6, 0.7] == pytest.approx(content["results"]["features"]["bar"]["mAP"], abs=1e-4)
    assert "lambda must be between 0 and 1" in run_failing_cli("test", *arguments, "--sweep-lambda", "0.5,2")


@pytest.fixture
def viper_root(dataset, tmp_path):
    for camera, paths in (("cam_a", list_images(dataset.query)), ("cam_b", list_images(dataset.gallery)[::-2])):
        (directory := tmp_path / "viper" / "VIPeR" / camera).mkdir(parents=True)
        for index, path in enumerate(paths):
            Image.open(path).save(directory / f"{index:03}_0.bmp")
    return tmp_path


def test_small_benchmark_reports_the_mean_over_its_splits(viper_root, weights, tmp_path):
    arguments = "--weights", weights, "--precision", "fp32", "--root", viper_root, "-t", "viper"
    result = run_with_json(tmp_path, *arguments)["results"]["viper"]["none"]
    runs = [run_with_json(tmp_path, *arguments, "data.split_id", index)["results"]["viper"]["none"] for index in (0, 1)]
    values = [split["mAP"] for split in result["splits"]]
    assert "splits" not in runs[0]
    assert (len(values), values[0]) == (10, pytest.approx(np.mean([run["mAP"] for run in runs])))
    assert (result["mAP"], result["std"]["mAP"]) == pytest.approx((np.mean(values), np.std(values, ddof=1)))
    assert result["std"]["mAP"] > 0


def test_model_trained_on_a_small_benchmark_is_scored_on_its_own_split(viper_root, weights, stock_weights):
    arguments = "test", "--root", viper_root, "--weights"
    assert "one split only" in run_cli(
        *arguments, stock_weights, "--model", STOCK_MODEL, "-s", "viper", "--input-size", "64x32"
    )
    model = TrainedModel.load(weights)
    train = json.loads((viper_root / "viper" / "splits.json").read_text())[0]["train"]
    extend_training_record(model.network, [Path(path) for path, *_ in train], {})
    model.save(viper_root / "model.pth")
    assert "one split only" in run_cli(*arguments, viper_root / "model.pth", "-t", "viper")


def test_video_benchmark_is_scored_by_tracklet(dataset, weights, tmp_path):
    directory, paths = tmp_path / "prid2011", iter(list_images(dataset.train))
    for camera, person, frame in itertools.product("ab", "pqr", range(2)):
        (track := directory / "prid_2011" / "multi_shot" / f"cam_{camera}" / person).mkdir(parents=True, exist_ok=True)
        Image.open(next(paths)).save(track / f"{frame}.png")
    (directory / "splits_prid2011.json").write_text(json.dumps([{"train": ["p"], "test": ["q", "r"]}] * 10))
    arguments = "test", "--weights", weights, "--root", tmp_path, "-t", "prid2011"
    assert "--protocol tracklet" in run_failing_cli(*arguments)
    output = run_cli(*arguments, "--protocol", "tracklet")
    assert all(text in output for text in ("2 queries, 2 gallery tracks", "(8 images)", "over 10 splits."))


def test_page_of_feature_files_has_the_comparison_and_the_sweep(tmp_path):
    first, second = (save_arrays(tmp_path, generate_arrays(seed), f"{seed}-") for seed in (0, 1))
    options = "--protocol", "tracklet", "--sweep-k1", "5", "--html", tmp_path / "page.html"
    content = run_with_json(tmp_path, "--features", *first, "--compare-features", *second, *options)
    page = (tmp_path / "page.html").read_text("utf-8")
    assert all(text in page for text in ("Paired differences", "at k1 5", "1-gallery.npz"))
    assert str(tmp_path) not in page
    assert content["diagnostics"]["features"]["camera_pairs"]
