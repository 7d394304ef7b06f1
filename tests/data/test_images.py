import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from tlreid_ext import UserError
from tlreid_ext.data.images import list_images, read_image, read_image_size

GRAY_LEVELS = np.kron(np.uint8([[0, 80], [160, 240], [40, 200]]), np.ones((16, 16), np.uint8))
UPRIGHT_IMAGE = Image.fromarray(GRAY_LEVELS).convert("RGB")


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("a.JPG", "RGB"),
        ("a.jpeg", "L"),
        ("a.jpg", "CMYK"),
        ("a.png", "RGBA"),
        ("a.png", "LA"),
        ("a.png", "P"),
        ("a.png", "I;16"),
        ("a.bmp", "RGB"),
        ("a.webp", "RGB"),
        ("a.tiff", "F"),
        ("a.gif", "P"),
    ],
)
def test_common_formats_decode_to_the_same_rgb(name, mode, tmp_path):
    images_by_mode = {
        "I;16": Image.fromarray(GRAY_LEVELS.astype(np.uint16) * 257),
        "F": Image.fromarray(GRAY_LEVELS / np.float32(255)),
        "P": UPRIGHT_IMAGE.quantize(),
    }
    (images_by_mode.get(mode) or UPRIGHT_IMAGE.convert(mode)).save(tmp_path / name)
    assert list_images(tmp_path) == [tmp_path / name]
    assert np.abs(np.asarray(read_image(tmp_path / name), int) - np.asarray(UPRIGHT_IMAGE)).mean() < 2


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff"])
def test_exif_rotation_is_applied(suffix, tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    UPRIGHT_IMAGE.rotate(90, expand=True).save(path := tmp_path / f"a.{suffix}", exif=exif)
    assert np.abs(np.asarray(read_image(path), int) - np.asarray(UPRIGHT_IMAGE)).mean() < 2
    assert read_image_size(path) == GRAY_LEVELS.shape


def test_transparency_is_composited_over_white(tmp_path):
    Image.new("RGBA", (2, 2), (9, 9, 9, 0)).save(tmp_path / "a.png")
    assert read_image(tmp_path / "a.png").getpixel((0, 0)) == (255, 255, 255)


def test_scan_skips_system_files_and_symlink_cycles(tmp_path):
    (tmp_path / "__MACOSX").mkdir()
    (tmp_path / "loop").symlink_to(tmp_path)
    for name in ("Thumbs.db", ".DS_Store", "._0001.jpg", "__MACOSX/a.jpg", "a b.jpg", "名前.png"):
        (tmp_path / name).touch()
    assert [path.name for path in list_images(tmp_path)] == ["a b.jpg", "名前.png"]


def test_scan_of_the_working_directory_returns_sorted_relative_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "b").mkdir()
    names = ["a.jpg", "b/0.jpg", "c.jpg"]
    for name in names:
        (tmp_path / name).touch()
    assert [path.as_posix() for path in list_images(".")] == names


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_oversized_image_is_rejected_before_decoding(tmp_path):
    UPRIGHT_IMAGE.save(path := tmp_path / "a.png")
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", 10_000, 10_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    with pytest.raises(UserError, match="over the limit"):
        read_image(path)
