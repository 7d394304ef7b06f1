"""The overwrite protection of outputs, through the commands, on the tiny model of the format-1 fixtures."""

import json
import os
import pickle
import shutil
import stat
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import read_directory_contents, run_cli, run_failing_cli
from test_formats import TinyNetwork

from tlreid_ext import Embedder, Gallery, UserError
from tlreid_ext.cli.output_options import OUTPUT_OPTIONS
from tlreid_ext.masks.fit import fit_segmenter
from tlreid_ext.torchreid_adapter.models import get_model_factory
from tlreid_ext.utils import outputs
from tlreid_ext.utils.files import OUTPUT_MARKER

FIXTURES = Path(__file__).parents[1] / "fixtures" / "v1"
ARGUMENTS = {
    "make-masks": "{v1}/crops --segmenter {v1}/segmenter.pth",
    "fit-segmenter": "{query} {masks} --steps 1",
    "test": "--weights {v1}/run/model.pth --root {root}",
    "cluster": "{v1}/crops --weights {v1}/run/model.pth --out {scratch}",
    "embed": "{v1}/crops --weights {v1}/run/model.pth",
    "index": "{v1}/crops --weights {v1}/run/model.pth",
    "search": "{v1}/crops --gallery {v1}/gallery",
    "calibrate": "--weights {v1}/run/model.pth --root {root} --false-match-rate 0.1",
    "export": "--weights {v1}/run/model.pth",
}
OPTIONS = [(command, option) for command, kinds in OUTPUT_OPTIONS.items() for option in kinds]


@pytest.fixture(scope="module")
def make_command(dataset, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("scratch") / "clusters.csv"

    def build_arguments(command, option, path):
        names = {
            "v1": FIXTURES,
            "query": dataset.query,
            "masks": dataset.masks,
            "root": dataset.root,
            "scratch": scratch,
        }
        return command, *(argument.format(**names) for argument in ARGUMENTS[command].split()), f"--{option}", path

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setitem(get_model_factory(), "tiny", TinyNetwork)
        yield build_arguments


@pytest.fixture(scope="module")
def existing_outputs(make_command, tmp_path_factory):
    """A directory with an output of each option, named after it, and with files that resemble them."""
    directory = tmp_path_factory.mktemp("existing")
    for command, option in OPTIONS:
        run_cli(*make_command(command, option, directory / f"{command}-{option}"))
    texts = {
        "list.csv": "path,identity\n",
        "config.yaml": "model: tiny\n",
        "results.json": '{"results": {"a": {"b": {"accuracy": 1}}}}',
        "queries.json": '[{"query": "a", "matches": ["b"]}]',
        "page.html": "<!doctype html>\n<title>Search results</title>",
        "empty.jpg": "",
    }
    for name, text in texts.items():
        (directory / name).write_text(text)
    np.savez(directory / "foreign.npz", features=np.eye(2), paths=["a", "b"])
    torch.save({"state_dict": {}, "kind": "segmenter", "height": 1}, directory / "foreign.pth")
    (directory / "foreign.pkl").write_bytes(pickle.dumps({"tlreid": 1}))
    for name in ("lite.pth", "crops/0.png", "masks/1.png", "gallery/gallery.json", "masks/tlreid-masks.json"):
        shutil.copy(FIXTURES / name, directory)
    return directory


@pytest.mark.parametrize(("command", "option"), OPTIONS)
def test_output_replaces_no_other_kind(command, option, existing_outputs, make_command, tmp_path):
    before = read_directory_contents(existing_outputs)
    for index, path in enumerate(sorted(existing_outputs.iterdir())):
        is_directory_option = command in ("index", "make-masks")
        if path.name == f"{command}-{option}" or (is_directory_option and path.name.endswith("-figures")):
            continue
        (link := tmp_path / str(index)).symlink_to(path)
        for destination in (path, link):
            assert str(destination) in run_failing_cli(*make_command(command, option, destination))
    assert read_directory_contents(existing_outputs) == before


@given(st.data())
def test_arbitrary_content_is_never_replaced(existing_outputs, make_command, data):
    """Random bytes, alone or after the start of a real output, under any name."""
    command, option = data.draw(st.sampled_from(OPTIONS))
    source = data.draw(st.sampled_from(sorted(path for path in existing_outputs.iterdir() if path.is_file())))
    content = source.read_bytes()[: data.draw(st.integers(0, 150))] + data.draw(st.binary(min_size=1))
    path = existing_outputs.with_name(
        "arbitrary" + data.draw(st.sampled_from([".json", ".html", ".npz", ".pth", ".onnx"]))
    )
    path.write_bytes(content)
    assert str(path) in run_failing_cli(*make_command(command, option, path))
    assert path.read_bytes() == content


@pytest.mark.parametrize(("command", "option"), OPTIONS)
def test_output_is_recognized_as_its_own_kind(command, option, existing_outputs):
    kind, path = OUTPUT_OPTIONS[command][option], existing_outputs / f"{command}-{option}"
    outputs.check_output(path, kind)
    assert (path / kind.manifest_name).exists() if path.is_dir() else kind.matches(path)


def test_format_1_outputs_are_recognized():
    kinds = outputs.FEATURES, outputs.SEGMENTER, outputs.CALIBRATED_MODEL
    matches = [
        [kind.matches(FIXTURES / name) for kind in kinds] for name in ("features.npz", "segmenter.pth", "run/model.pth")
    ]
    assert matches == np.eye(3, dtype=bool).tolist()


def test_unmarked_page_and_figures_are_replaced_but_no_photograph(make_command, tmp_path):
    arguments = make_command("search", "html", page := tmp_path / "page.html")
    run_cli(*arguments)
    old_signature = "<style>body { color: #1c1f23; background: white; max-width: 1120px }</style>"
    page.write_text(page.read_text().replace('<meta name="generator" content="tlreid">', old_signature))
    figure = tmp_path / "page-figures" / "matches.png"
    Image.fromarray(np.asarray(Image.open(figure))).save(figure)
    run_cli(*arguments)
    assert OUTPUT_MARKER in Image.open(figure).info
    assert "an input" in run_failing_cli("search", figure, "--gallery", FIXTURES / "gallery", "--html", page)
    shutil.copy(FIXTURES / "crops" / "0.png", figure)
    before = read_directory_contents(tmp_path)
    assert "not a tlreid figure" in run_failing_cli(*arguments)
    assert read_directory_contents(tmp_path) == before


def test_two_outputs_need_two_files(make_command, tmp_path):
    assert "both name" in run_failing_cli(*make_command("search", "json", tmp_path / "x"), "--html", tmp_path / "x")


def test_calibrate_updates_its_input_in_place(make_command, tmp_path):
    path = shutil.copy(FIXTURES / "run" / "model.pth", tmp_path)
    run_cli(*make_command("calibrate", "out", path), "--weights", path, "--false-match-rate", 0.2)
    assert Embedder.load(path).model.calibration.false_match_rate == 0.2


def test_python_api_does_not_overwrite_other_files(make_command, dataset, tmp_path):
    (path := tmp_path / "gallery.json").write_text('{"title": "holiday"}')
    with pytest.raises(UserError, match="not the manifest of a gallery"):
        Gallery.index(FIXTURES / "crops", tmp_path, Embedder.load(FIXTURES / "run" / "model.pth"))
    with pytest.raises(UserError, match="not a tlreid segmenter"):
        fit_segmenter(dataset.query, dataset.masks, path)
    assert read_directory_contents(tmp_path) == {path: b'{"title": "holiday"}'}


def test_mode_and_symlink_are_kept(make_command, tmp_path):
    (target := tmp_path / "private.npz").touch(0o600)
    (link := tmp_path / "link.npz").symlink_to(target.name)
    for _ in range(2):
        run_cli(*make_command("embed", "out", link))
    assert (link.is_symlink(), stat.S_IMODE(target.stat().st_mode)) == (True, 0o600)
    assert len(np.load(target)["features"]) == 3


def test_fifo_is_written_to(make_command, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    received = []
    (reader := threading.Thread(target=lambda: received.append(fifo.read_bytes()), daemon=True)).start()
    run_cli(*make_command("search", "html", fifo))
    reader.join(10)
    assert received[0].endswith(b"</html>")
    assert (fifo.is_fifo(), list(tmp_path.iterdir())) == (True, [fifo])


def test_stdout_carries_only_the_output(make_command, capfd):
    assert run_cli(*make_command("search", "json", "/dev/stdout")) == ""
    assert len(json.loads(capfd.readouterr().out)) == 3


def test_non_utf8_names_survive_every_output(make_command, dataset, tmp_path):
    root = shutil.copytree(dataset.images, tmp_path / os.fsdecode(b"caf\xe9"))
    query = next((root / "query").iterdir())
    query = query.rename(query.with_stem(query.stem + os.fsdecode(b"\xff")))
    weights = "--weights", FIXTURES / "run" / "model.pth"
    run_cli("test", *weights, "--root", root, "--json", tmp_path / "scores.json", "--html", tmp_path / "scores.html")
    run_cli("calibrate", *weights, "--root", root, "--false-match-rate", 0.1, "--out", tmp_path / "model.pth")
    run_cli("embed", query, *weights, "--out", tmp_path / "features.npz")
    run_cli("index", query, *weights, "--out", tmp_path / "gallery")
    run_cli("search", query, "--gallery", tmp_path / "gallery", "--json", tmp_path / "a", "--html", tmp_path / "b")
    (result,) = json.loads((tmp_path / "a").read_text("utf-8"))
    assert result["matches"][0]["path"] == np.load(tmp_path / "features.npz")["paths"][0] == str(query)
    assert list(json.loads((tmp_path / "scores.json").read_text("utf-8"))["results"]) == [root.name]
    assert "caf" in (tmp_path / "scores.html").read_text("utf-8")
