import re

from page_support import read_page_text
from support import STOCK_MODEL, run_cli


def test_evaluation_page_names_both_models_and_no_directory(weights, stock_weights, dataset, tmp_path):
    options = "--root", dataset.root, "--beside", stock_weights, "--beside-model", STOCK_MODEL
    run_cli("test", "--weights", weights, *options, "--html", page := tmp_path / "r.html", "test.visrank_topk", 2)
    text = read_page_text(page)
    assert re.search(rf"Checkpoint model.pth, SHA-256 \w+ Checkpoint {stock_weights.name}, SHA-256", text)
    assert "Command tlreid test --weights model.pth --root data --beside" in text
    assert re.search(rf"left to right the image(, {STOCK_MODEL} \(\w+\)){{2}}", text)
    assert str(tmp_path.parent) not in page.read_text("utf-8")


def test_search_page_names_its_gallery_and_model_and_no_directory(weights, dataset, tmp_path):
    query = min(dataset.query.iterdir())
    run_cli("index", dataset.query, "--weights", weights, "--out", tmp_path / "staff")
    run_cli("search", query, "--gallery", tmp_path / "staff", "--html", page := tmp_path / "s.html")
    text = read_page_text(page)
    assert f"Gallery staff Model {STOCK_MODEL}" in text
    assert f"Command tlreid search {query.name} --gallery staff --html s.html" in text
    assert re.search(rf"#1 0.000 .*?camera 1 query/{query.name}", text)
    assert str(tmp_path.parent) not in page.read_text("utf-8")
