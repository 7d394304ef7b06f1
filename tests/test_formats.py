"""Backward compatibility of the stored formats. The files in fixtures/ must never be regenerated.

To keep them tiny, each tensor of the lite model and of the segmenter is one repeated value, and the gallery's model is
the two-layer network below.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL.PngImagePlugin import PngInfo
from support import read_directory_contents, run_cli, run_failing_cli
from torch import nn

from tlreid_ext import Embedder, Gallery, UserError
from tlreid_ext.data.images import decode_image, list_images
from tlreid_ext.masks.store import MaskStore
from tlreid_ext.torchreid_adapter.models import get_model_factory


class TinyNetwork(nn.Module):
    def __init__(self, num_classes, **unused):
        super().__init__()
        self.embedding = nn.Sequential(nn.AdaptiveAvgPool2d((2, 1)), nn.Flatten(), nn.Linear(6, 8))
        self.classifier = nn.Linear(8, num_classes)

    def forward(self, images):
        features = self.embedding(images)
        return (self.classifier(features), features) if self.training else features


TRAINING_OPTIONS = (
    "model tiny model.pretrained false loss circle_instance data.height 32 data.width 32 train.batch_size 8"
)


@pytest.fixture
def fixture_directory(tmp_path, monkeypatch):
    monkeypatch.setitem(get_model_factory(), "tiny", TinyNetwork)
    shutil.copytree(Path(__file__).parent / "fixtures" / "v2", tmp_path / "v2")
    return shutil.copytree(Path(__file__).parent / "fixtures" / "v1", tmp_path / "v1")


def test_checkpoint_reproduces_stored_features(fixture_directory):
    embedder = Embedder.load(fixture_directory / "run" / "model.pth", precision="fp32")
    with np.load(fixture_directory / "features.npz") as arrays:
        assert (arrays["version"], arrays["fingerprint"]) == (1, embedder.model.fingerprint)
        np.testing.assert_allclose(
            embedder([fixture_directory / path for path in arrays["paths"]]), arrays["features"], atol=1e-5
        )
    assert embedder.model.calibration.false_match_rate == 0.1


def test_stored_run_resumes(fixture_directory, dataset):
    out = run_cli(
        "train",
        "--root",
        dataset.root,
        *TRAINING_OPTIONS.split(),
        "train.max_epoch",
        2,
        "data.save_dir",
        fixture_directory / "run",
    )
    assert ("epoch 1/2" in out, "epoch 2/2" in out) == (False, True)


def test_lite_model_and_segmenter_checkpoints_load(fixture_directory):
    assert Embedder.load(fixture_directory / "lite.pth").model.preprocessing.size == (96, 48)
    assert "3 made now" in run_cli(
        "make-masks",
        fixture_directory / "crops",
        "--out",
        fixture_directory / "new",
        "--segmenter",
        fixture_directory / "segmenter.pth",
    )


def test_mask_directory_opens(fixture_directory):
    paths, masks = (
        list_images(fixture_directory / "crops"),
        MaskStore(fixture_directory / "masks", fixture_directory / "crops"),
    )
    masks.check(paths)
    assert all(0.1 < masks.read(path, (16, 32)).mean() < 0.9 for path in paths)


@pytest.mark.parametrize("name", ["gallery", "faiss-gallery"])
@pytest.mark.parametrize("method", ["none", "k-reciprocal", "bar"])
def test_gallery_opens_and_finds_its_images(name, method, fixture_directory):
    paths = list_images(fixture_directory / "crops")
    results = Gallery(fixture_directory / name, precision="fp32").search(paths, 1, method, fixture_directory / "masks")
    assert [result.nearest[0].path for result in results] == paths


@pytest.mark.parametrize("name", ["gallery", "faiss-gallery"])
def test_gallery_is_converted_by_its_first_write_only(name, fixture_directory):
    directory, paths = fixture_directory / name, list_images(fixture_directory / "crops")
    contents, reader = read_directory_contents(directory), Gallery(directory, precision="fp32")
    expected = reader.search(paths, 3, "bar", fixture_directory / "masks")
    assert read_directory_contents(directory) == contents

    writer = Gallery(directory, precision="fp32")
    writer.add_images(np.zeros((32, 16, 3), np.uint8), identity="Ana")
    assert json.loads((directory / "gallery.json").read_text())["version"] == 2
    assert (len(reader), len(list(directory.glob("generation-*")))) == (4, 1)
    assert writer.remove_identity("Ana") == 1
    for actual, before in zip(reader.search(paths, 3, "bar", fixture_directory / "masks"), expected, strict=True):
        assert [match.path for match in actual.nearest] == [match.path for match in before.nearest]
        assert actual.note == before.note
    options = "--weights", fixture_directory / "run" / "model.pth", "--masks", fixture_directory / "masks"
    assert "3 images: 0 embedded" in run_cli("index", fixture_directory / "crops", *options, "--out", directory)
    assert "holds 0" in run_cli("remove", fixture_directory / "crops", "--gallery", directory)


def test_gallery_of_format_2_opens_and_changes(fixture_directory):
    gallery, paths = Gallery(fixture_directory.parent / "v2" / "gallery"), list_images(fixture_directory / "crops")
    matches = [result.nearest[0] for result in gallery.search(paths, 1, "bar", fixture_directory / "masks")]
    assert [(match.path, match.identity, match.camera, match.track, match.changed) for match in matches] == [
        (path, name, "door", "7", False) for path, name in zip(paths, ("Ana", "Ana", "Ben"), strict=True)
    ]
    assert "false-match rate of 10%" in gallery.search(paths[0])[0].note
    assert (gallery.remove("Ben", paths[0]), len(gallery)) == (2, 1)


def test_newer_format_version_raises_user_error(fixture_directory):
    checkpoint = torch.load(fixture_directory / "run" / "model.pth", weights_only=True)
    torch.save(checkpoint | {"tlreid": {"version": 2}}, fixture_directory / "newer.pth")
    (fixture_directory / "gallery" / "gallery.json").write_text(json.dumps({"version": 3}))
    (fixture_directory / "masks" / "tlreid-masks.json").write_text(json.dumps({"version": 2}))
    errors = [
        run_failing_cli(
            "embed",
            fixture_directory / "crops",
            "--weights",
            fixture_directory / "newer.pth",
            "--out",
            fixture_directory / "out.npz",
        ),
        run_failing_cli("search", fixture_directory / "crops", "--gallery", fixture_directory / "gallery"),
        run_failing_cli(
            "make-masks",
            fixture_directory / "crops",
            "--out",
            fixture_directory / "masks",
            "--segmenter",
            fixture_directory / "segmenter.pth",
        ),
    ]
    assert all("format version" in error and "upgrade" in error for error in errors)
    (chunks := PngInfo()).add_text("tlreid", "2 anything")
    decode_image(mask := fixture_directory / "masks" / "0.png").save(mask, pnginfo=chunks)
    with pytest.raises(UserError, match="format version 2"):
        MaskStore(fixture_directory / "masks", fixture_directory / "crops").check(
            list_images(fixture_directory / "crops")
        )
