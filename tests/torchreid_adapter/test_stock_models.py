"""The models of torchreid's factory. Set TLREID_ALL_MODELS=1 to test and export all, instead of one of each family."""

import os
import shutil

import numpy as np
import pytest
import torch
import torchvision
from support import STOCK_MODEL, build_training_arguments, load_state_dict, run_cli, run_failing_cli

import tlreid_ext
from tlreid_ext import Embedder, UserError
from tlreid_ext.embedding.lazy_network import recognize_architecture
from tlreid_ext.embedding.trained_model import TrainedModel, build_network
from tlreid_ext.model.preprocessing import Preprocessing
from tlreid_ext.torchreid_adapter.imports import torchreid
from tlreid_ext.torchreid_adapter.models import get_input_size, get_model_factory
from tlreid_ext.torchreid_adapter.signatures import SIGNATURES, compute_signature
from tlreid_ext.training.criterion import compute_losses
from tlreid_ext.training.step import TrainingStep

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torchreid", "ignore:Default grid_sample")  # in HA-CNN
TEST_ALL = bool(os.environ.get("TLREID_ALL_MODELS"))
FACTORIES = {
    name: factory for name, factory in get_model_factory().items() if factory.__module__.startswith("torchreid")
}
FAMILIES = {factory.__module__: name for name, factory in reversed(FACTORIES.items())}


@pytest.fixture
def crops(dataset, tmp_path):
    (directory := tmp_path / "crops").mkdir()
    for path in sorted(dataset.query.iterdir())[:2]:
        shutil.copy(path, directory)
    return directory


@pytest.mark.parametrize("name", sorted(FACTORIES if TEST_ALL else FAMILIES.values()))
def test_model_trains_and_embeds_at_its_own_size(name, crops, tmp_path):
    torch.manual_seed(0)
    network, size = build_network(name, 2, "circle_instance"), get_input_size(name)
    optimizer, device = torch.optim.SGD(network.parameters(), lr=0), torch.device("cpu")
    step = TrainingStep(network, tlreid_ext.TwoFoldLoss(), optimizer, 2, device, torch.float32)
    assert step(torch.randn(2, 3, *size), torch.tensor([0, 1]))["loss"].isfinite()
    assert next(network.parameters()).grad is not None

    assert compute_signature(network.state_dict()) == SIGNATURES[name]
    torch.save(network.state_dict(), path := tmp_path / "model.pth")
    model = "--weights", path, "--model", name
    output = run_cli("embed", crops, *model, "--precision", "fp32", "--no-cache", "--out", tmp_path / "features.npz")
    assert "input: {} x {}".format(*size) in output
    transform = torchreid.data.transforms.build_transforms(*size)[1]
    images = torch.stack([transform(torchreid.utils.read_image(path)) for path in sorted(crops.iterdir())])
    with torch.no_grad(), np.load(tmp_path / "features.npz") as arrays:
        assert torch.cosine_similarity(network.eval()(images), torch.from_numpy(arrays["features"])).min() > 0.9999
    if TEST_ALL:
        assert "within" in run_cli("export", *model, "--out", tmp_path / "model.onnx")
    path.unlink()


def test_signature_table_lists_every_model():
    assert SIGNATURES.keys() == FACTORIES.keys()


def test_architecture_is_recognized_where_only_one_fits(stock_weights, lite_weights):
    assert Embedder.load(stock_weights).model.name == STOCK_MODEL
    assert recognize_architecture(load_state_dict(lite_weights), "bare.pth") == "tl_transnet_lite"
    with torch.device("meta"):
        state = build_network("pcb_p4", 2).state_dict()
    with pytest.raises(UserError, match="fit each of pcb_p6, pcb_p4; add --model NAME"):
        recognize_architecture(state, "pcb.pth")
    with pytest.raises(UserError, match="fit no known model"):
        recognize_architecture({"weight": torch.zeros(1)}, "other.pth")


def test_fingerprint_does_not_depend_on_building_the_network(weights, tmp_path):
    state = {key: value.half() for key, value in load_state_dict(weights).items() if "num_batches" not in key}
    torch.save(state, tmp_path / "old.pth")
    model = Embedder.load(tmp_path / "old.pth").model
    assert model.fingerprint == TrainedModel(model.network, STOCK_MODEL, Preprocessing(), False).fingerprint


@pytest.mark.gpu
def test_hacnn_trains_both_classifiers_with_softmax():
    network, device, head_count = build_network("hacnn", 2).cuda(), torch.device("cuda"), []

    def compute_loss(logits, features, labels):
        head_count.append(features)
        return compute_losses(tlreid_ext.TwoFoldLoss(name="instance"), logits, features, labels)

    step = TrainingStep(network, compute_loss, torch.optim.SGD(network.parameters()), 2, device, torch.float32)
    step(torch.randn(2, 3, 160, 64).cuda(), torch.tensor([0, 1]).cuda())
    assert head_count == [None, None]


def test_hacnn_equals_torchreids():
    actual, expected = build_network("hacnn", 2).eval(), get_model_factory()["hacnn"](2, use_gpu=False).eval()
    for module in actual.modules():
        if isinstance(module, torch.nn.Linear):
            torch.nn.init.normal_(module.weight, std=0.1)
    expected.load_state_dict(actual.state_dict())
    images = torch.randn(2, 3, 160, 64)
    torch.testing.assert_close(actual(images), expected(images))


def test_input_size_option_describes_a_foreign_checkpoint(stock_weights, weights, crops, tmp_path):
    embed = "embed", crops, "--out", tmp_path / "features.npz", "--precision", "fp32", "--weights"
    assert "input: 64 x 32" in run_cli(*embed, stock_weights, "--model", STOCK_MODEL, "--input-size", "64x32")
    with np.load(tmp_path / "features.npz") as arrays:
        np.testing.assert_allclose(arrays["features"], Embedder.load(weights, precision="fp32")(crops), atol=1e-6)
    assert "trained at 64x32" in run_failing_cli(*embed, weights, "--input-size", "384x128")


def test_unsupported_input_size_raises_error(dataset, tmp_path):
    error = run_failing_cli(*build_training_arguments(dataset.root, tmp_path, "model", "hacnn"))
    assert "hacnn cannot take an input of 64 x 32" in error
    assert "160 x 64" in error


@pytest.mark.parametrize("recipe", [(), ("--config-file", "tl_transnet_lite")])
def test_stock_checkpoint_is_fine_tuned_in_one_command(recipe, stock_weights, dataset, tmp_path):
    model = "--weights", stock_weights, "--model", STOCK_MODEL, "--input-size", "64x32"
    pairs = "train.max_epoch", 1, "train.batch_size", 16, "data.save_dir", tmp_path
    assert "the classifier is new" in run_cli("train", *recipe, *model, "--root", dataset.train, *pairs)
    assert Embedder.load(tmp_path / "model.pth").model.name == STOCK_MODEL


def test_model_name_equal_to_the_default_is_used(stock_weights, dataset):
    assert "fit this ResNet" in run_failing_cli(
        "test", "--weights", stock_weights, "--root", dataset.root, "model", "resnet50"
    )


def test_imagenet_weights_load_into_a_model_with_extra_layers(dataset, tmp_path, monkeypatch):
    def create_resnet18_fc512(num_classes, loss, **options):
        resnet = torchreid.models.resnet
        return resnet.ResNet(num_classes, loss, resnet.BasicBlock, [2, 2, 2, 2], fc_dims=[512])

    monkeypatch.setitem(get_model_factory(), "resnet18_fc512", create_resnet18_fc512)
    torch.save(torchvision.models.resnet18().state_dict(), path := tmp_path / "imagenet.pth")
    pairs = "model.backbone_weights", path, "train.max_epoch", 1, "train.fixbase_epoch", 1, "test.after_training", False
    run_cli(*build_training_arguments(dataset.root, tmp_path / "run", "model", "resnet18_fc512", *pairs))
    assert torch.equal(
        load_state_dict(tmp_path / "run" / "model.pth")["conv1.weight"], torch.load(path)["conv1.weight"]
    )
    assert "does not fit" in run_failing_cli(
        *build_training_arguments(dataset.root, tmp_path / "other", "model", "resnet34", *pairs)
    )


PLUGIN = """
import tlreid_ext
from torch import nn

class Stripes(nn.Module):
    def __init__(self, identity_count):
        super().__init__()
        self.body = nn.Sequential(nn.AdaptiveAvgPool2d((4, 1)), nn.Flatten(), nn.Linear(12, 8))
        self.classifier = nn.Linear(8, identity_count)

    def forward(self, images):
        features = self.body(images)
        return (self.classifier(features), features) if self.training else features

tlreid_ext.register_model("stripes", Stripes, input_size=(96, 48))
"""


def test_registered_model_is_usable_by_name(dataset, tmp_path):
    (plugin := tmp_path / "stripes_plugin.py").write_text(PLUGIN)
    pairs = "train.max_epoch", 1, "data.save_dir", tmp_path / "run"
    assert "input: 96 x 48" in run_cli(
        "train", "--plugin", plugin, "--model", "stripes", "--root", dataset.root, *pairs
    )
    assert Embedder.load(tmp_path / "run" / "model.pth").model.preprocessing == Preprocessing((96, 48))
    assert torchreid.models.build_model("stripes", 3).classifier.out_features == 3
    with pytest.raises(UserError, match="built in"):
        tlreid_ext.register_model(STOCK_MODEL, torch.nn.Linear)
    assert "cannot import --plugin absent" in run_failing_cli("train", "--plugin", "absent")
