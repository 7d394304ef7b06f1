"""Distance thresholds for the decision that two images show the same person, for a pair and for a whole search."""

import bisect
import math
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ..errors import UserError
from ..utils.device import Device
from .impostor_rates import IMAGES_PER_PERSON, compute_rate_bounds, sample_images
from .inputs import Array, stack_normalized
from .labels import JUNK_CODE, encode_cameras, encode_identities
from .methods import rerank

DEFAULT_RATE = 0.01
REPORTED_RATES = (1e-4, 1e-3, 1e-2, 1e-1)
_BIN_COUNT = 1 << 16  # over the range of distances, 0 to 4
_MIN_FALSE_MATCHES = 10
_PAIR_ONLY_MARGIN = 3  # divides the rate of a calibration that does not record its number of people


class SearchThreshold(NamedTuple):
    """The largest plain distance that a search accepts, or None for no decision, and a clause that explains it."""

    distance: float | None
    note: str
    required_people: int = 0  # for a calibration that would give a distance


@dataclass(frozen=True)
class Calibration:
    """Thresholds on the plain distance, which is the squared Euclidean distance of unit features.

    The fields are plain data, and their names are the stored keys.
    """

    false_match_rate: float
    rates: list[float]  # fractions of impostor pairs, ascending
    distances: list[float]  # the threshold for each rate
    person_count: int = 0  # 0 if only pairs were measured, as in release 0.2.0
    search_distances: list[float] | None = None  # with `search_bounds`, the result of `compute_rate_bounds`
    search_bounds: list[list[float]] | None = None
    other_flip: dict[str, Any] | None = None  # the calibration with the opposite flip setting

    def get_threshold(self, gallery_size: int = 1) -> float:
        """Return the threshold for one pair, at the rate divided by `gallery_size` or the lowest measured rate."""
        return float(np.interp(np.log(self.false_match_rate / gallery_size), np.log(self.rates), self.distances))

    def get_other_flip(self) -> Self | None:
        """Return the calibration of the same weights with the opposite flip setting, if it was measured."""
        if self.other_flip is None:
            return None
        return replace(type(self)(**self.other_flip), other_flip=asdict(replace(self, other_flip=None)))

    def fit_search_bounds(self, features: Tensor, identities: np.ndarray) -> Self:
        """Return a copy that supports searches, given unit `features` (N, D) with identity codes (N,)."""
        rows = sample_images(identities)
        features, identities = features[torch.from_numpy(rows).to(features.device)], identities[rows]
        distances, bounds = compute_rate_bounds(features, identities, self.false_match_rate)
        person_count = len(np.unique(identities))
        return replace(
            self, person_count=person_count, search_distances=distances.tolist(), search_bounds=bounds.tolist()
        )

    def get_search_threshold(self, image_count: int, person_count: int) -> SearchThreshold:
        """Return the threshold at which at most `false_match_rate` of impostors match any image of a gallery.

        Args:
            image_count: The size of the gallery, at least 1.
            person_count: Its number of people, where each image without an identity counts as one.
        """
        rate = self.false_match_rate
        goal = f"a false-match rate of {100 * rate:g}% in this gallery of {image_count:,} images"
        required_count = count_required_people(rate, person_count)
        if self.search_distances is None:
            if rate / (_PAIR_ONLY_MARGIN * image_count) >= _MIN_FALSE_MATCHES * self.rates[0]:
                return self._describe_threshold(self.get_threshold(_PAIR_ONLY_MARGIN * image_count))
            return SearchThreshold(
                None,
                f"the stored calibration has too few pairs for {goal}; "
                f"calibrate again on at least {required_count:,} people",
            )
        # A bound is concave in a person's image count, so equal counts are the worst case.
        images_per_person = image_count / person_count
        weights = [np.interp(images_per_person, IMAGES_PER_PERSON, row) for row in np.eye(len(IMAGES_PER_PERSON))]
        bounds = np.dot(weights, np.array(self.search_bounds)) * max(person_count, image_count / IMAGES_PER_PERSON[-1])
        if bounds[0] > rate:  # the bound falls with the number of pairs of people
            required_count = max(required_count, math.ceil(self.person_count * math.sqrt(bounds[0] / rate)))
        if self.person_count < required_count:
            return SearchThreshold(
                None,
                f"{goal} needs a calibration on {required_count:,} people, and it has {self.person_count:,}; "
                f"calibrate on {required_count - self.person_count:,} more, or for a higher rate",
                required_count,
            )
        return self._describe_threshold(self.search_distances[int(np.searchsorted(bounds, rate, "right")) - 1])

    def find_max_gallery_size(self) -> int:
        """Return the largest number of people, with one image each, among whom a search has a threshold."""

        def lacks_threshold(size: int) -> bool:
            return self.get_search_threshold(size, size).distance is None

        return bisect.bisect_left(range(1, 1 << 31), True, key=lacks_threshold)

    def _describe_threshold(self, distance: float) -> SearchThreshold:
        percentage = 100 * self.false_match_rate
        return SearchThreshold(distance, f"threshold {distance:.4f}, for false matches in {percentage:g}% of searches")


def count_required_people(rate: float, gallery_person_count: int) -> int:
    """Return the least number of calibration people for searches among `gallery_person_count` people.

    A search may match a fraction `rate` / `gallery_person_count` of all pairs of people. The calibration must be
    expected to contain 2 such pairs, or 0.4 if it has enough people to observe `rate` directly.
    """

    def count_people(expected_pair_count: float) -> float:
        return math.sqrt(2 * expected_pair_count * gallery_person_count / rate)

    return math.ceil(min(count_people(2), max(count_people(0.4), 2.5 / rate)))


def check_rate(false_match_rate: float) -> None:
    if not 0 < false_match_rate < 1:
        raise UserError(f"the false-match rate is a fraction between 0 and 1, got {false_match_rate}")


class PairCounts:
    """Cumulative histograms of the distances of genuine and impostor pairs.

    As in scoring, junk images and genuine pairs from one camera are excluded.
    """

    def __init__(
        self,
        query: Array,
        gallery: Array,
        query_ids: Array,
        gallery_ids: Array,
        query_cams: Array = None,
        gallery_cams: Array = None,
        device: Device = None,
    ) -> None:
        ranking = rerank(query, gallery, "none", device=device)
        ids = encode_identities(query_ids, gallery_ids, ranking.shape).to(ranking.device).split(list(ranking.shape))
        self._features, self._identities = (query, gallery), torch.cat(ids)
        codes = encode_cameras(query_cams, gallery_cams, ranking.shape)
        cameras = None if codes is None else codes.to(ranking.device).split(list(ranking.shape))
        all_pairs, same_identity, genuine = torch.zeros(3, _BIN_COUNT + 1, dtype=torch.int64, device=ranking.device)
        junk_columns = (ids[1] == JUNK_CODE).nonzero()[:, 0]
        for rows, distances in ranking.blocks():
            bins = distances.mul_(_BIN_COUNT / 4).int().clamp_(max=_BIN_COUNT - 1)
            # Pairs with a junk image go to an extra bin, which is dropped.
            bins.index_fill_(1, junk_columns, _BIN_COUNT).index_fill_(
                0, (ids[0][rows] == JUNK_CODE).nonzero()[:, 0], _BIN_COUNT
            )
            row, column = (ids[0][rows, None] == ids[1]).nonzero().unbind(1)
            match_bins = bins[row, column]
            all_pairs += bins.flatten().bincount(minlength=_BIN_COUNT + 1)
            same_identity += match_bins.bincount(minlength=_BIN_COUNT + 1)
            genuine += (
                match_bins if cameras is None else match_bins[cameras[0][rows][row] != cameras[1][column]]
            ).bincount(minlength=_BIN_COUNT + 1)
        self._edges = np.linspace(0, 4, _BIN_COUNT + 1)
        self._genuine, self._impostor = (
            np.append(0, counts[:-1].cumsum(0).cpu()) for counts in (genuine, all_pairs - same_identity)
        )
        if not (self._genuine[-1] and self._impostor[-1]):
            raise UserError("thresholds need pairs of the same person and pairs of different people")

    def get_distance_at(self, false_match_rate: float) -> float:
        """Return the largest threshold whose false-match rate is at most `false_match_rate`."""
        return float(self._edges[np.searchsorted(self._impostor, false_match_rate * self._impostor[-1], "right") - 1])

    def get_rates_at(self, distance: float) -> tuple[float, float]:
        """Return the true-match rate and the false-match rate at the threshold `distance`."""
        true_rate, false_rate = (
            float(np.interp(distance, self._edges, counts) / counts[-1]) for counts in (self._genuine, self._impostor)
        )
        return true_rate, false_rate

    def compute_tpr_at_fpr(self) -> dict[float, float]:
        """Return the true-match rate at each of `REPORTED_RATES` that there are enough pairs to measure."""
        rates = (rate for rate in REPORTED_RATES if rate * self._impostor[-1] >= _MIN_FALSE_MATCHES)
        return {rate: self.get_rates_at(self.get_distance_at(rate))[0] for rate in rates}

    def calibrate(self, false_match_rate: float) -> Calibration:
        """Return the thresholds for pairs and for searches. Raise `UserError` if there are too few pairs."""
        check_rate(false_match_rate)
        pair_count = int(self._impostor[-1])
        if false_match_rate * pair_count < _MIN_FALSE_MATCHES:
            required_count = round(_MIN_FALSE_MATCHES / false_match_rate)
            raise UserError(
                f"a false-match rate of {false_match_rate} needs {required_count:,} pairs of different people, "
                f"and there are {pair_count:,}"
            )
        rates = np.geomspace(1 / pair_count, false_match_rate, 40).tolist()
        calibration = Calibration(false_match_rate, rates, [self.get_distance_at(rate) for rate in rates])
        is_labeled = self._identities != JUNK_CODE
        features = stack_normalized(is_labeled.device, query=self._features[0], gallery=self._features[1])
        return calibration.fit_search_bounds(features[is_labeled], self._identities[is_labeled].cpu().numpy())
