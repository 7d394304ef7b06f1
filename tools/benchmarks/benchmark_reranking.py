"""Re-ranking, scoring and clustering beside a peer: time, peak memory, ratios and the matrix-product floor.

Each implementation runs in a process of its own, and its time is the median of --repeats runs. Memory is what it adds
to its inputs, read from Linux's /proc. The peer is torchreid unless the row names another.
Features are synthetic unless --features names the files that `tlreid embed` wrote for Market-1501's query and gallery.
"""

import argparse
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F

import tlreid_ext
from tlreid_ext.data.file_names import parse_market_name
from tlreid_ext.ranking.k_reciprocal import Graph, build_graph
from tlreid_ext.ranking.knn import neighbors
from tlreid_ext.utils.matmul import PackedLinear

MARKET, MSMT = (3368, 15913), (11659, 82161)


@dataclass
class Problem:
    queries: int
    views: list[np.ndarray]  # each (N, D)
    ids: np.ndarray
    cameras: np.ndarray

    def split_rows(self, values: np.ndarray) -> list[np.ndarray]:
        return np.split(values, [self.queries])

    @property
    def labels(self) -> list[np.ndarray]:
        return self.split_rows(self.ids) + self.split_rows(self.cameras)


def generate_problem(queries: int, gallery: int, width: int = 512, views: int = 1, seed: int = 0) -> Problem:
    """Return about 25 shuffled images a person, near a 96-d subspace, with a bias for each of 6 cameras.

    A little noise in every dimension keeps the rank full, so that no dimension can be dropped.
    """
    generator, count = torch.Generator().manual_seed(seed), queries + gallery
    normal = partial(torch.randn, generator=generator)
    ids, cameras = (torch.randint(limit, (count,), generator=generator) for limit in (max(2, count // 25), 6))
    latent = normal(int(ids.max()) + 1, 96)[ids] + 0.4 * normal(6, 96)[cameras] + 1.1 * normal(count, 96)
    basis = torch.randn(96, width, generator=torch.Generator().manual_seed(0))

    def project(part: torch.Tensor) -> torch.Tensor:
        return F.normalize((part + 0.4 * normal(part.shape)) @ basis + normal(len(part), width))

    features = [torch.cat([project(part) for part in latent.split(8192)]) for _ in range(views)]
    return Problem(queries, [view.numpy() for view in features], ids.numpy(), cameras.numpy())


def generate_video_problem(queries: int, gallery: int, width: int, frame_count: int = 300) -> Problem:
    """Return tracks of `frame_count` near-duplicates, in their order."""
    tracks, count = generate_problem(1, (queries + gallery) // frame_count, width), queries + gallery
    rows = np.arange(count) // frame_count
    noise = np.random.default_rng(0).standard_normal((count, width), np.float32) * (0.05 / width**0.5)
    return Problem(queries, [tracks.views[0][rows] + noise], tracks.ids[rows], tracks.cameras[rows])


def load_market(files: list[Path] | None, *, masked: bool = False) -> Problem:
    names = ["features", "masked_features"][: 1 + masked]
    if not files:
        return generate_problem(*MARKET, 2048 if masked else 512, len(names))
    stored = [np.load(file) for file in files]
    records = [parse_market_name(Path(path)) for side in stored for path in side["paths"]]
    ids, cameras = np.array([[int(record.identity), int(record.camera)] for record in records if record]).T
    is_valid = ids != -1
    views = [np.concatenate([side[name] for side in stored])[is_valid] for name in names]
    return Problem(len(stored[0]["paths"]), views, ids[is_valid], cameras[is_valid])


def add_distractors(problem: Problem, count: int) -> Problem:
    """Add distractors, sampled from a Gaussian with the mean and covariance of the problem's own features."""
    features = torch.from_numpy(problem.views[0])
    values, vectors = torch.linalg.eigh(features.T.cov())
    mix, generator = (vectors * values.clamp(min=0).sqrt()).T, torch.Generator().manual_seed(0)
    distractors = [
        F.normalize(features.mean(0) + torch.randn(count // 50, len(mix), generator=generator) @ mix) for _ in range(50)
    ]
    return Problem(
        problem.queries,
        [torch.cat([features, *distractors]).numpy()],
        np.append(problem.ids, [-2] * count),
        np.append(problem.cameras, np.resize(np.unique(problem.cameras), count)),
    )


# Each of these prepares its inputs, and returns the function to time.
def prepare_reranking(
    problem: Problem, device: str, method: str = "k-reciprocal", dense: bool = True, **options: Any
) -> Callable[[], Any]:
    options |= dict(zip(("query_cams", "gallery_cams"), problem.labels[2:], strict=True))
    options |= (
        dict(zip(("query_masked", "gallery_masked"), problem.split_rows(problem.views[-1]), strict=True))
        if len(problem.views) > 1
        else {}
    )
    query, gallery = problem.split_rows(problem.views[0])
    rank = partial(tlreid_ext.rerank, query, gallery, method, device=device, **options)
    return lambda: np.asarray(rank()) if dense else tlreid_ext.evaluate(rank(), *problem.labels).mAP


def prepare_verified_reranking(problem: Problem, device: str) -> Callable[[], Any]:
    """Re-rank, and check the neighbors and the farthest point of 1,000 random points against a float64 search."""
    work, graphs = prepare_reranking(problem, device, dense=False), []

    def record_graph(*arguments: Any, **options: Any) -> Graph:
        graphs.append(build_graph(*arguments, **options))
        return graphs[-1]

    def run() -> float:
        with mock.patch("tlreid_ext.ranking.methods.build_graph", record_graph):
            score = work()
        graph, points = graphs.pop(), torch.from_numpy(problem.views[0])
        for rows in torch.randperm(len(points), generator=torch.Generator().manual_seed(0))[:1000].split(50):
            rows_features = F.normalize(points[rows].double())
            plain = torch.cat([rows_features @ F.normalize(part.double()).T for part in points.split(8192)], dim=1)
            neighbor_indices = graph.neighbors[0].index[rows].cpu()
            torch.testing.assert_close(
                plain.gather(1, neighbor_indices), plain.topk(neighbor_indices.shape[1]).values, rtol=0, atol=2e-6
            )
            min_similarity = torch.as_tensor(graph.scale)[rows].cpu().double()
            torch.testing.assert_close(min_similarity, plain.amin(1), rtol=0, atol=2e-6)
        return score

    return run


def prepare_float32_reranking(problem: Problem, device: str) -> Callable[[], Any]:
    work = prepare_reranking(problem, device)

    def run() -> Any:
        with mock.patch.object(neighbors, "plan_prefilter", return_value=None):
            return work()

    return run


def prepare_clustering(problem: Problem, device: str, neighbor_search: str = "approximate") -> Callable[[], Any]:
    """The score is the pairwise F1, with each unassigned image as a cluster of its own."""

    def count_pairs(labels: np.ndarray) -> int:
        counts = np.unique(labels, return_counts=True)[1]
        return int((counts * (counts - 1)).sum())

    def run() -> float:
        labels = tlreid_ext.cluster_features(
            problem.views[0], problem.cameras, neighbor_search=neighbor_search, device=device
        )
        clusters, identities = labels[labels >= 0].astype(np.int64), problem.ids[labels >= 0]
        true_count = count_pairs(clusters * len(labels) + identities)
        return 2 * true_count / max(1, count_pairs(clusters) + count_pairs(problem.ids))

    return run


def prepare_dense_gcr(problem: Problem, device: str) -> Callable[[], Any]:
    """GCR with N x N matrices in NumPy: three rounds, with 15 neighbors and 3 across cameras."""
    is_gallery = np.arange(len(problem.ids)) >= problem.queries

    def normalize_rows(features: np.ndarray) -> np.ndarray:
        return features / np.linalg.norm(features, axis=1, keepdims=True)

    def propagate(features: np.ndarray, similarity: np.ndarray, k: int) -> np.ndarray:
        kth_similarity = np.partition(similarity, -k, axis=1)[:, [-k]]
        weights = np.exp(similarity / 0.2) * (similarity >= kth_similarity)
        weights /= np.sqrt(weights.sum(1, keepdims=True)) * np.sqrt(weights.sum(0, keepdims=True))
        return weights @ features

    def run() -> np.ndarray:
        features = normalize_rows(problem.views[0])
        for camera in np.unique(problem.cameras):
            rows = problem.cameras == camera
            gallery = features[rows & is_gallery]
            features[rows] -= gallery.mean(0)
            features[rows] @= np.linalg.inv(gallery.T @ gallery + 0.06 * len(gallery) * np.eye(gallery.shape[1]))
        features = normalize_rows(features)
        is_excluded = problem.cameras[:, None] == problem.cameras
        np.fill_diagonal(is_excluded, False)
        for _ in range(3):
            similarity = features @ features.T
            nearest = propagate(features, similarity, 15)
            similarity[is_excluded] = -2
            features = normalize_rows(0.7 * nearest + 0.3 * propagate(features, similarity, 3))
        return 2 - 2 * features[~is_gallery] @ features[is_gallery].T

    return run


def prepare_stock_reranking(problem: Problem, device: str, **options: int) -> Callable[[], Any]:
    re_ranking = import_torchreid().utils.re_ranking
    return lambda: re_ranking(*compute_distance_matrices(problem), **options)


def prepare_drop_in(problem: Problem, device: str, use_stock: bool = False) -> Callable[[], Any]:
    function: Any = import_torchreid().utils.re_ranking if use_stock else tlreid_ext.re_ranking
    return partial(function, *compute_distance_matrices(problem))


def prepare_scoring(problem: Problem, device: str, use_stock: bool = False) -> Callable[[], Any]:
    given, stock_scorer = (
        (compute_distance_matrices(problem)[0], *problem.labels),
        import_torchreid().metrics.evaluate_rank,
    )
    return lambda: stock_scorer(*given)[1] if use_stock else tlreid_ext.evaluate(*given).mAP


def import_torchreid() -> Any:
    from tlreid_ext.torchreid_adapter.imports import torchreid

    return torchreid


def compute_distance_matrices(problem: Problem) -> list[np.ndarray]:
    query, gallery = (F.normalize(torch.from_numpy(side)) for side in problem.split_rows(np.hstack(problem.views)))
    return [
        import_torchreid().metrics.compute_distance_matrix(*pair).numpy()
        for pair in ((query, gallery), (query, query), (gallery, gallery))
    ]


def read_memory_usage(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9


@dataclass
class Contender:
    prepare: Callable[[Problem, str], Callable[[], Any]]
    rank_count: int = 0  # if set, this many gloo ranks run it, with one thread each


@dataclass
class Measurement:
    seconds: float
    gigabytes: float
    score: float  # mAP, or the pairwise F1 of clusters

    def __str__(self) -> str:
        return f"{self.seconds:.3g} s, {self.gigabytes:.2f} GB, score {100 * self.score:.2f}"


def measure_in_process(contender: Contender, file: Path, options: argparse.Namespace, rank: int) -> Measurement:
    if contender.rank_count:
        torch.set_num_threads(1)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store = file.with_name(f"store-{contender.rank_count}").as_uri()
        dist.init_process_group("gloo", init_method=store, rank=rank, world_size=contender.rank_count)
    with np.load(file) as stored:
        problem = Problem(int(stored["queries"]), list(stored["views"]), stored["ids"], stored["cameras"])
    warm_up = generate_problem(20, 200, width=64, views=len(problem.views))  # pays for imports and thread pools
    contender.prepare(warm_up, options.device)()
    work, times = contender.prepare(problem, options.device), list[float]()
    Path("/proc/self/clear_refs").write_text("5")
    before = read_memory_usage("VmRSS")
    result: Any
    for _ in range(options.repeats):
        result, start = None, time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    gigabytes = read_memory_usage("VmHWM") - before
    score = tlreid_ext.evaluate(result, *problem.labels).mAP if np.ndim(result) else result
    return Measurement(statistics.median(times), gigabytes, score)


def measure_contenders(problem: Problem, contenders: list[Any], options: argparse.Namespace) -> list[Measurement]:
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["tlreid_ext.torchreid_adapter.imports"])
    results = []
    with tempfile.TemporaryDirectory() as directory:
        np.savez(file := Path(directory) / "problem.npz", **vars(problem))
        for entry in contenders:
            contender = entry if isinstance(entry, Contender) else Contender(entry)
            ranks = range(max(1, contender.rank_count))
            with ProcessPoolExecutor(len(ranks), processes) as pool:
                measurements = pool.map(partial(measure_in_process, contender, file, options), ranks)
                results.append(max(measurements, key=lambda measurement: measurement.seconds))
    return results


def measure_lower_bound(problem: Problem, device: str) -> float:
    """Seconds for half of the N x N product in float32, at the best rate that a tile reaches."""
    side = 2048 if device == "cpu" else 16384
    tile, times = torch.randn(side, sum(view.shape[1] for view in problem.views), device=device), []
    multiply = PackedLinear(tile)
    for _ in range(9):
        start = time.perf_counter()
        multiply(tile)[0, 0].item()
        times.append(time.perf_counter() - start)
    return min(times) * (len(problem.ids) / side) ** 2 / 2


def print_row(name: str, problem: Problem, contenders: list[Any], options: argparse.Namespace) -> None:
    ours, *peers = measure_contenders(problem, contenders[: 1 if options.no_peers else 2], options)
    ratios = f"{peers[0].seconds / ours.seconds:.2f}x the speed" if peers else ""
    if peers and peers[0].gigabytes > 2 * ours.gigabytes > 0.2:
        ratios += f", 1/{peers[0].gigabytes / ours.gigabytes:.0f} of the memory"
    size = f"{problem.queries:,} x {len(problem.ids) - problem.queries:,}"
    floor = measure_lower_bound(problem, options.device)
    print(f"| {name}, {size} | {ours} | {peers[0] if peers else 'not run'} | {ratios} | {floor:.3g} s |", flush=True)


def list_cases(options: argparse.Namespace) -> dict[str, tuple[Callable[[], Problem], list[Any]]]:
    """Return, by name, a function that creates each row's problem, and our contender followed by its peer."""
    market, masked = partial(load_market, options.features), partial(load_market, options.bar_features, masked=True)
    ours, stock = partial(partial, prepare_reranking), partial(partial, prepare_stock_reranking)
    shared, medium = ours(dense=False, distributed=True), partial(generate_problem, 1400, 6600)

    def load_distractors() -> Problem:
        return add_distractors(market(), options.distractors)

    return {
        "k-reciprocal": (market, [ours(), stock()]),
        "ca-jaccard": (market, [ours(method="ca-jaccard")]),
        "bar": (masked, [ours(method="bar"), stock()]),
        "bar-full-rank": (partial(load_market, None, masked=True), [ours(method="bar"), stock()]),
        "bar-plus": (masked, [ours(method="bar-plus")]),
        "gcr-against-dense": (market, [ours(method="gcr"), prepare_dense_gcr]),
        "drop-in": (market, [prepare_drop_in, partial(prepare_drop_in, use_stock=True)]),
        "tiny": (partial(generate_problem, 2, 8), [ours(), stock()]),
        "small": (partial(generate_problem, 100, 1000), [ours(), stock()]),
        "scoring": (market, [prepare_scoring, partial(prepare_scoring, use_stock=True)]),
        "k-100": (medium, [ours(k1=100, k2=100), stock(k1=100, k2=100)]),
        "k-60-in-64-mb": (medium, [ours(k1=60, k2=60, memory_mb=64, dense=False)]),
        "video-against-float32": (
            partial(generate_video_problem, 700, 14_000, 2048),
            [ours(), prepare_float32_reranking],
        ),
        "msmt17": (partial(generate_problem, *MSMT), [ours(dense=False)]),
        "two-ranks-against-one": (partial(generate_problem, *MSMT), [Contender(shared, 2), Contender(shared, 1)]),
        "approximate-against-exact": (
            load_distractors,
            [ours(dense=False, neighbor_search="approximate"), ours(dense=False)],
        ),
        "exact-verified": (load_distractors, [prepare_verified_reranking]),
        "exact-clustering": (
            partial(generate_problem, 0, 100_000),
            [partial(prepare_clustering, neighbor_search="exact")],
        ),
        "clustering": (partial(generate_problem, 0, options.clustered), [prepare_clustering]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    case_option = parser.add_argument("--case", action="append", help="default: all, which takes hours")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each implementation; default: %(default)s")
    parser.add_argument("--no-peers", action="store_true", help="measure only ours")
    parser.add_argument("--distractors", type=int, default=500_000, help="a multiple of 50; default: %(default)s")
    parser.add_argument("--clustered", type=int, default=1_000_000, help="images to cluster; default: %(default)s")
    parser.add_argument("--features", type=Path, nargs=2, metavar=("QUERY.npz", "GALLERY.npz"))
    parser.add_argument("--bar-features", type=Path, nargs=2, metavar="FILE", help="the same, embedded with --masks")
    parser.add_argument("--device", default="cpu", help="ours; torchreid re-ranks on the CPU")
    case_option.choices = list(list_cases(parser.parse_args([])))
    options = parser.parse_args()
    cases, cython = list_cases(options), "Cython" if import_torchreid().metrics.rank.IS_CYTHON_AVAI else "Python"
    print(
        f"torch {torch.__version__} on {torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}; "
        f"torchreid {import_torchreid().__version__} with its {cython} scorer"
    )
    print("| Work | tlreid_ext | Peer | Ratios | Floor |\n|---|---|---|---|---|")
    for name in options.case or cases:
        create_problem, contenders = cases[name]
        print_row(name, create_problem(), contenders, options)


if __name__ == "__main__":
    main()
