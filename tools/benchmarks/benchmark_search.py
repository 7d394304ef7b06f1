"""Searching and changing a stored gallery.

single   compares single-query with batch re-ranking on a labelled data set.
rates    measures the share of impostors accepted at a stated 1%, on people that the calibration never saw.
large    searches synthetic features, and adds and removes one image.
startup  times a whole `tlreid search` process against `import torch`.
"""

import argparse
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from benchmark_reranking import generate_problem, read_memory_usage
from PIL import Image

from tlreid_ext import Embedder, Gallery, evaluate, rerank
from tlreid_ext.config import load_config
from tlreid_ext.evaluation.scoring import evaluate_model
from tlreid_ext.evaluation.settings import EvaluationSettings
from tlreid_ext.gallery import editing
from tlreid_ext.gallery.records import ImageRecord
from tlreid_ext.gallery.store import GalleryStore
from tlreid_ext.ranking.calibration import DEFAULT_RATE, Calibration
from tlreid_ext.torchreid_adapter.sources import load_targets

SPLIT_COUNT = 10


def measure_seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def create_gallery(directory: Path, embedder: Embedder, views: list[np.ndarray], cameras: list[str]) -> Gallery:
    """Write a gallery of absent files, whose identities are their rows."""
    gallery = Gallery.create(directory, embedder)
    with GalleryStore(directory).write() as transaction:
        editing.set_width(transaction, views[0].shape[1])
        transaction.state.has_masks = len(views) > 1
        for row, (camera, *vectors) in enumerate(zip(cameras, *views, strict=True)):
            path = str(directory / "crops" / str(row // 1000) / f"{row}.jpg")
            record = ImageRecord(str(row), camera, path=path, real_path=path, origin=str(directory), digest=str(row))
            transaction.insert_image(record, vectors)
    return gallery


def measure_query_time(gallery: Gallery, method: str, queries: np.ndarray, masked: np.ndarray, camera: str) -> float:
    searches = (
        partial(gallery.search_features, query[None], 10, method, other[None], camera=camera)
        for query, other in zip(queries[:100], masked, strict=False)
    )
    return 1000 * statistics.median(map(measure_seconds, searches))


def benchmark_single_queries(options: argparse.Namespace, embedder: Embedder, directory: Path) -> None:
    splits = load_targets(load_config(None, ["data.root", options.root]))[0]
    result, count = evaluate_model(embedder, splits, EvaluationSettings("all", options.masks)), len(splits.query)
    views = [view for view in (result.embedded.features, result.embedded.masked) if view is not None]
    cameras = [record.camera for record in splits.test]
    gallery = create_gallery(directory, embedder, [view[count:] for view in views], cameras[count:])
    queries, masked = views[0][:count], views[-1][:count]
    for method in ("none", "k-reciprocal", "bar-plus", "bar")[: len(views) + 2]:
        score = evaluate(gallery.distances(queries, method, masked, camera=cameras[:count]), **result.get_labels()).mAP
        print(
            f"{method}: mAP {100 * score:.1f} singly, {100 * result.scores[method].mAP:.1f} in a batch; "
            f"{measure_query_time(gallery, method, queries, masked, cameras[0]):.1f} ms a query"
        )


def print_impostor_rates(features: np.ndarray, identities: np.ndarray, cameras: np.ndarray) -> None:
    """Split the people at random into 300 for calibration, 130 impostors, and the rest for galleries.

    The identity "0" is Market-1501's distractors, which fill a gallery once the other images are used up.
    """
    outcomes: dict[tuple[int, int, str], list[Any]] = defaultdict(list)
    for seed in range(SPLIT_COUNT):
        rng = np.random.default_rng(seed)
        people = rng.permutation(np.setdiff1d(identities, ["0"]))
        calibrations = {}
        for person_count in 100, 300:
            rows = np.flatnonzero(np.isin(identities, people[:person_count]))
            codes = np.unique(identities[rows], return_inverse=True)[1]
            calibration = Calibration(DEFAULT_RATE, [], [])
            calibrations[person_count] = calibration.fit_search_bounds(torch.from_numpy(features[rows]), codes)
        impostors = features[np.isin(identities, people[300:430])]
        pool = rng.permutation(np.flatnonzero(np.isin(identities, people[430:])))
        queries, pool = pool[:500], np.append(pool[500:], np.flatnonzero(identities == "0"))
        for size in 100, 1000, 10_000:
            rows = pool[:size]
            impostor_distances = 2 - 2 * (impostors @ features[rows].T).max(1)
            is_match = (identities[queries, None] == identities[rows]) & (cameras[queries, None] != cameras[rows])
            genuine = np.where(is_match, 2 - 2 * features[queries] @ features[rows].T, np.inf).min(1)[is_match.any(1)]
            best_rate = np.mean(genuine <= np.quantile(impostor_distances, DEFAULT_RATE))
            for person_count, calibration in calibrations.items():
                for labels, group_count in ("no", len(rows)), ("yes", len(set(identities[rows]))):
                    threshold = calibration.get_search_threshold(len(rows), group_count).distance
                    outcomes[person_count, size, labels] += (
                        []
                        if threshold is None
                        else [(np.mean(impostor_distances <= threshold), np.mean(genuine <= threshold), best_rate)]
                    )
    print(
        "| Calibration people | Images | Identities | Splits with decisions | Impostors: mean, worst | True matches |"
    )
    print("|---" * 6 + "|")
    for (person_count, size, labels), rates in sorted(outcomes.items()):
        cells = "| |"
        if rates:
            false_rate, true_rate, best_rate = np.mean(rates, 0)
            cells = f"{false_rate:.2%}, {max(rates)[0]:.2%} | {true_rate:.0%} (at exactly 1%: {best_rate:.0%}) |"
        print(f"| {person_count} | {size:,} | {labels} | {len(rates)} of {SPLIT_COUNT} | {cells}")


def benchmark_impostor_rates(options: argparse.Namespace, embedder: Embedder, directory: Path) -> None:
    records = load_targets(load_config(None, ["data.root", options.root]))[0].test
    features = embedder([record.path for record in records])
    print_impostor_rates(features, np.array([r.identity for r in records]), np.array([r.camera for r in records]))


def search_large(directory: Path, queries: np.ndarray, exact_lists: np.ndarray) -> None:
    before, gallery = read_memory_usage("RssAnon"), Gallery(directory)
    print(f"opened and searched once in {measure_seconds(lambda: gallery.search_features(queries[:1])):.1f} s")
    actual_lists = [
        [int(match.identity or -1) for match in result.matches] for result in gallery.search_features(queries)
    ]
    recall = np.mean(
        [len(set(actual) & set(exact)) / 10 for actual, exact in zip(actual_lists, exact_lists, strict=True)]
    )
    times = ", ".join(
        f"{method} {measure_query_time(gallery, method, queries[:20], queries, '0'):.1f} ms"
        for method in ("none", "k-reciprocal", "bar-plus")
    )
    print(f"recall@10 {recall:.3f}; a query: {times}; {read_memory_usage('RssAnon') - before:.2f} GB")
    steps = {
        "add": lambda: gallery.add_features(queries[:1], "new"),
        "the next search": lambda: gallery.search_features(queries[:1]),
        "remove": lambda: gallery.remove_identity("new"),
    }
    medians = np.median([[measure_seconds(step) for step in steps.values()] for _ in range(21)], 0)
    print(
        "one image: " + ", ".join(f"{name} {1000 * value:.1f} ms" for name, value in zip(steps, medians, strict=True))
    )


def benchmark_large_gallery(options: argparse.Namespace, embedder: Embedder, directory: Path) -> None:
    problem = generate_problem(200, options.size)
    queries, features = problem.split_rows(problem.views[0])
    cameras = [str(camera) for camera in problem.split_rows(problem.cameras)[1]]
    seconds = measure_seconds(lambda: create_gallery(directory, embedder, [features], cameras))
    print(f"{options.size:,} synthetic 512-d features, stored in {seconds:.0f} s", flush=True)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(search_large, directory, queries, rerank(queries, features, "none").top(10)[1]).result()


def benchmark_startup(options: argparse.Namespace, embedder: Embedder, directory: Path) -> None:
    features = generate_problem(0, 13_000, embedder.feature_dim).views[0]
    create_gallery(directory / "gallery", embedder, [features], [""] * len(features))
    Image.effect_noise((64, 128), 64).save(query_path := directory / "query.png")
    commands = ["-c", "import torch"], ["-m", "tlreid_ext", "search", query_path, "--gallery", directory / "gallery"]
    runs = [partial(subprocess.run, [sys.executable, *words], check=True, capture_output=True) for words in commands]
    baseline, search = np.median([[measure_seconds(run) for run in runs] for _ in range(5)], 0)
    print(f"search in 13,000 images: {search:.2f} s, which is {search / baseline:.2f} times `import torch`")


CASES = {
    "single": benchmark_single_queries,
    "rates": benchmark_impostor_rates,
    "large": benchmark_large_gallery,
    "startup": benchmark_startup,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--weights", type=Path, required=True)
    parser.add_argument("--model", help="the architecture, for a checkpoint that is not ours")
    parser.add_argument("--root", default="reid-data")
    parser.add_argument("--masks", default="")
    parser.add_argument("--size", type=int, default=1_000_000, help="the gallery's image count, for `large`")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        CASES[options.case](options, Embedder.load(options.weights, options.model, cache=True), Path(directory))


if __name__ == "__main__":
    main()
