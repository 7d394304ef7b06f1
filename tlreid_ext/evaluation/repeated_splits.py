"""Whether a model can be scored on all ten splits of a small benchmark, such as VIPeR."""

from collections.abc import Sequence

import numpy as np

from ..data.records import Splits
from ..model.training_record import TrainingRecord, compute_image_digests


def select_other_splits(
    splits: Splits, other_splits: Sequence[Splits], records: Sequence[TrainingRecord | None], is_source: bool
) -> list[Splits]:
    """Return `other_splits` or, if a model may have been trained on their test images, none. Add a note to `splits`.

    Args:
        splits: The configured split.
        other_splits: The benchmark's other splits.
        records: The training record of each model, or None where its checkpoint has none.
        is_source: Whether the user named the data set as a source, which decides for a model without a record.
    """
    if not other_splits:
        return []
    known_records = [record for record in records if record is not None]
    is_unknown = len(known_records) < len(records)
    paths = list({record.path for split in other_splits for record in split.test}) if known_records else []
    digests = compute_image_digests(paths)
    if (is_unknown and is_source) or any(np.isin(digests, record.image_digests).any() for record in known_records):
        splits.notes.append(
            f"Scored on one split only, because the other splits of {splits.name} test on its training identities."
        )
        return []
    split_count = len({split.split_index for split in (splits, *other_splits)})
    directions = ", each with either camera as the query" * (len(other_splits) >= split_count)
    splits.notes.append(
        f"Scores are the mean ± standard deviation over {split_count} splits{directions}. Pair rates and results for "
        "single queries are those of data.split_id 0."
    )
    if is_unknown:
        splits.notes.append(
            f"If the model was trained on {splits.name}, only its own data.split_id is valid; set that."
        )
    return list(other_splits)
