"""Embedding one image and many, against torchreid's FeatureExtractor and against this package's torch path.

Each side runs in a process of its own, loaded and warm, without flip averaging. Each time is a median over the runs.
"""

import argparse
import contextlib
import io
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import batched
from pathlib import Path

import numpy as np
import torch

from tlreid_ext import Embedder, evaluate, register, rerank
from tlreid_ext.data.reader import read_dataset
from tlreid_ext.data.records import Splits
from tlreid_ext.embedding.trained_model import TrainedModel

REFERENCE_SIDE = "FeatureExtractor"
SIDES = REFERENCE_SIDE, "torch", "auto", "fp32", "int8"
EXTRACTOR_BATCH_SIZE = 64
WARM_UP_CALLS = 5


def create_embedding_function(side: str, weights: str) -> Callable[[list[str]], np.ndarray]:
    """`side` is the peer, "torch" for the default precision without ONNX Runtime, or a precision of `Embedder`."""
    model = TrainedModel.load(weights, flip=False)
    if side == "torch":
        return Embedder(TrainedModel.from_network(model.network, model.preprocessing, flip=False), device="cpu")
    if side != REFERENCE_SIDE:
        return Embedder(model, device="cpu", precision=side)
    from tlreid_ext.torchreid_adapter.imports import torchreid

    register()
    extractor = torchreid.utils.FeatureExtractor(
        model.name, weights, model.preprocessing.size, device="cpu", verbose=False
    )
    return lambda paths: torch.cat([extractor(list(batch)) for batch in batched(paths, EXTRACTOR_BATCH_SIZE)]).numpy()


def time_side(
    side: str, weights: str, paths: list[str], options: argparse.Namespace
) -> tuple[float, float, np.ndarray]:
    """Return the seconds of a call on one image, the seconds for each image of a call on all, and their features."""
    clock = time.process_time if options.cpu_time else time.perf_counter
    with contextlib.redirect_stdout(io.StringIO()):
        embed = create_embedding_function(side, weights)
    durations = []
    for index in range(WARM_UP_CALLS + options.calls):
        start = clock()
        embed([paths[index % len(paths)]])
        durations.append(clock() - start)
    start = clock()
    features = embed(paths)
    return statistics.median(durations[WARM_UP_CALLS:]), (clock() - start) / len(paths), features


def select_identities(splits: Splits, count: int) -> Splits:
    """Keep the queries and gallery images of `count` evenly spaced identities."""
    identities = sorted({record.identity for record in splits.query})
    selected = set(identities[:: max(1, len(identities) // count)][:count])
    splits.query, splits.gallery = (
        [record for record in records if record.identity in selected] for records in (splits.query, splits.gallery)
    )
    return splits


def compute_map(features: np.ndarray, splits: Splits) -> float:
    ranking = rerank(features[: len(splits.query)], features[len(splits.query) :], "none")
    labels = [
        [getattr(record, name) for record in records]
        for name in ("identity", "camera")
        for records in (splits.query, splits.gallery)
    ]
    return evaluate(ranking, *labels).mAP


def benchmark_model(weights: str, splits: Splits, options: argparse.Namespace) -> None:
    paths = [str(record.path) for record in [*splits.query, *splits.gallery]]
    runs: dict[str, list[tuple[float, float, np.ndarray]]] = {side: [] for side in (REFERENCE_SIDE, *options.sides)}
    for _ in range(options.runs):
        for side, results in runs.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                results.append(pool.submit(time_side, side, weights, paths, options).result())
    seconds = {side: np.median([result[:2] for result in results], axis=0) for side, results in runs.items()}
    expected, name = torch.from_numpy(runs[REFERENCE_SIDE][0][2]), TrainedModel.load(weights).name
    for side, (single, batched_seconds) in seconds.items():
        single_ratio, batched_ratio = seconds[REFERENCE_SIDE] / seconds[side]
        features = runs[side][0][2]
        print(
            f"| {name} | {side} | {1000 * single:.1f} ms | {single_ratio:.1f}x | {1 / batched_seconds:.0f}/s | "
            f"{batched_ratio:.1f}x | {100 * compute_map(features, splits):.2f} | "
            f"{torch.cosine_similarity(expected, torch.from_numpy(features)).min():.4f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="a labeled directory, such as Market-1501's")
    parser.add_argument("--weights", action="append", required=True, help="a checkpoint's path; repeatable")
    parser.add_argument("--identities", type=int, default=100, help="the number of test identities to embed")
    parser.add_argument("--calls", type=int, default=100, help="the number of timed calls on one image")
    parser.add_argument("--runs", type=int, default=3, help="the number of processes for each side")
    parser.add_argument(
        "--sides", nargs="+", choices=SIDES[1:], default=SIDES[1:], help="what to compare with the peer"
    )
    parser.add_argument("--cpu-time", action="store_true", help="measure process CPU time, for a busy machine")
    options = parser.parse_args()
    splits = select_identities(read_dataset(options.root), options.identities)
    has_bf16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    print(f"{len(splits.query) + len(splits.gallery):,} images, {torch.get_num_threads()} threads, bf16: {has_bf16}")
    print("| Model | Side | One image | Ratio | Many images | Ratio | mAP | Least cosine |\n" + "|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as directory:
        os.environ["TLREID_CACHE"] = directory
        for weights in options.weights:
            benchmark_model(weights, splits, options)


if __name__ == "__main__":
    main()
