"""Time training, embedding, masks and re-ranking beside the stock implementations, and print a Markdown table.

Weights are random and the data is synthetic, so no network or data set is needed. Each side of a row runs in a
process of its own, is warmed up, and is timed between two device synchronizations.
"""

import argparse
import contextlib
import io
import itertools
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import torch
from benchmark_reranking import MARKET, generate_problem
from PIL import Image

import tlreid_ext
from tlreid_ext.data.market_download import DIRECTORY_NAME
from tlreid_ext.errors import get_first_line
from tlreid_ext.model.checkpoint import serialize_segmenter_metadata
from tlreid_ext.utils.device import get_precision_name, resolve_device, resolve_dtype

VOC_CONFIG = "deeplabv3plus_r50-d8_4xb4-40k_voc12aug-512x512.py"
IMAGES_PER_IDENTITY = 4
TRAINING_SPLIT, TIMED_SPLIT, WARMUP_SPLIT = "bounding_box_train", "bounding_box_test", "query"


@dataclass(frozen=True)
class Workload:
    model: str
    batch_size: int
    warmup_steps: int
    timed_steps: int
    warmup_images: int  # for embedding and masks
    timed_images: int
    voc_height: int
    reranking_shape: tuple[int, int]
    workers: int  # of torchreid's DataLoader


FULL = Workload("tl_transnet", 80, 8, 25, 400, 2400, 256, MARKET, workers=4)
QUICK = Workload("tl_transnet_lite", 8, 1, 1, 2, 4, 32, (20, 100), workers=0)


@dataclass(frozen=True)
class Context:
    workload: Workload
    device: torch.device
    directory: Path
    use_compiler: bool

    def get_split_directory(self, split: str) -> Path:
        return self.directory / "market1501" / DIRECTORY_NAME / split

    def list_images(self, split: str) -> list[str]:
        return sorted(map(str, self.get_split_directory(split).iterdir()))


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_bytes: int | None  # allocated on the GPU, weights included


class Timer:
    def __init__(self, device: torch.device) -> None:
        self.device, self.start_time = device, 0.0

    def start(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
            torch.cuda.reset_peak_memory_stats(self.device)
        self.start_time = time.perf_counter()

    def stop(self) -> Measurement:
        peak_bytes = None
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
            peak_bytes = torch.cuda.max_memory_allocated(self.device)
        return Measurement(time.perf_counter() - self.start_time, peak_bytes)


def measure_call(
    context: Context, function: Callable[[Any], object], warmup_input: Any, timed_input: Any
) -> Measurement:
    function(warmup_input)
    timer = Timer(context.device)
    timer.start()
    function(timed_input)
    return timer.stop()


def write_dataset(context: Context) -> None:
    """Write smooth, noisy 128 x 64 JPEG files, of about the size of Market-1501's, in its layout."""
    workload, generator = context.workload, np.random.default_rng(0)
    # The identity sampler leaves the last batches of an epoch incomplete.
    training_count = (workload.warmup_steps + workload.timed_steps + 3) * workload.batch_size
    counts = {TRAINING_SPLIT: training_count, TIMED_SPLIT: workload.timed_images, WARMUP_SPLIT: workload.warmup_images}
    for split, count in counts.items():
        (directory := context.get_split_directory(split)).mkdir(parents=True)
        for index in range(count):
            image = Image.fromarray(generator.integers(256, size=(16, 8, 3), dtype=np.uint8)).resize((64, 128))
            image.save(directory / f"{index // IMAGES_PER_IDENTITY + 1:04}_c{index % 6 + 1}s1_{index:06}_00.jpg")


def import_torchreid() -> Any:
    from tlreid_ext.torchreid_adapter.imports import torchreid  # takes seconds, which the mask stages do not need

    return torchreid


def get_input_size(context: Context) -> tuple[int, int]:
    from tlreid_ext.torchreid_adapter import models

    return models.get_input_size(context.workload.model)


class _TimingFinishedError(Exception):
    """Ends an epoch after the timed steps, before a checkpoint is written."""


def measure_training(context: Context, *, is_stock: bool) -> Measurement:
    """Steady-state steps of the paper's optimizer, with flips and erasing, including the wait for each batch."""
    torchreid, workload, use_gpu = import_torchreid(), context.workload, context.device.type == "cuda"
    tlreid_ext.register()
    height, width = get_input_size(context)
    manager = torchreid.data.ImageDataManager(
        str(context.directory),
        "market1501",
        height=height,
        width=width,
        transforms=["random_flip", "random_erase"],
        batch_size_train=workload.batch_size,
        train_sampler="RandomIdentitySampler",
        num_instances=IMAGES_PER_IDENTITY,
        workers=workload.workers,
        use_gpu=use_gpu,
    )
    model = torchreid.models.build_model(workload.model, manager.num_train_pids, "triplet", False, use_gpu)
    optimizer = torchreid.optim.build_optimizer(model.to(context.device), "sgd", lr=0.001)
    if is_stock:
        engine = torchreid.engine.ImageTripletEngine(manager, model, optimizer, use_gpu=use_gpu)
    else:
        engine = tlreid_ext.TwoFoldEngine(
            manager, model, optimizer, device=context.device, compile=context.use_compiler, test_after_training=False
        )
    step_name = "forward_backward" if is_stock else "train_step"
    run_step, step_numbers, timer = getattr(engine, step_name), itertools.count(1), Timer(context.device)

    def run_timed_step(*batch: Any) -> Any:
        losses, step_number = run_step(*batch), next(step_numbers)
        if step_number == workload.warmup_steps:
            timer.start()
        elif step_number == workload.warmup_steps + workload.timed_steps:
            raise _TimingFinishedError(timer.stop())
        return losses

    setattr(engine, step_name, run_timed_step)
    try:
        engine.run(save_dir=tempfile.mkdtemp(dir=context.directory), max_epoch=1)
    except _TimingFinishedError as finished:
        return finished.args[0]
    raise RuntimeError("the epoch ended before the timed steps")


def measure_embedding(context: Context, *, is_stock: bool) -> Measurement:
    """From JPEG files to features on the host, without flip averaging."""
    torchreid, name, weights = import_torchreid(), context.workload.model, context.directory / "model.pth"
    tlreid_ext.register()
    if not weights.exists():
        torch.save(torchreid.models.build_model(name, 751, pretrained=False).state_dict(), weights)
    embed: Callable[[list[str]], object]
    if is_stock:
        size, device = get_input_size(context), str(context.device)
        extractor = torchreid.utils.FeatureExtractor(name, str(weights), size, device=device, verbose=False)

        def embed(paths: list[str]) -> object:
            return [extractor(list(batch)).cpu() for batch in itertools.batched(paths, context.workload.batch_size)]
    else:
        embed = tlreid_ext.Embedder.load(weights, name, flip=False, device=context.device)
    return measure_call(context, embed, context.list_images(WARMUP_SPLIT), context.list_images(TIMED_SPLIT))


def measure_masks(context: Context, *, is_stock: bool, is_compact: bool) -> Measurement:
    """From JPEG files to PNG masks. mmsegmentation runs batched, which is faster than its `inference_model`."""
    from tlreid_ext.masks import deeplab, fit, segmenter
    from tlreid_ext.masks.make import make_masks

    config = None if is_compact else deeplab.get_shipped_config_path(VOC_CONFIG)
    network = (deeplab.build_from_config(config) if config else deeplab.build_compact_model()).segmentor.eval()
    height, width = fit.SIZE if is_compact else (context.workload.voc_height, context.workload.voc_height // 2)
    person_class = 1 if is_compact else segmenter.VOC_PERSON
    network.decode_head.conv_seg.bias.data[person_class] = 1e4  # random weights may give empty masks, an error
    create_output_directory = partial(tempfile.mkdtemp, dir=context.directory)

    if is_stock:
        network.to(context.device)

        @torch.no_grad()
        def write_masks(split: str) -> None:
            output_directory = Path(create_output_directory())
            for paths in itertools.batched(context.list_images(split), context.workload.batch_size):
                images = [Image.open(path).convert("RGB") for path in paths]
                pixels = (np.array(image.resize((width, height), Image.Resampling.BILINEAR)) for image in images)
                inputs = [torch.from_numpy(array).permute(2, 0, 1).flip(0) for array in pixels]
                for path, image, sample in zip(paths, images, network.test_step({"inputs": inputs}), strict=True):
                    mask = Image.fromarray((sample.pred_sem_seg.data[0] == person_class).cpu().numpy())
                    mask.resize(image.size, Image.Resampling.NEAREST).save(output_directory / f"{Path(path).stem}.png")
    else:
        checkpoint: dict[str, Any] = {"state_dict": network.state_dict()}
        if is_compact:
            checkpoint |= serialize_segmenter_metadata((height, width))
        torch.save(checkpoint, weights := context.directory / "segmenter.pth")
        model = segmenter.Segmenter(weights, config, height=height, device=context.device)

        def write_masks(split: str) -> None:
            make_masks(context.get_split_directory(split), create_output_directory(), model)

    return measure_call(context, write_masks, WARMUP_SPLIT, TIMED_SPLIT)


def measure_reranking(context: Context, *, is_stock: bool) -> Measurement:
    """From 512-d features on the host to the dense k-reciprocal distances on the host."""

    def rerank_features(features: list[np.ndarray]) -> object:
        if not is_stock:
            return np.asarray(tlreid_ext.rerank(features[0], features[1], device=context.device))
        # As torchreid's engine does it: on the CPU, whatever the device.
        torchreid, (query, gallery) = import_torchreid(), map(torch.from_numpy, features)
        pairs = (query, gallery), (query, query), (gallery, gallery)
        return torchreid.utils.re_ranking(*(torchreid.metrics.compute_distance_matrix(*pair).numpy() for pair in pairs))

    query_count, gallery_count = context.workload.reranking_shape
    timed_problem = generate_problem(query_count, gallery_count)
    # Our warm-up has the full size, so that it loads every kernel. torchreid's NumPy loops need none.
    warmup_problem = generate_problem(20, 100) if is_stock else timed_problem
    warmup_input, timed_input = (problem.split_rows(problem.views[0]) for problem in (warmup_problem, timed_problem))
    return measure_call(context, rerank_features, warmup_input, timed_input)


@dataclass(frozen=True)
class Stage:
    label: str
    peer: str
    measure: Callable[..., Measurement]
    image_count: int | None  # None reports seconds instead of a rate


def list_stages(workload: Workload) -> dict[str, Stage]:
    return {
        "training": Stage(
            f"Training `{workload.model}`, batch {workload.batch_size}",
            f"`ImageTripletEngine`, {workload.workers} workers",
            measure_training,
            workload.timed_steps * workload.batch_size,
        ),
        "embedding": Stage(
            f"Embedding, `{workload.model}`", "`FeatureExtractor`", measure_embedding, workload.timed_images
        ),
        "masks-voc": Stage(
            f"Masks, `voc-r50` at height {workload.voc_height}",
            "mmsegmentation",
            partial(measure_masks, is_compact=False),
            workload.timed_images,
        ),
        "masks-compact": Stage(
            "Masks, compact model", "mmsegmentation", partial(measure_masks, is_compact=True), workload.timed_images
        ),
        "reranking": Stage(
            "Re-ranking {:,} x {:,}".format(*workload.reranking_shape), "`re_ranking`, CPU", measure_reranking, None
        ),
    }


def run_measurement(measure: Callable[[], Measurement], device: torch.device) -> Measurement | str:
    """Return the measurement, or the cause of its failure, whose traceback goes to stderr."""
    try:
        if device.type == "cuda":
            torch.cuda.set_device(device)  # torchreid calls `.cuda()` without an index
        with contextlib.redirect_stdout(io.StringIO()):
            return measure()
    except Exception as error:
        traceback.print_exc()
        return f"{type(error).__name__}: {get_first_line(error)}"


def send_measurement(connection: Connection, measure: Callable[[], Measurement], device: torch.device) -> None:
    multiprocessing.set_start_method(None, force=True)  # DataLoader workers start as in a user's script
    connection.send(run_measurement(measure, device))


def run_in_subprocess(measure: Callable[[], Measurement], device: torch.device, timeout: float) -> Measurement | str:
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("spawn").Process(target=send_measurement, args=(sender, measure, device))
    process.start()
    sender.close()
    try:
        if not receiver.poll(timeout):
            return f"no result within {timeout:g} s"
        result = receiver.recv()
        process.join(10)
        return result
    except EOFError:
        process.join(10)
        return f"the process ended with exit code {process.exitcode}"
    finally:
        process.kill()
        process.join()


def format_cells(stage: Stage, results: list[Measurement | str]) -> Iterator[str]:
    yield from (stage.label, stage.peer)
    for result in results:
        if isinstance(result, str):
            yield from ("Failed: " + result.replace("|", "\\|"), "")
            continue
        yield f"{stage.image_count / result.seconds:,.0f} images/s" if stage.image_count else f"{result.seconds:.3g} s"
        yield "" if result.peak_bytes is None else f"{result.peak_bytes / 1e9:.2f} GB"
    seconds = [result.seconds for result in results if isinstance(result, Measurement)]
    yield f"{seconds[1] / seconds[0]:.1f}x" if len(seconds) == 2 else ""


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stage", nargs="+", action="extend", choices=list_stages(FULL), help="default: all")
    parser.add_argument("--device", help="default: the first GPU")
    parser.add_argument("--batch-size", type=int, help="a multiple of 4, for a smaller GPU; default: 80")
    parser.add_argument("--compile", action="store_true", help="compile our training step, which takes minutes")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check the script on a CPU")
    parser.add_argument(
        "--subprocess", action=argparse.BooleanOptionalAction, help="a process for each side; default: unless --quick"
    )
    parser.add_argument("--timeout", type=float, help="seconds for each process; default: 180, or 900 with --compile")
    options = parser.parse_args(arguments)
    if options.batch_size is not None and not (8 <= options.batch_size <= 160 and options.batch_size % 4 == 0):
        parser.error(f"--batch-size must be a multiple of 4 from 8 to 160, got {options.batch_size}")
    try:
        options.device = resolve_device(options.device)
    except tlreid_ext.UserError as error:
        parser.error(str(error))
    return options


def main(arguments: list[str] | None = None) -> int:
    """Print the table, and return 1 if any measurement failed."""
    options = parse_arguments(arguments)
    workload, device = QUICK if options.quick else FULL, options.device
    workload = replace(workload, batch_size=options.batch_size or workload.batch_size)
    use_subprocess = not options.quick if options.subprocess is None else options.subprocess
    timeout = options.timeout or (900 if options.compile else 180)
    device_name = torch.cuda.get_device_properties(device).name if device.type == "cuda" else "CPU"
    precision = get_precision_name(resolve_dtype("auto", device))
    print(
        f"{device_name}, {os.cpu_count()} CPU cores, torch {torch.__version__}. Our networks run in {precision}"
        f"{', with training compiled' if options.compile else ''}, and the stock ones in fp32.\n\n"
        "| Stage | Stock implementation | Ours | Peak GPU memory | Stock | Peak GPU memory | Speed-up |\n"
        "|---|---|---|---|---|---|---|",
        flush=True,
    )
    stages, has_failed = list_stages(workload), False
    with tempfile.TemporaryDirectory() as directory:
        context = Context(workload, device, Path(directory), options.compile)
        write_dataset(context)
        run = partial(run_in_subprocess, timeout=timeout) if use_subprocess else run_measurement
        for stage in map(stages.__getitem__, options.stage or stages):
            results = [run(partial(stage.measure, context, is_stock=is_stock), device) for is_stock in (False, True)]
            has_failed |= any(isinstance(result, str) for result in results)
            print("|", " | ".join(format_cells(stage, results)), "|", flush=True)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
