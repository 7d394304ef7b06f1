"""Candidate neighbors from FAISS: inverted lists of 4-bit product-quantized codes."""

import math
import threading
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...errors import require_extra
from ...utils.matmul import PackedLinear, compute_dot_products
from .queries import NeighborQuery
from .scan import sample_points, scan_rows
from .settings import SearchSettings
from .spaces import FeatureSpace
from .subspace import find_principal_directions, sample_rows

with require_extra("faiss", 'neighbor_search="approximate"'):
    import faiss

_KEPT_VARIANCE = 0.9
_MAX_WIDTH = 512  # FAISS sums a byte for every two dimensions in 16 bits
_MIN_INDEXED_POINTS = 4096  # fewer are scanned exactly in less time


class CandidateFinder:
    """Proposes neighbors for any kind of nearest-neighbor query. Each index is built when it is first needed.

    Attributes:
        width: The number of principal directions that are indexed.
    """

    def __init__(self, space: FeatureSpace, cameras: Tensor | None, search: SearchSettings) -> None:
        self._space, self._cameras, self._search = space, cameras, search
        self._indices: dict[tuple[str, int], Any] = {}
        self._lock = threading.Lock()
        sample = space.get_features(sample_points(space, 4096))
        mean = sample.mean(0)
        sample = sample - mean
        directions, variances = find_principal_directions(sample, min(_MAX_WIDTH, *sample.shape))
        count = 1 + int((variances.flip(0).cumsum(0) < _KEPT_VARIANCE * sample.square().sum()).sum())
        self.width = min(_MAX_WIDTH, max(64, -(-count // 16) * 16))
        # A rotation gives every subquantizer the same share of the variance.
        noise = torch.randn(self.width, self.width, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
        directions = directions[-self.width :]
        basis = compute_dot_products(torch.linalg.qr(noise).Q[:, : len(directions)].to(space.device), directions.T)
        self._project = PackedLinear(basis, -compute_dot_products(mean[None], basis)[0])

    def find_candidates(self, points: Tensor, query: NeighborQuery, scanned_count: int) -> Tensor:
        """Return candidates (n, c) for `points`, padded with -1, from about `scanned_count` codes for each point."""
        count = 3 * query.k + 32 + min(scanned_count // 512, 256)
        if not query.uses_cameras:
            return self._search_index(self._get_index(("all", 0), None), points, count, scanned_count)
        assert self._cameras is not None
        result, point_cameras = points.new_full((len(points), count), -1), self._cameras[points]
        for camera in point_cameras.unique():
            rows, is_allowed = point_cameras == camera, query.match_cameras(self._cameras, camera)
            allowed_count = int(is_allowed.count_nonzero())
            if allowed_count < _MIN_INDEXED_POINTS:
                allowed = is_allowed.nonzero()[:, 0]
                (buffer,) = scan_rows(self._space, points[rows], [query], self._cameras, self._search, allowed)
                result[rows, : query.k] = buffer.get_lists()[0]
            elif 2 * allowed_count > self._space.size:
                index = self._get_index(("all", 0), None)
                result[rows] = self._search_index(index, points[rows], count, scanned_count, is_allowed)
            else:  # a filter would reject most codes, so these points get an index of their own
                index = self._get_index((query.among, int(camera)), is_allowed)
                result[rows] = self._search_index(index, points[rows], count, scanned_count)
        return result

    def _get_vectors(self, points: Tensor) -> Any:
        return torch.cat([self._project(self._space.get_features(part)).cpu() for part in points.split(1024)]).numpy()

    def _get_index(self, key: tuple[str, int], is_member: Tensor | None) -> Any:
        with self._lock:
            if key not in self._indices:
                points = torch.arange(self._space.size, device=self._space.device)
                self._indices[key] = self._build_index(points if is_member is None else points[is_member])
            return self._indices[key]

    def _build_index(self, points: Tensor) -> Any:
        list_count = max(1, min(round(2 * math.sqrt(len(points))), len(points) // 64))
        index: Any = faiss.IndexIVFPQFastScan(faiss.IndexFlatL2(self.width), self.width, list_count, self.width // 2, 4)
        index.by_residual = False  # so that one lookup table serves all lists
        index.cp.niter = index.pq.cp.niter = 8
        index.cp.min_points_per_centroid = index.pq.cp.min_points_per_centroid = 1
        index.train(self._get_vectors(sample_rows(points, 32 * list_count)))
        for part in points.split(65536):
            index.add_with_ids(self._get_vectors(part), part.cpu().numpy())
        return index

    def _search_index(
        self, index: Any, points: Tensor, count: int, scanned_count: int, is_allowed: Tensor | None = None
    ) -> Tensor:
        list_count = math.ceil(index.nlist * max(scanned_count, 8 * count) / index.ntotal)
        options: dict[str, Any] = {"nprobe": min(index.nlist, list_count)}
        if is_allowed is not None:
            bitmap = np.packbits(is_allowed.cpu().numpy(), bitorder="little")
            options["sel"] = faiss.IDSelectorBitmap(len(bitmap), faiss.swig_ptr(bitmap))
        candidates = index.search(self._get_vectors(points), count, params=faiss.SearchParametersIVF(**options))[1]
        return torch.from_numpy(candidates).to(points.device)
