"""bar-plus treats the queries as a camera of their own only if a camera, and not their people, sets them apart."""

import numpy as np
import pytest
import torch
from support import DEVICES

from tlreid_ext import evaluate, rerank
from tlreid_ext.ranking import bar_plus

WIDTH = 64


def generate_sides(query_ids, gallery_ids, offset, noise=0.8):
    """Return query and gallery features, of which the queries have a camera offset of the relative length `offset`."""
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(200, WIDTH))
    query, gallery = (centers[ids] + noise * rng.normal(size=(len(ids), WIDTH)) for ids in (query_ids, gallery_ids))
    return query + offset * rng.normal(size=WIDTH), gallery


@pytest.fixture
def decisions(monkeypatch):
    """The results of each call of `has_domain_shift`."""
    results, has_domain_shift = [], bar_plus.has_domain_shift

    def record_decision(*arguments):
        results.append(has_domain_shift(*arguments))
        return results[-1]

    monkeypatch.setattr(bar_plus, "has_domain_shift", record_decision)
    return results


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("queries_each", "gallery_each"), [(4, 8), (8, 4)])
def test_queries_from_another_camera_score_as_with_camera_ids(device, queries_each, gallery_each, monkeypatch):
    query_ids, gallery_ids = (np.arange(100).repeat(count) for count in (queries_each, gallery_each))
    query, gallery = generate_sides(query_ids, gallery_ids, offset=1.0, noise=1.3)
    cameras = {"query_cams": np.zeros_like(query_ids), "gallery_cams": np.ones_like(gallery_ids)}

    def compute_map(**options):
        ranking = rerank(query, gallery, "bar-plus", device=device, **options)
        return evaluate(ranking, query_ids, gallery_ids, *cameras.values()).mAP

    expected = compute_map(**cameras)
    assert compute_map() == pytest.approx(expected, abs=0.001)
    monkeypatch.setattr(bar_plus, "has_domain_shift", lambda *arguments: False)
    assert compute_map() < expected - 0.03


@pytest.mark.parametrize(
    ("query_ids", "gallery_ids", "offset"),
    [
        pytest.param(np.arange(100).repeat(4), np.arange(100).repeat(8), 0, id="one population"),
        pytest.param(np.arange(120).repeat(6), np.arange(60, 180).repeat(6), 0, id="open set"),
        pytest.param(np.arange(3).repeat(200), np.r_[np.arange(3).repeat(200), np.arange(200)], 1, id="long tracks"),
        pytest.param(np.arange(20), np.arange(100).repeat(8), 1, id="few queries"),
    ],
)
def test_other_differences_between_the_sides_are_no_domain_shift(query_ids, gallery_ids, offset, decisions):
    rerank(*generate_sides(query_ids, gallery_ids, offset), "bar-plus")
    assert decisions == [False]


def test_masked_view_does_not_hide_the_shift(decisions):
    ids = np.arange(100).repeat(4)
    query_masked, gallery_masked = generate_sides(ids, ids, offset=0, noise=0.5)
    rerank(*generate_sides(ids, ids, offset=1.0), "bar-plus", query_masked=query_masked, gallery_masked=gallery_masked)
    assert decisions == [True]


def test_informative_camera_ids_are_not_split(decisions):
    ids = np.arange(100).repeat(4)
    cameras = torch.arange(400) % 2
    rerank(*generate_sides(ids, ids, offset=1.0), "bar-plus", query_cams=cameras, gallery_cams=cameras)
    assert decisions == []
