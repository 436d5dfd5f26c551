"""Imports torchvision also beside another build of torch than its own, as pip readily installs it."""

import sys
from importlib.util import find_spec
from types import ModuleType


def import_torchvision() -> None:
    """Its compiled operators are then missing. timm and transformers import it, and use none of them."""
    if find_spec("torchvision") is None:
        return
    try:
        import torchvision
    except RuntimeError:
        for name in [name for name in sys.modules if name.startswith("torchvision.")]:
            del sys.modules[name]
        sys.modules["torchvision._meta_registrations"] = ModuleType("unused")
        import torchvision  # noqa: F401
