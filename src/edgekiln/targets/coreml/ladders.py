"""What each treatment costs in a package. Activations stay in fp16, so the cost is the size alone."""

from edgekiln.quantization.decisions import Kind, Treatment
from edgekiln.quantization.ladders import Ladders

_SIZES: dict[Treatment, float] = {"lut4": 0.125, "lut6": 0.188, "channelwise": 0.25, "blockwise": 0.266, "float": 0.5}
_SMALLEST: dict[str, Treatment] = {"int8": "channelwise", "lut6": "lut6", "lut4": "lut4"}


def _from(smallest: Treatment) -> Ladders:
    sizes = {treatment: (size, 1.0) for treatment, size in _SIZES.items() if size >= _SIZES[smallest]}
    return {"linear": sizes, "lookup": sizes, "conv": {t: price for t, price in sizes.items() if t != "blockwise"}}


LADDERS = {recipe: _from(smallest) for recipe, smallest in _SMALLEST.items()}
PLAIN: dict[str, dict[Kind, Treatment]] = {
    recipe: dict.fromkeys(LADDERS[recipe], smallest) for recipe, smallest in _SMALLEST.items()
}
