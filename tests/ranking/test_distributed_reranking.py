import subprocess
import sys

import numpy as np
import pytest

from tlreid_ext import UserError, rerank

SCRIPT = """
import numpy as np, pytest, torch, torch.distributed as dist, tlreid_ext
from tlreid_ext.ranking.knn import faiss_index, local_search, neighbors, scan
from tlreid_ext.utils.matmul import get_int8_speedup

rng = np.random.default_rng(0)
features = rng.normal(size=(60, 32))[rng.integers(60, size=900)] + rng.normal(size=(900, 32))
features[::7] = features[0]  # ties must not depend on which rank finds them
cameras = rng.integers(3, size=900)
tile_count, update_buffer = 0, scan.TopKBuffer.update


def count_tile(*arguments):
    global tile_count
    tile_count += 1
    return update_buffer(*arguments)


def compare(method, size=900, query_count=200, **options):
    global tile_count
    options |= {"query_cams": cameras[:query_count], "gallery_cams": cameras[query_count:size], "memory_mb": 2}
    results, counts = [], []
    for distributed in (False, True):
        query, gallery, tile_count = features[:query_count], features[query_count:size], 0
        ranking = tlreid_ext.rerank(query, gallery, method, distributed=distributed, device="cpu", **options)
        scores = tlreid_ext.evaluate(ranking, np.zeros(query_count, int), np.arange(size - query_count) % 9)
        results.append((ranking.top(size), scores.ap))
        counts.append(tile_count)
    np.testing.assert_equal(*results)
    return ranking, counts


scan.TopKBuffer.update = count_tile
with tlreid_ext.use_process_group("cpu"):
    ranking, (single_count, shared_count) = compare("k-reciprocal")
    assert shared_count < 0.6 * single_count
    assert set(ranking.map_blocks(lambda *_: dist.get_rank())) == {0, 1}
    compare("ca-jaccard")
    local_search.MAX_EXHAUSTIVE_POINTS = 100
    compare("bar-plus")
    compare("fast-gcr")
    compare("fast-gcr", size=3, query_count=1)
    compare("k-reciprocal", size=3, query_count=1)  # rank 0 has no work
    neighbors.MAX_EXACT_POINTS = faiss_index._MIN_INDEXED_POINTS = 100
    compare("ca-jaccard", query_count=5, neighbor_search="approximate")
    if get_int8_speedup(torch.device("cpu")) > 1:
        neighbors.plan_prefilter = lambda space, queries, *_: [query.k + 8 for query in queries]
        compare("ca-jaccard")
    with pytest.raises(tlreid_ext.UserError, match="same features"):
        tlreid_ext.rerank(features[:9], features[9 + dist.get_rank() :: 2][:99], distributed=True, device="cpu")
    if dist.get_rank() == 0:
        tlreid_ext.rerank(features[:9], features[9:]).top(1)
with pytest.raises(tlreid_ext.UserError, match="has ended"):
    ranking.top(1)
"""


def test_two_ranks_share_the_work_and_equal_one_process(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    result = subprocess.run([sys.executable, *torchrun, script], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr


def test_distributed_needs_a_process_group_only_under_torchrun(monkeypatch):
    features = np.random.default_rng(0).normal(size=(30, 8))
    np.testing.assert_array_equal(rerank(features[:3], features, distributed=True), rerank(features[:3], features))
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UserError, match="use_process_group"):
        rerank(features[:3], features, distributed=True)
