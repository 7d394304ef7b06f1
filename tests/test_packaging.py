"""The wheel, the lock file and the interpreter search of the Makefile."""

import os
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support import REPOSITORY

PYTHON_VERSION = (REPOSITORY / ".python-version").read_text().strip()
requires_make = pytest.mark.skipif(os.name == "nt" or not shutil.which("make"), reason="requires POSIX make")
# An editable install would supply any module that the wheel lacks, so the origin of each one is checked.
WHEEL_DEMO_SCRIPT = """
import sys
from tlreid_ext.cli import main

assert main(["demo", "--quick"]) == 0
for name, module in list(sys.modules.items()):
    assert not name.startswith("tlreid_ext") or module.__file__.startswith(sys.argv[1]), module
"""


def read_pinned_versions():
    lines = (REPOSITORY / "requirements.lock").read_text().splitlines()
    requirements = [Requirement(line) for line in lines if not line.startswith("#")]  # rejects index options
    assert not any(requirement.url for requirement in requirements)
    return {requirement.name: str(requirement.specifier).removeprefix("==") for requirement in requirements}


def test_lock_file_satisfies_every_declared_requirement():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    pinned_versions = read_pinned_versions()
    for group in [project["dependencies"], *project["optional-dependencies"].values()]:
        for requirement in map(Requirement, group):
            assert pinned_versions.get(canonicalize_name(requirement.name), "0") in requirement.specifier, requirement


def test_lock_file_has_only_headless_opencv():
    assert [name for name in read_pinned_versions() if "opencv" in name] == ["opencv-python-headless"]


def build_wheel(directory):
    """Build offline, from a copy, so that the checkout gets no build files and supplies no stale ones."""
    source = directory / "source"
    for name in ("tlreid_ext", "configs"):
        shutil.copytree(REPOSITORY / name, source / name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, source)
    expected_names = {
        path.relative_to(source).as_posix().replace("configs/", "tlreid_ext/configs/")
        for path in source.glob("*/**/*")
        if path.is_file()
    }
    code = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    result = subprocess.run([sys.executable, "-c", code], cwd=source, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    (wheel_path,) = source.glob("dist/*.whl")
    return wheel_path, expected_names


def test_wheel_contains_every_file_and_runs_the_demo(tmp_path):
    wheel_path, expected_names = build_wheel(tmp_path)
    site_directory, working_directory = tmp_path / "site", tmp_path / "work"
    with zipfile.ZipFile(wheel_path) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected_names
        wheel.extractall(site_directory)
    assert {"defaults.yaml", "page.html", "__init__.pyi", "py.typed"} <= set(map(os.path.basename, expected_names))

    working_directory.mkdir()
    result = subprocess.run(
        [sys.executable, "-c", WHEEL_DEMO_SCRIPT, site_directory],
        cwd=working_directory,
        env=os.environ | {"PYTHONPATH": str(site_directory)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "the scores mean nothing" in result.stdout
    assert "bar-plus" in (working_directory / "tlreid-demo" / "report.html").read_text("utf-8")


def write_script(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def dry_run_setup(tmp_path):
    """Run `make -n setup` where python3 is too new and the first python3.X on PATH is an inactive pyenv shim."""
    write_script(tmp_path / "shims" / f"python{PYTHON_VERSION}", "exit 127")
    write_script(tmp_path / "shims" / "python3", "echo Python 3.99.0")
    for tool in ("cat", "grep"):
        (tmp_path / "shims" / tool).symlink_to(shutil.which(tool))
    return subprocess.run(
        [shutil.which("make"), "-n", "setup", f"VENV={tmp_path / 'venv'}"],
        cwd=REPOSITORY,
        env={"PATH": f"{tmp_path / 'shims'}:{tmp_path / 'bin'}"},
        capture_output=True,
        text=True,
    )


@requires_make
def test_make_finds_interpreter_behind_inactive_shim(tmp_path):
    interpreter = tmp_path / "bin" / f"python{PYTHON_VERSION}"
    write_script(interpreter, f"echo Python {PYTHON_VERSION}.1")
    assert f"{interpreter} -m venv" in dry_run_setup(tmp_path).stdout


@requires_make
def test_make_explains_how_to_install_missing_interpreter(tmp_path):
    result = dry_run_setup(tmp_path)
    assert result.returncode != 0
    assert f"uv python install {PYTHON_VERSION}" in result.stderr
