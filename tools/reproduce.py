"""Train what the paper's Tables 2 to 5 and Fig. 6 need, and write them as Markdown, CSV and LaTeX.

Run it again to resume. Every row is scored with the same flip averaging and the same controls.
"""

import argparse
import sys
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
from table_formats import CSV_HEADER, ScoreRow, ScoreTable, format_csv, format_latex, format_markdown

from tlreid_ext import Embedder, UserError, __version__
from tlreid_ext.config import Config, load_config
from tlreid_ext.evaluation.bootstrap import compute_paired_difference
from tlreid_ext.evaluation.scoring import evaluate_model
from tlreid_ext.evaluation.settings import EvaluationSettings
from tlreid_ext.report.figures import save_figure
from tlreid_ext.report.plots import draw_line_plot
from tlreid_ext.torchreid_adapter.sources import load_targets
from tlreid_ext.training.from_config import train_from_config
from tlreid_ext.utils.files import read_json, write_json, write_text
from tlreid_ext.utils.outputs import FIGURE, OutputKind, check_output, read_header, read_json_with_key

# At lite scale: the lite model and optimizer, with the paper's loss and none of our additions.
SCALES = {
    "paper": ("tl_transnet_market1501", ""),
    "lite": (
        "tl_transnet_lite",
        "model tl_transnet_lite data.transforms [random_flip,pad_crop,random_erase] data.remove_background 0 "
        "data.swap_background 0 loss.class_margin 0 loss.label_smoothing 0 loss.instance_weight 0.5 "
        "model.dropout 0.5 train.drop_path 0 train.max_epoch 5 train.warmup_epochs 0.5",
    ),
}
METHODS = "none", "k-reciprocal", "ca-jaccard", "gcr", "bar", "bar-plus"
TABLE_FILES = {
    name: OutputKind("this tool's tables", lambda path, start=start: read_header(path).startswith(start))  # type: ignore[misc]
    for name, start in {
        "tables.md": b"Rank-1 / mAP on ",
        "tables.csv": ",".join(CSV_HEADER).encode(),
        "tables.tex": b"% Written by tlreid_ext",
    }.items()
}
OUTCOME = OutputKind("this tool's record of a run", lambda path: "control_ap" in read_json_with_key(path, "config"))


@dataclass(frozen=True)
class Row:
    name: str
    pairs: str
    paper: str  # Rank-1 / mAP on Market-1501


BASELINE = Row("two-fold", "", "94.15 / 86.00; with BAR 95.34 / 92.60")
LAMBDAS = {0.1: "94.21 / 85.38", 0.2: "93.79 / 85.42", 0.3: "94.24 / 85.70", 0.4: "94.03 / 85.78"}
LAMBDAS |= {0.6: "94.42 / 85.79", 0.7: "94.63 / 86.23", 0.8: "93.79 / 85.67", 0.9: "94.15 / 85.87"}
RESNET = Row("resnet50", "", "88.36 / 72.65")


def list_tables(lambdas: list[float]) -> dict[int, tuple[str, list[Row]]]:
    def create_loss_rows(**paper: str) -> list[Row]:
        return [Row(name, f"loss {name}", figures) for name, figures in paper.items()]

    weights = [Row(f"lambda-{value}", f"loss.instance_weight {value}", LAMBDAS[value]) for value in lambdas]
    return {
        2: ("backbone and re-ranking", [RESNET]),
        3: (
            "other pairs of losses",
            create_loss_rows(contrastive_circle="94.39 / 85.64", contrastive_instance="94.06 / 85.88"),
        ),
        4: ("each loss alone", create_loss_rows(circle="94.29 / 86.28", instance="94.45 / 84.55")),
        5: ("the instance weight (two-fold is 0.5)", weights),
    }


def get_run_directory(row: Row, seed: int, options: argparse.Namespace) -> Path:
    return options.out / row.name / f"seed-{seed}"


def build_config(row: Row, seed: int, options: argparse.Namespace) -> Config:
    """Return the config of one run. ResNet-50 has its own recipe, with the Swin rows' number of epochs."""
    recipe, scale = SCALES[options.scale]
    config = load_config(recipe, [*scale.split(), *options.pairs, *row.pairs.split()])
    if row is RESNET:
        shared = ["train.max_epoch", config.train.max_epoch, "train.warmup_epochs", config.train.warmup_epochs]
        shared += ["data.height", 128, "data.width", 64] if options.scale == "lite" else []
        name = (config := load_config("resnet50_baseline")).model.name
        config.merge_from_list([*shared, *options.pairs, "model", name])
        config.model.backbone_weights = options.resnet_weights
    directory = get_run_directory(row, seed, options)
    config.merge_from_list(["data.root", options.root, "data.masks", options.masks, "data.save_dir", directory])
    config.merge_from_list(["test.after_training", False, "train.keep_checkpoints", 1, "train.seed", seed])
    return config


def uses_flip_averaging(config: Config) -> bool:
    """Read `test.flip auto` as true, since the checkpoints' own settings differ between the Swins and ResNet-50."""
    return config.test.flip is not False


def train_and_score(row: Row, seed: int, options: argparse.Namespace) -> dict[str, Any]:
    """Train and score one run, or resume it. Scores from another release are stale, and are computed again."""
    config, directory = build_config(row, seed, options), get_run_directory(row, seed, options)
    result_path = directory / "outcome.json"
    settings = config.format_yaml()
    stored = read_json(result_path) if result_path.exists() else {}
    if (stored.get("config"), stored.get("release")) == (settings, __version__):
        return stored
    print(f"== {row.name}, seed {seed}", flush=True)
    engine = train_from_config(config)
    embedder = Embedder.load(directory / "model.pth", flip=uses_flip_averaging(config), cache=True)
    result = evaluate_model(
        embedder, load_targets(config)[0], replace(EvaluationSettings.from_config(config), rerank="all")
    )
    outcome = {
        "config": settings,
        "release": __version__,
        "data": f"{result.splits.name}: {result.format_heading()}",
        "identities": [record.identity for record in result.splits.query],
        "scores": {method: [scores.cmc[0], scores.mAP] for method, scores in result.scores.items()},
        "ap": [None if np.isnan(value) else value for value in result.scores["none"].ap],
        "bar_ap": [None if np.isnan(value) else value for value in result.scores["bar"].ap],
        "control_ap": [None if np.isnan(value) else value for value in result.scores["k-reciprocal"].ap],
        "history": engine.history,
    }
    write_json(result_path, outcome)
    return outcome


def format_difference(
    first: list[dict[str, Any]], first_key: str, second: list[dict[str, Any]], second_key: str
) -> str:
    """Return the difference in mAP and its interval, from each query's AP averaged over the seeds."""
    first_ap, second_ap = (
        np.array([run[key] for run in runs], float).mean(0) for runs, key in ((first, first_key), (second, second_key))
    )
    mean, low, high = (100 * value for value in compute_paired_difference(first_ap, second_ap, first[0]["identities"]))
    return f"{mean:+.1f} [{low:+.1f}, {high:+.1f}]"


def build_table(number: int, title: str, rows: list[Row], results: dict[str, list[dict[str, Any]]]) -> ScoreTable:
    def build_row(row: Row) -> ScoreRow:
        runs = results[row.name]
        scores = {name: [run["scores"][name] for run in runs] for name in METHODS if name in runs[0]["scores"]}
        plain_gain = "" if row is BASELINE else format_difference(runs, "ap", results[BASELINE.name], "ap")
        return ScoreRow(
            row.name, scores, [plain_gain, format_difference(runs, "bar_ap", runs, "control_ap"), row.paper]
        )

    headings = "plain mAP minus two-fold's", "bar minus k-reciprocal", "paper"
    return ScoreTable(number, title, METHODS, headings, [*map(build_row, [BASELINE, *rows])])


def reproduce_tables(options: argparse.Namespace) -> None:
    selected = {number: table for number, table in list_tables(options.lambdas).items() if number in options.tables}
    rows = [BASELINE, *(row for _, table_rows in selected.values() for row in table_rows)]
    for name, kind in (TABLE_FILES | {"losses.png": FIGURE}).items():
        check_output(options.out / name, kind)
    for row in rows:
        for seed in options.seeds:
            check_output(get_run_directory(row, seed, options) / "outcome.json", OUTCOME)
    first = build_config(BASELINE, options.seeds[0], options)
    settings = replace(EvaluationSettings.from_config(first), rerank="bar")
    settings.open_masks(load_targets(first)[0])  # raises now, not after hours of training
    results = {row.name: [train_and_score(row, seed, options) for seed in options.seeds] for row in rows}

    caption = (
        f"Rank-1 / mAP on {results[BASELINE.name][0]['data']}, at {options.scale} scale, {first.train.max_epoch} "
        f"epoch(s), {'with' if uses_flip_averaging(first) else 'without'} flip averaging. "
        f"Each is the mean of {len(options.seeds)} seed(s), with the standard deviation of several. "
        "Brackets are 95% bootstrap intervals over query identities. The paper's figures are for Market-1501."
    )
    tables = [build_table(number, title, table_rows, results) for number, (title, table_rows) in selected.items()]
    write_text(options.out / "tables.md", text := format_markdown(caption, tables))
    write_text(options.out / "tables.csv", format_csv(tables))
    write_text(options.out / "tables.tex", format_latex(caption, tables))
    history = results[BASELINE.name][0]["history"]
    names = {"circle": "circle", "instance": "instance", "two-fold": "loss"}
    curves = {
        label: ([entry["epoch"] for entry in history], [entry[key] for entry in history])
        for label, key in names.items()
    }
    save_figure(options.out / "losses.png", draw_line_plot(curves, xlabel="epoch", ylabel="loss"))
    print(f"\n{text}\nFig. 6 is {options.out / 'losses.png'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, required=True)
    parser.add_argument("--masks", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("log/reproduce"))
    parser.add_argument("--scale", choices=SCALES, default="lite")
    parser.add_argument("--table", dest="tables", type=int, action="append", choices=[2, 3, 4, 5], help="default: all")
    parser.add_argument(
        "--lambda",
        dest="lambdas",
        type=float,
        action="append",
        choices=LAMBDAS,
        help="default: 0.1, 0.7, 0.9; all at paper scale",
    )
    seeds_help = "the number of seeds for each row, or a list of seeds; default: 1"
    parser.add_argument("--seeds", nargs="+", default=["1"], metavar="N", help=seeds_help)
    parser.add_argument("--resnet-weights", default="", metavar="FILE", help="a local ImageNet ResNet-50")
    parser.add_argument("pairs", nargs="*", metavar="KEY VALUE", help="config settings for every run")
    options = parser.parse_args()
    seeds = [*map(int, takewhile(str.isdecimal, options.seeds))]
    options.pairs += options.seeds[len(seeds) :]  # argparse gives --seeds the KEY VALUE pairs that follow it
    options.seeds = list(range(1, seeds[0] + 1)) if len(seeds) == 1 else list(dict.fromkeys(seeds))
    if not options.seeds:
        parser.error("--seeds takes a positive number, or a list of seeds")
    options.tables = options.tables or [2, 3, 4, 5]
    options.lambdas = options.lambdas or (list(LAMBDAS) if options.scale == "paper" else [0.1, 0.7, 0.9])
    try:
        reproduce_tables(options)
    except UserError as error:
        sys.exit(f"reproduce: error: {error}")


if __name__ == "__main__":
    main()
