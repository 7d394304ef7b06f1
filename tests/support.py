"""Functions that several test files share."""

import io
import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch

from tlreid_ext.cli import main

REPOSITORY = Path(__file__).parents[1]
STOCK_MODEL = "osnet_x0_25"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def _run_in_process(arguments):
    stdout, stderr = io.StringIO(), io.StringIO()
    with redirect_stdout(stdout), redirect_stderr(stderr):
        exit_code = main([str(word) for word in arguments])
    return exit_code, stdout.getvalue(), stderr.getvalue()


def run_cli(*arguments):
    """Run a command, assert that it succeeds, and return its output."""
    exit_code, stdout, stderr = _run_in_process(arguments)
    assert exit_code == 0, stderr
    return stdout


def run_failing_cli(*arguments):
    """Run a command, assert that it fails with one error line, and return that line."""
    exit_code, _, stderr = _run_in_process(arguments)
    lines = [line for line in stderr.splitlines() if line.startswith("tlreid: error: ")]
    assert exit_code == 1
    assert len(lines) == 1
    assert stderr.endswith(lines[0] + "\n")
    return lines[0]


def build_command(*arguments, ranks=1):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    return [sys.executable, *(torchrun if ranks > 1 else []), "-m", "tlreid_ext", *map(str, arguments)]


def _run_in_child(arguments, directory, environment):
    os.environ.update(environment)
    for stream, name in ((sys.stdout, "stdout"), (sys.stderr, "stderr")):
        os.dup2(os.open(directory / name, os.O_WRONLY | os.O_CREAT), stream.fileno())
    sys.exit(main([str(word) for word in arguments]))


def _run_preloaded(arguments):
    """Run a command in a fork of a server that has imported the libraries already, which saves most of its time."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tlreid_ext.launcher.runner"])
    with tempfile.TemporaryDirectory() as directory:
        process = context.Process(target=_run_in_child, args=(arguments, Path(directory), dict(os.environ)))
        process.start()
        process.join(300)
        process.kill()
        stdout, stderr = (Path(directory, name).read_text() for name in ("stdout", "stderr"))
    return subprocess.CompletedProcess(arguments, process.exitcode, stdout, stderr)


def run_process(*arguments, ranks=1, expect=0, **options):
    """Run a command in its own process. With several `ranks` or any `subprocess` option, that is a new interpreter."""
    if ranks > 1 or options:
        command = build_command(*arguments, ranks=ranks)
        result = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    else:
        result = _run_preloaded(arguments)
    assert result.returncode == expect, result.stdout + result.stderr
    return result


def build_training_pairs(save_dir, *pairs):
    settings = f"model {STOCK_MODEL} model.pretrained false loss circle_instance data.height 64 data.width 32"
    settings += " train.batch_size 16 train.max_epoch 2"
    return [*settings.split(), "train.precision", "fp32", "test.precision", "fp32", "data.save_dir", save_dir, *pairs]


def build_training_arguments(root, save_dir, *pairs):
    return ["train", "--root", root, *build_training_pairs(save_dir, *pairs)]


def load_state_dict(path):
    return torch.load(path, weights_only=True)["state_dict"]


def assert_same_weights(first, second, tolerance=0.0):
    torch.testing.assert_close(load_state_dict(first), load_state_dict(second), rtol=tolerance, atol=tolerance)


def read_directory_contents(directory):
    return {
        path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and not path.name.startswith(".")
    }


def generate_clustered_features(queries, gallery, width=24, identity_count=12, cameras=3, noise=1.0, seed=0):
    """Return seeded unit features with identities and cameras: (query, gallery, labels for `evaluate`)."""
    rng = np.random.default_rng(seed)
    ids, cams = rng.integers(identity_count, size=queries + gallery), rng.integers(cameras, size=queries + gallery)
    features = rng.normal(size=(identity_count, width))[ids] + noise * rng.normal(size=(len(ids), width))
    features = (features / np.linalg.norm(features, axis=1, keepdims=True)).astype(np.float32)
    return features[:queries], features[queries:], (ids[:queries], ids[queries:], cams[:queries], cams[queries:])


def compute_squared_distances(first, second):
    return np.square(first[:, None].astype(np.float64) - second[None]).sum(2).astype(np.float32)


@contextmanager
def serve_responses(*bodies, content_length=None):
    """Serve each body in turn on loopback, and then the last one. `content_length` overrides Content-Length."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = bodies[min(len(requests), len(bodies) - 1)]
            requests.append(self.path)
            self.send_response(200)
            self.send_header("Content-Length", str(content_length or len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}", requests
    finally:
        server.shutdown()
        server.server_close()
