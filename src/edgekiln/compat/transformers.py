"""Workarounds for transformers."""

import sys
from importlib import import_module

_MODULES = ("modeling_layers", "masking_utils", "models.auto.modeling_auto", "models.auto.tokenization_auto")
# They come with ExecuTorch, and transformers imports them if it finds them, which takes 1.5 s.
_UNUSED = ("scipy", "torchao")


def import_models() -> None:
    """For job processes only: transformers then has no torchao quantizers and no detection losses."""
    hidden = [name for name in _UNUSED if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]  # None makes an import fail.
    try:
        for name in _MODULES:
            import_module(f"transformers.{name}")
    finally:
        for name in hidden:
            del sys.modules[name]
