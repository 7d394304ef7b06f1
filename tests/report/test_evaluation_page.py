import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from page_support import SWEEP, create_evaluation, read_page_text
from PIL import Image
from support import DEVICES

from tlreid_ext.embedding.trained_model import TrainedModel
from tlreid_ext.evaluation.comparison import compare_evaluations
from tlreid_ext.masks.store import MaskStore
from tlreid_ext.report.evaluation import write_report
from tlreid_ext.report.provenance import Provenance
from tlreid_ext.report.queries import compute_rank_lists


def get_section_text(text, title, next_title):
    return text[text.rindex(f" {title} ") : text.rindex(f" {next_title} ")]


@pytest.fixture(scope="module")
def report(dataset, lite_weights, tmp_path_factory):
    """An evaluation with a mislabeled query, an empty mask and a displaced mask; its page; and the page's text."""
    directory = tmp_path_factory.mktemp("report")
    evaluation = create_evaluation(dataset.images, noise=0.6, mislabel=True, rerank="all")
    evaluation.masks = MaskStore(shutil.copytree(dataset.masks, directory / "masks"), dataset.images)
    empty_path, odd_path = (evaluation.masks.get_mask_path(record.path) for record in evaluation.splits.gallery[-2:])
    Image.new("L", (64, 128)).save(empty_path)
    Image.fromarray(np.roll(Image.open(odd_path), 32, axis=1)).save(odd_path)
    evaluation.notes.append(f"Leak: 1 test images are copies ({evaluation.splits.train[0].path}).")
    provenance = Provenance(["test", "--root", dataset.root, "--weights", lite_weights, "test.k1", "4"], [lite_weights])
    write_report(
        page := directory / "r.html", [evaluation], [TrainedModel.load(lite_weights)], 3, provenance=provenance
    )
    return evaluation, page, read_page_text(page)


def test_page_records_its_run_and_no_directory_of_the_machine(report, dataset, lite_weights):
    _, page, text = report
    assert "tlreid test --root data --weights model.pth test.k1 4" in text
    assert re.search(r"model.pth, SHA-256 \w{16} Model .* fingerprint \w{16} Settings rerank=all, k1=4, k2=2", text)
    for directory in (dataset.root.parent, page.parent, lite_weights.parent):
        assert f"{directory.name}/" not in text
        assert str(directory) not in page.read_text("utf-8")


def test_best_row_is_marked(report):
    evaluation, _, text = report
    method, scores = max(evaluation.scores.items(), key=lambda item: item[1].mAP)
    assert f"{method.replace('none', 'plain')} best {100 * scores.mAP:.1f}" in text


def test_mislabeled_query_is_the_worst_and_the_first_suspect(report):
    evaluation, _, text = report
    name, worst = evaluation.splits.query[0].path.name, text[text.index("The lowest AP comes first") :]
    assert re.search(r"query/(\S+)", worst)[1] == name
    for method, scores in evaluation.scores.items():
        summary = f"AP {100 * scores.ap[0]:.1f}, true matches at ranks {scores.first_match[0]},"
        assert f"{method.replace('none', 'plain')} {summary}" in worst
    assert re.search(r"true matches 2 images plain #(\d+)", worst)[1] == str(evaluation.scores["none"].first_match[0])
    assert re.search(r"query/(\S+)", get_section_text(text, "Likely label errors", "Masks"))[1] == name


def test_empty_and_odd_masks_come_first(report):
    evaluation, _, text = report
    names = re.findall(r"(\w+ mask)? foreground \d+% (\S+)", get_section_text(text, "Masks", "Activation maps"))
    empty_name, odd_name = (record.path.name for record in evaluation.splits.gallery[-2:])
    assert names[:2] == [("empty mask", empty_name), ("odd mask", odd_name)]


def test_figures_are_saved_beside_the_page(report):
    names = " ".join(path.name for path in report[1].with_name("r-figures").iterdir())
    assert all(f"-{name}.png" in names for name in ("cmc", "worst-rank-lists", "masks", "activation-maps"))


@pytest.mark.parametrize("device", DEVICES)
def test_listed_ranks_give_the_scorers_ap_even_with_ties(device, dataset):
    evaluation = create_evaluation(dataset.images, noise=2)
    features = np.eye(16, dtype=np.float32)[evaluation.embedded.features.argmax(1)]
    evaluation = replace(
        evaluation, embedded=replace(evaluation.embedded, features=features), device=torch.device(device)
    )
    evaluation.scores = evaluation.compute_scores(evaluation.embedded)
    for row, rank_list in compute_rank_lists(evaluation, "none", range(1, 12, 2), 100).items():
        ranks = np.array(list(rank_list.true_ranks.values()))
        assert np.mean(np.arange(1, len(ranks) + 1) / ranks) == pytest.approx(evaluation.scores["none"].ap[row])
        assert len(rank_list.nearest) == len(evaluation.splits.gallery) - 2  # two share its identity and camera


def test_page_without_images_or_model_shows_comparison_sweep_and_unscored_queries(dataset, tmp_path):
    first, second = (replace(create_evaluation(dataset.images, seed=s, noise=1.5), has_images=False) for s in (0, 1))
    for evaluation in (first, second):
        evaluation.splits.query[1] = evaluation.splits.query[1]._replace(identity="visitor")
        evaluation.scores = evaluation.compute_scores(evaluation.embedded)
    comparison = compare_evaluations(first, second, ("private/a.npz", "b.npz"))
    write_report(page := tmp_path / "r.html", [first], comparisons=[comparison], sweeps=[SWEEP])
    text = read_page_text(page)
    assert "<img" not in page.read_text("utf-8")
    assert "A is a.npz, which" in text
    assert " ".join(comparison.format_rows()[1][1:]) in text
    assert re.search(r"[AB] is better by .* A, plain AP .* B, plain AP", text)
    assert "bar: 67.0 at k1 3, k2 2, lambda 0.7 k1 k2 λ 0.5 λ 0.7 3 2 47.0 67.0 5 2 45.0 65.0" in text
    assert re.search(r"identity visitor camera \S+ \S+ plain no true match in the gallery", text)


def test_several_data_sets_have_their_own_sections(dataset, tmp_path):
    results = [replace(create_evaluation(dataset.images), has_images=False) for _ in range(2)]
    results[0].splits.name, results[1].splits.name = "mall", "campus"
    write_report(tmp_path / "r.html", results)
    assert re.findall(r"(\w+): Scores", read_page_text(tmp_path / "r.html")) == ["mall", "campus"]
