"""Upper confidence bounds on the probability that an impostor matches one person of a gallery.

False matches are not independent, because two people who look alike match in many of their image pairs. The bounds
therefore take people, and not image pairs, as the sample.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..utils.matmul import PackedLinear

IMAGES_PER_PERSON = (1, 2, 4, 8, 16)  # the rows of the table of bounds
MAX_IMAGES = 12_000
_CONFIDENCE = 0.9
# For the threshold that accepts no observed pair. The bound is then 1.5 pairs, and twice that has 95% confidence.
_FIRST_CONFIDENCE = 0.77
_MAX_PAIRS = 400_000
_THRESHOLD_COUNT = 96
_ROUNDING_MARGIN = 1e-5  # of a float32 distance

type _Integers = NDArray[np.int64]
type _Floats = NDArray[np.float64]


def sample_images(identities: _Integers) -> _Integers:
    """Return the sorted indices of at most `MAX_IMAGES` images, spread evenly over the people in `identities` (N,)."""
    order = np.random.default_rng(0).permutation(len(identities))
    occurrences = _count_earlier_occurrences(identities[order])
    selected = np.argsort(occurrences, kind="stable")[:MAX_IMAGES]
    return np.sort(order[selected[occurrences[selected] < IMAGES_PER_PERSON[-1]]])


def compute_rate_bounds(features: Tensor, identities: _Integers, max_rate: float) -> tuple[_Floats, _Floats]:
    """Bound the probability that an image is within a threshold of any of m images of one other person.

    Args:
        features: Unit features (N, D) of at least two people.
        identities: Their identity codes (N,).
        max_rate: The fraction of image pairs beyond which no threshold is needed.

    Returns:
        Ascending thresholds (T,), and the bounds (M, T) for each m in `IMAGES_PER_PERSON`.
    """
    from scipy.special import gammaincinv  # slow to import, and not needed by a search

    _, identities, image_counts = np.unique(identities, return_inverse=True, return_counts=True)
    person_count = len(image_counts)
    pair_count = min(_MAX_PAIRS, int(max_rate * len(features) ** 2 / 2) + 2)
    distances, first, second = _find_nearest_impostor_pairs(features, identities, pair_count)
    # Threshold t accepts the `accepted_counts[t]` nearest pairs.
    accepted_counts = np.unique(np.geomspace(1, len(distances), _THRESHOLD_COUNT).astype(int)) - 1
    thresholds = distances[accepted_counts] - _ROUNDING_MARGIN

    # Each pair is two events, with either image as the query.
    query_images = np.stack([first, second], 1).ravel()
    query_people, gallery_people = identities[query_images], identities[np.stack([second, first], 1).ravel()]
    earlier_matches = _count_earlier_occurrences(query_images * person_count + gallery_people)
    first_thresholds = np.searchsorted(accepted_counts, np.arange(len(query_images)) // 2, "right")
    shape = len(thresholds) + 1, person_count

    bounds, confidences = [], np.where(accepted_counts, _CONFIDENCE, _FIRST_CONFIDENCE)
    for sample_size in IMAGES_PER_PERSON:
        probabilities = _tabulate_first_match_probabilities(int(image_counts.max()), sample_size)
        weights = probabilities[image_counts[gallery_people], earlier_matches] / image_counts[query_people]
        # (T, P): the weight of the accepted events in which each person takes either part.
        person_totals = sum(
            np.bincount(first_thresholds * person_count + people, weights, shape[0] * shape[1])
            for people in (query_people, gallery_people)
        )
        person_totals = np.reshape(person_totals, shape).cumsum(0)[:-1]
        totals = person_totals.sum(1) / 2
        variances = person_count * person_totals.var(1) / 2
        # The gamma interval of Fay and Feuer (1997) for a weighted Poisson sum, which adds one unobserved event.
        single_weight = 2 * np.mean(probabilities[image_counts, 0]) * np.mean(1 / image_counts)
        unobserved = np.maximum(single_weight, variances / np.maximum(totals, 1e-12))
        means, variances = totals + unobserved, variances + unobserved**2
        upper_totals = gammaincinv(means**2 / variances, confidences) * variances / means
        bounds.append(np.maximum.accumulate(upper_totals) / (person_count * (person_count - 1)))
    return thresholds, np.array(bounds)


def _find_nearest_impostor_pairs(
    features: Tensor, identities: _Integers, count: int
) -> tuple[_Floats, _Integers, _Integers]:
    """Return the ascending distances and the two image indices of the `count` nearest pairs of different people."""
    codes, size = torch.from_numpy(identities).to(features.device), len(features)
    similarities, pairs = features.new_empty(0), codes.new_empty(0)
    for start in range(0, size, 512):
        stop = min(start + 512, size)
        block = PackedLinear(features[start:stop])(features[:stop])
        is_candidate = (codes[:stop, None] != codes[start:stop]).triu_(1 - start)
        if len(similarities) == count:
            is_candidate &= block > similarities.min()
        rows, columns = is_candidate.nonzero().unbind(1)
        similarities = torch.cat([similarities, block[rows, columns]])
        similarities, kept = similarities.topk(min(count, len(similarities)), sorted=stop == size)
        pairs = torch.cat([pairs, rows * size + columns + start])[kept]
    first, second = np.divmod(pairs.cpu().numpy(), size)
    return 2 - 2 * similarities.cpu().double().numpy(), first, second


def _tabulate_first_match_probabilities(max_image_count: int, sample_size: int) -> _Floats:
    """Return, at [n, k], the probability that a sample of a person's n images has the k-th nearest as its nearest.

    Where `sample_size` exceeds n, the entry for k = 0 is the union bound `sample_size` / n.
    """
    table = np.zeros((max_image_count + 1, max_image_count))
    for image_count in range(1, max_image_count + 1):
        remaining = 1.0
        for rank in range(max(1, image_count - sample_size + 1)):
            table[image_count, rank] = remaining * sample_size / (image_count - rank)
            remaining -= table[image_count, rank]
    return table


def _count_earlier_occurrences(values: _Integers) -> _Integers:
    """Return, for each element, the number of equal elements before it."""
    order = np.argsort(values, kind="stable")
    counts = np.empty_like(order)
    counts[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return counts
