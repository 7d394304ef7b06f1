"""Likely label errors: images whose neighbors agree on another identity, and identities that look like one person."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.records import JUNK_IDENTITY, Record
from ..ranking.knn.memory import get_max_block_entries

NEIGHBOR_COUNT = 10
MAX_RESULTS = 1000  # of each kind
_MARGIN_NEIGHBORS = 3
_MIN_VOTES = 2
_MIN_CANDIDATES, _CANDIDATE_FRACTION = 1000, 0.05
_MAX_DISTANCE_RATIO = 1.2
_EXAMPLE_COUNT = 4


@dataclass(frozen=True)
class SuspectImage:
    """An image whose nearest neighbors have another identity."""

    record: Record
    suggested_identity: str
    votes: int  # how many of the `neighbor_count` nearest images have `suggested_identity`
    neighbor_count: int
    score: float  # the vote share, times the margin by which those images are nearer than the labeled identity's
    suggested_examples: list[Record]  # the nearest images of `suggested_identity`
    labeled_examples: list[Record]  # the nearest other images of `record.identity`

    def as_dict(self) -> dict[str, Any]:
        names = "suggested_identity", "votes", "neighbor_count", "score"
        labels = {"path": str(self.record.path), "identity": self.record.identity}
        return labels | {name: getattr(self, name) for name in names}


@dataclass(frozen=True)
class SimilarIdentities:
    """Two identities whose images are about as near to each other as those of one person."""

    identities: tuple[str, str]
    distance: float  # the mean over the pairs with an image of each
    ratio: float  # `distance` divided by the mean distance within one identity


@dataclass(frozen=True)
class LabelErrors:
    """The suspects of each kind, most likely first."""

    images: list[SuspectImage] = field(default_factory=list)
    identities: list[SimilarIdentities] = field(default_factory=list)

    def as_dict(self) -> dict[str, Any]:
        return {"images": [image.as_dict() for image in self.images], "identities": [*map(asdict, self.identities)]}


def find_label_errors(records: Sequence[Record], features: np.ndarray, device: torch.device) -> LabelErrors:
    """Return up to `MAX_RESULTS` suspects of each kind, given features (N, D). Junk images are ignored."""
    row_by_path = {record.path: row for row, record in enumerate(records) if record.identity != JUNK_IDENTITY}
    records = [records[row] for row in row_by_path.values()]
    if len({record.identity for record in records}) < 2:
        return LabelErrors()
    labeled = _LabeledFeatures(records, torch.from_numpy(features[list(row_by_path.values())]).to(device))
    suspects = sorted(labeled.find_suspect_images(), key=lambda suspect: -suspect.score)
    return LabelErrors(suspects[:MAX_RESULTS], labeled.find_similar_identities())


class _LabeledFeatures:
    """Unit features (N, D) of C identities. Every distance is the squared Euclidean one, 2 - 2 cosine."""

    def __init__(self, records: Sequence[Record], features: Tensor) -> None:
        self.records, self.features, self.device = records, F.normalize(features.float(), dim=1), features.device
        self.names = sorted({record.identity for record in records})
        code_by_name = {name: code for code, name in enumerate(self.names)}
        self.codes = torch.tensor([code_by_name[record.identity] for record in records], device=self.device)
        self.sizes = self.codes.bincount()
        self.sums = self.features.new_zeros(len(self.names), features.shape[1]).index_add_(0, self.codes, self.features)

    def _split_rows(self, rows: Tensor, column_count: int) -> Sequence[Tensor]:
        return rows.split(max(1, min(1024, get_max_block_entries(None, self.device) // column_count)))

    def _select_candidates(self) -> Tensor:
        """Return the rows that are nearer to another identity's centroid than to that of their own, by most.

        This takes N x C products, and saves most of the N x N that the neighbors of every image would take.
        """
        centroids, margins = F.normalize(self.sums, dim=1), []
        for rows in self._split_rows(torch.arange(len(self.codes), device=self.device), len(centroids)):
            features, codes = self.features[rows], self.codes[rows]
            own_similarity = (F.normalize(self.sums[codes] - features, dim=1) * features).sum(1)
            other_similarity = (features @ centroids.T).scatter_(1, codes[:, None], -torch.inf).amax(1)
            # An identity with one image has nothing to compare with; `find_similar_identities` covers it.
            margins.append((other_similarity - own_similarity).masked_fill_(self.sizes[codes] < 2, -torch.inf))
        candidate_count = max(_MIN_CANDIDATES, int(_CANDIDATE_FRACTION * len(self.codes)))
        values, rows = torch.cat(margins).topk(min(candidate_count, len(self.codes)))
        return rows[values > 0]

    def find_suspect_images(self) -> Iterator[SuspectImage]:
        codes, sizes = self.codes.cpu().numpy(), self.sizes.cpu().numpy()
        rows_by_code = np.split(np.argsort(codes, kind="stable"), sizes.cumsum()[:-1])
        for rows in self._split_rows(self._select_candidates(), len(codes)):
            block = (self.features[rows] @ self.features.T).scatter_(1, rows[:, None], -torch.inf)
            neighbor_lists = block.topk(min(NEIGHBOR_COUNT, len(codes) - 1)).indices.cpu().numpy()
            for row, similarities, neighbors in zip(rows.tolist(), block.cpu().numpy(), neighbor_lists, strict=True):
                # Nearer neighbors weigh more, so that a small identity can outvote a large one behind it.
                weights = np.bincount(codes[neighbors], 1 / np.arange(2, len(neighbors) + 2))
                suggested_code = int(weights.argmax())
                voters = neighbors[: sizes[suggested_code]]
                supporters = voters[codes[voters] == suggested_code]
                if suggested_code == codes[row] or len(supporters) < max(_MIN_VOTES, len(voters) / 2):
                    continue
                peers = rows_by_code[codes[row]]
                peers = peers[np.argsort(-similarities[peers], kind="stable")][:-1]  # the last is `row` itself
                suggested, labeled = (similarities[group[:_MARGIN_NEIGHBORS]].mean() for group in (supporters, peers))
                if suggested > labeled:
                    yield SuspectImage(
                        self.records[row],
                        self.names[suggested_code],
                        len(supporters),
                        len(voters),
                        float(2 * (suggested - labeled) * len(supporters) / len(voters)),
                        [self.records[index] for index in supporters[:_EXAMPLE_COUNT]],
                        [self.records[index] for index in peers[:_EXAMPLE_COUNT]],
                    )

    def find_similar_identities(self) -> list[SimilarIdentities]:
        sizes, has_pairs = self.sizes.float(), self.sizes > 1
        if not has_pairs.any():
            return []
        # The squared norm of a sum of n unit vectors is n plus the cosines of their n (n - 1) ordered pairs.
        spreads = 2 - 2 * (self.sums.square().sum(1) - sizes) / (sizes * (sizes - 1)).clamp(min=1)
        median_spread = spreads[has_pairs].median().clamp(min=1e-6)
        spreads = torch.where(has_pairs, spreads, median_spread).maximum(median_spread)
        means, pairs = self.sums / sizes[:, None], {}
        for codes in self._split_rows(torch.arange(len(means), device=self.device), len(means)):
            similarities, nearest = (means[codes] @ means.T).scatter_(1, codes[:, None], -torch.inf).max(1)
            distances = (2 - 2 * similarities).clamp_(min=0)
            # The smaller spread counts, or a class of unrelated distractors would look like anyone.
            ratios = distances / spreads[codes].minimum(spreads[nearest])
            columns = (
                column.tolist() for column in (codes.minimum(nearest), codes.maximum(nearest), distances, ratios)
            )
            for first, second, distance, ratio in zip(*columns, strict=True):
                if ratio <= _MAX_DISTANCE_RATIO:
                    pairs[first, second] = SimilarIdentities((self.names[first], self.names[second]), distance, ratio)
        return sorted(pairs.values(), key=lambda pair: pair.ratio)[:MAX_RESULTS]
