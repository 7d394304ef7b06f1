"""The contents of a page. Every string is plain text, which the template escapes."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, NamedTuple

from PIL import Image

from .plots import Chart

MAX_TABLE_ROWS = 4000


class Fact(NamedTuple):
    label: str
    value: str
    method: str = ""  # if set, the fact is hidden with that method's lists


@dataclass(eq=False)
class Tile:
    """An image with its caption."""

    image: Path | Image.Image | None
    path: str  # as displayed, relative to the data
    heading: str = ""  # such as the rank
    value: str = ""  # such as the distance
    facts: Sequence[Fact] = ()
    is_match: bool | None = None
    warning: str = ""


@dataclass
class Strip:
    """A row of images, which wraps."""

    kind: ClassVar[str] = "strip"
    tiles: Sequence[Tile]
    title: str = ""
    text: str = ""
    method: str = ""  # if set, the reader can hide the strip
    panel_count: int = 1  # how many crops each image holds side by side


@dataclass
class Card:
    """A query, a cluster or a suspect: the `subject` image, beside the strips that it is compared with."""

    title: str
    text: str
    subject: Tile | None
    strips: Sequence[Strip]
    sort_values: Mapping[str, float] = field(default_factory=dict)  # by label; the same labels in every card of a list
    featured_method: str = ""  # a method that this card shows at first, beside those of its list


@dataclass
class CardList:
    kind: ClassVar[str] = "cards"
    cards: Sequence[Card]
    visible_count: int = 3  # how many cards are shown until the reader asks for all
    methods: Mapping[str, bool] = field(default_factory=dict)  # whether each method's strips are shown at first
    is_compact: bool = False  # True if a card's strips are short enough to share a row


@dataclass
class Table:
    """Rows of text, of which the first `MAX_TABLE_ROWS` are shown. The first cell of a row names it."""

    kind: ClassVar[str] = "table"
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_column_count: int = 1  # the other columns are numbers
    is_collapsed: bool = False  # True if the reader opens it, which also gives it a filter
    row_tags: Mapping[int, str] = field(default_factory=dict)  # rows to highlight, with a word such as "best"
    bold_cells: set[tuple[int, int]] = field(default_factory=set)  # (row, column)
    cell_shades: Mapping[tuple[int, int], float] = field(default_factory=dict)  # from 0 to 1


@dataclass
class Legend:
    """Terms and their meanings. The terms "✓" and "✗" and "scale" get a sample of their style."""

    kind: ClassVar[str] = "legend"
    entries: Mapping[str, str]


@dataclass
class Notes:
    kind: ClassVar[str] = "notes"
    lines: Sequence[str]


type Block = Strip | CardList | Table | Legend | Notes | Chart


@dataclass
class Section:
    title: str
    text: str
    blocks: list[Block] = field(default_factory=list)
    group: str = ""  # the data set, on a page of several
    figures: Mapping[str, Callable[[], Image.Image]] = field(default_factory=dict)  # by name; saved beside the page

    def iterate_tiles(self) -> Iterator[Tile]:
        for block in self.blocks:
            for card in block.cards if isinstance(block, CardList) else ():
                yield from filter(None, [card.subject])
                yield from (tile for strip in card.strips for tile in strip.tiles)
            yield from block.tiles if isinstance(block, Strip) else ()


@dataclass
class Page:
    title: str
    summary: str
    facts: Sequence[tuple[str, str]]  # what made the page
    command: str
    sections: Sequence[Section]
    generator: str = "tlreid"  # identifies the kind of output
    shows_directories: bool = False  # if False, captions have only file names, unless those are ambiguous


def format_method(method: str) -> str:
    return "plain" if method == "none" else method


def format_count(count: int, singular: str, plural: str = "") -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def list_label_facts(identity: str | None, camera: str | None) -> list[Fact]:
    return [Fact(label, value) for label, value in (("identity", identity), ("camera", camera)) if value]


def get_natural_key(text: str) -> list[tuple[int, str]]:
    """Return a sort key by which "c2" precedes "c10"."""
    return [(len(part) * part.isdecimal(), part) for part in re.split(r"(\d+)", text)]
