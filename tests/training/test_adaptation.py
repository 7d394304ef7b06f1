"""`cluster` and `adapt`, with a tiny network on synthetic crops."""

import csv
import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from rank_support import run_on_ranks
from support import assert_same_weights, build_training_arguments, run_cli, run_failing_cli
from torch import nn

from tlreid_ext import Embedder, evaluate, register_model, rerank
from tlreid_ext.data.reader import read_images
from tlreid_ext.data.records import Record
from tlreid_ext.demo.synthetic_dataset import generate_dataset
from tlreid_ext.embedding.trained_model import TrainedModel, build_network
from tlreid_ext.model.preprocessing import Preprocessing
from tlreid_ext.ranking.calibration import Calibration
from tlreid_ext.torchreid_adapter.models import get_model_factory
from tlreid_ext.training.adaptation import run, trainer
from tlreid_ext.training.adaptation.proxies import Proxies, ProxyLoss
from tlreid_ext.training.adaptation.selection import select_images
from tlreid_ext.utils.serialization import read_checkpoint

CALIBRATED_FIXTURE = Path(__file__).parents[1] / "fixtures" / "v1" / "run" / "model.pth"
MODEL_NAME = "color_network"


class ColorNetwork(nn.Module):
    def __init__(self, num_classes, **options):
        super().__init__()
        layers = nn.AvgPool2d(8), nn.Conv2d(3, 32, 1), nn.ReLU(), nn.AdaptiveAvgPool2d((4, 2)), nn.Flatten()
        self.features = nn.Sequential(*layers, nn.Linear(256, 64), nn.BatchNorm1d(64))
        self.classifier = nn.Linear(64, num_classes)

    def forward(self, images):
        features = self.features(images)
        return (self.classifier(features), features) if self.training else features


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A directory with Market-style splits, a list of the training crops with tracks, and untrained weights."""
    directory = tmp_path_factory.mktemp("site")
    generate_dataset(directory, directory / "masks", train=24, test=16, cameras=2, images_per_camera=4)
    records = read_images(directory / "bounding_box_train").records
    lines = [f"{record.path},{record.camera},{int(record.identity) * 7 % 29}" for record in records]
    (directory / "tracks.csv").write_text("\n".join(["path,camera,track", *lines]))
    with mock.patch.dict(get_model_factory()), torch.random.fork_rng():
        register_model(MODEL_NAME, ColorNetwork, input_size=(64, 32))
        torch.manual_seed(0)
        model = TrainedModel(build_network(MODEL_NAME, 2), MODEL_NAME, Preprocessing((64, 32)), flip=False)
        model.calibration = Calibration(**read_checkpoint(CALIBRATED_FIXTURE)["tlreid"]["calibration"])
        model.save(directory / "source.pth")
        yield directory


def build_arguments(site, output_directory, *options):
    return "adapt", site / "tracks.csv", "--weights", site / "source.pth", "--out", output_directory, *options


def compute_test_map(site, weights):
    query, gallery = (read_images(site / name).records for name in ("query", "bounding_box_test"))
    features = (Embedder.load(weights)([record.path for record in records]) for records in (query, gallery))
    labels = ([getattr(r, name) for r in records] for name in ("identity", "camera") for records in (query, gallery))
    return evaluate(rerank(*features, "none"), *labels).mAP


@pytest.fixture(scope="module")
def adapted(site, tmp_path_factory):
    directory = tmp_path_factory.mktemp("adapted")
    return directory, run_cli(*build_arguments(site, directory, "--steps", 90))


def test_adapting_improves_unseen_people_and_drops_the_calibration(site, adapted):
    directory, output = adapted
    assert compute_test_map(site, directory / "model.pth") > compute_test_map(site, site / "source.pth") + 0.1
    assert [output.count(text) for text in ("clusters, ", "unassigned images")] == [4, 3]
    assert TrainedModel.load(directory / "model.pth").calibration is None
    assert "is complete" in run_cli(*build_arguments(site, directory, "--steps", 90))
    assert "another --seed" in run_failing_cli(*build_arguments(site, directory, "--steps", 90, "--seed", 2))


def test_interrupted_run_resumes_to_the_same_weights(site, adapted, tmp_path, monkeypatch):
    train_round = trainer.AdaptationTrainer.train_round

    def interrupt_second_round(self, proxies, features, step_count, seed, get_progress):
        result = train_round(self, proxies, features, step_count, seed, get_progress)
        if seed[1] == 1:
            raise OSError("killed")
        return result

    with monkeypatch.context() as patch:
        patch.setattr(trainer.AdaptationTrainer, "train_round", interrupt_second_round)
        run_failing_cli(*build_arguments(site, tmp_path, "--steps", 90))
    assert not (tmp_path / "model.pth").exists()
    assert "Resuming after round 1" in run_cli(*build_arguments(site, tmp_path, "--steps", 90))
    assert_same_weights(tmp_path / "model.pth", adapted[0] / "model.pth")


def test_time_budget_shortens_the_schedule(site, tmp_path, monkeypatch):
    clock = iter(range(10**6))
    monkeypatch.setattr(run, "time", mock.Mock(monotonic=lambda: next(clock)))
    run_cli(*build_arguments(site, tmp_path, "--steps", 5000, "--max-minutes", 0.25))
    assert 10 < json.loads((tmp_path / "adaptation.json").read_text())["rounds"][-1]["step"] < 75


@pytest.mark.parametrize("rate", [0, 1e30])
def test_failed_training_hands_over_the_original_weights(rate, site, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "_LEARNING_RATE", rate)
    monkeypatch.setattr(torch.nn.BatchNorm1d, "train", lambda self, mode=True: setattr(self, "training", False))
    assert "has the original weights" in run_cli(*build_arguments(site, tmp_path, "--steps", 4))
    assert_same_weights(tmp_path / "model.pth", site / "source.pth")


def test_too_little_data_is_an_error(site, tmp_path):
    arguments = list(build_arguments(site, tmp_path / "run"))
    lines = (site / "tracks.csv").read_text().splitlines()
    arguments[1] = tmp_path / "few.csv"
    for rows, message in (
        (lines[1:40], "at least 64 images"),
        ([line.rpartition(",")[0] + ",1" for line in lines[1:]], "at least 8 people"),
    ):
        arguments[1].write_text("\n".join([lines[0], *rows]))
        assert message in run_failing_cli(*arguments)
    assert not (tmp_path / "run" / "model.pth").exists()


def test_foreign_model_in_the_output_directory_is_kept(site, tmp_path):
    (tmp_path / "model.pth").write_bytes(b"mine")
    assert "would be overwritten" in run_failing_cli(*build_arguments(site, tmp_path))
    assert (tmp_path / "model.pth").read_bytes() == b"mine"


@pytest.mark.gpu
def test_adapt_runs_on_a_gpu(site, tmp_path):
    assert "Device: cuda" in run_cli(*build_arguments(site, tmp_path, "--steps", 2))


def run_with_color_network(*arguments):
    register_model(MODEL_NAME, ColorNetwork, input_size=(64, 32))
    return run_cli(*arguments)


def test_two_ranks_adapt_one_model(site, tmp_path):
    arguments = build_arguments(site, tmp_path, "--steps", 60, "--max-minutes", 9)
    assert ["round 2:" in output for output, _ in run_on_ranks(run_with_color_network, *arguments)] == [True, False]
    assert compute_test_map(site, tmp_path / "model.pth") > compute_test_map(site, site / "source.pth") + 0.05


def test_cluster_list_trains_and_its_corrections_are_never_overwritten(site, adapted, tmp_path):
    path, weights = tmp_path / "lists" / "people.csv", adapted[0] / "model.pth"
    arguments = "cluster", site / "tracks.csv", "--weights", weights, "--out", path, "--html", tmp_path / "page.html"
    run_cli(*arguments)
    run_cli(*arguments)
    rows = list(csv.DictReader(path.read_text().splitlines()))
    assert len(rows) == 192
    assert len({(row["camera"], row["track"], row["identity"]) for row in rows}) == 48
    assert "p01" in (tmp_path / "page.html").read_text("utf-8")
    path.write_text(corrected := path.read_text().replace(",p02,", ",Ana,"))
    assert "without corrections" in run_failing_cli(*arguments)
    assert path.read_text() == corrected
    pairs = "model", MODEL_NAME, "train.max_epoch", 1, "test.after_training", False
    assert "Saved" in run_cli(*build_training_arguments(path, tmp_path / "run", *pairs))


def test_proxy_loss_equals_a_loop():
    features = torch.nn.functional.normalize(torch.randn(12, 5, generator=torch.Generator().manual_seed(0)))
    proxies = Proxies.from_clusters(np.arange(12), np.arange(12) // 4 * 3, np.arange(12) % 2)
    loss, labels = ProxyLoss(proxies, features), torch.from_numpy(proxies.labels)
    memory = loss.memory
    rows = (features @ memory.T / 0.06).log_softmax(1)
    expected = -torch.stack([row[2 * (index // 4) :][:2].mean() for index, row in enumerate(rows[:4])]).mean()
    torch.testing.assert_close(loss(2 * features[:4], None, labels[:4]), expected)
    assert torch.equal(loss.memory[2:], memory[2:])


def test_subset_keeps_the_same_period_of_each_camera():
    records = [Record(Path(), "", camera, str(frame // 100), frame) for camera in "ab" for frame in range(5000)]
    selected = [records[row] for row in select_images(records, 240)]
    assert {(record.camera, record.track) for record in selected} == {(c, str(t)) for c in "ab" for t in range(10)}
