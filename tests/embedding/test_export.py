"""`tlreid export`, for other programs and in int8."""

import json
from functools import cache

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from support import run_cli, run_failing_cli

from tlreid_ext import Embedder, UserError
from tlreid_ext.data.images import list_images, read_image, resize_image
from tlreid_ext.embedding import export, tracing
from tlreid_ext.embedding.trained_model import TrainedModel
from tlreid_ext.model.preprocessing import Preprocessing


@pytest.fixture(scope="module")
def paths(dataset):
    return list_images(dataset.query)[:5]


@pytest.fixture(scope="module", autouse=True)
def _trace_once():
    """Trace each model once for all tests of this module."""
    models = {}
    trace = cache(lambda fingerprint: tracing.trace_model(models[fingerprint], (1, 3)))

    def trace_model(model, batch_sizes):
        models[model.fingerprint] = model
        return trace(model.fingerprint)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(export, "trace_model", trace_model)
        yield


def run_graph(path, inputs):
    return onnxruntime.InferenceSession(path).run(None, {"pictures": np.ascontiguousarray(inputs, np.float32)})[0]


def read_inputs(paths, size, mean, std):
    pixels = np.stack([resize_image(read_image(path), size) for path in paths])
    return ((pixels / 255 - mean) / std).transpose(0, 3, 1, 2)


def test_graph_outside_tolerance_is_rejected(weights):
    network, _ = export.trace_model(TrainedModel.load(weights), ())
    inputs = tracing.generate_images(3, (64, 32)).numpy()
    with pytest.raises(UserError, match="differs from PyTorch"):
        tracing.check_graph(network, inputs, network.run(inputs)[[0, 2, 1]], (1, 3))


def test_graph_runs_at_any_batch_size_from_its_metadata(lite_weights, paths, tmp_path):
    run_cli("export", "--weights", lite_weights, "--out", path := tmp_path / "model.onnx")
    embedder = Embedder.load(path)
    height, width, mean, std = (
        json.loads(embedder.model.network.metadata[key]) for key in ("height", "width", "mean", "std")
    )
    expected = Embedder.load(lite_weights, precision="fp32")(paths)
    np.testing.assert_allclose(run_graph(path, read_inputs(paths, (height, width), mean, std)), expected, atol=1e-4)
    np.testing.assert_allclose(embedder(paths), expected, atol=1e-4)
    assert b"site-packages" not in embedder.model.network.content
    with pytest.raises(UserError, match="--no-flip"):
        Embedder.load(path, flip=False)


@pytest.mark.parametrize(
    ("target", "size", "mean", "std"),
    [
        ("ultralytics", (224, 224), 0, 1),
        ("ultralytics", (64, 32), 0, 1),
        ("boxmot", (256, 128), Preprocessing.mean, Preprocessing.std),
    ],
)
def test_target_graph_takes_the_trackers_input(target, size, mean, std, weights, paths, tmp_path):
    run_cli("export", "--weights", weights, "--target", target, "--out", path := tmp_path / "model.onnx")
    images = torch.from_numpy(read_inputs(paths, size, 0, 1))
    expected = Embedder.load(weights)(F.interpolate(images, (64, 32), mode="bilinear", antialias=True))
    assert np.vecdot(run_graph(path, read_inputs(paths, size, mean, std)), expected).min() > 0.999
    if size != (224, 224):
        assert np.vecdot(Embedder.load(path)(paths), expected).min() > 0.999


def test_int8_transformer_is_checked_on_the_users_images(lite_weights, paths, tmp_path):
    (tmp_path / "list.csv").write_text("\n".join(["path", *map(str, paths[:2])]))
    options = "--int8", "--images", tmp_path / "list.csv", "--out", tmp_path / "model.onnx"
    assert "the matrix products. On 2 of your images" in run_cli("export", "--weights", lite_weights, *options)
    assert (tmp_path / "model.onnx").stat().st_size < lite_weights.stat().st_size / 3


def test_int8_without_images_quantizes_the_stored_weights(weights, paths, tmp_path):
    output = run_cli("export", "--weights", weights, "--int8", "--out", path := tmp_path / "model.onnx")
    assert "stored weights only" in output
    assert "synthetic images" in output
    assert 0.99 < np.vecdot(Embedder.load(path)(paths), Embedder.load(weights)(paths)).min() < 1 - 1e-6


def test_int8_convolutions_are_calibrated_on_held_out_images(weights, dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "MIN_MEAN_SIMILARITY", 0.8)
    monkeypatch.setattr(export, "MIN_SIMILARITY", 0.7)
    options = "--int8", "--images", dataset.train, "--target", "ultralytics", "--out", tmp_path / "model.onnx"
    assert "activations. On 24 of your images" in run_cli("export", "--weights", weights, *options)


def test_inaccurate_int8_graph_is_not_written(weights, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "MIN_MEAN_SIMILARITY", 1 - 1e-6)
    error = run_failing_cli("export", "--weights", weights, "--int8", "--out", tmp_path / "model.onnx")
    assert "cosine similarity" in error
    assert not list(tmp_path.iterdir())
