"""Images, labels and features in the forms that Python callers pass."""

import subprocess
import sys

import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image, ImageSequence
from support import generate_clustered_features

from tlreid_ext import Embedder, TwoFoldLoss, UserError, evaluate, rerank
from tlreid_ext.data.images import list_images, read_image, read_image_size
from tlreid_ext.embedding.inputs import convert_to_image
from tlreid_ext.ranking.calibration import PairCounts

GRADIENT = np.tile(np.arange(0, 256, 8, dtype=np.uint8), (48, 1))


@pytest.fixture
def float64_default():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def test_each_item_of_an_iterator_is_read_when_it_is_yielded(dataset, weights, tmp_path):
    embedder, images = Embedder.load(weights, precision="fp32"), list(map(read_image, list_images(dataset.query)))
    expected = embedder(images)

    def refill_buffer():
        buffer = np.empty_like(images[0])
        for image in images:
            buffer[:] = image
            yield buffer

    def rewrite_file():
        for image in images:
            image.save(tmp_path / "frame.png")
            yield tmp_path / "frame.png"

    def open_files():
        for path in list_images(dataset.query):
            with Image.open(path) as image:
                yield image

    images[0].save(tmp_path / "frames.tiff", save_all=True, append_images=images[1:])
    with Image.open(tmp_path / "frames.tiff") as frames:
        for iterator in (refill_buffer(), rewrite_file(), open_files(), ImageSequence.Iterator(frames)):
            np.testing.assert_allclose(embedder(iterator), expected, atol=1e-5)


@pytest.mark.parametrize(("dtype", "scale"), [("f4", 1), ("f4", 1 / 255), ("f4", 257), ("i4", 1), ("i4", 257)])
def test_modes_f_and_i_keep_their_values(dtype, scale):
    image = Image.fromarray((GRADIENT * float(scale)).astype(dtype))
    np.testing.assert_array_equal(np.asarray(convert_to_image(image))[..., 0], GRADIENT)
    with pytest.raises(UserError, match="values span"):
        convert_to_image(Image.fromarray(-GRADIENT.astype(dtype)))


def test_narrow_channels_first_crop_is_never_read_as_rgba():
    assert convert_to_image(torch.zeros(3, 40, 4)).size == (4, 40)
    with pytest.raises(UserError, match="could be"):
        convert_to_image(np.zeros((3, 40, 4), np.uint8))


def test_heic_is_read_without_registering_a_plugin(tmp_path):
    pillow_heif.from_pillow(Image.fromarray(GRADIENT).convert("RGB")).save(path := tmp_path / "a.HEIC", quality=95)
    assert list_images(tmp_path) == [path]
    assert read_image_size(path) == GRADIENT.shape
    for content in (None, path.read_bytes()):
        assert np.abs(np.asarray(read_image(path, content), int)[..., 0] - GRADIENT).mean() < 2
    assert "HEIF" not in Image.OPEN


def test_importing_the_reader_adds_no_pillow_warning_filter():
    code = "import warnings, tlreid_ext.data.reader; assert 'Decompression' not in repr(warnings.filters)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("gallery_type", [np.uint64, list])
def test_large_ids_are_compared_exactly(gallery_type):
    base = 1_700_000_000_000_000_000
    assert evaluate([[0.1, 0.2]], np.int64([base + 1]), gallery_type([base, base + 1])).mAP == 0.5


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (([1], np.array([1, np.nan])), "gallery_ids is None, NaN or blank in row 1"),
        ((["a"], ["a", float("nan")]), "gallery_ids .* row 1"),
        ((np.array([" "]), ["a", "b"]), "query_ids .* row 0"),
        (([1], [1, 2], [0], [1, None]), "gallery_cams .* row 1"),
        (([1], np.array([1, 1.7e18])), "cannot hold row 1 exactly"),
    ],
)
def test_missing_label_names_its_row(labels, message):
    with pytest.raises(UserError, match=message):
        evaluate([[0.1, 0.2]], *labels)


def test_cameras_that_are_all_none_are_absent():
    assert not evaluate([[0.1, 0.2]], [1], [1, 2], [None], [None, None]).same_camera_rule


@pytest.mark.parametrize("dtype", [int, str])
def test_junk_scores_as_if_it_were_removed(dtype):
    query, gallery, (query_ids, gallery_ids, query_cams, gallery_cams) = generate_clustered_features(30, 200)
    query_ids[:3], gallery_ids[:50] = -1, -1
    full = query, gallery, query_ids.astype(dtype), gallery_ids.astype(dtype), query_cams, gallery_cams
    clean = [values[3:] if index % 2 == 0 else values[50:] for index, values in enumerate(full)]
    for cuhk03 in (False, True):
        actual, expected = (evaluate(rerank(*case[:2], "none"), *case[2:], cuhk03=cuhk03) for case in (full, clean))
        assert (actual.mAP, *actual.cmc) == pytest.approx((expected.mAP, *expected.cmc))
    assert "50 junk images" in " ".join(actual.notes())
    assert PairCounts(*full).get_rates_at(1.5) == pytest.approx(PairCounts(*clean).get_rates_at(1.5), abs=1e-3)


def test_notes_give_the_range_that_ties_allow():
    query, gallery, labels = generate_clustered_features(30, 200)
    hamming = ((query[:, None] > 0) != (gallery > 0)).sum(2)
    scores = evaluate(hamming, *labels)
    best = evaluate(hamming - 0.5 * (labels[0][:, None] == labels[1]), *labels)
    assert scores.mAP + scores.tie_gain == pytest.approx(best.mAP)
    assert f"{best.mAP:.1%}" in scores.notes()[-1]
    assert best.tie_gain == 0


def test_object_column_of_vectors_is_a_matrix():
    query, gallery, _ = generate_clustered_features(3, 9)
    column = np.fromiter(query, object)  # what np.asarray returns for a pandas column
    np.testing.assert_array_equal(np.asarray(rerank(column, gallery)), np.asarray(rerank(query, gallery)))


def test_losses_accept_lists_and_arrays_under_any_default_dtype(float64_default):
    logits, features, labels = torch.eye(4, 2), torch.eye(4, 8) + 1, [0, 0, 1, 1]
    expected = TwoFoldLoss()(logits, features, torch.tensor(labels))
    assert expected.dtype == torch.float32
    assert TwoFoldLoss()(logits, features, labels) == TwoFoldLoss()(logits, features, np.uint16(labels)) == expected


@pytest.mark.parametrize("method", ["none", "k-reciprocal", "ca-jaccard", "bar", "bar-plus"])
def test_ranking_ignores_the_default_dtype(method, request):
    query, gallery, labels = generate_clustered_features(100, 1000, identity_count=100, width=160)
    options = {"query_cams": labels[2], "gallery_cams": labels[3], "query_masked": query, "gallery_masked": gallery}
    expected = evaluate(rerank(query, gallery, method, **options), *labels).mAP
    request.getfixturevalue("float64_default")
    assert evaluate(rerank(query, gallery, method, **options), *labels).mAP == pytest.approx(expected, abs=1e-6)


def test_embedder_ignores_the_default_dtype(dataset, weights, lite_weights, request):
    expected = [Embedder.load(path, precision="fp32")(dataset.query) for path in (weights, lite_weights)]
    request.getfixturevalue("float64_default")
    actual = [Embedder.load(path, precision="fp32")(dataset.query) for path in (weights, lite_weights)]
    np.testing.assert_allclose(np.hstack(actual), np.hstack(expected), atol=1e-5)
