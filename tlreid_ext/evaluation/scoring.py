"""Embedding a data set's test images, and scoring each re-ranking method on them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.file_names import count_common_directories
from ..data.images import read_all_images
from ..data.near_duplicates import group_near_duplicates
from ..data.records import NO_CAMERAS_NOTE, Splits
from ..embedding.embedder import Embedder, EmbeddingResult
from ..embedding.trained_model import UNTRAINED_MODEL_NOTE
from ..masks.store import MaskStore
from ..ranking.calibration import PairCounts
from ..ranking.ground_truth import GroundTruth
from ..ranking.methods import rerank
from ..ranking.metrics import Scores, evaluate
from ..ranking.result import Ranking
from ..utils.distributed import gather_results, get_local_shard, get_world_size, run_on_rank_zero
from .background_swap import create_swapping_reader, shuffle_paths
from .leakage import check_training_identities
from .protocols import ProtocolRows, apply_protocol
from .settings import EvaluationSettings
from .summary import format_score_rows, format_text_table, list_query_scores, summarize_scores


@dataclass
class Evaluation:
    """The scores of one model on one data set.

    Under every protocol, `splits.query` and `splits.gallery` have one record for each row and column of a ranking, and
    `embedded` has their features. The record of a pooled row is that of its middle image.
    """

    splits: Splits
    settings: EvaluationSettings
    embedded: EmbeddingResult  # the queries, then the gallery
    device: torch.device
    masks: MaskStore | None = None
    duplicate_groups: list[int] | None = None  # of the queries, then the gallery; used without camera ids
    scores: dict[str, Scores] = field(default_factory=dict)
    swapped_scores: dict[str, Scores] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    has_images: bool = True  # if False, as is possible with feature files, the records' paths are only names
    has_paths: bool = True  # if False, those names are row numbers
    # The data set's other splits. `scores` is of this split alone; `format_rows` and `as_dict` average over all.
    other_splits: list["Evaluation"] = field(default_factory=list)
    rankings: dict[str, Ranking] | None = (
        None  # if not None, keeps each ranking of `embedded`, which a page reads again
    )

    @property
    def all_splits(self) -> list["Evaluation"]:
        return [self, *self.other_splits]

    def get_labels(self) -> dict[str, Any]:
        """Return the label arguments of `evaluate`. Without camera ids, near-duplicate groups act as cameras."""
        records, query_count = self.splits.test, len(self.splits.query)
        columns: dict[str, Any] = {
            "ids": [record.identity for record in records],
            "cams": [record.camera for record in records] if self.splits.has_cameras else self.duplicate_groups,
        }
        if self.settings.protocol == "clothes-changing":  # an image that can match no query needs no clothes label
            columns["clothes"] = [record.clothes or "unknown" for record in records]
        return {
            f"{side}_{name}": values[rows]
            for name, values in columns.items()
            if values
            for side, rows in (("query", slice(query_count)), ("gallery", slice(query_count, None)))
        }

    @cached_property
    def ground_truth(self) -> GroundTruth:
        return GroundTruth((len(self.splits.query), len(self.splits.gallery)), self.device, **self.get_labels())

    def get_ignored_mask(self, rows: slice | Sequence[int] | np.ndarray) -> Tensor:
        """Return a mask (q, G), on `device`, of the gallery entries that the protocol ignores for queries `rows`."""
        return self.ground_truth.get_ignored_mask(
            rows if isinstance(rows, slice) else torch.tensor(list(rows), dtype=torch.int64, device=self.device)
        )

    def get_rerank_arguments(self, embedded: EmbeddingResult | None = None) -> dict[str, Any]:
        """Return the arguments of `rerank`, except for `method`."""
        embedded, settings, query_count = embedded or self.embedded, self.settings, len(self.splits.query)
        labels = self.get_labels()
        options = {"query": embedded.features[:query_count], "gallery": embedded.features[query_count:]}
        options |= {name: labels[name] for name in ("query_cams", "gallery_cams") if self.splits.has_cameras}
        options |= {name: getattr(settings, name) for name in ("k1", "k2", "jaccard_weight", "fused_original")}
        if embedded.masked is not None:
            options |= {"query_masked": embedded.masked[:query_count], "gallery_masked": embedded.masked[query_count:]}
        return {**options, "device": self.device}

    def create_ranking(self, method: str, embedded: EmbeddingResult | None = None) -> Ranking:
        rankings = self.rankings if self.rankings is not None and (embedded or self.embedded) is self.embedded else {}
        if method not in rankings:
            rankings[method] = rerank(method=method, **self.get_rerank_arguments(embedded))
        return rankings[method]

    def compute_scores(self, embedded: EmbeddingResult) -> dict[str, Scores]:
        """Score each method. Inside `use_process_group` the ranks share the work, and all must call this."""

        def create_ranking(method: str) -> Ranking:
            if get_world_size() == 1:
                return self.create_ranking(method, embedded)
            # It is not kept in `rankings`, which rank 0 reads alone.
            return rerank(method=method, distributed=True, **self.get_rerank_arguments(embedded))

        options = self.get_labels() | self.settings.get_scorer_options()
        return {
            method: replace(evaluate(create_ranking(method), **options), same_camera_rule=self.splits.has_cameras)
            for method in self.settings.list_methods(self.splits)
        }

    def count_pairs(self) -> PairCounts:
        query, gallery = np.split(self.embedded.features, [len(self.splits.query)])
        labels = {name: values for name, values in self.get_labels().items() if not name.endswith("clothes")}
        return PairCounts(query, gallery, **labels, device=self.device)

    def compute_tpr_at_fpr(self) -> dict[float, float]:
        """Return the rates for the plain distance, or an empty dict if there is only one identity."""
        if len({record.identity for record in self.splits.test}) < 2:
            return {}
        counts = self.count_pairs()
        rates = counts.compute_tpr_at_fpr()
        if not self.ground_truth.has_clothes:
            return rates
        blocks = self.create_ranking("none").blocks()
        genuine = torch.cat([distances[self.ground_truth.find_true_matches(rows)] for rows, distances in blocks])
        return {rate: float((genuine < counts.get_distance_at(rate)).double().mean()) for rate in rates}

    def format_heading(self) -> str:
        unit = "tracks" if self.settings.protocol == "tracklet" else "images"
        return f"{len(self.splits.query):,} queries, {len(self.splits.gallery):,} gallery {unit}"

    def format_rows(self) -> list[list[str]]:
        """Return a header row, and the scores of each method in percent."""
        return format_score_rows(self.as_dict(), self.settings.ranks)

    def format_table(self) -> str:
        return "\n".join(
            [f"{self.splits.name}: {self.format_heading()}", format_text_table(self.format_rows()), *self.notes]
        )

    def as_dict(self, query_rows: slice | np.ndarray | None = None) -> dict[str, dict[str, Any]]:
        """Return the scores of each method. With several splits, they are means, with standard deviations.

        With `query_rows`, the keys "ap" and "first_match" have those queries' values, which are None if skipped.
        """
        results = {}
        for method, scores in self.scores.items():
            results[method] = summarize_scores(
                [split.scores[method] for split in self.all_splits],
                [split.swapped_scores[method] for split in self.all_splits if split.swapped_scores],
                [split.splits.split_index for split in self.all_splits],
                self.settings.ranks,
            )
            if query_rows is not None:
                results[method] |= list_query_scores(scores, query_rows)
        return results

    def list_queries(self) -> list[dict[str, str]]:
        """Return the labels of each query, with its path below the directory that contains all test images."""
        depth = count_common_directories(record.path for record in self.splits.test)
        return [
            {"path": "/".join(record.path.parts[depth:]), "identity": record.identity, "camera": record.camera}
            for record in self.splits.query
        ]


def select_embeddings(embedded: EmbeddingResult, indices: Sequence[int]) -> EmbeddingResult:
    """Return the rows `indices` of `embedded`, without a copy if they are all its rows in order."""
    if np.array_equal(indices, np.arange(len(embedded.paths))):
        return embedded
    return replace(
        embedded,
        paths=[embedded.paths[index] for index in indices],
        features=embedded.features[indices],
        masked=None if embedded.masked is None else embedded.masked[indices],
    )


def _select_images(embedded: EmbeddingResult, protocol: ProtocolRows) -> EmbeddingResult:
    index_by_path = {path: index for index, path in enumerate(embedded.paths)}
    return select_embeddings(embedded, [index_by_path[record.path] for record in protocol.images.test])


def score_rows(
    protocol: ProtocolRows,
    embedded: EmbeddingResult,
    settings: EvaluationSettings,
    device: torch.device,
    duplicate_groups: list[int] | None,
    keep_rankings: bool = False,
) -> Evaluation:
    """Pool and score the features of `protocol.images.test`, to which `duplicate_groups` refers too."""
    groups = duplicate_groups and protocol.pool_duplicate_groups(duplicate_groups)
    result = Evaluation(protocol.rows, settings, protocol.pool_embeddings(embedded), device, duplicate_groups=groups)
    result.rankings = {} if keep_rankings else None
    result.scores = result.compute_scores(result.embedded)
    result.notes = replace(result.scores["none"], same_camera_rule=True).notes() + protocol.rows.notes
    result.notes += [] if protocol.rows.has_cameras else [NO_CAMERAS_NOTE]
    if settings.rerank == "all" and embedded.masked is None:
        result.notes.append("No masks were given: bar is left out, and bar-plus runs without them.")
    return result


def evaluate_model(
    embedder: Embedder,
    splits: Splits,
    settings: EvaluationSettings,
    other_splits: Sequence[Splits] = (),
    *,
    keep_rankings: bool = False,
) -> Evaluation:
    """Validate the data, embed each image once, and score every method that `settings` requests.

    `other_splits` are further splits of the same data set. The caller must check them for training identities.
    `keep_rankings` keeps the neighbor graphs in memory, so that a page need not re-rank again.
    """
    protocols = [apply_protocol(split, settings.protocol) for split in (splits, *other_splits)]
    for protocol in protocols:
        protocol.rows.check_scorable(clothes_changing=settings.protocol == "clothes-changing")
    record, allow = embedder.model.training_record, settings.allow_training_identities
    leak_notes = run_on_rank_zero(lambda: check_training_identities(record, splits, allow=allow))
    paths = list(dict.fromkeys(record.path for protocol in protocols for record in protocol.images.test))
    masks = settings.open_masks(replace(splits, query=[], gallery=[r for p in protocols for r in p.images.test]))
    gather_results(lambda: sum(1 for _ in read_all_images(get_local_shard(paths))))
    groups = run_on_rank_zero(
        lambda: [None if p.rows.has_cameras else group_near_duplicates(p.images) for p in protocols]
    )
    view_masks = masks if settings.uses_masked_view(splits) else None

    embedded = embedder.embed_files(paths, view_masks)
    result, *other_results = (
        score_rows(
            protocol, _select_images(embedded, protocol), settings, embedder.device, duplicate_groups, keep_rankings
        )
        for protocol, duplicate_groups in zip(protocols, groups, strict=True)
    )
    result.masks, result.other_splits = masks, other_results
    result.notes += leak_notes if embedder.model.was_trained else [UNTRAINED_MODEL_NOTE]
    if embedded.empty_masks:
        result.notes.append(f"{embedded.empty_masks:,} masks are empty; their images were used whole.")
    if masks and settings.stress:
        shuffled = shuffle_paths(paths)
        swapped = embedder.embed_files(shuffled, view_masks, read=create_swapping_reader(shuffled, masks))
        for split, protocol in zip(result.all_splits, protocols, strict=True):
            pooled = protocol.pool_embeddings(_select_images(swapped, protocol))
            split.swapped_scores = split.compute_scores(pooled)
        result.notes.append("swapped: mAP after each image's background is replaced by another's.")
    return result
