"""The threshold of a gallery, from its model's calibration or from its own identities."""

import math

import numpy as np
import torch

from ..errors import UserError
from ..ranking.calibration import DEFAULT_RATE, Calibration, SearchThreshold, check_rate, count_required_people
from ..ranking.impostor_rates import sample_images
from .database import GalleryState
from .store import GalleryStore


def get_search_threshold(state: GalleryState) -> SearchThreshold:
    """Return the threshold of the gallery's own calibration, or else that of its model's."""
    image_count, person_count = max(1, state.image_count), max(1, state.person_count)
    thresholds = [
        calibration.get_search_threshold(image_count, person_count)
        for calibration in (state.own_calibration, state.model_calibration)
        if calibration
    ]
    if not thresholds:
        required_count = count_required_people(DEFAULT_RATE, person_count)
        return SearchThreshold(
            None,
            f"the gallery is not calibrated; a false-match rate of {DEFAULT_RATE:.0%} needs `tlreid calibrate` on "
            f"at least {required_count:,} people",
        )
    return next((threshold for threshold in thresholds if threshold.distance is not None), thresholds[0])


def calibrate_gallery(gallery_store: GalleryStore, false_match_rate: float) -> Calibration:
    """Return a calibration on the gallery's own identities. Raise `UserError` unless it supports the gallery's size."""
    check_rate(false_match_rate)

    def make_shortage_error(required_count: int) -> UserError:
        return UserError(
            f"{gallery_store.directory} needs at least {required_count:,} identities to calibrate on itself for a "
            f"false-match rate of {100 * false_match_rate:g}%, and has {state.identity_count:,}; add "
            f"{required_count - state.identity_count:,} more, choose a higher rate, or run `tlreid calibrate` on the "
            "model with other people's images"
        )

    with gallery_store.read() as transaction:
        state = transaction.state
        required_count = max(2, state.identity_count)
        # Each person who is added also enlarges the gallery.
        while required_count < count_required_people(false_match_rate, required_count + state.unlabeled_count):
            required_count += 1
        if state.identity_count < required_count:
            raise make_shortage_error(required_count)
        records = transaction.read_records(transaction.list_ids())
        names = {image_id: record.identity for image_id, record in records.items() if record.identity}
        identities = np.unique(np.array(list(names.values()), object), return_inverse=True)[1]
        rows = sample_images(identities)
        features = transaction.read_features(np.array(list(names))[rows])[1]
    calibration = Calibration(false_match_rate, [], []).fit_search_bounds(torch.from_numpy(features), identities[rows])
    threshold = calibration.get_search_threshold(state.image_count, state.person_count)
    if threshold.distance is None:
        raise make_shortage_error(math.ceil(threshold.required_people**2 / calibration.person_count))
    return calibration
