"""Rendering a page as one self-contained HTML file, whose figures are also saved as images."""

import base64
import hashlib
import re
from io import BytesIO
from pathlib import Path, PurePosixPath

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from ..data.images import read_image, read_skipping_errors
from ..utils.atomic import is_stream
from ..utils.files import write_text
from ..utils.outputs import OutputKind, check_output, get_figure_directory
from .blocks import MAX_TABLE_ROWS, Page, Tile, format_method
from .figures import save_figure

# Thumbnails are shown at up to 64 x 128. A page with few of them stores more pixels, for enlarging.
_THUMBNAIL_SIZES = ((150, (256, 512)), (600, (128, 256)))  # (maximum tile count, maximum size)
_MIN_THUMBNAIL_SIZE = (64, 128)


def _encode_data_uri(image: Image.Image) -> str:
    buffer = BytesIO()
    image.save(buffer, "webp", quality=72, method=2)  # writes no EXIF data, which may name a place or a device
    return f"data:image/webp;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _encode_images(tiles: list[Tile]) -> dict[Tile, str]:
    """Return the data URI of each tile that has a readable image. Each file is read once."""
    max_size = next((size for max_count, size in _THUMBNAIL_SIZES if len(tiles) <= max_count), _MIN_THUMBNAIL_SIZE)

    def encode_file(path: Path) -> str:
        image = read_image(path)
        image.thumbnail(max_size)
        return _encode_data_uri(image)

    uris = dict(read_skipping_errors(encode_file, {tile.image for tile in tiles if isinstance(tile.image, Path)}, []))
    return {
        tile: uris[tile.image] if isinstance(tile.image, Path) else _encode_data_uri(tile.image)
        for tile in tiles
        if isinstance(tile.image, Image.Image) or tile.image in uris
    }


def render_page(page: Page) -> str:
    tiles = [tile for section in page.sections for tile in section.iterate_tiles()]
    paths = {tile.path for tile in tiles}
    has_ambiguous_names = len({PurePosixPath(path).name for path in paths}) < len(paths)
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["method"] = format_method
    script = environment.get_template("script.html").render().removeprefix("<script>").removesuffix("</script>")
    return environment.get_template("page.html").render(
        page=page,
        uris=_encode_images(tiles),
        shows_directories=page.shows_directories or has_ambiguous_names,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        max_table_rows=MAX_TABLE_ROWS,
    )


def write_page(path: Path, kind: OutputKind, page: Page) -> None:
    """Write `report.html` and, unless `path` is a stream, a PNG of each figure under `report-figures/`."""
    images = (tile.image for section in page.sections for tile in section.iterate_tiles())
    check_output(path, kind, {image for image in images if isinstance(image, Path)})
    content = render_page(page)
    for section in [] if is_stream(path) else page.sections:
        for name, draw_figure in section.figures.items():
            stem = re.sub(r"\W+", "-", name.lower()).strip("-")
            save_figure(get_figure_directory(path) / f"{stem}.png", draw_figure())
    write_text(path, content)
