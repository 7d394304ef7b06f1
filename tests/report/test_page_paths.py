import hashlib
import shlex
from datetime import datetime
from pathlib import Path

import pytest

from tlreid_ext.report.paths import PathFormatter, find_data_directories, strip_directories_in_text
from tlreid_ext.report.provenance import Provenance


@pytest.fixture(autouse=True)
def _set_home(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ana")


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("/srv/project/crops/ben/1.jpg /srv/project/crops/eva/1.jpg", "ben/1.jpg eva/1.jpg"),
        ("/home/ana/1.jpg", "1.jpg"),
        ("/home/ana/work/door/1.jpg /mnt/disk/2024/hall/2.jpg", "door/1.jpg hall/2.jpg"),
        ("/home/ana/1.jpg /home/ana/work/door/2.jpg /3.jpg", "~/1.jpg door/2.jpg 3.jpg"),
        ("/home/ana/a/door/1.jpg /home/ana/b/hall/2.jpg", "door/1.jpg hall/2.jpg"),
    ],
)
@pytest.mark.parametrize("source", [None, Path("/home")])
def test_paths_are_relative_to_the_data(paths, expected, source):
    paths = [*map(Path, paths.split())]
    assert [*map(PathFormatter(find_data_directories(paths, source)).format_path, paths)] == expected.split()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--weights /home/ana/log/model.pth --root=../private/crops/", "--weights model.pth --root=crops"),
        ("--root /home/ana --masks ~/work/masks test.k1 13", "--root '~' --masks masks test.k1 13"),
        ("'/srv/my project/a b; c.jpg'", "'a b; c.jpg'"),
        ("""data.sources "['/srv/a (1)/x', ../b/y, viper]" """, """data.sources "['x', 'y', 'viper']" """),
        ("--path-pattern {identity}/{}.png --weights hf://a/b/c.pth", None),
    ],
)
def test_command_keeps_its_arguments_without_their_directories(arguments, expected):
    actual = Provenance(["test", *shlex.split(arguments)]).format_command()
    assert shlex.split(actual) == ["tlreid", "test", *shlex.split(expected or arguments)]


def test_facts_identify_the_checkpoint_by_content(tmp_path):
    (checkpoint := tmp_path / "model.pth").write_bytes(b"weights")
    date = datetime.fromisoformat("2026-03-01T00:30+01:00")
    facts = dict(Provenance([], [checkpoint], {"masks": tmp_path / "masks", "k2": None}, date).list_facts())
    assert facts["Checkpoint"] == f"model.pth, SHA-256 {hashlib.sha256(b'weights').hexdigest()[:16]}"
    assert facts["Settings"] == "masks=masks, k2=default"
    assert facts["Date"].startswith("2026-02-28 23:30 UTC")


def test_notes_lose_their_directories():
    note = "Leak: 1/2 images (/srv/my project/a.jpg, /home/ana/b.jpg and 3 more), in mAP / Rank-1."
    actual = strip_directories_in_text(note, [Path("/srv/my project/c.jpg")])
    assert actual == "Leak: 1/2 images (a.jpg, b.jpg and 3 more), in mAP / Rank-1."
