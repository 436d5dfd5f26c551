"""Real photographs, from Debian's mate-backgrounds and from scikit-image."""

from pathlib import Path

from PIL import Image

_NATURE = Path("/usr/share/backgrounds/mate/nature")


def of_nature(folder):
    """Saves twelve photographs at a phone's preview size, and gives their folder."""
    Path(folder).mkdir(parents=True)
    assert _NATURE.exists(), "apt install mate-backgrounds"
    for path in _NATURE.glob("*.jpg"):
        with Image.open(path) as image:
            image.thumbnail((640, 640))
            image.save(Path(folder, path.name), quality=92)
    return Path(folder).absolute()
