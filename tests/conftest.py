import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run in parallel

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings
from mock_cuda import mock_cuda
from support import STOCK_MODEL, build_training_arguments, run_cli

from tlreid_ext.data.market_download import DIRECTORY_NAME
from tlreid_ext.demo.synthetic_dataset import generate_dataset
from tlreid_ext.embedding.trained_model import TrainedModel, build_network
from tlreid_ext.masks.fit import fit_segmenter

settings.register_profile(
    "quick", max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache(tmp_path_factory):
    os.environ["TLREID_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["HF_HUB_OFFLINE"] = "1"


HAS_GPU, is_cuda_available = torch.cuda.is_available(), torch.cuda.is_available


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: runs on a real GPU where there is one, and on the mock otherwise")


@pytest.fixture(scope="session", autouse=True)
def _hide_gpu():
    """Tests without the `gpu` marker run on the CPU, where results are reproducible bit for bit."""
    if HAS_GPU:
        torch.cuda.init()  # reads CUDA_VISIBLE_DEVICES now, so that the change below affects only subprocesses
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        yield


@pytest.fixture(autouse=True)
def _provide_gpu(request, monkeypatch):
    is_requested = request.node.get_closest_marker("gpu")
    if is_requested and HAS_GPU:
        monkeypatch.setattr(torch.cuda, "is_available", is_cuda_available)
    with mock_cuda() if is_requested and not HAS_GPU else nullcontext():
        yield


class SyntheticDataset:
    """A small synthetic data set, which tests must not change."""

    def __init__(self, directory):
        self.root, self.masks = directory / "data", directory / "masks"
        self.images = self.root / "market1501" / DIRECTORY_NAME
        generate_dataset(self.images, self.masks, train=8, test=6, cameras=2, images_per_camera=3)
        self.train, self.query, self.gallery = (
            self.images / name for name in ("bounding_box_train", "query", "bounding_box_test")
        )


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    return SyntheticDataset(tmp_path_factory.mktemp("dataset"))


@pytest.fixture(scope="session")
def weights(dataset, tmp_path_factory):
    """A small stock network, trained briefly by our engine."""
    directory = tmp_path_factory.mktemp("run")
    run_cli(*build_training_arguments(dataset.root, directory, "train.max_epoch", 8, "train.lr", 0.003))
    return directory / "model.pth"


@pytest.fixture(scope="session")
def stock_weights(weights, tmp_path_factory):
    """The same network as torchreid would save it: prefixed keys and a NumPy scalar."""
    path = tmp_path_factory.mktemp("stock") / "model.pth.tar-8"
    state = torch.load(weights, weights_only=True)["state_dict"]
    torch.save(
        {"state_dict": {f"module.{key}": value for key, value in state.items()}, "epoch": 8, "rank1": np.float32(0.5)},
        path,
    )
    assert TrainedModel.load(path, STOCK_MODEL).name == STOCK_MODEL
    return path


@pytest.fixture(scope="session")
def lite_weights(tmp_path_factory):
    """A tl_transnet_lite whose neck has seen one batch."""
    torch.manual_seed(0)
    network = build_network("tl_transnet_lite", 5)
    with torch.no_grad():
        network.train()(torch.randn(4, 3, 128, 64))
    path = tmp_path_factory.mktemp("lite") / "model.pth"
    TrainedModel(network, "tl_transnet_lite", network.input.trained, flip=True).save(path)
    return path


@pytest.fixture(scope="session")
def segmenter_file(dataset, tmp_path_factory):
    path = tmp_path_factory.mktemp("segmenter") / "segmenter.pth"
    fit_segmenter(dataset.train, dataset.masks, path, steps=40)
    return path
