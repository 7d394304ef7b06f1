"""The parts of MSMT17, PRCC and Market-1501 that do not follow from the names of their split directories."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ..errors import UserError, format_truncated_list
from ..utils.files import read_text
from .file_names import parse_market_name
from .images import DirectoryScan, list_images
from .records import SPLIT_NAMES, ImageSet, Record

_MSMT17_LINE = re.compile(r"(\S*?[^/_]+_[^/_]+_(\d+)_[^/]+?)\s+(-?\d+)")
_MSMT17_DIRECTORIES = (("train", "test"), ("mask_train_v2", "mask_test_v2"))
_MULTI_QUERY_DIRECTORIES = ("gt_bbox", "multi-query")  # as shipped, and as layumi's prepare.py names it
_PRCC_PATH = re.compile(r"(?:rgb/)?(?:(train|val)/(\d+)/([ABC])_[^/]+|test/([ABC])/(\d+)/[^/]+)")


def read_msmt17(source: Path, root: Path, scan: DirectoryScan) -> ImageSet | None:
    """Read the files `list_SPLIT.txt` in `root`, or return None if `root` is not MSMT17."""
    directories = next((pair for pair in _MSMT17_DIRECTORIES if (root / pair[1]).is_dir()), None)
    if directories is None or not all((root / f"list_{split}.txt").is_file() for split in ("query", "gallery")):
        return None
    entries = []
    for split in ("train", "val", "query", "gallery"):
        list_path, is_test = root / f"list_{split}.txt", split in ("query", "gallery")
        lines = read_text(list_path).splitlines() if list_path.is_file() else []
        for line_number, line in enumerate(lines, 1):
            if match := _MSMT17_LINE.fullmatch(line.strip()):
                # The training and the test identities are both numbered from 0, and are different people.
                identity = str(int(match[3])) if is_test else f"train {int(match[3])}"
                entries.append((Record(root / directories[is_test] / match[1], identity, str(int(match[2]))), split))
            elif line.strip():
                raise UserError(
                    f"{list_path}, line {line_number}: expected MSMT17's 'PATH IDENTITY', got {line[:80]!r}; "
                    "for another data set, give a CSV list or --path-pattern"
                )
    listed = {record.path for record, _ in entries}
    if missing := sorted(listed - set(scan.paths)):
        raise UserError(
            f"the lists in {root} name {len(missing):,} images that do not exist ({format_truncated_list(missing, 2)})"
        )
    skipped = {**scan.skipped, "unlisted images": [path.name for path in scan.paths if path not in listed]}
    entries.sort(key=lambda entry: str(entry[0].path))
    return ImageSet(source, "MSMT17", [entry[0] for entry in entries], [entry[1] for entry in entries], skipped)


def read_prcc(source: Path, root: Path, scan: DirectoryScan) -> ImageSet | None:
    """Read PRCC, or return None if `root` is not PRCC.

    Camera A is the gallery. The queries are camera B, with the same clothes, and camera C, with other clothes.
    """
    if not any((directory / "test" / "A").is_dir() for directory in (root, root / "rgb")):
        return None
    image_set = ImageSet(source, "PRCC", [], [], {**scan.skipped, "sketches": []})
    for path in scan.paths:
        relative_path = path.relative_to(root).as_posix()
        if relative_path.startswith("sketch/"):
            image_set.skipped["sketches"].append(relative_path)
            continue
        if (match := _PRCC_PATH.fullmatch(relative_path)) is None:
            return None
        identity, camera = match[2] or match[5], match[3] or match[4]
        image_set.records.append(Record(path, identity, camera, clothes="2" if camera == "C" else "1"))
        image_set.split_names.append(match[1] or ("gallery" if camera == "A" else "query"))
    return image_set


def find_multi_query_images(queries: Sequence[Record]) -> dict[Path, list[Path]]:
    """Return, for each query's path, the images in Market-1501's `gt_bbox` that have its identity and camera.

    The result is empty unless that directory is beside the directory of the queries.
    """
    parents = [parent for query in queries[:1] for parent in query.path.absolute().parents[:2]]
    roots = [parent.parent for parent in parents if SPLIT_NAMES.get(parent.name.lower()) == "query"]
    directories = [root / name for root in roots for name in _MULTI_QUERY_DIRECTORIES if (root / name).is_dir()]
    if not directories:
        return {}
    images = defaultdict(list)
    for labels in filter(None, map(parse_market_name, list_images(directories[0]))):
        images[labels.identity, labels.camera].append(labels.path)
    names = filter(None, (parse_market_name(query.path) for query in queries))
    return {name.path: paths for name in names if (paths := images.get((name.identity, name.camera)))}
