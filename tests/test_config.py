import re

import pytest
from support import REPOSITORY, run_cli
from swin_support import use_narrow_swin

from tlreid_ext import UserError
from tlreid_ext.config import iterate_leaves, list_shipped_configs, load_config

CANONICAL_YAML = (
    "model:\n  name: tl_transnet\ndata:\n  sources: ['007']\n  save_dir: 'C:\\runs\\é'\ntrain:\n  lr: 0.0003\n"
    "  staged_lr: true\n"
)


@pytest.mark.parametrize(
    "content",
    [
        CANONICAL_YAML.encode("utf-8-sig"),
        CANONICAL_YAML.encode("utf-16"),
        CANONICAL_YAML.replace(": ", ":\xa0").encode(),
        CANONICAL_YAML.replace("\n", "\r\n").encode(),
        CANONICAL_YAML.replace("0.0003", "3e-4").replace("true", "Yes").encode(),
        CANONICAL_YAML.replace("model:\n  name:", "model:").replace("['007']", "007").encode(),
        CANONICAL_YAML.replace("model:\n  name:", "test:\n  # nothing\nmodel.name:").encode(),
    ],
)
def test_config_variants_equal_the_canonical_file(content, tmp_path):
    (tmp_path / "clean.yaml").write_text(CANONICAL_YAML, "utf-8")
    (tmp_path / "saved.yaml").write_bytes(content)
    config = load_config(tmp_path / "saved.yaml")
    assert config == load_config(tmp_path / "clean.yaml")
    assert (config.model.name, config.data.sources, config.train.lr) == ("tl_transnet", ["007"], 3e-4)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"train:\n  max_epochs: 3", "did you mean 'train.max_epoch'"),
        (b"train:\n  lr: 0,1", "decimal point"),
        (b"train:\n  batch_size: 1.5", "must be an integer"),
        (b"train:\n  lr: -1", "must be non-negative, got -1"),
        (b"train:\n  batch_size: 0", "must be positive, got 0"),
        (b"model:\n  dropout: 2", "between 0 and 1"),
        (b"train:\n  lr: 1\ntrain:\n  seed: 2", "line 3: 'train' is given twice"),
        (b"train:\n\tlr: 1", "line 2: .* not tabs"),
        (b"", "key: value"),
        (b'data:\n  root: "C:\\data"', "without double quotes"),
        (b"data:\n  root: caf\xe9", "line 2: this is not UTF-8"),
        (b"train: 3", "is a section"),
        (b"- train", "key: value"),
        (b"_base_: bad.yaml", "its own _base_"),
    ],
)
def test_invalid_config_raises_error_with_file_name(content, message, tmp_path):
    (tmp_path / "bad.yaml").write_bytes(content)
    with pytest.raises(UserError, match=message) as error:
        load_config(tmp_path / "bad.yaml")
    assert "bad.yaml" in str(error.value)


def test_empty_sections_keep_their_defaults(tmp_path):
    (tmp_path / "config.yaml").write_text("model:\n  # name: tl_transnet\nloss:\ntrain:\n")
    assert load_config(tmp_path / "config.yaml") == load_config()


def test_overrides_and_saved_config_round_trip(tmp_path):
    config = load_config(
        "tl_transnet_dukemtmcreid", ["train.stepsize", "[10, 20]", "test.rerank", "bar", "data.targets", "['a', 'b']"]
    )
    assert (config.train.lr, config.train.stepsize, config.data.targets) == (0.05, [10, 20], ["a", "b"])
    (tmp_path / "saved.yaml").write_text(config.format_yaml())
    assert load_config(tmp_path / "saved.yaml") == config
    with pytest.raises(UserError, match="KEY VALUE pairs"):
        load_config(None, ["train.lr"])
    with pytest.raises(UserError, match="did you mean 'tl_transnet_lite'"):
        load_config("tl_transnet_lit")


@pytest.mark.parametrize("name", list_shipped_configs())
@use_narrow_swin()
def test_every_shipped_config_trains(name, dataset, tmp_path):
    assert load_config(name) == load_config(REPOSITORY / "configs" / f"{name}.yaml")
    overrides = (
        "model tl_transnet_lite model.pretrained false data.height 64 data.width 32 data.validation 6 "
        "train.batch_size 8 train.max_epoch 1 test.after_training false"
    )
    is_baseline = name == "resnet50_baseline"
    overrides = overrides.removeprefix("model tl_transnet_lite " * is_baseline)
    options = "--config-file", name, "--root", dataset.root, "--masks", dataset.masks, "-s", "market1501"
    output = run_cli("train", *options, *overrides.split(), "data.save_dir", tmp_path)
    assert (" softmax " if is_baseline else " circle ") in output


def test_every_default_key_has_a_comment():
    text = (REPOSITORY / "configs" / "defaults.yaml").read_text("utf-8")
    commented_keys = re.findall(r"^ +(\w+): [^#\n]+ # (?:\+ )?\w", text, re.MULTILINE)
    assert commented_keys == [key.rpartition(".")[2] for key, _ in iterate_leaves(load_config())]
