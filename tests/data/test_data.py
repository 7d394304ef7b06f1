"""Data sets: names, splits, CSV lists and the checks before training."""

import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import build_training_arguments, run_cli, run_failing_cli

import tlreid_ext
from tlreid_ext import UserError
from tlreid_ext.config import load_config
from tlreid_ext.data import market_download as market
from tlreid_ext.data.images import list_images
from tlreid_ext.data.reader import read_dataset
from tlreid_ext.data.records import Record
from tlreid_ext.data.splits import hold_out_identities
from tlreid_ext.torchreid_adapter.imports import torchreid
from tlreid_ext.torchreid_adapter.sources import load_targets


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


@pytest.mark.parametrize("parent", ["run1_c2", "set[1]"])
def test_market_names_are_parsed_by_reader_and_stock_dataset(parent, tmp_path):
    root, names = (
        tmp_path / parent,
        ["0007_c1s1_0.jpg.jpg", "0042_c12s1_0.JPG", "1000_c2s1_0.png", "-1_c1s1_0.jpg", "Thumbs.db", "._0001.jpg"],
    )
    create_files(
        root / "market1501" / market.DIRECTORY_NAME, *(f"{split}/{name}" for split in market.COUNTS for name in names)
    )
    (splits,) = load_targets(load_config(None, ["data.root", root]))
    assert [record[1:3] for record in splits.query] == [("7", "0"), ("42", "11"), ("1000", "1")]
    tlreid_ext.register()
    stock = torchreid.data.datasets.Market1501(root=str(root), verbose=False)
    assert [item[1:3] for item in stock.train] == [(0, 0), (1, 11), (2, 1)]


def test_empty_root_suggests_download_without_downloading(tmp_path):
    assert "tlreid download market1501" in run_failing_cli(*build_training_arguments(tmp_path, tmp_path / "log"))
    tlreid_ext.register()
    with pytest.raises(UserError, match="tlreid download market1501"):
        torchreid.data.ImageDataManager(str(tmp_path), "market1501")
    assert not list(tmp_path.iterdir())


def test_stock_data_manager_rejects_unknown_transforms_and_truncated_images(dataset, tmp_path):
    tlreid_ext.register()
    with pytest.raises(UserError, match="random_flip"):
        torchreid.data.ImageDataManager(str(dataset.root), "market1501", transforms=["random_flop"])
    (tmp_path / "cut.jpg").write_bytes(list_images(dataset.query)[0].read_bytes()[:900])
    item = [(str(tmp_path / "cut.jpg"), 0, 0)]
    with pytest.raises(UserError, match=r"cut\.jpg"):
        torchreid.data.ImageDataset(item, item, item, verbose=False)[0]


def test_any_registered_data_set_works_with_masks_and_bar(dataset, weights):
    class CustomDataset(torchreid.data.ImageDataset):
        def __init__(self, root="", **options):
            splits = [
                [(str(p), int(p.name[:4]), int(p.name[6])) for p in list_images(directory)]
                for directory in (dataset.train, dataset.query, dataset.gallery)
            ]
            super().__init__(*splits, **options)

    torchreid.data.register_image_dataset("custom", CustomDataset)
    assert "\nbar " in run_cli(
        "test", "--weights", weights, "-t", "custom", "--masks", dataset.masks, "--rerank", "bar"
    )


@given(st.lists(st.lists(st.sampled_from("abc"), min_size=2, max_size=6), min_size=4, max_size=20), st.integers(0, 9))
def test_sampled_split_is_disjoint_complete_and_scorable(identities, seed):
    records = [
        Record(Path(f"{identity}/{n}.jpg"), f"p{identity}", camera)
        for identity, cameras in enumerate(identities)
        for n, camera in enumerate(cameras)
    ]
    splits = hold_out_identities("custom", records, seed)
    assert sorted(record.path for record in splits.train + splits.test) == sorted(record.path for record in records)
    assert not {record.identity for record in splits.train} & {record.identity for record in splits.test}
    assert not any("no match" in note for note in splits.check_scorable())
    assert set(hold_out_identities("custom", records[::-1], seed).query) == set(splits.query)


def test_identity_directories_accept_arbitrary_names(tmp_path):
    identities = ["007", "7", "Zoë Müller", "a b", "名前"]
    create_files(tmp_path, *(f"{person}/{n}.jpg" for person in identities for n in range(2)), ".DS_Store")
    splits = read_dataset(tmp_path, 0)
    assert {record.identity for record in splits.train + splits.test} == set(identities)
    assert "without the same-camera rule" in splits.check_scorable()[0]
    create_files(tmp_path, "loose.jpg")
    with pytest.raises(UserError, match="cannot tell the identity"):
        read_dataset(tmp_path, 0)


CSV_TEXT = (
    "path,identity,camera,split\nin/a.jpg,007,1,train\nin/b.jpg,7,1,train\nin/c.jpg,Zoë,1,query\n"
    "in/d.jpg,Zoë,2,gallery\n"
)


@pytest.mark.parametrize(
    "content",
    [
        CSV_TEXT.encode(),
        CSV_TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        CSV_TEXT.replace(",1,query", "\xa0,1.0,query").encode(),
        CSV_TEXT.replace(",", "\t").encode("utf-16"),
        ("sep=;\n" + CSV_TEXT.replace(",", ";")).encode(),
        CSV_TEXT.replace(",", ", ").replace("/", "\\").encode(),
        (
            "My list,,,\n\n"
            + CSV_TEXT.replace("path,identity", "Image Path,PERSON_ID").replace("train\n", "Train\n,,,\n")
        ).encode(),
        CSV_TEXT.replace("Zoë,2", "Zoe\u0308,2").encode(),
    ],
)
def test_csv_variants_return_the_same_records(content, tmp_path):
    create_files(tmp_path, *(f"in/{name}.jpg" for name in "abcd"))
    (tmp_path / "list.csv").write_bytes(content)
    splits = read_dataset(tmp_path / "list.csv", 0)
    assert [record.identity for record in splits.train] == ["007", "7"]
    assert splits.test == [Record(tmp_path / "in/c.jpg", "Zoë", "1"), Record(tmp_path / "in/d.jpg", "Zoë", "2")]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("path,", "where,", "no header"),
        ("b.jpg", "gone.jpg", "line 3: .*gone.jpg"),
        (",7,", ",,", "line 3: the identity is empty"),
        (",7,", ",Doe, J,", "more cells"),
        ("b.jpg", "a.jpg", "listed before"),
        ("query", "qeury", "did you mean 'query'"),
        (",2,", ",,", "no camera for d.jpg"),
    ],
)
def test_invalid_csv_raises_error(old, new, message, tmp_path):
    create_files(tmp_path, *(f"in/{name}.jpg" for name in "abcd"))
    (tmp_path / "list.csv").write_text(CSV_TEXT.replace(old, new), "utf-8")
    with pytest.raises(UserError, match=message):
        read_dataset(tmp_path / "list.csv", 0)


def test_leaks_and_unmatched_queries_are_logged_before_training(dataset, tmp_path):
    root = shutil.copytree(dataset.images, tmp_path / "custom")
    shutil.copy(list_images(root / "bounding_box_train")[0], root / "query")
    before, after = run_cli(*build_training_arguments(root, tmp_path / "log", "train.max_epoch", 1)).split("epoch 1/1")
    assert all(text in before for text in ("1 identities are in both", "1 test images are copies", "1 of 13 queries"))
    assert "1 of 13 queries" in after
    assert (
        json.loads((tmp_path / "log" / "scores.json").read_text())["results"]["custom"]["none"]["skipped_queries"] == 1
    )


@pytest.mark.parametrize("split", ["bounding_box_train", "bounding_box_test"])
def test_truncated_image_fails_before_training(split, dataset, tmp_path):
    root = shutil.copytree(dataset.images, tmp_path / "custom")
    truncated_path = list_images(root / split)[3]
    truncated_path.write_bytes(truncated_path.read_bytes()[:900])
    assert truncated_path.name in run_failing_cli(*build_training_arguments(root, tmp_path / "log"))
    assert not list((tmp_path / "log").rglob("*.pth*"))
