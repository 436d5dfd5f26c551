"""Writes photographs and spoken clips for the benchmarks that start from a model's id."""

import json
import subprocess
from importlib.util import find_spec
from pathlib import Path

from PIL import Image

_PHOTOGRAPHS = ("astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg")
_SPOKEN = [
    "The ferry leaves the harbour at a quarter past seven.",
    "Please turn the heating down before you go to bed.",
    "She bought two loaves of bread and a jar of honey.",
    "It will be cold tomorrow, with some rain in the afternoon.",
    "Remind me to call the dentist on Friday morning.",
    "The library stays open late during the summer.",
    "How long does it take to walk to the station?",
    "We planted an apple tree at the end of the garden.",
]


def images(folder: Path) -> Path:
    """Cuts each of scikit-image's photographs in five ways."""
    folder.mkdir(exist_ok=True)
    data = Path(find_spec("skimage").origin).with_name("data")
    for name in _PHOTOGRAPHS:
        whole = Image.open(data / name).convert("RGB")
        for cut in range(5):
            across, down = (cut * side // 16 for side in whole.size)
            whole.crop((across, down, *whole.size)).save(folder / f"{Path(name).stem}_{cut}.jpg")
    return folder


def clips(folder: Path) -> Path:
    """Needs flite."""
    folder.mkdir(exist_ok=True)
    for index, text in enumerate(_SPOKEN):
        subprocess.run(["flite", "-voice", "slt", "-t", text, "-o", folder / f"{index}.wav"], check=True)
    rows = (json.dumps({"file_name": f"{index}.wav", "text": text}) for index, text in enumerate(_SPOKEN))
    (folder / "metadata.jsonl").write_text("\n".join(rows))
    return folder
