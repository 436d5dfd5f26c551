"""Draws coloured shapes, and writes questions about them into data/."""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = ["red", "green", "blue", "yellow", "purple", "orange"]
SHAPES = {"circle": 90, "square": 4, "triangle": 3}  # Their corners.
COUNTS = ["one", "two", "three"]


def scene(path: Path, draw: random.Random) -> dict[str, str]:
    colour, shape, count = draw.choice(COLOURS), draw.choice(list(SHAPES)), draw.randint(1, 3)
    width, height = draw.choice([(480, 480), (640, 360), (420, 560)])
    image = Image.new("RGB", (width, height), "white")
    for index in range(count):
        centre = (index + 0.5) * width / count, height * draw.uniform(0.4, 0.6)
        ImageDraw.Draw(image).regular_polygon((centre, width * draw.uniform(0.12, 0.15)), SHAPES[shape], fill=colour)
    image.save(path)
    return {"colour": colour, "shape": shape, "count": COUNTS[count - 1]}


def questions(name: str, pairs: int, seed: int) -> None:
    """Three about each image, and two about each pair."""
    draw, rows = random.Random(seed), []

    def ask(images: list[str], text: str, right: str, among: list[str]) -> None:
        options = [right, *draw.sample([each for each in among if each != right], min(3, len(among) - 1))]
        rows.append({"images": images, "text": text, "options": draw.sample(options, len(options)), "reference": right})

    for pair in range(pairs):
        files = [f"images/{name}_{2 * pair + index}.png" for index in range(2)]
        scenes = [scene(Path("data", file), draw) for file in files]
        for file, shown in zip(files, scenes, strict=True):
            ask([file], "What colour is the drawing?", shown["colour"], COLOURS)
            ask([file], "Which shape is shown?", shown["shape"], list(SHAPES))
            ask([file], "How many shapes are there?", shown["count"], COUNTS)
        ask(files, "What colour is the drawing in the first image?", scenes[0]["colour"], COLOURS)
        ask(files, "Which shape is shown in the second image?", scenes[1]["shape"], list(SHAPES))
    Path(f"data/{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    Path("data/images").mkdir(parents=True, exist_ok=True)
    questions("calibration", pairs=1, seed=0)
    questions("evaluation", pairs=5, seed=1)
