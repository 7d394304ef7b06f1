"""Calibration, and the match decisions of a search."""

import json
import shutil
from dataclasses import asdict
from itertools import combinations
from math import comb
from pathlib import Path

import numpy as np
import pytest
from gallery_support import create_feature_gallery, create_linear_embedder
from PIL import Image
from support import STOCK_MODEL, run_cli, run_failing_cli

from tlreid_ext import Embedder, Gallery, UserError
from tlreid_ext.data.images import list_images
from tlreid_ext.ranking import impostor_rates
from tlreid_ext.ranking.calibration import Calibration, PairCounts


def generate_people(person_count, image_count, seed):
    """Return unit features and identities. Images of one person are close, so false matches come in clusters."""
    rng, identities = np.random.default_rng(seed), np.arange(person_count).repeat(image_count)
    features = rng.normal(size=(person_count, 24))[identities] + 0.45 * rng.normal(size=(len(identities), 24))
    return (features / np.linalg.norm(features, axis=1, keepdims=True)).astype(np.float32), identities


def calibrate_on_people(person_count, seed=0):
    features, identities = generate_people(person_count, 6, seed)
    return PairCounts(features[::2], features[1::2], identities[::2], identities[1::2]).calibrate(0.01)


@pytest.mark.parametrize("seed", range(3))
def test_rate_holds_for_a_whole_search_and_is_not_wasted(seed):
    calibration, impostors = calibrate_on_people(300, seed), generate_people(5000, 1, 100)[0]
    rates = []
    for person_count, image_count in (100, 1), (1000, 1), (100, 10), (50, 40):
        features = generate_people(person_count, image_count, 101)[0]
        threshold = calibration.get_search_threshold(len(features), person_count).distance
        rates.append(np.mean(2 - 2 * (impostors @ features.T).max(1) <= threshold))
    assert max(rates) < 0.02
    assert np.mean(rates) > 0.002


def test_too_few_people_give_no_decision_and_the_required_count():
    calibration = calibrate_on_people(100)
    threshold = calibration.get_search_threshold(1000, 1000)
    assert threshold.distance is None
    assert "needs a calibration on 283 people, and it has 100; calibrate on 183 more" in threshold.note
    assert calibration.find_max_gallery_size() == 25
    assert calibrate_on_people(283).find_max_gallery_size() >= 1000


def test_pair_calibration_is_used_only_within_its_data():
    calibration = calibrate_on_people(100)
    stored = Calibration(**{key: asdict(calibration)[key] for key in ("false_match_rate", "rates", "distances")})
    assert stored.get_search_threshold(10, 10).distance < stored.get_threshold(10) < stored.get_threshold()
    assert stored.get_search_threshold(1000, 1000).distance is None


@pytest.mark.parametrize("sample_size", [1, 2, 4])
def test_first_match_probabilities_equal_enumeration(sample_size):
    nearest_ranks = [min(sample) for sample in combinations(range(6), sample_size)]
    expected = np.bincount(nearest_ranks, minlength=6) / comb(6, sample_size)
    np.testing.assert_allclose(impostor_rates._tabulate_first_match_probabilities(6, sample_size)[6], expected)


def test_threshold_tightens_and_ends_as_the_gallery_grows(tmp_path):
    features = generate_people(1000, 1, 1)[0]
    gallery, thresholds = create_feature_gallery(tmp_path, features[:2], calibrate_on_people(100)), []
    for rows in slice(2, 20), slice(20, 1000):
        thresholds.append(gallery.threshold)
        gallery.add_features(features[rows])
    assert thresholds[0] > thresholds[1]
    (result,) = gallery.search_features(features[:1])
    assert (gallery.threshold, result.nearest[0].same_person, result.no_match) == (None, None, False)
    assert "183 more" in result.note


@pytest.mark.parametrize("method", ["k-reciprocal", "bar-plus"])
def test_every_method_gives_the_plain_decision(method, tmp_path):
    features = generate_people(60, 6, 2)[0]
    gallery = create_feature_gallery(tmp_path, features[:240:2], track=range(120))
    gallery.threshold, queries = 0.25, features[1::4]

    def list_accepted(results):
        return [{match.track for match in result.nearest if match.same_person} for result in results]

    expected = list_accepted(gallery.search_features(queries, 120))
    results = gallery.search_features(queries, 120, method)
    assert list_accepted(results) == expected
    assert all(match.same_person == (match.distance <= 0.25) for result in results for match in result.nearest)
    assert [not result.no_match for result in gallery.search_features(queries, 1, method)] == list(map(bool, expected))
    assert 0.2 < np.mean(list(map(bool, expected))) < 0.8


def test_gallery_calibrates_on_itself_to_identify(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(302, 8, 8, 3), dtype=np.uint8)
    gallery = Gallery.create(tmp_path, create_linear_embedder())
    gallery.add_images(images[:10], identity=range(10))
    with pytest.raises(UserError, match=r"needs at least 250 identities .* add 240 more"):
        gallery.identify_images(images[0])
    assert "needs at least" in run_failing_cli("calibrate", "--gallery", tmp_path)
    gallery.add_images(images[10:300], identity=range(10, 300))
    assert gallery.identify_images(images[298:], camera="hall") == ["298", "299", None, None]
    strict_threshold = Gallery(tmp_path).threshold
    assert "in 10% of searches" in run_cli("calibrate", "--gallery", tmp_path, "--false-match-rate", 0.1)
    assert gallery.threshold > strict_threshold


def test_calibration_sets_same_person_and_no_match(weights, dataset, tmp_path):
    calibrated, first = Path(shutil.copy(weights, tmp_path / "model.pth")), list_images(dataset.gallery)[0]
    Image.new("RGB", (64, 128), "magenta").save(impostor := tmp_path / "stranger.png")
    calibrate = "calibrate", "--weights", calibrated, "--root", dataset.root
    index = "index", dataset.gallery, "--weights", calibrated, "--out", tmp_path / "gallery"
    search = "search", first, impostor, "--gallery", tmp_path / "gallery", "--json", tmp_path / "matches.json"
    run_cli(*index)
    assert "No verdict" in run_cli("compare", first, first, "--weights", calibrated)
    assert "needs 1,000 pairs" in run_failing_cli(*calibrate)
    assert "Threshold" in run_cli(*calibrate, "--false-match-rate", 0.05)
    assert "same person" in run_cli("compare", first, first, "--weights", calibrated)
    assert "different people" in run_cli("compare", first, impostor, "--weights", calibrated)
    assert "No verdict" in run_cli("compare", first, first, "--weights", calibrated, "--flip")
    assert "0 embedded" in run_cli(*index)
    assert "no decisions, because a false-match rate of 5%" in run_cli(*search)

    run_cli(*calibrate, "--false-match-rate", 0.5, "--flip")
    assert "0 embedded" in run_cli(*index)  # the model's flip setting is unchanged
    run_cli(*search)
    known, unknown = json.loads((tmp_path / "matches.json").read_text())
    assert (known["matches"][0]["same_person"], known["identity"]) == (True, str(int(first.name[:4])))
    assert (unknown["matches"], unknown["no_match"], len(unknown["nearest"])) == ([], True, 10)
    calibration = Embedder.load(calibrated).model.calibration
    assert calibration.get_other_flip().get_other_flip() == calibration != calibration.get_other_flip()


def test_calibration_copies_a_stock_checkpoint_and_uses_every_unseen_person(stock_weights, weights, dataset, tmp_path):
    images, output_path = shutil.copytree(dataset.gallery, tmp_path / "images"), tmp_path / "model.pth"
    arguments = "calibrate", "--root", images, "--false-match-rate", 0.9
    assert "give --weights" in run_failing_cli(*arguments, "--out", output_path)
    arguments += "--weights", stock_weights, "--model", STOCK_MODEL
    assert "--out" in run_failing_cli(*arguments)
    run_cli(*arguments, "--out", output_path)
    calibration = Embedder.load(output_path).model.calibration
    assert (calibration.false_match_rate, calibration.person_count) == (0.9, 6)
