import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from support import DEVICES, compute_squared_distances, generate_clustered_features

from tlreid_ext import evaluate
from tlreid_ext.data.records import Record, Splits
from tlreid_ext.embedding.embedder import EmbeddingResult
from tlreid_ext.evaluation import label_errors
from tlreid_ext.evaluation.diagnostics import compute_diagnostics
from tlreid_ext.evaluation.label_errors import find_label_errors
from tlreid_ext.evaluation.scoring import Evaluation
from tlreid_ext.evaluation.settings import EvaluationSettings

QUERY_COUNT, CPU = 60, torch.device("cpu")


def generate_records(noise):
    query, gallery, labels = generate_clustered_features(QUERY_COUNT, 300, noise=noise)
    rows = enumerate(zip(np.concatenate(labels[:2]), np.concatenate(labels[2:]), strict=True))
    records = [Record(Path(f"{i}.jpg"), str(name), str(camera), clothes=str(i % 3)) for i, (name, camera) in rows]
    return records, np.concatenate([query, gallery])


def create_evaluation(records, features, device=CPU, query_count=QUERY_COUNT, **settings):
    splits = Splits("data", [], records[:query_count], records[query_count:])
    embedded = EmbeddingResult([record.path for record in records], features, None, 0, [])
    return Evaluation(splits, EvaluationSettings(**settings), embedded, torch.device(device))


@pytest.mark.parametrize("device", DEVICES)
def test_camera_pair_scores_equal_scores_of_the_subsets(device):
    records, features = generate_records(noise=1.5)
    evaluation = create_evaluation(records, features, device, ap_rule="trapezoid")
    distances = compute_squared_distances(features, features)
    pairs = compute_diagnostics(evaluation).camera_pairs
    assert [pair.query_camera + pair.gallery_camera for pair in pairs] == ["01", "02", "10", "12", "20", "21"]
    for pair in pairs:
        rows = [i for i in range(QUERY_COUNT) if records[i].camera == pair.query_camera]
        columns = [i for i in range(QUERY_COUNT, len(records)) if records[i].camera == pair.gallery_camera]
        identities = ([records[i].identity for i in side] for side in (rows, columns))
        expected = evaluate(distances[np.ix_(rows, columns)], *identities, ap_rule="trapezoid")
        assert (pair.mAP, pair.rank1) == pytest.approx((expected.mAP, expected.cmc[0]))
        assert pair.queries == len(rows) - expected.skipped_queries


@pytest.mark.parametrize("protocol", ["standard", "clothes-changing"])
def test_pair_distances_equal_a_reference_loop(protocol):
    records, features = generate_records(noise=1.5)
    records[-1] = records[-1]._replace(identity="-1")
    true, false = [], []
    for row, query in enumerate(records[:QUERY_COUNT]):
        for column, image in enumerate(records[QUERY_COUNT:-1], QUERY_COUNT):
            distance = np.square(features[row] - features[column]).sum()
            if image.identity != query.identity:
                false.append(distance)
            elif image.camera != query.camera and (protocol == "standard" or image.clothes != query.clothes):
                true.append(distance)
    content = compute_diagnostics(create_evaluation(records, features, protocol=protocol)).as_dict()
    actual = json.loads(json.dumps(content, allow_nan=False))["distances"]
    for name, distances in (("true_pairs", true), ("false_pairs", false)):
        assert sum(actual[name]) == len(distances)
        np.testing.assert_allclose(actual[name], np.histogram(distances, actual["bin_edges"])[0], atol=1)
    assert actual["threshold"] == pytest.approx(sorted(false)[len(false) // 1000], abs=1e-4)
    assert actual["true_match_rate"] == pytest.approx(np.mean(np.array(true) < actual["threshold"]), abs=2e-3)
    assert actual["false_match_rate"] == pytest.approx(1e-3, abs=1e-4)


def test_one_identity_without_cameras_has_empty_diagnostics():
    records = [Record(Path(f"{index}.jpg"), "Ana") for index in range(3)]
    content = compute_diagnostics(create_evaluation(records, np.eye(3, dtype="f"), query_count=1)).as_dict()
    assert content == {"camera_pairs": [], "distances": None, "label_errors": {"images": [], "identities": []}}


def test_correct_labels_have_no_suspects():
    assert find_label_errors(*generate_records(noise=0.5), CPU) == label_errors.LabelErrors()


@pytest.mark.parametrize("device", DEVICES)
def test_changed_labels_are_found_with_their_true_identities(device, monkeypatch):
    monkeypatch.setattr(label_errors, "_MIN_CANDIDATES", 1)  # 5% of the images remain candidates
    records, features = generate_records(noise=0.5)
    expected = {records[row].path: records[row].identity for row in range(0, len(records), 40)}
    for row in range(0, len(records), 40):
        records[row] = records[row]._replace(identity=str((int(records[row].identity) + 1) % 12))
    suspects = find_label_errors(records, features, torch.device(device)).images
    assert {suspect.record.path: suspect.suggested_identity for suspect in suspects} == expected
    for suspect in suspects:
        assert {record.identity for record in suspect.suggested_examples} == {suspect.suggested_identity}
        assert {record.identity for record in suspect.labeled_examples} == {suspect.record.identity}
        assert suspect.record not in suspect.labeled_examples


def test_junk_is_ignored_and_a_repeated_image_is_reported_once():
    records, features = generate_records(noise=0.5)
    records[0] = records[0]._replace(identity="-1")
    records[1] = records[1]._replace(identity=str((int(records[1].identity) + 1) % 12))
    errors = find_label_errors([*records, records[1]], np.concatenate([features, features[1:2]]), CPU)
    assert [suspect.record for suspect in errors.images] == [records[1]]


@pytest.mark.parametrize("renamed_count", [1, 12])
def test_one_person_under_two_names_is_found_despite_distractors(renamed_count):
    records, features = generate_records(noise=0.5)
    for row in [row for row, record in enumerate(records) if record.identity == "3"][:renamed_count]:
        records[row] = records[row]._replace(identity="alias")
    records += [Record(Path(f"distractor{index}.jpg"), "distractors") for index in range(50)]
    features = np.concatenate([features, np.random.default_rng(1).normal(size=(50, 24)).astype("f")])
    (pair,) = find_label_errors(records, features, CPU).identities
    first, second = (features[[record.identity == name for record in records]] for name in ("3", "alias"))
    distance = pytest.approx(compute_squared_distances(first, second).mean(), abs=1e-4)
    assert pair == replace(pair, identities=("3", "alias"), distance=distance)
