"""Fine-tuning a checkpoint as the same architecture at another input size."""

import pytest
import torch
from support import run_cli, run_failing_cli

from tlreid_ext.embedding.trained_model import TrainedModel
from tlreid_ext.model.checkpoint import read_model_metadata
from tlreid_ext.model.network import TLTransNet
from tlreid_ext.model.resizing import copy_resized_weights, is_resized_architecture, resample_position_biases
from tlreid_ext.utils.serialization import read_checkpoint


def list_offsets(height, width):
    """Return the (y, x) offset of each row of timm's table for a window, shape (rows, 2)."""
    return torch.cartesian_prod(torch.arange(1.0 - height, height), torch.arange(1.0 - width, width))


@pytest.mark.parametrize(
    ("window", "new_window", "scales"),
    [((8, 4), (8, 4), (1, 1)), ((8, 4), (6, 6), (1.5, 2)), ((6, 3), (4, 2), (0.5, 0.75)), ((2, 1), (3, 2), (1.5, 2))],
)
def test_offset_gets_the_bias_of_the_same_part_of_the_image(window, new_window, scales):
    """Each of two heads has one coordinate of the offset as its bias, which interpolation reproduces exactly."""
    limits = torch.tensor(window) - 1.0
    expected = (list_offsets(*new_window) / torch.tensor(scales)).clamp(-limits, limits)
    torch.testing.assert_close(resample_position_biases(list_offsets(*window), window, new_window, scales), expected)


def test_windows_at_256_by_128_cover_the_same_parts_as_at_192_by_96():
    names = "tl_transnet_lite_tall_fg", "tl_transnet_tiny_fg"
    assert is_resized_architecture(*names)
    source, target = (TLTransNet(name, 4, pretrained=False).eval() for name in names)
    copy_resized_weights(source, target)
    for stage, window, new_window in [(2, (6, 6), (8, 8)), (3, (6, 3), (8, 4))]:
        key = f"backbone.layers.{stage}.blocks.1.attn.relative_position_bias_table"
        expected = resample_position_biases(source.state_dict()[key], window, new_window, (4 / 3, 4 / 3))
        torch.testing.assert_close(target.state_dict()[key], expected)
    assert target.featuremaps(torch.zeros(1, 3, 256, 128)).shape == (1, 768, 8, 4)


def build_arguments(dataset, weights, output_directory, model_name):
    pairs = "train.max_epoch", 1, "train.batch_size", 16, "train.lr", 1e-12, "train.frozen_stages", 4
    pairs += "test.after_training", False, "data.save_dir", output_directory
    return "train", "--root", dataset.root, "--weights", weights, "--model", model_name, *pairs


def test_checkpoint_continues_at_another_input_size(dataset, lite_weights, tmp_path):
    assert "192 x 96" in run_cli(*build_arguments(dataset, lite_weights, tmp_path, "tl_transnet_lite_tall"))
    source, result = TrainedModel.load(lite_weights), TrainedModel.load(tmp_path / "model.pth")
    assert (result.name, result.preprocessing.size) == ("tl_transnet_lite_tall", (192, 96))
    expected, actual = source.network.state_dict(), result.network.state_dict()
    for key in ("neck.0.weight", "backbone.layers.2.blocks.1.attn.qkv.weight"):
        torch.testing.assert_close(actual[key], expected[key])
    key = "backbone.layers.2.blocks.1.attn.relative_position_bias_table"
    torch.testing.assert_close(actual[key], resample_position_biases(expected[key], (8, 4), (6, 6), (1.5, 1.5)))


def test_resized_model_keeps_the_record_of_its_earlier_training_images(dataset, lite_weights, tmp_path):
    checkpoint = torch.load(lite_weights, weights_only=True)
    checkpoint["tlreid"]["training"] = {"image_digests": torch.tensor([7]), "split": {}}
    torch.save(checkpoint, tmp_path / "recorded.pth")
    run_cli(*build_arguments(dataset, tmp_path / "recorded.pth", tmp_path / "run", "tl_transnet_lite_tall"))
    path = tmp_path / "run" / "model.pth"
    assert 7 in read_model_metadata(read_checkpoint(path), path).training_record.image_digests


def test_other_architectures_and_evaluation_are_not_resized(dataset, lite_weights, tmp_path):
    for name, pairs in {"tl_transnet_lite_fg": (), "tl_transnet_lite_tall": ("test.evaluate", True)}.items():
        error = run_failing_cli(*build_arguments(dataset, lite_weights, tmp_path, name), *pairs)
        assert "holds a tl_transnet_lite," in error
