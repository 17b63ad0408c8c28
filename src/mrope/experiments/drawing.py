"""Generated pictures: landscapes, shapes and text."""

from collections.abc import Sequence
from random import Random

from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps

from mrope.analysis.footage import Picture

SIDE = 512
Point = tuple[float, float]
_CORNERS = {"triangle": 3, "square": 4, "hexagon": 6, "circle": 60}
SHAPES = tuple(_CORNERS)
COLOURS = ("red", "green", "blue", "yellow", "purple", "orange", "black", "brown")


def as_frame(picture: Picture) -> Picture:
    """The middle square of a picture, in the size of the generated ones."""
    return ImageOps.fit(picture, (SIDE, SIDE))


def blank(colour: str = "white", size: tuple[int, int] = (SIDE, SIDE)) -> Picture:
    return Image.new("RGB", size, colour)


def write(
    picture: Picture, lines: Sequence[str], size: int, colour: str = "black", at: Point = (0.5, 0.5)
) -> Picture:
    """Draw `lines` centred on `at`, which is in shares of the width and the height."""
    centre, font = (at[0] * picture.width, at[1] * picture.height), ImageFont.load_default(size)
    ImageDraw.Draw(picture).multiline_text(centre, "\n".join(lines), colour, font, "mm", size // 2)
    return picture


def draw_shape(
    picture: Picture, shape: str, colour: str, at: Point = (0.5, 0.5), radius: float = 0.3
) -> Picture:
    circle = (at[0] * picture.width, at[1] * picture.height, radius * picture.width)
    ImageDraw.Draw(picture).regular_polygon(circle, _CORNERS[shape], fill=colour)
    return picture


def landscape(random: Random) -> Picture:
    """A sky, a sun, hills and trees, with some grain."""

    def near(*channels: int) -> tuple[int, ...]:
        return tuple(min(max(value + random.randint(-50, 50), 0), 255) for value in channels)

    picture = ImageOps.colorize(
        Image.linear_gradient("L").resize((SIDE, SIDE)), near(70, 130, 220), near(230, 220, 210)
    )
    draw_shape(picture, "circle", "gold", (random.random(), random.uniform(0.05, 0.3)), 0.06)
    draw = ImageDraw.Draw(picture)
    for height in (0.45, 0.6, 0.75):
        ridge = [(x, SIDE * (height + random.uniform(-0.08, 0.08))) for x in range(0, SIDE + 1, SIDE // 8)]
        draw.polygon([*ridge, (SIDE, SIDE), (0, SIDE)], near(80, 130, 70))
    for _ in range(random.randint(0, 6)):
        x, y, size = random.uniform(0, SIDE), random.uniform(0.6, 0.95) * SIDE, random.uniform(15, 45)
        draw.rectangle((x - size / 6, y - size, x + size / 6, y), near(100, 70, 50))
        draw.ellipse((x - size, y - 2.6 * size, x + size, y - 0.8 * size), near(40, 100, 40))
    grain = Image.frombytes("L", (SIDE // 4,) * 2, random.randbytes((SIDE // 4) ** 2)).resize((SIDE, SIDE))
    return Image.blend(picture.filter(ImageFilter.GaussianBlur(1.5)), grain.convert("RGB"), 0.1)
