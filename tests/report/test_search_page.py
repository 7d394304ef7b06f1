from page_support import read_page_text

from tlreid_ext.data.images import list_images
from tlreid_ext.gallery.result import Match, SearchResult
from tlreid_ext.report.search import write_search_page


def test_each_match_has_its_rank_labels_and_relative_path_as_text(dataset, tmp_path):
    query, first, second = list_images(dataset.gallery)[:3]
    results = {
        "none": [SearchResult([Match(first, 0.25, True, "Ana", "door"), Match(second, 1.5, False)])],
        "bar": [SearchResult([Match(second, 0.75, False)], "The threshold is 0.5.")],
    }
    options = {"gallery": tmp_path / "staff", "gallery_size": 36}
    write_search_page(page := tmp_path / "search.html", [query], results, query_cameras=["hall"], **options)
    text = read_page_text(page)
    assert "1 query in a gallery of 36 images; 1 without a match. Gallery staff" in text
    assert "The threshold is 0.5." in text
    assert f"query camera hall {query.name}" in text
    assert f"plain ✓ #1 0.250 identity Ana camera door bounding_box_test/{first.name} ✗ #2 1.500" in text
    assert f"bar no match ✗ #1 0.750 bounding_box_test/{second.name}" in text
    assert (tmp_path / "search-figures" / "matches.png").is_file()


def test_changed_missing_and_array_images_are_marked_and_not_shown(dataset, tmp_path):
    query, changed = list_images(dataset.query)[:2]
    missing = changed.with_name("missing.jpg")
    matches = [Match(changed, 0.1, None, changed=True), Match(None, 0.2, None, "Ana"), Match(missing, 0.3, None)]
    write_search_page(page := tmp_path / "search.html", [query], {"none": [SearchResult(matches)]})
    text = read_page_text(page)
    assert f"#1 0.100 changed since indexing query/{changed.name}" in text
    assert "#2 0.200 added without a file identity Ana unreadable #3 0.300 query/missing.jpg" in text
    assert page.read_text("utf-8").count("<img ") == 1


def test_empty_result_is_shown_as_no_match(dataset, tmp_path):
    write_search_page(page := tmp_path / "search.html", list_images(dataset.query)[:1], {"none": [SearchResult([])]})
    assert "plain no match" in read_page_text(page)


def test_long_results_are_truncated_and_say_so(dataset, tmp_path):
    path = list_images(dataset.query)[0]
    page = tmp_path / "search.html"
    write_search_page(page, [path] * 30, {"none": [SearchResult([Match(None, 0.5, None)] * 150)] * 30})
    text = read_page_text(page)
    assert "the first 24 of 30 queries" in text
    assert "the first 100 of 150 matches" in text
