import os

import numpy as np
import pytest
import torch
from support import STOCK_MODEL, load_state_dict, run_cli, run_failing_cli
from swin_support import use_narrow_swin

from tlreid_ext import Embedder, UserError
from tlreid_ext.embedding.trained_model import build_network
from tlreid_ext.utils.serialization import read_checkpoint


def test_stock_checkpoint_loads_with_torchreids_defaults(stock_weights):
    model = Embedder.load(stock_weights, STOCK_MODEL).model
    assert (model.preprocessing.size, model.flip) == ((256, 128), False)
    assert Embedder.load(stock_weights).model.name == STOCK_MODEL
    with pytest.raises(UserError, match="does not fit"):
        Embedder.load(stock_weights, "osnet_x0_5")


def test_reading_preserves_torch_safe_globals(stock_weights):
    initial_globals = set(map(repr, torch.serialization.get_safe_globals()))
    assert read_checkpoint(stock_weights)["rank1"] == np.float32(0.5)
    assert set(map(repr, torch.serialization.get_safe_globals())) == initial_globals


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no weights file"),
        (b"<!DOCTYPE html><title>Quota exceeded</title>", "web page"),
        (b"", "cut short"),
        (b"version https://git-lfs.github.com/spec/v1", "not a weights file|damaged"),
        (slice(5000), "cut short"),
    ],
)
def test_invalid_checkpoint_raises_user_error(content, message, weights, tmp_path):
    path = tmp_path / "model.pth"
    if content is not None:
        path.write_bytes(weights.read_bytes()[content] if isinstance(content, slice) else content)
    with pytest.raises(UserError, match=message) as error_info:
        Embedder.load(path)
    assert str(path) in str(error_info.value)


def test_loading_does_not_execute_pickled_code(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    torch.save({"state_dict": {}, "extra": DirectoryCreator()}, tmp_path / "model.pth")
    with pytest.raises(UserError, match="more than tensors"):
        read_checkpoint(tmp_path / "model.pth")
    assert not (tmp_path / "created").exists()


def test_nan_weights_and_name_mismatch_are_rejected(weights, lite_weights, tmp_path):
    state = load_state_dict(weights)
    state["fc.0.weight"][0, 0] = torch.nan
    torch.save(state, tmp_path / "nan.pth")
    with pytest.raises(UserError, match="NaN"):
        Embedder.load(tmp_path / "nan.pth", STOCK_MODEL)
    with pytest.raises(UserError, match="holds a tl_transnet_lite"):
        Embedder.load(lite_weights, "tl_transnet_small")


@pytest.mark.parametrize(("name", "class_count"), [("tl_transnet_lite", 5), (STOCK_MODEL, 1000)])
@use_narrow_swin()
def test_untrained_model_is_reported(name, class_count, dataset, tmp_path):
    torch.save(build_network(name, class_count).state_dict(), tmp_path / "imagenet.pth")
    assert "never trained for Re-ID" in run_cli(
        "test", "--weights", tmp_path / "imagenet.pth", "--model", name, "--root", dataset.root
    )


def test_scoring_without_weights_is_rejected(dataset):
    assert "never trained" in run_failing_cli("test", "--root", dataset.root)
    assert "never trained" in run_failing_cli("train", "--root", dataset.root, "test.evaluate", "true")
