import pytest
import torch.distributed as dist
from rank_support import run_on_ranks

import tlreid_ext


def embed_in_caller_group(weights, image_directory, gallery_directory):
    """Each rank embeds its own files, and only rank 0 indexes. Then one list is sharded across both ranks."""
    dist.init_process_group("gloo")
    embedder, paths = tlreid_ext.Embedder.load(weights), sorted(image_directory.iterdir())
    local_paths = embedder.embed_files(paths[dist.get_rank() :: 2]).paths
    is_rank_zero = dist.get_rank() == 0
    indexed_count = len(tlreid_ext.Gallery.index(image_directory, gallery_directory, embedder)) if is_rank_zero else 0
    with tlreid_ext.use_process_group():
        gathered_paths = embedder.embed_files(paths).paths
    dist.destroy_process_group()
    return local_paths, indexed_count, gathered_paths


def test_collectives_run_only_on_request(dataset, weights, tmp_path):
    paths = sorted(dataset.query.iterdir())
    results = [
        result for result, _ in run_on_ranks(embed_in_caller_group, weights, dataset.query, tmp_path / "gallery")
    ]
    assert results == [(paths[0::2], len(paths), paths), (paths[1::2], 0, paths)]


def test_failing_rank_skips_destroy_process_group(monkeypatch):
    calls = []
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(dist, "init_process_group", lambda *_, **__: calls.append("init"))
    monkeypatch.setattr(dist, "destroy_process_group", lambda: calls.append("destroy"))
    with pytest.raises(ZeroDivisionError), tlreid_ext.use_process_group():
        raise ZeroDivisionError
    with tlreid_ext.use_process_group():
        pass
    assert calls == ["init", "init", "destroy"]
