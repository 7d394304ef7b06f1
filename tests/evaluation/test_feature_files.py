"""`test --features`, on files as users save them."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from evaluation_support import (
    compute_distances,
    generate_arrays,
    run_with_json,
    save_arrays,
    score_arrays,
    score_slowly,
)
from support import run_cli, run_failing_cli

QUERY, GALLERY = generate_arrays()
EXPECTED_APS = score_slowly(compute_distances(QUERY, GALLERY), QUERY, GALLERY)[0]


def select(arrays, *names, **overrides):
    return {name: arrays[name] for name in ("features", *names)} | overrides


def select_labels(arrays, **overrides):
    return select(arrays, "identities", "cameras", **overrides)


VARIANTS = {
    "labels": select_labels,
    "paths": lambda a: select(a, "paths"),
    "identities and paths": lambda a: select(a, "identities", "paths"),
    "windows paths": lambda a: select(a, paths=["C:\\9_c9\\" + path.replace("/", "\\") for path in a["paths"]]),
    "bytes": lambda a: select(a, paths=a["paths"].astype("S")),
    "text labels": lambda a: select(
        a, identities=[f"Zoë {i}" for i in a["identities"]], cameras=a["cameras"].astype("S")
    ),
    "float labels": lambda a: select(a, identities=a["identities"].astype("f4"), cameras=a["cameras"].astype(float)),
    "large labels": lambda a: select_labels(a, identities=a["identities"].astype("u8") + 2**63),
    "matlab shapes": lambda a: select(a, identities=a["identities"][None], cameras=a["cameras"][:, None]),
    "feature maps": lambda a: select_labels(a, features=np.asfortranarray(a["features"], ">f8")[..., None, None]),
    "other names": lambda a: {"feats": a["features"], "pids": a["identities"], "camids": a["cameras"] - 1},
    "unused objects": lambda a: select_labels(a, paths=[*map(Path, a["paths"])], config={"a": 1}),
    "blank labels": lambda a: select(a, "paths", identities=[""] * len(a["paths"])),
}
MIXED_VARIANTS = {
    "labels and paths": (select_labels(QUERY), select(GALLERY, "paths")),
    "cameras from 0": (select_labels(QUERY, cameras=QUERY["cameras"] - 1), select(GALLERY, "paths")),
    "renumbered": (select(QUERY, "paths", identities=QUERY["identities"] + 5), select(GALLERY, "paths")),
    "padded text": (select_labels(QUERY, identities=[f"{i:04}" for i in QUERY["identities"]]), select_labels(GALLERY)),
}


@pytest.mark.parametrize("name", [*VARIANTS, *MIXED_VARIANTS])
def test_file_variants_give_equal_scores(name, tmp_path):
    sides = MIXED_VARIANTS.get(name) or [*map(VARIANTS[name], (QUERY, GALLERY))]
    assert score_arrays(tmp_path, sides)["results"]["features"]["none"]["ap"] == pytest.approx(EXPECTED_APS)


def test_identity_directories_and_path_patterns_give_labels(tmp_path):
    for template, options in (
        ("/data/p{}/cam{}/{}.png", []),
        ("/data/p{}/img_c{}_{}.png", []),
        ("{}-{}-{}.png", ["--path-pattern", "{identity}-{camera}-{}"]),
    ):
        sides = [
            select(a, paths=[*map(template.format, a["identities"], a["cameras"], range(999))])
            for a in (QUERY, GALLERY)
        ]
        assert score_arrays(tmp_path, sides, *options)["results"]["features"]["none"]["ap"] == pytest.approx(
            EXPECTED_APS
        )


def test_junk_is_dropped_before_reranking(tmp_path):
    junk = {name: values[:30] for name, values in select_labels(QUERY, identities=np.full(30, -1)).items()}
    gallery = {name: np.concatenate([values, GALLERY[name]]) for name, values in junk.items()}
    actual, expected = (
        score_arrays(tmp_path, [select_labels(QUERY), side], "--rerank", "k-reciprocal")
        for side in (gallery, select_labels(GALLERY))
    )
    assert actual["results"] == expected["results"]
    assert actual["notes"]["features"] == ["30 junk images (identity -1) are left out."]


def replace_row(values, value):
    return np.concatenate([values[:7], np.full_like(values[:1], value), values[8:]])


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ({"arr_0": QUERY["features"]}, "no array named features (it has arr_0)"),
        (select(QUERY), "has no labels"),
        (select(QUERY, "identities"), "gives no camera"),
        (select(QUERY, paths=[f"{n}.jpg" for n in range(60)]), "cannot tell the identity of 0.jpg"),
        (select_labels(QUERY, cameras=[1, 2]), "has shape (2,); expected (60,)"),
        (select_labels(QUERY, identities=replace_row(QUERY["identities"] * 1.0, np.nan)), "no identity for row 7"),
        (select_labels(QUERY, features=replace_row(QUERY["features"], np.inf)), "first in row 7"),
        (select_labels(QUERY, features=QUERY["features"][:, :5]), "has 5 dimensions"),
        (select_labels(QUERY, features=QUERY["features"].reshape(60, 4, 4)), "must have shape"),
        (select_labels(QUERY, features=np.empty((0, 16))), "must have shape"),
        (select_labels(QUERY, features=QUERY["features"].astype(str)), "save it as float32"),
        (select_labels(QUERY, masked_features=QUERY["features"][:5]), "5 rows of masked_features"),
        (select_labels(QUERY, identities=np.full(60, -1)), "no query has"),
        (select_labels(QUERY, fingerprint="other", version=1), "different models"),
    ],
)
def test_invalid_arrays_raise_one_error(query, message, tmp_path):
    files = save_arrays(tmp_path, [query, select_labels(GALLERY, fingerprint="one", version=1)])
    assert message in run_failing_cli("test", "--features", *files)


def test_damaged_files_and_conflicting_options_raise_one_error(tmp_path):
    query, gallery = save_arrays(tmp_path, [select_labels(QUERY), select_labels(GALLERY)])
    arguments = "test", "--features", query, gallery
    assert "bar needs masked_features" in run_failing_cli(*arguments, "--rerank", "bar")
    assert "--weights does not apply" in run_failing_cli(*arguments, "--weights", "model.pth")
    assert "overwrite an input" in run_failing_cli(*arguments, "--json", gallery)
    content = query.read_bytes()
    for damaged, message in ((content[:999], "truncated"), (content[:999] + bytes(9) + content[1008:], "damaged")):
        query.write_bytes(damaged)
        assert message in run_failing_cli(*arguments)
    query.unlink()
    assert "no feature file" in run_failing_cli(*arguments)


def test_object_arrays_are_not_unpickled(tmp_path):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    files = save_arrays(tmp_path, [select(QUERY, paths=[CreatesDirectory()] * 60), GALLERY])
    assert "pickled Python objects" in run_failing_cli("test", "--features", *files)
    assert not (tmp_path / "unpickled").exists()


def test_output_of_embed_scores_like_the_model(dataset, weights, tmp_path):
    images, files = shutil.copytree(dataset.images, tmp_path / "images"), [tmp_path / "q.npz", tmp_path / "g.npz"]
    model = "--weights", weights, "--precision", "fp32"
    for name, path in zip(("query", "bounding_box_test"), files, strict=True):
        run_cli("embed", images / name, *model, "--out", path)
    expected = run_with_json(tmp_path, *model, "--root", images, "--rerank", "k-reciprocal")
    moved = images.rename(tmp_path / "moved")
    for options in ([], ["--root", moved]):
        actual = run_with_json(tmp_path, "--features", *files, "--rerank", "k-reciprocal", *options)
        assert actual["results"]["features"] == expected["results"]["images"]
        assert actual["queries"]["features"] == expected["queries"]["images"]
    assert "is not under" in run_failing_cli("test", "--features", *files, "--root", moved / "query")
