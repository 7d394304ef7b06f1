"""The official segmenter's download and masks, and the identity of a local one."""

import hashlib
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import REPOSITORY, serve_responses

from tlreid_ext import UserError
from tlreid_ext.masks import deeplab, onnx_deeplab, segmenter
from tlreid_ext.masks.make import make_masks
from tlreid_ext.masks.segmenter import Segmenter
from tlreid_ext.model.checkpoint import serialize_segmenter_metadata

FIXTURES = REPOSITORY / "tests" / "fixtures" / "v1"
VOC_CONFIG = "deeplabv3plus_r50-d8_4xb4-40k_voc12aug-512x512.py"


@pytest.fixture
def set_official_checkpoint(tmp_path, monkeypatch):
    """Make `content` the voc-r50 checkpoint, at the loopback addresses `urls`, with an empty cache."""

    def set_official_file(content, *urls):
        monkeypatch.setenv("TLREID_CACHE", str(tmp_path / "cache"))
        monkeypatch.setitem(segmenter.OFFICIAL, "voc-r50", (50, f"date-{hashlib.sha256(content).hexdigest()[:8]}"))
        monkeypatch.setattr(segmenter, "OFFICIAL_URLS", urls)

    return set_official_file


def test_mirror_fallback_verifies_the_same_hash(set_official_checkpoint):
    with (
        serve_responses(b"parked domain") as (primary_url, _),
        serve_responses(b"other weights", b"weights") as (mirror_url, requests),
    ):
        set_official_checkpoint(b"weights", primary_url, mirror_url)
        with pytest.raises(UserError, match=f"{primary_url}.*sent something else.*{mirror_url}.*save the file as"):
            segmenter.get_official_files("voc-r50")
        assert segmenter.get_official_files("voc-r50")[1].read_bytes() == b"weights"
    assert len(requests) == 2


def test_concurrent_first_uses_download_once(set_official_checkpoint):
    with serve_responses(b"weights") as (url, requests), ThreadPoolExecutor(4) as pool:
        set_official_checkpoint(b"weights", url)
        results = list(pool.map(segmenter.get_official_files, ["voc-r50"] * 4))
    assert [checkpoint.read_bytes() for _, checkpoint in results] == [b"weights"] * 4
    assert len(requests) == 1


@pytest.mark.filterwarnings("ignore:Default ``avg_non_ignore``")
def test_official_model_is_folded_and_matches_mmsegmentation(set_official_checkpoint):
    from mmseg.apis import init_model

    torch.manual_seed(0)
    stock_model = init_model(str(deeplab.get_shipped_config_path(VOC_CONFIG)), device="cpu")
    stock_model = deeplab.revert_sync_batchnorm(stock_model)
    images = np.random.default_rng(0).integers(256, size=(2, 8, 4, 3), dtype=np.uint8).repeat(8, 1).repeat(8, 2)
    inputs = [torch.from_numpy(image).permute(2, 0, 1).flip(0) for image in images]
    norms = [module for module in stock_model.modules() if hasattr(module, "running_var")]
    with torch.no_grad():
        for norm in norms:
            norm.running_mean.normal_(0, 0.1)
            norm.running_var.uniform_(0.5, 1.5)
        # Shift the person's logit so that it is the maximum at half of the pixels.
        logits = torch.stack([sample.seg_logits.data for sample in stock_model.test_step({"inputs": inputs})])
        margins = logits[:, 15] - logits[:, torch.arange(21) != 15].amax(1)
        stock_model.decode_head.conv_seg.bias[15] -= margins.median()
        expected = np.stack([sample.pred_sem_seg.data[0] == 15 for sample in stock_model.test_step({"inputs": inputs})])
    buffer = io.BytesIO()
    checkpoint = {"meta": {"CLASSES": ("background",)}, "state_dict": stock_model.state_dict()}
    torch.save(checkpoint, buffer, _use_new_zipfile_serialization=False)
    with serve_responses(buffer.getvalue()) as (url, _):
        set_official_checkpoint(buffer.getvalue(), url)
        official_segmenter = Segmenter(height=64, precision="fp32", device="cpu")

    assert 0.4 < expected.mean() < 0.6
    assert (np.stack(official_segmenter(list(images), [(64, 32)] * 2)) == expected).mean() > 0.998
    assert len(norms) == 70
    assert not any(hasattr(module, "running_var") for module in official_segmenter._network.network.modules())
    # These keys determine the segmenter identity in masks of format 1.
    assert list(official_segmenter.description) == ["checkpoint", "sha256", "config", "height", "person_class"]


def test_compact_segmenter_keeps_its_format_1_identity():
    assert Segmenter(FIXTURES / "segmenter.pth").identity == "00b94ca5c707fa90"  # computed by release 0.2.0


def test_called_segmenter_can_be_pickled():
    original, images = Segmenter(FIXTURES / "segmenter.pth"), [np.zeros((64, 32, 3), np.uint8)]
    expected = original(images, [(64, 32)])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(original))(images, [(64, 32)]), expected)


def test_editing_an_inherited_config_invalidates_masks(tmp_path):
    torch.save(torch.load(FIXTURES / "segmenter.pth", weights_only=True)["state_dict"], tmp_path / "local.pth")
    (tmp_path / "config.py").write_text("_base_ = ['base.py']\n")

    def count_new_masks(config_text, **options):
        (tmp_path / "base.py").write_text(config_text)
        local_segmenter = Segmenter(tmp_path / "local.pth", tmp_path / "config.py", height=64)
        return make_masks(FIXTURES / "crops", tmp_path / "masks", local_segmenter, **options).created_count

    original = f"model = {deeplab.COMPACT!r}\n"
    assert count_new_masks(original) == 3
    assert count_new_masks(original + "# a comment\n") == 0
    with pytest.raises(UserError, match="--overwrite"):
        count_new_masks(original.replace("115.0", "120.0"))
    assert count_new_masks(original.replace("115.0", "120.0"), overwrite=True) == 3


@pytest.fixture
def balanced_segmenter(tmp_path):
    """The path of a random compact segmenter whose margins have a median of 0 on `generate_pixels`."""
    torch.manual_seed(0)
    network = deeplab.build_compact_model().eval()
    with torch.no_grad():
        logits = network(torch.from_numpy(generate_pixels(4)).permute(0, 3, 1, 2).float())
        network.segmentor.decode_head.conv_seg.bias[1] -= (logits[:, 1] - logits[:, 0]).median()
    checkpoint = {"state_dict": network.segmentor.state_dict()} | serialize_segmenter_metadata((64, 32))
    torch.save(checkpoint, tmp_path / "balanced.pth")
    return tmp_path / "balanced.pth"


def generate_pixels(count):
    return np.random.default_rng(0).integers(256, size=(count, 8, 4, 3), dtype=np.uint8).repeat(8, 1).repeat(8, 2)


def test_onnx_runtime_gives_torchs_masks_also_after_pickling(balanced_segmenter):
    model = Segmenter(balanced_segmenter, precision="fp32", device="cpu")
    images, sizes = list(generate_pixels(19)), [(64, 32)] * 19
    expected = np.stack(model(images, sizes))
    with torch.inference_mode():
        model.prepare(segmenter.MIN_EXPORT_IMAGES)
    model._network = None  # so that torch cannot compute the masks
    assert 0.3 < expected.mean() < 0.7
    for candidate in (model, pickle.loads(pickle.dumps(model))):
        assert (np.stack(candidate(images, sizes)) == expected).mean() > 0.999


def test_only_jobs_with_many_new_masks_export_the_segmenter(tmp_path, monkeypatch):
    def is_exported(output_name, min_image_count, precision="fp32"):
        monkeypatch.setattr(segmenter, "MIN_EXPORT_IMAGES", min_image_count)
        model = Segmenter(FIXTURES / "segmenter.pth", precision=precision, device="cpu")
        make_masks(FIXTURES / "crops", tmp_path / output_name, model)
        return model._graph is not None

    assert not is_exported("small", 4)
    assert not is_exported("small", 3)  # the three masks exist
    assert not is_exported("bf16", 3, "bf16")
    assert is_exported("large", 3)


def test_graph_that_differs_from_torch_is_not_used(balanced_segmenter, monkeypatch):
    export = onnx_deeplab.export_with_torchscript
    monkeypatch.setattr(
        onnx_deeplab,
        "export_with_torchscript",
        lambda _, example: export(deeplab.build_compact_model().eval(), example),
    )
    model = Segmenter(balanced_segmenter, precision="fp32", device="cpu")
    model.prepare(segmenter.MIN_EXPORT_IMAGES)
    assert model._graph is None
