"""Drop-in replacements for torchreid's functions on distance matrices."""

import numpy as np
from numpy.typing import NDArray

from ..errors import UserError
from ..utils.log import logger
from .inputs import Array, check_settings, convert_to_matrix
from .k_reciprocal import build_graph, create_blended_ranking
from .knn.settings import SearchSettings
from .knn.spaces import MatrixSpace
from .metrics import evaluate


def re_ranking(
    q_g_dist: Array, q_q_dist: Array, g_g_dist: Array, k1: int = 20, k2: int = 6, lambda_value: float = 0.3
) -> NDArray[np.float32]:
    """Re-rank precomputed distances, with the signature and the result of `torchreid.utils.re_ranking`.

    Args:
        q_g_dist: Distances from the queries to the gallery, shape (Q, G).
        q_q_dist: Distances between the queries, shape (Q, Q).
        g_g_dist: Distances within the gallery, shape (G, G).
        k1: The size of the reciprocal neighborhoods.
        k2: The number of neighbors whose encodings are averaged.
        lambda_value: The weight of the original distance.

    Returns:
        The re-ranked distances, shape (Q, G).

    Raises:
        UserError: If the shapes do not match, a distance is not finite, or a setting is out of range.

    Example:
        >>> import torch, tlreid_ext
        >>> query, gallery = torch.rand(5, 8), torch.rand(30, 8)
        >>> q_g, q_q, g_g = torch.cdist(query, gallery), torch.cdist(query, query), torch.cdist(gallery, gallery)
        >>> tlreid_ext.re_ranking(q_g, q_q, g_g).shape
        (5, 30)
    """
    check_settings(k1, k2, lambda_value, "lambda_value")
    arguments = {"q_g_dist": q_g_dist, "q_q_dist": q_q_dist, "g_g_dist": g_g_dist}
    q_g, q_q, g_g = (convert_to_matrix(name, matrix) for name, matrix in arguments.items())
    query_count, gallery_size = q_g.shape
    if q_q.shape != (query_count, query_count) or g_g.shape != (gallery_size, gallery_size):
        raise UserError(
            f"expected shapes (Q, G), (Q, Q), (G, G), got {[tuple(matrix.shape) for matrix in (q_g, q_q, g_g)]}"
        )
    for name, matrix in zip(arguments, (q_g, q_q, g_g), strict=True):
        if not (matrix.amin().isfinite() and matrix.amax().isfinite()):
            raise UserError(f"{name} holds NaN or infinite values")
    space = MatrixSpace(q_g, q_q.to(q_g.device), g_g.to(q_g.device))
    search = SearchSettings.from_options(space.device)
    graph = build_graph(space, k1, k2, search)
    return np.asarray(create_blended_ranking(graph, space, query_count, 1 - lambda_value, search))


def evaluate_rank(
    distmat: Array,
    q_pids: Array,
    g_pids: Array,
    q_camids: Array,
    g_camids: Array,
    max_rank: int = 50,
    use_metric_cuhk03: bool = False,
    use_cython: bool = True,
) -> tuple[NDArray[np.float64], float]:
    """Return the CMC curve and mAP as `torchreid.metrics.evaluate_rank` does, and log `Scores.notes()`."""
    scores = evaluate(distmat, q_pids, g_pids, q_camids, g_camids, max_rank=max_rank, cuhk03=use_metric_cuhk03)
    for note in scores.notes():
        logger.info(note)
    return scores.cmc, scores.mAP
