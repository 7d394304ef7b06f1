"""Indexing directories, and searching with each method."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from gallery_support import create_feature_gallery
from support import STOCK_MODEL, generate_clustered_features, run_cli, run_failing_cli

from tlreid_ext import Embedder, Gallery, UserError, evaluate, rerank
from tlreid_ext.data.images import list_images
from tlreid_ext.gallery import indexing, snapshot, store
from tlreid_ext.gallery.faiss_index import CandidateIndex, compute_codes, train_codebook


@pytest.fixture
def crops(dataset, tmp_path):
    return shutil.copytree(dataset.gallery, tmp_path / "home" / "crops")


def make_index_arguments(crops, weights, *options):
    return "index", crops, "--weights", weights, "--out", crops.parent / "gallery", *options


def run_search(query, gallery, *options):
    out = gallery.parent / "found.json"
    run_cli("search", query, "--gallery", gallery, "--json", out, *options)
    return json.loads(out.read_text())


def test_gallery_adds_removes_and_relocates_images(crops, weights, dataset, tmp_path):
    paths = list_images(crops)
    assert "24 images: 24 embedded" in run_cli(*make_index_arguments(crops, weights))
    paths[0].unlink()
    paths[1].rename(crops / "renamed.jpg")
    shutil.copy(list_images(dataset.query)[0], paths[2])
    (crops / "empty.jpg").touch()
    out = run_cli(*make_index_arguments(crops, weights))
    assert "23 images: 1 embedded now, 2 forgotten" in out
    assert "empty.jpg" in out
    assert "71 images" in run_cli("index", dataset.train, "--weights", weights, "--out", crops.parent / "gallery")

    moved = crops.parent.rename(tmp_path / "moved")
    for query in (moved / "crops" / "renamed.jpg", moved / "crops" / paths[2].name, list_images(dataset.train)[7]):
        (result,) = run_search(query, moved / "gallery", "--top-k", 3)
        assert (result["query"], len(result["matches"]), result["matches"][0]["path"]) == (str(query), 3, str(query))
    assert "71 images: 0 embedded" in run_cli(*make_index_arguments(moved / "crops", weights))
    assert len(list((moved / "gallery").glob("generation-*"))) == 1


def test_unavailable_directory_is_kept_when_another_is_indexed(crops, weights, dataset, tmp_path):
    embedder, first_path = Embedder.load(weights, precision="fp32"), list_images(crops)[0]
    Gallery.index(crops, tmp_path / "gallery", embedder)
    disk = crops.rename(tmp_path / "disk")
    crops.mkdir()  # an empty mount point
    assert len(Gallery.index(dataset.query, tmp_path / "gallery", embedder)) == 36
    disk.replace(crops)
    assert Gallery(tmp_path / "gallery").search(first_path)[0].matches[0].path == first_path


def test_deleted_image_is_removed_when_parent_or_child_is_indexed(crops, weights):
    (child := crops / "child").mkdir()
    paths = [path.rename(child / path.name) for path in list_images(crops)[:4]]
    embedder, directory = Embedder.load(weights, precision="fp32"), crops.parent / "gallery"
    for source, expected_count in (child, 3), (crops, 22), (child, 21):
        paths.pop().unlink()
        assert len(Gallery.index(source, directory, embedder)) == expected_count


@pytest.mark.parametrize("fault", ["empty mount point", "dangling link", "read error"])
def test_unavailable_subdirectory_is_kept_when_its_parent_is_indexed(fault, crops, weights, tmp_path, monkeypatch):
    (disk := tmp_path / "disk" / "day").mkdir(parents=True)
    list_images(crops)[0].rename(disk / "image.jpg")
    drive = crops / "drive"
    drive.symlink_to(disk.parent) if fault == "dangling link" else disk.parent.rename(drive)
    run_cli(*make_index_arguments(crops, weights))
    if fault == "read error":
        read_bytes = indexing.read_bytes
        monkeypatch.setattr(indexing, "read_bytes", lambda path: read_bytes(path if drive not in path.parents else ""))
    else:
        shutil.rmtree(drive / "day" if fault == "empty mount point" else disk.parent)
    assert "24 images: 0 embedded now, 0 forgotten" in run_cli(*make_index_arguments(crops, weights))
    assert "Removed 1 " in run_cli("remove", drive, "--gallery", crops.parent / "gallery")


def test_deleted_subdirectory_is_removed(crops, weights):
    (child := crops / "child").mkdir()
    list_images(crops)[0].rename(child / "image.jpg")
    run_cli(*make_index_arguments(crops, weights))
    shutil.rmtree(child)
    assert "23 images: 0 embedded now, 1 forgotten" in run_cli(*make_index_arguments(crops, weights))


def test_replaced_file_is_marked_as_changed(crops, weights, dataset):
    first, second = list_images(crops)[:2]
    run_cli(*make_index_arguments(crops, weights))
    shutil.copy(list_images(dataset.query)[0], first)
    second.unlink()
    (result,) = run_search(dataset.gallery / first.name, crops.parent / "gallery", "--top-k", 24)
    assert [match["path"] for match in result["matches"] if match["changed"]] == [str(first)]
    assert "changed since" in run_cli("search", dataset.gallery / first.name, "--gallery", crops.parent / "gallery")


def test_copies_and_links_are_indexed_once(crops, weights, tmp_path):
    embedder = Embedder.load(weights, precision="fp32")
    assert Gallery.index(crops, crops.parent / "gallery", embedder).embedder.dtype == torch.float32
    copy = shutil.copytree(crops.parent, tmp_path / "copy")
    list_images(copy / "crops")[0].unlink()
    assert len(Gallery.index(copy / "crops", copy / "gallery", embedder)) == 23
    (tmp_path / "link").symlink_to(crops)
    list_images(crops)[0].unlink()
    assert len(Gallery.index(tmp_path / "link", crops.parent / "gallery", embedder)) == 23
    assert len(Gallery.index(copy / "crops", crops.parent / "gallery", embedder)) == 23


def test_queries_default_to_the_indexing_precision(weights, dataset, tmp_path):
    Gallery.index(list_images(dataset.query)[0], tmp_path, Embedder.load(weights, precision="fp16"))
    assert Gallery(tmp_path).embedder.dtype == torch.float16  # never the automatic choice on a CPU
    assert Gallery(tmp_path, precision="fp32").embedder.dtype == torch.float32


def test_indexing_above_the_exact_size_builds_a_faiss_index(weights, dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "MAX_EXACT_SIZE", 10)
    gallery, path = Gallery.index(dataset.gallery, tmp_path, Embedder.load(weights)), list_images(dataset.gallery)[0]
    assert gallery.search(path, 1)[0].nearest[0].path == path
    assert isinstance(gallery._snapshot, snapshot._QuantizedSnapshot)


def test_stored_paths_do_not_depend_on_the_locale(crops, weights, tmp_path, monkeypatch):
    path = list_images(crops)[0].rename(crops / "é.jpg")
    Gallery.index(path, tmp_path / "gallery", Embedder.load(weights, precision="fp32"))
    monkeypatch.setattr(os, "fsdecode", lambda name: os.fsencode(name).decode("ascii", "surrogateescape"))  # LC_ALL=C
    stored_path = Gallery(tmp_path / "gallery").search_features(np.ones((1, 512)))[0].nearest[0].path
    assert str(stored_path).encode("ascii", "surrogateescape") == bytes(path)


def test_gallery_preserves_global_state(weights, dataset, tmp_path):
    random_state, query_path = torch.get_rng_state(), list_images(dataset.query)[0]
    torch.set_default_dtype(torch.float64)
    try:
        gallery = Gallery.index(dataset.query, tmp_path, Embedder.load(weights, precision="fp32"), dataset.masks)
        for method in snapshot.METHODS:
            assert gallery.search(query_path, 1, method, dataset.masks)[0].matches[0].path == query_path
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_plain_search_imports_no_model_library(stock_weights, dataset, tmp_path):
    query_path = list_images(dataset.query)[0]
    run_cli("index", query_path, "--weights", stock_weights, "--out", tmp_path)
    script = "import sys; from tlreid_ext.cli import main; assert main() == 0; print(*sys.modules)"
    output = subprocess.check_output(
        [sys.executable, "-c", script, "search", query_path, "--gallery", tmp_path], text=True
    )
    assert f"0.000  {query_path}" in output
    unneeded = {"torchreid", "timm", "torchvision", "matplotlib", "sklearn", "faiss", "cv2"}
    assert unneeded & set(output.split()) == set()


def test_gallery_of_an_onnx_model_needs_no_other_file(weights, dataset, tmp_path):
    run_cli("export", "--weights", weights, "--out", model_path := tmp_path / "model.onnx")
    run_cli("index", dataset.query, "--weights", model_path, "--out", tmp_path / "gallery")
    model_path.unlink()
    path = list_images(dataset.query)[0]
    assert run_search(path, tmp_path / "gallery")[0]["matches"][0]["path"] == str(path)


def test_gallery_rejects_model_mismatch(crops, weights, stock_weights):
    run_cli(*make_index_arguments(crops, stock_weights, "--model", STOCK_MODEL))
    assert "another model" in run_failing_cli(*make_index_arguments(crops, weights))
    gallery, other = Gallery(crops.parent / "gallery"), Embedder.load(weights)
    with pytest.raises(UserError, match="another model"):
        gallery.search_features(other(crops), fingerprint=other.model.fingerprint)
    with pytest.raises(UserError, match="another model"):
        gallery.search_features(np.ones((1, 7)))
    with pytest.raises(UserError, match="indexed with --masks"):
        gallery.search(crops, rerank="bar")


def test_bar_search_is_equal_in_cli_and_python(weights, dataset, tmp_path):
    gallery = Gallery.index(dataset.gallery, tmp_path / "gallery", Embedder.load(weights), dataset.masks)
    results = gallery.search(dataset.query, 5, "bar", dataset.masks)
    listed = run_search(dataset.query, tmp_path / "gallery", "--rerank", "bar", "--masks", dataset.masks, "--top-k", 5)
    assert [[match["path"] for match in result["matches"]] for result in listed] == [
        [str(match.path) for match in result.matches] for result in results
    ]
    assert results != gallery.search(dataset.query, 5, "k-reciprocal")


@pytest.mark.parametrize(("max_exact_size", "tolerance"), [(10_000, 0.03), (100, 0.05)])
def test_single_query_reranking_map_is_close_to_batch(max_exact_size, tolerance, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "MAX_EXACT_SIZE", max_exact_size)
    query, features, labels = generate_clustered_features(40, 1500, width=64, identity_count=100, noise=1.5)
    gallery = create_feature_gallery(tmp_path, features, track=range(1500))
    plain, batch = (rerank(query, features, method) for method in ("none", "k-reciprocal"))
    rows = [[int(match.track) for match in result.matches] for result in gallery.search_features(query)]
    assert rows == plain.top(10)[1].tolist()
    single = evaluate(gallery.distances(query, "k-reciprocal"), *labels).mAP
    assert single > evaluate(batch, *labels).mAP - tolerance > evaluate(plain, *labels).mAP


@pytest.mark.parametrize("max_exact_size", [10_000, 100])
def test_bar_plus_corrects_for_cameras(max_exact_size, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "MAX_EXACT_SIZE", max_exact_size)
    query, features, labels = generate_clustered_features(15, 400, width=32, identity_count=40, noise=0.8)
    offsets = np.random.default_rng(1).normal(size=(3, 32)).astype(np.float32) / 5
    query, features = query + offsets[labels[2]], features + offsets[labels[3]]
    gallery = create_feature_gallery(tmp_path, features, camera=labels[3])
    distances = gallery.distances(query, "bar-plus", camera=labels[2])
    assert evaluate(distances, *labels).mAP > evaluate(gallery.distances(query), *labels).mAP + 0.2
    alone = Gallery(tmp_path).distances(query[-1:], "bar-plus", camera=labels[2][-1])
    np.testing.assert_allclose(alone, distances[-1:], atol=1e-4)
    assert all(np.isfinite(gallery.distances(query[:1], "bar-plus", camera=name)).all() for name in (None, "new"))


def test_bar_plus_reads_the_camera_from_the_name_or_the_option(weights, dataset, tmp_path):
    gallery = Gallery.index(dataset.gallery, tmp_path / "gallery", Embedder.load(weights))
    path = list_images(dataset.query)[0]

    def get_cli_distances(*options):
        (result,) = run_search(path, tmp_path / "gallery", "--rerank", "bar-plus", *options)
        return pytest.approx([match["distance"] for match in result["matches"]], abs=1e-5)

    def get_distances(images, **options):
        return [match.distance for match in gallery.search(images, rerank="bar-plus", **options)[0].matches]

    assert get_cli_distances() == get_distances([path]) == get_distances(path, camera=1)
    assert get_distances(path) != get_cli_distances("--camera", 2) == get_distances(path, camera="2")
    assert get_cli_distances(path, "--combine") == get_distances([path, path], combine=True)


def test_combined_query_beats_its_images(tmp_path):
    query, features, labels = generate_clustered_features(120, 400, identity_count=20, noise=2)
    gallery = create_feature_gallery(tmp_path, features, identity=labels[1])
    single = [result.nearest[0].identity for result in gallery.search_features(query, 1)]
    for method in "none", "k-reciprocal", "bar-plus":
        results = [gallery.search_features(query[labels[0] == name], 1, method, combine=True) for name in labels[0]]
        combined = [result.nearest[0].identity for (result,) in results]
        assert np.mean(combined == labels[0].astype(str)) > np.mean(single == labels[0].astype(str)) + 0.2


def test_high_dimensional_candidates_include_identical_image():
    features = np.random.default_rng(0).choice(np.float32([-1, 1]), (700, 1024)) / 32
    codebook = train_codebook(features)
    candidate_index = CandidateIndex(codebook, [(np.arange(700), compute_codes(codebook, features))])
    assert all(row in candidate_index.find_candidates(features[row], 5) for row in range(20))


@pytest.mark.parametrize("size", [1, 3])
def test_tiny_gallery_can_be_re_ranked(size, tmp_path):
    features = generate_clustered_features(1, size)[1]
    gallery = create_feature_gallery(tmp_path, features, track=range(size))
    for method in "k-reciprocal", "bar-plus":
        (result,) = gallery.search_features(features[-1:], 10, method)
        assert (len(result.matches), result.matches[0].track) == (size, str(size - 1))
