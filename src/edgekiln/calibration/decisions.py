"""Defines calibration/{model}.json, which holds the measured ranges and the scales decided from them."""

import math

from pydantic import BaseModel, Field

from edgekiln.documents import Document
from edgekiln.errors import some
from edgekiln.graphs.labels import OWN_FORWARD

NORM_OPS = ("layer_norm.default", "rms_norm.default")
FP16_MAX, SMALLEST_NORMAL = 65504.0, 2.0**-14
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


class Widening(BaseModel):
    """Lists the fewest modules that must stay in fp32, with the calibration samples' median error in simulated fp16."""

    modules: list[str]
    rel_l2_without: float
    rel_l2: float
    weight_share: float

    def remark(self) -> str:
        return (
            f"fp16 ruins {some(module or OWN_FORWARD for module in self.modules)}: keeping that in fp32 takes the "
            f"error on the calibration samples from {self.rel_l2_without:g} to {self.rel_l2:g}. It doubles the size "
            f"of {self.weight_share:.1%} of the weights, keeps those modules off the Neural Engine, and has each "
            "checkpoint converted anew"
        )


class Calibration(Document):
    samples: int
    cap: float
    measurements: dict[str, NormRange]  # By the norm's module name, as are the decisions.
    decisions: dict[str, NormDecision]
    peaks: dict[str, float] = {}  # The largest value that each module computes itself.
    sliced: dict[str, float] = {}  # The largest value in a tensor that each module cuts.
    # The modules whose attention loses signal in subnormal weights, each with the factor that its output has room for.
    raised: dict[str, int] = Field(default={}, exclude_if=lambda modules: not modules)
    widened: Widening | None = Field(default=None, exclude_if=lambda found: found is None)
