"""Saving figures, marked so that no command reads them as input images."""

from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from ..utils.files import OUTPUT_MARKER
from ..utils.outputs import FIGURE, open_output


def save_figure(path: Path, figure: Image.Image) -> None:
    """Write a JPEG with the comment `OUTPUT_MARKER` if `path` ends in .jpg, otherwise a PNG with that text chunk."""
    with open_output(path, FIGURE) as file:
        if path.suffix == ".jpg":
            figure.save(file, "JPEG", quality=92, comment=OUTPUT_MARKER)
        else:
            chunks = PngInfo()
            chunks.add_text(OUTPUT_MARKER, OUTPUT_MARKER)
            figure.save(file, "PNG", pnginfo=chunks)
