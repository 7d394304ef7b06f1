"""Inference models and packed matrix products."""

import copy
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from support import STOCK_MODEL
from torch import nn

from tlreid_ext import Embedder
from tlreid_ext.embedding.trained_model import build_network
from tlreid_ext.utils import matmul
from tlreid_ext.utils.inference import InferenceModel


class FlatteningNetwork(nn.Module):
    """Calls one block twice, as HA-CNN does, and `view` on a feature map, as PCB does."""

    def __init__(self):
        super().__init__()
        self.block, self.head = nn.Sequential(nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3)), nn.Linear(48, 5)
        self.block[1].running_var.fill_(4)

    def forward(self, images):
        return self.head(self.block(self.block(images)).view(len(images), -1))


def test_inference_model_supports_views_and_shared_layers():
    network, images = FlatteningNetwork().eval(), torch.rand(64, 3, 8, 8)
    model = InferenceModel(network, images[:1], torch.float32)
    torch.testing.assert_close(model(images), network(images))
    assert isinstance(model.network.block[1], nn.Identity)


def test_called_network_is_sent_without_shared_memory():
    images = torch.rand(64, 3, 8, 8)
    model = InferenceModel(FlatteningNetwork(), images[:1], torch.float32)
    expected = model(images)
    assert torch.equal(pickle.loads(ForkingPickler.dumps(model))(images), expected)
    assert not any(parameter.is_shared() for parameter in model.network.parameters())


def test_called_embedder_can_be_copied_and_sent_to_a_process_pool(tmp_path):
    torch.save(build_network(STOCK_MODEL, 3).state_dict(), tmp_path / "model.pth")
    embedder = Embedder.load(tmp_path / "model.pth", STOCK_MODEL, device="cpu", precision="fp32")
    embedder.model.preprocessing = type(embedder.model.preprocessing)((32, 32))
    images = list(np.random.default_rng(0).integers(256, size=(64, 32, 32, 3), dtype=np.uint8))  # enough to pack
    expected = embedder(images)
    np.testing.assert_array_equal(copy.deepcopy(embedder)(images), expected)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        np.testing.assert_allclose(pool.submit(embedder, images).result(), expected, atol=1e-5)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="requires oneDNN")
def test_installed_torch_is_within_packing_bound():
    """When a new torch fails this, check its private operators and raise `_LAST_PACKING_RELEASE`."""
    assert torch.float32 in matmul.get_packable_dtypes()


def test_unknown_torch_release_uses_no_private_operator(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "3.0.0")
    monkeypatch.setattr(matmul, "get_packable_dtypes", matmul.get_packable_dtypes.__wrapped__)
    monkeypatch.setattr(torch.ops, "mkldnn", None)
    rows, columns = torch.rand(64, 8), torch.rand(5, 8)
    torch.testing.assert_close(matmul.compute_dot_products(rows, columns), rows @ columns.T)
