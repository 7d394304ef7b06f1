from unittest import mock

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from support import DEVICES, generate_clustered_features, run_cli, run_failing_cli

from tlreid_ext import UserError, register_reranker, rerank
from tlreid_ext.ranking.methods import METHODS

QUERY, GALLERY, LABELS = generate_clustered_features(5, 20)


@pytest.fixture(autouse=True)
def _restore_methods():
    with mock.patch.dict(METHODS):
        yield


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "function",
    [
        lambda query, gallery: cdist(query, gallery, "sqeuclidean"),
        lambda query, gallery, device: 2 - 2 * query @ gallery.T.to(device),
        lambda query, gallery, **options: rerank(query, gallery, "none"),
    ],
)
def test_registered_function_receives_unit_features(function, device):
    register_reranker("mine", function)
    actual = np.asarray(rerank(3 * QUERY, GALLERY, "mine", device=device))
    np.testing.assert_allclose(actual, np.asarray(rerank(QUERY, GALLERY, "none")), atol=1e-5)


def test_registered_function_receives_the_keywords_that_it_declares():
    def penalize_same_camera(query, gallery, query_cams, gallery_cams, k1=7):
        return k1 * (query_cams[:, None] == gallery_cams)

    register_reranker("mine", penalize_same_camera, needs_cameras=True)
    actual = np.asarray(rerank(QUERY, GALLERY, "mine", query_cams=LABELS[2], gallery_cams=LABELS[3], k2=3))
    np.testing.assert_array_equal(actual, 7 * (LABELS[2][:, None] == LABELS[3]))
    with pytest.raises(UserError, match="needs query_cams"):
        rerank(QUERY, GALLERY, "mine")


@pytest.mark.parametrize(
    ("result", "message"), [(np.ones((20, 5)), "must return shape"), (np.full((5, 20), np.nan), "NaN")]
)
def test_invalid_result_raises_error(result, message):
    register_reranker("mine", lambda query, gallery: result)
    with pytest.raises(UserError, match=message):
        rerank(QUERY, GALLERY, "mine")


def test_builtin_name_cannot_be_replaced():
    with pytest.raises(UserError, match="built in"):
        register_reranker("bar", cdist)


def test_command_runs_a_registered_method_only_if_its_needs_are_met(weights, dataset):
    register_reranker(
        "masked", lambda _, __, query_masked, gallery_masked: cdist(query_masked, gallery_masked), needs_masks=True
    )
    arguments = "test", "--weights", weights, "--root", dataset.root, "--rerank"
    assert "\nmasked " not in run_cli(*arguments, "all")
    assert "\nmasked " in run_cli(*arguments, "masked", "--masks", dataset.masks)
    assert "masked needs masks" in run_failing_cli(*arguments, "masked")
