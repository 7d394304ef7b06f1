"""`compute_jaccard_distance` beside SpCL's on FAISS for the CPU, on synthetic features of Market-1501's training size.

Each side runs in a process of its own, and its time is the median of three runs.
"""

import argparse
import importlib
import multiprocessing
import statistics
import sys
import timeit
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from benchmark_reranking import generate_problem


def measure_function(module_name: str, checkout: Path, repeat_count: int) -> tuple[float, np.ndarray]:
    sys.path.append(str(checkout))
    function = importlib.import_module(module_name).compute_jaccard_distance
    features = torch.from_numpy(generate_problem(0, 12_936, 2048).views[0])
    results: dict[str, np.ndarray] = {}
    compute = partial(function, features, k1=30, k2=6, print_flag=False, search_option=3)
    durations = timeit.repeat(lambda: results.update(distances=compute()), number=1, repeat=repeat_count)
    return statistics.median(durations), results["distances"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spcl", type=Path, help="a checkout of yxgeee/SpCL")
    parser.add_argument("--repeats", type=int, default=3)
    options, results = parser.parse_args(), []
    for module_name in ("tlreid_ext", "spcl.utils.faiss_rerank"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results.append(pool.submit(measure_function, module_name, options.spcl, options.repeats).result())
    (our_seconds, actual), (peer_seconds, expected) = results
    errors = np.abs(actual - expected)
    print(f"Ours {our_seconds:.2f} s, SpCL {peer_seconds:.2f} s: {peer_seconds / our_seconds:.1f}x")
    print(f"The largest difference is {errors.max():.1e}; {(errors > 1e-4).sum():,} entries differ by over 1e-4.")


if __name__ == "__main__":
    main()
