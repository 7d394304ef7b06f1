"""Which images a run uses, and whether its result is better than the model that it started from."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ...data.records import Record
from ...ranking.methods import rerank
from ...ranking.metrics import evaluate
from ..sampler import Indices

_IMAGES_PER_TRACK = 12
_HELD_OUT_SHARE, _MIN_HELD_OUT_CLUSTERS, _MAX_HELD_OUT_CLUSTERS = 0.08, 2, 25
_MAX_DISTRACTORS = 1500


def select_images(records: Sequence[Record], max_count: int) -> Indices:
    """Return the ascending indices of at most `max_count` records, keeping the images of a person together.

    A random subset would leave one image of each person. Instead, long tracks are thinned, and then each camera keeps
    the same leading share of its frames, or of its files if the frames are unknown.
    """
    rows = list(range(len(records)))
    if len(rows) > max_count:
        tracks = defaultdict(list)
        for row, record in enumerate(records):
            tracks[(record.camera, record.track) if record.track not in ("", "-1") else row].append(row)
        rows = sorted(row for track in tracks.values() for row in track[:: -(-len(track) // _IMAGES_PER_TRACK)])
    cameras = defaultdict(list)
    for row in sorted(rows, key=lambda row: records[row].frame or 0):
        cameras[records[row].camera].append(row)
    shares = {row: index / len(members) for members in cameras.values() for index, row in enumerate(members)}
    return np.sort(sorted(rows, key=shares.__getitem__)[:max_count])


def hold_out_clusters(labels: Indices, candidates: Indices, rng: np.random.Generator) -> Indices:
    """Return the images of a few random clusters among `candidates`, which no round trains on."""
    count = np.clip(round(_HELD_OUT_SHARE * len(candidates)), _MIN_HELD_OUT_CLUSTERS, _MAX_HELD_OUT_CLUSTERS)
    return np.flatnonzero(np.isin(labels, rng.choice(candidates, count, replace=False)))


def list_validation_rows(held_out: Indices, image_count: int) -> Indices:
    """Return the held-out images, followed by an even sample of the others."""
    others = np.setdiff1d(np.arange(image_count), held_out)
    return np.concatenate([held_out, others[:: -(-len(others) // _MAX_DISTRACTORS)]])


def score_agreement(features: Tensor, query_count: int, labelings: Sequence[Indices], cameras: Indices) -> float:
    """Return the mean mAP with which the first `query_count` of `features` retrieve their clusters among them all.

    Clusters favor the model that made them, so two models are compared on the `labelings` of both. Matches within a
    camera are left out, unless no cluster of the queries has several cameras.
    """
    ranking, scores = rerank(features[:query_count], features, "none"), []
    for labels in labelings:
        labels = np.where(labels < 0, labels.max() + 1 + np.arange(len(labels)), labels)
        is_match = labels[:query_count, None] == labels
        for groups in (cameras, np.arange(len(labels))):
            if (is_match & (groups[:query_count, None] != groups)).any():
                scores.append(evaluate(ranking, labels[:query_count], labels, groups[:query_count], groups).mAP)
                break
    return float(np.mean(scores))
