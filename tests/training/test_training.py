import json
import shutil
import signal
import subprocess
import time

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    DEVICES,
    STOCK_MODEL,
    assert_same_weights,
    build_command,
    build_training_arguments,
    load_state_dict,
    read_directory_contents,
    run_cli,
    run_failing_cli,
    run_process,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tlreid_ext
from tlreid_ext import UserError
from tlreid_ext.torchreid_adapter.imports import torchreid
from tlreid_ext.training.augmentation import TRANSFORMS, Augmentation
from tlreid_ext.training.optimizer import Schedule
from tlreid_ext.training.sampler import sample_identity_batches

NO_EVALUATION = "test.after_training", "false"
TWO_LITE_STEPS = "model", "tl_transnet_lite", "train.batch_size", 8, "data.validation", 5, "train.max_epoch", 1


def create_data_manager(dataset, **options):
    tlreid_ext.register()
    return torchreid.data.ImageDataManager(
        str(dataset.root), "market1501", height=64, width=32, **{"batch_size_train": 16, "workers": 0, **options}
    )


def test_training_lowers_the_loss_and_writes_its_outputs(weights, dataset, tmp_path):
    run = weights.parent
    last = torch.load(run / "model" / "model.pth.tar-8", weights_only=True)
    losses = [entry["loss"] for entry in last["tlreid"]["history"]]
    assert losses[-1] < 0.8 * losses[0]
    assert sorted(path.name[-1] for path in (run / "model").iterdir()) == ["6", "7", "8"]
    assert {"Train/circle", "Train/instance", "Test/market1501/mAP"} <= set(
        EventAccumulator(str(run)).Reload().Tags()["scalars"]
    )
    assert "circle_instance" in (run / "config.yaml").read_text()
    run_cli(
        "test", "--weights", weights, "--root", dataset.root, "--precision", "fp32", "--json", tmp_path / "scores.json"
    )
    expected, actual = (json.loads((directory / "scores.json").read_text())["results"] for directory in (run, tmp_path))
    assert actual == expected


def test_engine_accepts_a_torchreid_data_manager(dataset, tmp_path):
    data = create_data_manager(dataset, transforms=["random_flip", "random_erase"])
    model = torchreid.models.build_model(STOCK_MODEL, data.num_train_pids, loss="triplet", pretrained=False)
    engine = tlreid_ext.TwoFoldEngine(
        data, model, torchreid.optim.build_optimizer(model), masks=dataset.masks, precision="fp32"
    )
    assert isinstance(engine, torchreid.engine.Engine)
    engine.run(save_dir=str(tmp_path), max_epoch=1, rerank="bar")
    assert list(engine.evaluations[0].scores) == ["none", "bar"]
    assert set(engine.forward_backward(next(iter(data.train_loader)))) == {"loss", "circle", "instance"}
    assert (
        torchreid.utils.resume_from_checkpoint(str(tmp_path / "model" / "model.pth.tar-1"), model, engine.optimizer)
        == 1
    )
    assert tlreid_ext.Embedder.load(tmp_path / "model.pth", STOCK_MODEL).model.preprocessing.size == (64, 32)


def test_mismatch_of_loss_and_engine_raises_error(dataset, tmp_path):
    data = create_data_manager(dataset)
    tl_transnet = torchreid.models.build_model("tl_transnet_lite", 8, loss="circle_instance", pretrained=False)
    with pytest.raises(UserError, match="would not train the circle_instance loss"):
        torchreid.engine.ImageTripletEngine(data, tl_transnet, torchreid.optim.build_optimizer(tl_transnet))
    softmax = torchreid.models.build_model(STOCK_MODEL, 8, pretrained=False)
    with pytest.raises(UserError, match="logits alone"):
        tlreid_ext.TwoFoldEngine(data, softmax, torchreid.optim.build_optimizer(softmax)).run(tmp_path, max_epoch=1)


@pytest.mark.parametrize(
    ("loss", "optimizer"), [("softmax", "amsgrad"), ("triplet", "sgd"), ("contrastive_circle", "rmsprop")]
)
def test_other_losses_and_optimizers_train(loss, optimizer, dataset, tmp_path):
    output = run_cli(
        *build_training_arguments(
            dataset.root, tmp_path, *NO_EVALUATION, "loss", loss, "train.optim", optimizer, "train.max_epoch", 1
        )
    )
    assert all(f"  {term} " in output for term in loss.split("_"))


def test_resuming_during_warmup_equals_uninterrupted_run(dataset, tmp_path):
    recipe = [
        *NO_EVALUATION,
        "train.warmup_epochs",
        3,
        "train.stepsize",
        1,
        "train.optim",
        "adamw",
        "--masks",
        dataset.masks,
    ]
    recipe += ["data.swap_background", 0.3, "data.transforms", str(list(TRANSFORMS))]
    run_cli(*build_training_arguments(dataset.root, tmp_path / "uninterrupted", *recipe, "train.max_epoch", 4))
    run_cli(*build_training_arguments(dataset.root, tmp_path / "resumed", *recipe))
    assert "Resuming" in run_cli(
        *build_training_arguments(dataset.root, tmp_path / "resumed", *recipe, "train.max_epoch", 4)
    )
    assert_same_weights(tmp_path / "uninterrupted" / "model.pth", tmp_path / "resumed" / "model.pth")


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -signal.SIGTERM)])
def test_signal_saves_a_checkpoint_that_resumes_exactly(number, status, dataset, tmp_path):
    recipe = [*NO_EVALUATION, "train.batch_size", 8, "train.max_epoch", 3, "train.lr_scheduler", "cosine"]
    arguments = build_training_arguments(dataset.root, tmp_path / "resumed", *recipe)
    with subprocess.Popen(
        build_command(*arguments),
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        next(line for line in process.stdout if line.startswith("epoch 1/"))
        time.sleep(0.1)
        process.send_signal(number)
        assert "Stopped; saved" in process.stdout.read()
    assert process.returncode == status
    run_cli(*arguments)
    run_cli(*build_training_arguments(dataset.root, tmp_path / "uninterrupted", *recipe))
    assert_same_weights(tmp_path / "uninterrupted" / "model.pth", tmp_path / "resumed" / "model.pth")


def test_two_ranks_match_one_rank(dataset, tmp_path):
    recipe = [
        *TWO_LITE_STEPS,
        "train.max_epoch",
        5,
        "train.optim",
        "sgd",
        "train.lr",
        1e-4,
        "model.dropout",
        0,
        "data.transforms",
        "[]",
        "train.keep_checkpoints",
        1,
    ]
    run_cli(*build_training_arguments(dataset.root, tmp_path / "one", *recipe))
    run_process(*build_training_arguments(dataset.root, tmp_path / "two", *recipe), ranks=2)
    assert_same_weights(tmp_path / "one" / "model.pth", tmp_path / "two" / "model.pth", 1e-4)
    one_rank, two_ranks = (
        torch.load(tmp_path / name / "model" / "model.pth.tar-5", weights_only=True)["tlreid"]["history"]
        for name in ("one", "two")
    )
    assert sum(entry["steps"] for entry in one_rank) == 10
    assert [entry["loss"] for entry in two_ranks] == pytest.approx([entry["loss"] for entry in one_rank], rel=1e-4)


def test_existing_checkpoints_are_never_overwritten(dataset, tmp_path):
    run_cli(*build_training_arguments(dataset.root, tmp_path, *NO_EVALUATION))
    before = read_directory_contents(tmp_path)
    assert "done already" in run_cli(*build_training_arguments(dataset.root, tmp_path, *NO_EVALUATION))
    assert "another learning rate" in run_failing_cli(
        *build_training_arguments(dataset.root, tmp_path, "train.lr", 0.1)
    )
    assert "would be overwritten" in run_failing_cli(
        *build_training_arguments(dataset.root, tmp_path, "model.resume", tmp_path / "model" / "model.pth.tar-1")
    )
    assert "no weights file" in run_failing_cli(
        *build_training_arguments(dataset.root, tmp_path, "model.resume", tmp_path / "mistyped")
    )
    assert "cannot be resumed" in run_failing_cli(
        *build_training_arguments(dataset.root, tmp_path, "model.resume", tmp_path / "model.pth")
    )
    start = tmp_path / "model.pth"
    assert "another starting point" in run_failing_cli(
        *build_training_arguments(dataset.root, tmp_path), "--weights", start
    )
    early = "model.resume", tmp_path / "model" / "model.pth.tar-1", "train.max_epoch", 1
    run_cli(*build_training_arguments(dataset.root, tmp_path, *NO_EVALUATION, *early))
    assert read_directory_contents(tmp_path) == before
    shutil.rmtree(tmp_path / "model")
    assert "model.pth would be overwritten" in run_failing_cli(
        *build_training_arguments(dataset.root, tmp_path), "--weights", start
    )


def test_checkpoint_is_saved_before_evaluation(dataset, tmp_path, monkeypatch):
    def raise_error(*arguments):
        raise UserError("evaluation failed")

    monkeypatch.setattr("tlreid_ext.training.scoring.evaluate_model", raise_error)
    assert "evaluation failed" in run_failing_cli(
        *build_training_arguments(dataset.root, tmp_path, "test.eval_freq", 1)
    )
    assert load_state_dict(tmp_path / "model" / "model.pth.tar-1")


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (["train.batch_size", 64], "larger than the 48 training images"),
        (["train.batch_size", 4], "2 identities in a batch"),
        (["sampler.num_instances", 1], "2 identities in a batch"),
        (["train.batch_size", 18], "multiple of"),
        (["train.lr", 1e30, "train.optim", "sgd"], "NaN"),
        (["train.max_epoch", 0], "nothing would be trained"),
        (["data.transforms", "random_filp"], "did you mean 'random_flip'"),
        (["loss", "circle_instanse"], "did you mean 'circle_instance'"),
        (["model", "tl_transnet_light"], "did you mean 'tl_transnet_lite'"),
        (["train.optim", "adamww"], "did you mean 'adamw'"),
        (["train.staged_lr", "true", "train.new_layers", "clasifier"], "did you mean 'classifier'"),
        (["test.rerank", "bar"], "needs masks"),
        (["data.height", 100_000], "between 32 and"),
    ],
)
def test_invalid_settings_raise_error_and_save_nothing(pairs, message, dataset, tmp_path):
    assert message in run_failing_cli(*build_training_arguments(dataset.root, tmp_path, *pairs))
    assert not list(tmp_path.rglob("*.pth*"))


def test_mixed_precision_with_a_frozen_backbone_updates_only_the_head(dataset, lite_weights, tmp_path):
    frozen = "train.fixbase_epoch", 1, "train.open_layers", "[neck,classifier]", "train.precision", "bf16"
    assert "the classifier is new" in run_cli(
        *build_training_arguments(dataset.root, tmp_path, *NO_EVALUATION, *TWO_LITE_STEPS, *frozen),
        "--weights",
        lite_weights,
    )
    before, after = load_state_dict(lite_weights), load_state_dict(tmp_path / "model.pth")
    assert not torch.equal(before["neck.0.weight"], after["neck.0.weight"])
    assert all(torch.equal(before[key], after[key]) for key in before if key.startswith("backbone"))


def test_gradient_checkpointing_gives_equal_weights(dataset, tmp_path):
    for choice in ("true", "false"):
        pairs = "train.optim", "sgd", "train.frozen_stages", 1, "train.grad_checkpointing", choice
        run_cli(*build_training_arguments(dataset.root, tmp_path / choice, *NO_EVALUATION, *TWO_LITE_STEPS, *pairs))
    assert_same_weights(tmp_path / "true" / "model.pth", tmp_path / "false" / "model.pth", 1e-6)


@given(st.lists(st.integers(1, 12), min_size=4, max_size=30), st.integers(2, 4), st.integers(0, 99))
def test_identity_batches_hold_groups_of_one_identity(counts, instances, seed):
    labels = np.random.default_rng(seed).permutation(np.repeat(np.arange(len(counts)), counts))
    batches = sample_identity_batches(labels, 2 * instances, instances, np.random.default_rng(seed))
    assert batches.shape == (len(labels) // (2 * instances), 2 * instances)
    for group in batches.reshape(-1, instances):
        assert len(set(labels[group])) == 1
        assert len(set(group)) == min(instances, counts[labels[group[0]]])


def test_learning_rate_warms_up_and_follows_the_cosine():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    schedule, rates = (
        Schedule(optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2), 1, steps_per_epoch=2),
        [],
    )
    for epoch, step in [(0, 0), (0, 1), (1, 0), (1, 1)]:
        schedule.advance_to(epoch)
        with schedule.apply_step_rates(epoch, step):
            rates.append(optimizer.param_groups[0]["lr"])
    assert rates == pytest.approx([0.5, 0.8536, 0.5, 0.1464], abs=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_each_transform_changes_images_within_range(name, device):
    torch.manual_seed(0)
    batch = torch.randint(256, (32, 64, 32, 3), dtype=torch.uint8, device=device)
    plain, changed = (Augmentation(names, (64, 32))(batch) for names in ([], [name]))
    assert changed.shape == plain.shape
    assert 0 <= changed.min() <= changed.max() <= 1
    assert ((changed - plain).abs().flatten(1).amax(1) > 0.01).sum() >= 8


@pytest.mark.parametrize("kind", ["remove", "swap"])
def test_changing_backgrounds_keeps_only_the_original_foreground(kind):
    torch.manual_seed(0)
    batch = torch.zeros(8, 64, 32, 4, dtype=torch.uint8)
    batch[..., 2] = torch.arange(100, 180, 10).view(8, 1, 1)
    for row in range(8):
        batch[row, 10:50, 4 + row : 14 + row] = torch.tensor([255, 0, 0, 255], dtype=torch.uint8)
    changed, person = Augmentation([], (64, 32), **{f"{kind}_share": 1.0})(batch), batch[..., 3] > 0
    assert torch.equal(changed[:, 0] > 1e-4, person)
    background = changed[:, 2][~person]
    assert background.max() == 0 if kind == "remove" else background.min() > 0.39
    assert not torch.allclose(background, batch[..., 2][~person] / 255)
