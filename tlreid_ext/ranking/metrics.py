"""CMC, mAP and mINP, by counting what precedes each true match. Nothing sorts a whole row.

With a query's n true matches at ranks r_1 < ... < r_n (from 1):

    AP  = mean of j / r_j                    ranks 1 and 3: (1/1 + 2/3) / 2 = 0.833
    AP by the trapezoid rule averages each j / r_j with the precision just before it, (j - 1) / (r_j - 1), or 1 at
    rank 1                                   ranks 1 and 3: (1 + (1/2 + 2/3) / 2) / 2 = 0.792
    INP = n / r_n                            ranks 1 and 3: 0.667
    CMC at k is the fraction of queries with r_1 <= k.

A false match at the same distance as a true match counts as ahead of it. Images with identity -1 are junk: they are
neither true nor false matches.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..errors import UserError, make_unknown_name_error
from .ground_truth import GroundTruth
from .inputs import Array, convert_to_matrix
from .knn.sparse import CSRMatrix
from .labels import JUNK_CODE
from .result import Ranking

AP_RULES = ("torchreid", "trapezoid")
_CUHK03_DRAWS = 100
_MIN_REPORTED_TIE_GAIN = 5e-4


@dataclass(frozen=True)
class Scores:
    """The result of `evaluate`. Scores are fractions, averaged over the queries that have a true match.

    Attributes:
        mAP: The mean average precision.
        mINP: The mean inverse negative penalty.
        cmc: The CMC curve, shape (max_rank,). `cmc[0]` is Rank-1.
        skipped_queries: The number of queries without a true match.
        same_camera_rule: Whether true matches from the query's own camera were excluded.
        ap: The AP of each query, shape (Q,), with NaN for skipped ones.
        first_match: The rank, from 1, of each query's first true match, shape (Q,), with 0 for skipped ones.
        junk_images: The number of gallery images with identity -1.
        tie_gain: The increase of `mAP` if true matches won every tie.

    Example:
        >>> import tlreid_ext
        >>> scores = tlreid_ext.evaluate([[0.1, 0.2]], ["Ana"], ["Ben", "Ana"])
        >>> scores.mAP, scores.first_match.tolist()
        (0.5, [2])
    """

    mAP: float
    mINP: float
    cmc: NDArray[np.float64]
    skipped_queries: int
    same_camera_rule: bool
    ap: NDArray[np.float64]
    first_match: NDArray[np.int64]
    junk_images: int = 0
    tie_gain: float = 0.0

    def notes(self) -> list[str]:
        """Return sentences on what the scores omit: skipped queries, junk images, ties and missing cameras."""
        notes = []
        if self.skipped_queries:
            notes.append(
                f"{self.skipped_queries:,} of {len(self.ap):,} queries have no match in the gallery and are not scored."
            )
        if self.junk_images:
            notes.append(f"{self.junk_images:,} junk images (identity -1) are left out.")
        if self.tie_gain >= _MIN_REPORTED_TIE_GAIN:
            notes.append(
                f"Equal distances move the score: mAP is {self.mAP:.1%} with ties counted against the true match, "
                f"as here, and {self.mAP + self.tie_gain:.1%} with ties counted for it."
            )
        if not self.same_camera_rule:
            notes.append("Scored without the same-camera rule: there are no camera ids, or only one camera.")
        return notes

    def as_dict(self, ranks: tuple[int, ...] = (1, 5, 10, 20)) -> dict[str, object]:
        return {
            "mAP": self.mAP,
            **{f"rank{rank}": float(self.cmc[rank - 1]) for rank in sorted({1, *ranks}) if rank <= len(self.cmc)},
            "mINP": self.mINP,
            "queries": len(self.ap),
            "skipped_queries": self.skipped_queries,
            "same_camera_rule": self.same_camera_rule,
            "cmc": self.cmc.tolist(),
        }


def evaluate(
    ranking: Ranking | Array,
    query_ids: Array,
    gallery_ids: Array,
    query_cams: Array = None,
    gallery_cams: Array = None,
    *,
    query_clothes: Array = None,
    gallery_clothes: Array = None,
    max_rank: int = 50,
    ap_rule: str = "torchreid",
    cuhk03: bool = False,
) -> Scores:
    """Compute CMC, mAP and mINP. Labels may be numbers or text.

    For the multi-query and tracklet protocols, rank the result of [`pool_features`][tlreid_ext.pool_features].

    Args:
        ranking: A `Ranking`, or distances of shape (Q, G).
        query_ids: Identities, shape (Q,).
        gallery_ids: Identities, shape (G,). Images with identity -1 are ignored.
        query_cams: Camera ids, shape (Q,). True matches from the query's own camera are ignored.
        gallery_cams: Camera ids, shape (G,).
        query_clothes: Clothes ids, shape (Q,), for the clothes-changing protocol. True matches in the query's own
            clothes are ignored. The ids need only be unique within an identity.
        gallery_clothes: Clothes ids, shape (G,).
        max_rank: The length of the CMC curve.
        ap_rule: "torchreid", or "trapezoid" for the original rule of Market-1501.
        cuhk03: Whether the CMC curve is that of galleries with one image of each identity, over 100 seeded samples.

    Returns:
        The scores.

    Raises:
        UserError: If a shape or label is invalid, a distance is NaN, or no query has a true match.

    Example:
        >>> import tlreid_ext
        >>> round(tlreid_ext.evaluate([[0.1, 0.2, 0.3]], [7], [7, 8, 7]).mAP, 3)
        0.833
    """
    if not isinstance(ranking, Ranking):
        ranking = Ranking.from_matrix(convert_to_matrix("the distances", ranking))
    labels = query_ids, gallery_ids, query_cams, gallery_cams, query_clothes, gallery_clothes
    scorer = Scorer(GroundTruth(ranking.shape, ranking.device, *labels), max_rank, ap_rule, cuhk03)
    scorer.summaries = ranking.map_blocks(scorer.summarize_block, is_thread_safe=True)
    return scorer.compute_scores()


class Scorer:
    """Accumulates the blocks of a ranking, in order. The options are those of `evaluate`."""

    def __init__(
        self, truth: GroundTruth, max_rank: int = 50, ap_rule: str = "torchreid", cuhk03: bool = False
    ) -> None:
        if ap_rule not in AP_RULES:
            raise make_unknown_name_error("AP rule", ap_rule, AP_RULES)
        if not 1 <= max_rank <= 1_000_000:
            raise UserError(f"max_rank must be between 1 and 1,000,000, got {max_rank}")
        self._truth, self._max_rank, self._ap_rule, self._cuhk03 = truth, max_rank, ap_rule, cuhk03
        self.summaries: list[list[np.ndarray]] = []

    def add_block(self, rows: slice, distances: Tensor) -> None:
        self.summaries.append(self.summarize_block(rows, distances))

    def summarize_block(self, rows: slice, distances: Tensor) -> list[np.ndarray]:
        """Score the queries `rows`, whose contiguous `distances` (q, G) are not modified."""
        truth, query_ids = self._truth, self._truth.query_ids[rows]
        matches, counts = _gather_match_distances(distances, *truth.find_true_matches(rows))
        ranks, best_ranks = _compute_ranks(distances, matches, counts, query_ids, truth.gallery_ids)
        best_ap = _compute_query_scores(best_ranks, counts, self._ap_rule)[0]
        curve = distances.new_zeros(1, (self._max_rank + 1) * self._cuhk03, dtype=torch.float64)
        if self._cuhk03:
            _add_single_shot_ranks(curve[0], distances, matches, counts, query_ids, truth.images_by_identity)
        return [part.cpu().numpy() for part in (*_compute_query_scores(ranks, counts, self._ap_rule), best_ap, curve)]

    def compute_scores(self) -> Scores:
        truth, max_rank = self._truth, self._max_rank
        ap, inp, first, best_ap, curves = map(np.concatenate, zip(*self.summaries, strict=True))
        is_scored = first > 0
        if not is_scored.any():
            where = "from another camera " * truth.has_cameras + "in other clothes " * truth.has_clothes
            raise UserError(
                f"no query has an image of its identity {where}in the gallery, so there is nothing to score"
            )
        first_ranks = np.minimum(first[is_scored] - 1, max_rank)
        hits = curves.sum(0) if self._cuhk03 else np.bincount(first_ranks, minlength=max_rank)
        return Scores(
            mAP=float(ap[is_scored].mean()),
            mINP=float(inp[is_scored].mean()),
            cmc=hits[:max_rank].cumsum() / is_scored.sum(),
            skipped_queries=int((~is_scored).sum()),
            same_camera_rule=truth.has_cameras,
            ap=ap,
            first_match=first,
            junk_images=int((truth.gallery_ids == JUNK_CODE).sum()),
            tie_gain=float((best_ap - ap)[is_scored].mean()),
        )


def _gather_match_distances(distances: Tensor, row: Tensor, column: Tensor) -> tuple[Tensor, Tensor]:
    """Return the true matches' sorted distances (q, P), padded with infinity to a power of 2, and their counts."""
    counts = row.bincount(minlength=len(distances))
    padded = distances.new_full((len(distances), 1 << int(counts.max()).bit_length()), torch.inf)
    positions = torch.arange(len(row), device=row.device) - (counts.cumsum(0) - counts)[row]
    padded[row, positions] = distances[row, column]
    return padded.sort(dim=1).values, counts


def _compute_ranks(
    distances: Tensor, matches: Tensor, counts: Tensor, query_ids: Tensor, gallery_ids: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the rank (q, P) of each true match, from 1: if it loses every tie, and if it wins every tie."""
    if distances.amax().isnan():
        raise UserError("the distances hold NaN")
    width = matches.shape[1]
    last = matches.gather(1, (counts[:, None] - 1).clamp(min=0)).masked_fill_(counts[:, None] == 0, -torch.inf)
    # Only false matches that precede a true one are visited. Temporaries are freed early, as each is a block's size.
    is_candidate = (distances <= last).logical_and_(gallery_ids != query_ids[:, None])
    cell = is_candidate.logical_and_(gallery_ids != JUNK_CODE).view(-1).nonzero()[:, 0]
    values, flat = distances.view(-1).index_select(0, cell), matches.view(-1)
    slot = (cell // distances.shape[1]).mul_(width)  # becomes the index in `flat` of the first match that is not closer
    if len(cell) > distances.numel() // 4:
        slot += torch.searchsorted(matches, distances, out_int32=True).view(-1).index_select(0, cell)
    else:
        for power in reversed(range(width.bit_length() - 1)):
            slot.add_(flat[2**power - 1 :].index_select(0, slot) < values, alpha=2**power)
    del cell
    # Each match has two counters: for closer images, and for tied ones, which go to the first of equal matches.
    is_tied = flat.index_select(0, slot) == values
    counters = slot.new_zeros(2 * len(flat)).scatter_add_(
        0, slot.mul_(2).add_(is_tied), slot.new_ones(1).expand_as(slot)
    )
    closer, tied = counters.view(*matches.shape, 2).unbind(2)
    ranks = (closer + tied + 1).cumsum(1)
    return ranks, ranks - tied.gather(1, torch.searchsorted(matches, matches))


def _compute_query_scores(ranks: Tensor, counts: Tensor, ap_rule: str) -> tuple[Tensor, Tensor, Tensor]:
    """Return AP, INP and the rank of the first true match, each of shape (q,)."""
    match_number = torch.arange(1, ranks.shape[1] + 1, device=ranks.device, dtype=torch.float64)
    precision = match_number / ranks
    inp = precision.gather(1, (counts[:, None] - 1).clamp(min=0))[:, 0]
    if ap_rule == "trapezoid":
        precision = (precision + torch.where(ranks > 1, (match_number - 1) / (ranks - 1), 1)) / 2
    return (precision * (match_number <= counts[:, None])).sum(1) / counts, inp, ranks[:, 0] * (counts > 0)


def _add_single_shot_ranks(
    curve: Tensor, distances: Tensor, matches: Tensor, counts: Tensor, query_ids: Tensor, images_by_identity: CSRMatrix
) -> None:
    """Add to `curve` the rank of each true match among one sampled image of every other identity (CUHK03)."""
    identities = images_by_identity.get_row_lengths().nonzero()[:, 0]
    sizes = images_by_identity.get_row_lengths()[identities]
    is_match = torch.arange(matches.shape[1], device=counts.device) < counts[:, None]
    weights = is_match.double() / (counts[:, None].clamp(min=1) * _CUHK03_DRAWS)
    draws = torch.rand(_CUHK03_DRAWS, len(identities), generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    for draw in draws.to(counts.device):
        false_distances = distances[
            :, images_by_identity.columns[images_by_identity.offsets[identities] + (draw * sizes).long()]
        ]
        slots = torch.searchsorted(matches, false_distances)
        preceding_counts = torch.zeros_like(matches, dtype=torch.int64).scatter_add_(
            1, slots, (identities != query_ids[:, None]).long()
        )
        curve.scatter_add_(0, preceding_counts.cumsum(1).clamp_(max=len(curve) - 1).flatten(), weights.flatten())
