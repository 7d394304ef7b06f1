"""A synthetic data set in Market-1501's layout: rendered pedestrians on random backgrounds, with ground-truth masks."""

import colorsys
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps

from ..utils.files import atomic_write

Color = tuple[int, int, int]
_WIDTH, _HEIGHT = 128, 256  # drawn at twice the final size, for smooth edges
_SKIN_COLORS = [(241, 204, 177), (214, 163, 122), (166, 114, 78), (104, 70, 48)]
_HAIR_COLORS = [(25, 20, 18), (84, 52, 30), (190, 150, 80), (150, 150, 150)]


def _sample_color(rng: random.Random, saturation: float = 0.9, hue: float | None = None) -> Color:
    hue = rng.random() if hue is None else hue % 1
    red, green, blue = colorsys.hsv_to_rgb(hue, saturation * rng.random(), rng.uniform(0.25, 0.95))
    return round(255 * red), round(255 * green), round(255 * blue)


@dataclass(frozen=True)
class _Person:
    skin: Color
    hair: Color
    shirt: Color
    trousers: Color
    stripes: Color | None
    bag: Color | None
    shorts: bool
    half_width: float

    @classmethod
    def sample_appearance(cls, rng: random.Random) -> Self:
        stripes, bag = (_sample_color(rng) if rng.random() < 0.4 else None for _ in range(2))
        skin, hair = rng.choice(_SKIN_COLORS), rng.choice(_HAIR_COLORS)
        shirt, trousers = _sample_color(rng), _sample_color(rng, 0.6)
        return cls(skin, hair, shirt, trousers, stripes, bag, shorts=rng.random() < 0.3, half_width=rng.uniform(19, 26))

    def render_figure(self, rng: random.Random) -> Image.Image:
        """Return an RGBA image of the person with a random pose and offset."""
        layer = Image.new("RGBA", (_WIDTH, _HEIGHT))
        draw = ImageDraw.Draw(layer)
        x, top, half_width, stride = 64 + rng.uniform(-10, 10), rng.uniform(4, 22), self.half_width, rng.uniform(0, 18)
        for direction in (-1, 1):
            hip, knee, foot = (
                (x + direction * (half_width / 2 + stride * fraction), top + y)
                for fraction, y in ((0, 120), (0.5, 172), (1, 222))
            )
            draw.line([knee, foot], self.skin if self.shorts else self.trousers, round(half_width * 0.7))
            draw.line([hip, knee], self.trousers, round(half_width))
            draw.ellipse((foot[0] - 11, foot[1] - 5, foot[0] + 11, foot[1] + 7), (40, 38, 38))
            hand = x + direction * (half_width + rng.uniform(4, 16)), top + 124
            draw.line([(x + direction * half_width, top + 46), hand], self.shirt, 12)
            draw.ellipse((hand[0] - 6, hand[1] - 5, hand[0] + 6, hand[1] + 9), self.skin)
        draw.rounded_rectangle((x - half_width, top + 38, x + half_width, top + 126), 9, self.shirt)
        for y in range(54, 120, 18) if self.stripes else ():
            draw.rectangle((x - half_width, top + y, x + half_width, top + y + 7), self.stripes)
        if self.bag and rng.random() < 0.8:
            draw.rounded_rectangle((x + half_width - 8, top + 88, x + half_width + 18, top + 132), 5, self.bag)
        draw.ellipse((x - 14, top + 2, x + 14, top + 40), self.skin)
        draw.pieslice((x - 15, top - 1, x + 15, top + 34), 170, 370, self.hair)
        return ImageOps.mirror(layer) if rng.random() < 0.5 else layer


def _render_background(rng: random.Random, camera: int) -> Image.Image:
    """Return a wall, a floor and random shapes. The hue of the wall depends on `camera`."""
    background = Image.new("RGB", (_WIDTH, _HEIGHT), _sample_color(rng, 0.6, camera / 4 + rng.uniform(-0.08, 0.08)))
    draw = ImageDraw.Draw(background)
    draw.rectangle((0, rng.randint(110, 190), _WIDTH, _HEIGHT), _sample_color(rng, 0.3))
    for _ in range(6):
        x, y = rng.randint(-30, _WIDTH), rng.randint(-30, 200)
        draw_shape = rng.choice([draw.rectangle, draw.ellipse])
        draw_shape((x, y, x + rng.randint(12, 60), y + rng.randint(12, 80)), _sample_color(rng, 0.7))
    return background.filter(ImageFilter.GaussianBlur(1.5))


def generate_dataset(
    directory: Path,
    mask_directory: Path,
    *,
    train: int = 60,
    test: int = 30,
    cameras: int = 4,
    images_per_camera: int = 3,
    seed: int = 0,
) -> None:
    """Write `images_per_camera` images per camera, and their masks, for each of `train` + `test` identities."""
    rng = random.Random(seed)
    for identity in range(1, train + test + 1):
        person = _Person.sample_appearance(rng)
        for camera in range(1, cameras + 1):
            for image_index in range(images_per_camera):
                figure, background = person.render_figure(rng), _render_background(rng, camera)
                background.paste(figure, mask=figure)
                image = ImageEnhance.Brightness(background.reduce(2)).enhance(
                    rng.uniform(0.7, 0.95) + 0.08 * (camera % 4)
                )
                split = "bounding_box_train" if identity <= train else "bounding_box_test" if image_index else "query"
                name = f"{split}/{identity:04}_c{camera}_{image_index}"
                with atomic_write(directory / f"{name}.jpg", durable=False) as file:
                    image.save(file, "JPEG", quality=90)
                with atomic_write(mask_directory / f"{name}.png", durable=False) as file:
                    figure.getchannel("A").reduce(2).point(lambda value: 255 * (value > 127)).save(file, "PNG")
