"""What each treatment costs on XNNPACK. It has no kernel for 8-bit blocks, and keeps convolutions in float here."""

from edgekiln.quantization.decisions import Kind, Treatment
from edgekiln.quantization.ladders import Ladders

LADDERS: dict[str, Ladders] = {
    "int8": {
        "linear": {"integer": (0.25, 0.55), "rotated": (0.25, 0.7), "float": (1, 1)},
        "lookup": {"channelwise": (0.25, 0), "blockwise": (0.282, 0), "float": (1, 0)},
    }
}
PLAIN: dict[str, dict[Kind, Treatment]] = {"int8": {"linear": "integer"}}
