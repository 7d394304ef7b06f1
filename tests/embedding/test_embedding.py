import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from rank_support import run_on_ranks
from support import DEVICES, STOCK_MODEL, run_cli
from torch import nn
from torchvision.transforms import functional as TF

from tlreid_ext import Embedder, UserError, register
from tlreid_ext.data.images import list_images, read_image
from tlreid_ext.masks.store import MaskStore
from tlreid_ext.torchreid_adapter.imports import torchreid
from tlreid_ext.utils.inference import InferenceModel


@pytest.fixture(scope="module")
def embedder(weights):
    return Embedder.load(weights, precision="fp32")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("precision", "min_similarity"), [("fp32", 0.9999), ("auto", 0.99)])
def test_features_equal_those_of_torchreids_extractor(device, precision, min_similarity, stock_weights, dataset):
    paths = [str(path) for path in list_images(dataset.query)]
    register()
    stock = torchreid.utils.FeatureExtractor(STOCK_MODEL, str(stock_weights), device="cpu", verbose=False)(paths)
    ours = Embedder.load(stock_weights, STOCK_MODEL, precision=precision, device=device)(paths)
    assert torch.cosine_similarity(stock, torch.from_numpy(ours)).min() > min_similarity


def test_all_input_types_give_equal_features(embedder, dataset):
    path = list_images(dataset.query)[0]
    image, expected = read_image(path), embedder(path)
    forms = [
        str(path),
        image,
        np.asarray(image),
        np.asarray(image) / 255,
        TF.to_tensor(image),
        TF.pil_to_tensor(image),
    ]
    for given in (forms, *forms, TF.to_tensor(image)[None], iter(forms)):
        assert np.abs(embedder(given) - expected).max() < 1e-5
    assert np.linalg.norm(expected) == pytest.approx(1, abs=1e-5)
    assert embedder(dataset.query).shape == (12, 512)


@pytest.mark.parametrize(
    ("given", "message"),
    [(torch.randn(3, 9, 9), "normalizing"), (5, "cannot embed"), (["absent.jpg"], "absent.jpg")],
)
def test_invalid_image_raises_user_error(given, message, embedder):
    with pytest.raises(UserError, match=message):
        embedder(given)


def test_flip_averaging_is_invariant_to_mirroring(weights, embedder, dataset):
    pixels = np.asarray(read_image(list_images(dataset.query)[0]))
    assert np.ptp(Embedder.load(weights, flip=True, precision="fp32")([pixels, pixels[:, ::-1]]), axis=0).max() < 1e-5
    assert np.ptp(embedder([pixels, pixels[:, ::-1]]), axis=0).max() > 1e-3


def test_cache_skips_inference_and_is_invalidated(weights, dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("TLREID_CACHE", str(tmp_path / "cache"))
    crops, masks = (
        shutil.copytree(dataset.query, tmp_path / "crops"),
        shutil.copytree(dataset.masks / "query", tmp_path / "masks"),
    )
    paths, store, run, counts = list_images(crops), MaskStore(masks, crops), Embedder._embed_batch, []
    monkeypatch.setattr(Embedder, "_embed_batch", lambda self, pixels: counts.append(len(pixels)) or run(self, pixels))

    def count_computed_images(**options):
        counts.clear()
        features = Embedder.load(weights, cache=True, **options).embed_files(paths, store).features
        return sum(counts), features

    (first, fresh), (second, cached) = count_computed_images(), count_computed_images()
    assert (first, second) == (24, 0)
    np.testing.assert_array_equal(fresh, cached)
    read_image(paths[0]).rotate(5).save(paths[0])
    Image.open(store.get_mask_path(paths[1])).rotate(5).save(store.get_mask_path(paths[1]))
    assert count_computed_images()[0] == 3
    assert count_computed_images(flip=True)[0] == 24


def test_embed_skips_unreadable_images_with_and_without_sharding(weights, embedder, dataset, tmp_path):
    crops = shutil.copytree(dataset.query, tmp_path / "crops")
    paths = list_images(crops)
    (crops / "0_cut.jpg").write_bytes(paths[0].read_bytes()[:900])
    arguments = (
        "embed",
        crops,
        "--weights",
        weights,
        "--precision",
        "fp32",
        "--no-cache",
        "--masks",
        dataset.masks / "query",
        "--out",
    )
    assert "0_cut.jpg" in run_cli(*arguments, tmp_path / "one.npz")
    assert "0_cut.jpg" in run_on_ranks(run_cli, *arguments, tmp_path / "two.npz")[0][0]
    for name in ("one", "two"):
        with np.load(tmp_path / f"{name}.npz") as stored:
            assert stored["paths"].tolist() == [str(path) for path in paths]
            np.testing.assert_allclose(stored["features"], embedder(paths), atol=1e-5)
            assert np.abs(stored["masked_features"] - stored["features"]).max() > 1e-3


def test_norm_is_not_folded_into_a_convolution_whose_output_is_used_twice():
    class Skip(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)
            self.norm.running_var.fill_(9)

        def forward(self, images):
            middle = self.conv(images)
            return middle + self.norm(middle)

    network, images = Skip().eval(), torch.rand(2, 3, 4, 4)
    torch.testing.assert_close(InferenceModel(network, images, torch.float32)(images), network(images))
