"""Fault injection: killed processes, full disks and concurrent writers.

Set TLREID_KILLS to the number of kills per writer (default: 2).
"""

import io
import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
import time
import zipfile

import numpy as np
import pytest
from support import (
    assert_same_weights,
    build_training_arguments,
    read_directory_contents,
    run_cli,
    run_failing_cli,
    serve_responses,
)

from tlreid_ext import Gallery
from tlreid_ext.data import market_download as market
from tlreid_ext.masks.store import read_mask_metadata
from tlreid_ext.utils.files import lock_directory
from tlreid_ext.utils.serialization import read_checkpoint

KILL_COUNT = int(os.environ.get("TLREID_KILLS", 2))
COUNTS = {"query": 1500}


def _run_child(arguments, pipe, max_file_size):
    from tlreid_ext.cli import main

    market.COUNTS = COUNTS
    if max_file_size:  # writes beyond it fail, as on a full disk
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, max_file_size))
    sys.stdout = sys.stderr = io.StringIO()
    pipe.send(None)
    pipe.send((main(arguments), sys.stdout.getvalue()))


def start_command(arguments, max_file_size=0):
    """Start the command in a process with preloaded imports, so that a kill interrupts the command itself."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [
            "tlreid_ext.training.from_config",
            "tlreid_ext.cli.masks",
            "tlreid_ext.cli.retrieval",
            "tlreid_ext.cli.download",
        ]
    )
    parent_pipe, child_pipe = context.Pipe()
    process = context.Process(
        target=_run_child, args=([str(argument) for argument in arguments], child_pipe, max_file_size)
    )
    process.start()
    child_pipe.close()
    parent_pipe.recv()
    return process, parent_pipe


def run_command(arguments, max_file_size=0):
    process, pipe = start_command(arguments, max_file_size)
    result = pipe.recv()
    process.join()
    return result


class Writer:
    """A command that writes to a directory. `check_consistent` must always pass, and `check_complete` at the end."""

    def prepare(self, directory):
        pass


class TrainingWriter(Writer):
    def __init__(self, dataset):
        self.arguments = lambda directory: build_training_arguments(
            dataset.root, directory, "train.max_epoch", 3, "test.after_training", "false"
        )

    def check_consistent(self, directory):
        for path in directory.rglob("model.pth*"):
            assert read_checkpoint(path)["state_dict"]

    def check_complete(self, directory, reference):
        assert_same_weights(directory / "model.pth", reference / "model.pth")


class MaskWriter(Writer):
    def __init__(self, dataset, segmenter):
        self.arguments = lambda directory: ("make-masks", dataset.images, "--out", directory, "--segmenter", segmenter)

    def check_consistent(self, directory):
        for path in directory.rglob("*.png"):
            assert read_mask_metadata(path)

    def check_complete(self, directory, reference):
        assert len(list(directory.rglob("*.png"))) == len(list(reference.rglob("*.png"))) == 84
        self.check_consistent(directory)


class IndexWriter(Writer):
    def __init__(self, dataset, weights):
        self.arguments = lambda directory, images=dataset.images: (
            "index",
            images,
            "--weights",
            weights,
            "--out",
            directory,
            "--no-cache",
        )
        self.prepare = lambda directory: run_cli(*self.arguments(directory, dataset.query))

    def check_consistent(self, directory):
        gallery = Gallery(directory)
        assert len(gallery) in (12, 84)
        assert len(gallery.search_features(np.ones((1, 512)), 100, "k-reciprocal")[0].matches) == len(gallery)

    def check_complete(self, directory, reference):
        assert len(Gallery(directory)) == 84
        assert len(list(directory.glob("generation-*"))) == 1


class DownloadWriter(Writer):
    def __init__(self, url):
        self.arguments = lambda directory: ("download", "market1501", "--root", directory, "--url", url)

    def check_consistent(self, directory):
        if (directory / "market1501" / market.DIRECTORY_NAME).exists():
            self.check_complete(directory, None)

    def check_complete(self, directory, reference):
        assert [
            path.stat().st_size for path in (directory / "market1501" / market.DIRECTORY_NAME / "query").iterdir()
        ] == [2000] * 1500


@pytest.fixture(params=["train", "make-masks", "index", "download"])
def writer(request, dataset):
    if request.param == "download":
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for index in range(COUNTS["query"]):
                archive.writestr(f"{market.DIRECTORY_NAME}/query/{index}.jpg", bytes(2000))
        with serve_responses(buffer.getvalue()) as (url, _):
            yield DownloadWriter(url)
    elif request.param == "train":
        yield TrainingWriter(dataset)
    else:
        kind, fixture = (IndexWriter, "weights") if request.param == "index" else (MaskWriter, "segmenter_file")
        yield kind(dataset, request.getfixturevalue(fixture))


def test_killed_writer_leaves_consistent_output_and_resumes(writer, tmp_path):
    reference, directory, rng = tmp_path / "reference", tmp_path / "killed", random.Random(0)
    writer.prepare(reference)
    process, _ = start_command(writer.arguments(reference))
    start_time = time.monotonic()
    process.join()
    duration, kill_count = time.monotonic() - start_time, 0
    while kill_count < KILL_COUNT:
        shutil.rmtree(directory, ignore_errors=True)
        writer.prepare(directory)
        process, _ = start_command(writer.arguments(directory))
        process.join(rng.uniform(0.1, 1) * duration)
        process.kill()
        process.join()
        if process.exitcode == 0:  # the command finished before the kill
            duration *= 0.8
            continue
        kill_count += 1
        writer.check_consistent(directory)
        assert run_command(writer.arguments(directory))[0] == 0
        writer.check_complete(directory, reference)
        assert not list(directory.rglob("*partial"))


def test_full_disk_prints_one_error_and_leaves_consistent_output(writer, tmp_path):
    writer.prepare(tmp_path)
    limit = {MaskWriter: 3000, TrainingWriter: 400_000}.get(type(writer), 100_000)
    code, output = run_command(writer.arguments(tmp_path), limit)
    assert code == 1
    assert output.splitlines()[-1].startswith(f"tlreid: error: cannot write {tmp_path}")
    writer.check_consistent(tmp_path)
    assert not list(tmp_path.rglob("*partial"))
    assert run_command(writer.arguments(tmp_path))[0] == 0


def test_concurrent_writer_raises_lock_error(writer, tmp_path):
    writer.prepare(tmp_path)
    before = read_directory_contents(tmp_path)
    with lock_directory(tmp_path / "market1501" if isinstance(writer, DownloadWriter) else tmp_path):
        assert "another process is writing" in run_failing_cli(*writer.arguments(tmp_path))
    assert read_directory_contents(tmp_path) == before
