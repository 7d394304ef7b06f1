"""Blocks that run in threads give the results of one thread, and leave torch's settings unchanged."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import tlreid_ext
from tlreid_ext.ranking.knn import faiss_index, local_search, memory, neighbors, scan
from tlreid_ext.utils.matmul import get_int8_speedup
from tlreid_ext.utils.threads import map_concurrently


@pytest.fixture(autouse=True)
def use_four_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(thread_count)


def test_workers_divide_the_threads_and_other_threads_keep_theirs():
    barrier = threading.Barrier(2, timeout=60)

    def get_settings(item):
        barrier.wait()
        with ThreadPoolExecutor(1) as pool:
            new_thread_count = pool.submit(torch.get_num_threads).result()
        return item, torch.get_num_threads(), new_thread_count, torch.is_inference_mode_enabled()

    with torch.inference_mode():
        assert list(map_concurrently(get_settings, range(8), 2)) == [(item, 2, 4, True) for item in range(8)]
    assert torch.get_num_threads() == 4


@pytest.mark.parametrize(("thread_count", "expected_share"), [(1, 1), (3, 1), (6, 2), (10, 5), (16, 4)])
def test_worker_count_leaves_no_thread_unused(thread_count, expected_share):
    torch.set_num_threads(thread_count)
    assert set(map_concurrently(lambda _: torch.get_num_threads(), range(9), 4)) == {expected_share}


def test_error_in_a_worker_is_raised_and_stops_the_remaining_items():
    items, thread_count = iter(range(1000)), threading.active_count()
    with pytest.raises(ZeroDivisionError):
        list(map_concurrently(lambda item: 1 / item, items, 4))
    assert next(items) < 20
    assert threading.active_count() == thread_count


def test_workers_fit_in_the_memory_budget():
    cpu = torch.device("cpu")
    assert [memory.get_max_workers(memory.get_max_block_entries(mb, cpu), cpu) for mb in (64, 256, None)] == [1, 2, 4]


def compute_results(method, **options):
    rng = np.random.default_rng(0)
    identities, cameras = rng.integers(60, size=900), rng.integers(3, size=900)
    features = rng.normal(size=(60, 32))[identities] + rng.normal(size=(900, 32))
    features[::7] = features[0]  # ties must not depend on which thread finds them
    if method == "cluster_features":
        return tlreid_ext.cluster_features(features, cameras, **options)
    options |= {"query_cams": cameras[:300], "gallery_cams": cameras[300:]}
    ranking = tlreid_ext.rerank(features[:300], features[300:], method, **options)
    return np.asarray(ranking), ranking.top(5), tlreid_ext.evaluate(ranking, identities[:300], identities[300:]).ap


@pytest.mark.parametrize("search", ["exact", "int8", "approximate"])
@pytest.mark.parametrize("method", ["ca-jaccard", "fast-gcr", "bar-plus", "cluster_features"])
def test_results_equal_those_of_one_thread(method, search, monkeypatch):
    monkeypatch.setattr(memory, "_CPU_BLOCK_ENTRIES", 1 << 15)
    monkeypatch.setattr(scan, "get_tile_size", lambda *_: 128)
    monkeypatch.setattr(local_search, "MAX_EXHAUSTIVE_POINTS", 100)
    monkeypatch.setattr(neighbors, "MAX_EXACT_POINTS", 100)
    monkeypatch.setattr(faiss_index, "_MIN_INDEXED_POINTS", 200)
    if search == "int8" and get_int8_speedup(torch.device("cpu")) > 1:
        monkeypatch.setattr(neighbors, "plan_prefilter", lambda _, queries, *__: [query.k + 4 for query in queries])
    options = {"memory_mb": 8, "neighbor_search": "approximate" if search == "approximate" else "exact"}
    actual = compute_results(method, **options)
    torch.set_num_threads(1)
    torch.testing.assert_close(actual, compute_results(method, **options), rtol=0, atol=1e-4)
