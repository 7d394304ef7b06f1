"""Masks as other tools write and name them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage
from support import read_directory_contents, run_cli, run_failing_cli

from tlreid_ext import UserError
from tlreid_ext.data.images import list_images
from tlreid_ext.masks.fit import fit_segmenter
from tlreid_ext.masks.make import make_masks
from tlreid_ext.masks.segmenter import Segmenter
from tlreid_ext.masks.store import MaskStore, compute_iou, read_mask

SEGMENTER_FILE = Path(__file__).parents[1] / "fixtures" / "v1" / "segmenter.pth"
ROWS, COLUMNS = np.mgrid[:128, :64]
PERSON_MASK = ((ROWS - 64) / 58) ** 2 + ((COLUMNS - 32) / 22) ** 2 < 1
PART_INDICES = ROWS // 22
LABELS = np.uint8(PERSON_MASK * np.array([2, 13, 5, 9, 19, 18])[PART_INDICES])
SOFT_MASK = ndimage.gaussian_filter(PERSON_MASK.astype(float), 3)
NOISE = np.random.default_rng(0).random(PERSON_MASK.shape)
PALETTE = np.uint8([[0, 0, 0], [128, 0, 0], [0, 85, 0], [0, 0, 85], [85, 51, 0], [0, 128, 128], [255, 255, 0]])
PHOTOGRAPH = np.random.default_rng(0).integers(256, size=(128, 64, 3), dtype=np.uint8)
COLORS = PALETTE[PERSON_MASK * (PART_INDICES + 1)]


def make_palette_image(indices, palette):
    image = Image.fromarray(np.uint8(indices))
    image.putpalette(np.uint8(palette).tobytes())
    return image


LOSSLESS_MASKS = {
    "labels": LABELS,
    "labels-0-1-2": np.uint8(PERSON_MASK * (1 + (ROWS > 64))),
    "labels-from-1": LABELS + 1,
    "labels-with-255": np.where(LABELS == 13, 255, LABELS),
    "labels-stretched": LABELS * 13,
    "labels-per-pixel": np.uint8(PERSON_MASK * (1 + 19 * NOISE)),
    "labels-rgb": np.dstack([LABELS] * 3),
    "labels-in-red": np.dstack([LABELS, 0 * LABELS, 0 * LABELS]),
    "instances-16-bit": np.uint16(PERSON_MASK * (24000 + PART_INDICES)),
    "instances-32-bit.tif": np.int32(PERSON_MASK * (100_000 + PART_INDICES)),
    "instances-from-minus-1.tif": np.int32(PERSON_MASK * (PART_INDICES + 1) - 1),
    "binary-10-245": np.uint8(10 + 235 * PERSON_MASK),
    "soft": np.uint8(255 * SOFT_MASK),
    "soft-noisy": np.uint8(190 * PERSON_MASK + 60 * NOISE),
    "soft-12-bit": np.uint16(4095 * SOFT_MASK),
    "soft-16-bit": np.uint16(65535 * SOFT_MASK),
    "soft-float.tif": np.float32(SOFT_MASK),
    "logits.tif": np.float32(10 * SOFT_MASK - 5),
    "soft-alpha": np.dstack([COLORS, np.uint8(255 * SOFT_MASK)]),
    "colors": COLORS,
    "colors-on-white": np.where(PERSON_MASK[..., None], COLORS, 255),
    "palette": make_palette_image(PERSON_MASK * (PART_INDICES + 1), PALETTE),
    "palette-gray-background": make_palette_image(PERSON_MASK * (PART_INDICES + 1), [[120] * 3, *PALETTE[1:]]),
    "palette-black": make_palette_image(LABELS, np.zeros((20, 3))),
    "palette-white-first": make_palette_image(~PERSON_MASK, [[255] * 3, [0] * 3]),
}
LOSSY_MASKS = {
    "binary": np.uint8(255 * PERSON_MASK),
    "binary-rgb": np.dstack([np.uint8(255 * PERSON_MASK)] * 3),
    "binary-128": np.uint8(128 * PERSON_MASK),
    "soft": np.uint8(255 * SOFT_MASK),
    "labels": LABELS,
    "labels-stretched": LABELS * 13,
    "colors": COLORS,
}


def save_mask(content, path, **options):
    (content if isinstance(content, Image.Image) else Image.fromarray(content)).save(path, **options)
    return path


@pytest.mark.parametrize("name", LOSSLESS_MASKS)
def test_lossless_mask_decodes_to_foreground(name, tmp_path):
    path = save_mask(LOSSLESS_MASKS[name], tmp_path / (name if "." in name else f"{name}.png"))
    assert compute_iou(read_mask(path, (64, 128)), PERSON_MASK) > (
        0.98 if "soft" in name or "logits" in name else 0.9999
    )


@pytest.mark.parametrize("quality", [75, 95])
@pytest.mark.parametrize("name", LOSSY_MASKS)
def test_jpeg_mask_decodes_to_foreground(name, quality, tmp_path):
    path = save_mask(LOSSY_MASKS[name], tmp_path / "mask.jpg", quality=quality)
    assert compute_iou(read_mask(path, (64, 128)), PERSON_MASK) > (0.85 if "labels" in name else 0.92)


@pytest.mark.parametrize("pixels", [np.uint8(19 * SOFT_MASK), np.uint8(10 * NOISE), np.uint16(5000 * SOFT_MASK)])
def test_low_probabilities_are_not_labels(pixels, tmp_path):
    assert not read_mask(save_mask(pixels, tmp_path / "mask.png"), (64, 128)).any()


@pytest.fixture
def image_paths(dataset, tmp_path):
    return list_images(shutil.copytree(dataset.query, tmp_path / "crops"))


def write_masks(image_paths, pixels, pattern="{0.stem}.png"):
    directory = image_paths[0].parents[1] / "masks"
    directory.mkdir(exist_ok=True)
    for path in image_paths:
        save_mask(pixels, directory / pattern.format(path))
    return directory


@pytest.mark.parametrize(
    "pattern",
    ["{0.stem}_mask.png", "{0.stem}.seg.PNG", "mask-{0.stem}.png", "{0.name}.png", "{0.name}", "{0.stem}.bmp"],
)
def test_mask_naming_is_inferred(pattern, image_paths):
    directory = write_masks(image_paths, np.uint8(255 * PERSON_MASK), pattern)
    store = MaskStore.locate(directory, image_paths)
    assert store.check(image_paths) == 0
    assert store.get_mask_path(image_paths[3]) == directory / pattern.format(image_paths[3])
    store.get_mask_path(image_paths[3]).unlink()
    with pytest.raises(UserError, match=r"1 of 12 masks are missing .* the tool that made the others"):
        MaskStore.locate(directory, image_paths).check(image_paths)


@pytest.mark.parametrize(
    ("patterns", "message"),
    [
        (["{0.stem}_0.png"], "holds files such as"),
        (["{0.stem}_parts.png", "{0.stem}_edges.png"], "has both"),
    ],
)
def test_unmatched_masks_raise_error_with_cause(patterns, message, image_paths):
    directory = [write_masks(image_paths, LABELS, pattern) for pattern in patterns][-1]
    with pytest.raises(UserError, match=message):
        MaskStore.locate(directory, image_paths).check(image_paths)


def test_masks_in_image_directory_are_located_but_images_are_not_masks(image_paths):
    directory = image_paths[0].parent
    with pytest.raises(UserError, match="holds the images themselves"):
        MaskStore.locate(directory, paths := [save_mask(PHOTOGRAPH, directory / "a.png")]).check(paths)
    write_masks(image_paths, LABELS, "../crops/{0.stem}_mask.png")
    assert MaskStore.locate(directory, image_paths).check(image_paths) == 0


def test_single_query_does_not_match_mask_of_another_image(image_paths):
    query_paths = [image_paths[0].rename(image_paths[0].with_name("Ana.jpg"))]
    directory = write_masks(query_paths, LABELS, "Ana Ruiz.png")
    with pytest.raises(UserError, match="1 of 1 masks are missing"):
        MaskStore.locate(directory, query_paths).check(query_paths)
    write_masks(query_paths, LABELS, "Ana_mask.png")
    assert MaskStore.locate(directory, query_paths).get_mask_path(query_paths[0]).name == "Ana_mask.png"


def test_empty_masks_are_counted_and_mostly_empty_is_an_error(image_paths, lite_weights, tmp_path):
    directory = write_masks(image_paths, LABELS)
    arguments = "embed", tmp_path / "crops", "--weights", lite_weights, "--masks", directory, "--out", tmp_path / "f"
    write_masks(image_paths[:2], 0 * LABELS)
    assert "2 of 12 masks are empty" in run_cli(*arguments)
    assert MaskStore.locate(directory, image_paths).check(image_paths[:1]) == 1
    write_masks(image_paths[:7], 0 * LABELS)
    assert "7 of 12 masks are empty" in run_failing_cli(*arguments)


@pytest.mark.parametrize(
    ("pixels", "message"),
    [
        (0 * LABELS, "12 of 12 masks are empty"),
        (0 * LABELS + 255, "only 0 of 12"),
        (~PERSON_MASK, "inverted"),
        (PHOTOGRAPH, "photograph"),
    ],
)
def test_fitting_rejects_degenerate_masks(pixels, message, image_paths, tmp_path):
    directory = write_masks(image_paths, pixels)
    assert message in run_failing_cli(
        "fit-segmenter", tmp_path / "crops", directory, "--out", tmp_path / "s", "--steps", 1
    )
    assert not (tmp_path / "s").exists()


def test_fitting_and_masking_preserve_global_state(image_paths, tmp_path):
    directory, random_state = write_masks(image_paths, LABELS), torch.get_rng_state()
    torch.set_default_dtype(torch.float64)
    try:
        fit_segmenter(tmp_path / "crops", directory, tmp_path / "s.pth", steps=1)
        assert make_masks(tmp_path / "crops", tmp_path / "predicted", Segmenter(tmp_path / "s.pth")).created_count == 12
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_listed_images_outside_the_directory_get_masks_inside_the_output(image_paths, tmp_path):
    (tmp_path / "lists").mkdir()
    paths = [tmp_path / "lists" / ".." / "crops" / path.name for path in image_paths[:2]]
    make_masks(tmp_path / "lists", tmp_path / "out", Segmenter(SEGMENTER_FILE), paths=paths)
    assert [path.parent for path in tmp_path.rglob("*.png")] == [tmp_path / "out" / "crops"] * 2
    assert MaskStore.locate(tmp_path / "out", paths).get_mask_path(paths[0]).is_file()


@pytest.mark.parametrize("case", ["text", "photograph", "link", "images", "subdirectory", "against"])
def test_overwrite_replaces_only_masks(case, image_paths, tmp_path):
    output_directory = tmp_path / ("crops/more" if case == "subdirectory" else "masks")
    output_directory.mkdir()
    destination, options = output_directory / f"{image_paths[0].stem}.png", []
    if case == "text":
        destination.write_text("notes")
    elif case == "photograph":
        save_mask(PHOTOGRAPH, destination)
    elif case == "link":
        destination.symlink_to(save_mask(LABELS, tmp_path / "crops" / "input.png"))
    elif case == "against":
        options = ["--against", write_masks(image_paths, LABELS)]
    else:
        save_mask(PHOTOGRAPH, output_directory / ("other.jpg" if case == "images" else "other.png"))
    initial_contents = read_directory_contents(tmp_path)
    arguments = (
        "make-masks",
        tmp_path / "crops",
        "--out",
        output_directory,
        "--segmenter",
        SEGMENTER_FILE,
        "--overwrite",
    )
    assert "choose another" in run_failing_cli(*arguments, *options)
    assert read_directory_contents(tmp_path) == initial_contents
