from support import REPOSITORY

from tlreid_ext.torchreid_adapter.patches import PATCHES


def test_docs_table_lists_exactly_the_patches():
    section = (REPOSITORY / "docs" / "torchreid.md").read_text("utf-8").partition("## What changes in torchreid")[2]
    scope_names = {"register": "register()", "run": "tlreid run"}
    expected = [f"| {patch.fault} | {patch.fix} | `{scope_names[patch.scope]}` |" for patch in PATCHES]
    assert [line for line in section.splitlines() if line.startswith("|")][2:] == expected
