"""Makes coremltools import and convert faster. The patches to its internals apply to VERSION only."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from edgekiln.compat.imports import hidden

VERSION = "9.0"

# It imports every framework it finds. These cost seconds, and TensorFlow can deadlock beside tokenizers.
_UNUSED = (
    "executorch",
    "libsvm",
    "pandas",
    "scipy",
    "sklearn",
    "tensorflow",
    "torchao",
    "torchaudio",
    "torchvision",
    "transformers",
    "xgboost",
)
_TRAINING = "coremltools.optimize.torch"


def import_lightly(*, torch: bool) -> None:
    """Imports coremltools without its frontends.

    It is for job processes only, which then cannot convert from those frameworks.
    """
    # Its training-time compression, which pulls in most of torch.
    sys.modules.setdefault(_TRAINING, ModuleType(_TRAINING))
    with hidden(_UNUSED if torch else (*_UNUSED, "torch")):
        import coremltools  # noqa: F401


def import_converter() -> None:
    import_lightly(torch=True)


@contextmanager
def fewer_checks() -> Iterator[None]:
    """Skips half of a conversion's time in checks that cannot change its result.

    For programs without compressed weights, whose large constants are known to fit fp16.
    """
    from unittest import mock

    import coremltools
    from coremltools.converters.mil.mil import Block, Program
    from coremltools.converters.mil.mil.passes.defs.quantization import FP16ComputePrecision

    if coremltools.__version__ != VERSION:
        yield
        return
    validate, overflows = Program.validate, FP16ComputePrecision.fp16_overflow

    def validate_at_export(program: Any, check_essential_scope: bool = False) -> None:
        # Not after each of about 100 passes.
        if sys._getframe(1).f_code.co_name != "apply_pipeline":
            validate(program, check_essential_scope)

    def small_overflows(op: Any) -> bool:
        return op.op_type not in ("linear", "conv") and overflows(op)

    with (
        mock.patch.object(Program, "validate", validate_at_export),
        mock.patch.object(FP16ComputePrecision, "fp16_overflow", staticmethod(small_overflows)),
        # It only tracks what descends from compressed weights.
        mock.patch.object(Block, "_propagate_nonreplaceable_vars", lambda block: None),
    ):
        yield
