"""Real photographs, from Debian's mate-backgrounds and from scikit-image."""

from importlib.resources import files
from pathlib import Path

from PIL import Image

_BACKGROUNDS = Path("/usr/share/backgrounds/mate")


def of_nature(folder):
    """Saves twelve photographs at a phone's preview size, and gives their folder."""
    return _previews(folder, (_BACKGROUNDS / "nature").glob("*.jpg"))


def of_things(folder):
    """Likewise, but half of them show people, animals, vehicles or tableware."""
    nature = _of_nature("Dune FreshFlower Garden LadyBird TwoWings YellowFlower")
    things = _of_scikit("astronaut.png camera.png chelsea.png coffee.png motorcycle_left.png rocket.jpg")
    return _previews(folder, nature + things)


def unseen():
    """Gives pictures that `of_things` lacks, at their own sizes."""
    others = _of_scikit("motorcycle_right.png coins.png clock_motion.png")
    return [*others, *_of_nature("RainDrops"), _BACKGROUNDS / "abstract/Elephants.jpg"]


def _of_nature(names):
    return [_BACKGROUNDS / f"nature/{name}.jpg" for name in names.split()]


def _of_scikit(names):
    return [files("skimage") / "data" / name for name in names.split()]


def _previews(folder, paths):
    assert _BACKGROUNDS.exists(), "apt install mate-backgrounds"
    Path(folder).mkdir(parents=True)
    for path in paths:
        with Image.open(path) as image:
            image.thumbnail((640, 640))
            image.save(Path(folder, f"{path.stem}.jpg"), quality=92)
    return Path(folder).absolute()
