import pytest
import torch
from support import build_training_arguments, run_cli

from tlreid_ext import Embedder
from tlreid_ext.model import backbone
from tlreid_ext.model.pooling import ForegroundPooling
from tlreid_ext.training.augmentation import TRANSFORMS


@pytest.mark.parametrize("last_size", [(4, 2), (2, 1)])
def test_pooling_ignores_what_the_head_calls_background(last_size):
    pooling, third_stage, last_stage = ForegroundPooling(2), torch.zeros(1, 4, 2, 2), torch.ones(1, *last_size, 3)
    third_stage[:, :2, :, 0] = third_stage[:, 2:, :, 1] = 1
    last_stage[:, : last_size[0] // 2] = 5
    torch.testing.assert_close(pooling(third_stage, last_stage)[0], torch.tensor([[0.0, 0, 3, 3, 3]]))
    pooling.head.weight.data = torch.tensor([[10.0, -10.0]])
    expected = torch.tensor([[1.0, -1, 5, 5, 5]])
    torch.testing.assert_close(pooling(third_stage, last_stage)[0], expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_mask_follows_the_person_through_each_transform(name):
    """The person is pure red. Afterwards the mask must cover red pixels only, and the colors must not depend on it."""
    masks = torch.zeros(32, 1, 48, 24)
    masks[:, :, 8:40, 8:14] = 1
    images, results = torch.cat([masks, 0 * masks, 1 - masks], dim=1), []
    for batch in (images, torch.cat([images, masks], dim=1)):
        torch.manual_seed(0)
        results.append(TRANSFORMS[name](batch))
    colors, moved_masks = results[1].split([3, 1], dim=1)
    torch.testing.assert_close(colors, results[0])
    assert not torch.equal(colors, images)
    assert (colors[:, :1] > colors[:, 2:])[moved_masks > 0.6].all()
    assert moved_masks.sum() > 0.6 * masks.sum()


def test_last_stride_of_one_includes_the_patches_of_a_stride_of_two():
    merging = backbone.build_swin(backbone.Architecture("tiny", (64, 32), 2, last_stride=1), False).layers[3].downsample
    maps = torch.randn(1, 4, 2, 384)
    torch.testing.assert_close(merging(maps)[:, ::2, ::2], merging.forward(maps), atol=1e-4, rtol=0)


def test_masks_train_the_head_and_embedding_needs_none(dataset, tmp_path):
    pairs = "model", "tl_transnet_lite_fg", "train.max_epoch", 1, "train.drop_path", 0.1, "test.after_training", False
    pairs += "train.frozen_stages", 4, "data.masks", dataset.masks
    assert "foreground 0." in run_cli(*build_training_arguments(dataset.root, tmp_path, *pairs))
    embedder = Embedder.load(tmp_path / "model.pth")
    assert embedder.model.network.pooling.head.weight.any()
    assert embedder(next(dataset.query.iterdir())).shape == (1, 1024)
