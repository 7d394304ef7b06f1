"""Downloading Market-1501."""

import shutil
import zipfile
import zlib
from pathlib import Path, PurePosixPath

from ..errors import UserError
from ..utils.download import download_file
from ..utils.files import lock_directory
from ..utils.progress import track_progress

URL = "https://drive.google.com/uc?id=0B8-rUzbwVRk0c054eEozWG9COHM"
DIRECTORY_NAME = "Market-1501-v15.09.15"
COUNTS = {"bounding_box_train": 12936, "query": 3368, "bounding_box_test": 19732}
TERMS = (
    "Market-1501 (Zheng et al., Scalable Person Re-identification: A Benchmark, ICCV 2015) is for research only.\n"
    "Do not distribute it or use it commercially, and cite the paper if you use it."
)
_MAX_UNPACKED_BYTES = 4 << 30


def download_market1501(root: Path, url: str = URL) -> Path:
    """Download, verify and unpack the data set in torchreid's layout under `root`, and return its image directory."""
    dataset_directory = root.expanduser() / "market1501"
    target, archive = dataset_directory / DIRECTORY_NAME, dataset_directory / f"{DIRECTORY_NAME}.zip"
    staging = dataset_directory / ".unpacking"
    with lock_directory(dataset_directory):
        if target.exists():
            counts = {split: len(list((target / split).glob("[!.]*.jpg"))) for split in COUNTS}
            if counts != COUNTS:
                raise UserError(f"{target} exists but holds {counts} images, not {COUNTS}; move it away and try again")
        else:
            if not archive.exists():
                download_file(url, archive, _is_valid_archive)
            elif not _is_valid_archive(archive):
                raise UserError(f"{archive} is damaged or not Market-1501; remove it and run this again")
            shutil.rmtree(staging, ignore_errors=True)
            with zipfile.ZipFile(archive) as zip_file:
                for member in track_progress(zip_file.infolist(), "unpacking"):
                    zip_file.extract(member, staging)  # zipfile sanitizes member paths and creates no symlinks
            (staging / DIRECTORY_NAME).rename(target)
        shutil.rmtree(staging, ignore_errors=True)
    return target


def _is_valid_archive(archive: Path) -> bool:
    """Return True if the checksums, image counts and total size are valid, and no member path escapes the root."""
    try:
        with zipfile.ZipFile(archive) as zip_file:
            names = [PurePosixPath(name) for name in zip_file.namelist()]
            directories = [str(name.parent) for name in names if name.suffix == ".jpg"]
            return (
                not any(name.is_absolute() or ".." in name.parts for name in names)
                and all(directories.count(f"{DIRECTORY_NAME}/{split}") == count for split, count in COUNTS.items())
                and sum(member.file_size for member in zip_file.infolist()) <= _MAX_UNPACKED_BYTES
                and zip_file.testzip() is None
            )
    except (zipfile.BadZipFile, zlib.error, EOFError):
        return False
