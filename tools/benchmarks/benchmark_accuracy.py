"""The mAP of every re-ranker on each model, data set and condition, and the gain of bar-plus over the best other one.

bar-plus has its defaults, and each other method the best of its settings in that cell. Choose settings with
`--half choose`, which takes every second identity, and report with `--half report`, which takes the rest.
Cameras are withheld from the re-ranker only; the scorer always has them. There is no flip averaging.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tlreid_ext import Embedder, evaluate, register_reranker, rerank
from tlreid_ext.data.reader import read_dataset, read_images
from tlreid_ext.data.records import Record
from tlreid_ext.masks.store import MaskStore
from tlreid_ext.ranking.methods import METHODS
from tlreid_ext.utils.log import logger

JACCARD_SETTINGS = [{"k1": 20, "k2": 6}, {"k1": 8, "k2": 3}]
# Each column takes the best of these calls of `rerank`.
COLUMNS: dict[str, list[tuple[str, dict[str, Any]]]] = {
    "none": [("none", {})],
    **{name: [(name, options) for options in JACCARD_SETTINGS] for name in ("k-reciprocal", "ca-jaccard", "bar")},
    "gcr": [("gcr", {"ridge": ridge}) for ridge in (0.06, 0.02)],
    "nfc": [("nfc", {})],
    "fast-gcr": [("fast-gcr", {"deviation_count": count}) for count in (None, 2, 3)],
    "bar-plus": [("bar-plus", {})],
}
MAX_DENSE_IMAGES = 5000  # for NFC, which the package does not offer
CONDITION_IDENTITIES, WATCH_LIST_IDENTITIES = 100, 20
TOLERANCE = 0.5


def rerank_by_centralization(query: Tensor, gallery: Tensor) -> Tensor:
    """Neighbor feature centralization (Yuan et al., CVPR 2025): add the mutual ones of each image's 2 nearest.

    Its authors centralize the queries and the gallery separately.
    """

    def centralize(features: Tensor) -> Tensor:
        nearest = (features @ features.T).fill_diagonal_(-2).topk(min(2, len(features))).indices
        is_mutual = (nearest[nearest] == torch.arange(len(features))[:, None, None]).any(2)
        return features + (features[nearest] * is_mutual[:, :, None]).sum(1)

    return 2 - 2 * F.normalize(centralize(query)) @ F.normalize(centralize(gallery)).T


@dataclass(frozen=True)
class Problem:
    """N images. `given_cameras` and `masked` are what the re-ranker receives, or None."""

    features: np.ndarray
    masked: np.ndarray | None
    identities: np.ndarray
    cameras: np.ndarray
    given_cameras: np.ndarray | None
    is_query: np.ndarray

    def select_images(self, keep: np.ndarray) -> Self:
        return replace(self, **{name: value[keep] for name, value in vars(self).items() if value is not None})

    def keep_identities(self, count: int) -> Self:
        """Keep the first `count` identities that have queries, and no distractors."""
        return self.select_images(np.isin(self.identities, np.unique(self.identities[self.is_query])[:count]))

    def sample_each_identity(self, candidates: np.ndarray, count: int) -> np.ndarray:
        """Return a mask of up to `count` random `candidates` of each identity."""
        rng, keep = np.random.default_rng(0), np.zeros_like(candidates)
        for identity in np.unique(self.identities):
            keep[rng.permutation(np.flatnonzero(candidates & (self.identities == identity)))[:count]] = True
        return keep

    def compute_map(self, method: str, options: dict[str, Any]) -> float | None:
        """Return the mAP in percent, or None if `method` does not apply."""
        spec, inputs = METHODS[method], {"cams": self.given_cameras, "masked": self.masked}
        if (spec.needs_cameras and self.given_cameras is None) or (spec.needs_masks and self.masked is None):
            return None
        if method == "nfc" and len(self.features) > MAX_DENSE_IMAGES:
            return None
        for suffix, values in inputs.items():
            if values is not None:
                options = options | dict(
                    zip((f"query_{suffix}", f"gallery_{suffix}"), self._split(values), strict=True)
                )
        ranking = rerank(*self._split(self.features), method, **options)
        return 100 * evaluate(ranking, *self._split(self.identities), *self._split(self.cameras)).mAP

    def _split(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return values[self.is_query], values[~self.is_query]


def iterate_conditions(whole: Problem) -> Iterator[tuple[str, Problem]]:
    yield "cameras", replace(whole, masked=None)
    masked = whole.keep_identities(CONDITION_IDENTITIES)
    base = replace(masked, masked=None)
    yield "no cameras", replace(base, given_cameras=None)
    if masked.masked is not None:
        yield "cameras and masks", masked
        yield "masks", replace(masked, given_cameras=None)
    is_merged = np.random.default_rng(0).random(len(base.cameras)) < 0.95
    yield "95% under one camera label", replace(base, given_cameras=np.where(is_merged, "merged", base.cameras))
    is_first_camera = base.cameras == min(base.cameras[base.is_query])
    if (is_first_camera != base.is_query).any():
        yield "queries from one camera, no cameras", replace(base, is_query=is_first_camera, given_cameras=None)
    for count in (2, 1):
        gallery = base.sample_each_identity(~base.is_query, count)
        yield f"{count} in the gallery", base.select_images(gallery | base.is_query)
    yield "1 in the gallery, 1 query", base.select_images(gallery | base.sample_each_identity(base.is_query, 1))
    listed = base.keep_identities(WATCH_LIST_IDENTITIES)
    yield "watch list", replace(listed, is_query=~listed.sample_each_identity(~listed.is_query, 1))


def read_market(directory: Path) -> tuple[list[Record], list[Record]]:
    splits = read_dataset(directory)
    return splits.query, splits.gallery


def read_two_camera_set(directory: Path) -> tuple[list[Record], list[Record]]:
    """The first two of a person's eight images in each camera are queries."""
    records = read_images(directory, "{identity}/{camera}_{frame}.png").records
    return [r for r in records if r.frame in (1, 2)], [r for r in records if r.frame not in (1, 2)]


def read_partial_reid(directory: Path) -> tuple[list[Record], list[Record]]:
    query, gallery = (
        [
            record._replace(camera=kind)
            for record in read_images(directory / f"{kind}_body_images", "{identity}_{}.jpg").records
        ]
        for kind in ("occluded", "whole")
    )
    return query, gallery


READERS: dict[str, Callable[[Path], tuple[list[Record], list[Record]]]] = {
    "market": read_market,
    "two-camera": read_two_camera_set,
    "partial": read_partial_reid,
}


def embed_half(
    embedder: Embedder, query: list[Record], gallery: list[Record], masks: Path | None, half: str
) -> Problem:
    """Embed the identities of `half`. Distractors, which have no query, are shared out image by image."""
    records, query_identities = query + gallery, {record.identity for record in query}
    names = sorted({record.identity for record in records})
    numbers = {name: index for index, name in enumerate(names) if name in query_identities}
    rows = [
        row
        for row, record in enumerate(records)
        if half == "all" or numbers.get(record.identity, row) % 2 == (half == "report")
    ]
    paths = [records[row].path for row in rows]
    embedded = embedder.embed_files(paths, MaskStore.locate(masks, paths) if masks else None)
    identities, cameras = np.array([(records[row].identity, records[row].camera) for row in rows]).T
    return Problem(embedded.features, embedded.masked, identities, cameras, cameras, np.array(rows) < len(query))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", nargs="+", required=True, metavar="FILE")
    for name in READERS:
        parser.add_argument(f"--{name}", nargs="+", type=Path, metavar="DIR", help="the images, and then their masks")
    parser.add_argument("--half", choices=["choose", "report", "all"], default="report")
    options = parser.parse_args()
    logger.setLevel("WARNING")
    register_reranker("nfc", rerank_by_centralization)
    directories = {name: paths for name in READERS if (paths := getattr(options, name.replace("-", "_")))}
    datasets = {name: READERS[name](paths[0]) for name, paths in directories.items()}
    if not datasets:
        parser.error(f"give at least one of {', '.join(f'--{name}' for name in READERS)}")
    print(f"| model | set | condition | queries | {' | '.join(COLUMNS)} | gain |\n{'|---' * (len(COLUMNS) + 5)}|")
    gains = []
    for weights in options.weights:
        embedder = Embedder.load(weights, flip=False, cache=True)
        for name, splits in datasets.items():
            masks = next(iter(directories[name][1:]), None)
            for condition, problem in iterate_conditions(embed_half(embedder, *splits, masks, options.half)):
                scores = {
                    column: max((score for call in calls if (score := problem.compute_map(*call))), default=0.0)
                    for column, calls in COLUMNS.items()
                }
                cells = [f"{score:.1f}" if score else "" for score in scores.values()]
                gains.append(scores.pop("bar-plus") - max(scores.values()))
                labels = Path(weights).stem, name, condition, str(problem.is_query.sum())
                print(f"| {' | '.join([*labels, *cells])} | {gains[-1]:+.1f} |", flush=True)
    miss_count = sum(gain < -TOLERANCE for gain in gains)
    print(f"\nThe mean gain is {np.mean(gains):+.1f}, and the worst is {min(gains):+.1f}.")
    print(f"In {miss_count} of {len(gains)} cells, bar-plus is more than {TOLERANCE} below another method.")


if __name__ == "__main__":
    main()
