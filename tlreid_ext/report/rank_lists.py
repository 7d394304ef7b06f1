"""Rank lists as one image (Fig. 8)."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from PIL import Image, ImageDraw

from ..data.images import UnreadableImageError, read_image
from .blocks import Card, Tile
from .image_grid import TILE_SIZE, draw_grid

_MATCH_COLOR, _MISMATCH_COLOR = "#0a7d3b", "#c4281c"
_MAX_ROWS = 40


def _draw_tile(tile: Tile | None) -> Image.Image:
    """Return a thumbnail, gray if unreadable, with a frame and a check mark or cross unless `is_match` is None."""
    image = Image.new("RGB", TILE_SIZE, "lightgrey")
    if tile and isinstance(tile.image, Path):
        with suppress(UnreadableImageError):
            image = read_image(tile.image).resize(TILE_SIZE)
    if tile and tile.is_match is not None:
        draw, color = ImageDraw.Draw(image), _MATCH_COLOR if tile.is_match else _MISMATCH_COLOR
        draw.rectangle((0, 0, image.width - 1, image.height - 1), outline=color, width=2)
        draw.rectangle((0, 0, 17, 17), fill=color)
        for stroke in [(3, 9, 7, 13, 14, 4)] if tile.is_match else [(4, 4, 13, 13), (4, 13, 13, 4)]:
            draw.line(stroke, fill="white", width=2)
    return image


def draw_rank_lists(cards: Sequence[Card], methods: Collection[str]) -> Image.Image:
    """Draw a row of caption, query and matches for each of the first `_MAX_ROWS` lists of `methods`."""
    rows = [(card.subject, strip) for card in cards for strip in card.strips if strip.method in methods][:_MAX_ROWS]
    margin = [Image.new("RGB", TILE_SIZE, "white")] * 2
    grid = draw_grid([[*margin, *map(_draw_tile, [query, *strip.tiles])] for query, strip in rows])
    draw = ImageDraw.Draw(grid)
    for index, (_, strip) in enumerate(rows):
        caption = f"{strip.title}\n{strip.text.partition(',')[0]}"
        draw.multiline_text((8, index * grid.height // len(rows) + 48), caption, fill="black", font_size=15)
    return grid
