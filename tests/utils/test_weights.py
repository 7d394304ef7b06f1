"""Weights arguments. Downloads go to a mock of the Hugging Face Hub on loopback."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants
from support import STOCK_MODEL, run_cli, run_failing_cli

from tlreid_ext import Embedder, UserError
from tlreid_ext.data.images import list_images
from tlreid_ext.utils.weights import PUBLISHED_MODELS, resolve_checkpoint, resolve_weights


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Return the files to serve by URL path, and the list of requested paths."""
    files, requests = {}, []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append(self.path)
            body = files.get(self.path, b"")
            self.send_response(200 if body else 404)
            if not body:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("X-Repo-Commit", "a" * 40)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(files.get(self.path, b""))

        def log_message(self, *arguments):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "AGENT_HARNESSES_PATH": str(tmp_path / "harnesses.json"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    yield files, requests
    server.shutdown()
    server.server_close()


def test_published_name_is_downloaded_once_and_recognized(hub, stock_weights):
    files, requests = hub
    file_name = PUBLISHED_MODELS["osnet_x0_25_msmt17"].rpartition("/")[2]
    files[f"/kaiyangzhou/osnet/resolve/main/{file_name}"] = stock_weights.read_bytes()
    assert Embedder.load("osnet_x0_25_msmt17").model.name == STOCK_MODEL
    requests.clear()
    assert resolve_weights("osnet_x0_25_msmt17").read_bytes() == stock_weights.read_bytes()
    assert not requests


def test_download_accepts_a_practically_infinite_timeout(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
    hub[0]["/owner/repo/resolve/main/model.pth"] = b"weights"
    assert resolve_weights("hf://owner/repo/model.pth").read_bytes() == b"weights"


def test_hub_url_works_on_the_command_line(hub, weights, dataset):
    hub[0]["/owner/repo/resolve/v2/runs/model.pth"] = weights.read_bytes()
    url, image = "hf://owner/repo@v2/runs/model.pth", list_images(dataset.query)[0]
    assert "similarity 1.0000" in run_cli("compare", image, image, "--weights", url)
    assert "--out FILE.pth" in run_failing_cli("calibrate", "--weights", url, "--root", dataset.root)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("hf://owner/repo/absent.pth", "cannot download hf://owner/repo/absent.pth .*404"),
        ("hf://owner/repo", "hf://OWNER/REPO/FILE"),
        ("osnet_ain_x1_0", "did you mean the published model 'osnet_ain_x1_0_msmt17'"),
        ("http://127.0.0.1/model.pth", "download the file first"),
    ],
)
def test_invalid_argument_raises_user_error(argument, message, hub):
    with pytest.raises(UserError, match=message):
        resolve_weights(argument)


def test_local_file_takes_precedence_over_a_published_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := Path("osnet_x1_0_msmt17")).write_bytes(b"\x08\x0a")
    assert resolve_weights("osnet_x1_0_msmt17") == path
    with pytest.raises(UserError, match="is an ONNX file, which cannot be trained"):
        resolve_checkpoint(path)
