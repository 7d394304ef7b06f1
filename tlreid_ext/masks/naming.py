"""How a mask's file name derives from its image's."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ..data.images import SUFFIXES, is_ignored_file
from ..errors import UserError

# An affix is a word set off by punctuation. It has no digit, or `1_2.png` would be a mask of `1.jpg`.
_PREFIX = re.compile(r"(\D*[-_. ])?")
_SUFFIX = re.compile(r"[-_. ]\D*")
_COMMON_AFFIX = re.compile(r"(mask|seg|segmentation|label|parse|parsing|alpha|matte|instance|pred|gt|fg)s?")


class MaskNaming(NamedTuple):
    """The mask of `x.jpg` is `prefix + "x" + suffix`; with `keeps_extension`, `prefix + "x.jpg" + suffix`."""

    prefix: str = ""
    suffix: str = ".png"
    keeps_extension: bool = False

    def format_name(self, image_name: str) -> str:
        return self.prefix + (image_name if self.keeps_extension else os.path.splitext(image_name)[0]) + self.suffix


def infer_naming(samples: Sequence[tuple[Path, Path]]) -> tuple[MaskNaming, int]:
    """Return the naming that finds most masks, and their count. `samples` pairs an image with its mask's directory."""
    list_names = cache(list_image_names)
    counts = Counter(
        naming
        for image_path, directory in samples
        for naming in _find_namings(image_path.name, list_names(directory))
        if os.path.realpath(directory / naming.format_name(image_path.name)) != os.path.realpath(image_path)
    )
    # With few matches, `Ana Ruiz.png` is more likely another image's mask than that of `Ana.jpg`.
    counts = Counter({naming: count for naming, count in counts.items() if count >= 3 or _is_common_naming(naming)})
    if not counts:
        return MaskNaming(), 0

    def rank_naming(naming: MaskNaming) -> tuple[int, bool, bool, bool]:
        names_mask = "mask" in (naming.prefix + naming.suffix).lower()
        return counts[naming], naming == MaskNaming(), names_mask, naming.suffix.endswith(".png")

    best, *others = sorted(sorted(counts), key=rank_naming, reverse=True)
    image_path, directory = samples[0]
    if others and rank_naming(others[0]) == rank_naming(best):
        first, second = (naming.format_name(image_path.name) for naming in (best, others[0]))
        raise UserError(f"{directory} has both {first} and {second} for {image_path.name}; keep only the masks there")
    return best, counts[best]


def _is_common_naming(naming: MaskNaming) -> bool:
    affixes = naming.prefix + naming.suffix.rpartition(".")[0]
    return not affixes or bool(_COMMON_AFFIX.fullmatch(affixes.strip("-_. ").lower()))


def list_image_names(directory: Path) -> list[str]:
    names = os.listdir(directory) if directory.is_dir() else []
    return [name for name in names if os.path.splitext(name)[1].lower() in SUFFIXES and not is_ignored_file(name)]


def _find_namings(image_name: str, mask_names: Sequence[str]) -> Iterator[MaskNaming]:
    stem, extension = os.path.splitext(image_name)
    for mask_name in (name for name in mask_names if stem in name):
        for match in re.finditer(re.escape(stem), mask_name):
            prefix, suffix = mask_name[: match.start()], mask_name[match.end() :]
            keeps_extension = suffix.startswith(extension) and suffix != extension
            suffix = suffix.removeprefix(extension) if keeps_extension else suffix
            if _PREFIX.fullmatch(prefix) and _SUFFIX.fullmatch(suffix):
                yield MaskNaming(prefix, suffix, keeps_extension)
