import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import REPOSITORY, run_cli, run_failing_cli

from tlreid_ext import Embedder, evaluate, rerank
from tlreid_ext.data.images import list_images, read_image
from tlreid_ext.data.reader import read_dataset
from tlreid_ext.evaluation.background_swap import create_swapping_reader
from tlreid_ext.masks.background import swap_background
from tlreid_ext.masks.store import MaskStore
from tlreid_ext.ranking.methods import METHODS


def test_command_scores_equal_python_scores(weights, dataset, tmp_path):
    options = "--weights", weights, "--root", dataset.root, "--masks", dataset.masks, "--precision", "fp32"
    options += "--json", tmp_path / "scores.json"
    door = [sys.executable, REPOSITORY / "tools" / "test.py"]
    done = subprocess.run(
        [*door, *options, "--rerank", "all", "--stress", "test.k1", "5"], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    results = json.loads((tmp_path / "scores.json").read_text())["results"]["market1501"]
    assert list(results) == list(METHODS)
    assert results["none"]["swapped_mAP"] != results["none"]["mAP"]

    splits, embedder = read_dataset(dataset.images, 0), Embedder.load(weights, precision="fp32")
    query, gallery = (
        embedder.embed_files([r.path for r in side], MaskStore(dataset.masks, dataset.images))
        for side in (splits.query, splits.gallery)
    )
    ranking = rerank(
        query.features, gallery.features, "bar", query_masked=query.masked, gallery_masked=gallery.masked, k1=5
    )
    scores = evaluate(
        ranking, *([record[column] for record in side] for column in (1, 2) for side in (splits.query, splits.gallery))
    )
    assert [results["bar"][key] for key in ("mAP", "rank1", "mINP")] == pytest.approx(
        [scores.mAP, scores.cmc[0], scores.mINP]
    )


def test_plain_scores_accompany_reranking_and_missing_masks_raise_error(weights, dataset, tmp_path):
    arguments = "test", "--weights", weights, "--root", dataset.root
    assert re.search(r"\nnone .*\nk-reciprocal ", run_cli(*arguments, "--rerank", "k-reciprocal"))
    assert "bar is left out" in run_cli(*arguments, "--rerank", "all")
    assert "needs masks" in run_failing_cli(*arguments, "--rerank", "bar")
    assert "24 of 36 masks are missing" in run_failing_cli(
        *arguments,
        "--rerank",
        "bar-plus",
        "--masks",
        shutil.copytree(dataset.masks / "query", tmp_path / "query").parent,
    )


def test_validation_split_uses_training_identities(weights, dataset):
    arguments = "test", "--weights", weights, "--root", dataset.root, "data.validation", 3
    assert "market1501-validation: 6 queries, 12 gallery" in run_cli(*arguments, "--allow-training-identities")


def test_stress_test_changes_only_the_background(dataset):
    paths, masks = list_images(dataset.query), MaskStore(dataset.masks, dataset.images)
    change = np.abs(np.asarray(create_swapping_reader(paths, masks)(paths[0]), int) - np.asarray(read_image(paths[0])))
    person = masks.read(paths[0], (64, 128))
    assert change[person].max() == 0
    assert change[~person].mean() > 10


def test_batched_swap_equals_swapping_each_image(dataset):
    paths, masks = list_images(dataset.train)[:35], MaskStore(dataset.masks, dataset.images)
    read_swapped_image = create_swapping_reader(paths, masks)

    def read_tensors(path):
        image = torch.from_numpy(np.array(read_image(path))).permute(2, 0, 1)[None] / 255
        return image, torch.from_numpy(np.array(masks.read(path, (64, 128))))[None, None].float()

    for index in (0, 31, 32, 34):
        expected = swap_background(*read_tensors(paths[index]), *read_tensors(paths[(index + 1) % 35]))
        np.testing.assert_allclose(read_swapped_image(paths[index]), 255 * expected[0].permute(1, 2, 0), atol=0.51)
