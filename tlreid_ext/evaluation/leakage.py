"""Finding the test identities that a model was trained on."""

from collections.abc import Sequence

import numpy as np

from ..data.records import Record, Splits
from ..errors import UserError, format_truncated_list
from ..model.training_record import TrainingRecord, compute_image_digests


def find_training_identities(record: TrainingRecord, splits: Splits) -> list[str]:
    """Return the test identities of which `record` holds any image, in any split of the data set.

    Identities are matched by the content of their images and not by name. So a renamed or moved person is found, and
    two data sets that both have a person 0001 do not match.
    """
    test_identities = {image.identity for image in splits.test}
    images: Sequence[Record] = [image for image in splits.train + splits.test if image.identity in test_identities]
    is_known = np.isin(compute_image_digests([image.path for image in images]), record.image_digests)
    return sorted({image.identity for image, is_match in zip(images, is_known, strict=True) if is_match})


def check_training_identities(record: TrainingRecord | None, splits: Splits, *, allow: bool) -> list[str]:
    """Raise `UserError` if the test split has training identities or, with `allow`, return a note that counts them."""
    if record is None or not (identities := find_training_identities(record, splits)):
        return []
    examples = format_truncated_list(identities)
    leak = f"the model was trained on {len(identities):,} test identities of {splits.name} ({examples})"
    if allow:
        return [f"Leak: {leak}."]
    raise UserError(
        f"{leak}, which would inflate the scores; test on other people, or add --allow-training-identities "
        "(test.allow_training_identities true)"
    )
