"""Workarounds for coremltools. The patches to its internals apply to VERSION only."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from unittest import mock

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
    """For job processes only: coremltools then cannot convert from the hidden frameworks."""
    hidden = _UNUSED if torch else (*_UNUSED, "torch")
    # Its training-time compression, which pulls in most of torch.
    sys.modules.setdefault(_TRAINING, ModuleType(_TRAINING))
    saved = {name: sys.modules[name] for name in hidden if name in sys.modules}
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]  # None makes an import fail.
    try:
        import coremltools  # noqa: F401
    finally:
        for name in hidden:
            del sys.modules[name]
        sys.modules.update(saved)


@contextmanager
def validating_once() -> Iterator[None]:
    """The converter checks the whole program after each of about 100 passes. Its exporter's check remains."""
    import coremltools
    from coremltools.converters.mil.mil import Program

    if coremltools.__version__ != VERSION:
        yield
        return
    validate = Program.validate

    def unless_between_passes(program: Program, check_essential_scope: bool = False) -> None:
        if sys._getframe(1).f_code.co_name != "apply_pipeline":
            validate(program, check_essential_scope)

    with mock.patch.object(Program, "validate", unless_between_passes):
        yield
