"""Draws pictures to stand in for your photographs."""

import random
from pathlib import Path

from PIL import Image, ImageDraw


def picture(draw: random.Random) -> Image.Image:
    def colour() -> tuple[int, ...]:
        return tuple(draw.choices(range(256), k=3))

    image = Image.new("RGB", (256, 256), colour())
    for _ in range(draw.randint(3, 30)):
        circle = draw.randrange(256), draw.randrange(256), draw.randint(8, 90)
        ImageDraw.Draw(image).regular_polygon(
            circle, draw.choice([3, 4, 6, 60]), draw.randrange(90), colour(), colour()
        )
    return image


if __name__ == "__main__":
    for seed, (name, count) in enumerate({"calibration": 16, "evaluation": 40}.items()):
        draw = random.Random(seed)
        Path("data", name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            picture(draw).save(f"data/{name}/{index}.png")
