"""The GPU path. Tests marked `gpu` use a real GPU where there is one; the others always use the mock."""

import json
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from mock_cuda import forbid_host_syncs, mock_cuda
from support import STOCK_MODEL, build_training_arguments, generate_clustered_features, run_cli, run_failing_cli
from torch import nn

import tlreid_ext
from tlreid_ext import Embedder, UserError
from tlreid_ext.torchreid_adapter.imports import torchreid
from tlreid_ext.training.augmentation import TRANSFORMS
from tlreid_ext.training.batch_loader import BatchLoader

SHORT_RUN = "train.max_epoch", 1, "test.after_training", False


def create_data_manager(dataset):
    tlreid_ext.register()
    return torchreid.data.ImageDataManager(
        str(dataset.root), "market1501", height=64, width=32, batch_size_train=24, workers=0, use_gpu=False
    )


def list_commands(dataset, weights, segmenter_file, directory):
    """Return the arguments of each command that computes, in an order in which they can run."""
    model, masks = ("--weights", weights, "--no-cache"), ("--masks", dataset.masks)
    first, second = sorted(dataset.query.iterdir())[:2]
    gallery, scores = directory / "gallery", directory / "scores.json"
    return [
        ("fit-segmenter", dataset.train, dataset.masks, "--out", directory / "segmenter.pth", "--steps", 1),
        ("make-masks", dataset.query, "--out", directory / "masks", "--segmenter", segmenter_file),
        build_training_arguments(dataset.root, directory / "run", "train.max_epoch", 1, "train.precision", "auto"),
        (
            "test",
            *model,
            *masks,
            "--root",
            dataset.root,
            "--rerank",
            "all",
            "--json",
            scores,
            "--html",
            directory / "r.html",
        ),
        ("embed", dataset.query, *model, *masks, "--out", directory / "features.npz"),
        ("index", dataset.gallery, *model, *masks, "--out", gallery),
        ("search", first, "--gallery", gallery, "--rerank", "bar", *masks),
        ("calibrate", *model, "--root", dataset.root, "--false-match-rate", 0.2, "--out", directory / "calibrated.pth"),
        ("compare", first, second, *model),
    ]


@pytest.mark.gpu
def test_every_command_runs_on_the_gpu_by_default(dataset, weights, segmenter_file, tmp_path):
    for arguments in list_commands(dataset, weights, segmenter_file, tmp_path):
        assert "Device: cuda:0, precision: " in run_cli(*arguments)
    actual, expected = (json.loads((path / "scores.json").read_text()) for path in (tmp_path, weights.parent))
    actual, expected = (scores["results"]["market1501"]["none"]["mAP"] for scores in (actual, expected))
    assert actual == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize(("device", "expected_devices"), [("cpu", set()), ("cuda:1", {1})])
def test_every_command_obeys_the_device_option(device, expected_devices, dataset, weights, segmenter_file, tmp_path):
    for arguments in list_commands(dataset, weights, segmenter_file, tmp_path):
        with mock_cuda(device_count=2) as gpu:
            assert f"Device: {device}, precision: " in run_cli(*arguments, "--device", device)
        assert gpu.used_devices == expected_devices, arguments[0]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "pairs",
    [
        "model tl_transnet_lite train.precision bf16 train.optim adamw loss.class_margin 0.2 data.validation 5",
        "train.precision fp16 train.optim sgd loss triplet",
    ],
)
def test_training_step_never_waits_for_the_device(pairs, dataset, tmp_path, monkeypatch):
    iterate_epoch, checked_steps = BatchLoader.iterate_epoch, []

    def iterate_without_syncs(loader, *arguments):
        """The guard stays active while the caller trains on a batch. The last step reads the losses."""
        batches = iterate_epoch(loader, *arguments)
        for step in range(loader.data.steps_per_epoch - 1):
            with forbid_host_syncs():
                yield next(batches)
            checked_steps.append(step)
        yield from batches

    monkeypatch.setattr(BatchLoader, "iterate_epoch", iterate_without_syncs)
    augmentation = "--masks", dataset.masks, "data.swap_background", 0.5, "data.transforms", str(list(TRANSFORMS))
    run_cli(
        *build_training_arguments(
            dataset.root, tmp_path, *SHORT_RUN, "train.batch_size", 8, *pairs.split(), *augmentation
        )
    )
    assert checked_steps


@pytest.mark.gpu
def test_sync_guard_and_device_check_can_fail():
    tensor = torch.ones(2, device="cuda")
    with forbid_host_syncs(), pytest.raises(RuntimeError, match="synchronizing"):
        tensor.sum().item()
    with pytest.raises(RuntimeError, match="xpected all tensors"):
        tensor + torch.ones(2)


@pytest.mark.gpu
@pytest.mark.parametrize("engine_name", ["ImageSoftmaxEngine", "ImageTripletEngine", "TwoFoldEngine"])
def test_data_parallel_replicas_train_and_record_the_input_size(engine_name, dataset, tmp_path, capsys):
    data, loss = create_data_manager(dataset), "softmax" if "Softmax" in engine_name else "triplet"
    network = torchreid.models.build_model("tl_transnet_lite", data.num_train_pids, loss, pretrained=False)
    model, batch_sizes = nn.DataParallel(network, device_ids=[0, 0]).cuda(), []
    network.neck.register_forward_pre_hook(lambda module, inputs: batch_sizes.append(len(inputs[0])))
    optimizer, initial_weight = torch.optim.SGD(model.parameters(), 0.1), network.neck[0].weight.clone()
    if engine_name == "TwoFoldEngine":
        tlreid_ext.TwoFoldEngine(data, model, optimizer, test_after_training=False).run(tmp_path, max_epoch=1)
        assert "torchrun --nproc-per-node 2" in capsys.readouterr().out
    else:
        getattr(torchreid.engine, engine_name)(data, model, optimizer).forward_backward(next(iter(data.train_loader)))
    assert set(batch_sizes) == {12}
    assert not torch.equal(network.neck[0].weight, initial_weight)
    assert network.input.trained.size == (64, 32)
    assert network.state_dict()["input.size"].tolist() == [64, 32]


def test_engine_uses_every_gpu_of_data_parallel(dataset, tmp_path):
    data = create_data_manager(dataset)
    with mock_cuda(device_count=2) as gpu:
        model = nn.DataParallel(
            torchreid.models.build_model(STOCK_MODEL, 8, "triplet", pretrained=False), [0, 1]
        ).cuda()
        optimizer = torchreid.optim.build_optimizer(model)
        tlreid_ext.TwoFoldEngine(data, model, optimizer, test_after_training=False).run(tmp_path, max_epoch=1)
    assert gpu.used_devices == {0, 1}


@pytest.mark.gpu
def test_distances_are_exact_when_the_caller_enables_tf32(monkeypatch):
    def compute_linear_in_tf32(rows, columns, bias=None, linear=F.linear):
        """Rounds float32 operands to TF32's 10 bits, which the mock would not."""
        if rows.dtype == torch.float32:
            rows, columns = rows.half().float(), columns.half().float()
        return linear(rows, columns, bias)

    query, gallery, _ = generate_clustered_features(100, 400, width=256)
    expected = np.asarray(tlreid_ext.rerank(query, gallery))
    monkeypatch.setattr(F, "linear", compute_linear_in_tf32)
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        np.testing.assert_allclose(np.asarray(tlreid_ext.rerank(query, gallery)), expected, atol=1e-5)
        assert torch.backends.cuda.matmul.allow_tf32
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


def test_batches_and_blocks_are_sized_from_free_memory(weights):
    query, gallery, _ = generate_clustered_features(600, 2000)
    sizes = []
    for free_memory in (32 << 20, 64 << 20):
        with mock_cuda(free_memory=free_memory):
            _, block = next(tlreid_ext.rerank(query, gallery, "none").blocks())
            assert 49 * block.numel() <= free_memory / 2
            sizes.append(Embedder.load(weights).batch_size)
    assert sizes[1] == 2 * sizes[0]


def test_out_of_memory_shrinks_embedding_batches_and_names_the_training_setting(dataset, weights, tmp_path):
    expected = Embedder.load(weights, precision="fp32")(dataset.query)
    with mock_cuda(max_batch_size=5):
        np.testing.assert_allclose(Embedder.load(weights, precision="fp32")(dataset.query), expected, atol=1e-5)
        assert "lower train.batch_size" in run_failing_cli(*build_training_arguments(dataset.root, tmp_path))
    assert not list(tmp_path.rglob("*.pth*"))


def test_old_gpu_is_named_before_any_work(dataset, weights):
    arguments = "compare", *sorted(dataset.query.iterdir())[:2], "--weights", weights
    with mock_cuda(capability=(6, 1)):
        warning, device, *_ = run_cli(*arguments).splitlines()
        assert "compute capability 6.1" in warning
        assert device.startswith("Device: cpu")
        assert "pytorch.org" in run_failing_cli(*arguments, "--device", "cuda")
        with pytest.raises(UserError, match="compute capability"):
            Embedder.load(weights, device="cuda")


def test_old_driver_is_named_before_any_work(dataset, weights, monkeypatch):
    def warn_of_old_driver():
        warnings.warn("The NVIDIA driver on your system is too old", stacklevel=1)
        return False

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(torch.cuda, "is_available", warn_of_old_driver)
    with warnings.catch_warnings(action="ignore"):
        output = run_cli("compare", *sorted(dataset.query.iterdir())[:2], "--weights", weights)
    assert "too old); update the NVIDIA driver" in output.splitlines()[0]
