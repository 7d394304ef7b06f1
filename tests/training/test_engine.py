"""`TwoFoldEngine` as other projects call it."""

import errno
import signal

import pytest
import torch
import torch.nn.functional as F
from support import (
    STOCK_MODEL,
    assert_same_weights,
    build_training_arguments,
    load_state_dict,
    run_cli,
    run_failing_cli,
)
from torch import nn

import tlreid_ext
from tlreid_ext import TwoFoldEngine, UserError
from tlreid_ext.model.losses import InstanceLoss
from tlreid_ext.torchreid_adapter.datasets import get_registered_datasets
from tlreid_ext.torchreid_adapter.imports import torchreid
from tlreid_ext.training.criterion import StockLoss

SHORT_RUN = "train.max_epoch", 1, "test.after_training", False


class LinearModel(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.embedding = nn.Sequential(nn.AdaptiveAvgPool2d((2, 1)), nn.Flatten(), nn.Linear(6, 8))
        self.classifier = nn.Linear(8, num_classes)
        for parameter in self.parameters():
            parameter.data = torch.linspace(-1, 1, parameter.numel()).view_as(parameter)

    def forward(self, images):
        features = self.embedding(images)
        return (self.classifier(features), features) if self.training else features


class CenterLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.centers = nn.Parameter(torch.zeros(8, 8))

    def forward(self, logits, features, labels):
        return {"identity": F.cross_entropy(logits, labels), "center": F.mse_loss(features, self.centers[labels])}


def create_engine(dataset, source="market1501", engine_class=TwoFoldEngine, **options):
    tlreid_ext.register()
    data = torchreid.data.ImageDataManager(str(dataset.root), source, None, 64, 32, batch_size_train=16, workers=0)
    model = LinearModel(data.num_train_pids)
    return engine_class(data, model, torch.optim.SGD(model.parameters(), 0.1), test_after_training=False, **options)


def test_criterion_may_be_a_function(dataset, tmp_path):
    engine = create_engine(dataset, criterion=lambda logits, features, labels: F.cross_entropy(logits, labels))
    engine.run(tmp_path, max_epoch=4)
    assert engine.history[-1]["loss"] < engine.history[0]["loss"]
    with pytest.raises(UserError, match=r"'loss' is of shape \(16, 8\)"):
        create_engine(dataset, criterion=lambda logits, *_: logits).run(tmp_path / "invalid", max_epoch=1)


def test_criterion_parameters_are_trained_and_resumed(dataset, tmp_path):
    (expected := create_engine(dataset, criterion=CenterLoss())).run(tmp_path / "whole", max_epoch=2)
    for max_epoch in (1, 2):
        (actual := create_engine(dataset, criterion=CenterLoss())).run(tmp_path / "resumed", max_epoch=max_epoch)
    entry = actual.history[-1]
    assert entry["loss"] == pytest.approx(entry["identity"] + entry["center"])
    assert expected.criterion.centers.any()
    assert torch.equal(actual.criterion.centers, expected.criterion.centers)


def test_run_uses_an_overridden_forward_backward(dataset, tmp_path):
    class CountingEngine(TwoFoldEngine):
        def forward_backward(self, data):
            return super().forward_backward(data) | {"count": len(data["img"])}

    (engine := create_engine(dataset, engine_class=CountingEngine)).run(tmp_path, max_epoch=1)
    assert engine.history[0]["count"] == 16


def test_callers_seed_decides_and_its_generator_is_unchanged(dataset, tmp_path):
    losses = []
    for index, seed in enumerate((1, 2, 1)):
        torchreid.utils.set_random_seed(seed)
        engine, state = create_engine(dataset), torch.get_rng_state()
        engine.run(tmp_path / str(index), max_epoch=1)
        assert torch.equal(torch.get_rng_state(), state)
        losses.append(engine.history[0]["loss"])
    assert losses[0] == losses[2] != losses[1]


def test_unseeded_script_resumes(dataset, tmp_path, capsys):
    for max_epoch in (1, 2):
        torch.seed()
        create_engine(dataset).run(tmp_path, max_epoch=max_epoch)
    assert "Resuming" in capsys.readouterr().out


def test_overridden_getitem_is_never_skipped(dataset, tmp_path, monkeypatch):
    class CroppedMarket(get_registered_datasets()["market1501"]):
        def __getitem__(self, index):
            return super().__getitem__(index)

    monkeypatch.setitem(get_registered_datasets(), "cropped", CroppedMarket)
    engine = create_engine(dataset, "cropped")
    assert engine.forward_backward(next(iter(engine.train_loader)))["loss"] > 0
    with pytest.raises(UserError, match="CroppedMarket overrides __getitem__"):
        engine.run(tmp_path, max_epoch=1)


def test_compiler_failure_falls_back_to_eager_training(dataset, tmp_path, monkeypatch, capsys):
    def fail_to_compile(graph, example_inputs):
        raise RuntimeError("Python.h: No such file or directory")

    compile_model = torch.compile
    monkeypatch.setattr(torch, "compile", lambda model: compile_model(model, backend=fail_to_compile))
    for name, use_compiler in (("eager", False), ("compiled", True)):
        create_engine(dataset, compile=use_compiler, seed=1).run(tmp_path / name, max_epoch=2)
    assert capsys.readouterr().out.count("continues eagerly") == 1
    assert_same_weights(tmp_path / "eager" / "model.pth", tmp_path / "compiled" / "model.pth")


def test_fp16_overflow_leaves_the_weights_finite_and_lowers_the_scale(dataset, tmp_path):
    engine = create_engine(dataset, precision="fp16", criterion=lambda logits, *_: 1e3 * logits.square().mean())
    engine.run(tmp_path, max_epoch=1)
    assert engine.step.scaler.get_scale() == 2**13
    torch.testing.assert_close(engine.network.state_dict(), LinearModel(8).state_dict())


def test_triplet_loss_equals_torchreids():
    features, labels = torch.randn(12, 5, generator=torch.Generator().manual_seed(0)), torch.arange(12) // 3
    actual = StockLoss({"triplet": 1}, InstanceLoss(), 0.4)(None, features, labels)["loss"]
    torch.testing.assert_close(actual, torchreid.losses.TripletLoss(0.4)(features, labels))


def test_full_disk_under_tensorboard_does_not_end_training(dataset, tmp_path, monkeypatch, capsys):
    def fail_to_write(writer, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("tlreid_ext.training.metric_logger.RecordWriter.write", fail_to_write)
    create_engine(dataset).run(tmp_path, max_epoch=2)
    assert capsys.readouterr().out.count("No space left") == 1
    assert (tmp_path / "model.pth").exists()


def test_sighup_saves_a_checkpoint(dataset, tmp_path):
    def hang_up(logits, features, labels):
        signal.raise_signal(signal.SIGHUP)
        return logits.square().mean()

    previous_handler = signal.signal(signal.SIGHUP, lambda *_: None)
    try:
        with pytest.raises(SystemExit):
            create_engine(dataset, criterion=hang_up).run(tmp_path, max_epoch=1)
    finally:
        signal.signal(signal.SIGHUP, previous_handler)
    assert (tmp_path / "model" / "model.pth.tar-0-step1").exists()


def test_sgd_trains_layers_that_are_unfrozen_later(dataset, tmp_path):
    pairs = "train.optim sgd train.lr 0.01 train.fixbase_epoch 1 train.max_epoch 2"
    run_cli(*build_training_arguments(dataset.root, tmp_path, *SHORT_RUN, *pairs.split()))
    first, second = (load_state_dict(tmp_path / "model" / f"model.pth.tar-{epoch}") for epoch in (1, 2))
    assert not torch.equal(first["conv1.conv.weight"], second["conv1.conv.weight"])


@pytest.mark.parametrize("loss", ["triplet", "circle"])
def test_fixbase_without_a_classification_loss_raises_error(loss, dataset, tmp_path):
    assert "train.open_layers" in run_failing_cli(
        *build_training_arguments(dataset.root, tmp_path, "loss", loss, "train.fixbase_epoch", 1)
    )


def test_another_momentum_is_refused_or_obeyed_when_resuming(dataset, tmp_path):
    arguments = build_training_arguments(dataset.root, tmp_path, *SHORT_RUN, "train.optim", "sgd")
    run_cli(*arguments)
    arguments += ["train.max_epoch", 2, "sgd.momentum", 0.5]
    assert "another momentum" in run_failing_cli(*arguments)
    run_cli(*arguments, "model.resume", tmp_path / "model" / "model.pth.tar-1")
    checkpoint = torch.load(tmp_path / "model" / "model.pth.tar-2", weights_only=True)
    assert checkpoint["optimizer"]["param_groups"][0]["momentum"] == 0.5


def test_stock_resume_obeys_the_configured_momentum_and_rejects_another_rate(tmp_path):
    def create_training_state(**options):
        optimizer = torch.optim.SGD((model := LinearModel(2)).parameters(), **options)
        return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1)

    tlreid_ext.register()
    model, optimizer, _ = create_training_state(lr=0.1, momentum=0.9)
    optimizer.param_groups[0]["lr"] = 0.01
    torch.save({"state_dict": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 1}, tmp_path / "1.pth")
    model, optimizer, scheduler = create_training_state(lr=0.1, momentum=0.5)
    torchreid.utils.resume_from_checkpoint(tmp_path / "1.pth", model, optimizer, scheduler)
    assert (optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["momentum"]) == (0.01, 0.5)
    with pytest.raises(UserError, match=r"learning rate of 0\.1, not 0\.2"):
        torchreid.utils.resume_from_checkpoint(tmp_path / "1.pth", *create_training_state(lr=0.2))


def test_class_margin_is_never_ignored_with_softmax(dataset, tmp_path):
    arguments = build_training_arguments(dataset.root, tmp_path, "loss", "softmax", "loss.class_margin", 0.2)
    assert "require a tl_transnet model" in run_failing_cli(*arguments)


def test_users_config_and_replaced_model_are_kept(dataset, weights, tmp_path):
    (config := tmp_path / "config.yaml").write_text(text := f"# my notes\nmodel: {STOCK_MODEL}\n")
    arguments = [*build_training_arguments(dataset.root, tmp_path, *SHORT_RUN), "--config-file", config]
    run_cli(*arguments)
    (tmp_path / "model.pth").write_bytes(weights.read_bytes())
    assert "is kept" in run_cli(*arguments)
    assert (config.read_text(), (tmp_path / "model.pth").read_bytes()) == (text, weights.read_bytes())
    assert "circle_instance" in (tmp_path / "config-2.yaml").read_text()
    assert_same_weights(tmp_path / "model-epoch1.pth", tmp_path / "model" / "model.pth.tar-1")
