"""Labels and splits from the structure of a directory."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from ..errors import UserError, format_truncated_list
from ..utils.files import PathLike
from .benchmark_layouts import read_msmt17, read_prcc
from .file_names import count_common_directories, parse_cameras, parse_file_name
from .images import DirectoryScan, scan_directory
from .path_pattern import PathPattern
from .records import JUNK_IDENTITY, SPLIT_NAMES, ImageSet, Record

_CAMERA_DIRECTORY = re.compile(r"(?:cam(?:era)?|view)(?:[ _-]?\d+|[ _-]\w+|(?-i:[A-Z]))", re.IGNORECASE)
_NUMBER_PREFIX = re.compile(r"(\d{1,5})([_-])")
_TWO_NUMBERS = re.compile(r"\d+_\d+")


class _AmbiguousLayoutError(UserError):
    """The paths do not determine the identities. Commands that need none can still use the images."""


class _Entry(NamedTuple):
    path: Path
    directories: tuple[str, ...]  # between the root or the split's directory and the file, in NFC
    name_labels: Record | None
    split: str = ""


def read_directory(
    source: Path, pattern: PathPattern | None, mask_directories: Iterable[PathLike], *, needs_identities: bool
) -> ImageSet:
    """Read the images under `source`. Without `needs_identities`, images that cannot be labeled are kept."""
    scan = scan_directory(source, mask_directories)
    if pattern:
        return _read_with_pattern(source, scan, pattern)
    root = _skip_wrapper_directories(source, scan.paths)
    benchmark = read_msmt17(source, root, scan) or read_prcc(source, root, scan)
    if benchmark and (needs_identities or len(benchmark.paths) == len(scan.paths)):
        return benchmark
    entries = _separate_splits(_make_entries(root, scan.paths))
    if needs_identities and any(entry.split for entry in entries):
        scan.skipped["images outside the split directories"] = [
            str(entry.path.relative_to(root)) for entry in entries if not entry.split
        ]
        entries = [entry for entry in entries if entry.split]
    split_names = [entry.split for entry in entries]
    try:
        layout, records = _infer_labels_by_split(entries)
    except _AmbiguousLayoutError as error:
        paths = [entry.path for entry in entries]
        records = [Record(path, "", camera) for path, camera in zip(paths, parse_cameras(paths), strict=True)]
        return ImageSet(source, "unlabelled", records, split_names, scan.skipped, str(error))
    return ImageSet(source, layout, records, split_names, scan.skipped)


def infer_records(paths: Sequence[Path], pattern: PathPattern | None) -> list[Record]:
    """Return the labels in `paths`, which need not exist. Raise `UserError` if a path cannot be interpreted."""
    if pattern:
        return [create_pattern_record(path, pattern) for path in paths]
    records = [record for path in paths if (record := parse_file_name(path))]
    if len(records) == len(paths) and len({record.identity for record in records}) > 1:
        return records
    root = Path(*paths[0].parts[: count_common_directories(paths)])
    return _infer_labels(_make_entries(root, paths))[1]


def create_pattern_record(path: Path, pattern: PathPattern) -> Record:
    """Return the labels that `pattern` reads from `path`. Without a camera field, a Market-style name gives it."""
    if (labels := pattern.match_path(path.absolute().parts)) is None:
        raise UserError(f"{path} does not match the path pattern {pattern.text!r}")
    labels = {"camera": parse_cameras([path])[0], **labels}
    labels.pop("split", None)
    frame = labels.pop("frame", None)
    return Record(path, frame=None if frame is None else int(frame), **labels)


def _read_with_pattern(source: Path, scan: DirectoryScan, pattern: PathPattern) -> ImageSet:
    image_set = ImageSet(source, f"pattern {pattern.text}", [], [], scan.skipped)
    unmatched = scan.skipped["images that do not match the pattern"]
    source_depth, root_depth = len(source.parts), len(_skip_wrapper_directories(source, scan.paths).parts)
    for path in scan.paths:
        parts = path.parts[source_depth:]
        if (labels := pattern.match_path(parts)) is None:
            unmatched.append("/".join(parts))
            continue
        top_directory = path.parts[root_depth]
        # A directory that the pattern reads as a label, such as a person named "test", is not a split.
        is_label = top_directory in labels.values() and pattern.match_path(path.parts[root_depth + 1 :]) is None
        split = labels.pop("split", "" if is_label else top_directory)
        frame = labels.pop("frame", None)
        image_set.records.append(Record(path, frame=None if frame is None else int(frame), **labels))
        image_set.split_names.append(SPLIT_NAMES.get(split.lower(), ""))
    if not image_set.records:
        raise UserError(f"the path pattern {pattern.text!r} matches no image in {source}, such as {unmatched[0]}")
    if "camera" not in pattern.fields:
        cameras = parse_cameras([record.path for record in image_set.records])
        image_set.records = [r._replace(camera=camera) for r, camera in zip(image_set.records, cameras, strict=True)]
    if "identity" not in pattern.fields:
        image_set.identity_error = f"the path pattern {pattern.text!r} has no {{identity}} field; add one"
    return image_set


def _skip_wrapper_directories(root: Path, paths: Sequence[Path]) -> Path:
    """Descend while one subdirectory contains all of the sorted `paths`, as after unpacking an archive."""
    first, last, min_depth = paths[0].parts, paths[-1].parts, min(len(path.parts) for path in paths)
    while (depth := len(root.parts)) + 2 < min_depth and first[depth] == last[depth]:
        if first[depth].lower() in SPLIT_NAMES or _CAMERA_DIRECTORY.fullmatch(first[depth]):
            break
        root /= first[depth]
    return root


def _make_entries(root: Path, paths: Sequence[Path]) -> list[_Entry]:
    depth = len(root.parts)
    directories = [path.parts[depth:-1] for path in paths]
    normalized = {parts: tuple(unicodedata.normalize("NFC", part) for part in parts) for parts in set(directories)}
    return [
        _Entry(path, normalized[parts], parse_file_name(path)) for path, parts in zip(paths, directories, strict=True)
    ]


def _separate_splits(entries: list[_Entry]) -> list[_Entry]:
    """Move each top-level split directory to `split`, unless those directories are people with such a name."""
    groups = defaultdict(list)
    for entry in entries:
        if entry.directories:
            groups[entry.directories[0].lower()].append(entry)
    candidates = [group for name, group in groups.items() if name in SPLIT_NAMES]
    if len(candidates) < len(groups) and not any(map(_has_several_identities, candidates)):
        return entries
    return [
        entry._replace(directories=entry.directories[1:], split=SPLIT_NAMES[entry.directories[0].lower()])
        if entry.directories and entry.directories[0].lower() in SPLIT_NAMES
        else entry
        for entry in entries
    ]


def _has_several_identities(entries: Sequence[_Entry]) -> bool:
    subdirectories = {name for entry in entries for name in entry.directories[1:]}
    if not all(map(_CAMERA_DIRECTORY.fullmatch, subdirectories)):
        return True
    return len({entry.name_labels.identity for entry in entries if entry.name_labels}) > 1


def _infer_labels_by_split(entries: Sequence[_Entry]) -> tuple[str, list[Record]]:
    """Read all splits in one way, unless only the training or only the test images have labels in their names."""
    train = [entry for entry in entries if entry.split == "train"]
    others = [entry for entry in entries if entry.split != "train"]
    if not (train and others) or all(e.name_labels for e in train) == all(e.name_labels for e in others):
        return _infer_labels(entries)
    (train_layout, train_records), (test_layout, test_records) = _infer_labels(train), _infer_labels(others)
    records = {record.path: record for record in train_records + test_records}
    return f"train: {train_layout}; test: {test_layout}", [records[entry.path] for entry in entries]


def _infer_labels(entries: Sequence[_Entry]) -> tuple[str, list[Record]]:
    """Return a description of the layout and the records, or raise if the paths have more than one interpretation."""
    name_records = [entry.name_labels for entry in entries if entry.name_labels]
    has_name_identities = len({record.identity for record in name_records}) > 1
    nested = [entry for entry in entries if entry.directories]
    levels = [
        [entry.directories[level] for entry in nested]
        for level in range(min((len(entry.directories) for entry in nested), default=0))
    ]
    camera_levels = [level for level in levels if all(map(_CAMERA_DIRECTORY.fullmatch, set(level)))]
    other_levels = [level for level in levels if not any(level is other for other in camera_levels)]
    is_uniform = all(len(entry.directories) == len(levels) for entry in entries)

    if has_name_identities and 2 * len(name_records) >= len(entries):
        # File names that agree with the directories, or directories that say nothing about identity.
        informative = [level for level in other_levels if len(set(level)) > 1]
        agreeing = [level for level in informative if _agrees_with_names(level, nested)]
        if informative and not agreeing:
            raise _make_disagreement_error(nested)
        if not (agreeing and is_uniform and len(other_levels) == 1):
            return "labels from file names", _get_name_records(entries, is_confirmed=bool(agreeing))
    elif len(name_records) == len(entries) and not other_levels:
        return "labels from file names", name_records

    if not (is_uniform and len(other_levels) == 1 and len(camera_levels) <= 1):
        raise _make_layout_error(entries, is_uniform, has_only_camera_directories=not other_levels)
    if not (name_records or camera_levels):
        _check_number_prefixes(entries)
    cameras = camera_levels[0] if camera_levels else parse_cameras([entry.path for entry in entries])
    records = []
    for entry, identity, camera in zip(entries, other_levels[0], cameras, strict=True):
        labels = entry.name_labels or Record(entry.path)
        is_junk = labels.identity == JUNK_IDENTITY
        records.append(labels._replace(identity=JUNK_IDENTITY if is_junk else identity, camera=camera))
    return "a directory for each identity", records


def _is_one_to_one(pairs: set[tuple[Hashable, Hashable]]) -> bool:
    return len(pairs) == len({first for first, _ in pairs}) == len({second for _, second in pairs})


def _agrees_with_names(directories: Sequence[str], entries: Sequence[_Entry]) -> bool:
    pairs = zip(directories, (entry.name_labels for entry in entries), strict=True)
    return _is_one_to_one(
        {(directory, labels.identity) for directory, labels in pairs if labels and labels.identity != JUNK_IDENTITY}
    )


def _get_name_records(entries: Sequence[_Entry], *, is_confirmed: bool) -> list[Record]:
    if unparsed := [entry.path for entry in entries if entry.name_labels is None]:
        raise _make_unlabeled_error(unparsed)
    records = [entry.name_labels for entry in entries if entry.name_labels]
    compound = next((record for record in records if _TWO_NUMBERS.fullmatch(record.identity)), None)
    if compound and (not is_confirmed or any(record.clothes for record in records)):
        raise _AmbiguousLayoutError(
            f"the identity of {compound.path} is either {compound.identity} or its first number; give "
            "--path-pattern '{identity}_c{}' or --path-pattern '{identity}_{clothes}_c{}'"
        )
    return records


def _check_number_prefixes(entries: Sequence[_Entry]) -> None:
    """Raise if a few directories share many name prefixes, as in `door/0001_1.jpg` and `hall/0001_1.jpg`."""
    directories_by_prefix, separator = defaultdict(set), "_"
    for entry in entries:
        if (match := _NUMBER_PREFIX.match(entry.path.name)) is None:
            return
        directories_by_prefix[match[1]].add(entry.directories)
        separator = match[2]
    directory_counts = [len(directories) for directories in directories_by_prefix.values()]
    shared_count = sum(count > 1 for count in directory_counts)
    directory_count = len({entry.directories for entry in entries})
    has_repeated_prefixes = len(entries) >= 1.5 * sum(directory_counts)
    if shared_count > directory_count and (has_repeated_prefixes or directory_count < 4):
        raise _AmbiguousLayoutError(
            f"either the directory or the number that starts the name could be the identity of {entries[0].path}; "
            f"give --path-pattern '{{identity}}/{{}}' or --path-pattern '{{camera}}/{{identity}}{separator}{{}}'"
        )


def _make_disagreement_error(entries: Sequence[_Entry]) -> UserError:
    examples: dict[tuple[str, ...], Record] = {}
    by_identity: dict[str, _Entry] = {}
    conflict = [entries[0].path]
    for entry in entries:
        if (labels := entry.name_labels) is None:
            continue
        if (other := examples.setdefault(entry.directories, labels)).identity != labels.identity:
            conflict = [other.path, entry.path]
            break
        if (other_entry := by_identity.setdefault(labels.identity, entry)).directories != entry.directories:
            conflict = [other_entry.path, entry.path]
            break
    directory_pattern = "{identity}" + "/{}" * min(len(entry.directories) for entry in entries)
    has_clothes = any(entry.name_labels and entry.name_labels.clothes for entry in entries)
    name_pattern = "{identity:d}_{clothes}_c{}" if has_clothes else "{identity}_c{}"
    return _AmbiguousLayoutError(
        f"directories and file names disagree about identities ({format_truncated_list(conflict)}); give "
        f"--path-pattern '{directory_pattern}' to use the directories, or --path-pattern '{name_pattern}' to use the "
        "file names"
    )


def _make_unlabeled_error(paths: Sequence[Path]) -> UserError:
    return _AmbiguousLayoutError(
        f"cannot tell the identity of {format_truncated_list(paths, 2)}; give each identity a directory, name images "
        "like 0042_c1_1.jpg, or describe the names with an option such as --path-pattern '{identity}_{}'"
    )


def _make_layout_error(entries: Sequence[_Entry], is_uniform: bool, *, has_only_camera_directories: bool) -> UserError:
    if unlabeled := [entry.path for entry in entries if not (entry.directories or entry.name_labels)]:
        return _make_unlabeled_error(unlabeled)
    deepest = max(entries, key=lambda entry: len(entry.directories))
    if has_only_camera_directories:
        separator = re.search(r"[_ -]", deepest.path.stem)
        name_pattern = f"{{identity}}{separator[0]}{{}}" if separator else "{identity}"
        return _AmbiguousLayoutError(
            f"the directory of {deepest.path} is named like a camera; give --path-pattern '{{camera}}/{name_pattern}' "
            "if the identity starts the file name, or --path-pattern '{identity}/{}' if it is the directory"
        )
    if not is_uniform:
        return _AmbiguousLayoutError(
            f"{deepest.path} is nested deeper than other images, so its identity is unclear; move it, or use a CSV list"
        )
    padding = "{}/" * (len(deepest.directories) - 2)
    return _AmbiguousLayoutError(
        f"cannot tell which directory of {deepest.path} is the identity; give --path-pattern "
        f"'{{identity}}/{padding}{{camera}}/{{}}' or --path-pattern '{{camera}}/{padding}{{identity}}/{{}}', "
        "with {track} or {} for a directory that is not a camera"
    )
