"""The manual's pages, and the code blocks in them."""

import re
import shlex

from support import REPOSITORY

README = REPOSITORY / "README.md"
DOCS = REPOSITORY / "docs"
PAGES = [README, REPOSITORY / "CONTRIBUTING.md", *sorted(DOCS.glob("*.md"))]
ENTRY_POINT_ARGUMENTS = {
    "tlreid": [],
    "tlreid_ext": [],
    "tools/train.py": ["train"],
    "tools/test.py": ["test"],
    "tools/make_masks.py": ["make-masks"],
}


def list_code_blocks(language, *pages):
    """Return the content of each code fence of `language` in `pages`."""
    pattern = re.compile(rf"```{language}\n(.*?)```", re.DOTALL)
    return [block for page in pages for block in pattern.findall(page.read_text("utf-8"))]


def list_commands(*shell_blocks):
    """Return the arguments of each line in `shell_blocks` that runs tlreid."""
    lines = "".join(shell_blocks).replace("\\\n", " ").splitlines()
    return [
        ENTRY_POINT_ARGUMENTS[word] + words[index + 1 :]
        for words in (shlex.split(line, comments=True) for line in lines)
        for index, word in enumerate(words)
        if word in ENTRY_POINT_ARGUMENTS
    ]
