import runpy
import sys

import pytest
from support import REPOSITORY

SCRIPTS = sorted(
    path for path in (REPOSITORY / "tools").rglob("*.py") if "argparse.ArgumentParser(" in path.read_text()
)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_script_imports_and_prints_its_usage(script, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(script), "--help"])
    monkeypatch.syspath_prepend(script.parent)
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(script), run_name="__main__")
    assert "usage: " in capsys.readouterr().out
