"""The features of a gallery at one revision, and the distances of a query to them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..ranking.candidate_bar_plus import rerank_candidates
from ..ranking.knn.spaces import FeatureSpace
from ..ranking.knn.subspace import reduce_dimensions
from ..ranking.methods import rerank
from ..ranking.online import GalleryGraph
from ..ranking.online_bar_plus import OnlineBarPlus
from ..utils.matmul import compute_dot_products
from . import store
from .database import Ids, Transaction, View
from .store import GalleryStore

METHODS = ("none", "k-reciprocal", "bar", "bar-plus")
_MIN_CANDIDATES = 500
_SAMPLE_SIZE = 6000  # images from which bar-plus learns the cameras of a large gallery
_MAX_UNINDEXED_CHANGES = 4096


@dataclass(frozen=True)
class Query:
    """One or several images of one person: unit features (n, D) for each view, and n cameras that may be empty."""

    views: Sequence[Tensor]
    cameras: Sequence[str]

    def get_mean(self, view_index: int = 0) -> Tensor:
        """Return the mean (D,), whose product with a feature is the mean similarity of the query's images."""
        return self.views[view_index].mean(0)


class Candidates(NamedTuple):
    """Gallery images with their distances to a query, after and before re-ranking."""

    ids: Ids
    distances: Tensor
    plain_distances: Tensor


class Snapshot(ABC):
    """The state that searches use. It does not change, except that re-rankers are fitted on first use."""

    def __init__(self, gallery_store: GalleryStore, transaction: Transaction, previous: "Snapshot | None") -> None:
        self._store, self.generation, self.state = gallery_store, gallery_store.generation, transaction.state
        self._fitted: dict[str, Any] = (
            previous._fitted if previous and previous.state.revision == self.state.revision else {}
        )

    @abstractmethod
    def rank(self, queries: Sequence[Query], method: str, top_k: int) -> Iterator[Candidates]:
        """Yield the candidates of each query. Raise `StaleSnapshotError` if data that it needs has been removed."""

    @abstractmethod
    def list_ids(self) -> Ids:
        """Return the ascending ids of all images."""

    def _get_fitted[T](self, method: str, fit: Callable[[], dict[str, np.ndarray]], deserialize: Callable[..., T]) -> T:
        if method not in self._fitted:
            if (arrays := self._store.load_fitted(method, self.generation, self.state.revision)) is None:
                arrays = fit()
                self._store.save_fitted(method, self.generation, self.state.revision, arrays)
            self._fitted[method] = deserialize(arrays)
        return self._fitted[method]

    def _read_cameras(self, ids: Ids) -> list[str]:
        with self._store.read() as transaction:
            records = transaction.read_records(ids)
        if len(records) < len(ids):
            raise StaleSnapshotError
        return [record.camera for record in records.values()]


class StaleSnapshotError(Exception):
    """Another process has removed an image that a search needs, so the search must be repeated."""


def load_snapshot(gallery_store: GalleryStore, previous: Snapshot | None, with_masks: bool) -> Snapshot:
    """Return the current snapshot, reading only what `previous` lacks."""
    with gallery_store.read() as transaction:
        state = transaction.state
        if previous and previous.generation != gallery_store.generation:
            previous = None
        if state.has_codes and state.image_count > store.MAX_EXACT_SIZE:
            return _QuantizedSnapshot(gallery_store, transaction, previous)
        return _ExactSnapshot(gallery_store, transaction, previous, state.views[: 1 + with_masks])


class _ExactSnapshot(Snapshot):
    """Holds all features in memory."""

    def __init__(
        self, gallery_store: GalleryStore, transaction: Transaction, previous: Snapshot | None, views: list[View]
    ) -> None:
        super().__init__(gallery_store, transaction, previous)
        self._ids: Ids
        self._views: list[Tensor]
        if not isinstance(previous, _ExactSnapshot) or len(previous._views) < len(views) or not len(previous._ids):
            self._ids = transaction.list_ids()
            self._views = [torch.from_numpy(transaction.read_features(self._ids, view)[1]) for view in views]
        elif previous.state.revision == self.state.revision:
            self._ids, self._views = previous._ids, previous._views
        else:
            self._ids = transaction.list_ids()
            is_kept = np.isin(previous._ids, self._ids, assume_unique=True)
            rows = slice(None) if is_kept.all() else torch.from_numpy(is_kept)
            new_ids = self._ids[is_kept.sum() :]
            self._views = [
                torch.cat([features[rows], torch.from_numpy(transaction.read_features(new_ids, view)[1])])
                for view, features in zip(self.state.views, previous._views, strict=False)
            ]

    def rank(self, queries: Sequence[Query], method: str, top_k: int) -> Iterator[Candidates]:
        for start in range(0, len(queries), 64):
            block = queries[start : start + 64]
            similarities = [
                compute_dot_products(torch.stack([query.get_mean(index) for query in block]), self._views[index])
                for index in range(len(block[0].views))
            ]
            for query, *rows in zip(block, *similarities, strict=True):
                plain_distances = _convert_to_distance(rows[0])
                distances = plain_distances if method == "none" else self._rerank(query, rows, method)
                yield Candidates(self._ids, distances, plain_distances)

    def list_ids(self) -> Ids:
        return self._ids

    def _rerank(self, query: Query, similarities: list[Tensor], method: str) -> Tensor:
        if method == "bar-plus":

            def fit_bar_plus() -> dict[str, np.ndarray]:
                return OnlineBarPlus.fit(self._views[0], self._read_cameras(self._ids)).serialize()

            ranker = self._get_fitted(method, fit_bar_plus, OnlineBarPlus.deserialize)
            return ranker.compute_distances(query.views[0], query.cameras)

        def fit_graph() -> dict[str, np.ndarray]:
            views = [reduce_dimensions(view) for view in self._views[: len(similarities)]]
            return GalleryGraph.from_space(FeatureSpace(views, [1] * len(views))).to_arrays()

        cosines = [row / query.get_mean(index).norm().clamp(min=1e-12) for index, row in enumerate(similarities)]
        graph = self._get_fitted(method, fit_graph, GalleryGraph.from_arrays)
        return graph.compute_distances(torch.stack(cosines).mean(0), cosines[0], FeatureSpace(self._views[:1]))


class _QuantizedSnapshot(Snapshot):
    """Holds FAISS's codes, and the features of the images that were added after those were loaded."""

    def __init__(self, gallery_store: GalleryStore, transaction: Transaction, previous: Snapshot | None) -> None:
        from .faiss_index import CandidateIndex

        super().__init__(gallery_store, transaction, previous)
        self._index: CandidateIndex
        self._index_revision: int
        self._recent: tuple[Ids, np.ndarray]
        if (
            isinstance(previous, _QuantizedSnapshot)
            and self.state.revision - previous._index_revision <= _MAX_UNINDEXED_CHANGES
        ):
            self._index, self._index_revision = previous._index, previous._index_revision
            if previous.state.revision == self.state.revision:
                self._recent = previous._recent
                return
        else:
            self._index = CandidateIndex(transaction.read_setting("codebook"), transaction.iterate_codes())
            self._index_revision = self.state.revision
        self._recent = transaction.read_features(transaction.list_ids(int(self._index.ids[-1])))

    def rank(self, queries: Sequence[Query], method: str, top_k: int) -> Iterator[Candidates]:
        """Rank and re-rank only the candidates that FAISS returns for each query."""
        for query in queries:
            ids, views = self._read_candidates(query, max(_MIN_CANDIDATES, 10 * top_k))
            plain_distances = _convert_to_distance(views[0] @ query.get_mean())
            if method == "none":
                distances = plain_distances
            elif method == "bar-plus":
                distances = self._rerank_bar_plus(query, ids, views[0])
            else:
                means = [F.normalize(query.get_mean(index)[None]) for index in range(len(views))]
                masked: dict[str, Any] = {"query_masked": means[1], "gallery_masked": views[1]} if means[1:] else {}
                distances = torch.from_numpy(np.asarray(rerank(means[0], views[0], method, device="cpu", **masked))[0])
            yield Candidates(ids, distances, plain_distances)

    def list_ids(self) -> Ids:
        with self._store.read() as transaction:
            return transaction.select_existing(np.concatenate([self._index.ids, self._recent[0]]))

    def _read_candidates(self, query: Query, count: int) -> tuple[Ids, list[Tensor]]:
        vector, (recent_ids, recent_features) = query.get_mean().numpy(), self._recent
        removed_count = len(self._index.ids) + len(recent_ids) - self.state.image_count
        indexed_ids = self._index.find_candidates(vector, count + removed_count)
        nearest_recent_ids = recent_ids[np.argsort(-recent_features @ vector)[:count]]
        with self._store.read() as transaction:
            indexed_ids = transaction.select_existing(indexed_ids)[:count]
            ids = np.sort(np.concatenate([indexed_ids, nearest_recent_ids]))
            views = [transaction.read_features(ids, view) for view in self.state.views[: len(query.views)]]
        if len(views[0][0]) == 0:
            raise StaleSnapshotError
        return views[0][0], [torch.from_numpy(features) for _, features in views]

    def _rerank_bar_plus(self, query: Query, ids: Ids, features: Tensor) -> Tensor:
        def fit_on_sample() -> dict[str, np.ndarray]:
            all_ids = np.concatenate([self._index.ids, self._recent[0]])
            sample_ids = np.random.default_rng(0).choice(all_ids, min(len(all_ids), _SAMPLE_SIZE), replace=False)
            with self._store.read() as transaction:
                sample_ids, sample = transaction.read_features(np.sort(sample_ids))
            return OnlineBarPlus.fit(torch.from_numpy(sample), self._read_cameras(sample_ids)).serialize()

        fitted = self._get_fitted("bar-plus", fit_on_sample, OnlineBarPlus.deserialize)
        return rerank_candidates(fitted, query.views[0], query.cameras, features, self._read_cameras(ids))


def _convert_to_distance(similarity: Tensor) -> Tensor:
    """Return the squared Euclidean distance of unit vectors with the given cosine `similarity`."""
    return (2 - 2 * similarity).clamp(min=0)
