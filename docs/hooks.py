"""MkDocs hooks that convert formulas to MathML at build time, so that the site needs no script to display them.

Pages use the syntax that GitHub and GitLab render: a `math` code fence, or a code span between dollar signs.
"""

import html
import re

from latex2mathml.converter import convert

_MATH_FENCE = re.compile(r"^```math\n(.*?)\n```$", re.DOTALL | re.MULTILINE)
_MATH_SPAN = re.compile(r"(\$\$?)<code>(.*?)</code>\1", re.DOTALL)


def on_page_markdown(markdown: str, **_: object) -> str:
    """Rewrite each math fence as a code span between double dollar signs, whose content Markdown does not change."""
    return _MATH_FENCE.sub(r"$$`\1`$$", markdown)


def on_page_content(content: str, **_: object) -> str:
    """Replace each code span between dollar signs with MathML."""
    return _MATH_SPAN.sub(
        lambda match: convert(html.unescape(match[2]), display="block" if match[1] == "$$" else "inline"), content
    )
