"""ONNX files as weights, the switch to ONNX Runtime, and int8."""

import os
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx.helper import make_graph, make_model, make_node, make_opsetid, make_tensor_value_info
from onnx.numpy_helper import from_array
from support import run_cli, run_failing_cli

from tlreid_ext import Embedder, Gallery, UserError
from tlreid_ext.data.images import list_images, read_image, resize_image
from tlreid_ext.embedding import backend, graph_cache, tracing
from tlreid_ext.embedding.static_swin import specialize_swin
from tlreid_ext.embedding.trained_model import TrainedModel, build_network
from tlreid_ext.model import backbone
from tlreid_ext.model.preprocessing import Preprocessing

PROJECTION = np.random.default_rng(0).normal(size=(3 * 64 * 32, 16)).astype(np.float32)


def write_foreign_graph(path, input_shape=("N", 3, 64, 32), row_count=-1, output_shape=(-1, 16), dtype="f4", **options):
    """Write a linear map of the pixels, as another exporter might declare it."""
    permutation = [0, 3, 1, 2] if input_shape[-1] == 3 else [0, 1, 2, 3]
    nodes = [
        make_node("Cast", ["images"], ["floats"], to=onnx.TensorProto.FLOAT),
        make_node("Transpose", ["floats"], ["planes"], perm=permutation),
        make_node("Reshape", ["planes", "row_shape"], ["rows"]),
        make_node("MatMul", ["rows", "projection"], ["products"]),
        make_node("Reshape", ["products", "output_shape"], ["output"]),
    ]
    constants = {"projection": PROJECTION, "row_shape": [row_count, len(PROJECTION)], "output_shape": output_shape}
    graph = make_graph(
        nodes,
        "foreign",
        [make_tensor_value_info("images", onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), input_shape)],
        [make_tensor_value_info("output", onnx.TensorProto.FLOAT, None)],
        [from_array(np.asarray(values), name) for name, values in constants.items()],
    )
    onnx.save(make_model(graph, opset_imports=[make_opsetid("", 17)], ir_version=8), path, **options)
    return path


def compute_foreign_features(paths, flip=False):
    pixels = np.stack([resize_image(read_image(path), (64, 32)) for path in paths]) / 255
    inputs = ((pixels - Preprocessing.mean) / Preprocessing.std).transpose(0, 3, 1, 2)
    features = (inputs + flip * inputs[..., ::-1]).reshape(len(paths), -1) @ PROJECTION
    return features / np.linalg.norm(features, axis=1, keepdims=True)


@pytest.fixture(scope="module")
def paths(dataset):
    return list_images(dataset.query)


@pytest.fixture
def two_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(thread_count)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"input_shape": (1, 3, 64, 32)},
        {"input_shape": (5, 3, 64, 32)},
        {"input_shape": ("N", 64, 32, 3)},
        {"input_shape": ("N", 3, "H", "W")},
        {"row_count": 1},
        {"output_shape": (-1, 16, 1, 1)},
        {"dtype": "f2"},
        {"save_as_external_data": True, "location": "model.onnx.data"},
    ],
)
def test_foreign_graph_is_fed_as_torchreids_export(options, paths, tmp_path, two_threads):
    path = write_foreign_graph(tmp_path / "model.onnx", **options)
    input_size = (64, 32) if "H" in options.get("input_shape", ()) else None
    for flip, count in ((False, 12), (True, 1)):
        actual = Embedder.load(path, flip=flip, input_size=input_size)(paths[:count])
        np.testing.assert_allclose(actual, compute_foreign_features(paths[:count], flip), atol=1e-3)


@pytest.mark.parametrize(
    ("graph_options", "load_options", "message"),
    [
        ({"dtype": "u1"}, {}, "takes tensor.uint8"),
        ({"output_shape": (-1, 4, 4)}, {}, "one feature vector"),
        ({}, {"input_size": (256, 128)}, "takes an input of 64 x 32"),
        ({"input_shape": ("N", 3, "H", "W")}, {}, "--input-size"),
        ({}, {"precision": "bf16"}, "cannot run in bf16"),
    ],
)
def test_unusable_graph_raises_user_error(graph_options, load_options, message, tmp_path):
    with pytest.raises(UserError, match=message):
        Embedder.load(write_foreign_graph(tmp_path / "model.onnx", **graph_options), **load_options)


def test_truncated_graph_raises_user_error(tmp_path):
    os.truncate(path := write_foreign_graph(tmp_path / "model.onnx"), 5000)
    with pytest.raises(UserError, match="damaged"):
        Embedder.load(path)


def test_onnx_model_survives_saving_and_pickling(paths, tmp_path):
    embedder = Embedder.load(path := write_foreign_graph(tmp_path / "model.onnx"), flip=True)
    embedder.model.save(tmp_path / "model.pth")
    path.unlink()
    for restored in (Embedder.load(tmp_path / "model.pth"), pickle.loads(pickle.dumps(embedder))):
        assert restored.model.compute_fingerprint() == embedder.model.fingerprint
        np.testing.assert_array_equal(restored(paths), embedder(paths))


def test_commands_accept_an_onnx_model(dataset, paths, tmp_path):
    weights = "--weights", write_foreign_graph(tmp_path / "model.onnx")
    assert "input: 64 x 32" in run_cli("test", *weights, "--root", dataset.root, "--html", tmp_path / "report.html")
    calibrate = "calibrate", *weights, "--root", dataset.root, "--false-match-rate", 0.4
    assert "--out FILE.pth" in run_failing_cli(*calibrate)
    run_cli(*calibrate, "--out", tmp_path / "calibrated.pth")
    assert "same person" in run_cli("compare", paths[0], paths[0], "--weights", tmp_path / "calibrated.pth")
    run_cli("index", dataset.query, *weights, "--out", tmp_path / "gallery")
    assert Gallery(tmp_path / "gallery").search(paths[3])[0].matches[0].path.name == paths[3].name
    assert "ONNX graph already" in run_failing_cli("export", *weights, "--out", tmp_path / "copy.onnx")


@pytest.fixture(scope="module")
def traced(weights):
    return tracing.trace_model(TrainedModel.load(weights))


@pytest.fixture
def exports(traced, tmp_path, monkeypatch):
    """Use an empty cache, and return the models that get exported. Each export gives the graph of `weights`."""
    models = []
    monkeypatch.setenv("TLREID_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tracing, "trace_model", lambda model, **options: models.append(model) or traced)
    return models


def test_repeated_calls_switch_to_onnx_runtime_with_equal_features(weights, paths, exports):
    embedder = Embedder.load(weights)
    expected = [embedder(paths) for _ in range(backend.MIN_EXPORT_CALLS - 1)][-1]
    assert not exports
    with torch.inference_mode():
        np.testing.assert_allclose(embedder(paths), expected, atol=1e-5)
    np.testing.assert_allclose(Embedder.load(weights)(paths), expected, atol=1e-5)
    assert len(exports) == 1


def test_large_job_exports_before_its_first_batch(weights, paths, exports, monkeypatch):
    monkeypatch.setattr(backend, "InferenceModel", None)
    embedder = Embedder.load(weights)
    embedder.batch_size = 8
    assert len(embedder([read_image(paths[0])] * backend.MIN_EXPORT_IMAGES)) == backend.MIN_EXPORT_IMAGES
    assert len(exports) == 1


@pytest.mark.parametrize("command", ["embed", "compare"])
def test_command_on_few_images_caches_the_graph(command, weights, paths, exports, tmp_path):
    arguments = [paths[0], "--out", tmp_path / "features.npz"] if command == "embed" else paths[:2]
    for _ in range(2):
        run_cli(command, *arguments, "--weights", weights)
    assert len(exports) == 1


def test_network_in_training_is_never_exported(weights, exports):
    model = TrainedModel.load(weights)
    assert not Embedder(TrainedModel.from_network(model.network, model.preprocessing, False)).optimize()
    assert not exports


def test_failed_export_continues_with_torch_silently(weights, paths, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("TLREID_CACHE", str(tmp_path))
    embedder = Embedder.load(weights)
    # The TorchScript exporter cannot pool to a size that does not divide the input's.
    embedder.model.network.featuremaps = lambda images: F.adaptive_avg_pool2d(images, 5).repeat(1, 43, 1, 1)[:, :128]
    assert not embedder.optimize()
    assert embedder(paths[0]).shape == (1, 512)
    assert capfd.readouterr() == ("", "")


def test_cached_graph_is_ignored_unless_everything_matches(weights, exports, tmp_path, monkeypatch):
    def count_exports(model):
        exports.clear()
        assert Embedder(model).optimize()
        return len(exports)

    model = TrainedModel.load(weights)
    assert (count_exports(model), count_exports(model)) == (1, 0)
    (path,) = (tmp_path / "cache" / graph_cache.DIRECTORY_NAME).iterdir()
    path.write_bytes(path.read_bytes()[:50_000] + bytes(64) + path.read_bytes()[50_064:])
    assert count_exports(model) == 1
    assert count_exports(replace(model, flip=True)) == 1
    next(model.network.parameters()).data += 1
    assert count_exports(model) == 1
    monkeypatch.setattr(graph_cache, "_compute_source_digest", lambda: b"edited")
    monkeypatch.setattr(graph_cache, "_MAX_BYTES", 2 * path.stat().st_size)
    assert count_exports(model) == 1
    assert len(list(path.parent.iterdir())) == 2


def test_cached_graph_runs_without_timm_or_torchreid(weights, paths, exports):
    Embedder.load(weights).optimize()
    code = f"""
import os, sys, tlreid_ext
assert tlreid_ext.Embedder.load({str(weights)!r})({str(paths[0])!r}).shape == (1, 512)
assert not {{"timm", "torchreid", "torchvision", "onnx"}} & set(sys.modules)
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.filterwarnings("ignore::UserWarning:timm")
@pytest.mark.parametrize(
    ("size", "window", "last_stride"), [((128, 64), 8, 2), ((100, 72), 7, 2), ((128, 64), 4, 1), ((96, 48), 6, 1)]
)
def test_specialized_swin_equals_timms(size, window, last_stride, monkeypatch):
    def create_small_swin(name, create_model=backbone.timm.create_model, **options):
        return create_model(name, embed_dim=12, depths=(2, 2, 2, 2), num_heads=(1, 2, 3, 4), **options)

    monkeypatch.setattr(backbone.timm, "create_model", create_small_swin)
    monkeypatch.setitem(backbone.ARCHITECTURES, "small", backbone.Architecture("tiny", size, window, last_stride))
    torch.manual_seed(0)
    swin, images = build_network("small", 2).backbone.eval(), torch.randn(3, 3, *size)
    with torch.no_grad():
        for parameter in swin.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
        expected = swin.forward_features(images)
        specialize_swin(swin, size)
        torch.testing.assert_close(swin.forward_features(images), expected, atol=1e-4, rtol=1e-4)


def test_int8_features_are_close_and_independent_of_the_batch(paths, tmp_path):
    embedder = Embedder.load(write_foreign_graph(tmp_path / "model.onnx"), precision="int8")
    actual = embedder(paths)
    assert "precision: int8" in embedder.format_settings()
    assert 1e-4 < np.linalg.norm(actual - compute_foreign_features(paths), axis=1).max() < 0.05
    np.testing.assert_array_equal(embedder(paths[3]), actual[3:4])
