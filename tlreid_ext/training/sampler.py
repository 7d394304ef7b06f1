"""The batches of an epoch, as a pure function of the seed and the epoch, so that any step can be resumed."""

import math

import numpy as np
from numpy.typing import NDArray

type Indices = NDArray[np.int64]


def sample_shuffled_batches(labels: Indices, batch_size: int, rng: np.random.Generator) -> Indices:
    """Return image indices (steps, batch_size) in random order."""
    return rng.permutation(len(labels))[: len(labels) // batch_size * batch_size].reshape(-1, batch_size)


def sample_identity_batches(labels: Indices, batch_size: int, num_instances: int, rng: np.random.Generator) -> Indices:
    """Return image indices (len(labels) // batch_size, batch_size), in groups of `num_instances` of one identity.

    Each identity's groups are spread evenly over the epoch. A batch therefore rarely has two groups of one identity,
    and the last batches do not consist of the largest identities.
    """
    order = np.argsort(labels, kind="stable")
    groups, positions = [], []
    for indices in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        group_count = math.ceil(len(indices) / num_instances)
        groups.append(np.resize(rng.permutation(indices), (group_count, num_instances)))
        positions.append((np.arange(group_count) + rng.random(group_count)) / group_count)
    ordered_groups = np.concatenate(groups)[np.argsort(np.concatenate(positions))]
    return ordered_groups.ravel()[: len(labels) // batch_size * batch_size].reshape(-1, batch_size)
