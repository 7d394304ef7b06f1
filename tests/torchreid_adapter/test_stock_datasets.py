"""The data sets that are built into torchreid."""

import json
import random

import numpy as np
import pytest
from PIL import Image
from support import run_cli, run_failing_cli


def create_viper(root):
    rng = np.random.default_rng(0)
    for camera in "ab":
        (directory := root / "viper" / "VIPeR" / f"cam_{camera}").mkdir(parents=True)
        for identity in range(12):
            Image.fromarray(rng.integers(256, size=(16, 8, 3), dtype=np.uint8)).save(directory / f"{identity:03}_0.bmp")
    return root


def test_viper_has_the_same_split_in_two_roots(weights, tmp_path):
    scores = []
    for seed in (1, 2):
        np.random.seed(seed)
        states, root = (random.getstate(), np.random.get_state()[1].tolist()), create_viper(tmp_path / str(seed))
        output = run_cli("test", "--weights", weights, "--root", root, "-t", "viper", "--json", root / "scores.json")
        assert "viper: split 0" in output
        assert states == (random.getstate(), np.random.get_state()[1].tolist())
        scores.append(json.loads((root / "scores.json").read_text())["results"])
    assert scores[0] == scores[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-t viper data.split_id 20", "between 0 and 19; set data.split_id"),
        ("-t cuhksysu", "no cuhksysu under"),
        ("-t mars", "data.type video"),
        ("-t cuhk03", "cuhk-03.mat is a web page"),
        ("-t market1501 market1501.use_500k_distractors true", "unpack the 500k distractors"),
    ],
)
def test_unusable_dataset_raises_error_with_its_cause(arguments, message, dataset, weights, tmp_path):
    create_viper(tmp_path)
    (tmp_path / "market1501").symlink_to(dataset.root / "market1501")
    (tmp_path / "cuhk03" / "cuhk03_release").mkdir(parents=True)
    for name in ("cuhk03_release/cuhk-03", "cuhk03_new_protocol_config_detected", "cuhk03_new_protocol_config_labeled"):
        (tmp_path / "cuhk03" / f"{name}.mat").write_text("<!DOCTYPE html>" if "release" in name else "MATLAB")
    assert message in run_failing_cli("test", "--weights", weights, "--root", tmp_path, *arguments.split())


def test_moved_dataset_raises_error_that_names_its_cached_splits(weights, tmp_path):
    run_cli("test", "--weights", weights, "--root", create_viper(tmp_path / "old"), "-t", "viper")
    (tmp_path / "old").rename(tmp_path / "new")
    assert "viper has been moved" in run_failing_cli(
        "test", "--weights", weights, "--root", tmp_path / "new", "-t", "viper"
    )
