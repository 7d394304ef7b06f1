"""Directories, lists and path patterns."""

import re
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support import build_training_arguments, run_cli, run_failing_cli

from tlreid_ext import Embedder, UserError
from tlreid_ext.cli.options import build_config
from tlreid_ext.cli.parser import parse_arguments
from tlreid_ext.config import load_config
from tlreid_ext.data.images import list_images
from tlreid_ext.data.reader import read_dataset, read_images
from tlreid_ext.data.records import Record
from tlreid_ext.report.figures import save_figure
from tlreid_ext.torchreid_adapter.sources import load_targets


def create_files(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def get_partition(labels):
    """Return codes that are equal for two labelings that differ only in their names."""
    codes = {}
    return [codes.setdefault(label, len(codes)) for label in labels]


def load_root(root, *arguments):
    (splits,) = load_targets(build_config(parse_arguments(["test", "--root", str(root), *arguments])))
    return splits


MARKET_DIRECTORIES = {"train": "bounding_box_train", "query": "query", "gallery": "bounding_box_test"}
# name: (template of the relative path, --path-pattern, text of the expected error)
LAYOUTS = {
    "market": ("{market_split}/{person:04}_c{camera}s1_{index:06}_00.jpg", None, None),
    "archive": ("Market-1501/{market_split}/{person:04}_c{camera}s1_{index:06}_00.jpg", None, None),
    "veri": ("image_{test_split}/{person:04}_c{camera:03}_{index:08}_0.jpg", None, None),
    "ltcc": ("{test_split}/{person:03}_{outfit}_c{camera}_{index:06}.png", None, None),
    "identity directories": ("{split}/name {person}/{person:04}_c{camera}_{index}.jpg", None, None),
    "camera directories": ("{split}/cam{camera}/{person:04}_c{camera}_{index}.jpg", None, None),
    "identity, camera": ("{split}/p{person}/cam{camera}/{index}.jpg", None, None),
    "camera, identity": ("{split}/camera_{camera}/p{person}/{index}.jpg", None, None),
    "pattern": ("{split}/p{person}/door{camera}_{index}.png", "{identity}/{camera}_{}.png", None),
    "split in name": ("{camera}-{person}-{split}-{index}.jpg", "{camera}-{identity}-{split}-{frame:d}", None),
    "viper": ("{split}/cam_{camera}/{person:03}_{index}.bmp", None, "named like a camera"),
    "unknown depth": ("{split}/p{person}/door{camera}/{index}.jpg", None, "which directory"),
    "batches": ("{split}/batch{outfit}/{person:04}_c{camera}_{index}.jpg", None, "disagree"),
    "list": ("images/{index}.jpg", None, None),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=6)
@given(st.lists(st.integers(1, 999), min_size=4, max_size=6, unique=True), st.integers(2, 3), st.randoms())
def test_every_layout_returns_the_written_labels(tmp_path_factory, layout, identities, camera_count, rng):
    template, pattern, expected_error = LAYOUTS[layout]
    root, expected = tmp_path_factory.mktemp("layout"), {}
    for position, person in enumerate(identities):
        for camera in range(1, camera_count + 1):
            for image_index in range(rng.randint(2, 3)):
                split = "train" if position < 2 else "gallery" if image_index else "query"
                fields = {"market_split": MARKET_DIRECTORIES[split], "test_split": split.replace("gallery", "test")}
                fields |= {"person": person, "camera": camera, "split": split, "outfit": 1 + image_index % 2}
                expected[root / template.format(index=len(expected), **fields)] = person, camera, split
    create_files(root, expected)
    if layout == "list":
        rows = [f"{path.relative_to(root)},{','.join(map(str, labels))}" for path, labels in expected.items()]
        (root := root / "list.csv").write_text("\n".join(["file,pid,camera_name,set", *rows]))
    if expected_error:
        with pytest.raises(UserError, match=expected_error) as error:
            read_dataset(root)
        patterns = re.findall(r"--path-pattern '(.*?)'", str(error.value))
        assert len(patterns) == 2
        pattern = patterns[layout == "batches"]
    splits = read_dataset(root, path_pattern=pattern)
    actual = {r.path: (r.identity, r.camera, split) for split in MARKET_DIRECTORIES for r in getattr(splits, split)}
    assert actual.keys() == expected.keys()
    for column in range(3):
        assert get_partition(actual[p][column] for p in expected) == get_partition(v[column] for v in expected.values())
    assert all(actual[path][2] == labels[2] for path, labels in expected.items())
    assert set(read_images(root, pattern).records) == set(splits.train + splits.test)


@pytest.mark.parametrize(("train", "test"), [("train", "test"), ("mask_train_v2", "mask_test_v2")])
def test_msmt17_follows_its_lists(train, test, tmp_path, capsys):
    for camera, split in enumerate(("train", "val", "query", "gallery"), 1):
        names = [f"{person:04}/{person:04}_000_{camera:02}_0303morning_0015_0.jpg" for person in range(2)]
        create_files(tmp_path / (train if camera < 3 else test), names)
        (tmp_path / f"list_{split}.txt").write_text("".join(f"{name} {int(name[:4])}\n" for name in names))
    splits = load_root(tmp_path)
    assert [record[1:3] for record in splits.train] == [("train 0", "1"), ("train 1", "1")]
    assert [record[1:3] for record in splits.test] == [("0", "3"), ("1", "3"), ("0", "4"), ("1", "4")]
    assert "2 images of the split val" in capsys.readouterr().out


def test_prcc_has_camera_a_as_its_gallery(tmp_path):
    for kind in ("rgb", "sketch"):
        create_files(tmp_path / kind, [f"{s}/092/{c}_cropped_rgb001.jpg" for s in ("train", "val") for c in "AC"])
        create_files(tmp_path / kind, [f"test/{camera}/001/cropped_rgb001.jpg" for camera in "ABC"])
    for root in (tmp_path, tmp_path / "rgb"):
        splits = load_root(root)
        labels = [(record.identity, record.camera, record.clothes) for record in splits.train + splits.test]
        assert labels == [("092", "A", "1"), ("092", "C", "2"), ("001", "B", "1"), ("001", "C", "2"), ("001", "A", "1")]


def test_ltcc_names_have_clothes_and_similar_names_are_ambiguous(tmp_path):
    create_files(tmp_path, ["001_2_c12_5.png", "002_1_c3_7.png"])
    assert read_images(tmp_path).records[0] == Record(tmp_path / "001_2_c12_5.png", "1", "12", clothes="2")
    create_files(tmp_path, ["2024_17_c1_1.png"])
    with pytest.raises(UserError, match="either 2024_17 or its first number"):
        read_dataset(tmp_path)


def test_camera_directories_with_arbitrary_names_are_not_identities(tmp_path):
    create_files(tmp_path, [f"{c}/{p:04}_{n}.jpg" for c in ("a", "b", "c", "d") for p in range(9) for n in range(2)])
    with pytest.raises(UserError, match=re.escape("'{camera}/{identity}_{}'")):
        read_dataset(tmp_path)
    assert {record.identity for record in read_images(tmp_path).records} == {""}


@pytest.mark.parametrize("pattern", [None, "{identity}/{}"])
def test_people_named_like_splits_and_in_two_normal_forms(pattern, tmp_path):
    identities = ["Ana", "Cameron", "Val", "test", "Zoë"]
    create_files(tmp_path, [f"{person}/{index}.jpg" for person in identities for index in range(2)])
    create_files(tmp_path, [unicodedata.normalize("NFD", "Zoë/2.jpg")])
    splits = read_dataset(tmp_path, path_pattern=pattern)
    assert {record.identity for record in splits.train + splits.test} == set(identities)
    assert len(splits.train + splits.test) == 11


@pytest.mark.parametrize(("val_identities", "message"), [("ef", "val is the test split"), ("ab", "merged with train")])
def test_val_beside_train_is_used_without_a_leak(val_identities, message, tmp_path, capsys):
    create_files(tmp_path, [f"train/{person}/{index}.jpg" for person in "abcd" for index in range(2)])
    create_files(tmp_path, [f"val/{person}/{index}.jpg" for person in val_identities for index in (2, 3)])
    create_files(tmp_path, ["extra/x/0.jpg", "clip.mp4"])
    splits = read_dataset(tmp_path)
    assert len(splits.train + splits.test) == 12
    assert not {record.identity for record in splits.train} & {record.identity for record in splits.test}
    summary = capsys.readouterr().out
    assert all(text in summary for text in (message, "clip.mp4", "extra/x/0.jpg"))
    assert summary.count("\n") == 2


def test_junk_is_counted_and_combineall_omits_distractors(tmp_path):
    names = ["train/0001_c1_0.jpg", "query/0002_c1_0.jpg", "gallery/0002_c2_0.jpg"]
    names += ["gallery/0000_c2_0.jpg", "gallery/-1_c2_0.jpg"]
    create_files(tmp_path, names)
    rows = [f"{name},{float(Path(name).name.split('_')[0])},{Path(name).parent}" for name in names]
    (tmp_path / "list.csv").write_text("\n".join(["path,identity,split", *rows]))
    for source in (str(tmp_path), str(tmp_path / "list.csv")):
        splits = load_targets(load_config(None, ["data.combineall", True, "data.sources", [source]]))[0]
        assert [record.identity for record in splits.train] == ["1", "2", "2"]
        assert sorted(record[1:3] for record in splits.gallery) == [("0", "2"), ("2", "2")]
        assert ["1 junk" in splits.notes[0], "Leak" in splits.notes[1]] == [True, True]


def test_distractors_are_never_sampled_as_queries(tmp_path):
    create_files(tmp_path, [f"{p:04}_c{n % 2}_{n}.jpg" for p in range(6) for n in range(4 if p else 30)])
    splits = read_dataset(tmp_path)
    assert "0" not in {record.identity for record in splits.train + splits.query}
    assert sum(record.identity == "0" for record in splits.gallery) == 30


def test_list_has_optional_labels_and_keeps_its_order(tmp_path):
    create_files(tmp_path, ["b.jpg", unicodedata.normalize("NFD", "é.jpg")])
    content = "Path;Camera;Track ID;Frame;Clothes;score\né.jpg;door;7;12.0;red;1\nb.jpg;hall;;;;1\n"
    (tmp_path / "crops.csv").write_text(content, "utf-8")
    image_set = read_images(tmp_path / "crops.csv")
    assert [record[1:] for record in image_set.records] == [("", "door", "7", 12, "red"), ("", "hall", "", None, "")]
    assert "1 columns (score)" in image_set.format_summary()
    with pytest.raises(UserError, match="no column named identity"):
        read_dataset(tmp_path / "crops.csv")


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("{identiy}/{}", "did you mean 'identity'"),
        ("{identity:zz}/{}", "invalid path pattern"),
        ("{identity}/{}.png", "matches no image .* such as a/0.jpg"),
        ("{camera}/{}", "no {identity} field"),
    ],
)
def test_invalid_pattern_raises_error(pattern, message, tmp_path):
    create_files(tmp_path, ["a/0.jpg"])
    with pytest.raises(UserError, match=message):
        read_dataset(tmp_path, path_pattern=pattern)


def test_outputs_and_masks_are_not_images(tmp_path):
    create_files(tmp_path, ["0.jpg", "0.png", "0_mask.png", "given/0.png", "index/gallery.json", "index/a/0.png"])
    for name in ("report-figures/cmc.png", "sheet.jpg"):
        save_figure(tmp_path / name, Image.new("RGB", (4, 4)))
    (tmp_path / "masks").mkdir()
    Image.new("L", (4, 4)).save(tmp_path / "masks" / "0.png")
    assert read_images(tmp_path, None, [tmp_path / "given", tmp_path]).paths == [tmp_path / "0.jpg"]


def test_commands_and_embedder_read_lists_and_patterns(dataset, weights, tmp_path):
    paths = list_images(dataset.query)[2::-1]
    (images := tmp_path / "list.csv").write_text("\n".join(["path", *map(str, paths)]))
    options = "--weights", weights, "--precision", "fp32", "--out"
    assert "3 images, no identities, 2 cameras" in run_cli("embed", images, *options, tmp_path / "features.npz")
    expected = Embedder.load(weights, precision="fp32")(images)
    np.testing.assert_allclose(np.load(tmp_path / "features.npz")["features"], expected, atol=1e-5)
    run_cli("index", images, *options, tmp_path / "gallery")
    output = run_cli("search", dataset.query, "--path-pattern", "{identity}_c2_{}", "--gallery", tmp_path / "gallery")
    assert "6 images that do not match" in output
    assert all(str(path) in output for path in paths)
    assert "no image" in run_failing_cli(
        "test", "--root", dataset.query, "--weights", weights, "--path-pattern", "x{identity}"
    )


def test_identities_of_two_sources_are_disjoint(dataset, tmp_path):
    copy = shutil.copytree(dataset.images, tmp_path / "copy")
    pairs = "train.max_epoch", 1, "-s", dataset.images, copy, "-t", dataset.root / "market1501"
    assert re.search(r"train +96 +16 ", run_cli(*build_training_arguments(tmp_path, tmp_path / "log", *pairs)))


@pytest.mark.parametrize("heading", ["image", "picture", "File Name"])
def test_path_column_has_synonyms(heading, tmp_path):
    create_files(tmp_path, ["a.jpg"])
    (tmp_path / "list.csv").write_text(f"{heading},identity\na.jpg,1\n")
    assert read_images(tmp_path / "list.csv").records == [Record(tmp_path / "a.jpg", "1")]


def test_train_and_test_may_have_different_layouts(tmp_path):
    create_files(tmp_path, ["train/Ana/1.jpg", "train/Bo/1.jpg", "query/0001_c1_0.jpg", "gallery/0001_c2_0.jpg"])
    splits = read_dataset(tmp_path)
    assert [r[1:3] for r in splits.train + splits.test] == [("Ana", ""), ("Bo", ""), ("1", "1"), ("1", "2")]


def test_formatted_numbers_in_a_list(tmp_path):
    cells = {"1,001": "1001", "1\xa0001": "1001", "1.001E+03": "1001", "1.2000e+02": "120", "(1)": "-1", "007": "007"}
    create_files(tmp_path, [f"{index}.jpg" for index in range(len(cells))])
    rows = [f"{index}.jpg;{cell}" for index, cell in enumerate(cells)]
    (source := tmp_path / "list.csv").write_text("\n".join(["path;identity", *rows]), "utf-8")
    assert [record.identity for record in read_images(source).records] == list(cells.values())
    source.write_text("path,identity\n0.jpg,1.70000E+18")
    with pytest.raises(UserError, match="line 2: a spreadsheet has rounded the identity"):
        read_images(source)
