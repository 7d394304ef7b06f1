"""Adding and removing while others search. Set TLREID_GALLERY_KILLS to the number of kills (default: 4)."""

import json
import multiprocessing
import os
import pickle
import random
import re
import shutil
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count

import numpy as np
import pytest
from gallery_support import create_feature_gallery, create_linear_embedder
from PIL import Image
from support import generate_clustered_features, run_cli, run_failing_cli

from tlreid_ext import Embedder, Gallery, UserError
from tlreid_ext.data.images import list_images
from tlreid_ext.embedding.cache import FILE_NAME
from tlreid_ext.gallery import snapshot, store
from tlreid_ext.ranking.online import GalleryGraph

KILL_COUNT = int(os.environ.get("TLREID_GALLERY_KILLS", 4))
IMAGES = np.random.default_rng(0).integers(256, size=(6, 16, 8, 3), dtype=np.uint8)


@pytest.fixture
def gallery(tmp_path):
    return Gallery.create(tmp_path / "gallery", create_linear_embedder())


def get_nearest(gallery, images, **options):
    return [result.nearest[0] for result in gallery.search(images, **options)]


def read_all_bytes(directory):
    return b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())


def count_cache_entries(directory):
    with closing(sqlite3.connect(directory / FILE_NAME)) as connection:
        return connection.execute("SELECT count(*) FROM features").fetchone()[0]


def test_arrays_and_files_are_added_with_their_labels(gallery, tmp_path):
    assert (len(gallery), gallery.search(IMAGES[0])[0].matches, gallery.identify_images(IMAGES[0])) == (0, [], [None])
    Image.fromarray(IMAGES[2]).save(path := tmp_path / "0007_c3s1_1.png")
    gallery.add_images(IMAGES[:2, ..., ::-1], identity=["Ana", np.int64(7)], camera="door", track=0, bgr=True)
    gallery.add_images([path], identity="Ben")
    gallery.add_images([path], identity="Jose\u0301")
    gallery.add_images([])
    matches = get_nearest(gallery, IMAGES[:3])
    assert [(match.path, match.identity, match.camera, match.track) for match in matches] == [
        (None, "Ana", "door", "0"),
        (None, "7", "door", "0"),
        (path, "Jos\u00e9", "3", None),
    ]
    assert max(match.distance for match in matches + get_nearest(gallery, IMAGES[0, ..., ::-1], bgr=True)) < 1e-5
    assert [gallery.remove_identity(name) for name in ("Jose\u0301", 7, "Ben", None)] == [1, 1, 0, 0]
    assert (len(gallery), path.exists()) == (1, True)


def test_invalid_input_changes_nothing(gallery, tmp_path):
    gallery.add_images(IMAGES[0], "Ana")
    for call, message in (
        (lambda: gallery.add_images([IMAGES[1], tmp_path / "absent.jpg"]), "cannot read"),
        (lambda: gallery.add_images(IMAGES, ["Ana"]), "1 values for 6 images"),
        (lambda: gallery.add_features(np.ones((1, 5))), "another model"),
        (lambda: gallery.remove("Ana", "Nobody"), "nothing was removed"),
        (lambda: gallery.remove(""), "nothing was removed"),
        (lambda: Gallery.create(tmp_path / "gallery", create_linear_embedder(8)), "another model"),
    ):
        with pytest.raises(UserError, match=message):
            call()
    assert len(Gallery.create(tmp_path / "gallery", gallery.embedder)) == 1


def test_damaged_database_raises_user_error(gallery, tmp_path):
    (path,) = tmp_path.rglob("records.sqlite")
    for content in b"x" * 1000, b"", None:
        path.unlink() if content is None else path.write_bytes(content)
        with pytest.raises(UserError, match="is damaged"):
            len(gallery)


@pytest.mark.parametrize("max_exact_size", [1000, 40])
def test_open_gallery_sees_random_changes(max_exact_size, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "MAX_EXACT_SIZE", max_exact_size)
    monkeypatch.setattr(snapshot, "_MAX_UNINDEXED_CHANGES", 12)
    query, features, _ = generate_clustered_features(1, 100)
    writer, rng = create_feature_gallery(tmp_path, features[:38], identity=range(38)), random.Random(0)
    reader, rows = pickle.loads(pickle.dumps(Gallery(tmp_path))), list(range(38))
    for row in range(38, 70):
        writer.add_features(features[[row]], row)
        rows.append(row)
        if rng.random() < 0.6:
            writer.remove_identity(rows.pop(rng.choice([-1, 0, 20])))
        expected = [rows[index] for index in np.argsort(features[rows] @ -query[0])]
        assert [int(match.identity) for match in reader.search_features(query, 100)[0].nearest] == expected
    np.testing.assert_allclose(reader.distances(query), 2 - 2 * query @ features[rows].T, atol=1e-5)


def test_gallery_that_is_created_again_is_seen(tmp_path):
    features = generate_clustered_features(0, 2)[1]
    reader = create_feature_gallery(tmp_path / "gallery", features[:1], identity="Ana")
    reader.search_features(features)
    shutil.rmtree(tmp_path / "gallery")
    create_feature_gallery(tmp_path / "gallery", features[1:], identity="Ben")
    assert reader.search_features(features[1:])[0].nearest[0].distance < 1e-5


def test_threads_share_a_gallery(gallery):
    def add_and_find(index):
        gallery.add_images(IMAGES[index], index)
        return get_nearest(gallery, IMAGES[index])[0].identity

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(add_and_find, range(6))) == list("012345")


def test_removal_leaves_no_bytes_and_space_is_reused(tmp_path, monkeypatch):
    features = generate_clustered_features(0, 2400, width=64)[1]
    names = [f"person-{index:04}" for index in np.random.default_rng(0).permutation(2400) // 3]
    gallery = create_feature_gallery(tmp_path, features, identity=names)
    stored = gallery.search_features(features[:1]) and gallery._snapshot._views[0].numpy().copy()
    for method in "k-reciprocal", "bar-plus":
        gallery.search_features(features[:1], rerank=method)
    assert len(list(tmp_path.rglob("*.npz"))) == 2
    removed = set(names[:900])
    gallery.remove(*removed)
    content = read_all_bytes(tmp_path)
    assert {name.decode() for name in re.findall(rb"person-\d{4}", content)} == set(names) - removed
    assert [vector[-4:].tobytes() in content for vector in stored[::8]] == [name not in removed for name in names[::8]]
    assert not list(tmp_path.rglob("*.npz"))
    gallery.add_features(features[:900], names[:900])
    assert len(read_all_bytes(tmp_path)) <= len(content) + 65536


def test_fitted_state_is_reused_and_never_stored_after_a_removal(tmp_path, monkeypatch):
    features = generate_clustered_features(0, 50)[1]
    writer = create_feature_gallery(tmp_path, features, identity=range(50))
    fit_graph, fit_count = GalleryGraph.from_space, count()

    def fit_during_removal(space):
        if next(fit_count) == 0:
            writer.remove_identity(0)
        return fit_graph(space)

    monkeypatch.setattr(GalleryGraph, "from_space", fit_during_removal)
    results = [Gallery(tmp_path).search_features(features[:1], 50, "k-reciprocal")[0] for _ in range(2)]
    assert (len(results[0].nearest), results[0] == results[1], next(fit_count)) == (49, True, 2)
    (path,) = tmp_path.rglob("*.npz")
    path.write_bytes(path.read_bytes()[:100])
    assert Gallery(tmp_path).search_features(features[:1], 50, "k-reciprocal") == results[:1]


def test_remove_command_erases_absent_files_and_cached_features(weights, dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("TLREID_CACHE", str(cache := tmp_path / "cache"))
    directory, deleted = tmp_path / "gallery", shutil.copytree(dataset.query, tmp_path / "deleted")
    for images in dataset.gallery, deleted:
        run_cli("index", images, "--weights", weights, "--out", directory)
    run_cli("embed", deleted, "--weights", weights, "--flip", "--out", tmp_path / "features.npz")
    assert count_cache_entries(cache) == 48
    shutil.rmtree(deleted)
    assert "Removed 12 " in run_cli("remove", deleted, "--gallery", directory)
    assert count_cache_entries(cache) == 24
    assert bytes(deleted) not in read_all_bytes(directory)

    paths = list_images(dataset.gallery)
    assert "Removed 5 " in run_cli("remove", paths[0].name[:4], paths[-1], "--gallery", directory)
    assert "check its spelling" in run_failing_cli("remove", paths[0], "--gallery", directory)
    assert (count_cache_entries(cache), list_images(dataset.gallery)) == (19, paths)


def test_removal_erases_the_cached_masked_view(weights, dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("TLREID_CACHE", str(cache := tmp_path / "cache"))
    gallery = Gallery.index(dataset.query, tmp_path / "gallery", Embedder.load(weights, cache=True), dataset.masks)
    assert count_cache_entries(cache) == 24
    gallery.remove(dataset.query)
    assert count_cache_entries(cache) == 0


def test_array_match_has_a_null_path_in_json(weights, dataset, tmp_path):
    path, output_path = list_images(dataset.query)[0], tmp_path / "matches.json"
    Gallery.create(tmp_path / "gallery", Embedder.load(weights)).add_images(Image.open(path), "Ana")
    assert "[Ana]" in run_cli("search", path, "--gallery", tmp_path / "gallery", "--json", output_path)
    (match,) = json.loads(output_path.read_text())[0]["matches"]
    assert (match["path"], match["identity"]) == (None, "Ana")


def generate_features(step):
    return np.random.default_rng(step).normal(size=(3, 24))


def write_until_killed(directory, first_step, pipe):
    """Add three images in each step, and remove those of every second step. Acknowledge each change."""
    gallery = Gallery(directory)
    pipe.send(("ready", first_step))
    for step in count(first_step):
        gallery.add_features(generate_features(step), step)
        pipe.send(("added", step))
        if step % 2:
            gallery.remove_identity(step)
            pipe.send(("removed", step))


def search_until_stopped(directory, method, stop_event, search_count):
    gallery = Gallery(directory)
    while not stop_event.wait(0.01):
        (result,) = gallery.search_features(generate_features(0)[:1], 10_000, method)
        assert (result.nearest[0].identity, len(result.nearest) % 3) == ("0", 0)
        search_count.value += 1


def receive_all(pipe):
    messages = []
    try:
        while True:
            messages.append(pipe.recv())
    except EOFError:
        return messages


def test_killed_writer_loses_nothing_and_readers_continue(tmp_path):
    gallery, rng = create_feature_gallery(tmp_path, generate_features(0), identity=0), random.Random(0)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tlreid_ext.gallery.search"])
    stop_event, search_counts = context.Event(), [context.Value("i", 0) for _ in range(2)]
    readers = [
        context.Process(target=search_until_stopped, args=(tmp_path, method, stop_event, search_count), daemon=True)
        for method, search_count in zip(("none", "k-reciprocal"), search_counts, strict=True)
    ]
    for reader in readers:
        reader.start()
    messages = []
    for kill_index in range(1, KILL_COUNT + 1):
        receiver, sender = context.Pipe(duplex=False)
        writer = context.Process(target=write_until_killed, args=(tmp_path, 10_000 * kill_index, sender), daemon=True)
        writer.start()
        sender.close()
        messages += [receiver.recv(), receiver.recv()]
        time.sleep(rng.uniform(0, 0.15))
        writer.kill()
        writer.join()
        assert writer.exitcode == -9
        messages += receive_all(receiver)
        steps = [int(match.identity) for match in gallery.search_features(np.ones((1, 24)), 10_000)[0].nearest]
        assert (len(steps), len(steps)) == (len(gallery), 3 * len(set(steps)))
        assert {step for action, step in messages if action == "added" and step % 2 == 0} <= set(steps)
        assert {step for action, step in messages if action == "removed"}.isdisjoint(steps)
    stop_event.set()
    for reader in readers:
        reader.join()
    assert [reader.exitcode for reader in readers] == [0, 0]
    assert min(search_count.value for search_count in search_counts) > 0
