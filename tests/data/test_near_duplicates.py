"""Scoring without camera ids."""

import numpy as np
import pytest
from PIL import Image

from tlreid_ext import Embedder, UserError
from tlreid_ext.data.images import list_images, read_image
from tlreid_ext.data.near_duplicates import group_near_duplicates
from tlreid_ext.data.records import Record, Splits
from tlreid_ext.evaluation.scoring import evaluate_model
from tlreid_ext.evaluation.settings import EvaluationSettings


def write_next_frame(record, directory):
    """Return the record of a copy of the image, shifted by one pixel and encoded again."""
    path = directory / record.path.name
    image = read_image(record.path)
    image.resize(image.size, Image.Resampling.BILINEAR, (1, 1, *image.size)).save(path, quality=80)
    return record._replace(path=path)


def read_records(directory):
    return [Record(path, path.name[:4]) for path in list_images(directory)]


def test_next_frame_of_a_query_is_not_a_match(dataset, weights, tmp_path):
    embedder, query, gallery = Embedder.load(weights), read_records(dataset.query)[::2], read_records(dataset.gallery)
    frames = [write_next_frame(record, tmp_path) for record in query]
    result = evaluate_model(embedder, Splits("frames", [], query, frames + gallery), EvaluationSettings())
    assert result.duplicate_groups[:12] == [*range(6), *range(6)]
    assert result.duplicate_groups[12:] == [*range(12, 12 + len(gallery))]
    distances, labels = np.asarray(result.create_ranking("none")), result.get_labels()
    for row, identity in enumerate(labels["query_ids"]):
        ranked_ids = [labels["gallery_ids"][column] for column in distances[row].argsort() if column != row]
        assert result.scores["none"].first_match[row] == ranked_ids.index(identity) + 1
    assert not result.scores["none"].same_camera_rule
    with pytest.raises(UserError, match="near-identical"):
        evaluate_model(embedder, Splits("frames", [], query, frames), EvaluationSettings())


@pytest.mark.parametrize(("tracks", "expected"), [("aab", [0, 0, 2]), ("aaa", [0, 1, 2])])
def test_track_of_a_query_is_excluded_unless_it_is_the_only_one(tracks, expected, dataset):
    records = [
        record._replace(track=track) for record, track in zip(read_records(dataset.gallery), tracks, strict=False)
    ]
    assert group_near_duplicates(Splits("tracks", [], records[:1], records[1:])) == expected
