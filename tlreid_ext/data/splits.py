"""Seeded splits, for data that comes without them."""

import hashlib
import re
import statistics
from collections import defaultdict
from collections.abc import Sequence

from ..errors import UserError
from .records import Record, Splits

_TEST_FRACTION = 0.2
_DISTRACTOR_NAME = re.compile(r"0000(?:_c|C)\d")


def _compute_shuffle_key(seed: int, text: str) -> bytes:
    """Return a pseudorandom sort key that depends on neither the platform nor the other items."""
    return hashlib.sha256(f"{seed} {text}".encode(errors="surrogateescape")).digest()


def _group_by_identity(records: Sequence[Record]) -> dict[str, list[Record]]:
    groups = defaultdict(list)
    for record in records:
        groups[record.identity].append(record)
    return groups


def sample_queries(records: Sequence[Record], seed: int) -> tuple[list[Record], list[Record]]:
    """Return the queries and the gallery. Each identity gets one query per camera that has two or more images."""
    groups = _group_by_identity(records)
    multi_camera_identities = {
        identity for identity, group in groups.items() if len({r.camera for r in group} - {""}) > 1
    }
    if not multi_camera_identities or any(not record.camera for record in records):
        return _select_queries([record._replace(camera="") for record in records], set(groups), seed)
    return _select_queries(records, multi_camera_identities, seed)


def _select_queries(records: Sequence[Record], eligible: set[str], seed: int) -> tuple[list[Record], list[Record]]:
    queries = set()
    for identity, group in _group_by_identity(records).items():
        if identity in eligible and len(group) > 1:
            group.sort(key=lambda record: _compute_shuffle_key(seed, record.path.name))
            cameras = {record.camera for record in group}
            camera_groups = [[record for record in group if record.camera == camera] for camera in cameras]
            queries.update([images[0] for images in camera_groups if len(images) > 1] or group[:1])
    return [r for r in records if r in queries], [r for r in records if r not in queries]


def hold_out_identities(name: str, records: Sequence[Record], seed: int, identity_count: int | None = None) -> Splits:
    """Return splits with disjoint identities. By default, 20% of those with two or more images are held out."""
    groups = _group_by_identity(records)
    candidates = [identity for identity, group in groups.items() if len(group) > 1]
    candidates.sort(key=lambda identity: _compute_shuffle_key(seed, identity))
    count = max(2, round(_TEST_FRACTION * len(candidates))) if identity_count is None else identity_count
    if count > len(candidates) or len(groups) - count < 2:
        raise UserError(
            f"{name}: holding out {count} identities needs {count + 2} with two images or more, "
            f"and there are {len(candidates)}"
        )
    test_identities = set(candidates[:count])
    train = [record for record in records if record.identity not in test_identities]
    test = [record for record in records if record.identity in test_identities]
    return Splits(name, train, *sample_queries(test, seed), has_sampled_queries=True)


def complete_splits(name: str, parts: dict[str, list[Record]], seed: int) -> tuple[Splits, str]:
    """Return train, query and gallery from the given `parts`, and a description of the splits that were sampled."""
    train, query = parts.get("train", []), parts.get("query", [])
    gallery = parts.get("gallery", []) + parts.get("test", [])
    if query and not gallery:
        raise UserError(f"{name} has queries but no gallery; add a split named gallery or test")
    if query:
        return Splits(name, train, query, gallery), ""
    pool, distractors = _separate_distractors(gallery or train)
    if gallery:
        splits = Splits(name, train, *sample_queries(pool, seed), has_sampled_queries=True)
        description = "queries drawn"
    else:
        splits, description = hold_out_identities(name, pool, seed), "test identities drawn"
    splits.gallery += distractors
    description += f" with data.split_id {seed}"
    return splits, description + f", {len(distractors):,} distractors 0000 in the gallery" * bool(distractors)


def _separate_distractors(records: list[Record]) -> tuple[list[Record], list[Record]]:
    """Separate Market-1501's distractors, named 0000. Their count distinguishes them from a real identity 0000."""
    distractors = [record for record in records if _DISTRACTOR_NAME.match(record.path.name)]
    if not distractors or len({record.identity for record in distractors}) > 1:
        return records, []
    if len(distractors) <= 5 * statistics.median(map(len, _group_by_identity(records).values())):
        return records, []
    return [record for record in records if not _DISTRACTOR_NAME.match(record.path.name)], distractors


def combine_splits(splits: Splits) -> list[Record]:
    """Return the training records of `data.combineall`: every split, without the distractors."""
    known_ids = {record.identity for record in splits.train + splits.query}
    test_records = (r for r in splits.test if r.identity in known_ids or not _DISTRACTOR_NAME.match(r.path.name))
    return list(dict.fromkeys([*splits.train, *test_records]))
