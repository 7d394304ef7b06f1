"""The public interface of a gallery: enrolling, removing and finding people."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from ..data.file_names import parse_cameras
from ..data.images import log_skipped
from ..data.reader import read_images
from ..embedding.embedder import Embedder
from ..embedding.inputs import collect_images, iterate_images
from ..errors import UserError, make_unknown_name_error
from ..masks.store import MaskStore
from ..ranking.calibration import DEFAULT_RATE, SearchThreshold
from ..ranking.inputs import Array, stack_normalized
from ..ranking.result import check_dense
from ..utils.files import PathLike, lock_directory
from ..utils.log import logger
from ..utils.outputs import GALLERY, check_output
from . import editing
from .database import GalleryState
from .decisions import calibrate_gallery, get_search_threshold
from .editing import MODEL_MISMATCH_MESSAGE
from .indexing import index_images
from .matching import MatchSelector
from .records import ImageRecord
from .result import SearchResult
from .snapshot import METHODS, Query, Snapshot, StaleSnapshotError, load_snapshot
from .store import MANIFEST, GalleryStore, create_gallery

_IDENTIFICATION_TOP_K = 50


class Gallery:
    """A stored gallery of images, with the model that embedded them.

    Every call sees what other processes have written. A change is durable when its call returns.

    Args:
        directory: A directory that `Gallery.create`, `Gallery.index` or `tlreid index` wrote.
        precision: The float type in which images are embedded. "auto" is the one that the gallery was indexed with.
        **options: `device` and `cache`, as for `Embedder`.

    Raises:
        UserError: If `directory` holds no gallery, or a damaged one.

    Example:
        >>> from tlreid_ext import Embedder, Gallery
        >>> gallery = Gallery.index("crops", "example-gallery", Embedder.load("model.pth"))
        >>> (result,) = gallery.search("query.jpg", top_k=3)
        >>> len(result.nearest)
        3
    """

    def __init__(self, directory: PathLike, *, precision: str = "auto", **options: Any) -> None:
        self._store, self._options = GalleryStore(directory), options
        stored_precision = self._read_state().precision
        self._precision = stored_precision if precision == "auto" else precision
        self._snapshot: Snapshot | None = None
        self._manual_threshold: float | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_snapshot": None}

    @classmethod
    def create(cls, output_directory: PathLike, embedder: Embedder) -> Self:
        """Create an empty gallery. If one of the same model is there already, open it and keep its images.

        Args:
            output_directory: The gallery's directory.
            embedder: The embedder, whose model, precision and calibration are stored in the gallery.

        Raises:
            UserError: If the directory holds a gallery of another model.

        Example:
            >>> from tlreid_ext import Embedder, Gallery
            >>> gallery = Gallery.create("staff", Embedder.load("model.pth"))
            >>> gallery.add_images(["query.jpg", "other.jpg"], identity=["Ana", "Ben"], camera="door")
            >>> gallery.search("query.jpg")[0].nearest[0].identity
            'Ana'
            >>> gallery.remove_identity("Ana"), len(gallery)
            (1, 1)
        """
        directory = Path(output_directory).expanduser()
        check_output(directory, GALLERY)
        with lock_directory(directory):
            if (directory / MANIFEST).exists():
                existing = GalleryStore(directory)
                existing.check_model(embedder.model)
                existing.migrate()
                with existing.write() as transaction:
                    editing.adopt_settings(transaction, embedder)
            else:
                create_gallery(directory, embedder.model, partial(editing.adopt_settings, embedder=embedder))
        embedder.optimize()
        gallery = cls(directory)
        gallery.embedder = embedder
        return gallery

    @classmethod
    def index(cls, images: PathLike, directory: PathLike, embedder: Embedder, masks: PathLike | None = None) -> Self:
        """Create or update a gallery, and return it. Unreadable images are logged and skipped.

        Args:
            images: A directory or a CSV list, whose labels are stored. Only new and changed files are embedded.
            directory: The gallery's directory.
            embedder: The embedder, whose model, precision and calibration are stored in the gallery.
            masks: The directory of the images' masks, which `rerank="bar"` requires.

        Raises:
            UserError: If no image is readable, or the existing gallery differs in its model or its use of masks.
        """
        image_set = read_images(images, mask_directories=[masks], log_summary=False)
        source, mask_directory = Path(images).expanduser(), Path(masks) if masks else None
        report = index_images(source, image_set.records, Path(directory).expanduser(), embedder, mask_directory)
        log_skipped(report.skipped)
        report.log_unavailable()
        return cls(directory, device=embedder.device)

    def __len__(self) -> int:
        """Return the number of images."""
        return self._read_state().image_count

    @cached_property
    def embedder(self) -> Embedder:
        """The embedder for queries and new images, which uses the gallery's model."""
        return Embedder(self._store.load_model(), precision=self._precision, **self._options)

    @property
    def threshold(self) -> float | None:
        """The largest distance that counts as the same person, or None if no calibration supports the gallery's size.

        Assigning a distance overrides the calibration for this object, with no stated false-match rate.
        """
        return self._get_threshold(self._read_state()).distance

    @threshold.setter
    def threshold(self, distance: float | None) -> None:
        if distance is not None and not distance >= 0:
            raise UserError(f"threshold must be a distance of at least 0, or None, got {distance}")
        self._manual_threshold = distance

    def add_images(
        self, images: Any, identity: Any = None, camera: Any = None, track: Any = None, *, bgr: bool = False
    ) -> None:
        """Embed and add images, all or none. A file that is in the gallery already replaces its earlier entry.

        Args:
            images: Images in any form that an `Embedder` accepts. Of an array, only the features are stored.
            identity: The person's name, or one name for each image. Labels are stored as text. The default is the
                label that a directory or a CSV list gives.
            camera: The camera, likewise. A Market-style file name also gives it.
            track: The track, likewise.
            bgr: Whether arrays and tensors are in OpenCV's BGR order.

        Raises:
            UserError: If an image is unreadable, or a list of labels has the wrong length.
        """
        records, features = editing.embed_images(images, self.embedder, self._store.directory, bgr=bgr)
        self._insert_images(editing.apply_labels(records, identity=identity, camera=camera, track=track), features)

    def add_features(self, features: Array, identity: Any = None, camera: Any = None, track: Any = None) -> None:
        """Add features (N, D) that `embedder` has computed, with labels as for `add_images`.

        Raises:
            UserError: If D differs from the gallery's, or a list of labels has the wrong length.
        """
        records = editing.apply_labels([ImageRecord()] * len(features), identity=identity, camera=camera, track=track)
        if records:
            unit_features = stack_normalized(torch.device("cpu"), features=features).numpy()
            if unit_features.shape[1] != (self._read_state().width or self.embedder.feature_dim):
                raise UserError(MODEL_MISMATCH_MESSAGE)
            self._insert_images(records, unit_features)

    def remove_identity(self, identity: Any) -> int:
        """Erase a person's images from the gallery and the feature cache. The image files stay.

        Returns:
            The number of images that were removed, which is 0 for an unknown `identity`.
        """
        with self._store.write() as transaction:
            records = editing.find_by_identity(transaction, identity)
            editing.erase_images(transaction, records)
        return len(records)

    def remove(self, *targets: PathLike) -> int:
        """Erase images from the gallery and the feature cache, all or none. The image files stay.

        Args:
            *targets: Identities, or paths of images or directories, which need not exist. Text is an identity if the
                gallery has one of that name, and a `Path` is always a path.

        Returns:
            The number of images that were removed.

        Raises:
            UserError: If a target matches no image.
        """
        with self._store.write() as transaction:
            records: dict[int, ImageRecord] = {}
            for target in targets:
                matches = {} if isinstance(target, os.PathLike) else editing.find_by_identity(transaction, target)
                if not matches and str(target):
                    matches = editing.find_by_path(transaction, self._store.directory, os.path.expanduser(str(target)))
                if not matches:
                    raise UserError(
                        f"{self._store.directory} has no identity, image or directory {str(target)!r}, so nothing "
                        "was removed; check its spelling"
                    )
                records |= matches
            editing.erase_images(transaction, records)
        return len(records)

    def calibrate(self, false_match_rate: float = DEFAULT_RATE) -> str:
        """Calibrate on the gallery's own identities, and store the result.

        Args:
            false_match_rate: The share of searches for a person outside the gallery that may return a match.

        Returns:
            A description of the threshold.

        Raises:
            UserError: If the gallery has too few identities for that rate. The message says how many it needs.
        """
        calibration = calibrate_gallery(self._store, false_match_rate)
        with self._store.write() as transaction:
            transaction.state.own_calibration = calibration
        return get_search_threshold(transaction.state).note

    def identify_images(
        self, images: Any, camera: Any = None, *, rerank: str = "none", combine: bool = False, bgr: bool = False
    ) -> list[str | None]:
        """Return for each image the identity of its nearest match, or None for an unknown person.

        If no calibration supports the gallery's size, the gallery first calibrates on itself.

        Args:
            images: The queries, in any form that an `Embedder` accepts.
            camera: As for `search`.
            rerank: The method that chooses among several matching identities.
            combine: As for `search`.
            bgr: As for `search`.

        Raises:
            UserError: If there is no threshold, and too few identities to find one. The message says what is needed.
        """
        state = self._read_state()
        if state.identity_count and (threshold := self._get_threshold(state)).distance is None:
            calibration = state.own_calibration or state.model_calibration
            rate = calibration.false_match_rate if calibration else DEFAULT_RATE
            try:
                logger.info(f"Calibrated {self._store.directory} on its own identities: {self.calibrate(rate)}.")
            except UserError as error:
                raise UserError(f"cannot identify: {threshold.note if calibration else error}") from error
        results = self.search(images, _IDENTIFICATION_TOP_K, rerank, camera=camera, combine=combine, bgr=bgr)
        for result in results:  # a writer may have outgrown the calibration since it was checked
            if any(match.identity and match.same_person is None for match in result.nearest):
                raise UserError(f"cannot identify: {result.note}")
        return [result.identity for result in results]

    def search(
        self,
        images: Any,
        top_k: int = 10,
        rerank: str = "none",
        masks: PathLike | None = None,
        *,
        camera: Any = None,
        combine: bool = False,
        bgr: bool = False,
    ) -> list[SearchResult]:
        """Return the nearest gallery images of each query.

        Args:
            images: The queries, in any form that an `Embedder` accepts. "bar" requires files.
            top_k: The number of matches per query.
            rerank: "none", "k-reciprocal", "bar" or "bar-plus". Each query is re-ranked independently of the others.
            masks: The directory of the queries' masks, for "bar".
            camera: The queries' camera, or one for each, for "bar-plus". The default is the one that a CSV list or a
                Market-style file name gives. It need not be a camera of the gallery.
            combine: Whether all images show one person and form one query.
            bgr: Whether arrays and tensors are in OpenCV's BGR order.

        Returns:
            One result per query, in input order.

        Raises:
            UserError: If a query is unreadable, or "bar" lacks the masks of the queries or of the gallery.
        """
        self.check_rerank_method(rerank, masks)
        if rerank == "bar":
            paths = collect_images(images)
            if not all(isinstance(path, str | os.PathLike) for path in paths):
                raise UserError("bar finds each query's mask by its path, so give the queries as files")
            if not (paths := [Path(path) for path in paths]):
                return []
            mask_store = MaskStore.locate(masks or "", paths)
            mask_store.check(paths)
            embedded = self.embedder.embed_files(paths, mask_store)
            return self.search_features(embedded.features, top_k, rerank, embedded.masked, combine=combine)
        if rerank == "bar-plus" and camera is None:
            images, camera = _infer_cameras(images)
        return self.search_features(self.embedder(images, bgr=bgr), top_k, rerank, camera=camera, combine=combine)

    def check_rerank_method(self, rerank: str, masks: object) -> None:
        """Raise `UserError` if the method `rerank` is unknown, or lacks the masks that it requires."""
        if rerank not in METHODS:
            raise make_unknown_name_error("search method", rerank, METHODS)
        if rerank == "bar" and not self._read_state().has_masks:
            raise UserError("bar needs a gallery that was indexed with --masks")
        if rerank == "bar" and masks is None:
            raise UserError("bar needs the queries' masks; give --masks")

    def search_features(
        self,
        features: Array,
        top_k: int = 10,
        rerank: str = "none",
        masked: Array = None,
        *,
        camera: Any = None,
        combine: bool = False,
        fingerprint: str | None = None,
    ) -> list[SearchResult]:
        """Return the nearest gallery images for precomputed features, as `search` does for images.

        Args:
            features: Query features from the gallery's model, shape (Q, D).
            top_k: The number of matches per query.
            rerank: "none", "k-reciprocal", "bar" or "bar-plus".
            masked: Features of the masked queries, shape (Q, D), for "bar".
            camera: The queries' camera, or one for each, for "bar-plus".
            combine: Whether all rows show one person and form one query.
            fingerprint: The fingerprint of the model that computed `features`, to compare with the gallery's.

        Raises:
            UserError: If `fingerprint` or D differs from the gallery's.
        """
        if top_k < 1:
            raise UserError(f"top_k must be at least 1, got {top_k}")
        if fingerprint not in (None, self._store.manifest["fingerprint"]):
            raise UserError(MODEL_MISMATCH_MESSAGE)
        queries = self._create_queries(features, rerank, masked, camera, combine)
        results: list[SearchResult] = []

        def search_remaining(snapshot: Snapshot) -> list[SearchResult]:
            threshold, remaining = self._get_threshold(snapshot.state), queries[len(results) :]
            if snapshot.state.image_count == 0:
                return results + [SearchResult([], "the gallery is empty") for _ in remaining]
            selector = MatchSelector(self._store, top_k, threshold.distance, is_reranked=rerank != "none")
            for candidates in snapshot.rank(remaining, rerank, top_k):
                results.append(SearchResult(selector.select_matches(candidates), threshold.note))
            return results

        return self._use_snapshot(queries, search_remaining)

    def distances(
        self, features: Array, rerank: str = "none", masked: Array = None, *, camera: Any = None
    ) -> np.ndarray:
        """Return the distances (Q, G) for the arguments of `search_features`, before any match decision.

        Columns are in the order in which the images were added. Outside FAISS's candidates, distances are infinite.
        """
        queries = self._create_queries(features, rerank, masked, camera, combine=False)

        def compute_distances(snapshot: Snapshot) -> np.ndarray:
            all_ids = snapshot.list_ids()
            check_dense(len(queries), len(all_ids))
            result = np.full((len(queries), len(all_ids)), np.inf, np.float32)
            for row, candidates in enumerate(snapshot.rank(queries, rerank, 1) if len(all_ids) else ()):
                result[row, np.searchsorted(all_ids, candidates.ids)] = candidates.distances.numpy()
            return result

        return self._use_snapshot(queries, compute_distances)

    def _read_state(self) -> GalleryState:
        with self._store.read() as transaction:
            return transaction.state

    def _get_threshold(self, state: GalleryState) -> SearchThreshold:
        if self._manual_threshold is None:
            return get_search_threshold(state)
        return SearchThreshold(self._manual_threshold, f"threshold {self._manual_threshold:.4f}, set by the caller")

    def _insert_images(self, records: Sequence[ImageRecord], features: np.ndarray) -> None:
        if records:
            with self._store.write() as transaction:
                editing.insert_images(transaction, self._store.directory, records, features)

    def _create_queries(self, features: Array, method: str, masked: Array, camera: Any, combine: bool) -> list[Query]:
        self.check_rerank_method(method, masked)
        if len(features) == 0:
            return []
        inputs = [features, masked] if method == "bar" else [features]
        views = [stack_normalized(torch.device("cpu"), features=view) for view in inputs]
        if views[0].shape != views[-1].shape:
            raise UserError(f"masked must have the shape of features, {tuple(views[0].shape)}")
        cameras = editing.broadcast_label("camera", camera, len(views[0]))
        if combine:
            return [Query(views, cameras)]
        return [Query([view[row : row + 1] for view in views], [name]) for row, name in enumerate(cameras)]

    def _use_snapshot[T](self, queries: Sequence[Query], function: Callable[[Snapshot], T]) -> T:
        """Call `function` on the current snapshot, and again whenever a concurrent removal interrupts it."""
        with_masks = any(len(query.views) > 1 for query in queries)
        while True:
            self._snapshot = snapshot = load_snapshot(self._store, self._snapshot, with_masks)
            if queries and snapshot.state.width not in (0, queries[0].views[0].shape[1]):
                raise UserError(MODEL_MISMATCH_MESSAGE)
            try:
                return function(snapshot)
            except StaleSnapshotError:
                continue


def _infer_cameras(images: Any) -> tuple[Any, list[str] | None]:
    """Return `images` in a form that can still be embedded, and the cameras that their list or file names give."""
    if isinstance(images, str | os.PathLike):
        cameras = {record.path: record.camera for record in read_images(images, log_summary=False).records}
        return list(cameras), list(cameras.values())
    names: list[str] = []

    def iterate_with_cameras() -> Iterator[Any]:
        for image in iterate_images(images):
            names.append(parse_cameras([Path(image)])[0] if isinstance(image, str | os.PathLike) else "")
            yield image

    return iterate_with_cameras(), names  # `names` is complete once the images have been embedded
