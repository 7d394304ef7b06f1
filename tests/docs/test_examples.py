"""The examples in the README, the manual and the docstrings run as they are written."""

import contextlib
import doctest
import io
import json
import runpy
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from markdown_pages import DOCS, PAGES, README, list_code_blocks, list_commands
from support import compute_squared_distances, generate_clustered_features, run_cli

import tlreid_ext
from tlreid_ext.data.images import list_images
from tlreid_ext.demo.synthetic_dataset import generate_dataset
from tlreid_ext.demo.synthetic_video import write_synthetic_videos
from tlreid_ext.model import backbone, network
from tlreid_ext.ranking.methods import METHODS
from tlreid_ext.torchreid_adapter.models import get_model_factory
from tlreid_ext.utils.log import logger

EXTENDING_PAGE = DOCS / "extending.md"
PYTHON_EXAMPLES = {
    f"{page.stem}-{index}": code
    for page in PAGES
    for index, code in enumerate(list_code_blocks("python", page))
    if page != EXTENDING_PAGE
}


@pytest.fixture(scope="module")
def crops(tmp_path_factory):
    """Return a directory with a subdirectory for each of 14 people, none of whom `weights` was trained on."""
    directory = tmp_path_factory.mktemp("crops")
    generate_dataset(directory / "images", directory / "masks", train=8, test=6, cameras=2, seed=1)
    for index, path in enumerate(list_images(directory / "images")):
        person_directory = directory / "crops" / f"person {path.name[:4]}"
        person_directory.mkdir(parents=True, exist_ok=True)
        path.rename(person_directory / f"{index}.jpg")
    return directory / "crops"


@pytest.fixture(autouse=True)
def _example_directory(dataset, weights, crops, tmp_path, monkeypatch):
    """Change to a directory with the files that the examples name, and undo their global changes afterwards."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(dataset.root, "reid-data")
    shutil.copytree(dataset.masks, "masks")
    shutil.copytree(crops, "crops")
    shutil.copy(weights, "model.pth")
    for name, path in zip(("query.jpg", "other.jpg"), list_images(dataset.query), strict=False):
        shutil.copy(path, name)
    monkeypatch.setattr(
        network, "build_swin", lambda architecture, pretrained: backbone.build_swin(architecture, False)
    )
    monkeypatch.setattr(sys, "path", list(sys.path))
    tlreid_ext.register()  # before the factory is saved, because a second call does not add the models again
    log_level = logger.level
    with mock.patch.dict(METHODS), mock.patch.dict(get_model_factory()):
        yield
    logger.setLevel(log_level)


def create_example_variables():
    """Return the variables that the manual's Python examples use without defining them."""
    query, gallery, labels = generate_clustered_features(10, 50)
    return {
        **dict(zip(("query_ids", "gallery_ids", "query_cams", "gallery_cams"), labels, strict=True)),
        "query": query,
        "gallery": gallery,
        "q_g": compute_squared_distances(query, gallery),
        "q_q": compute_squared_distances(query, query),
        "g_g": compute_squared_distances(gallery, gallery),
        "features": torch.randn(4, 8),
        "logits": torch.randn(4, 2),
        "labels": torch.tensor([0, 0, 1, 1]),
    }


@pytest.mark.parametrize("name", PYTHON_EXAMPLES)
def test_python_example_runs(name):
    variables = create_example_variables()
    initial_names = {*variables, "__builtins__"}
    exec(PYTHON_EXAMPLES[name], variables)
    assert set(variables) > initial_names


class LastLinesChecker(doctest.OutputChecker):
    """Ignores what precedes an example's expected output, because torchreid prints its progress to stdout."""

    def check_output(self, want, got, optionflags):
        last_lines = "".join(got.splitlines(keepends=True)[-len(want.splitlines()) :])
        return not want or any(
            doctest.OutputChecker.check_output(self, want, output, optionflags) for output in (got, last_lines)
        )


@pytest.mark.parametrize("name", tlreid_ext.__all__)
def test_public_name_has_docstring_examples_that_run(name):
    doctests = [test for test in doctest.DocTestFinder().find(getattr(tlreid_ext, name), globs={}) if test.examples]
    assert doctests, f"the docstring of {name} has no example"
    runner = doctest.DocTestRunner(LastLinesChecker(), optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    report = io.StringIO()
    with mock.patch.object(logger, "disabled", True):
        for test in doctests:
            runner.run(test, out=report.write)
    assert runner.failures == 0, report.getvalue()


def run_documented_commands(*blocks):
    """Run the commands with one training step, and with a local file in place of the published model."""
    shutil.copy("model.pth", "osnet_ain_x1_0_msmt17")
    for arguments in list_commands(*blocks):
        run_cli(*arguments, *(["--steps", 1] if arguments[0] == "adapt" else []))


def test_readme_commands_produce_a_search_page():
    run_documented_commands(*(block for block in list_code_blocks("sh", README) if "tlreid search" in block))
    assert "query.jpg" in Path("matches.html").read_text("utf-8")


def test_engineer_path_goes_from_videos_to_a_search_and_identities():
    for video, name in zip(write_synthetic_videos("."), ("door", "hall"), strict=True):
        video.video_path.rename(f"{name}.mp4")
        video.boxes_path.rename(f"{name}.txt")
    run_documented_commands(*list_code_blocks("sh", DOCS / "start-cameras.md"))
    assert "hall" in Path("matches.html").read_text("utf-8")
    assert ",p01,door," in Path("people.csv").read_text("utf-8")


def test_search_page_commands_write_their_outputs():
    for arguments in list_commands(*list_code_blocks("sh", DOCS / "search.md")):
        if arguments[0] != "export":  # slow, and tested with the embedder
            run_cli(*[argument.replace("0.01", "0.4") for argument in arguments])  # 0.01 needs 1,000 pairs
    assert all(Path(name).exists() for name in ("matches.json", "matches.html", "features.npz"))


def run_extension_example(module_name):
    """Save the example that starts with `# module_name.py`, and run its commands, or else the file itself."""
    (code,) = (code for code in list_code_blocks("python", EXTENDING_PAGE) if code.startswith(f"# {module_name}.py\n"))
    assert len(code.splitlines()) < 20
    Path(f"{module_name}.py").write_text(code)
    commands = list_commands(*list_code_blocks("sh", EXTENDING_PAGE))
    if plugin_commands := [arguments for arguments in commands if module_name in arguments]:
        return "".join(run_cli(*arguments) for arguments in plugin_commands)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(f"{module_name}.py", run_name="__main__")
    return output.getvalue()


def read_scores(path):
    return json.loads(Path(path).read_text("utf-8"))["results"]["market1501"]


def test_external_loss_is_trained_and_logged():
    assert "compactness" in run_extension_example("train_with_my_loss")
    assert Path("log/my_loss/model.pth").exists()


def test_external_backbone_trains_and_scores_from_the_command_line():
    run_extension_example("my_backbone")
    assert tlreid_ext.Embedder.load("log/stripe_net/model.pth")(["query.jpg"]).shape == (1, 128)
    assert 0 < read_scores("stripe_net.json")["none"]["mAP"] <= 1


def test_external_reranker_scores_from_the_command_line():
    run_extension_example("my_reranker")
    scores = read_scores("expansion.json")
    assert set(scores) == {"none", "query-expansion"}
    assert 0 < scores["query-expansion"]["mAP"] != scores["none"]["mAP"]
