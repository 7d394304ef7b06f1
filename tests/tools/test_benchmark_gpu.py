"""The GPU benchmark at its quick size, on the mock CUDA runtime."""

from dataclasses import replace
from importlib import import_module

import pytest
from mock_cuda import mock_cuda
from support import REPOSITORY


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "tools" / "benchmarks")
    module = import_module("benchmark_gpu")
    monkeypatch.setattr(module, "QUICK", replace(module.QUICK, model="squeezenet1_1"))
    monkeypatch.setattr(module, "get_input_size", lambda context: (64, 32))
    return module


@pytest.mark.filterwarnings("ignore:'pin_memory'")
def test_benchmark_prints_every_row_and_continues_after_a_failure(benchmark, monkeypatch, capsys):
    monkeypatch.setattr(benchmark, "VOC_CONFIG", "missing.py")
    with mock_cuda() as gpu:
        exit_code = benchmark.main(["--quick"])
    rows = capsys.readouterr().out.splitlines()[4:]
    assert [row.endswith("x |") for row in rows] == [True, True, False, True, True], rows
    assert "Failed: UserError: no mmsegmentation config" in rows[2]
    assert (exit_code, gpu.used_devices) == (1, {0})
