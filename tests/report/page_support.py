"""Small inputs for the pages, and a reader of their text that needs no browser."""

from html.parser import HTMLParser

import numpy as np
import torch

from tlreid_ext.data.reader import read_dataset
from tlreid_ext.embedding.embedder import EmbeddingResult
from tlreid_ext.evaluation.protocols import apply_protocol
from tlreid_ext.evaluation.scoring import score_rows
from tlreid_ext.evaluation.sensitivity import Sweep, SweepPoint
from tlreid_ext.evaluation.settings import EvaluationSettings
from tlreid_ext.ranking.sweep import SweepGrid

MARKUP_NAME = """<img src=x onerror="document.title='run'">&amp;{{ 7 * 7 }}"""
SWEEP = Sweep(
    "data",
    SweepGrid(k1=[3, 5], k2=[2], jaccard_weight=[0.5, 0.7]),
    [SweepPoint("bar", k1, 2, weight, weight - k1 / 100, 1, 1) for k1 in (3, 5) for weight in (0.5, 0.7)],
)


class _TextReader(HTMLParser):
    def __init__(self):
        super().__init__()
        self.parts = []

    def handle_starttag(self, tag, attributes):
        self.parts.append("" if tag == "wbr" else " ")

    def handle_data(self, data):
        self.parts.append("" if self.cdata_elem in ("script", "style") else data)


def read_page_text(path):
    """Return the text of a page, with single spaces between its elements."""
    (reader := _TextReader()).feed(path.read_text("utf-8"))
    return " ".join("".join(reader.parts).split())


def create_evaluation(directory, *, seed=0, noise=0.8, mislabel=False, **settings):
    """Score seeded features of a data set's images. With `mislabel`, the first query has another's identity."""
    splits, rng = read_dataset(directory, 0), np.random.default_rng(seed)
    codes = np.unique([record.identity for record in splits.test], return_inverse=True)[1]
    views = rng.normal(size=(codes.max() + 1, 16))[codes] + noise * rng.normal(size=(2, len(codes), 16))
    if mislabel:
        splits.query[0] = splits.query[0]._replace(identity=splits.query[-1].identity)
    embedded = EmbeddingResult([record.path for record in splits.test], *views.astype(np.float32), 0, [])
    settings = EvaluationSettings(**{"k1": 4, "k2": 2, "has_masked_features": True} | settings)
    return score_rows(apply_protocol(splits, "standard"), embedded, settings, torch.device("cpu"), None)
