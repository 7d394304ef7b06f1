import json
import re
import runpy
import sys
from unittest import mock

from support import REPOSITORY, STOCK_MODEL

from tlreid_ext import Embedder

TINY_RUN = (
    f"model {STOCK_MODEL} model.pretrained false train.batch_size 16 train.max_epoch 1 data.height 64 data.width 32"
).split()


def test_reproduce_prints_a_table_resumes_and_replaces_stale_scores(dataset, tmp_path, monkeypatch, capsys):
    arguments = (
        "--root",
        dataset.root,
        "--masks",
        dataset.masks,
        "--out",
        tmp_path,
        "--table",
        4,
        "--seeds",
        2,
        *TINY_RUN,
    )
    monkeypatch.setattr(sys, "argv", ["reproduce.py", *map(str, arguments)])
    monkeypatch.syspath_prepend(REPOSITORY / "tools")
    outputs = []
    for _ in range(2):
        runpy.run_path(str(REPOSITORY / "tools" / "reproduce.py"), run_name="__main__")
        outputs.append(capsys.readouterr().out)
    assert [output.count("epoch 1/1") for output in outputs] == [6, 0]
    assert re.search(
        r"\| circle \|( [\d.]+ ± [\d.]+ / [\d.]+ ± [\d.]+ \|){6}( [+-][\d.]+ \[.*\] \|){2} 94.29 / 86.28 \|", outputs[1]
    )
    assert "\n4,circle,gcr,2," in (tmp_path / "tables.csv").read_text()
    assert re.search(r"\ncircle & [\d.]+ \$\\pm\$ ", (tmp_path / "tables.tex").read_text())
    assert (tmp_path / "losses.png").exists()
    assert "with flip averaging" in outputs[1]

    outcome_path = tmp_path / "circle" / "seed-1" / "outcome.json"
    expected = json.loads(outcome_path.read_text())
    outcome_path.write_text(json.dumps(expected | {"release": "0.0.1", "scores": {"none": [0, 0]}}))
    runpy.run_path(str(REPOSITORY / "tools" / "reproduce.py"), run_name="__main__")
    assert "epoch 1/1" not in capsys.readouterr().out
    assert json.loads(outcome_path.read_text()) == expected


def test_reproduce_scores_without_flip_averaging_on_request(dataset, tmp_path, monkeypatch, capsys):
    arguments = "--root", dataset.root, "--masks", dataset.masks, "--out", tmp_path, "--table", 5, "--lambda", 0.1
    monkeypatch.setattr(sys, "argv", ["reproduce.py", *map(str, arguments), *TINY_RUN, "test.flip", "false"])
    monkeypatch.syspath_prepend(REPOSITORY / "tools")
    with mock.patch.object(Embedder, "load", wraps=Embedder.load) as load:
        runpy.run_path(str(REPOSITORY / "tools" / "reproduce.py"), run_name="__main__")
    assert [call.kwargs["flip"] for call in load.call_args_list] == [False, False]
    assert "without flip averaging" in capsys.readouterr().out
