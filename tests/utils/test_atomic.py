"""Atomic writes under kills, interrupts and concurrent writers."""

import io
import os
import subprocess
import sys

import pytest
import torch

from tlreid_ext.utils.atomic import atomic_write
from tlreid_ext.utils.files import check_writable, lock_directory

KILLED_WRITER = """
import os, pathlib, sys
from tlreid_ext.utils.atomic import atomic_write
if sys.argv[2] == "named":
    vars(os).pop("O_TMPFILE", None)
with atomic_write(pathlib.Path(sys.argv[1])) as file:
    file.write(bytes(100_000))
    os.kill(os.getpid(), 9)
"""


@pytest.mark.parametrize("temporary_kind", ["default", "named"])
def test_killed_writer_temporary_file_is_removed_by_check_writable(temporary_kind, tmp_path):
    (path := tmp_path / "out").write_text("old")
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER, path, temporary_kind]).returncode == -9
    if temporary_kind == "named":
        assert len(list(tmp_path.iterdir())) == 2
    check_writable(path)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def test_locked_temporary_file_is_not_deleted(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    with atomic_write(path := tmp_path / "x" / "model.pth") as file, lock_directory(tmp_path):
        check_writable(path)
        file.write(b"weights")
    assert path.read_bytes() == b"weights"


@pytest.mark.parametrize("write_count", [0, 1, 3, 8])
def test_interrupted_torch_save_raises_keyboard_interrupt(write_count, tmp_path):
    class InterruptedFile(io.BytesIO):
        remaining = write_count

        def write(self, content):
            self.remaining -= 1
            if self.remaining == -1:
                raise KeyboardInterrupt
            return super().write(content)

    (path := tmp_path / "model.pth").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path):
        torch.save({"weight": torch.zeros(1000)}, InterruptedFile())
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def test_progress_bar_leaves_the_start_method_unset():
    code = (
        "import multiprocessing; from tlreid_ext.utils.progress import track_progress; "
        "list(track_progress([1], '')); multiprocessing.set_start_method('spawn')"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
