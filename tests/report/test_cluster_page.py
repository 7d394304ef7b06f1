import re
from pathlib import Path

import numpy as np
import pytest
from page_support import read_page_text

from tlreid_ext.data.images import list_images
from tlreid_ext.data.records import Record
from tlreid_ext.errors import UserError
from tlreid_ext.report.clusters import CLUSTER_PAGE, write_cluster_page
from tlreid_ext.report.provenance import Provenance
from tlreid_ext.utils.outputs import REPORT_PAGE, SEARCH_PAGE


def write_clusters(path, paths, labels, confidences, typicalities, root):
    records = [Record(image, f"person-{label}", "door") for image, label in zip(paths, labels, strict=True)]
    arrays = np.array(labels, int), np.array(confidences), np.array(typicalities)
    write_cluster_page(path, records, *arrays, root, Provenance(["cluster", root]))
    return read_page_text(path)


def test_least_confident_cluster_and_least_typical_image_come_first(dataset, tmp_path):
    paths = list_images(dataset.query)[:6]
    typicalities = [0.9, 0.5, 0.8, 0.1, 0, 0.7]
    text = write_clusters(tmp_path / "page.html", paths, [0, 1, 1, 1, -1, 0], [0.9, 0.2], typicalities, dataset.images)
    assert re.findall(r"query/(\S+)", text) == [paths[index].name for index in (2, 3, 1, 0, 5, 4)]
    assert "6 images: 5 in 2 clusters, and 1 unassigned." in text
    assert "person-1 confidence 0.20, 3 images, 1 camera" in text
    assert str(dataset.root.parent) not in text


@pytest.mark.parametrize(("labels", "confidences"), [([-1, -1], []), ([0, 2], [0.5, 0.5, 1])])
def test_page_without_clusters_or_with_single_images_replaces_only_its_kind(labels, confidences, dataset, tmp_path):
    paths, page = list_images(dataset.query)[:2], tmp_path / "page.html"
    for _ in range(2):
        text = write_clusters(page, paths, labels, confidences, [1, 1], dataset.query)
    assert all(path.name in text for path in paths)
    assert [kind.matches(page) for kind in (CLUSTER_PAGE, REPORT_PAGE, SEARCH_PAGE)] == [True, False, False]
    page.write_text("<!doctype html><title>Notes</title>")
    with pytest.raises(UserError, match="not a tlreid cluster page"):
        write_clusters(page, paths, labels, confidences, [1, 1], dataset.query)


def test_large_clustering_is_truncated_and_says_so(dataset, tmp_path):
    labels = np.arange(100_000) % 5001 - 1
    labels[:1000] = -1
    paths = np.resize(np.array(list_images(dataset.query), Path), len(labels))
    text = write_clusters(page := tmp_path / "page.html", paths, labels, np.linspace(1, 0, 5000), labels, dataset.query)
    assert page.stat().st_size < 8e6
    assert "333 of 5,000 clusters and 1,998 of 98,981 assigned images" in text
    assert "the first 4,000 of 5,000 rows" in text
    assert "13 more typical images not shown" in text
    assert "No cluster was found for 1,019 images. The page shows an even sample of 200." in text
