"""The inputs that a tracker passes: BGR frames, boxes, and frames without a detection."""

import numpy as np
import pytest
import torch
from PIL import Image

from tlreid_ext import Embedder, UserError
from tlreid_ext.embedding.inputs import crop_boxes

FRAME = np.random.default_rng(0).integers(256, size=(90, 120, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def embedder(weights):
    return Embedder.load(weights, precision="fp32")


def test_bgr_reorders_arrays_and_tensors_only(embedder):
    bgr = FRAME[..., ::-1].copy()
    opaque = np.dstack([bgr, np.full(FRAME.shape[:2], 255, np.uint8)])
    forms = [bgr, opaque, bgr / 255, torch.from_numpy(bgr).permute(2, 0, 1), Image.fromarray(FRAME)]
    assert np.abs(embedder(forms, bgr=True) - embedder(FRAME)).max() < 1e-5
    assert np.abs(embedder(bgr) - embedder(FRAME)).max() > 1e-3


def test_boxes_are_clipped_to_the_frame(embedder):
    boxes = [[-8, -3.5, 30.2, 60], [99.6, 20, 150, 400], [10, 10, 14, 13], [119.8, 5, 130, 9]]
    crops = [FRAME[:60, :30], FRAME[20:, 100:], FRAME[10:13, 10:14], FRAME[5:9, 119:]]
    expected = embedder([Image.fromarray(crop) for crop in crops])
    np.testing.assert_allclose(
        embedder.embed_boxes(FRAME[..., ::-1], torch.tensor(boxes), bgr=True), expected, atol=1e-5
    )
    np.testing.assert_allclose(embedder.embed_boxes(Image.fromarray(FRAME), boxes, bgr=True), expected, atol=1e-5)


def test_empty_input_gives_zero_rows(embedder):
    results = [embedder(images) for images in ([], iter([]), np.empty((0, 64, 32, 3), np.uint8))]
    results += [embedder.embed_boxes(FRAME, boxes) for boxes in ([], np.empty((0, 4)), torch.empty(0, 6))]
    assert {(result.shape, result.dtype.name) for result in results} == {((0, 512), "float32")}


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        ([[0, 0, 9, 9], [130, 0, 150, 9]], r"box 1, .* no area inside the frame of width 120"),
        ([[50, 50, 20, 60]], "box 0"),
        ([[0, 0, np.nan, 9]], "box 0"),
        ([[0, 0, 9, 9, 0.9, 0]], r"shape \(n, 4\)"),
        ([[0.1, 0.1, 0.5, 0.9]], "normalized"),
        ([["left", 0, 9, 9]], "must be numbers"),
    ],
)
def test_invalid_box_raises_user_error(boxes, message):
    with pytest.raises(UserError, match=message):
        crop_boxes(FRAME, boxes)
