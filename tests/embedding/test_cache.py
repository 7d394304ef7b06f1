"""The feature cache's privacy, and its behavior under storage faults."""

import resource
import signal
import sqlite3
import stat
import time
from contextlib import closing

import numpy as np
import pytest

from tlreid_ext.embedding.cache import FILE_NAME, FeatureCache
from tlreid_ext.utils.files import get_cache_directory

RNG = np.random.default_rng(0)
ENTRIES = [(RNG.bytes(64), features) for features in RNG.random((40, 512), np.float32)]


def run_job(directory):
    """Look up and store every entry, check each hit, and return the hit count."""
    with closing(FeatureCache(directory)) as cache:
        hits = [(cached, features) for key, features in ENTRIES if (cached := cache.get(key)) is not None]
        cache.put(ENTRIES)
    for cached, features in hits:
        np.testing.assert_array_equal(cached, features)
    return len(hits)


def test_cache_stores_neither_features_nor_keys(tmp_path):
    (tmp_path / "features-1.sqlite").write_bytes(ENTRIES[0][1].tobytes())
    tmp_path.chmod(0o755)
    assert (run_job(tmp_path), run_job(tmp_path)) == (0, 40)
    (path,) = tmp_path.iterdir()
    content = path.read_bytes()
    assert not any(features[:2].tobytes() in content or key[-8:] in content for key, features in ENTRIES)
    assert [stat.S_IMODE(item.stat().st_mode) for item in (tmp_path, path)] == [0o700, 0o600]


def test_directory_with_other_uses_keeps_its_mode(tmp_path):
    (tmp_path / "notes.txt").touch()
    tmp_path.chmod(0o755)
    run_job(tmp_path)
    assert [stat.S_IMODE(item.stat().st_mode) for item in (tmp_path, tmp_path / FILE_NAME)] == [0o755, 0o600]


def test_old_entries_are_deleted(tmp_path, monkeypatch):
    run_job(tmp_path)
    later = time.time() + 31 * 24 * 3600
    monkeypatch.setattr(time, "time", lambda: later)
    FeatureCache(tmp_path).close()
    with closing(sqlite3.connect(tmp_path / FILE_NAME)) as connection:
        assert connection.execute("SELECT count(*) FROM features").fetchone() == (0,)


def test_zeroed_bytes_never_give_wrong_features(tmp_path):
    run_job(tmp_path)
    content, hit_counts = (path := tmp_path / FILE_NAME).read_bytes(), set()
    for offset in range(0, len(content), 16384):
        path.write_bytes(content[:offset] + bytes(4096) + content[offset + 4096 :])
        hit_counts.add(run_job(tmp_path))
        run_job(tmp_path)
        assert run_job(tmp_path) == 40
    assert min(hit_counts) < 40


def test_unusable_directory_is_a_warning(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TLREID_CACHE", str(tmp_path / "file" / "cache"))
    assert run_job(get_cache_directory()) == 0
    assert capsys.readouterr().out.count("continuing without the feature cache") == 1


@pytest.mark.parametrize("max_bytes", [1000, 170_000])
def test_full_disk_is_a_warning(max_bytes, tmp_path, capsys):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        run_job(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert capsys.readouterr().out.count("continuing without the feature cache") == 1
    assert (run_job(tmp_path), run_job(tmp_path)) == (0, 40)
