"""From a query's distances to its matches, with one decision for every re-ranking method."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..ranking.result import select_nearest
from .result import Match
from .snapshot import Candidates, StaleSnapshotError
from .store import GalleryStore


@dataclass
class MatchSelector:
    """Selects the `top_k` matches of each query in one search. It reads each record and image file at most once."""

    store: GalleryStore
    top_k: int
    threshold: float | None
    is_reranked: bool
    _templates: dict[int, Match] = field(default_factory=dict, init=False)  # by image id, without a distance

    def select_matches(self, candidates: Candidates) -> list[Match]:
        """Return the nearest candidates. Raise `StaleSnapshotError` if one of them has been removed."""
        distances, threshold = candidates.distances, self.threshold
        if threshold is not None and self.is_reranked:
            distances = _align_distances(distances, candidates.plain_distances.double() <= threshold, threshold)
        values, indices = (part[0] for part in select_nearest(distances[None], min(self.top_k, len(distances))))
        ids = candidates.ids[indices.numpy()].tolist()
        if missing_ids := [image_id for image_id in ids if image_id not in self._templates]:
            self._load_templates(missing_ids)
        return [
            replace(
                self._templates[image_id], distance=value, same_person=None if threshold is None else value <= threshold
            )
            for image_id, value in zip(ids, values.tolist(), strict=True)
        ]

    def _load_templates(self, ids: list[int]) -> None:
        with self.store.read() as transaction:
            records = transaction.read_records(ids)
        if len(records) < len(ids):
            raise StaleSnapshotError
        for image_id, record in records.items():
            path = record.locate_file(self.store.directory)
            self._templates[image_id] = Match(
                path,
                distance=0,
                same_person=None,
                identity=record.identity or None,
                camera=record.camera or None,
                changed=path is not None and record.differs_from(path),
                track=record.track or None,
            )


def _align_distances(distances: Tensor, is_accepted: Tensor, threshold: float) -> Tensor:
    """Map re-ranked `distances` to at most `threshold` where `is_accepted`, and above it elsewhere, keeping order."""
    distances = distances.double().clamp(min=0)
    return torch.where(is_accepted, threshold * distances / (1 + distances), threshold + 1e-6 + distances)
