"""`tlreid run`. Set TORCHREID_CHECKOUT to a clone of upstream torchreid to run its own scripts too."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import ExifTags, Image
from support import (
    STOCK_MODEL,
    assert_same_weights,
    build_training_pairs,
    read_directory_contents,
    run_cli,
    run_process,
)

from tlreid_ext import Embedder

UPSTREAM = Path(os.environ.get("TORCHREID_CHECKOUT", "absent"))
requires_upstream = pytest.mark.skipif(not UPSTREAM.is_dir(), reason="TORCHREID_CHECKOUT is not set")

# A user's script on a stock engine, without a scheduler.
STOCK_ENGINE_SCRIPT = f"""
import sys, torchreid
from torchreid.utils import check_isfile, resume_from_checkpoint, set_random_seed

root, save_dir, epochs, batch_size, learning_rate, resume = sys.argv[1:]
set_random_seed(1)
data = torchreid.data.ImageDataManager(
    root, "market1501", height=64, width=32, batch_size_train=int(batch_size), workers=0
)
model = torchreid.models.build_model("{STOCK_MODEL}", data.num_train_pids, pretrained=False)
optimizer = torchreid.optim.build_optimizer(model, "sgd", lr=float(learning_rate))
start = resume_from_checkpoint(resume, model, optimizer) if resume and check_isfile(resume) else 0
torchreid.engine.ImageSoftmaxEngine(data, model, optimizer).run(save_dir, int(epochs), start, rerank=True)
"""

# A fork of torchreid's main.py, with its own defaults, keys, data set, engine, second model and entry point.
FORK_SCRIPT = """
import sys, torchreid
from torchreid.data.datasets.image import Market1501
from torchreid.optim import build_optimizer
from torchreid.utils import resume_from_checkpoint
from yacs.config import CfgNode

class Site(Market1501):
    pass

class SiteEngine(torchreid.engine.ImageSoftmaxEngine):
    pass

torchreid.data.register_image_dataset("site", Site)

def get_default_config():
    data = {"height": 64, "width": 32, "sources": ["market1501"], "targets": ["site"], "offsets": (0, 0)}
    return CfgNode({"data": data, "train": {"warmup_epochs": 10}})

def check_cfg(cfg):
    print("offsets", cfg.data.offsets)

def build_datamanager(cfg):
    size, batch_size = (cfg.data.height, cfg.data.width), cfg.train.batch_size
    return torchreid.data.ImageDataManager(
        cfg.data.root, cfg.data.sources, cfg.data.targets, *size, batch_size_train=batch_size, workers=cfg.data.workers
    )

def build_engine(cfg, data, model, optimizer, scheduler):
    return SiteEngine(data, model, optimizer)

def main(pairs):
    cfg = get_default_config()
    cfg.merge_from_list(pairs)
    cfg.freeze()
    check_cfg(cfg)
    data = build_datamanager(cfg)
    model = torchreid.models.build_model(cfg.model.name, data.num_train_pids, cfg.loss.name, cfg.model.pretrained)
    teacher = torchreid.models.build_model("squeezenet1_1", 3, pretrained=False)
    print(type(teacher).__name__, type(torchreid.optim.build_optimizer(teacher, "rmsprop")).__name__)
    engine = build_engine(cfg, data, model, build_optimizer(model, optim=cfg.train.optim), None)
    engine.run(save_dir=cfg.data.save_dir, max_epoch=cfg.train.max_epoch, rerank=cfg.test.rerank)

if __name__ == "__main__":
    main(["model.name", "osnet_x0_25", "model.pretrained", False, "train.max_epoch", 1, *sys.argv[1:]])
    print("entry point finished")
"""

# Prints, for each start method, whether a worker decodes a query image to the same tensor as the main process.
WORKER_COMPARISON_SCRIPT = """
import multiprocessing, sys, torchreid, tlreid_ext

def main():
    tlreid_ext.register()
    data = torchreid.data.ImageDataManager(sys.argv[1], "market1501", height=64, width=32, workers=1)
    loader = data.test_loader["market1501"]["query"]
    for start_method in sys.argv[2:]:
        multiprocessing.set_start_method(start_method, force=True)
        is_equal = next(iter(loader))["img"][0].equal(loader.dataset[0]["img"])
        print(start_method, "equal" if is_equal else "different")
"""


@pytest.fixture
def rotated_root(dataset, tmp_path):
    """A copy of the data set whose query images are rotated by 90 degrees, with an EXIF orientation."""
    root = shutil.copytree(dataset.root, tmp_path / "data")
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    for path in root.glob("*/*/query/*"):
        Image.open(path).transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)
    return root


def run_fork(root, directory, *pairs, **options):
    (script := directory / "main.py").write_text(FORK_SCRIPT)
    return run_process("run", script, "data.root", root, "data.save_dir", directory / "log", *pairs, **options)


@pytest.mark.parametrize(
    ("entry_point", "start_methods"),
    [('if __name__ == "__main__": main()', ["forkserver", "spawn"]), ("main()", ["forkserver"])],
)
def test_workers_read_images_as_the_main_process_does(entry_point, start_methods, rotated_root, tmp_path):
    (script := tmp_path / "script.py").write_text(WORKER_COMPARISON_SCRIPT + entry_point)
    result = subprocess.run([sys.executable, script, rotated_root, *start_methods], capture_output=True, text=True)
    assert result.stdout.splitlines()[-len(start_methods) :] == [f"{name} equal" for name in start_methods], (
        result.stderr
    )


def test_unguarded_data_loader_raises_error_that_names_the_guard(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import torch\nlist(torch.utils.data.DataLoader([1], num_workers=1, multiprocessing_context='spawn'))"
    )
    error = run_process("run", script, expect=1).stderr
    assert "script.py, line 2" in error
    assert "__main__" in error
    assert "Traceback" not in error


def test_fork_keeps_its_defaults_engine_and_entry_point(rotated_root, tmp_path):
    pairs = "data.workers", 1, "data.offsets", "(-1, 2)", "train.max_epoch", 2, "train.keep_checkpoints", 1
    output = run_fork(rotated_root, tmp_path, *pairs, env=os.environ).stdout
    for expected in ("offsets (-1, 2)", "SqueezeNet RMSprop", "is SiteEngine", "Evaluating site", "point finished"):
        assert expected in output
    (checkpoint,) = (tmp_path / "log" / "model").iterdir()
    assert Embedder.load(checkpoint).model.preprocessing.size == (64, 32)
    run_cli("test", "--weights", checkpoint, "--root", rotated_root, "--json", tmp_path / "scores.json")
    actual, expected = (
        json.loads((path / "scores.json").read_text())["results"] for path in (tmp_path / "log", tmp_path)
    )
    assert actual["site"]["none"]["mAP"] == pytest.approx(expected["market1501"]["none"]["mAP"], abs=0.1)


def test_truncated_image_in_a_worker_is_one_error(rotated_root, tmp_path):
    for path in rotated_root.glob("*/*/bounding_box_train/*"):
        path.write_bytes(path.read_bytes()[:900])
    error = run_fork(rotated_root, tmp_path, "data.workers", 1, expect=1).stderr
    assert re.fullmatch(r"tlreid: error: cannot read \S+: .*truncated[^\n]*\n", error)


def test_fork_with_its_own_engine_can_be_scored_with_bar(dataset, tmp_path):
    output = run_fork(
        dataset.root, tmp_path, "data.workers", 0, "data.masks", dataset.masks, "test.rerank", "bar"
    ).stdout
    assert "is SiteEngine" in output
    assert "\nbar " in output


def test_stock_engines_resume_exactly_and_never_overwrite(dataset, tmp_path):
    (script := tmp_path / "script.py").write_text(STOCK_ENGINE_SCRIPT)

    def run_script(name, epoch_count, batch_size=16, learning_rate=0.01, resume="", **options):
        return run_process(
            "run", script, dataset.root, tmp_path / name, epoch_count, batch_size, learning_rate, resume, **options
        )

    assert "Before re-ranking" in run_script("uninterrupted", 2).stdout
    run_script("resumed", 2, resume=tmp_path / "uninterrupted/model/model.pth.tar-1")
    assert_same_weights(tmp_path / "uninterrupted/model/model.pth.tar-2", tmp_path / "resumed/model/model.pth.tar-2")
    initial_contents = read_directory_contents(tmp_path / "uninterrupted")
    run_script("uninterrupted", 2, resume=tmp_path / "uninterrupted/model/model.pth.tar-2")
    assert "would be overwritten" in run_script("uninterrupted", 2, expect=1).stderr
    assert read_directory_contents(tmp_path / "uninterrupted") == initial_contents
    assert "larger than" in run_script("invalid", 1, batch_size=99, expect=1).stderr
    assert "NaN" in run_script("invalid", 1, learning_rate=1e30, expect=1).stderr
    assert not list((tmp_path / "invalid").rglob("*.pth*"))


def test_fork_uses_two_fold_engine_for_circle_instance_loss_on_csv_list(dataset, tmp_path):
    rows = [f"{path},{path.name[:4]},{path.name[6]}" for path in sorted(dataset.train.iterdir())]
    (csv_path := tmp_path / "list.csv").write_text("\n".join(["path,identity,camera", *rows]))
    pairs = "loss.name circle_instance train.optim adamw train.batch_size 16 data.targets market1501 data.workers 0"
    output = run_fork(csv_path, tmp_path, *pairs.split()).stdout
    for expected in ("tlreid set data.sources", "is TwoFoldEngine", " circle ", "input: 64 x 32", "\nlist: "):
        assert expected in output
    assert re.search(r"^mAP: [\d.]+%\nRank-1  : [\d.]+%", output, re.MULTILINE)


@requires_upstream
def test_upstreams_main_trains_resumes_and_evaluates_with_bar(dataset, tmp_path):
    def run_main(*pairs):
        settings = build_training_pairs(tmp_path, "model", "tl_transnet_lite", "train.max_epoch", 1, *pairs)
        return run_process("run", UPSTREAM / "scripts/main.py", "--root", dataset.root, *settings).stdout

    assert "epoch 1/1" in run_main()
    resumed_output = run_main("train.max_epoch", 2, "model.resume", tmp_path / "model/model.pth.tar-1")
    assert ("epoch 1/2" in resumed_output, "epoch 2/2" in resumed_output) == (False, True)
    weights = tmp_path / "model.pth"
    assert "\nbar " in run_main(
        "test.evaluate", True, "model.load_weights", weights, "test.rerank", "bar", "data.masks", dataset.masks
    )
    (splits := tmp_path / "splits" / "0").mkdir(parents=True)
    shutil.copy(log := next(tmp_path.glob("test.log*")), splits)
    expected = re.search(r"\nbar +([\d.]+)", log.read_text())[1]
    assert f"mAP: {expected}" in run_process("run", UPSTREAM / "tools/parse_test_res.py", splits.parent).stdout
    run_process(
        "run",
        UPSTREAM / "tools/visualize_actmap.py",
        "--root",
        dataset.root,
        "-m",
        "tl_transnet_lite",
        "--weights",
        weights,
        "--save-dir",
        tmp_path,
    )
    assert len(list((tmp_path / "actmap_market1501").iterdir())) == 12


@requires_upstream
def test_upstreams_main_keeps_its_engine_for_its_own_loss(dataset, tmp_path):
    pairs = (
        "model.name tl_transnet_lite model.pretrained False loss.name triplet sampler.train_sampler "
        "RandomIdentitySampler train.batch_size 16"
    )
    result = run_process(
        "run",
        UPSTREAM / "scripts/main.py",
        "--root",
        dataset.root,
        *pairs.split(),
        "train.max_epoch",
        1,
        "data.workers",
        2,
        "data.combineall",
        True,
        "data.save_dir",
        tmp_path,
    )
    assert "ImageTripletEngine" in result.stdout
    assert "Leak: " in result.stdout
    assert "Leak: " in (tmp_path / "scores.json").read_text()
    assert torch.load(tmp_path / "model/model.pth.tar-1", weights_only=True)["state_dict"]["input.size"].tolist() == [
        128,
        64,
    ]


@requires_upstream
@pytest.mark.parametrize("config", sorted(UPSTREAM.glob("configs/*.yaml")), ids=lambda path: path.stem)
def test_unmodified_upstream_configs_train(config, dataset, tmp_path):
    overrides = "model.pretrained false data.height 64 data.width 32 train.max_epoch 1 train.batch_size 16"
    assert "\nnone " in run_cli(
        "train",
        "--config-file",
        config,
        "--root",
        dataset.root,
        "-s",
        "market1501",
        "-t",
        "market1501",
        *overrides.split(),
        "data.save_dir",
        tmp_path,
    )
