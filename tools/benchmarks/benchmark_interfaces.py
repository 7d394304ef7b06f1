"""The time of each command and public function, on about 10 synthetic inputs and on 10,000, as one Markdown table.

A command is timed as a whole process, and a function in this process, after a first call on the small input.
The network is a tiny one, so that its time does not hide that of this package's own code. Each size has its own
cache, so its first export is timed, and later commands reuse that graph. Features are never cached. Linux only.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from benchmark_reranking import generate_problem, prepare_drop_in, prepare_reranking, prepare_scoring

import tlreid_ext
from tlreid_ext.demo.synthetic_dataset import generate_dataset
from tlreid_ext.demo.synthetic_video import write_synthetic_videos
from tlreid_ext.ranking.methods import METHODS
from tlreid_ext.utils.log import logger

SMALL_COUNT, CAMERA_COUNT, IMAGES_PER_CAMERA, FRAMES_PER_TRACK = 12, 5, 4, 12
RECIPE = "model osnet_x0_25 model.pretrained false loss circle_instance data.height 64 data.width 32"
# Both sizes use the networks that the large size trains.
WEIGHTS, SEGMENTER = "../large/log/model.pth", "../large/segmenter.pth"
COMMANDS = {
    "crop": "videos/cam1.mp4 --boxes videos/cam1.txt --camera 1 --keep-all --out video-crops",
    "fit-segmenter": "crops drawn-masks --out segmenter.pth --steps 30",
    "make-masks": f"crops --out masks --segmenter {SEGMENTER}",
    "train": f"--root crops {RECIPE} train.batch_size {{batch_size}} train.max_epoch 1 test.after_training false",
    "test": f"--root crops --weights {WEIGHTS} --masks drawn-masks --rerank all --html report.html --no-cache",
    "calibrate": f"--root crops --weights {WEIGHTS} --no-cache",
    "embed": f"crops --weights {WEIGHTS} --out features.npz --no-cache",
    "cluster": f"video-crops --weights {WEIGHTS} --out clusters.csv --html clusters.html --no-cache",
    "adapt": f"video-crops --weights {WEIGHTS} --out adapted --steps 30",
    "index": f"crops --weights {WEIGHTS} --out gallery --no-cache",
    "search": "crops --gallery gallery --rerank --json matches.json",
    "remove": "crops --gallery gallery",
    "compare": f"{{first_image}} {{last_image}} --weights {WEIGHTS}",
    "export": f"--weights {WEIGHTS} --out model.onnx",
}


def write_inputs(image_count: int) -> None:
    """Write about `image_count` crops with their masks, and a video with as many boxes, to the working directory."""
    person_count = image_count // (CAMERA_COUNT * IMAGES_PER_CAMERA)
    sizes = (person_count // 2, person_count // 2, CAMERA_COUNT, IMAGES_PER_CAMERA) if person_count else (2, 1, 2, 2)
    options = dict(zip(("train", "test", "cameras", "images_per_camera"), sizes, strict=True))
    generate_dataset(Path("crops"), Path("drawn-masks"), seed=image_count, **options)
    write_synthetic_videos("videos", image_count // FRAMES_PER_TRACK, camera_count=1)


def measure_command(command: str) -> str:
    """Run `command` in the working directory, and return its time and peak memory."""
    images = sorted(Path("crops").rglob("*.jpg"))
    options = COMMANDS[command].format(
        batch_size=min(64, len(images) // 12 * 8), first_image=images[0], last_image=images[-1]
    )
    arguments = [sys.executable, "-m", "tlreid_ext", command, *options.split()]
    discard_stdout = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    start = time.perf_counter()
    pid = os.posix_spawn(sys.executable, arguments, os.environ | {"TLREID_CACHE": "cache"}, file_actions=discard_stdout)
    _, status, usage = os.wait4(pid, 0)
    seconds = time.perf_counter() - start
    return f"Error after {seconds:.1f} s" if status else f"{seconds:.1f} s, {usage.ru_maxrss * 1024 / 1e9:.1f} GB"


def list_array_functions(count: int) -> dict[str, Callable[[], Any]]:
    """Return calls on `count` features of 512 dimensions, a sixth of which are queries."""
    problem = generate_problem(count // 6, count - count // 6, views=2, seed=count)
    features, cameras = problem.views[0], problem.cameras
    calls = {f"`rerank`, `{method}`": prepare_reranking(problem, "cpu", method) for method in METHODS}
    return calls | {
        "`re_ranking`": prepare_drop_in(problem, "cpu"),
        "`evaluate`": prepare_scoring(problem, "cpu"),
        "`pool_features`": partial(tlreid_ext.pool_features, features, problem.ids, cameras),
        "`cluster_features`": partial(tlreid_ext.cluster_features, features, cameras, device="cpu"),
        "`build_jaccard_graph`": partial(tlreid_ext.build_jaccard_graph, features, device="cpu"),
        "`compute_jaccard_distance`": partial(tlreid_ext.compute_jaccard_distance, features, search_option=3),
    }


def list_image_functions() -> dict[str, Callable[[], Any]]:
    """Return calls on the crops in the working directory. They must run in this order."""
    paths, embedder = sorted(Path("crops").absolute().rglob("*.jpg")), tlreid_ext.Embedder.load(WEIGHTS)
    gallery = tlreid_ext.Gallery.create(Path(tempfile.mkdtemp(dir=".")).absolute() / "gallery", embedder)
    identities = [path.name.partition("_")[0] for path in paths]
    return {
        "`Embedder`": partial(embedder, paths),
        "`Gallery.add_images`": partial(gallery.add_images, paths, identities),
        "`Gallery.search`": partial(gallery.search, paths),
        "`Gallery.remove_identity`": partial(gallery.remove_identity, identities[0]),
    }


def measure_call(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def draw_scaling_plot(path: Path, large_count: int) -> None:
    from benchmark_reranking import measure_contenders, prepare_stock_reranking

    from tlreid_ext.report.figures import save_figure
    from tlreid_ext.report.plots import draw_line_plot

    sizes, options = (
        [large_count // divisor for divisor in (100, 30, 10, 3, 1)],
        argparse.Namespace(repeats=1, device="cpu"),
    )
    contenders = {
        "torchreid's re_ranking": prepare_stock_reranking,
        **{method: partial(prepare_reranking, method=method) for method in ("bar-plus", "gcr", "k-reciprocal")},
    }
    problems = (generate_problem(size // 6, size - size // 6, seed=size) for size in sizes)
    results = [measure_contenders(problem, list(contenders.values()), options) for problem in problems]
    lines = {name: (sizes, [row[index].seconds for row in results]) for index, name in enumerate(contenders)}
    labels = {"xlabel": "queries + gallery (synthetic, 512-d)", "ylabel": "seconds"}
    save_figure(path, draw_line_plot(lines, xscale="log", yscale="log", **labels))


def print_table(counts: dict[str, int], directory: Path) -> None:
    for name, count in counts.items():
        (directory / name).mkdir()
        with chdir(directory / name):
            write_inputs(count)
    print(f"torch {torch.__version__} on {torch.get_num_threads()} threads\n")
    print(f"| Interface | {counts['small']} inputs | {counts['large']:,} inputs |\n|---|---|---|")
    for command in COMMANDS:
        cells = {}
        for name in ("large", "small"):
            with chdir(directory / name):
                cells[name] = measure_command(command)
        print(f"| `tlreid {command}` | {cells['small']} | {cells['large']} |", flush=True)
    seconds = []
    for name in ("small", "small", "large"):  # the first is the warm-up
        with chdir(directory / name):
            calls = list_array_functions(counts[name]) | list_image_functions()
            seconds.append([measure_call(call) for call in calls.values()])
    for name, *row in zip(calls, *seconds[1:], strict=True):
        cells_text = (np.format_float_positional(1000 * value, 2, fractional=False, trim="-") for value in row)
        print(f"| {name} | {' ms | '.join(cells_text)} ms |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=10_000, help="the large size, from 1,000; default: %(default)s")
    parser.add_argument("--plot", type=Path, metavar="FILE.png", help="also draw the re-rankers' time against size")
    options = parser.parse_args()
    logger.setLevel("WARNING")
    with tempfile.TemporaryDirectory() as directory:
        os.environ["TLREID_CACHE"] = str(Path(directory, "cache"))
        print_table({"small": SMALL_COUNT, "large": options.count}, Path(directory))
    if options.plot:
        draw_scaling_plot(options.plot, options.count)


if __name__ == "__main__":
    main()
