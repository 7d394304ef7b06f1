import numpy as np
import pytest

from tlreid_ext.evaluation.bootstrap import compute_paired_difference


def test_bootstrap_resamples_whole_identities():
    differences = np.repeat(np.random.default_rng(0).normal(size=100), 25)
    mean, low, high = compute_paired_difference(np.append(differences, np.nan), np.zeros(2501), np.arange(2501) // 25)
    assert mean == pytest.approx(differences.mean())
    assert high - low == pytest.approx(2 * 1.96 * differences.std() / 10, rel=0.1)
