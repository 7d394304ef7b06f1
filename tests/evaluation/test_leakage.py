"""A checkpoint records its training images and split, so that its training identities are not scored."""

import json
import shutil

import pytest
from PIL import Image
from support import build_training_arguments, run_cli, run_failing_cli


@pytest.fixture(scope="module")
def site(dataset, tmp_path_factory):
    """A directory with one subdirectory for each of 14 people, and a model trained on its split 3."""
    root = tmp_path_factory.mktemp("site")
    for path in dataset.images.glob("*/*.jpg"):
        (directory := root / "people" / f"Person {path.name[:4]}").mkdir(parents=True, exist_ok=True)
        shutil.copy(path, directory)
    run_cli(*build_training_arguments(root / "people", root / "run", "data.split_id", 3, "train.max_epoch", 1))
    return root / "people", root / "run" / "model.pth"


def test_test_uses_the_split_of_training_by_default(site, tmp_path):
    people, weights = site
    output = run_cli(
        "test", "--weights", weights, "--root", people, "--precision", "fp32", "--json", tmp_path / "s.json"
    )
    assert "Using data.split_id 3" in output
    actual, expected = (json.loads(path.read_text()) for path in (tmp_path / "s.json", weights.parent / "scores.json"))
    assert actual["results"] == expected["results"]
    assert b"Person" not in weights.read_bytes()


@pytest.mark.parametrize("command", ["test", "calibrate --false-match-rate 0.5 --out {}/calibrated.pth"])
def test_training_identities_are_refused_unless_allowed(command, site, tmp_path):
    people, weights = site
    arguments = *command.format(tmp_path).split(), "--weights", weights, "--root", people, "data.split_id", 0
    assert "was trained on" in run_failing_cli(*arguments)
    run_cli(*arguments, "--allow-training-identities")


def test_renamed_identities_are_found_after_fine_tuning_on_others(site, dataset, tmp_path):
    people, weights = site
    for index, directory in enumerate(sorted(people.iterdir())):
        shutil.copytree(directory, tmp_path / "renamed" / "test" / f"guest {index}")
        for path in directory.iterdir():  # the same names with other images
            (target := tmp_path / "others" / directory.name / path.name).parent.mkdir(parents=True, exist_ok=True)
            Image.open(path).transpose(Image.Transpose.FLIP_TOP_BOTTOM).save(target)
    assert "Leak" not in run_cli("test", "--weights", weights, "--root", tmp_path / "others", "data.split_id", 0)
    run_cli(
        *build_training_arguments(tmp_path / "others", tmp_path / "run", "train.max_epoch", 1), "--weights", weights
    )
    assert "guest" in run_failing_cli(
        "test", "--weights", tmp_path / "run" / "model.pth", "--root", tmp_path / "renamed"
    )
