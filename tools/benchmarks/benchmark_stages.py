"""Training, embedding, masks and start-up against their stock counterparts, side by side.

Each measurement runs in a new process, with the model loaded and warm, so that neither side inherits the other's
allocator settings or caches. The sides alternate, and each figure is the median of the repeats. Ours is also timed
through the command line, as a whole process.
"""

import argparse
import contextlib
import io
import itertools
import multiprocessing
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

import tlreid_ext
from tlreid_ext.data.images import list_images, resize_image
from tlreid_ext.embedding.trained_model import TrainedModel
from tlreid_ext.masks import deeplab
from tlreid_ext.masks.fit import SIZE
from tlreid_ext.masks.make import make_masks
from tlreid_ext.masks.segmenter import Segmenter
from tlreid_ext.torchreid_adapter.imports import torchreid
from tlreid_ext.utils.device import format_device, resolve_device, resolve_dtype
from tlreid_ext.utils.serialization import read_checkpoint

DEVICE = resolve_device()
BATCH_SIZE = 64
TRANSFORMS = ["random_flip", "random_erase"]
COMPARED_MASK_COUNT = 1000


@dataclass(frozen=True)
class Job:
    """The inputs of one measurement, and an empty directory for its outputs."""

    options: argparse.Namespace
    image_directory: Path
    output_directory: Path

    def measure_time[T](self, function: Callable[[], T]) -> tuple[float, T]:
        clock = time.process_time if self.options.cpu_time else time.perf_counter
        start = clock()
        result = function()
        return clock() - start, result


class Measurement(NamedTuple):
    image_count: int
    seconds: float
    output: Any  # what the stage's `compare_outputs` takes


class Stage(NamedTuple):
    measure_stock: Callable[[Job], Measurement]
    measure_ours: Callable[[Job], Measurement]
    build_command: Callable[[Job], list[object]]
    compare_outputs: Callable[[Any, Any], str]


def measure_stock_embedding(job: Job) -> Measurement:
    paths = [str(path) for path in list_images(job.image_directory)]
    model = TrainedModel.load(job.options.weights, job.options.model)
    extractor = torchreid.utils.FeatureExtractor(
        model.name, str(job.options.weights), model.preprocessing.size, device=str(DEVICE), verbose=False
    )
    extractor(paths[:BATCH_SIZE])
    seconds, features = job.measure_time(lambda: [extractor(list(batch)).cpu() for batch in batched(paths, BATCH_SIZE)])
    return Measurement(len(paths), seconds, torch.cat(features).numpy())


def measure_our_embedding(job: Job) -> Measurement:
    paths = list_images(job.image_directory)
    embedder = tlreid_ext.Embedder.load(job.options.weights, job.options.model, flip=False)
    embedder(paths[:BATCH_SIZE])
    return Measurement(len(paths), *job.measure_time(lambda: embedder(paths)))


def build_embedding_command(job: Job) -> list[object]:
    model = ["--weights", job.options.weights, *(["--model", job.options.model] if job.options.model else [])]
    return ["embed", job.image_directory, *model, "--no-flip", "--no-cache", "--out", job.output_directory / "f.npz"]


def compare_features(expected: np.ndarray, actual: np.ndarray) -> str:
    return f"least cosine {torch.cosine_similarity(torch.from_numpy(expected), torch.from_numpy(actual)).min():.4f}"


def read_mask_pixels(directory: Path) -> np.ndarray:
    paths = sorted(directory.glob("*.png"))[:COMPARED_MASK_COUNT]
    return np.concatenate([np.asarray(Image.open(path)).ravel() for path in paths])


def measure_stock_masks(job: Job) -> Measurement:
    """Read the files, segment them with mmsegmentation's batched `test_step`, and write PNG masks."""
    paths, network = list_images(job.image_directory), deeplab.build_compact_model().segmentor
    network.load_state_dict(read_checkpoint(job.options.segmenter)["state_dict"])
    network.eval().to(DEVICE)

    @torch.no_grad()
    def write_masks(image_paths: list[Path], directory: Path) -> None:
        directory.mkdir()
        for batch in batched(image_paths, BATCH_SIZE):
            images = [Image.open(path).convert("RGB") for path in batch]
            inputs = [torch.tensor(resize_image(image, SIZE)).permute(2, 0, 1).flip(0) for image in images]
            for path, image, sample in zip(batch, images, network.test_step({"inputs": inputs}), strict=True):
                mask = Image.fromarray(sample.pred_sem_seg.data[0].byte().cpu().numpy() * 255)
                mask.resize(image.size, Image.Resampling.NEAREST).save(directory / f"{path.stem}.png")

    write_masks(paths[:BATCH_SIZE], job.output_directory / "warm-up")
    seconds, _ = job.measure_time(lambda: write_masks(paths, job.output_directory / "masks"))
    return Measurement(len(paths), seconds, read_mask_pixels(job.output_directory / "masks"))


def measure_our_masks(job: Job) -> Measurement:
    paths, segmenter = list_images(job.image_directory), Segmenter(job.options.segmenter)
    make_masks(job.image_directory, job.output_directory / "warm-up", segmenter, paths=paths[:BATCH_SIZE])
    seconds, _ = job.measure_time(lambda: make_masks(job.image_directory, job.output_directory / "masks", segmenter))
    return Measurement(len(paths), seconds, read_mask_pixels(job.output_directory / "masks"))


def build_masks_command(job: Job) -> list[object]:
    return ["make-masks", job.image_directory, "--out", job.output_directory, "--segmenter", job.options.segmenter]


def compare_masks(expected: np.ndarray, actual: np.ndarray) -> str:
    return f"{np.mean(expected == actual):.2%} of pixels the same"


def list_training_items(job: Job) -> tuple[list[tuple[str, int, int]], int]:
    """Return whole batches of (path, identity, camera), with four images of each identity, and the batch size."""
    paths = list_images(job.image_directory)[: job.options.most_trained]
    batch_size = min(BATCH_SIZE, len(paths) // 8 * 8)
    paths = paths[: len(paths) // batch_size * batch_size]
    return [(str(path), index // 4, 0) for index, path in enumerate(paths)], batch_size


class ListedDataset(torchreid.data.ImageDataset):
    def __init__(self, items: list[tuple[str, int, int]], **options: Any) -> None:
        super().__init__(items, items, items, **options)


def create_engine(job: Job, engine_class: type, **options: Any) -> tuple[Any, int]:
    """Return a warm engine that trains the whole model with Adam, flips and erasing, and its image count."""
    items, batch_size = list_training_items(job)
    torchreid.data.register_image_dataset("listed", lambda **keywords: ListedDataset(items, **keywords))
    model = torchreid.models.build_model(job.options.train_model, len(items) // 4, "triplet", pretrained=False)
    height, width = model.input.trained.size
    sampling = {"batch_size_train": batch_size, "train_sampler": "RandomIdentitySampler"}
    workers = min(4, torch.get_num_threads())
    manager = torchreid.data.ImageDataManager(
        "", "listed", None, height, width, TRANSFORMS, workers=workers, **sampling
    )
    engine = engine_class(manager, model.to(DEVICE), torchreid.optim.build_optimizer(model), **options)
    engine.forward_backward(next(iter(engine.train_loader)))
    return engine, len(items)


def measure_stock_training(job: Job) -> Measurement:
    engine, image_count = create_engine(job, torchreid.engine.ImageTripletEngine)
    engine.max_epoch = 1
    return Measurement(image_count, *job.measure_time(engine.train))


def measure_our_training(job: Job) -> Measurement:
    """Time one epoch, with its checks, decoding and checkpoints. The output is the rate of the steps alone."""
    engine, image_count = create_engine(job, tlreid_ext.TwoFoldEngine, test_after_training=False)
    seconds, _ = job.measure_time(lambda: engine.run(job.output_directory, max_epoch=1))
    return Measurement(image_count, seconds, image_count / sum(entry["seconds"] for entry in engine.history))


def build_training_command(job: Job) -> list[object]:
    items, batch_size = list_training_items(job)
    rows = [f"{path},{identity},train" for path, identity, _ in items]
    list_path = job.output_directory / "list.csv"
    list_path.write_text(
        "\n".join(["path,identity,split", *rows, f"{items[0][0]},0,query", f"{items[1][0]},0,gallery"])
    )
    pairs = (
        f"model {job.options.train_model} model.pretrained false loss circle_instance train.max_epoch 1 "
        f"train.batch_size {batch_size} test.after_training false"
    ).split()
    save_directory = job.output_directory / "run"
    return ["train", "--root", list_path, *pairs, "data.transforms", TRANSFORMS, "data.save_dir", save_directory]


def format_step_rate(_: None, images_per_second: float) -> str:
    return f"steps alone {images_per_second:.0f}/s"


STAGES = {
    "embedding": Stage(measure_stock_embedding, measure_our_embedding, build_embedding_command, compare_features),
    "masks": Stage(measure_stock_masks, measure_our_masks, build_masks_command, compare_masks),
    "training": Stage(measure_stock_training, measure_our_training, build_training_command, format_step_rate),
}


def run_measurement(measure: Callable[[Job], Measurement], job: Job) -> Measurement:
    multiprocessing.set_start_method(None, force=True)  # DataLoader workers start as in a user's script
    with contextlib.redirect_stdout(io.StringIO()):
        tlreid_ext.register()
        return measure(job)


def run_in_subprocess(measure: Callable[[Job], Measurement], job: Job) -> Measurement:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(run_measurement, measure, job).result()


def time_command(*arguments: object) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "tlreid_ext", *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - start


def benchmark_stage(name: str, options: argparse.Namespace, image_directory: Path) -> str:
    """Return the stage's row of the table."""
    stage, stock_runs, our_runs, command_seconds = STAGES[name], [], [], []

    def create_job() -> Job:
        return Job(options, image_directory, Path(tempfile.mkdtemp(dir=image_directory.parent)))

    for _ in range(options.repeats):
        stock_runs.append(run_in_subprocess(stage.measure_stock, create_job()))
        our_runs.append(run_in_subprocess(stage.measure_ours, create_job()))
        command_seconds.append(time_command(*stage.build_command(create_job())))
    stock_rate, our_rate = (
        statistics.median(run.image_count / run.seconds for run in runs) for runs in (stock_runs, our_runs)
    )
    return (
        f"| {name} | {our_runs[0].image_count:,} | {stock_rate:.0f}/s | {our_rate:.0f}/s | "
        f"{our_rate / stock_rate:.1f}x | {statistics.median(command_seconds):.1f} s | "
        f"{stage.compare_outputs(stock_runs[0].output, our_runs[0].output)} |"
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="person crops")
    parser.add_argument("--weights", type=Path, help="the model of the embedding stage")
    parser.add_argument("--model", help="the architecture, for a checkpoint that is not ours")
    parser.add_argument("--segmenter", type=Path, help="a file from `tlreid fit-segmenter`, for the masks stage")
    parser.add_argument("--stage", action="append", choices=STAGES, help="default: all")
    parser.add_argument("--count", type=int, action="append", help="images; default: 10 and 10,000")
    parser.add_argument("--repeats", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--train-model", default="tl_transnet_lite", help="default: %(default)s")
    parser.add_argument("--most-trained", type=int, default=10_000, help="a lower cap on the images, for training")
    cpu_time_help = "use the process's CPU time, for a busy machine; it leaves out DataLoader workers"
    parser.add_argument("--cpu-time", action="store_true", help=cpu_time_help)
    options = parser.parse_args()
    options.stage = options.stage or list(STAGES)
    for stage, option in (("embedding", "weights"), ("masks", "segmenter")):
        if stage in options.stage and not getattr(options, option):
            parser.error(f"the {stage} stage needs --{option}")
    return options


def main() -> None:
    options = parse_arguments()
    print(f"torch {torch.__version__}. {format_device(DEVICE, resolve_dtype('auto', DEVICE))}")
    print(f"tlreid --help: {statistics.median(time_command('--help') for _ in range(5)):.2f} s")
    print("| Stage | Images | Stock | Ours | Ratio | Our whole command | |\n|---|---|---|---|---|---|---|")
    for count in options.count or (10, 10_000):
        with tempfile.TemporaryDirectory() as temporary_directory:
            (directory := Path(temporary_directory) / "crops").mkdir()
            for index, path in zip(range(count), itertools.cycle(list_images(options.images))):
                shutil.copy(path, directory / f"{index:07}{path.suffix}")
            for name in options.stage:
                print(benchmark_stage(name, options, directory), flush=True)


if __name__ == "__main__":
    main()
