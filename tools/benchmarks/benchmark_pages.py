"""The size, the opening time and the cost of the page of Market-1501, and the recall of swapped labels."""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

from tlreid_ext import Embedder
from tlreid_ext.data.reader import read_dataset
from tlreid_ext.evaluation.label_errors import find_label_errors

BROWSER_FLAGS = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"
SWAPPED_COUNT, SUSPECT_COUNT = 50, 100


def measure_command(arguments: list[str]) -> np.ndarray:
    """Run `tlreid`, and return its wall-clock and CPU seconds."""
    start, before = time.perf_counter(), os.times()
    subprocess.run([sys.executable, "-m", "tlreid_ext", *arguments], check=True, stdout=subprocess.DEVNULL)
    return np.array([time.perf_counter() - start, sum(os.times()[2:4]) - sum(before[2:4])])


def measure_opening(page_path: Path) -> float:
    """Return the median seconds, over three new tabs, until the page has loaded and drawn a frame."""
    durations = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=BROWSER_FLAGS.split())
        for _ in range(3):
            with browser.new_page(offline=True) as page:
                page.goto(page_path.as_uri())
                durations.append(page.evaluate("new Promise(requestAnimationFrame).then(() => performance.now())"))
    return float(np.median(durations)) / 1000


def count_recovered_labels(market: Path, embedder: Embedder, seed_count: int) -> list[int]:
    """Swap the labels of gallery images in pairs, and count those among the first suspects, for each seed."""
    splits, counts = read_dataset(market, 0), []
    features = embedder([record.path for record in splits.test])
    for seed in range(seed_count):
        records = splits.test
        rows = len(splits.query) + np.random.default_rng(seed).choice(len(splits.gallery), SWAPPED_COUNT, replace=False)
        for row, identity in zip(rows, [records[row].identity for row in rows[::-1]], strict=True):
            records[row] = records[row]._replace(identity=identity)
        suspects = find_label_errors(records, features, embedder.device).images[:SUSPECT_COUNT]
        counts.append(len({suspect.record for suspect in suspects} & {records[row] for row in rows}))
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("market", type=Path, help="the directory that holds the splits")
    parser.add_argument("--weights", required=True, help="the checkpoint")
    parser.add_argument("--model", help="its architecture, if it does not record it")
    parser.add_argument("--masks", help="also measure every re-ranking method with these masks")
    parser.add_argument("--seeds", type=int, default=10, help="the number of random label swaps")
    options = parser.parse_args()
    command = ["test", "--root", str(options.market), "--weights", options.weights]
    command += ["--model", options.model] if options.model else []
    all_methods = ["--rerank", "all", *(["--masks", options.masks] if options.masks else [])]
    measure_command([*command, *all_methods])  # fills the feature cache
    print("| Options | Without the page | With the page | Added | Added CPU time | Size | Opens in |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as directory:
        page_path = Path(directory) / "report.html"
        for arguments in (["--no-cache"], ["--rerank", "none"], all_methods):
            without_page = measure_command([*command, *arguments])
            with_page = measure_command([*command, *arguments, "--html", str(page_path)])
            added, added_cpu = with_page / without_page - 1
            print(
                f"| `{shlex.join(arguments)}` | {without_page[0]:.1f} s | {with_page[0]:.1f} s | {added:.0%} "
                f"| {added_cpu:.0%} | {page_path.stat().st_size / 1e6:.1f} MB | {measure_opening(page_path):.1f} s |",
                flush=True,
            )
    embedder = Embedder.load(options.weights, options.model, cache=True)
    counts = count_recovered_labels(options.market, embedder, options.seeds)
    print(f"\nOf {SWAPPED_COUNT} swapped labels, among the first {SUSPECT_COUNT} suspects: {counts}")


if __name__ == "__main__":
    main()
