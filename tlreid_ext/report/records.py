"""The images of an evaluation as tiles."""

from collections.abc import Sequence

from ..data.records import Record
from ..evaluation.scoring import Evaluation
from .blocks import Fact, Tile, list_label_facts
from .paths import PathFormatter, find_data_directories


class RecordPresenter:
    """Names the images of an evaluation, relative to the directories of its queries and of its gallery."""

    def __init__(self, evaluation: Evaluation) -> None:
        sides = evaluation.splits.query, evaluation.splits.gallery
        roots = {root for side in sides for root in find_data_directories(record.path for record in side)}
        self.format_path = PathFormatter(roots).format_path
        self._has_images = evaluation.has_images

    def build_tile(
        self,
        record: Record,
        heading: str = "",
        value: str = "",
        is_match: bool | None = None,
        facts: Sequence[Fact] = (),
    ) -> Tile:
        facts = [*facts, *list_label_facts(record.identity, record.camera)]
        image = record.path if self._has_images else None
        return Tile(image, self.format_path(record.path), heading, value, facts, is_match)
