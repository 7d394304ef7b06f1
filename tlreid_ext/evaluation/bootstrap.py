"""Confidence intervals for differences in mAP."""

from collections.abc import Sequence

import numpy as np


def compute_paired_difference(
    first: np.ndarray, second: np.ndarray, identities: Sequence[str], resample_count: int = 2000
) -> tuple[float, float, float]:
    """Return the mean of `first - second` (Q,) and its 95% bootstrap interval, without the queries that are NaN.

    Whole identities are resampled, since the queries of one identity are correlated. The interval does not include the
    variance between training seeds.
    """
    from scipy import stats  # slow to import, and most runs compare nothing

    differences = first - second
    is_scored = ~np.isnan(differences)
    groups = np.unique(np.asarray(identities)[is_scored], return_inverse=True)[1]
    low, high = stats.bootstrap(
        (np.bincount(groups, differences[is_scored]), np.bincount(groups)),
        lambda sums, counts, axis: sums.sum(axis) / counts.sum(axis),
        paired=True,
        n_resamples=resample_count,
        method="percentile",
        rng=0,
    ).confidence_interval
    return float(differences[is_scored].mean()), float(low), float(high)
