"""bar-plus for a gallery that is too large to fit whole: camera maps from a sample, applied to a query's candidates."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .methods import rerank
from .online_bar_plus import OnlineBarPlus


def rerank_candidates(
    fitted: OnlineBarPlus, query: Tensor, query_cameras: Sequence[str], candidates: Tensor, cameras: Sequence[str]
) -> Tensor:
    """Return the distances (C,) of one query of n images (n, D) to unit `candidates` (C, D), on the CPU."""
    aligned, _ = fitted.align_cameras(torch.cat([query, candidates]), [*query_cameras, *cameras])
    ranking = rerank(aligned[: len(query)].sum(0, keepdim=True), aligned[len(query) :], "k-reciprocal", device="cpu")
    return torch.from_numpy(np.asarray(ranking)[0])
