"""The CSV list that `tlreid cluster` writes."""

import os
from collections.abc import Sequence
from pathlib import Path

from ..utils.outputs import CLUSTER_LIST, check_output, format_typicality_heading
from .csv_dataset import write_csv_table
from .records import Record


def write_cluster_list(path: Path, records: Sequence[Record], typicalities: Sequence[float]) -> None:
    """Write a row for each image, with its path relative to the list."""
    directory = os.path.realpath(path.parent)

    def format_row(record: Record, typicality: float) -> list[str]:
        image_path = Path(
            os.path.relpath(os.path.join(os.path.realpath(record.path.parent), record.path.name), directory)
        )
        frame = "" if record.frame is None else str(record.frame)
        return [image_path.as_posix(), record.identity, record.camera, record.track, frame, f"{typicality:.2f}"]

    rows = list(map(format_row, records, typicalities))
    check_output(path, CLUSTER_LIST)
    header = "path", "identity", "camera", "track", "frame", format_typicality_heading(row[1] for row in rows)
    write_csv_table(path, header, rows)
