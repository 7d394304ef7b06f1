"""Downloading Market-1501 from a loopback server."""

import io
import zipfile

import pytest
from support import run_cli, run_failing_cli, serve_responses

from tlreid_ext.data import market_download


def create_archive(*extra_names):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in [f"{market_download.DIRECTORY_NAME}/query/0001_c1s1_0.jpg", *extra_names]:
            archive.writestr(name, b"content")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("body", "content_length"),
    [
        (b"<html>Quota exceeded</html>", None),
        (create_archive()[:90], len(create_archive())),
        (create_archive("../../out.txt"), None),
        (create_archive().replace(b"content", b"corrupt"), None),
    ],
    ids=["quota page", "truncated", "path traversal", "corrupt"],
)
def test_invalid_download_leaves_no_file_and_retry_succeeds(body, content_length, tmp_path, monkeypatch):
    monkeypatch.setattr(market_download, "COUNTS", {"query": 1})
    arguments = "download", "market1501", "--root", tmp_path / "root", "--url"
    with serve_responses(body, content_length=content_length) as (url, _):
        assert "try again" in run_failing_cli(*arguments, url)
    assert [path.name for path in tmp_path.rglob("*") if path.is_file() and path.name != ".tlreid-lock"] == []
    with serve_responses(create_archive()) as (url, requests):
        assert "research only" in run_cli(*arguments, url)
        run_cli(*arguments, url)
    assert len(requests) == 1
    assert (
        tmp_path / "root/market1501" / market_download.DIRECTORY_NAME / "query/0001_c1s1_0.jpg"
    ).read_bytes() == b"content"
