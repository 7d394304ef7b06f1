"""The manual agrees with the source: its links, commands, cited files and generated pages."""

import re
import runpy

import markdown
import pytest
from markdown_pages import DOCS, PAGES, list_code_blocks, list_commands
from support import REPOSITORY

import tlreid_ext
from tlreid_ext.cli.options import build_config
from tlreid_ext.cli.parser import parse_arguments
from tlreid_ext.config import load_config

PACKAGE = REPOSITORY / "tlreid_ext"
EXTERNAL_SCRIPTS = {"scripts/main.py", "tools/parse_test_res.py"}
parametrize_by_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def test_generated_pages_are_up_to_date():
    pages = runpy.run_path(REPOSITORY / "tools" / "generate_reference.py")["render_pages"]()
    assert {path: path.read_text("utf-8") for path in pages} == pages, "run `make reference`"


def test_api_page_lists_every_public_name():
    documented_names = re.findall(r"^::: tlreid_ext\.(\w+)$", (DOCS / "api.md").read_text("utf-8"), re.MULTILINE)
    assert sorted(documented_names) == sorted(tlreid_ext.__all__)


@pytest.mark.parametrize("text", list_code_blocks("yaml", *PAGES), ids=lambda text: text.partition(":")[0])
def test_config_example_loads(text, tmp_path):
    (tmp_path / "example.yaml").write_text(text)
    assert load_config(tmp_path / "example.yaml") != load_config()


def test_documented_commands_use_valid_options_and_keys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "people.csv").touch()
    namespaces = [parse_arguments(arguments) for arguments in list_commands(*list_code_blocks("sh", *PAGES))]
    for options in namespaces:
        if hasattr(options, "config_file"):
            build_config(options)
    commands = {options.command for options in namespaces}
    assert commands >= {"train", "test", "make-masks", "index", "search", "export", "run"}


@parametrize_by_page
def test_relative_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target_path = page.parent / target if target else page
        assert target_path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target_path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings]


@parametrize_by_page
def test_cited_source_files_and_definitions_exist(page):
    for file_name, name in re.findall(r"`(\w+/[\w/]+\.py)`(?:: `(\w+)`)?", page.read_text("utf-8")):
        if file_name not in EXTERNAL_SCRIPTS:
            paths = [root / file_name for root in (REPOSITORY, PACKAGE) if (root / file_name).exists()]
            assert paths, file_name
            assert not name or re.search(rf"(def|class) {name}\b", paths[0].read_text("utf-8")), name


def test_site_hooks_convert_formulas_to_mathml():
    hooks = runpy.run_path(DOCS / "hooks.py")
    text = hooks["on_page_markdown"]("If $`a_1 > b_1`$ in `$HOME`:\n\n```math\nx_i +\n\\frac{1}{2}\n```\n")
    content = hooks["on_page_content"](markdown.markdown(text))
    assert re.findall(r'<math [^>]*display="(\w+)"', content) == ["inline", "block"]
    assert "<mfrac>" in content
    assert "<code>$HOME</code>" in content
