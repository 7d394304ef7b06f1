import hashlib
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from rank_support import run_on_ranks
from support import read_directory_contents, run_cli, run_failing_cli

from tlreid_ext import UserError
from tlreid_ext.cli import main
from tlreid_ext.data.images import list_images, read_image
from tlreid_ext.masks import deeplab
from tlreid_ext.masks.store import MaskMetadata, MaskStore, read_mask, read_mask_metadata, remove_background

MASK = np.zeros((8, 4), bool)
MASK[2:6, 1:3] = True
# Runs each command with a module that fails on import. A failed import is not cached, so one interpreter serves all.
BROKEN_IMPORT_SCRIPT = """
import json, pathlib, sys
from tlreid_ext.cli import main

for index, (module_name, source, arguments) in enumerate(json.loads(sys.argv[1])):
    (directory := pathlib.Path(f"modules-{index}").absolute()).mkdir()
    (directory / f"{module_name}.py").write_text(source)
    sys.path.insert(0, str(directory))
    assert main(arguments) == 1
    sys.path.remove(str(directory))
"""


@pytest.fixture
def image_directory(dataset, tmp_path):
    return shutil.copytree(dataset.query, tmp_path / "crops")


def make_cli_arguments(image_directory, segmenter_file, *options):
    return (
        "make-masks",
        image_directory,
        "--out",
        image_directory.parent / "masks",
        "--segmenter",
        segmenter_file,
        *options,
    )


def test_fitted_segmenter_generalizes_to_unseen_identities(image_directory, dataset, segmenter_file):
    output = run_cli(*make_cli_arguments(image_directory, segmenter_file, "--against", dataset.masks / "query"))
    assert float(output.split()[-1]) > 0.7
    manifest = json.loads((image_directory.parent / "masks" / "tlreid-masks.json").read_text())
    assert manifest["segmenter"]["sha256"] == hashlib.sha256(segmenter_file.read_bytes()).hexdigest()
    assert (manifest["masks"], manifest["empty"]) == (12, 0)
    assert Image.open(image_directory.parent / "masks" / "contact-sheet.jpg").height > 3 * 128


def test_masks_keep_size_skip_unreadable_and_update_incrementally(image_directory, segmenter_file):
    first_path, second_path = list_images(image_directory)[:2]
    read_image(first_path).resize((91, 203)).save(image_directory / "tall.jpg.jpg")
    (image_directory / "empty.jpg").touch()
    assert "empty.jpg" in run_cli(*make_cli_arguments(image_directory, segmenter_file))
    assert Image.open(image_directory.parent / "masks" / "tall.jpg.png").size == (91, 203)
    shutil.copy(first_path, second_path)
    store = MaskStore(image_directory.parent / "masks", image_directory)
    with pytest.raises(UserError, match=r"1 image\(s\) changed"):
        store.check([first_path, second_path])
    store.get_mask_path(first_path).unlink()
    with pytest.raises(UserError, match="1 of 2 masks are missing"):
        store.check([first_path, second_path])
    assert "2 made now" in run_cli(*make_cli_arguments(image_directory, segmenter_file))
    store.check([first_path, second_path])


def test_foreign_masks_are_kept_and_validated_by_mtime(image_directory, dataset, segmenter_file):
    mask_directory = shutil.copytree(dataset.masks / "query", image_directory.parent / "masks")
    initial_contents, paths = read_directory_contents(mask_directory), list_images(image_directory)
    assert "--overwrite" in run_failing_cli(*make_cli_arguments(image_directory, segmenter_file))
    assert read_directory_contents(mask_directory) == initial_contents
    MaskStore(mask_directory, image_directory).check(paths)
    os.utime(paths[0], (2**31, 2**31))
    with pytest.raises(UserError, match=r"1 mask\(s\) .* older"):
        MaskStore(mask_directory, image_directory).check(paths)


def test_masks_inside_image_directory_are_not_listed_as_images(image_directory, segmenter_file):
    run_cli("make-masks", image_directory, "--out", image_directory / "masks", "--segmenter", segmenter_file)
    assert len(list_images(image_directory)) == 12
    assert "would overwrite an input" in run_failing_cli(
        "make-masks", image_directory, "--out", image_directory, "--segmenter", segmenter_file
    )


def test_images_that_would_share_a_mask_are_rejected(image_directory, segmenter_file):
    first_path = list_images(image_directory)[0]
    shutil.copy(first_path, first_path.with_suffix(".png"))
    assert "would share a mask" in run_failing_cli(*make_cli_arguments(image_directory, segmenter_file))


def test_two_ranks_match_one_process(image_directory, segmenter_file, tmp_path):
    run_cli("make-masks", image_directory, "--out", tmp_path / "single-process", "--segmenter", segmenter_file)
    arguments = list(
        map(str, make_cli_arguments(image_directory, segmenter_file, "--against", tmp_path / "single-process"))
    )
    (exit_code, output), other_rank_result = run_on_ranks(main, arguments)
    assert (exit_code, other_rank_result) == (0, (0, ""))
    assert "12 made now" in output
    assert float(output.split()[-1]) > 0.995


@pytest.mark.parametrize(
    "pixels",
    [
        MASK,
        MASK.astype(np.uint8),
        MASK * np.uint8(255),
        MASK * np.uint16(65535),
        np.uint8(MASK * 170 + np.arange(4) * 20),
        np.dstack([MASK * np.uint8(255)] * 3),
        np.dstack([MASK * np.uint8(128), *[MASK * np.uint8(0)] * 2]),
        np.dstack([*[np.full(MASK.shape, 90, np.uint8)] * 3, MASK * np.uint8(255)]),
        np.dstack([*[MASK * np.uint8(255)] * 3, np.full(MASK.shape, 255, np.uint8)]),
        np.kron(MASK, np.ones((2, 2), np.uint8)),
    ],
)
def test_mask_encodings_decode_to_the_same_foreground(pixels, tmp_path):
    Image.fromarray(pixels).save(tmp_path / "mask.png")
    np.testing.assert_array_equal(read_mask(tmp_path / "mask.png", (4, 8)), MASK)
    with pytest.raises(UserError, match="but its image is"):
        read_mask(tmp_path / "mask.png", (8, 8))


@pytest.mark.parametrize("shape", [(1, 1), (128, 64), (203, 91)])
def test_written_mask_is_an_8_bit_png_with_metadata(shape, tmp_path):
    mask, metadata = np.random.default_rng(0).random(shape) > 0.5, MaskMetadata("segmenter", "image", 0.5)
    MaskStore(tmp_path / "masks", tmp_path).write(tmp_path / "a.jpg", mask, metadata)
    Image.open(path := tmp_path / "masks" / "a.png").verify()
    np.testing.assert_array_equal(Image.open(path), mask * np.uint8(255), strict=True)
    assert read_mask_metadata(path) == metadata


def test_remove_background_zeroes_pixels_unless_mask_is_empty():
    image = Image.new("RGB", (4, 8), (9, 9, 9))
    np.testing.assert_array_equal(np.asarray(remove_background(image, MASK))[..., 0], 9 * MASK)
    assert remove_background(image, np.eye(8, 4, 2, dtype=bool)) is image


@pytest.mark.filterwarnings("ignore:When align_corners=True")
@pytest.mark.parametrize(
    "head_settings", [{}, {"align_corners": True}, {"num_classes": 1, "out_channels": 1, "threshold": 0.3}]
)
def test_local_config_and_checkpoint_match_mmsegmentation(head_settings, image_directory, segmenter_file, tmp_path):
    from mmengine import Config, MessageHub

    settings = deeplab.COMPACT | {"decode_head": deeplab.COMPACT["decode_head"] | head_settings}
    Config({"model": settings}).dump(tmp_path / "config.py")
    message_hub = MessageHub("test")
    message_hub.update_scalar("loss", 1.0)
    state = torch.load(segmenter_file, weights_only=True)["state_dict"]
    if "out_channels" in head_settings:
        state |= {key: value.diff(dim=0) for key, value in state.items() if "conv_seg" in key}
    torch.save({"state_dict": state, "message_hub": message_hub.state_dict()}, tmp_path / "local.pth")
    assert "--config" in run_failing_cli(*make_cli_arguments(image_directory, tmp_path / "local.pth"))
    run_cli(
        *make_cli_arguments(
            image_directory,
            tmp_path / "local.pth",
            "--config",
            tmp_path / "config.py",
            "--height",
            128,
            "--precision",
            "fp32",
        )
    )

    path, stock_model = list_images(image_directory)[0], deeplab.DeepLab(settings).segmentor.eval()
    stock_model.load_state_dict(state)
    bgr_pixels = torch.from_numpy(np.array(read_image(path))).permute(2, 0, 1).flip(0)
    expected = stock_model.test_step({"inputs": [bgr_pixels]})[0].pred_sem_seg.data[0].numpy() == 1
    assert (MaskStore(tmp_path / "masks", image_directory).read(path, (64, 128)) == expected).mean() > 0.999

    state.popitem()
    state.popitem()
    torch.save({"state_dict": state}, tmp_path / "local.pth")
    assert "does not fit" in run_failing_cli(
        *make_cli_arguments(image_directory, tmp_path / "local.pth", "--config", tmp_path / "config.py")
    )


def test_broken_dependency_errors_name_the_install_command(image_directory, tmp_path):
    masks_arguments = make_cli_arguments(image_directory, tmp_path / "segmenter.pth")
    libgl_failure = "raise ImportError('libGL.so.1: cannot open shared object file')"
    cases = [  # cv2 is first, because a successful import of it is cached
        ("cv2", libgl_failure, masks_arguments),
        ("cv2", libgl_failure, ("train", "--root", image_directory)),
        ("mmseg", "raise ImportError('No module named mmcv._ext')", masks_arguments),
        ("mmseg", "assert False, 'MMCV==2.2.0 is incompatible'", masks_arguments),
    ]
    command = [sys.executable, "-c", BROKEN_IMPORT_SCRIPT, json.dumps(cases, default=str)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    hints = [line.rpartition("run: ")[2] for line in result.stderr.splitlines()]
    opencv_hint = "pip install --force-reinstall --no-deps opencv-python-headless"
    assert hints == [opencv_hint] * 2 + ["pip install '.[masks]'"] * 2
