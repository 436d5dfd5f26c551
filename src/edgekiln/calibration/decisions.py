"""Defines calibration/{model}.json, which holds the measured ranges and the scales decided from them."""

import math

from pydantic import BaseModel

from edgekiln.documents import Document

NORM_OPS = ("layer_norm.default", "rms_norm.default")
FP16_MAX = 65504.0
# The operators whose results can be much larger than their inputs, and the norms, after which they are small again.
MEASURED_OPS = frozenset(
    {"linear", "addmm", "matmul", "mm", "bmm", "baddbmm", "einsum", "embedding", "conv1d", "conv2d", "conv3d"}
    | {"conv_transpose1d", "conv_transpose2d", "add", "sub", "mul", "div", "pow", "square", "exp", "sum", "cumsum"}
    | {"batch_norm", "layer_norm", "rms_norm"}
)
# Scaled inputs stay within CAP, which leaves a factor of 8 before a square overflows fp16.
CAP = 32.0
# Below this root mean square, a token's smaller squares are subnormal and may be flushed to zero.
QUIETEST = 2.0**-4


class NormRange(BaseModel):
    absmax: float  # The largest input.
    rms_min: float  # The root mean square of the smallest token, centred for a LayerNorm.


class NormDecision(BaseModel):
    scale: int  # A power of two.
    per_token: bool  # That scale would lose the smallest token, so each token gets its own.

    @classmethod
    def of(cls, measured: NormRange, cap: float = CAP) -> "NormDecision":
        scale = 2 ** math.ceil(math.log2(max(1.0, measured.absmax / cap)))
        return cls(scale=scale, per_token=measured.rms_min / scale < QUIETEST)


class Calibration(Document):
    samples: int
    cap: float
    measurements: dict[str, NormRange]  # By the norm's module name, as are the decisions.
    decisions: dict[str, NormDecision]
    peaks: dict[str, float] = {}  # The largest value that each module computes itself.
    sliced: dict[str, float] = {}  # The largest value in a tensor that each module cuts.
