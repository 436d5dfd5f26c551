"""What each treatment costs in onnxruntime. Times were measured on ModernBERT-base with AVX2."""

from edgekiln.quantization.decisions import Kind, Treatment
from edgekiln.quantization.ladders import Ladders

LADDERS: dict[str, Ladders] = {
    "int8": {
        "linear": {
            "integer7": (0.25, 0.54),
            "rotated7": (0.25, 0.64),
            "rotated": (0.25, 0.79),
            # These two only make the file smaller.
            "blockwise": (0.282, 1),
            "half": (0.5, 1),
            "float": (1, 1),
        },
        "conv": {"channelwise": (0.25, 1), "half": (0.5, 1), "float": (1, 1)},
        "lookup": {"channelwise": (0.25, 0), "blockwise": (0.282, 0), "half": (0.5, 0), "float": (1, 0)},
    }
}
PLAIN: dict[str, dict[Kind, Treatment]] = {"int8": {"linear": "plain"}}
