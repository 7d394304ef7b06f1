import argparse
import subprocess
import sys

import pytest
from support import run_failing_cli

from tlreid_ext.cli.parser import build_parser


def test_every_argument_has_a_help_text():
    (commands,) = (action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    for name, parser in commands.choices.items():
        assert [action.dest for action in parser._actions if not action.help] == [], name
        assert f"usage: tlreid {name}" in parser.format_help()


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["--help"], 0),
        (["train", "--help"], 0),
        ([], 2),
        (["index"], 2),
        (["search", "a", "--gallery", "b", "--top-k", "0"], 2),
    ],
)
def test_help_and_usage_errors_skip_heavy_imports(arguments, status):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tlreid_ext", *arguments], capture_output=True, text=True
    )
    assert result.returncode == status
    assert "usage: tlreid" in result.stdout + result.stderr
    assert not {"torch", "numpy", "yaml"} & {line.split()[-1] for line in result.stderr.splitlines() if line}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("embed {tmp}/absent --weights {weights} --out {tmp}/f.npz", "does not exist"),
        ("embed {tmp}/empty --weights {weights} --out {tmp}/f.npz", "no images"),
        ("embed {tmp}/text.jpg --weights {weights} --out {tmp}/f.npz", "not an image"),
        ("embed {query} --weights {weights} --out {tmp}", "is a directory"),
        ("embed {query} --weights {weights} --out {tmp}/text.jpg/f.npz", "cannot write"),
        ("embed {query} --weights {tmp} --out {tmp}/f.npz", "is a directory"),
        ("embed {query} --weights {weights} --out {weights}", "would overwrite"),
        ("embed {query} --weights {segmenter} --out {tmp}/f.npz", "is a segmenter"),
        ("embed {query} --weights {weights} --out {tmp}/f.npz --device cuda:99", "cannot use device"),
        ("export --weights {weights} --out {weights}", "would overwrite"),
        ("index {tmp}/text.jpg --weights {weights} --out {tmp}/gallery", "can be read"),
        ("index {query} --weights {weights} --out {tmp}/text.jpg", "cannot write"),
        ("search {query} --gallery {tmp}", "no gallery"),
        ("compare {query} {query} --weights {weights}", "cannot read"),
        ("make-masks {query} --out {tmp}/masks --segmenter voc-r51", "did you mean 'voc-r50'"),
        ("make-masks {query} --out {tmp}/masks --segmenter {weights}", "not made by"),
        ("fit-segmenter {query} {tmp}/empty --out {tmp}/s.pth", "12 of 12 masks are missing"),
        ("test --weights {weights} --root {query} -t markt1501", "did you mean 'market1501'"),
        ("test --weights {weights} --root {query} test.k1 100000", "from 1 to 500"),
        ("test --weights {weights} --root {query} --masks {tmp}/absent --rerank bar", "no mask directory"),
        ("train --root {tmp}/text.jpg", "no header"),
        ("train --root {tmp}/absent.csv", "absent.csv"),
        ("train --config-file {tmp}/absent.yaml", "no config file"),
        ("run {tmp}/absent.py", "no script"),
        ("demo --out {tmp}", "holds other files"),
    ],
)
def test_invalid_input_prints_one_error_line(line, message, dataset, weights, segmenter_file, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "text.jpg").write_text("not an image")
    names = {"tmp": tmp_path, "query": dataset.query, "weights": weights, "segmenter": segmenter_file}
    assert message in run_failing_cli(*(argument.format(**names) for argument in line.split()))
